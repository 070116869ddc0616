"""Find the entry points that belong to some models, and the calls that are recorded for each."""

from __future__ import annotations

import functools
import json
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from magicache.api.entries import Cached, CompiledMethod, cached_entries, name_of
from magicache.api.wrappers import compiled_by_recipe
from magicache.config import Settings
from magicache.cpython.heap import tracked_objects
from magicache.runtime.calls.log import call_log
from magicache.runtime.calls.recorder import owner_of_call
from magicache.runtime.calls.replaying import Varying, varying_dims
from magicache.runtime.weightless import is_programs_module
from magicache.store import Store, open_store
from magicache.store.calls import Calls

Function = tuple[Callable[..., Any], Any]  # something to call, and the object that it belongs to or None


class Work(NamedTuple):
    """One signature, with the functions that may have been called with it."""

    tag: str
    calls: Calls
    varying: Varying
    functions: list[Function]


def alive_objects() -> list[Any]:
    """Return the process's models and optimizers, and whatever else has a compiled method."""
    everything = tracked_objects()
    classes = {id(cls): cls for cls in map(type, everything)}
    wanted = {number for number, cls in classes.items() if any(map(_is_method_entry, _class_attributes(cls)))}
    wanted |= {number for number, cls in classes.items() if issubclass(cls, torch.optim.Optimizer | CompiledMethod)}
    return [each for each in everything if id(type(each)) in wanted or is_programs_module(each)]


def with_submodules(target: Any) -> list[Any]:
    """Return a target, the object that it belongs to, and all modules in those, as in the attributes of a pipeline."""
    owner = getattr(target, "__self__", None)
    owner = owner_of_call(getattr(target, "_magicache_original", None)) if owner is None else owner
    found = [target] if owner is None else [target, owner]
    found += [value for each in found for value in getattr(each, "__dict__", {}).values() if is_programs_module(value)]
    found += [module for each in found if isinstance(each, torch.nn.Module) for module in each.modules()]
    return list({id(each): each for each in found}.values())


def _class_attributes(cls: type) -> list[object]:
    return [value for base in cls.__mro__ for value in vars(base).values()]


def _is_method_entry(value: object) -> bool:
    return type(value) is types.FunctionType and value in cached_entries and cached_entries[value].is_method


def work_for(given: list[Any], everything: bool) -> Iterator[Work]:
    """Yield each recorded signature of the entry points that belong to these objects."""
    by_tag: dict[tuple[Store, str], dict[tuple[int, int], Function]] = {}
    for entry, owner in _entry_points(given, everything):
        cached: Cached = cached_entries[entry]
        function = functools.partial(entry, owner) if cached.is_method else entry
        original = entry._magicache_original
        by_tag.setdefault((cached.store, cached.tag), {})[id(original), id(owner)] = (function, owner)
    for (store, tag), functions in by_tag.items():
        recorded = _recorded(store, tag)
        varying = varying_dims(recorded)
        for calls in recorded:
            owner = json.loads(calls.signature).get("owner", {}).get("module")
            fitting = [each for each in functions.values() if owner in (None, type(each[1]).__qualname__)]
            if fitting:
                yield Work(tag, calls, varying[calls.signature], fitting)
    yield from _work_for_later_compiles(given, {tag for _, tag in by_tag})


def _entry_points(given: list[Any], everything: bool) -> Iterator[tuple[Any, Any]]:
    """Yield each entry point that these objects are or have, with the object that it is called on, or None."""
    wanted = set(map(id, given))
    for each in given:
        for value in (each, *getattr(each, "__dict__", {}).values()):
            if isinstance(value, CompiledMethod) and value.__func__ in cached_entries:
                yield value.__func__, value.__self__
            elif type(value) is types.FunctionType and "_magicache_original" in vars(value):
                wanted.add(id(vars(value)["_magicache_original"]))
        yield from ((value, each) for value in _class_attributes(type(each)) if _is_method_entry(value))
    for entry, cached in list(cached_entries.items()):
        original = entry._magicache_original
        owner = owner_of_call(original)
        is_wanted = everything or id(original) in wanted or id(owner) in wanted
        if is_wanted and not cached.is_method and not isinstance(owner, torch.optim.Optimizer):
            yield entry, owner


def _work_for_later_compiles(given: list[Any], tags: set[str]) -> Iterator[Work]:
    """Yield the signatures of models that a library compiles only when it is used, as `generate` does."""
    modules = [each for each in given if isinstance(each, torch.nn.Module)]
    inner = {id(child) for module in modules for child in module.children()}
    store = open_store(Settings.from_environment())
    for module in (each for each in modules if id(each) not in inner):
        for tag in {type(module).__qualname__, name_of(module.forward)} - tags:
            recorded = _recorded(store, tag)
            varying = varying_dims(recorded)
            for calls in recorded:
                described = json.loads(calls.signature)
                if "recipe" in described and described["owner"]["module"] == type(module).__qualname__:
                    function = compiled_by_recipe(module, described["recipe"])
                    yield Work(tag, calls, varying[calls.signature], [(function, module)])


def _recorded(store: Store, tag: str) -> list[Calls]:
    call_log(store, tag).write(uploads=False)
    return store.recorded_calls(tag)
