"""The one way to change torch for the time of a compile or a load.

Note [Patches]
A patch lasts for one `with` block, and a replaced function stays as it was for all other threads. Each hook stands
beside the name of its target, which is a module and a path in it:

    with patched({"torch._inductor.compile_fx:fx_codegen_and_compile": hook}):
        ...    # torch calls hook(original, *args)

Patches are made under Dynamo's compile lock, so two threads never undo each other's. A child that is
forked meanwhile does not get the thread that would undo them, so it undoes them itself.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from types import FunctionType
from typing import Any, NamedTuple

from magicache.cpython.undo import undoing
from magicache.torch_compat.private import CONFIGS_ARE_PER_THREAD

Patches = Mapping[str, object]


class InEachSubclass(NamedTuple):
    """Replaces an attribute in each subclass that defines it, and not in the class that is named."""

    wrap: Callable[[Any], object]  # makes the new value from the old one


class InstanceAttribute(NamedTuple):
    """Watches an attribute that each instance has, and that the class itself therefore lacks."""

    on_read: Callable[[Any], None]  # gets the instance


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    """Apply the patches for this block. A target in a config gets a value, and any other a hook. See Note [Patches]."""
    from unittest import mock

    from torch._dynamo.convert_frame import compile_lock

    with compile_lock, undoing() as shared, contextlib.ExitStack() as of_this_thread:
        for target, new in patches.items():
            module, _, path = target.partition(":")
            if module.endswith(".config"):
                stack = of_this_thread if CONFIGS_ARE_PER_THREAD else shared
                stack.enter_context(importlib.import_module(module).patch(path, new))
                continue
            for owner, name, replacement in _replacements(target, new):
                is_new = isinstance(new, InstanceAttribute)
                shared.enter_context(mock.patch.object(owner, name, replacement, create=is_new))
        yield


def is_hook(attribute: object) -> bool:
    """Say whether this is what `patched` puts in place of a function or an attribute."""
    function = attribute.fget if type(attribute) is property else attribute
    return type(function) is FunctionType and function.__globals__ is globals()


def owner_and_name(target: str) -> tuple[Any, str]:
    """Return the module or the class that has the target, and the target's name in it."""
    module, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")
    owner = importlib.import_module(module)
    return (getattr(owner, class_name) if class_name else owner), name


def _replacements(target: str, new: Any) -> Iterator[tuple[Any, str, object]]:
    owner, name = owner_and_name(target)
    if isinstance(new, InstanceAttribute):
        yield owner, name, _watching(name, new.on_read)
    elif isinstance(new, InEachSubclass):
        # A lazy variable only hands a call on.
        for cls in _subclasses(owner):
            if name in vars(cls) and "Lazy" not in cls.__name__:
                yield cls, name, new.wrap(vars(cls)[name])
    else:
        getattr(owner, name)  # raises if this release of torch lacks it, as the hook would never be called
        yield owner, name, _for_this_thread(inspect.getattr_static(owner, name), new)


def _subclasses(cls: Any) -> list[Any]:
    return list(dict.fromkeys(found for child in cls.__subclasses__() for found in (child, *_subclasses(child))))


def _watching(name: str, on_read: Callable[[Any], None]) -> property:
    def read(instance: object) -> object:
        on_read(instance)
        return vars(instance)[name]

    def write(instance: object, value: object) -> None:
        vars(instance)[name] = value

    return property(read, write)


def _for_this_thread(old: Any, hook: Callable[..., Any]) -> Any:
    if type(old) is property:
        return old.getter(_for_this_thread(old.fget, hook))
    original, thread = getattr(old, "__func__", old), get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if get_ident() == thread else original(*args, **kwargs)

    replacement.__wrapped__ = original  # type: ignore[attr-defined]
    return type(old)(replacement) if isinstance(old, staticmethod | classmethod) else replacement
