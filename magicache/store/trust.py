"""Whether someone other than this user, or root, could have written a file."""

import functools
import os
import stat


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
    return user.pw_gid == gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
