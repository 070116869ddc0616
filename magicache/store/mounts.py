"""Which file system a path is on."""

from __future__ import annotations

import os
from pathlib import PurePath

import psutil

# Any other kind may be shared with other machines, as FUSE and virtiofs mounts often are.
_LOCAL = frozenset(
    """ext2 ext3 ext4 xfs btrfs bcachefs zfs f2fs jfs reiserfs overlay aufs fuse.fuse-overlayfs tmpfs ramfs rootfs
    squashfs erofs ecryptfs apfs hfs""".split()
)


def file_system(path: str) -> str:
    """Its type, such as `ext4` or `nfs4`; empty where the system does not say."""
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = PurePath(os.path.realpath(path))
    return next((kinds[str(folder)] for folder in (real, *real.parents) if str(folder) in kinds), "")


def is_network(path: str) -> bool:
    return file_system(path) not in (*_LOCAL, "")
