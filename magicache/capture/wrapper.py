"""Cut Inductor's Python wrapper down to what a call runs, which needs none of Inductor."""

import ast
import dis
import types
from collections.abc import Iterator
from typing import Any

from magicache.errors import Unportable
from magicache.keys.names import codes_in, home, load_module
from magicache.replay.pickling import FunctionByValue
from magicache.replay.through_torch import source_digest

_INJECTED = {"extern_kernels"}
_NAMESPACE_ALIASES = {"aten": "aten", "inductor_ops": "inductor", "_quantized": "_quantized"}


def program_of(graph: Any) -> dict[str, Any]:
    """What replay.graphs makes a program from, or Unportable if this wrapper has to load through torch."""
    from torch._inductor.select_algorithm import extern_kernels

    if set(graph.device_types) - {"cpu"} or graph.torchbind_constants or getattr(graph, "frozen_param_names", None):
        raise Unportable("it is not a plain CPU graph")
    if getattr(graph, "_wrap_compiled_regions", False):
        raise Unportable("it is wrapped as a region")
    statements, kernels = [], {}
    for statement in _split_imports(ast.parse(graph.source_code).body):
        if source := _kernel_source(statement):
            kernels[next(_defined(statement))] = source
        elif next(_defined(statement), None):
            statements.append(statement)
        elif not _is_scaffolding(statement):
            raise Unportable(f"its wrapper runs {ast.unparse(statement)[:60]}")
    module = ast.Module(_needed_by("call", statements), type_ignores=[])
    helpers = {}
    for statement in [s for s in module.body if isinstance(s, ast.ImportFrom) and _is_compiler(s.module or "")]:
        helper = _by_value(getattr(load_module(statement.module or ""), statement.names[0].name, None))
        if isinstance(helper, FunctionByValue):
            helpers[next(_defined(statement))] = helper
            module.body.remove(statement)
    paths = {_dotted(node) for node in ast.walk(module) if isinstance(node, ast.Attribute)}
    if any(path[0] in ("async_compile", "CppWrapperCodeCache") for path in paths):
        raise Unportable("its wrapper builds code in another way")
    return {
        "code": compile(module, "<magicache graph>", "exec"),
        "kernels": kernels,
        "helpers": helpers,
        "extern_kernels": {
            path[1]: _by_value(getattr(extern_kernels, path[1])) for path in sorted(paths) if path[0] in _INJECTED
        },
        "operators": sorted(filter(None, map(_operator, paths))),
        "constants": dict(graph.constants or {}),
        "aligned": list(graph.inputs_to_check),
        "mutated": list(graph.mutated_input_idxs),
    }


def _is_compiler(module: str) -> bool:
    return module.startswith(("torch._inductor", "torch._dynamo", "sympy"))


def _by_value(value: Any) -> Any:
    """A small function of Inductor's that needs nothing else of it is stored whole, not by its name."""
    if not isinstance(value, types.FunctionType) or not _is_compiler(home(value)) or value.__closure__:
        return value
    steps = [step for code in codes_in(value.__code__) for step in dis.get_instructions(code)]
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & value.__globals__.keys()
    scope = {name: value.__globals__[name] for name in sorted(used)}
    is_native = all(isinstance(v, types.ModuleType | types.BuiltinFunctionType) for v in scope.values())
    if not is_native or any(_is_compiler(home(v)) for v in scope.values()) or any("IMPORT" in s.opname for s in steps):
        return value
    return FunctionByValue(value, scope)


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            singles = (ast.ImportFrom(statement.module, [name], statement.level) for name in statement.names)
            yield from (ast.copy_location(single, statement) for single in singles)
        else:
            yield statement


def _kernel_source(statement: ast.stmt) -> str | None:
    call = statement.value if isinstance(statement, ast.Assign) else None
    if isinstance(call, ast.Call) and _dotted(call.func) == ("async_compile", "cpp_pybinding") and not call.keywords:
        return source_digest(*map(ast.literal_eval, call.args))
    return None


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
    return ast.unparse(statement).startswith(("async_compile.wait(", "del async_compile", "if __name__ =="))


def _needed_by(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    wanted, kept = {name}, set()
    while fresh := [s for s in statements if s not in kept and wanted.intersection(_defined(s))]:
        kept.update(fresh)
        wanted |= {node.id for s in fresh for node in ast.walk(s) if isinstance(node, ast.Name)} - _INJECTED
    return [statement for statement in statements if statement in kept]


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*_dotted(node.value), node.attr)
    return (node.id if isinstance(node, ast.Name) else "",)


def _operator(path: tuple[str, ...]) -> str:
    if path[:2] == ("torch", "ops"):
        return ".".join(path[2:4]) if len(path) > 3 else ""
    return f"{_NAMESPACE_ALIASES[path[0]]}.{path[1]}" if path[0] in _NAMESPACE_ALIASES else ""
