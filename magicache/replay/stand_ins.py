"""Small functions of the compiler that stored code calls, written again so that a hit need not import it."""

from __future__ import annotations

import importlib
import itertools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from magicache.torch_compat import frame_hook


def _nested_function(
    code: types.CodeType,
    scope: dict[str, Any],
    name: str,
    defaults: Any,
    closure: Any,
    keywords: Any,
    hints: Any,
    lazy_hints: object = None,
) -> types.FunctionType:
    function = types.FunctionType(code, scope, name, defaults, closure)
    function.__kwdefaults__ = keywords
    function.__annotations__ = dict(zip(hints[::2], hints[1::2], strict=True)) if type(hints) is tuple else hints or {}
    if lazy_hints is not None:
        function.__annotate__ = lazy_hints  # type: ignore[attr-defined]
    return function


def _set_plainly(target: object, name: str, value: object) -> None:
    base = threading.local if isinstance(target, threading.local) else object
    base.__getattribute__(target, "__dict__")[name] = value  # type: ignore[arg-type]


def _nothing(*unused: object) -> None:
    pass


IN_BYTECODE: dict[str, Any] = {
    "_create_nested_fn": _nested_function,
    "object_setattr_ignore_descriptor": _set_plainly,
    "record_pregraph_bytecode_enter": _nothing,  # these two only mark a span for the profiler
    "record_pregraph_bytecode_exit": _nothing,
    "call_size": lambda tensor, dim: tensor.size(dim),
    "call_stride": lambda tensor, dim: tensor.stride(dim),
    "call_storage_offset": lambda tensor: tensor.storage_offset(),
    "make_cell": lambda value=None: types.CellType(value),
    "object_new": object.__new__,
    "dict_getitem": dict.__getitem__,
    "list_getitem": list.__getitem__,
}


class DynamoModule:
    """Stands for a module of `torch._dynamo`, and imports it only for a name that has no stand-in."""

    def __init__(self, name: str, uses_streams: bool, orders: dict[int, list[object]]) -> None:
        """Stand for the module `name`.

        `orders` has the keys that each dict had when the bytecode was made, by its id.
        """
        self.__name, self.__orders = name, orders
        if not uses_streams:
            # On a machine with a GPU, Dynamo has every frame offer the current stream to its graph, even on the CPU.
            self.get_current_stream = self.store_user_object_weakrefs = _nothing

    def dict_keys_getitem(self, mapping: dict[object, object], index: int) -> object:
        return next(itertools.islice(self.__orders.get(id(mapping)) or dict.keys(mapping), index, None))

    def __getattr__(self, name: str) -> Any:
        found = IN_BYTECODE[name] if name in IN_BYTECODE else getattr(importlib.import_module(self.__name), name)
        setattr(self, name, found)
        return found


frame_hook.shield(DynamoModule.__getattr__.__code__)


def draw_seeds(count: int, device: torch.device) -> torch.Tensor:
    """Do what `torch.ops.prims.inductor_seeds` does. It draws twice, as its check of the arguments draws too."""
    torch.randint(2**63 - 1, [count], device=device)
    return torch.randint(2**63 - 1, [count], device=device)


def without_prims(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Call the ATen code behind each op of `torch.ops.prims`, as calling such an op itself imports Dynamo."""
    if "torch.ops.prims." in module.code:
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload) and hasattr(node.target, "impl_aten"):
                node.target = _by_name(node.target)
        module.recompile()
    return module


def _by_name(prim: Any) -> Callable[..., Any]:
    """Return a function that calls a prim's ATen code, with keywords turned into positional arguments.

    The schema's names for the arguments, which a graph may use, are not always those of the ATen code.
    """

    def run_prim(*args: object, **kwargs: object) -> Any:
        rest = [kwargs.pop(name) for name in positional[len(args) :] if name in kwargs]
        return prim.impl_aten(*args, *rest, **kwargs)

    positional = [argument.name for argument in prim._schema.arguments if not argument.kwarg_only]
    return run_prim


def prepare_libraries() -> None:
    """Do what Dynamo does to a library before it traces, so that a hit finds the library as the trace did."""
    backends = getattr(sys.modules.get("einops._backends"), "_type2backend", None)
    if backends is not None and torch.Tensor not in backends:
        sys.modules["einops"].rearrange(torch.empty(1, device="cpu"), "i -> i")
