"""The state of the process and of the thread that a compile depends on, and that no source of a frame leads to.

Each part is one row of `PARTS`. The row says how it is read, where it counts, and how a child process gets it. Grad
mode, autocast and the like have no row each, as torch's own `GlobalStateGuard` reads them together.
"""

from __future__ import annotations

import codecs
import contextlib
import enum
import functools
import importlib
import json
import locale
import sys
import warnings
from collections.abc import Callable
from operator import attrgetter, call
from typing import Any

import torch
from torch.nn.modules import module as nn_module

from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import digest
from magicache.record import Record
from magicache.state import settings
from magicache.torch_compat import private
from magicache.torch_compat.releases import if_imported

_GlobalStateGuard = torch._C._dynamo.guards.GlobalStateGuard
_hook_tables = attrgetter(*(f"_global_{way}_{when}hooks" for way in ("forward", "backward") for when in ("pre_", "")))
_DTYPES = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
_MATMUL_FLAGS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
_WITH_A_PRECISION = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
_entered = contextlib.ExitStack()  # for the life of a child process


class Counts(enum.Enum):
    """Says where a part of the state counts."""

    IN_THE_KEY = enum.auto()  # decompositions and lowerings read it, and Dynamo does not guard it
    AT_EACH_CALL = enum.auto()  # it is a premise of every frame, which later calls check again
    AT_LOAD = enum.auto()  # it is a premise of every frame, and torch's own guards check it on later calls
    FOR_UNTRACED_CODE = enum.auto()  # libraries read it for such code, where no instruction shows the read


class Part(Record):
    """One part of the state, with the ways to read it, to spell it and to set it."""

    name: str
    counts: Counts
    read: Callable[[], Any]
    spell: Callable[[Any], Any] = lambda value: value  # turns what was read into JSON
    write: Callable[[Any], object] | None = None  # gives a child process what was read


def key_factors() -> dict[str, str]:
    """Return the parts of the state that are factors of the key."""
    return {name: str(value) for name, value in _spelt(Counts.IN_THE_KEY).items()}


def of_untraced_code() -> dict[str, Any]:
    """Return the parts of the state that every graph with untraced code requires."""
    return _spelt(Counts.FOR_UNTRACED_CODE)


def portable_state() -> dict[str, Any]:
    """Return, as JSON, the state that is a premise of every frame."""
    state = json.loads(_GlobalStateGuard().__getstate__())
    del state["num_threads"]  # a trait of the host, on which a GPU's code does not depend
    autocast = state.pop("autocast_state")
    enabled = [(index, dtype) for index, dtype in enumerate(autocast["dtype"]) if autocast["enabled"][index]]
    state["autocast"] = [f"{_DTYPES.get(dtype, dtype)} on device type {index}" for index, dtype in enabled]
    state["autocast defaults"] = [autocast["dtype"], autocast["cached_enabled"]]
    state["default_dtype"] = _DTYPES.get(state["default_dtype"], state["default_dtype"])
    return state | _spelt(Counts.AT_LOAD) | _spelt(Counts.AT_EACH_CALL)


def is_storable(state: dict[str, Any]) -> bool:
    """Say whether a frame that is compiled in this state can be stored."""
    return not (state["torch.func transforms"] or state["traceable saved-tensor hooks"])


class BoundState:
    """Tells quickly whether the state is still what it was when this was made."""

    def __init__(self) -> None:
        self._guard = _GlobalStateGuard()
        self._readers = [part.read for part in PARTS.values() if part.counts is Counts.AT_EACH_CALL]
        self._values = [read() for read in self._readers]

    def holds(self) -> bool:
        return self._guard.check() and [*map(call, self._readers)] == self._values


def setters() -> list[Callable[[], object]]:
    """Return calls that give a new process the state and the settings of this one, but for the modes of a call."""
    calls: list[tuple[Any, ...]] = [(_write, name, part.read()) for name, part in PARTS.items() if part.write]
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    calls += [(_push_function_mode, mode) for mode in _function_mode_stack() if not _is_default_device(mode)]
    calls += [(_set_matmul_flag, name, getattr(torch.backends.cuda.matmul, name)) for name in _MATMUL_FLAGS]
    calls += [
        (torch.set_num_threads, torch.get_num_threads()),
        (torch.set_default_dtype, torch.get_default_dtype()),
        (torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled()),
        (_set_determinism, torch.are_deterministic_algorithms_enabled(), warns_only),
    ]
    for device in ("cpu", "cuda"):
        calls.append((torch.set_autocast_dtype, device, torch.get_autocast_dtype(device)))
    calls += [(settings.change, name, value) for name, value in settings.changed().items()]
    if torch.cuda.is_initialized():
        calls += [(torch.cuda.set_device, torch.cuda.current_device()), (torch.cuda.init,)]
        if not settings.has_caching_allocator():
            calls.append((torch.cuda.caching_allocator_enable, False))
    return [functools.partial(function, *arguments) for function, *arguments in calls]


def annotation_labels() -> dict[str, Any]:
    """Return a copy of the labels that `torch.fx.traceback.annotate` has set."""
    return dict(torch.fx.traceback.get_current_meta().get("custom") or ())


def _spelt(counts: Counts) -> dict[str, Any]:
    return {name: part.spell(part.read()) for name, part in PARTS.items() if part.counts is counts}


def _write(name: str, value: object) -> None:
    part = PARTS[name]
    if part.write and part.read() != value:
        part.write(value)


def _set_determinism(is_on: bool, warns_only: bool) -> None:
    torch._C._set_deterministic_algorithms(is_on, warn_only=warns_only)


def _set_matmul_flag(name: str, value: bool) -> None:
    if getattr(torch.backends.cuda.matmul, name) != value:
        setattr(torch.backends.cuda.matmul, name, value)


def _push_function_mode(mode: object) -> None:
    private.push_function_mode(mode)


def _is_default_device(mode: object) -> bool:
    return type(mode) is if_imported("torch.utils._device.DeviceContext")


def _set_annotations(labels: dict[str, Any]) -> None:
    _entered.enter_context(torch.fx.traceback.annotate(labels))


def _set_raised_warnings(filters: list[Any]) -> None:
    warnings.filters[:] = [*filters, *(entry for entry in warnings.filters if entry[0] != "error")]  # type: ignore[index]


def _outline(value: object) -> str:
    return fingerprint(value, Depth.OUTLINE)


def _flags(backend: str, *names: str) -> Part:
    """Make the row for some attributes of a module in `torch.backends`."""
    module = getattr(torch.backends, backend)

    def write(values: tuple[object, ...]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(module, name, value)

    return Part(f"torch.backends.{backend}", Counts.IN_THE_KEY, lambda: attrgetter(*names)(module), write=write)


def _attention() -> tuple[bool, ...]:
    cuda = torch.backends.cuda
    enabled = [getattr(cuda, f"{backend}_sdp_enabled")() for backend in _ATTENTION_BACKENDS]
    return (*enabled, cuda.fp16_bf16_reduction_math_sdp_allowed())


def _set_attention(values: tuple[bool, ...]) -> None:
    *enabled, may_reduce_in_half = values
    for backend, is_enabled in zip(_ATTENTION_BACKENDS, enabled, strict=True):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(is_enabled)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(may_reduce_in_half)


def _precisions() -> list[str]:
    return [torch._C._get_fp32_precision_getter(backend, op) for backend, op in _WITH_A_PRECISION]


def _set_precisions(precisions: list[str]) -> None:
    for (backend, op), precision in zip(_WITH_A_PRECISION, precisions, strict=True):
        torch._C._set_fp32_precision_setter(backend, op, precision)


def _dispatch_keys() -> list[str]:
    return [repr(torch._C._dispatch_tls_local_include_set()), repr(torch._C._dispatch_tls_local_exclude_set())]


def _function_mode_stack() -> list[object]:
    return [torch._C._get_function_stack_at(index) for index in range(private.function_mode_count())]


def _function_modes() -> list[type]:
    return [*map(type, _function_mode_stack())] if private.function_mode_count() else []


def _default_device() -> torch.device | None:
    """Return the default device, if one is set. torch keeps it as a function mode, so there is none without a mode."""
    return if_imported("torch.utils._device.CURRENT_DEVICE") if private.function_mode_count() else None


def _dispatch_modes() -> list[tuple[type, bool]]:
    """Return the class of each dispatch mode, and whether Dynamo compiles under it or leaves the frame to Python."""
    if not (count := torch._C._len_torch_dispatch_stack()):
        return []
    modes = map(torch._C._get_dispatch_stack_at, range(count))
    return [(type(mode), mode.is_infra_mode() or mode.ignore_compile_internals()) for mode in modes]


def _spell_dispatch_modes(modes: list[tuple[type, bool]]) -> list[str]:
    return [_outline(cls) + (", ignoring compiles" if is_quiet else "") for cls, is_quiet in modes]


def _spell_items(items: dict[str, object]) -> list[str]:
    return sorted(f"{name}={_outline(value)}" for name, value in items.items())


def _has_traceable_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and isinstance(hooks[0], torch.fx.GraphModule)


def _print_options() -> dict[str, object]:
    """Return what `torch.set_printoptions` and numpy's have set."""
    of_numpy = sys.modules["numpy"].get_printoptions() if "numpy" in sys.modules else {}
    formatters = of_numpy.pop("formatter", None) or {}
    groups = {"torch": vars(private.TENSOR_PRINTING), "numpy": of_numpy, "formatter": formatters}
    return {f"{group} {name}": value for group, options in groups.items() for name, value in options.items()}


def _set_print_options(options: dict[str, object]) -> None:
    groups: dict[str, dict[str, object]] = {"torch": {}, "numpy": {}, "formatter": {}}
    for key, value in options.items():
        group, name = key.split()
        groups[group][name] = value
    vars(private.TENSOR_PRINTING).update(groups["torch"])
    if groups["numpy"]:
        importlib.import_module("numpy").set_printoptions(**groups["numpy"], formatter=groups["formatter"] or None)


def _locale() -> list[object]:
    numbers = locale.localeconv()
    encoding = codecs.lookup(locale.getpreferredencoding(do_setlocale=False)).name
    return [encoding, numbers["decimal_point"], numbers["thousands_sep"], numbers["grouping"]]


def _raised_warnings() -> list[Any]:
    """Return the filters that turn warnings into errors.

    Only a warning that is raised can change what code does next.
    """
    return [entry for entry in warnings.filters if entry[0] == "error"]


def _hashed(value: object) -> str:
    return f"#{digest(value)}"


_ROWS = [
    _flags("mkldnn", "enabled", "deterministic"),
    _flags("cudnn", "enabled", "benchmark", "deterministic"),
    _flags("opt_einsum", "enabled", "strategy"),
    Part("torch.backends.attention", Counts.IN_THE_KEY, _attention, write=_set_attention),
    Part(
        "torch.backends.fp32_precision",
        Counts.IN_THE_KEY,
        _precisions,
        lambda precisions: [precision.replace("none", "ieee") for precision in precisions],
        _set_precisions,
    ),
    Part(
        "torch.backends.mha",
        Counts.IN_THE_KEY,
        torch.backends.mha.get_fastpath_enabled,
        write=torch.backends.mha.set_fastpath_enabled,
    ),
    Part(
        "torch.backends.fill_uninitialized_memory",
        Counts.IN_THE_KEY,
        torch._C._get_deterministic_fill_uninitialized_memory,
        write=torch._C._set_deterministic_fill_uninitialized_memory,
    ),
    Part(
        "GPU processors set aside",
        Counts.IN_THE_KEY,
        torch._C._get_sm_carveout_experimental,
        lambda count: count or "",
        torch._C._set_sm_carveout_experimental,
    ),
    Part("inference_mode", Counts.AT_LOAD, torch.is_inference_mode_enabled),
    Part("dispatch keys", Counts.AT_LOAD, _dispatch_keys),
    Part("torch function modes", Counts.AT_EACH_CALL, _function_modes, lambda classes: [*map(_outline, classes)]),
    Part("default device", Counts.AT_EACH_CALL, _default_device, str, torch.set_default_device),
    Part("annotations", Counts.AT_EACH_CALL, annotation_labels, _spell_items, _set_annotations),
    Part("forward AD level", Counts.AT_EACH_CALL, lambda: torch.autograd.forward_ad._current_level),
    Part("torch.func transforms", Counts.AT_EACH_CALL, torch._C._functorch.get_dynamic_layer_stack_depth),
    Part("dispatch modes", Counts.AT_EACH_CALL, _dispatch_modes, _spell_dispatch_modes),
    Part("traceable saved-tensor hooks", Counts.AT_EACH_CALL, _has_traceable_hooks),
    Part("global module hooks", Counts.AT_EACH_CALL, lambda: [*map(len, _hook_tables(nn_module))]),
    Part(
        "print options",
        Counts.FOR_UNTRACED_CODE,
        _print_options,
        lambda options: _hashed(_spell_items(options)),
        _set_print_options,
    ),
    Part("the locale", Counts.FOR_UNTRACED_CODE, _locale, str),
    Part(
        "the warnings that are errors",
        Counts.FOR_UNTRACED_CODE,
        _raised_warnings,
        lambda filters: _hashed([*map(str, filters)]),
        _set_raised_warnings,
    ),
]
PARTS = {part.name: part for part in _ROWS}
