"""Find the private names of torch in magicache. `make lint` runs this, and it fails for one outside `ALLOWED`."""

import ast
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "magicache"
# The folders and modules that may use private names of torch. `test_contract.py` looks up each name that they use.
ALLOWED = """
    torch_compat/ state/ cpython/wrappers
    keys/process_state premises/guard_helpers premises/purity artifacts/triton_tuners
    capture/trace/breaks capture/trace/reads capture/trace/self_check capture/trace/shapes capture/trace/stances
    capture/trace/stamping/ capture/trace/trace capture/untraced/roots capture/rank_reads
    capture/graph/aot_hooks capture/graph/dry_run capture/graph/identity capture/graph/inductor_hooks
    capture/graph/lowering capture/graph/nodes capture/graph/plan capture/graph/shape_guards
    replay/stand_ins replay/graph/autograd replay/graph/cuda_graphs replay/graph/launchers replay/graph/through_torch
    runtime/attempts runtime/shared_kernels
""".split()
WITHOUT_TORCH = ("cli", "explain", "store")  # their strings only spell stored expressions for people
PRIVATE = re.compile(r"(?<![\w}\]*])_[A-Za-z]\w*")
# Of Python and other libraries, and `_orig_mod`, which users' checkpoints spell out.
NOT_TORCHS = """_abc_impl _asdict _backward_cls _con _data _fields _getframe _handle _lru_cache_wrapper _missing_
_bootstrap _ModuleLockManager _load_unlocked _module_locks _exit _thread _asyncio _dynamic_class_reduce
_dynamic_function_reduce _replace _CAN_RECORD_REGISTRY _orig_mod _tuple_new _get_dump _make _initializing
_Unpickler _register_atexit _signature_"""


def trees(folder):
    return {path: ast.parse(path.read_text()) for path in sorted(folder.rglob("*.py"))}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_words(tree, in_strings=True):
    """Each private name that a module reads, imports or has in a string, and does not define. With its line."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    ours = {*defined_in(tree), *NOT_TORCHS.split()}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value, attr) if "torch" in ast.unparse(value).split("."):
                yield from ((word, node.lineno) for word in PRIVATE.findall(attr))
                continue
            case ast.Attribute(attr=text) | ast.alias(name=text) | ast.ImportFrom(module=str(text)):
                pass
            case ast.Constant(str(text)) if in_strings and id(node) not in docstrings:
                pass
            case _:
                continue
        words = (word for word in PRIVATE.findall(text) if word not in ours)
        yield from ((word, node.lineno) for word in words if not word.lower().startswith("_magicache"))


def paths_into_torch(tree):
    """Each dotted name that starts at `torch`, such as `torch._C._dispatch_keys`."""
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and id(node) not in inner:
            yield from re.findall(r"^torch(?:\.\w+)+$", ast.unparse(node))


def paths_in_strings(tree):
    """Each string that is a dotted name in torch, or the target of a patch."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)+(:[\w.]+)?", str(node.value)):
            yield node.value


def is_allowed(path, package=PACKAGE):
    name = path.relative_to(package).with_suffix("").as_posix()
    return any(name.startswith(entry) if entry.endswith("/") else name == entry for entry in ALLOWED)


def strays(package=PACKAGE):
    modules = {path: tree for path, tree in trees(package).items() if not is_allowed(path, package)}
    ours = {name for tree in modules.values() for name in defined_in(tree)}
    for path, tree in modules.items():
        in_strings = path.relative_to(package).parts[0] not in WITHOUT_TORCH
        line_of = path.read_text().splitlines()
        for word, line in private_words(tree, in_strings):
            if word not in ours or f"torch.{word}" in line_of[line - 1]:
                yield f"{path}:{line}: {word} is private; use it through torch_compat, or add this module to ALLOWED"


if __name__ == "__main__":
    sys.exit("\n".join(strays()) or 0)
