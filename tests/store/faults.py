"""Puts a hook before the system calls with which the store changes files."""

import os

WRITING_CALLS = ("mkdir", "open", "write", "fsync", "replace", "unlink", "utime", "rmdir")


def interpose(hook, calls=WRITING_CALLS, patch=setattr):
    """`hook(name, arguments)` runs before each call, and may raise or kill in its place."""

    def wrap(name, real):
        def call(*arguments, **options):
            hook(name, arguments)
            return real(*arguments, **options)

        return call

    for name in calls:
        patch(os, name, wrap(name, getattr(os, name)))


def failing(code, *, under=None, only_writes=False):
    """A hook that fails with errno `code`: for paths `under` a folder, if one is given."""

    def hook(name, arguments):
        if under is not None and not str(arguments[0]).startswith(str(under)):
            return
        if only_writes and name == "open" and not arguments[1] & (os.O_WRONLY | os.O_RDWR):
            return
        raise OSError(code, os.strerror(code))

    return hook
