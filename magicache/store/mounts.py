"""Find out which kind of file system a path is on."""

from __future__ import annotations

import os
from pathlib import PurePath

import psutil

# Any other kind may be shared with other machines, as FUSE and virtiofs mounts often are.
_LOCAL_FILE_SYSTEMS = frozenset(
    """ext2 ext3 ext4 xfs btrfs bcachefs zfs f2fs jfs reiserfs overlay aufs fuse.fuse-overlayfs tmpfs ramfs rootfs
    squashfs erofs ecryptfs apfs hfs""".split()
)


def file_system(path: str) -> str:
    """Return the type of the path's file system, such as `ext4` or `nfs4`, or "" if the system does not say."""
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = PurePath(os.path.realpath(path))
    return next((kinds[str(folder)] for folder in (real, *real.parents) if str(folder) in kinds), "")


def is_network(path: str) -> bool:
    """Say whether other machines may share the path's file system."""
    return file_system(path) not in (*_LOCAL_FILE_SYSTEMS, "")
