"""Cut Inductor's Python wrapper down to what a call runs, which needs none of Inductor."""

import ast
import dis
import types
from collections.abc import Iterator
from typing import Any

import torch

from magicache.artifacts import Wrapper
from magicache.capture import cpp_kernels, triton_kernels
from magicache.errors import Unportable
from magicache.keys.names import codes_in, home, load_module
from magicache.keys.values import digest
from magicache.replay.direct import draw_seeds
from magicache.replay.pickling import FunctionByValue, operator

_INJECTED = {"extern_kernels"}
_NAMESPACE_ALIASES = {"aten": "aten", "inductor_ops": "inductor", "_quantized": "_quantized"}
_COMPILERS_OPERATORS = ("prims.inductor_", "streams.")  # importing Inductor or Dynamo defines these
_SCAFFOLDING = ("async_compile.wait(", "del async_compile", "if __name__ ==", "triton_helpers.set_driver_to_gpu(")


class ParsedWrapper:
    """A wrapper's kernels, and its other statements. Raises Unportable for one that does more than define those."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.cpp: dict[str, str] = {}  # variable -> digest of the source
        # Variable -> name and source. From torch 2.16 kernels are functions, whose sources are kept apart.
        self.triton: dict[str, tuple[str, str]] = dict(getattr(graph, "kernel_sources", {}))
        self._statements: list[ast.stmt] = []
        for statement in _split_imports(ast.parse(graph.source_code).body):
            if variable := next(_defined(statement), None):
                self._note_kernel(variable, statement)
                self._statements.append(statement)
            elif not _is_scaffolding(statement):
                raise Unportable(f"its wrapper runs {ast.unparse(statement)[:60]}")
        for path in _paths(self._needed({"call"}, {*self.cpp, *self.triton})):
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
        """The statements that define the `wanted` names and all that those use, but for the `given` ones."""
        kept: set[ast.stmt] = set()
        while fresh := [s for s in self._statements if s not in kept and wanted.intersection(_defined(s))]:
            kept.update(fresh)
            wanted = wanted | {node.id for s in fresh for node in ast.walk(s) if isinstance(node, ast.Name)} - given
        return [statement for statement in self._statements if statement in kept]

    def for_torch(self) -> str:
        """Source for torch's loader, which takes its Triton kernels from the store."""
        lines = ["from magicache.replay.through_torch import triton_kernel as _stored_kernel"]
        lines += [f"{variable} = _stored_kernel({digest(source)!r})" for variable, (_, source) in self.triton.items()]
        lines += map(ast.unparse, self._needed({"call", "runner", "recursively_apply_fns"}, set(self.triton)))
        return "\n".join([*lines, *["async_compile.wait(globals())"] * bool(self.cpp), ""])

    def direct(self) -> Wrapper:
        """Raises Unportable if this wrapper has to load through torch."""
        from torch._inductor.select_algorithm import extern_kernels

        graph = self.graph
        if others := sorted(set(graph.device_types) - {"cpu", "cuda"}):
            raise Unportable(f"it runs on {others[0]}")
        if graph.torchbind_constants or getattr(graph, "frozen_param_names", None):
            raise Unportable("it holds script objects or frozen weights")
        if getattr(graph, "_wrap_compiled_regions", False):
            raise Unportable("it is wrapped as a region")
        statements = self._needed({"call"}, {*_INJECTED, *self.cpp, *self.triton})
        helpers = _take_primitives(statements)
        for statement in list(statements):
            if isinstance(statement, ast.ImportFrom) and _is_compiler(module := statement.module or ""):
                name = statement.names[0].name
                helpers[next(_defined(statement))] = _by_value(getattr(load_module(module), name), f"{module}.{name}")
                statements.remove(statement)
            elif isinstance(statement, ast.Import) and _is_compiler(statement.names[0].name):
                raise Unportable(f"its wrapper needs {statement.names[0].name}")
        paths = _paths(statements)
        operators = sorted(filter(None, map(_operator, paths)))
        if defined_by_compiler := [name for name in operators if name.startswith(_COMPILERS_OPERATORS)]:
            raise Unportable(f"its wrapper needs torch.ops.{defined_by_compiler[0]}")
        externs = sorted(path[1] for path in paths if path[0] in _INJECTED)
        mutated = list(graph.mutated_input_idxs)
        # From torch 2.13 the wrapper itself aligns the inputs that it only reads.
        aligns_itself = getattr(graph, "_defers_input_alignment", False)
        return Wrapper(
            code=compile(ast.Module(statements, type_ignores=[]), "<magicache graph>", "exec"),
            kernels=self.cpp | {variable: digest(source) for variable, (_, source) in self.triton.items()},
            helpers=helpers,
            extern_kernels={name: _by_value(getattr(extern_kernels, name), f"Inductor's {name}") for name in externs},
            operators=operators,
            constants=dict(graph.constants or {}),
            aligned=[index for index in graph.inputs_to_check if index in mutated or not aligns_itself],
            mutated=mutated,
        )


def _take_primitives(statements: list[ast.stmt]) -> dict[str, Any]:
    """Replace the operator that draws seeds, which is passed as an argument where backward recomputes a random op."""
    helpers = {}
    for call in (node for s in statements for node in ast.walk(s) if isinstance(node, ast.Call) and node.args):
        if _operator(_dotted(call.args[0])) == "prims.inductor_seeds" and _draws_the_same_seeds():
            helpers["draw_seeds"] = draw_seeds
            call.args[0] = ast.copy_location(ast.Name("draw_seeds", ast.Load()), call.args[0])
    return helpers


def _draws_the_same_seeds() -> bool:
    drawn = []
    for draw in (operator("prims.inductor_seeds").default, draw_seeds):
        with torch.random.fork_rng(devices=[]):
            drawn.append(torch.cat([draw(2, torch.device("cpu")) for _ in range(2)]))
    return torch.equal(*drawn)


def _is_compiler(module: str) -> bool:
    return module.startswith(("torch._inductor", "torch._dynamo", "sympy", "triton"))


def _by_value(value: Any, name: str) -> Any:
    """A small function of Inductor's that needs nothing else of it is stored whole, not by its name."""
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


def _paths(statements: list[ast.stmt]) -> set[tuple[str, ...]]:
    """Every dotted name in the statements."""
    return {_dotted(node) for s in statements for node in ast.walk(s) if isinstance(node, ast.Attribute)}


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*_dotted(node.value), node.attr)
    return (node.id if isinstance(node, ast.Name) else "",)


def _operator(path: tuple[str, ...]) -> str:
    if path[:2] == ("torch", "ops"):
        return ".".join(path[2:4]) if len(path) > 3 else ""
    return f"{_NAMESPACE_ALIASES[path[0]]}.{path[1]}" if path[0] in _NAMESPACE_ALIASES else ""
