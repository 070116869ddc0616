"""Find out whether someone other than this user or root could have written a file, and choose private folders."""

from __future__ import annotations

import functools
import os
import stat

from magicache.store.format import VERSION_FOLDER, blob_id


def other_writers(status: os.stat_result) -> str | None:
    """Say in words who else can write the file or folder, or return None if nobody can."""
    if status.st_uid not in (0, os.geteuid()):
        return f"belongs to another user (uid {status.st_uid})"
    if status.st_mode & stat.S_IWOTH:
        return "can be written by every user"
    if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid, status.st_uid):
        return f"can be written by its group (gid {status.st_gid})"
    return None


@functools.cache
def _is_private_group(gid: int, uid: int) -> bool:
    """Say whether the group has only this user. Many systems give each user such a group, and let it write."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(uid)
    except KeyError:
        return False
    # On OpenShift every user is in group 0.
    return gid != 0 and user.pw_gid == gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def store_root(root: str) -> str:
    """Return the folder for the store: `root`, or a private subfolder if others can write `root`.

    A pod's volume is such a folder. If `root` has a store already, it is returned all the same, and `Local.check_trust`
    then refuses it and says how to trust it.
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


def temporary_folder(location: str) -> str:
    """Return the path of the folder in which this user keeps things on this machine about a store or a remote."""
    import tempfile

    name = f"magicache-{os.geteuid()}-{blob_id(os.fsencode(location))[:16]}"
    return os.path.join(tempfile.gettempdir(), name)


def make_private_folder(path: str) -> str:
    """Make a folder that only this user can enter, or check the one that is there."""
    os.makedirs(path, 0o700, exist_ok=True)
    return check_private_folder(path)


def check_private_folder(path: str) -> str:
    """Return the path, or raise PermissionError if another user has made it or can write to it."""
    status = os.lstat(path)
    if status.st_uid != os.geteuid() or other_writers(status):
        raise PermissionError(f"{path} is not private")
    return path
