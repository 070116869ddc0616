"""Cut Inductor's Python wrapper down to what a call runs, which needs none of Inductor."""

import ast
import dis
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from magicache.artifacts.pickling import FunctionByValue
from magicache.artifacts.records import Wrapper
from magicache.capture.graph import cpp_kernels, inductor_hooks, triton_kernels
from magicache.capture.graph.cuda_graphs import cuda_graphs_of
from magicache.capture.graph.relocation import Relocation
from magicache.cpython.names import codes_in, home, load_module
from magicache.errors import Unportable
from magicache.fingerprint.values import digest
from magicache.replay.stand_ins import draw_seeds
from magicache.state import operators
from magicache.torch_compat import private
from magicache.torch_compat.compiler import inductor

_OTHER_HEADER = re.compile(r"#\s*include\s*(?!\s|<(torch/|ATen/|c10/|\w+>))")
_INJECTED = {"extern_kernels"}
_SCAFFOLDING = ("async_compile.wait(", "del async_compile", "if __name__ ==", "triton_helpers.set_driver_to_gpu(")


def kernels_in(wrapper: str) -> tuple[list[str], list[str]]:
    """Return the digests of a wrapper's C++ kernels, and the sources of its Triton kernels.

    A C++ kernel that needs a header other than torch's is left out.
    """
    statements = ast.parse(wrapper).body if "async_compile." in wrapper else []
    calls = [each.value for each in statements if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call)]
    cpp, triton = [], []
    for call in calls:
        builder = ".".join(_dotted(call.func))
        if source := cpp_kernels.defined_by(builder, call):
            cpp += [] if _OTHER_HEADER.search(ast.literal_eval(call.args[1])) else [source]
        elif kernel := triton_kernels.defined_by(builder, call):
            triton.append(kernel[1])
    return cpp, triton


class ParsedWrapper:
    """A wrapper's kernels, and its other statements. Raises Unportable for one that does more than define those."""

    def __init__(self, graph: Any, output: inductor_hooks.Output | None, kept: list[int] | None) -> None:
        """Parse the wrapper of Inductor's `graph`. A frozen graph takes only the `kept` inputs."""
        self.graph, self.kept, self.relocation, self._output = graph, kept, Relocation(), output
        self.overwritten = output.overwritten if output else []
        frozen = getattr(graph, "frozen_param_names", None) or ()
        self.constants = dict(graph.constants or {}) | {name: output.scope[name] for name in frozen if output}
        self.cpp: dict[str, str] = {}  # variable -> digest of the source
        self.triton = inductor.separate_kernels(graph)  # variable -> name and source
        self._statements: list[ast.stmt] = []
        for statement in _split_imports(ast.parse(graph.source_code).body):
            if variable := next(_defined(statement), None):
                self._note_kernel(variable, statement)
                self._statements.append(statement)
            elif not _is_scaffolding(statement):
                raise Unportable(f"its wrapper runs {ast.unparse(statement)[:60]}")
        self._statements = self.relocation.applied_to(self._statements)
        self._paths = {statement: _paths_in(statement) for statement in self._statements}
        for path in self._dotted_names(self._needed({"call"}, {*self.cpp, *self.triton})):
            if path[0] in ("async_compile", "CppWrapperCodeCache"):
                raise Unportable(f"its wrapper builds code with {'.'.join(path)}")

    def _note_kernel(self, variable: str, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Assign) and isinstance(call := statement.value, ast.Call):
            builder = ".".join(_dotted(call.func))
            if source := cpp_kernels.defined_by(builder, call):
                self.cpp[variable] = source
            elif kernel := triton_kernels.defined_by(builder, call):
                self.triton[variable] = kernel

    def _needed(self, wanted: set[str], given: set[str]) -> list[ast.stmt]:
        """Return the statements that define the `wanted` names and all that those use, but for the `given` ones."""
        kept: set[ast.stmt] = set()
        while fresh := [s for s in self._statements if s not in kept and wanted.intersection(_defined(s))]:
            kept.update(fresh)
            wanted = wanted | {path[0] for statement in fresh for path in self._paths[statement]} - given
        return [statement for statement in self._statements if statement in kept]

    def _dotted_names(self, statements: list[ast.stmt]) -> set[tuple[str, ...]]:
        return {path for statement in statements for path in self._paths[statement] if len(path) > 1}

    def for_torch(self) -> str:
        """Return the wrapper's source for torch's loader, in which the Triton kernels come from the store."""
        lines = ["from magicache.replay.graph.through_torch import triton_kernel as stored_kernel"]
        lines += [f"{variable} = stored_kernel({digest(source)!r})" for variable, (_, source) in self.triton.items()]
        lines += map(ast.unparse, self._needed({"call", "runner", "recursively_apply_fns"}, set(self.triton)))
        if self.cpp:
            lines.append("async_compile.wait(globals())")
        return "\n".join([*lines, ""])

    def direct(self) -> Wrapper:
        """Return the wrapper for the direct loader, or raise Unportable if it has to load through torch."""
        graph = self.graph
        if others := sorted(set(graph.device_types) - {"cpu", "cuda"}):
            raise Unportable(f"it runs on {others[0]}")
        if graph.torchbind_constants:
            raise Unportable("it holds script objects")
        if inductor.is_wrapped_after_compiling(graph):
            raise Unportable("torch wraps it, as a region or in the program's own CUDA graphs")
        statements = self._needed({"call"}, {*_INJECTED, *self.cpp, *self.triton})
        helpers = _replace_seeds_operator(statements) if "inductor_seeds" in graph.source_code else {}
        if helpers:
            self._paths |= {statement: _paths_in(statement) for statement in statements}
        for statement in list(statements):
            if isinstance(statement, ast.ImportFrom) and _is_compiler(module := statement.module or ""):
                name = statement.names[0].name
                helpers[next(_defined(statement))] = _by_value(getattr(load_module(module), name), f"{module}.{name}")
                statements.remove(statement)
            elif isinstance(statement, ast.Import) and _is_compiler(statement.names[0].name):
                raise Unportable(f"its wrapper needs {statement.names[0].name}")
        paths = self._dotted_names(statements)
        used = sorted(filter(None, map(_operator, paths)))
        if defined_by_compiler := [name for name in used if name.startswith(operators.OF_THE_COMPILER)]:
            raise Unportable(f"its wrapper needs torch.ops.{defined_by_compiler[0]}")
        externs = sorted(path[1] for path in paths if path[0] in _INJECTED)
        cuda_graphs = cuda_graphs_of(self._output) if self._output else None
        return Wrapper(
            code=compile(ast.Module(statements, type_ignores=[]), "<magicache graph>", "exec"),
            kernels=self.cpp | {variable: digest(source) for variable, (_, source) in self.triton.items()},
            helpers=helpers,
            extern_kernels={name: _by_value(inductor.extern_kernel(name), f"Inductor's {name}") for name in externs},
            operators=used,
            constants=self.constants,
            aligned=[] if cuda_graphs and cuda_graphs.graphs else inductor.inputs_to_align(graph),
            mutated=list(graph.mutated_input_idxs),
            overwritten=self.overwritten,
            kept=self.kept,
            cuda_graphs=cuda_graphs,
        )


def _replace_seeds_operator(statements: list[ast.stmt]) -> dict[str, Any]:
    """Put our `draw_seeds` in place of Inductor's operator for seeds, and return the helpers that this needs.

    The wrapper passes that operator as an argument where backward recomputes a random op.
    """
    calls = (node for s in statements for node in ast.walk(s) if isinstance(node, ast.Call) and node.args)
    seeding = [call for call in calls if _operator(_dotted(call.args[0])) == "prims.inductor_seeds"]
    if not (seeding and _draws_the_same_seeds()):
        return {}
    for call in seeding:
        call.args[0] = ast.copy_location(ast.Name("draw_seeds", ast.Load()), call.args[0])
    return {"draw_seeds": draw_seeds}


def _draws_the_same_seeds() -> bool:
    drawn = []
    for draw in (operators.load("prims.inductor_seeds").default, draw_seeds):
        with torch.random.fork_rng(devices=[]):
            drawn.append(torch.cat([draw(2, torch.device("cpu")) for _ in range(2)]))
    return torch.equal(*drawn)


def _is_compiler(module: str) -> bool:
    return module.startswith(private.COMPILER_MODULES)


def _by_value(value: object, name: str) -> Any:
    """Return a helper of the wrapper in a form that loads without Inductor, or raise Unportable.

    A small function of Inductor's that needs nothing else of it is stored whole, not by its name.
    """
    if not _is_compiler(home(value)):
        return value
    if not isinstance(value, types.FunctionType) or value.__closure__:
        raise Unportable(f"its wrapper needs {name}")
    steps = [step for code in codes_in(value.__code__) for step in dis.get_instructions(code)]
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & value.__globals__.keys()
    scope = {name: value.__globals__[name] for name in sorted(used)}
    is_native = all(isinstance(v, types.ModuleType | types.BuiltinFunctionType) for v in scope.values())
    if not is_native or any(_is_compiler(home(v)) for v in scope.values()) or any("IMPORT" in s.opname for s in steps):
        raise Unportable(f"its wrapper needs {name}")
    return FunctionByValue(value, scope)


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            singles = (ast.ImportFrom(statement.module, [name], statement.level) for name in statement.names)
            yield from (ast.copy_location(single, statement) for single in singles)
        else:
            yield statement


def _defined(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        yield from ((name.asname or name.name).partition(".")[0] for name in statement.names)
    elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets):
        yield from (ast.unparse(target) for target in statement.targets)


def _is_scaffolding(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return True
    return ast.unparse(statement).startswith(_SCAFFOLDING)


def _paths_in(statement: ast.stmt) -> set[tuple[str, ...]]:
    """Return every name in a statement, plain or dotted."""
    return {_dotted(node) for node in ast.walk(statement) if isinstance(node, ast.Attribute | ast.Name)}


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*_dotted(node.value), node.attr)
    return (node.id if isinstance(node, ast.Name) else "",)


def _operator(path: tuple[str, ...]) -> str:
    if path[:2] == ("torch", "ops"):
        return ".".join(path[2:4]) if len(path) > 3 else ""
    return f"{inductor.NAMESPACE_ALIASES[path[0]]}.{path[1]}" if path[0] in inductor.NAMESPACE_ALIASES else ""
