"""What `capture/` writes and `replay/` reads. The blobs of a variant are pickles of these records."""

from __future__ import annotations

from types import CodeType
from typing import Any

import torch
from torch import fx

from magicache.artifacts.backward import BackwardGraph
from magicache.record import Record

FORMS = ("graph", "torch graph")  # the roles of a graph as it loads quickest, and as it loads through torch

# Kernels. Within a graph each is known by the digest of its source.


def kernel_role(name: str) -> str:
    """Return the role of the blob that holds a kernel's machine code."""
    return f"kernel-{name}"


def piece_role(role: str, number: int) -> str | None:
    """Return the role under which a frame holds this blob of one of its pieces, or None if it does not need it."""
    if role in FORMS:
        return f"{role} of piece {number}"
    return role if role.startswith(kernel_role("")) else None


class Launch(Record):
    """Says how to start one cubin with torch's static launcher."""

    cubin: str  # its SHA-256
    function: str
    device: int | None  # None for the current one
    warps: int
    shared_bytes: int
    types: str  # a letter for each argument
    null_pointers: int  # that follow the arguments, for scratch memory that the kernel does not use
    flags: tuple[bool, ...]  # trailing arguments of the launcher
    code: CodeType  # defines `run`, which takes the wrapper's arguments, works out the grid and calls `runner`


class Choice(Record):
    """One configuration of a Triton kernel: its block sizes, warps and so on."""

    config: bytes  # a pickled triton.Config
    launch: Launch | None  # None if only Triton can launch it


class TritonKernel(Record):
    name: str
    source: str
    gpu: int | None  # the one that was current, whose index the source may have
    first: Choice  # the first of its candidates
    needs_tuning: bool  # if false, `first` is its only candidate
    always_sets_allocator: bool  # if false, it does so only at its first run. See Note [What Inductor leaves behind]


# Graphs


class CudaGraph(Record):
    """Holds what torch's runtime has to know of a function to record it as a CUDA graph."""

    static: list[int]  # inputs whose addresses stay the same
    device: torch.device
    constants: list[str]  # their names in the wrapper
    keywords: dict[str, Any]


class CudaGraphs(Record):
    graphs: list[CudaGraph]
    are_partitions: bool  # true if each partition of the wrapper has a graph, in order; false if one covers it all
    ends_step_on: torch.device | None  # set for a backward without CUDA graphs whose forward has them
    defaults: dict[str, object]  # of the settings that the runtime reads


class Wrapper(Record):
    """The part of Inductor's Python wrapper that a call runs."""

    code: CodeType
    kernels: dict[str, str]  # variable -> kernel
    helpers: dict[str, Any]
    extern_kernels: dict[str, Any]
    operators: list[str]
    constants: dict[str, Any]
    aligned: list[int]  # inputs that must be copied if they are not aligned
    mutated: list[int]
    overwritten: list[int]  # see Note [Donated buffers]
    kept: list[int] | None  # the inputs that a frozen graph still takes
    cuda_graphs: CudaGraphs | None


class Leaf(Record):
    """A value that a lowered graph takes or returns as it is, such as a plain tensor or a mesh."""

    is_awaited: bool = False  # it may be the result of a collective that is still running
    sizes: tuple[int, ...] = ()  # the dynamic dims, whose sizes follow it
    strides: tuple[int, ...] = ()
    memory: tuple[Any, Any, Any] = (None, (), ())  # of a gradient: its memory format, or else its size and stride


class Subclass(Record):
    """A DTensor or the like. A lowered graph has its parts in its place, and then its dynamic sizes and strides."""

    cls: type
    parts: dict[str, Leaf | Subclass]
    context: Any  # as `__tensor_flatten__` gives it
    size: tuple[int | None, ...]  # None where it is dynamic
    stride: tuple[int | None, ...]
    size_from: str | None  # the part whose size an output takes
    stride_from: str | None
    memory: tuple[Any, Any, Any]


Slot = Leaf | Subclass


class Subclasses(Record):
    """Says which values around a lowered graph are subclasses. See Note [Subclasses around a graph]."""

    inputs: list[Slot]
    outputs: list[Slot]  # what is saved for the backward follows these
    gradients: list[Slot] | None  # that the backward returns


class Plan(Record):
    """Says what has to run around a lowered graph, in place of AOTAutograd's runtime wrappers.

    The forward graph returns new values of inputs, the outputs, bases of views, and what backward needs.
    """

    written_in_graph: list[int]  # inputs whose version counters are to be raised
    written_after: list[tuple[int, bool, bool, bool]]  # input, its data changes, its shape changes, it is a leaf
    outputs: int
    views: list[tuple[int, str, int, bool, Any]]  # output, kind of base, base, requires grad, view steps
    adds_offset_of_base: bool  # to a view that was computed on a copy of its base
    dynamic_dims: list[tuple[int, set[int]]]  # output, dims: a hint for the frame after a graph break
    dynamic_mark: str
    grad_mode_after: bool | None
    autocast: bool
    training: Training | None
    subclasses: Subclasses | None


class Training(Record):
    """Says how the forward and the backward of a graph become one autograd function."""

    detached: list[int]  # inputs that get no gradient
    returns: int
    saved: slice
    saved_unchecked: slice  # tensors that may be written to before backward
    saved_objects: slice  # such as meshes
    saved_sizes: slice
    detached_if_view: list[int]  # among the saved tensors of both kinds
    dynamic_dims_of_saved: list[tuple[int, set[int]]]
    hidden: list[int]  # returns that autograd must not see, as they only describe a view
    unsafe_views: list[int]
    constant: list[int]  # returns with no gradient
    tangents: list[tuple[int, Slot]]  # return, and what its gradient is expected to be
    deterministic: bool | None
    backward_writes_inputs: bool
    always_refuses_double_backward: bool  # if false, it refuses only when an input of the backward requires grad
    generators: list[int]  # the CUDA device of each random op that backward recomputes


class DirectGraph(Record):
    """A graph that runs on magicache's own runtime."""

    plan: Plan
    forward: Wrapper | fx.GraphModule | FxGraph
    backward: Wrapper | fx.GraphModule | FxGraph | None
    backward_graph: BackwardGraph | None  # see Note [Compiled autograd]


class TorchGraph(Record):
    """A graph that runs on torch's runtime."""

    entry: Any  # AOTAutograd's bundled cache entry
    cudagraphs: bool
    tag: str  # torch's cache_key_tag
    overwritten: list[int]  # inputs of its backward


class FxGraph(Record):
    """A graph that runs as Python.

    That of the backend `eager` has no pieces. Others call DDP's buckets, or Inductor's regions.
    """

    module: fx.GraphModule
    pieces: dict[str, tuple[Form, bool]]  # by the name that it calls, and whether each has one output


class BackendsGraph(Record):
    """What a custom backend returned, pickled with the graphs that it calls. See Note [A backend's own result]."""

    pickled: bytes
    pieces: list[Form]


Form = DirectGraph | TorchGraph | FxGraph | BackendsGraph


class Wiring(Record):
    """Says which values each piece takes and gives. They are numbered, starting with the graph's inputs."""

    inputs: int
    calls: list[tuple[int, list[int], range]]  # the number in `piece_role`, what it takes, and what it gives
    outputs: list[int]


class JoinedGraph(Record):
    """A graph that calls pieces, each of which is stored as a graph of its own."""

    forward: Any  # a function that finds the pieces on its first argument. An FX graph would take long to rebuild
    pieces: dict[str, int]  # the name that it calls -> the number in `piece_role`
    piece_ids: list[str]  # of their blobs, so that the id of this blob changes with them, as any graph's does
    wiring: Wiring | None  # None if `forward` does more than pass values on. See Note [Chaining pieces]


class StoredGraph(Record):
    """The content of the blob `graph`. If its form is direct, the blob `torch graph` has it for torch's runtime."""

    form: Form
    cpp_kernels: dict[str, str]  # kernel -> its entry point
    triton_kernels: dict[str, TritonKernel]


# Frames. The first five are the kinds of global that Dynamo installs for its bytecode.


class GraphGlobal(Record):
    held: list[int]  # sources of the tensors that the graph holds
    inlined: list[str]  # kinds of __torch_function__ that the graph already holds


class ResumeGlobal(Record):
    """A resume function, which runs the rest of a function after a graph break."""

    code: CodeType
    form: str  # the bytecode wants `code`, a `function`, or a `factory` that takes the closure
    scope: dict[str, Any]
    imports: dict[str, str]
    is_skipped: bool = False  # Python runs it, as it does a comprehension that has a graph break in it


class ModuleGlobal(Record):
    name: str


class SourceGlobal(Record):
    source: int


class ObjectGlobal(Record):
    value: Any  # None stands for the frame's builtins


Global = GraphGlobal | ResumeGlobal | ModuleGlobal | SourceGlobal | ObjectGlobal


class Lines(Record):
    """Says where the instructions of a traced function were in its file."""

    source: int | None  # that leads to the function or its code; None for the frame's own
    file: str
    tables: list[tuple[int, bytes]]  # co_firstlineno and co_linetable, of its code and of the code inside that


class StoredFrame(Record):
    """The content of the blob `frame`: Dynamo's bytecode, and the globals that it needs."""

    code: CodeType
    globals: dict[str, Global]
    orders: dict[str, list[object]]  # the keys that each of the libraries' registries had
    uses_streams: bool
    lines: list[Lines]  # of the functions that its code was made from
