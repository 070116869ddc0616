"""What a program has told the compiler about one callable, as with `allow_in_graph`.

Such a mark changes how a call is traced, and leaves the callable's code as it was. Dynamo has no guard for it.
"""

from __future__ import annotations

import importlib

import torch
from torch._library import simple_registry

from magicache.torch_compat.private import OpOverload, OpOverloadPacket
from magicache.torch_compat.releases import if_imported

_RULES = "torch._dynamo.trace_rules"
_OF_PROGRAMS = ("callable_ids", "leaf_function_ids")  # the other tables there list what Python and numpy have
_BY_ID = {
    "allow_in_graph": "torch._dynamo.trace_rules._allowed_callable_ids",
    "disallow_in_graph": "torch._dynamo.trace_rules._disallowed_callable_ids",
}
_BY_ATTRIBUTE = {
    "_dynamo_marked_constant": "assume_constant_result",
    "_dynamo_forbidden": "forbid_in_graph",
    "_dynamo_marked_static": "mark_static",
    "_torchdynamo_disable": "disable",
}
MARKED_BY_DYNAMO = ("einops",)  # Dynamo marks these itself as a trace meets them, so never on a hit


def marks_on(subject: object, module: str) -> list[str]:
    """Return the compiler marks on `subject`, named after the functions of torch that set them.

    `module` is the module that defines the subject.
    """
    own = object.__getattribute__(subject, "__dict__") if type(subject).__dictoffset__ else {}
    found = [name for attribute, name in _BY_ATTRIBUTE.items() if own.get(attribute) is True]
    for name, table in _BY_ID.items():
        marked = if_imported(table)
        is_marked = marked is not None and id(subject) in (marked.function_ids or ())
        if is_marked and module.partition(".")[0] not in MARKED_BY_DYNAMO:
            found.append(name)
    return found


def tables_by_id() -> dict[str, set[int]]:
    """Return the ids in each table in which Dynamo keeps marks, by the table's name."""
    scope = if_imported(f"{_RULES}.__dict__") or {}
    found = {name: table for name, table in scope.copy().items() if type(table).__name__ == "FunctionIdSet"}
    return {name: set(table.function_ids or ()) for name, table in found.items() if name.endswith(_OF_PROGRAMS)}


def add_to_table(name: str, subject: object) -> None:
    """Mark `subject` in one of the `tables_by_id`. This imports Dynamo."""
    getattr(importlib.import_module(_RULES), name).add(id(subject))


def has_side_effect(function: object) -> bool:
    """Say whether the compiler keeps a call whose result is not used."""
    return function in torch.fx.node._side_effectful_functions


def aten_ops_with_side_effects() -> list[str]:
    """Return the aten ops that are marked as having side effects, or that have a registered effect.

    A trace marks the latter too, so the two are not told apart.
    """
    marked = [op for op in list(torch.fx.node._side_effectful_functions) if type(op) in (OpOverload, OpOverloadPacket)]
    names = {op._name if type(op) is OpOverload else f"{op._qualified_op_name}.*" for op in marked}
    names.update(name for name, entry in list(simple_registry.singleton._data.items()) if entry.effect.effect)
    return sorted(name for name in names if name.startswith("aten::"))
