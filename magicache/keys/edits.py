"""Find the source files of an installed library that were edited in place."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Iterable
from typing import Any


def edited_files(library: str, modules: Iterable[str]) -> dict[str, str]:
    """Return the hash of each edited file among these modules.

    An installer writes its list of hashes last, so only files that are newer than that list are read.

    Where there is no such list, as in a build from source, every file counts as edited. The key has the release of
    torch, and that of another library is given here.
    """
    release = {}
    if library != "torch":
        record = _installation(library)[1]
        release[library] = os.path.basename(os.path.dirname(record))
    edits = (_edit(library, module) for module in modules)
    return release | dict(filter(None, edits))


@functools.cache
def _edit(library: str, module: str) -> tuple[str, str] | None:
    site, record, installed = _installation(library)
    stem = module.replace(".", "/")
    for path in (f"{stem}.py", f"{stem}/__init__.py"):
        try:
            if os.stat(f"{site}/{path}").st_mtime_ns <= installed:
                return None
        except (FileNotFoundError, NotADirectoryError):
            continue
        found = _hash(f"{site}/{path}")
        return None if f"{path},sha256={found}" in _listed(record) else (path, f"edited #{found}")
    return None


@functools.cache
def _installation(library: str) -> tuple[str, str, int]:
    """Return the folder that a library is installed in, the path of its list of hashes, and when that was written."""
    spec: Any = importlib.util.find_spec(library)
    site = os.path.dirname(os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin)
    for name in os.listdir(site):
        if name.startswith(f"{library}-") and os.path.exists(record := f"{site}/{name}/RECORD"):
            return site, record, os.stat(record).st_mtime_ns
    return site, os.devnull, -1


@functools.cache
def _listed(record: str) -> frozenset[str]:
    with open(record, encoding="utf-8") as file:
        return frozenset(line.rpartition(",")[0] for line in file)


def _hash(path: str) -> str:
    import base64
    import hashlib

    with open(path, "rb") as file:
        return base64.urlsafe_b64encode(hashlib.file_digest(file, "sha256").digest()).decode().rstrip("=")
