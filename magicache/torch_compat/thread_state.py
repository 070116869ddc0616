"""The state of the thread that decides how any frame is traced."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules import module as nn_module

from magicache.torch_compat import settings

_entered = contextlib.ExitStack()  # for the life of the process
_Guard = torch._C._dynamo.guards.GlobalStateGuard
_included_keys, _excluded_keys = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
_hook_tables = attrgetter(*(f"_global_{way}_{when}hooks" for way in ("forward", "backward") for when in ("pre_", "")))
_DTYPES = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}


def portable_state(outline: Callable[[object], str]) -> dict[str, Any]:
    """As JSON. `outline` gives the fingerprint of a value."""
    state = json.loads(_Guard().__getstate__())
    del state["num_threads"]  # a trait of the host, on which a GPU's code does not depend
    autocast = state.pop("autocast_state")
    enabled = zip(autocast["dtype"], autocast["enabled"], strict=True)
    state["autocast"] = [
        f"{_DTYPES.get(dtype, dtype)} on device type {i}" for i, (dtype, on) in enumerate(enabled) if on
    ]
    state["autocast defaults"] = [autocast["dtype"], autocast["cached_enabled"]]
    state["default_dtype"] = _DTYPES.get(state["default_dtype"], state["default_dtype"])
    state["inference_mode"] = torch.is_inference_mode_enabled()
    state["dispatch keys"] = [repr(keys) for keys in (_included_keys(), _excluded_keys())]
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    state["torch function modes"] = [outline(type(mode)) for mode in modes]
    state["default device"] = str(getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None))
    state["annotations"] = sorted(f"{key}={outline(value)}" for key, value in (_annotations() or {}).items())
    state["forward AD level"] = torch.autograd.forward_ad._current_level
    state["torch.func transforms"] = torch._C._functorch.get_dynamic_layer_stack_depth()
    state["dispatch modes"] = [
        f"{outline(cls)}{', ignoring compiles' if is_quiet else ''}" for cls, is_quiet in _dispatch_modes()
    ]
    state["traceable saved-tensor hooks"] = _has_traceable_hooks()
    state["global module hooks"] = _global_hooks()
    return state


def is_storable(state: dict[str, Any]) -> bool:
    return not (state["torch.func transforms"] or state["traceable saved-tensor hooks"])


def setters() -> list[Callable[[], object]]:
    """Calls that give a new process this thread's state, and the settings of torch that a key holds."""
    backends, devices = torch.backends, ("cpu", "cuda")
    attention = (f"{kind}_sdp" for kind in ("flash", "mem_efficient", "math", "cudnn"))
    precisions = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
    calls: list[tuple[Any, ...]] = [
        (torch.set_num_threads, torch.get_num_threads()),
        (torch.set_default_dtype, torch.get_default_dtype()),
        (_enter, torch.inference_mode, torch.is_inference_mode_enabled()),
        (torch.set_grad_enabled, torch.is_grad_enabled()),
        (torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()),
        (torch._C._set_cudnn_benchmark, backends.cudnn.benchmark),
        (torch._C._set_cudnn_deterministic, backends.cudnn.deterministic),
        *((torch._C._set_fp32_precision_setter, *of, torch._C._get_fp32_precision_getter(*of)) for of in precisions),
        *(
            (getattr(backends.cuda, f"enable_{name}"), getattr(backends.cuda, f"{name}_enabled")())
            for name in attention
        ),
        *((torch.set_autocast_dtype, device, torch.get_autocast_dtype(device)) for device in devices),
        *((torch.set_autocast_enabled, device, torch.is_autocast_enabled(device)) for device in devices),
        *((settings.change, name, value) for name, value in settings.changed().items()),
    ]
    if torch.cuda.is_initialized():
        calls += [(torch.cuda.set_device, torch.cuda.current_device()), (torch.cuda.init,)]
    if default := getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None):
        calls.append((torch.set_default_device, default))
    return [functools.partial(function, *arguments) for function, *arguments in calls]


def _enter(make: Callable[[bool], Any], is_on: bool) -> None:
    _entered.enter_context(make(True) if is_on else contextlib.nullcontext())


class BoundState:
    """Tells quickly whether the state is still what it was when this was made."""

    def __init__(self) -> None:
        self.guard = _Guard()
        self.rest = _rest()

    def holds(self) -> bool:
        return self.guard.check() and _rest() == self.rest


def _rest() -> tuple[object, ...]:
    """What GlobalStateGuard and the dispatch keys in TensorGuards leave out."""
    modes = torch._C._len_torch_function_stack()
    return (
        modes and [type(torch._C._get_function_stack_at(index)) for index in range(modes)],
        modes and getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None),
        dict(_annotations() or ()),
        torch.autograd.forward_ad._current_level,
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch._C._len_torch_dispatch_stack() and _dispatch_modes(),
        _has_traceable_hooks(),
        _global_hooks(),
    )


def _dispatch_modes() -> list[tuple[type, bool]]:
    """Each one's class, and whether Dynamo compiles under it. It leaves a frame to Python under any other."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return [(type(mode), mode.is_infra_mode() or mode.ignore_compile_internals()) for mode in modes]


def _annotations() -> dict[str, Any] | None:
    return torch.fx.traceback.get_current_meta().get("custom")


def _has_traceable_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and isinstance(hooks[0], torch.fx.GraphModule)


def _global_hooks() -> list[int]:
    return [*map(len, _hook_tables(nn_module))]
