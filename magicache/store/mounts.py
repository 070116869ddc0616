"""Which file system a path is on."""

import os
import re

_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse.")


def file_system(path: str, mounts: str = "/proc/self/mounts") -> str:
    """Its type, such as `ext4` or `nfs4`; empty where the system does not say."""
    path = os.path.realpath(path).rstrip("/") + "/"
    deepest, found = "", ""
    try:
        with open(mounts, errors="surrogateescape") as file:
            for line in file:
                _, escaped, kind = line.split()[:3]
                point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped).rstrip("/") + "/"
                if path.startswith(point) and len(point) >= len(deepest):
                    deepest, found = point, kind
    except (OSError, ValueError):
        return ""
    return found


def is_network(path: str) -> bool:
    return file_system(path).startswith(_NETWORK)
