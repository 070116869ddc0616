"""The names that the sources of premises are evaluated with, none of which imports the compiler."""

from __future__ import annotations

import builtins
import collections
import inspect
import math
from typing import Any

import torch

from magicache.keys import hidden, names
from magicache.keys.contents import definition
from magicache.keys.patches import added_rules
from magicache.keys.values import outline
from magicache.premises import lookups, process
from magicache.record import Record
from magicache.torch_compat import operators
from magicache.torch_compat.protocols import Function
from magicache.torch_compat.stand_ins import IN_GUARDS


def _call_again(function: Function, /, *arguments: object, **keywords: object) -> Any:
    """As Dynamo calls it while tracing: random numbers that it draws are put back."""
    with torch.random.fork_rng(devices=[]):
        return function(*arguments, **keywords)


def _signature(function: Any) -> list[tuple[object, ...]]:
    found = inspect.signature(function)
    parts = [(p.name, p.kind.name, outline(p.default), outline(p.annotation)) for p in found.parameters.values()]
    return [*parts, (outline(found.return_annotation),)]


_HELPERS: dict[str, Any] = {
    "__builtins__": builtins,
    "module": names.load_module,
    "resolve": names.resolve,
    "key_of": hidden.key_of,
    "has_key": hidden.has_key,
    "recall": hidden.recall,
    **{
        read.__name__: read
        for read in (lookups.attribute, lookups.item, lookups.outcome, lookups.imported, lookups.file)
    },
    **{read.__name__: read for read in (process.print_options, process.locale_settings, process.warning_errors)},
    "definition": definition,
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


def scope_of(frame: Any, given: dict[str, object] | None = None) -> dict[str, Any]:
    """Globals for sources. They get the frame's locals as `L`, which is an argument as it changes every call."""
    return {**_HELPERS, "G": frame.f_globals, "B": frame.f_builtins, "GIVEN": given}
