"""Where an object is defined, and how to find it again by name in another process.

Note [The script]
What a file defines is named after its module, and that depends on how the file was started:

    python -c "import server"    # stores a variant for server.Net
    python server.py             # has __main__.Net

So a search that finds nothing is made once more, with the script spelt as the module that its file would be. That is
done only while no module of that name is imported, so one name never stands for two modules.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from magicache.torch_compat.private import is_dynamo

_NAMED_BY_TYPES = {cls: name for name, cls in vars(types).items() if type(cls) is type and name[0] != "_"}
_script_spelt_as = contextvars.ContextVar("script", default="__main__")


def script_as_module() -> str:
    """The name under which the script would be imported, unless that is taken. See Note [The script]."""
    scope = getattr(sys.modules.get("__main__"), "__dict__", {})
    file = os.path.basename(scope.get("__file__") or "")
    name = getattr(scope.get("__spec__"), "name", "") or file.removesuffix(".py")
    return "" if name in sys.modules or name in sys.stdlib_module_names else name


@contextlib.contextmanager
def script_spelt_as(name: str) -> Iterator[None]:
    token = _script_spelt_as.set(name)
    try:
        yield
    finally:
        _script_spelt_as.reset(token)


def _spelt(module: object) -> str:
    """In a worker that multiprocessing has spawned, the script is not called `__main__`."""
    if not isinstance(module, str):
        return ""
    return _script_spelt_as.get() if module in ("__main__", "__mp_main__") else module


def module_name(scope: Mapping[str, object]) -> str:
    return _spelt(scope.get("__name__"))


def home(value: object) -> str:
    """The module that defines a function, a class, or the class of any other value."""
    if isinstance(value, types.FunctionType):
        return module_name(value.__globals__)  # functools.wraps rewrites __module__
    if isinstance(value, types.ModuleType):
        return _spelt(value.__name__)
    return _spelt(getattr(value if isinstance(value, type) else type(value), "__module__", ""))


def class_name(cls: type) -> str:
    return f"{home(cls)}.{cls.__qualname__}"


def load_module(name: str) -> types.ModuleType:
    return sys.modules.get(name) or importlib.import_module("__main__" if name == script_as_module() else name)


def resolve(module: str, path: str) -> Any:
    """The object at a dotted path in a module, with no descriptor applied."""
    found: Any = load_module(module)
    for name in path.split("."):
        owners = [cls for cls in found.__mro__ if name in vars(cls)] if isinstance(found, type) else []
        found = vars(owners[0])[name] if owners else getattr(found, name)
    return found


def reference(value: object) -> tuple[str, str] | None:
    """Arguments for which `resolve` gives this very object, if it has a name."""
    if type(value) is type and value in _NAMED_BY_TYPES:
        return "types", _NAMED_BY_TYPES[value]
    module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(path, str) or module not in sys.modules:
        return None
    try:
        return (_spelt(module), path) if resolve(module, path) is value else None
    except AttributeError:
        return None


def is_immutable(cls: type) -> bool:
    """As the built-in types are, and no class that is written in Python."""
    return bool(cls.__flags__ & 1 << 8)


def cell_values(cells: Iterable[types.CellType] | None) -> Iterator[Any]:
    for cell in cells or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None


def captured(function: types.FunctionType) -> list[Any]:
    """The values that a function holds: in its cells, and as defaults."""
    return [*cell_values(function.__closure__), *defaults_of(function)]


def defaults_of(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def functions_in(value: object, depth: int = 6) -> Iterator[types.FunctionType]:
    """The Python functions behind a class attribute: through descriptors and decorators."""
    inner: list[Any] = []
    if isinstance(value, types.FunctionType):
        # Dynamo wraps some of torch's methods at its first compile, which a hit never sees.
        if not is_dynamo(home(value)):
            yield value
        inner = list(cell_values(value.__closure__))
    elif isinstance(value, staticmethod | classmethod | types.MethodType):
        inner = [value.__func__]
    elif isinstance(value, property):
        inner = [value.fget, value.fset, value.fdel]
    elif isinstance(value, functools.cached_property | functools.partial | functools.partialmethod):
        inner = [value.func]
    elif isinstance(value, functools._lru_cache_wrapper):
        inner = [value.__wrapped__]
    for item in inner:
        if depth and item is not value:
            yield from functions_in(item, depth - 1)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object and those of the functions and comprehensions written inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def place_of(code: types.CodeType) -> str:
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
