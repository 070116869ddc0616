"""Observe what a compile asks about the rank that it runs on.

Note [What tells ranks apart]
Ranks share a variant unless its compile took something from the rank. Dynamo guards none of that, and DTensor and
Inductor ask below Dynamo. So each way to learn the rank has a hook, and each question becomes a premise:

    x + dist.get_rank()                   # this rank's place in the default group: the variant is for one rank
    F.embedding(ids, sharded_table)       # its place in that mesh dim's group, from which an offset is computed
    t.redistribute(...)                   # of 7 rows over 4 ranks, only the length of its shard: 2, 2, 2 or 1

DTensor also reads the coordinate where it cannot matter, as to compute the length of an even shard. Only the functions
that are named here may do that. Any other read counts, and one that is not understood counts as a read of the rank.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from magicache.config import is_tested
from magicache.cpython.undo import undoing
from magicache.state import distributed, dtensor, meshes
from magicache.state.distributed import Question
from magicache.torch_compat import patches
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function

_C10D, _MESH = "torch.distributed.distributed_c10d", "torch.distributed.device_mesh"
_PASSING_ON = (__name__, patches.__name__, _C10D, _MESH)
# These ask for our own premises, or for a log or a profile. The last copies a mesh's members to its fake.
_NOT_FOR_THE_GRAPH = (
    *("magicache.state.", "logging", "torch._logging", "torch._dynamo.pgo", "torch._dynamo.repro"),
    "torch._library.fake_class_registry",
)
_WATCHED = (
    *(_C10D, "torch._C._distributed_c10d", "torch._dynamo.variables.distr"),
    *("torch.distributed.config", "torch.distributed._collective_config"),
    *(_MESH, "torch.distributed._mesh_layout", "torch.distributed._functional_collectives", dtensor.MODULE),
)
# These take from the coordinate nothing but the lengths of shards.
_NEED_ONLY_LENGTHS = (
    "torch.distributed.tensor:Shard._reduce_shard_tensor",
    "torch.distributed.tensor:Shard._to_new_shard_dim",
    "torch.distributed.tensor._redistribute:_gen_transform_infos_non_cached",
)
_USES_OF_A_TUPLE = """__add__ __contains__ __eq__ __ge__ __getitem__ __getnewargs__ __gt__ __hash__ __iter__ __le__
    __lt__ __mul__ __ne__ __repr__ __rmul__ count index""".split()


def is_watched(module: str) -> bool:
    """Say whether a part of torch.distributed learns the rank only through the hooks. Others keep copies of it."""
    return module.startswith(_WATCHED)


class _Asker(NamedTuple):
    """The code that wants to know about the rank."""

    module: str
    through: list[FrameType]  # the frames of c10d and of the mesh by which it asks, the innermost first

    @classmethod
    def find(cls) -> _Asker:
        frame, through = sys._getframe(), []
        while (module := frame.f_globals.get("__name__") or "") in _PASSING_ON and frame.f_back:
            through += [frame] if module in (_C10D, _MESH) else []
            frame = frame.f_back
        return cls(module, through)

    def calls(self, function: str) -> bool:
        return any(frame.f_code.co_qualname == function for frame in self.through)

    @property
    def counts(self) -> bool:
        """Say whether the answer may get into the graph. A new mesh only keeps it, and is watched in turn."""
        return not (self.module.startswith(_NOT_FOR_THE_GRAPH) or self.calls("DeviceMesh.__init__"))


class _Watched(tuple[Any, ...]):
    """A tuple that reports the first look at any of its items."""

    on_use: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _reporting(method: Function) -> Function:
    def use(self: _Watched, *args: object) -> Any:
        self.on_use()
        return method(self, *args)

    return use


for _name in _USES_OF_A_TUPLE:
    setattr(_Watched, _name, _reporting(getattr(tuple, _name)))


class _Coordinate(_Watched):
    """A mesh's coordinate, which also tells which of its dims is looked at."""

    on_dim: Callable[[int, int], int]  # takes the dim and the place, and returns what to hand out

    def __getitem__(self, dim: Any) -> Any:
        return self.on_dim(dim, tuple.__getitem__(self, dim)) if type(dim) is int else super().__getitem__(dim)


class _Place(int):
    """One dim of a coordinate, in a function that needs only the lengths of shards."""

    group: str


class RankReads:
    """Collects the questions that one frame's compile asks. See Note [What tells ranks apart]."""

    def __init__(self) -> None:
        self._questions: list[Question] = []
        self._always: set[Question] = set()  # the rank itself, if the hooks cannot be relied on
        self._for_lengths: list[list[_Place]] = []  # what was handed to each running function that needs only lengths

    def mark(self) -> int:
        """Return a mark for `since`. All that is done from here on asks anew, as DTensor's caches are emptied."""
        if distributed.has_ranks():
            dtensor.clear_caches()
        return len(self._questions)

    def since(self, mark: int = 0) -> set[Question]:
        """Return the questions that were asked after a mark."""
        return self._always.union(self._questions[mark:])

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Collect the questions that this thread asks during the block."""
        if not distributed.has_ranks():
            yield
            return
        with patched(self._hooks()), undoing() as undo:
            _observing.append(self)
            undo.callback(_observing.remove, self)
            start = self.mark()
            dist.distributed_c10d.get_rank()
            is_seen = bool(self.since(start))
            del self._questions[start:]
            if not (is_seen and is_tested(torch.__version__)):
                self._always = {Question(distributed.default_label())}
            yield

    def _hooks(self) -> dict[str, object]:
        return {
            "torch.distributed:ProcessGroup.rank": self._on_rank,
            "torch.distributed.distributed_c10d:_World.pg_group_ranks": self._on_members,
            "torch.distributed.device_mesh:DeviceMesh.get_coordinate": self._on_coordinate,
            "torch.distributed.device_mesh:DeviceMesh._sym_get_coordinate": self._on_dim_of_coordinate,
            **dict.fromkeys(_NEED_ONLY_LENGTHS, self._needing_only_lengths),
            "torch.distributed.tensor._utils:_compute_local_shape_and_global_offset": self._on_shape_and_offset,
            "torch.distributed.tensor:Shard.local_shard_size_and_offset": self._on_shard,
            "torch.distributed.tensor:Shard._maybe_unpad_tensor_with_sizes": self._on_padded_shard,
            "torch.distributed.tensor.placement_types:_StridedShard.local_shard_size_and_offset": self._on_strided,
        }

    def _note(self, question: Question) -> None:
        """Note a question for each running compile. The fake of a mesh may have kept the hooks of an earlier one."""
        for reads in _observing:
            reads._questions.append(question)

    def _note_place(self, label: str | None = None) -> None:
        """Note that the compile knows this rank's place in a group, or else the rank itself."""
        self._note(Question(label or distributed.default_label()))

    def _on_rank(self, rank: Function, group: Any) -> int:
        asker = _Asker.find()
        if asker.counts:
            if asker.through and asker.through[0].f_code.co_name == "get_rank":  # which always asks the default group
                meant = asker.through[0].f_locals["group"] or group
            else:
                meant = group
            self._note_place(distributed.labels().get(getattr(meant, "group_name", "")))
        return rank(group)

    def _on_members(self, members: Function, world: object) -> object:
        asker = _Asker.find()
        if asker.counts and not asker.calls("get_rank"):
            self._note_place()
        return members(world)

    def _on_coordinate(self, get_coordinate: Function, mesh: Any) -> object:
        """Hand out a coordinate that reports its use. Each op on DTensors fetches it, only to see if it is None."""
        if (coordinate := get_coordinate(mesh)) is None:
            return None
        if _Asker.find().module.startswith("torch._dynamo.variables"):  # which would trace a subclass of tuple
            self._note_coordinate(mesh)
            return coordinate
        watched = _Coordinate(coordinate)
        watched.on_dim = lambda dim, place: self._on_dim(mesh, dim, place)
        watched.on_use = lambda: self._note_coordinate(mesh)
        return watched

    def _on_dim_of_coordinate(self, get_place: Function, mesh: Any, index: int) -> Any:
        """With torch's `compile_on_one_rank`, the place is a symbol that the graph computes."""
        place = get_place(mesh, index)
        return self._on_dim(mesh, index, place) if type(place) is int else place

    def _note_coordinate(self, mesh: Any) -> None:
        for label in meshes.labels_of_dims(mesh) or [distributed.default_label()]:
            self._note_place(label)

    def _on_dim(self, mesh: Any, dim: int, place: int) -> int:
        labels = meshes.labels_of_dims(mesh)
        if not (labels and self._for_lengths):
            self._note_place(labels[dim] if labels else None)
            return place
        handed_out = _Place(place)
        handed_out.group = labels[dim]
        self._for_lengths[-1].append(handed_out)
        return handed_out

    @contextlib.contextmanager
    def _handing_out_places(self) -> Iterator[list[_Place]]:
        self._for_lengths.append([])
        try:
            yield self._for_lengths[-1]
        finally:
            self._for_lengths.pop()

    def _needing_only_lengths(self, function: Function, *args: object, **kwargs: object) -> Any:
        with self._handing_out_places():
            return function(*args, **kwargs)

    def _on_shape_and_offset(self, compute: Function, *args: object, **kwargs: object) -> Any:
        """Count the coordinate only if the caller looks at the offset, which few do."""

        def note_places() -> None:
            for place in places:
                self._note_place(place.group)

        with self._handing_out_places() as places:
            shape, offset = compute(*args, **kwargs)
        if places:
            offset = _Watched(offset)
            offset.on_use = note_places
        return shape, offset

    def _on_shard(self, compute: Function, curr_local_size: Any, num_chunks: int, rank: Any) -> Any:
        length_and_offset = compute(curr_local_size, num_chunks, _plain(rank))
        self._note_length(rank, curr_local_size, num_chunks)
        return length_and_offset

    def _on_padded_shard(self, unpad: Function, dim: int, shard: Any, pads: Any, place: Any, *more: object) -> Any:
        self._note_length(place, shard.size(dim) * len(pads) - sum(pads), len(pads))
        return unpad(dim, shard, pads, _plain(place), *more)

    def _on_strided(
        self, compute: Function, shard: Any, curr_local_size: Any, num_chunks: int, rank: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(rank, _Place) and not _is_multiple(curr_local_size, num_chunks * shard.split_factor):
            self._note_place(rank.group)
        return compute(shard, curr_local_size, num_chunks, _plain(rank), *args, **kwargs)

    def _note_length(self, place: object, size: Any, shards: int) -> None:
        """Note that the compile knows the length of this rank's shard, if shards differ in that."""
        if isinstance(place, _Place) and not _is_multiple(size, shards):
            self._note(Question(place.group, size if type(size) is int else None))


_observing: list[RankReads] = []


def _plain(place: Any) -> Any:
    return int(place) if isinstance(place, _Place) else place


def _is_multiple(size: Any, divisor: int) -> bool:
    """Say whether a size is known to divide evenly, without adding a guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(size % divisor == 0)
