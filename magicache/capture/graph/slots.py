"""Read from AOTAutograd's metadata which values around a graph are subclasses. See Note [Subclasses around a graph]."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from magicache.artifacts.records import Leaf, Slot, Subclass, Subclasses
from magicache.cpython.names import class_name
from magicache.errors import Unportable

_KNOWN_CLASSES = ("DTensor", "AsyncCollectiveTensor")
Path = tuple[str, ...]  # the attributes that lead from a value to a part of it


def subclasses_of(entry: Any) -> Subclasses | None:
    """Return how a graph's inputs are unwrapped and its results wrapped, or None if none of them needs that."""
    meta, inner = entry.runtime_metadata, entry.maybe_subclass_meta
    awaited = [(index, ()) for index in getattr(meta, "act_input_indices", ())] + getattr(meta, "act_input_paths", [])
    if inner is None and not awaited:
        return None
    inputs = [
        slot_of(each, [tuple(path) for at, path in awaited if at == index])
        for index, each in enumerate(meta.subclass_inp_meta)
    ]
    outputs = [*map(slot_of, meta.subclass_fw_graph_out_meta)]
    if any(map(_may_lack_sizes, outputs)) and sum(map(_width, outputs)) != inner.fw_metadata.num_forward_returns:
        raise Unportable("it needs torch's runtime for the dynamic sizes of a subclass that it returns")
    gradients = inner and inner.grad_input_metas
    return Subclasses(inputs, outputs, [*map(slot_of, gradients)] if gradients else None)


def slot_of(meta: Any, awaited: Collection[Path] = ()) -> Slot:
    """Translate the record that AOTAutograd keeps for one input, output or gradient."""
    layout = getattr(meta, "memory_format", None)
    memory = (layout.memory_format, tuple(layout.size or ()), tuple(layout.stride or ())) if layout else (None, (), ())
    if not hasattr(meta, "attrs"):
        sizes = _marked(getattr(meta, "size_symbol_placeholders", ()))
        strides = _marked(getattr(meta, "stride_symbol_placeholders", ()))
        return Leaf(() in awaited, sizes, strides, memory)
    cls = meta.original_subclass_type
    if not (cls.__module__.startswith("torch.distributed.") and cls.__name__ in _KNOWN_CLASSES):
        raise Unportable(f"it needs torch's runtime for tensor subclasses ({class_name(cls)})")
    parts = {
        name: slot_of(part, [path[1:] for path in awaited if path[:1] == (name,)]) for name, part in meta.attrs.items()
    }
    size, stride = tuple(meta.outer_size), tuple(meta.outer_stride)
    size_from, stride_from = getattr(meta, "outer_size_from_attr", None), getattr(meta, "outer_stride_from_attr", None)
    return Subclass(cls, parts, meta.meta, size, stride, size_from, stride_from, memory)


def records_in(metas: Iterable[Any]) -> Iterator[Any]:
    """Yield AOTAutograd's records for some values, and all that those hold."""
    for meta in metas:
        yield from filter(None, (meta, getattr(meta, "memory_format", None)))
        yield from records_in(getattr(meta, "attrs", {}).values())


def _marked(flags: Iterable[bool]) -> tuple[int, ...]:
    return tuple(dim for dim, flag in enumerate(flags) if flag)


def _may_lack_sizes(slot: Slot) -> bool:
    """Say whether a slot has dynamic sizes that torch, from 2.14, may leave out of a graph's results."""
    if isinstance(slot, Leaf):
        return bool(slot.sizes or slot.strides)
    return bool(slot.size_from or slot.stride_from) or any(map(_may_lack_sizes, slot.parts.values()))


def _width(slot: Slot) -> int:
    """Count the values that stand for a slot in a lowered graph."""
    if isinstance(slot, Leaf):
        return 1 + len(slot.sizes) + len(slot.strides)
    return sum(map(_width, slot.parts.values())) + (*slot.size, *slot.stride).count(None)
