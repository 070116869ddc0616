"""Spell a recorded call as a user would write it. `runtime/calls/describing.py` has the form in which it is stored."""

import json
from typing import Any

from magicache.explain.spelling import short_name, signature

_MAX_ITEMS = 6
_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}", "dict": "{}"}


def spelt(recorded: str) -> str:
    """Return the arguments and modes of a signature, as in `(int64[2, 8], mask=None), no grad`."""
    call = json.loads(recorded)
    arguments = [*map(_value, call["args"])]
    arguments += [
        f"{name if isinstance(name, str) else _value(name)}={_value(value)}" for name, value in call["kwargs"]
    ]
    modes = call["modes"]
    notes = ["inference mode"] if modes["inference"] else [] if modes["grad"] else ["no grad"]
    notes += [f"autocast to {dtype}" for dtype in modes["autocast"].values()]
    notes += ["training"] if call.get("owner", {}).get("training") else []
    return ", ".join([f"({', '.join(arguments)})", *notes])


def _value(described: Any) -> str:
    if not isinstance(described, dict):
        return repr(described)
    kind, content = next(iter(described.items()))
    if kind == "tensor":
        return signature(described | {"dtype": content})
    if kind == "unknown":
        return f"<{content}>"
    if kind in ("module", "object") or described.get("fields"):
        return short_name(content if kind == "module" else described["class"][1])
    if kind in _BRACKETS:
        items = [": ".join(map(_value, item)) if kind == "dict" else _value(item) for item in content[:_MAX_ITEMS]]
        items += [f"… {len(content)} in all"] if len(content) > _MAX_ITEMS else []
        return ", ".join(items).join(_BRACKETS[kind])
    if kind == "array":
        return f"array{described['size']}"
    if kind == "same":
        return "<as before>"
    return ".".join(content) if kind == "named" else str(content)
