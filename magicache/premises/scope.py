"""The names that the sources of premises are evaluated with, none of which imports the compiler."""

from __future__ import annotations

import builtins
import collections
import inspect
import math
from typing import Any

import torch

from magicache.cpython import names
from magicache.fingerprint.depths import Depth, definition, fingerprint
from magicache.fingerprint.hidden import Texts
from magicache.keys.patches import added_rules
from magicache.premises import lookups
from magicache.premises.guard_helpers import IN_GUARDS
from magicache.record import Record
from magicache.state import distributed, operators
from magicache.torch_compat.protocols import Function


def _call_again(function: Function, /, *arguments: object, **keywords: object) -> Any:
    """Call a function as Dynamo does while tracing: the random generator is restored afterwards."""
    with torch.random.fork_rng(devices=[]):
        return function(*arguments, **keywords)


def _signature(function: Any) -> list[tuple[object, ...]]:
    """Return the name, the kind, the default and the annotation of each parameter, and the return annotation."""
    found = inspect.signature(function)
    parts: list[tuple[object, ...]] = []
    for parameter in found.parameters.values():
        default = fingerprint(parameter.default, Depth.OUTLINE)
        annotation = fingerprint(parameter.annotation, Depth.OUTLINE)
        parts.append((parameter.name, parameter.kind.name, default, annotation))
    return [*parts, (fingerprint(found.return_annotation, Depth.OUTLINE),)]


_HELPERS: dict[str, Any] = {
    "__builtins__": builtins,
    "module": names.load_module,
    "resolve": names.resolve,
    "by_place": lambda mapping, place: mapping[names.names_with_address(mapping)[place]],
    **{
        read.__name__: read
        for read in (lookups.attribute, lookups.item, lookups.outcome, lookups.imported, lookups.file)
    },
    "definition": definition,
    "group_name": distributed.name_of,
    "operator": operators.find,
    "device_kernels": operators.device_kernels,
    "added_rule": lambda name: added_rules(None)[name],
    "call_again": _call_again,
    "signature": _signature,
    "torch": torch,
    "math": math,
    "inspect": inspect,
    "collections": collections,
    "inf": math.inf,
    "nan": math.nan,
    "device": torch.device,
    **IN_GUARDS,
}


class Roots(Record):
    """Stands for a frame in the premises of a graph, which are about its inputs and the program's objects in it."""

    f_locals: dict[str, Any]
    f_globals = f_builtins = None


def scope_of(frame: Any, texts: Texts, given: dict[str, object] | None = None) -> dict[str, Any]:
    """Return the globals that sources are evaluated with.

    The frame's locals are not among them: a source gets those as its argument `L`, as they change on every call.
    """
    by_hash = {"key_of": texts.key_of, "has_key": texts.has_key, "recall": texts.recall}
    return {**_HELPERS, **by_hash, "G": frame.f_globals, "B": frame.f_builtins, "GIVEN": given}
