"""Fingerprints of source files: magicache's own, and those of the modules that took part in a trace."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator

import xxhash

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NO_PART_IN_A_VARIANT = ("cli", "explain", "store", "__pycache__")


@functools.cache
def own_release() -> str:
    """Changes with the code that writes or checks a variant, so no release trusts what another one left out."""
    hasher = xxhash.xxh3_128()
    for path in _sources_in(_PACKAGE):
        hasher.update(_read(path))
    return hasher.hexdigest()


def _sources_in(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if name.endswith((".py", ".pyc")):
            yield f"{folder}/{name}"
        elif name not in _NO_PART_IN_A_VARIANT and os.path.isdir(f"{folder}/{name}"):
            yield from _sources_in(f"{folder}/{name}")


def module_fingerprints(name: str) -> list[str] | None:
    """Of a module's file: its bytes, and its code without comments and layout. None if it has no such file."""
    try:
        return [_of_bytes(_path(name)), _of_code(_path(name))]
    except (OSError, SyntaxError, ValueError):
        return None


def is_unchanged(name: str, of_bytes: str, of_code: str) -> bool:
    """Parsing takes a hundred times as long as hashing, so only a file whose bytes have changed is parsed."""
    return _of_bytes(_path(name)) == of_bytes or _of_code(_path(name)) == of_code


def _path(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""


@functools.cache
def _of_bytes(path: str) -> str:
    return xxhash.xxh3_128_hexdigest(_read(path))


@functools.cache
def _of_code(path: str) -> str:
    import ast

    return xxhash.xxh3_128_hexdigest(ast.dump(ast.parse(_read(path))).encode())


def _read(path: str) -> bytes:
    """With half the system calls of `open`, as a hit reads over a hundred files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)
