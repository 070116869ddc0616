"""Check that the hooks on Dynamo's reads really fire, by tracing a small function that makes each kind of read.

A hook whose target is gone fails at once. One whose target is still there, but which Dynamo does not go through,
would record nothing, and a frame would be stored without the premises that it needs.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo import convert_frame, utils
from torch._guards import CompileContext, compile_context

from magicache.capture.trace.order import ordered_sets
from magicache.capture.trace.reads import real_object
from magicache.capture.trace.trace import Trace, observing
from magicache.errors import log, raise_if_emergency

_ENVIRON, _VARIABLE = os.environ, "MAGICACHE_SELF_CHECK"


class _Finished(BaseException):
    """Ends the trace before Dynamo makes a graph or guards of it. It is also the last object that the trace meets."""


def _inlined(options: Any) -> object:
    return options.get("absent")


def _sample(options: Any, listed: Any, pair: Any, names: Any) -> object:
    import math

    first, _ = pair
    results = [len(pair), _inlined(options), [*listed, *names], math.pi, f"{first}!", _ENVIRON.get(_VARIABLE)]
    return _Finished(results)


@functools.cache
def silent_hooks() -> list[str]:
    """Return the reads that a trace makes and that are not recorded. On a release of torch that we know, none."""
    try:
        trace = _trace_sample()
    except Exception as error:
        raise_if_emergency(error)
        log.debug("the check of our hooks failed", exc_info=True)
        return ["anything"]
    return [read for read, is_recorded in _recorded(trace).items() if not is_recorded]


def _recorded(trace: Trace) -> dict[str, bool]:
    reads = trace.reads
    return {
        "values": any(source.name == "L['pair']" for source in reads.values),
        "attributes": any(attribute.name == "pi" for attribute in reads.attributes),
        "globals": any(name == "_inlined" for _, name, _ in reads.globals),
        "builtins": any("len" in names for _, names in reads.builtins.values()),
        "calls": any(real_object(call.callee) is len for call in reads.calls),
        "inlined calls": reads.inlined > 0 and _inlined.__code__ in trace.code,
        "imports": ("math",) in reads.imports,
        "the members of a set": bool(ordered_sets(reads)),
        "formatted text": "1" in reads.texts,
        "missing keys": any(source.name == "L['options']" for source, _ in reads.keys),
        "the keys of a dict": any(source.name == "L['listed']" for source in reads.whole_dicts),
        "the environment": os.fsencode(_VARIABLE) in reads.variables,
    }


def _trace_sample() -> Trace:
    def meet(value: object, is_called: bool = False) -> None:
        if value is _Finished:
            raise _Finished

    arguments = {"options": {"a": None}, "listed": {"b": None}, "pair": ("1", "2"), "names": {"c", "d"}}
    code = _sample.__code__
    with observing(code, _never, meet, lambda: None) as trace, _uncounted(), contextlib.suppress(_Finished):
        convert_frame.compile_frame(code, globals(), arguments, vars(builtins), (), _never, True, set())
    return trace


@contextlib.contextmanager
def _uncounted() -> Iterator[None]:
    """Keep a trace out of Dynamo's counters, compile ids and metrics."""
    counters = {name: counter.copy() for name, counter in utils.counters.items()}
    metrics = utils.get_metrics_context()
    try:
        with mock.patch.object(metrics, "_on_exit", lambda *_: None), metrics, compile_context(CompileContext(None)):
            yield
    finally:
        utils.counters.clear()
        utils.counters.update(counters)


def _never(*args: object) -> Any:
    raise AssertionError("the sample has no graph and no constant function")
