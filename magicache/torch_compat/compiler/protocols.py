"""What magicache uses of the compiler's objects during a compile. torch's classes for them are private, and change."""

from __future__ import annotations

from collections.abc import Collection
from types import CodeType
from typing import Any, Protocol

from torch import fx


class Source(Protocol):
    """Where Dynamo found a value. Its `name` is an expression, such as `L['self'].weight`."""

    name: str
    base: Source  # only of one that goes on from another
    member: str  # only of an attribute
    guard_source: Any  # an enum that says what it starts from

    def is_dict_key(self) -> bool: ...
    def __hash__(self) -> int: ...


class Guard(Protocol):
    name: str
    originating_source: Source
    create_fn: Any
    code_list: list[str] | None
    stack: object  # where in Dynamo it was added
    user_stack: object  # and where in the program

    def create_fn_name(self) -> str:
        """Return the kind of the guard, such as TENSOR_MATCH."""


class Variable(Protocol):
    """Stands for a value during a trace. Asking a lazy one for more than `unwrap` makes Dynamo add guards."""

    source: Source | None  # None for one that the trace made
    mutation_type: object
    value: Any  # only of a constant, or of one that holds its object

    def unwrap(self) -> Variable: ...
    def realize(self) -> Variable: ...
    def clone(self, **fields: object) -> Variable: ...
    def get_nn_module_stack_source(self) -> Source: ...  # only of a module
    def is_realized(self) -> bool: ...
    def is_python_constant(self) -> bool: ...
    def as_python_constant(self) -> Any: ...
    def python_type(self) -> type: ...


class Instruction(Protocol):
    opname: str
    offset: int
    arg: int
    argval: str  # only of one that names something


class SideEffects(Protocol):
    id_to_variable: dict[int, Variable]  # by the id of the real object
    store_attr_mutations: dict[Variable, dict[str, Variable]]  # the attributes that the trace has set

    def output_graph_weakref(self) -> OutputGraph: ...
    def store_attr(self, owner: Variable, name: str | None, value: Variable | None) -> None: ...


class Guards(Collection[Guard], Protocol):
    def add(self, guard: Guard, *, collect_debug_stack: bool) -> None: ...


class Tracer(Protocol):
    """Builds the frame's own graph, or a subgraph such as that of a checkpoint."""

    graph: fx.Graph
    parent: Tracer | None


class OutputGraph(Protocol):
    """All that the trace of a frame has gathered so far."""

    guards: Guards
    guard_on_key_order: set[Source]
    aotautograd_guards: list[object]
    traced_code: list[CodeType]
    installed_globals: set[str]
    input_source_to_sizes_strides: dict[Source, dict[str, object]]
    side_effects: SideEffects
    nn_modules: dict[str, object]  # the attributes of the graph
    root_tx: Translator
    root_tracer: Tracer
    current_tracer: Tracer

    def create_node(self, op: str, target: object, args: object, kwargs: object, name: str | None) -> fx.Node: ...
    def mark_bytecode_tracing_stop(self) -> None: ...


class Translator(Protocol):
    """Traces one function: the frame itself, or a call that is inlined. torch's code calls it `tx`."""

    f_code: CodeType
    f_globals: dict[str, Any]
    stack: list[Variable]
    current_instruction: Instruction
    instructions: list[Instruction]
    instruction_pointer: int | None  # the index of the next one
    lineno: int
    output: OutputGraph
    nn_module_stack: dict[str, tuple[str, type]]  # the path and the class of each module that is being called
    speculation_log: Any  # the places at which an earlier attempt at the frame had to break the graph
    symbolic_torch_function_state: Any
    strict_checks_fn: object
    debug_locals: list[object]  # the calls of logging functions that are moved to the end of the graph

    def calc_package(self) -> str: ...
    def call_function(self, callee: Variable, args: list[Variable], kwargs: dict[str, Variable]) -> None: ...
    def push(self, variable: Variable) -> None: ...
    def pop(self) -> Variable: ...


class VariableBuilder(Protocol):
    source: Source


class GuardBuilder(Protocol):
    f_code: CodeType


class GuardManager(Protocol):
    output_graph: OutputGraph
