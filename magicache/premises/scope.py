"""The names that the sources of premises are evaluated with, none of which imports the compiler.

Those with three underscores are spelt as in Dynamo's own guard sources.
"""

import builtins
import collections
import dataclasses
import inspect
import math
import sys
from typing import Any

import torch

from magicache.keys import hidden, names
from magicache.keys.values import outline


def _tuple_iterator_item(iterator: Any, index: int) -> Any:
    _, (items,), position = iterator.__reduce__()
    return items[position + index]


def _plain_tensor(tensor: Any) -> Any:
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return tensor.elem if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def _has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _is_dense(*sizes_and_strides: int) -> int:
    rank = len(sizes_and_strides) // 2
    expected = 1
    for stride, size in sorted(zip(sizes_and_strides[rank:], sizes_and_strides[:rank], strict=True)):
        if size != 1:
            if stride != expected and not (rank == 1 and size < 2):
                return 0
            expected *= size
    return 1


def _call_again(function: Any, *arguments: Any) -> Any:
    """As Dynamo calls it while tracing: random numbers that it draws are put back."""
    with torch.random.fork_rng(devices=[]):
        return function(*arguments)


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
    "call_again": _call_again,
    "signature": _signature,
    "has_tangent": _has_tangent,
    "torch": torch,
    "math": math,
    "inspect": inspect,
    "collections": collections,
    "inf": math.inf,
    "nan": math.nan,
    "device": torch.device,
    "___as_tensor": torch._as_tensor_fullprec,
    "___from_numpy": torch.as_tensor,
    "___dataclass_fields": dataclasses.fields,
    "___namedtuple_fields": lambda value: value._fields,
    "___tuple_iterator_getitem": _tuple_iterator_item,
    "___set_getitem": lambda items, index: list(items)[index],
    "___unwrap_async_collective_tensor": _plain_tensor,
    "___get_torch_function_mode_stack_at": torch._C._get_function_stack_at,
    "IsNonOverlappingAndDenseIndicator": _is_dense,
    "cast_symbool_to_symint_guardless": int,
}


def scope_of(frame: Any) -> dict[str, Any]:
    """Globals for sources. They get the frame's locals as `L`, which is an argument as it changes every call."""
    return {**_HELPERS, "G": frame.f_globals, "B": frame.f_builtins}
