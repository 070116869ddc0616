"""Distributed programs and changes to them, put together from where a DTensor lives, its layout and the switches."""

import contextlib
import dataclasses
import importlib
import math
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.distributed.config
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _redistribute, _utils, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel, implicit_replication, local_map, register_sharding
from torch.distributed.tensor.experimental._attention import _cp_options, set_rotate_method
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.functional import scaled_dot_product_attention

with contextlib.suppress(ImportError):  # its constants count as DTensor's state, and a played process cannot forget it
    importlib.import_module("torch.distributed.tensor.experimental._context_parallel._sharding_rules")

DISPATCHER = DTensor._op_dispatcher
PLACEMENTS = {"S0": Shard(0), "S1": Shard(1), "R": Replicate(), "P": Partial()}
MESHES = {2: [(2,), (1, 2), (2, 1)], 3: [(3,)], 4: [(4,), (2, 2)], 6: [(2, 3), (3, 2)], 8: [(2, 4), (4, 2)]}


@dataclasses.dataclass(frozen=True)
class Program:
    place: str
    body: str
    backend: str = "aot_eager"
    aot: bool = True
    dynamic: str = ""  # "all", or "rows" for a mark on the first dim
    mesh: tuple[int, ...] = (2,)
    rank: int = 0
    order: str = "by rows"  # of the ranks in the mesh; or "by columns", or "backwards"
    has_run_eagerly: bool = False  # which fills DTensor's caches
    is_flattened: bool = False
    shape: tuple[int, int] = (6, 6)
    is_transposed: bool = False
    placements: tuple[str, ...] = ("S0",)
    requires_grad: bool = True
    switches: frozenset[str] = frozenset()


# What a program computes from its DTensor


def replicated(t):
    return t.redistribute(placements=[Replicate()] * t.device_mesh.ndim)


def cross_entropy(t):
    labels = DTensor.from_local(torch.arange(t.shape[0]) % 2, t.device_mesh, [Replicate()] * t.device_mesh.ndim)
    return F.cross_entropy(t, labels, reduction="sum")


def attention(t):
    """This avoids the function that context parallelism puts into `F`, which torch can trace for minutes on a CPU."""
    heads = t.to_local()[None, None]
    return scaled_dot_product_attention(heads, heads, heads)


def looked_up(t):
    ids = DTensor.from_local(torch.tensor([0, 1, 1, 0]), t.device_mesh, [Replicate()] * t.device_mesh.ndim)
    return replicated(F.embedding(ids, t))


def summed_over(group_of):
    return lambda t: collectives.all_reduce(t.to_local().detach(), "sum", group_of(t.device_mesh))


def plus(number_from):
    return lambda t: t.to_local() + number_from(t.device_mesh)


def written_to(t):
    with torch.no_grad():
        t.mul_(2)
    return t + 1


BODIES = {
    "plus the rank": plus(lambda mesh: dist.get_rank()),
    "plus the rank in a group": plus(lambda mesh: dist.get_rank(mesh.get_group(0))),
    "plus the group's own rank": plus(lambda mesh: mesh.get_group(mesh.ndim - 1).rank()),
    "plus the last coordinate": plus(lambda mesh: mesh.get_coordinate()[-1]),
    "plus the place in a submesh": plus(lambda mesh: mesh["data"].get_local_rank()),
    "plus the first of a group": plus(lambda mesh: dist.get_process_group_ranks(mesh.get_group(0))[0]),
    "plus a global rank": plus(lambda mesh: dist.get_global_rank(mesh.get_group(0), 0)),
    "summed over a dim": summed_over(lambda mesh: (mesh, 0)),
    "summed over a group": summed_over(lambda mesh: mesh.get_group(mesh.ndim - 1)),
    "summed over a submesh": summed_over(lambda mesh: mesh["data"]),
    "on a submesh": lambda t: DTensor.from_local(t.to_local().detach(), t.device_mesh["data"], [Partial()]).sin(),
    "looked up": looked_up,
    "new zeros": lambda t: t.new_zeros(t.shape) + t,
    "unsqueezed": lambda t: t.sin().reshape(t.shape[0], 1, t.shape[1]),
    "transposed": lambda t: t.sin().t(),
    "expanded": lambda t: t[None].expand(2, *t.shape) * 2,
    "written to": written_to,
    "attention": attention,
    "doubled": lambda t: t * 2,
    "divided by the rows": lambda t: t.to_local().sum() / t.shape[0],
    "scaled by a stride": lambda t: t.to_local() * t.stride(0),
    "mean": lambda t: t.mean(0),
    "gathered": lambda t: t.full_tensor().sin(),
    "replicated": replicated,
    "resharded": lambda t: t.redistribute(placements=[Shard(1)] * t.device_mesh.ndim),
    "sine": lambda t: t.sin(),
    "product": lambda t: t @ t.t(),
    "log_softmax": lambda t: t.log_softmax(-1),
    "cross_entropy": cross_entropy,
    "with a plain tensor": lambda t: t * torch.arange(1.0, t.shape[1] + 1),
    "dropout": lambda t: F.dropout(t, 0.5),
    "by the coordinate": lambda t: t.to_local() + t.device_mesh.get_local_rank(0),
    "local_map": lambda t: local_map(torch.cos, out_placements=list(t.placements))(t),
    "on the current mesh": lambda t: DTensor.from_local(t.to_local()),
}
# The bodies whose results or errors a switch decides. A program with one of them mostly changes that switch.
SWITCHES_OF_BODIES = {
    "attention": ["context_parallel"],
    "log_softmax": ["loss_parallel"],
    "cross_entropy": ["loss_parallel"],
    "with a plain tensor": ["implicit_replication"],
    "sine": ["register_sharding", "a handler", "explicit redistribution"],
    "product": ["explicit redistribution"],
    "resharded": ["cheapest plan", "no merged collectives"],
    "replicated": ["cheapest plan", "no merged collectives"],
    "dropout": ["RNG tracker", "RNG tracker without regions"],
    "on the current mesh": ["current mesh"],
}

# Where the DTensor lives. Each of these gives the function to compile, and its arguments.


class Holder(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self):
        return self.body(self.t)


def in_a_module(body, t, register):
    holder = Holder(body)
    register(holder, "t", t)
    return holder, ()


def in_a_global(body, t):
    globals()["GLOBAL"] = t
    return lambda: body(GLOBAL), ()  # noqa: F821


def in_an_object(body, t):
    return lambda batch: body(batch.t), (types.SimpleNamespace(t=t),)


def made_inside(body, t):
    mesh, placements, shape, stride = t.device_mesh, t.placements, tuple(t.shape), t.stride()
    return lambda x: body(DTensor.from_local(x, mesh, placements, shape=shape, stride=stride)), (t.to_local(),)


PLACES = {
    "argument": lambda body, t: (lambda x: body(x), (t,)),
    "nested": lambda body, t: (lambda batch: body(batch["inputs"][0][1]), ({"inputs": [(None, t)]},)),
    "object": in_an_object,
    "parameter": lambda body, t: in_a_module(body, t, nn.Module.register_parameter),
    "buffer": lambda body, t: in_a_module(body, t, nn.Module.register_buffer),
    "attribute": lambda body, t: in_a_module(body, t, setattr),
    "closure": lambda body, t: (lambda: body(t), ()),
    "global": in_a_global,
    "inside": made_inside,
}

# What a program can switch. Each is a context manager that takes the mesh.


@contextlib.contextmanager
def with_a_sharding_rule(mesh):
    tables = [table for table in vars(DISPATCHER.sharding_propagator).values() if isinstance(table, dict)]
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.enter_context(mock.patch.dict(table))
            table.pop(torch.ops.aten.sin.default, None)
        register_sharding(torch.ops.aten.sin.default)(lambda t: [([Replicate()], [Replicate()])])
        yield


def sine_as_cosine(op, args, kwargs):
    return args[0].cos()


@contextlib.contextmanager
def rotating_by_all_to_all(mesh):
    with mock.patch.object(_cp_options, "rotate_method", _cp_options.rotate_method):
        set_rotate_method("alltoall")
        yield


class Tracker:
    """In place of DTensor's own tracker, which needs a GPU."""

    def __init__(self, has_regions):
        self.distribute_region_enabled = has_regions

    @contextlib.contextmanager
    def _distribute_region(self, spec, generator=None):
        raise RuntimeError("this tracker has no regions")
        yield


def with_a_tracker(has_regions):
    return lambda mesh: mock.patch("torch.distributed.tensor._random._rng_tracker", Tracker(has_regions))


@contextlib.contextmanager
def with_loss_parallel(mesh):
    """torch's own context stays on after an error in it."""
    with mock.patch.dict(DISPATCHER._custom_op_handlers), loss_parallel():
        yield


SWITCHES = {
    "loss_parallel": with_loss_parallel,
    "implicit_replication": lambda mesh: implicit_replication(),
    "context_parallel": lambda mesh: context_parallel(mesh["data"], buffers=[torch.zeros(48)], buffer_seq_dims=[0]),
    "rotate method": rotating_by_all_to_all,
    "no load balancing": lambda mesh: mock.patch.object(_cp_options, "enable_load_balance", False),
    "register_sharding": with_a_sharding_rule,
    "a handler": lambda mesh: mock.patch.dict(
        DISPATCHER._custom_op_handlers, {torch.ops.aten.sin.default: sine_as_cosine}
    ),
    "cheapest plan": lambda mesh: _redistribute.use_min_cost_redistribution_plan(),
    "no merged collectives": lambda mesh: _redistribute.disable_redistribute_transform_optimization(),
    "explicit redistribution": lambda mesh: _utils.ExplicitRedistributionContext(strict=True),
    "current mesh": lambda mesh: mesh,
    "RNG tracker": with_a_tracker(True),
    "RNG tracker without regions": with_a_tracker(False),
    "compile_on_one_rank": lambda mesh: torch.distributed.config.patch(compile_on_one_rank=True),
}

# Running one


def mesh_of(program):
    ranks = torch.arange(math.prod(program.mesh))
    ranks = ranks.flip(0) if program.order == "backwards" else ranks
    ranks = ranks.view(program.mesh[::-1]).t() if program.order == "by columns" else ranks.view(program.mesh)
    mesh = DeviceMesh("cpu", ranks, mesh_dim_names=("data", "model")[: ranks.ndim])
    if program.is_flattened and mesh.ndim > 1:
        mesh._flatten()
    return mesh


def dtensor_of(program, mesh):
    """It is made with no collective."""
    whole = torch.arange(float(math.prod(program.shape))).sin().view(program.shape)
    whole = whole.t().contiguous().t() if program.is_transposed else whole
    placements = [PLACEMENTS[name] for name in program.placements]
    shards = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(whole, mesh, shards, src_data_rank=None).to_local().clone()
    t = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
    if program.place == "parameter":
        return nn.Parameter(t, program.requires_grad)
    return t.requires_grad_(program.requires_grad)


def seen_of(tensor):
    if isinstance(tensor, DTensor):
        layout = (tuple(tensor.shape), tensor.stride(), str(tensor.placements), tensor.device_mesh.mesh.tolist())
        return *layout, seen_of(tensor.to_local())
    return None if tensor is None else (tuple(tensor.shape), [round(x, 3) + 0.0 for x in tensor.flatten().tolist()])


def run(program, compile_):
    """What this rank sees of the result and of the gradient."""
    mesh = mesh_of(program)
    t = dtensor_of(program, mesh)
    target, arguments = PLACES[program.place](BODIES[program.body], t)
    if program.dynamic == "rows":
        torch._dynamo.maybe_mark_dynamic(arguments[0] if program.place == "inside" else t, 0)
    with contextlib.ExitStack() as stack:
        for name in sorted(program.switches):
            stack.enter_context(SWITCHES[name](mesh))
        if program.has_run_eagerly:
            with contextlib.suppress(Exception):
                BODIES[program.body](dtensor_of(program, mesh))
        torch.manual_seed(0)
        result = compile_(target, dynamic=program.dynamic == "all" or None)(*arguments)
        if result.requires_grad:
            local = result.to_local() if isinstance(result, DTensor) else result
            local.square().sum().backward()
    return seen_of(result), seen_of(t), seen_of(t.grad)


# Generating them. Each change takes a `random.Random` and a program, and gives the fields to replace.


def _placements(rng, mesh):
    return tuple(rng.choice(["S0", "S0", "S1", "S1", "R", "P"]) for _ in mesh)


def _on_mesh(rng, program, mesh):
    placements = program.placements if len(mesh) == len(program.mesh) else _placements(rng, mesh)
    return {"mesh": mesh, "rank": program.rank % math.prod(mesh), "placements": placements}


def _one_size_by(steps):
    def change(rng, program):
        sharded = [int(name[1]) for name in program.placements if name[0] == "S"]
        shape, dim = list(program.shape), rng.choice([*sharded, *sharded, 0, 1])
        shape[dim] = max(2, shape[dim] + rng.choice(steps))
        return {"shape": tuple(shape)}

    return change


def _switch(rng, program):
    own = SWITCHES_OF_BODIES.get(program.body)
    name = rng.choice(own if own and rng.random() < 0.75 else sorted(SWITCHES))
    return {"switches": program.switches ^ {name}}


OF_ANY_JOB = {
    "uneven shards": _one_size_by([-1, 1]),
    "global shape": _one_size_by([-4, -2, 2, 6]),
    "global stride": lambda rng, program: {"is_transposed": not program.is_transposed},
    "placements": lambda rng, program: {"placements": _placements(rng, program.mesh)},
    "requires_grad": lambda rng, program: {"requires_grad": not program.requires_grad},
    "switch": _switch,
}
# A job of real ranks cannot make these.
OF_A_PLAYED_JOB = {
    "mesh shape": lambda rng, program: _on_mesh(rng, program, rng.choice(MESHES[math.prod(program.mesh)])),
    "mesh order": lambda rng, program: {"order": rng.choice(["by rows", "by columns", "backwards"])},
    "flattened mesh": lambda rng, program: {"is_flattened": not program.is_flattened},
    "world size": lambda rng, program: _on_mesh(rng, program, rng.choice(MESHES[rng.choice(list(MESHES))])),
    "rank": lambda rng, program: {"rank": rng.randrange(math.prod(program.mesh))},
}
_WEIGHTS = {"uneven shards": 4, "switch": 6, "rank": 2}


def first_program(rng, is_played):
    body = rng.choice(sorted(BODIES))
    mesh = rng.choice(MESHES[rng.choice(list(MESHES))]) if is_played else (2,)
    is_loss = "loss_parallel" in SWITCHES_OF_BODIES.get(body, ())
    needed = {"with a plain tensor": ["implicit_replication"], "on the current mesh": ["current mesh"]}
    return Program(
        place=rng.choice(sorted(PLACES)),
        body=body,
        backend=rng.choice(["aot_eager"] * 7 + ["eager"]),
        aot=rng.random() < 0.8,
        dynamic=rng.choice(["", "", "", "", "rows", "all"]),
        mesh=mesh,
        rank=rng.randrange(math.prod(mesh)) if is_played else 0,
        shape=(rng.choice([5, 7, 10, 11, 12, 24]), rng.choice([5, 9, 12, 24])),
        placements=("R", "S1")[-len(mesh) :] if is_loss else _placements(rng, mesh),
        requires_grad=rng.random() < 0.5,
        has_run_eagerly=rng.random() < 0.5,
        switches=frozenset(needed.get(body, ())),
    )


def changed(rng, program, is_played):
    """The kind of a change, and the program after it."""
    changes = OF_ANY_JOB | (OF_A_PLAYED_JOB if is_played else {})
    while True:
        [kind] = rng.choices(list(changes), [_WEIGHTS.get(name, 1) for name in changes])
        after = dataclasses.replace(program, **changes[kind](rng, program))
        if after != program and (len(after.mesh) > 1 or kind != "flattened mesh"):
            return kind, after
