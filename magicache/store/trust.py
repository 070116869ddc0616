"""Whether someone other than this user, or root, could have written a file."""

from __future__ import annotations

import functools
import os
import stat

from magicache.store.format import VERSION_FOLDER


def other_writers(status: os.stat_result) -> str | None:
    """Who else can write the file or folder, in words; None if nobody can."""
    if status.st_uid not in (0, os.geteuid()):
        return f"belongs to another user (uid {status.st_uid})"
    if status.st_mode & stat.S_IWOTH:
        return "can be written by every user"
    if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid, status.st_uid):
        return f"can be written by its group (gid {status.st_gid})"
    return None


@functools.cache
def _is_private_group(gid: int, uid: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets that group write."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(uid)
    except KeyError:
        return False
    # On OpenShift every user is in group 0.
    return gid != 0 and user.pw_gid == gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def store_root(root: str) -> str:
    """The folder to keep a store in. If others can write `root`, as in a pod's volume, it is a private subfolder.

    Not so if `root` has a store already: `Local.check_trust` then refuses that, and says how to trust it.
    """
    own = os.path.join(root, f"user-{os.geteuid()}")
    try:
        is_open = other_writers(os.stat(root)) is not None
    except OSError:
        return root
    has_store = os.path.lexists(os.path.join(root, VERSION_FOLDER))
    if os.path.isdir(own):
        return own if is_open or not has_store else root
    return own if is_open and not has_store else root
