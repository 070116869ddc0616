"""Stand-ins for the small functions of `torch._dynamo` that its bytecode calls, so that a hit need not import it."""

import itertools
import threading
import types
from typing import Any

from magicache import frame_hook
from magicache.artifacts import StoredFrame
from magicache.keys.names import load_module
from magicache.premises import registries


def _nested_function(
    code: types.CodeType,
    scope: dict[str, Any],
    name: str,
    defaults: Any,
    closure: Any,
    keywords: Any,
    hints: Any,
    lazy_hints: Any = None,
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


_STAND_INS: dict[str, Any] = {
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

    def __init__(self, name: str, frame: StoredFrame) -> None:
        self.__name = name
        self.__orders = {id(registries.table(registry)): keys for registry, keys in frame.orders.items()}
        if not frame.uses_streams:
            # On a machine with a GPU, Dynamo has every frame offer the current stream to its graph, even on the CPU.
            self.get_current_stream = self.store_user_object_weakrefs = _nothing

    def dict_keys_getitem(self, mapping: dict[object, object], index: int) -> object:
        return next(itertools.islice(self.__orders.get(id(mapping)) or dict.keys(mapping), index, None))

    def __getattr__(self, name: str) -> Any:
        found = _STAND_INS[name] if name in _STAND_INS else getattr(load_module(self.__name), name)
        setattr(self, name, found)
        return found


frame_hook.shield(DynamoModule.__getattr__.__code__)
