"""Check every byte and signature of a local store."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from magicache.errors import Damaged
from magicache.store import format
from magicache.store.inventory import Watch, unwatched
from magicache.store.local import Local
from magicache.store.records import Variant


@dataclass(frozen=True)
class Finding:
    """A record that cannot be loaded."""

    name: str
    problem: str
    variant: Variant | None  # None if the record itself is at fault
    is_damaged: bool  # else it is intact for all we know, and may serve someone with another key or other rights


@dataclass
class Audit:
    records: int = 0
    blobs: int = 0
    size: int = 0
    findings: list[Finding] = field(default_factory=list)
    damaged_blobs: dict[str, os.stat_result] = field(default_factory=dict)


def audit(local: Local, watch: Watch = unwatched) -> Audit:
    """Blobs that no record names are not read: nothing can load them."""
    local.check_trust()
    result = Audit()
    checked: dict[str, tuple[str, bool] | None] = {}
    for name, status in watch(list(local.folder.records()), "Verifying"):
        result.records += 1
        result.size += status.st_size
        try:
            variant = local.record(*name.split("/")[1:])
        except (Damaged, OSError) as error:
            result.findings.append(Finding(name, str(error), None, _is_damage(error)))
            continue
        faults = []
        for role, sha256 in variant.blobs.items() if variant else ():
            if sha256 not in checked:
                checked[sha256] = _check_blob(local, sha256, result)
            if fault := checked[sha256]:
                faults.append(Finding(name, f"its `{role}` {fault[0]}", variant, fault[1]))
        if faults and os.path.exists(local.folder.path(name)):  # else it was evicted meanwhile
            result.findings.append(max(faults, key=lambda finding: finding.is_damaged))
    return result


def _check_blob(local: Local, sha256: str, result: Audit) -> tuple[str, bool] | None:
    name, status = format.blob_name(sha256), None
    try:
        status = os.lstat(local.folder.path(name))
        result.blobs += 1
        result.size += status.st_size
        local.check_blob(sha256, local.stored(name) or b"")
    except FileNotFoundError:
        return "blob is missing", True
    except (Damaged, OSError) as error:
        if status and _is_damage(error):
            result.damaged_blobs[name] = status
        problem = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        return f"blob {problem.removeprefix(name).strip()}", _is_damage(error)
    return None


def _is_damage(error: Exception) -> bool:
    return isinstance(error, Damaged) and not isinstance(error, format.Untrusted)
