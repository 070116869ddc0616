"""Observe the tables of libraries that are only ever asked about one class at a time.

Dynamo guards all their keys, which depend on what else the process has imported or built. Premises
ask instead what each table says about the classes that the frame has met.
"""

from __future__ import annotations

from magicache.fingerprint.depths import Depth, fingerprint
from magicache.torch_compat.private import PYTREE_NODES
from magicache.torch_compat.releases import if_imported

BY_CLASS = ("copyreg.dispatch_table", PYTREE_NODES)
_BY_CLASS_NAME = ("transformers.utils.output_capturing._CAN_RECORD_REGISTRY",)


def name_of(value: object) -> str | None:
    """Return the dotted name of a value that is one of these tables, or else None."""
    names = (*BY_CLASS, *_BY_CLASS_NAME) if isinstance(value, dict) else ()
    return next((name for name in names if if_imported(name) is value), None)


def entry(cls: type, name: str) -> str:
    """Describe what the table with this name holds for a class."""
    if name in _BY_CLASS_NAME:  # Dynamo guards what it read of the entry
        return "registered" if dict.__contains__(if_imported(name), str(cls)) else "not registered"
    if cls not in if_imported(name):
        return "not registered"
    registered = if_imported(name)[cls]
    return f"registered {fingerprint(registered, Depth.EVERYTHING)}"
