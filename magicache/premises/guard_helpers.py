"""The functions that the sources of Dynamo's guards call, written again so that a hit need not import Dynamo."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import torch

from magicache.torch_compat import tensors


def _tuple_iterator_item(iterator: Any, index: int) -> Any:
    _, (items,), position = iterator.__reduce__()
    return items[position + index]


def is_async_result(value: object) -> bool:
    """Say whether this is the tensor in which a functional collective wraps a result that it has not waited for."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return collectives is not None and isinstance(value, collectives.AsyncCollectiveTensor)


def _plain_tensor(tensor: Any) -> Any:
    return tensor.elem if is_async_result(tensor) else tensor


def _has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _guarded_state(opaque: object) -> list[object]:
    return [*torch._library.opaque_object.get_opaque_obj_info(type(opaque)).guard_fn(opaque)]


def _is_dense(*sizes_and_strides: int) -> int:
    rank = len(sizes_and_strides) // 2
    expected = 1
    for stride, size in sorted(zip(sizes_and_strides[rank:], sizes_and_strides[:rank], strict=True)):
        if size != 1:
            if stride != expected and not (rank == 1 and size < 2):
                return 0
            expected *= size
    return 1


# The names in the sources of Dynamo's guards.
IN_GUARDS: dict[str, Any] = {
    "___as_tensor": torch._as_tensor_fullprec,
    "___from_numpy": torch.as_tensor,
    "___dataclass_fields": dataclasses.fields,
    "___namedtuple_fields": lambda value: value._fields,
    "___tuple_iterator_getitem": _tuple_iterator_item,
    "___list_reverseiterator_backing_list": lambda iterator: iterator.__reduce__()[1][0],
    "___set_getitem": lambda items, index: list(items)[index],
    "___unwrap_async_collective_tensor": _plain_tensor,
    "___get_torch_function_mode_stack_at": torch._C._get_function_stack_at,
    "IsNonOverlappingAndDenseIndicator": _is_dense,
    "cast_symbool_to_symint_guardless": int,
    "guarded_state": _guarded_state,
    "has_tangent": _has_tangent,
    "is_misaligned": tensors.is_misaligned,
    "is_fake_tensor": lambda tensor: torch._C._is_fake_tensor(tensor),
    "is_cow_tensor": torch._C._is_cow_tensor,
}
