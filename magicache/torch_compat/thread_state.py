"""The state of the thread that decides how any frame is traced."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules import module as nn_module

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
