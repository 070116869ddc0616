"""The state of the process that decides how an op on DTensors is traced.

Note [The state of DTensor]
DTensor chooses an op's collectives below Dynamo, from tables and flags that no guard covers:

    with loss_parallel():              # adds handlers to DTensor's op dispatcher
        compiled(logits, labels)       # so this graph reduces partial sums, and does not gather the logits

So a graph with DTensors depends on all that the dispatcher holds, and on each flag of DTensor's modules. They are found
by their types and not by their names, so a switch that a release adds counts at once. Like torch.compile, magicache
looks at them when it compiles or loads a graph, and not on later calls.
"""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from magicache.state import layouts
from magicache.torch_compat.releases import if_imported

MODULE = "torch.distributed.tensor"
_WITH_STATE = (MODULE, "torch.distributed.device_mesh", "torch.distributed._functional_collectives")
_FLAGS = (type(None), bool, int, float, str, enum.Enum)
_RNG_TRACKER = f"{MODULE}._random._rng_tracker"
# These only save work: they make the keys of DTensor's own caches, or are such caches.
_CACHES = ("op_to_schema_info", "op_to_schema_info_for_single_dim_strategy", "propagate_op_sharding", "decomp_strategy")


def is_dtensor(value: object) -> bool:
    cls = if_imported(f"{MODULE}.DTensor")
    return cls is not None and isinstance(value, cls)


def is_tensor_meta(value: object) -> bool:
    return type(value) is if_imported(f"{MODULE}._dtensor_spec.TensorMeta")


def with_example_sizes(meta: Any) -> tuple[Any, ...]:
    """Return the fields of a TensorMeta, with each dynamic size as it was in the call that was traced.

    AOTAutograd keeps one for each DTensor that a graph takes or returns. A call reads only its dtype, and gets the
    real sizes from the graph.
    """

    def example(size: Any) -> int:
        return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size

    return torch.Size(map(example, meta.shape)), tuple(map(example, meta.stride)), *meta[2:]


def code_that_makes_a_spec() -> list[CodeType]:
    """Return the code that makes a DTensorSpec. No DTensor has been made in a process where it has not run."""
    spec = if_imported(f"{MODULE}._dtensor_spec.DTensorSpec")
    return [spec.__post_init__.__code__] if spec else []


def modules_with_state() -> list[str]:
    """Return the imported modules that hold state of DTensor.

    One not imported when a compile ends had no part in it.
    """
    imported = sorted(name for name in list(sys.modules) if name.startswith(_WITH_STATE))
    return [name for name in imported if name == MODULE or any(_state_of_module(name))]


def state(modules: list[str]) -> Iterator[tuple[str, object]]:
    """Yield each flag, table and active mesh by its dotted name. See Note [The state of DTensor]."""
    for module in modules:
        yield from _state_of_module(module)
    yield from _state_of_dispatcher()


def tables() -> dict[str, dict[Any, Any]]:
    """Return the tables of the op dispatcher and its sharding propagator, which `register_sharding` adds to."""
    return {name.rpartition(".")[2]: table for name, table in _state_of_dispatcher() if isinstance(table, dict)}


def function_of(rule: Any) -> Any:
    """Unwrap a strategy from the record that torch keeps it in; return any other rule unchanged."""
    return rule.func if type(rule).__module__.startswith(MODULE) and hasattr(rule, "func") else rule


def clear_caches() -> None:
    """Empty the caches in which DTensor keeps what it has computed from a rank's coordinate."""
    if cls := if_imported(f"{MODULE}.DTensor"):
        cls._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        if_imported(f"{MODULE}._redistribute._gen_transform_infos").cache_clear()


def rng_tracker() -> object:
    return if_imported(_RNG_TRACKER)


def _state_of_dispatcher() -> Iterator[tuple[str, object]]:
    if cls := if_imported(f"{MODULE}.DTensor"):
        yield from _parts("DTensor._op_dispatcher", cls._op_dispatcher)


def _state_of_module(module: str) -> Iterator[tuple[str, object]]:
    for name, value in list(vars(sys.modules[module]).items()):
        if name.startswith("__") or name == "TYPE_CHECKING":
            continue
        cls = type(value)
        if issubclass(cls, type) and value.__module__ == module:
            for attribute, member in vars(value).items():
                if isinstance(member, threading.local):
                    yield from _parts(f"{module}.{name}.{attribute}", member)
        elif issubclass(cls, _FLAGS) or (_is_holder_of_state(value) and not _is_imported_into(module, name, value)):
            yield from _parts(f"{module}.{name}", value)


def _is_imported_into(module: str, name: str, value: object) -> bool:
    """Say whether the module that defines its class has this object under the same name, and so lists it."""
    home = type(value).__module__
    return home != module and home.startswith(_WITH_STATE) and getattr(sys.modules.get(home), name, None) is value


def _is_holder_of_state(value: object) -> bool:
    """Say whether this is thread-local, or an object of DTensor's such as its options for context parallelism."""
    cls = type(value)
    if callable(value) or issubclass(cls, _FLAGS) or not hasattr(value, "__dict__"):
        return False
    return issubclass(cls, threading.local) or any(base.__module__.startswith(_WITH_STATE) for base in cls.__mro__)


def _parts(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if not _is_holder_of_state(value) or layouts.describe(value):
        yield name, value
        return
    yield name, type(value)
    properties = [own for own, member in vars(type(value)).items() if isinstance(member, property)]
    for attribute in (*vars(value), *properties):
        if attribute not in _CACHES:
            yield from _parts(f"{name}.{attribute}", getattr(value, attribute))
