"""Fingerprints of the source files of the modules that took part in a trace."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

import xxhash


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
    return xxhash.xxh3_128_hexdigest(Path(path).read_bytes())


@functools.cache
def _of_code(path: str) -> str:
    import ast

    return xxhash.xxh3_128_hexdigest(ast.dump(ast.parse(Path(path).read_bytes())).encode())
