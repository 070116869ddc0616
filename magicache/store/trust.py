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


def own_part(root: str) -> str:
    """The folder to keep a store in. Of a volume that others can write, such as a pod's, that is a private one in it.

    A store that is there already is not passed over in silence: it is refused, with the ways to trust it.
    """
    own = os.path.join(root, f"user-{os.geteuid()}")
    try:
        is_open = other_writers(os.stat(root)) is not None
    except OSError:
        return root
    has_store = os.path.lexists(os.path.join(root, VERSION_FOLDER))
    return own if (is_open and not has_store) or (os.path.isdir(own) and (is_open or not has_store)) else root
