"""Which file system a path is on."""

import os
from pathlib import PurePath

import psutil

_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse.")


def file_system(path: str) -> str:
    """Its type, such as `ext4` or `nfs4`; empty where the system does not say."""
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = PurePath(os.path.realpath(path))
    return next((kinds[str(folder)] for folder in (real, *real.parents) if str(folder) in kinds), "")


def is_network(path: str) -> bool:
    return file_system(path).startswith(_NETWORK)
