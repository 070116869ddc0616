"""Work out how a program can make the sizes dynamic for which a call has missed, in a way that it can follow."""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any

from magicache.explain.reasons import Code, Reason
from magicache.premises import kinds
from magicache.premises.check import Check, differences
from magicache.runtime.search import Search
from magicache.store.records import Missing
from magicache.torch_compat import frame_hook, torch_compile
from magicache.torch_compat.protocols import Frame

_ARGUMENT = re.compile(r"L\['(\w+)'\]((?:\['\w+'\]|\[\d+\]|\.[a-zA-Z]\w*)*)")
_TARGET = "_magicache_target"  # the argument of a trampoline that has the compiled function


def with_advice(reason: Reason, search: Search, check: Check) -> Reason:
    """Add to a miss on an argument's size the `dynamic_arg_dims` that would serve it, or else give it other words."""
    if reason.code is not Code.ARGUMENT_SIZE or search.key is None or check.difference is None:
        return reason
    factors, frame = search.key.factors, search.frame
    declared: dict[str, Any] = ast.literal_eval(factors.get("dynamic_arg_dims", "{}"))
    varying = _varying_dims(search, check)
    first = _path_of(check.difference.table.expression(check.difference.premise.source), frame)
    if factors.get("dynamic") == "True" or reason.fields["dim"] in declared.get(first, ()):
        return reason._replace(code=Code.SPECIALIZED_SIZE)
    # torch.compile has no `dynamic_arg_dims`, and after a graph break the frame's arguments are not the function's.
    if "" in varying or torch_compile.is_replaced() or id(frame.f_code) not in frame_hook.entry_codes:
        return reason._replace(code=Code.VARYING_SIZE)
    merged = {path: sorted({*declared.get(path, ()), *varying.get(path, ())}) for path in declared | varying}
    dims = {path: each[0] if len(each) == 1 else each for path, each in merged.items()}
    return reason._replace(fields=reason.fields | {"dims": repr(dims)})


def _varying_dims(search: Search, check: Check) -> dict[str, set[int]]:
    """Return the dims in which the call's tensors differ from a variant's, by their paths. "" stands for no path."""
    assert search.key
    varying: dict[str, set[int]] = {}
    for table, premise, now, _ in differences(check.checks, search.frame, search.key.user_callables):
        if premise.kind == kinds.TENSOR and not isinstance(now, Missing):
            sizes = enumerate(zip(premise.observed["size"], now["size"], strict=False))
            if dims := {dim for dim, (before, size) in sizes if before != size}:
                varying.setdefault(_path_of(table.expression(premise.source), search.frame), set()).update(dims)
    return varying


def _path_of(expression: str, frame: Frame) -> str:
    """Spell a source as `dynamic_arg_dims` takes it, such as "batch.ids", or return an empty string if it cannot be."""
    if not (found := _ARGUMENT.fullmatch(expression)):
        return ""
    name, steps = found[1], re.findall(r"\w+", found[2])
    parameters = inspect.getargs(frame.f_code)
    if name == parameters.varkw:
        return ".".join(steps)
    if name == parameters.varargs:  # only a trampoline has the function that gives these their names
        names = _positional_names(frame.f_locals.get(_TARGET)) if _TARGET in frame.f_locals else []
        position = int(steps[0]) + (len(parameters.args) > 1)  # a method's trampoline takes `self` apart
        return ".".join([names[position], *steps[1:]]) if position < len(names) else ""
    return ".".join([name, *steps])


def _positional_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
