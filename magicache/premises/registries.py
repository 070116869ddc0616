"""Tables of libraries that are only ever asked about one class at a time.

Dynamo guards all their keys, which depend on what else the process has imported or built. Premises
ask instead what each table says about the classes that the frame has met.
"""

from __future__ import annotations

from magicache.keys.contents import contents
from magicache.torch_compat.private import PYTREE_NODES, if_imported

BY_CLASS = ("copyreg.dispatch_table", PYTREE_NODES)
_BY_CLASS_NAME = ("transformers.utils.output_capturing._CAN_RECORD_REGISTRY",)


def name_of(value: object) -> str | None:
    names = (*BY_CLASS, *_BY_CLASS_NAME) if isinstance(value, dict) else ()
    return next((name for name in names if if_imported(name) is value), None)


def entry(cls: type, name: str) -> str:
    if name in _BY_CLASS_NAME:  # Dynamo guards what it read of the entry
        return "registered" if dict.__contains__(if_imported(name), str(cls)) else "not registered"
    return f"registered #{contents(if_imported(name)[cls])}" if cls in if_imported(name) else "not registered"
