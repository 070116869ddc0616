"""Tell where an object is defined, and find it again by name in another process.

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
import importlib
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_NAMED_BY_TYPES = {cls: name for name, cls in vars(types).items() if type(cls) is type and name[0] != "_"}
_DIGITS_OF_AN_ADDRESS = 9  # at least
_ADDRESS = re.compile(rf"(?<=[_\[])\d{{{_DIGITS_OF_AN_ADDRESS},}}(?=\]?$)")
_script_spelt_as = contextvars.ContextVar("script", default="__main__")


def script_as_module() -> str:
    """Return the name under which the script would be imported, or "" if that is taken. See Note [The script]."""
    scope = getattr(sys.modules.get("__main__"), "__dict__", {})
    file = os.path.basename(scope.get("__file__") or "")
    name = getattr(scope.get("__spec__"), "name", "") or file.removesuffix(".py")
    return "" if name in sys.modules or name in sys.stdlib_module_names else name


@contextlib.contextmanager
def script_spelt_as(name: str) -> Iterator[None]:
    """Use `name` in place of `__main__` in all names that are made in the block."""
    token = _script_spelt_as.set(name)
    try:
        yield
    finally:
        _script_spelt_as.reset(token)


def _spelt(module: object) -> str:
    """Return a module's name as fingerprints spell it.

    In a worker that multiprocessing has spawned, the script is not called `__main__`.
    """
    if not isinstance(module, str):
        return ""
    return _script_spelt_as.get() if module in ("__main__", "__mp_main__") else module


def module_name(scope: Mapping[str, object]) -> str:
    return _spelt(scope.get("__name__"))


def home(value: object) -> str:
    """Return the name of the module that defines a function, a class, or the class of any other value."""
    if isinstance(value, types.FunctionType):
        return _spelt(value.__globals__.get("__name__"))  # functools.wraps rewrites __module__
    if isinstance(value, types.ModuleType):
        return _spelt(value.__name__)
    return _spelt(getattr(value if isinstance(value, type) else type(value), "__module__", ""))


def class_name(cls: type) -> str:
    return f"{home(cls)}.{cls.__qualname__}"


def load_module(name: str) -> types.ModuleType:
    """Return a module, importing it if need be. The script is also found under the name of its file."""
    return sys.modules.get(name) or importlib.import_module("__main__" if name == script_as_module() else name)


def resolve(module: str, path: str) -> Any:
    """Return the object at a dotted path in a module, with no descriptor applied."""
    found: Any = load_module(module)
    for name in path.split("."):
        owners = [cls for cls in found.__mro__ if name in vars(cls)] if isinstance(found, type) else []
        found = vars(owners[0])[name] if owners else getattr(found, name)
    return found


def reference(value: object) -> tuple[str, str] | None:
    """Return the arguments for which `resolve` gives this very object, or None if it has no name."""
    if type(value) is type and value in _NAMED_BY_TYPES:
        return "types", _NAMED_BY_TYPES[value]
    module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(path, str) or module not in sys.modules:
        return None
    try:
        return (_spelt(module), path) if resolve(module, path) is value else None
    except AttributeError:
        return None


def without_address(name: str) -> str:
    """Return a name without the id() that makes it unique, as beartype's generated code and torch's patches have it."""
    return _ADDRESS.sub("#", name) if len(name) > _DIGITS_OF_AN_ADDRESS else name


def names_with_address(names: Iterable[str]) -> list[str]:
    """Return those of these names that hold an id(). Another process has them in the same order, with other ids."""
    return [name for name in names if type(name) is str and without_address(name) != name]


def is_immutable(cls: type) -> bool:
    """Say whether a class cannot be changed. That holds for built-in types, and for none that is written in Python."""
    return bool(cls.__flags__ & 1 << 8)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a code object and those of the functions and comprehensions written inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def place_of(code: types.CodeType) -> str:
    """Return the file name and first line of some code, as in `model.py:12`."""
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
