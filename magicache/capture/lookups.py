"""Premises for questions that Dynamo answers while tracing, and then neither guards nor asks again."""

import abc
import sys
import types

import torch
from torch.utils._contextlib import _DecoratorContextManager

from magicache.capture.attribute_reads import HOLDERS
from magicache.capture.builder import TableBuilder, escaped
from magicache.capture.guards import GuardTranslator
from magicache.capture.observe import Trace
from magicache.keys.names import home, is_library, is_library_file, is_stdlib_file

# If traced code has one of these names, the answer is pinned: for the process, or for each tensor.
_OF_PROCESS = {
    "is_available": "[torch.cuda.is_available(), torch.xpu.is_available(), torch.accelerator.is_available()]",
    "device_count": "torch.accelerator.device_count()",
    "get_num_threads": "torch.get_num_threads()",
    "hash": "hash('a string')",
}
_OF_DEVICE = ("get_device_properties", "get_device_capability", "get_device_name")
_OF_TENSOR = {
    "is_leaf": "{0}.is_leaf",
    "grad_fn": "({0}.grad_fn is None)",
    "retains_grad": "{0}.retains_grad",
    "storage_offset": "{0}.storage_offset()",
    "_version": "{0}._version",
    "untyped_storage": "{0}.untyped_storage().size()",
    "_base": "{0}._is_view()",
    "_is_view": "{0}._is_view()",
}
_OF_NAMESPACE = ("__dict__", "vars", "dir")
_OF_DEFINITION = {
    "__name__": "{0}.__name__",
    "__module__": "{0}.__module__",
    "__doc__": "{0}.__doc__",
    **dict.fromkeys(
        ("__annotations__", "annotation", "return_annotation", "get_annotations", "get_type_hints"),
        "list(inspect.get_annotations({0}).items())",
    ),
}


def pin_lookups(table: TableBuilder, guards: GuardTranslator, trace: Trace, uses_offsets: bool) -> None:
    for variable in sorted(trace.variables):
        table.require_variable(variable)
    for printed in trace.attributes.printed:
        with table.covering(printed.name):
            table.require(table.source("repr({0})", guards.source(printed)), "fact")
    codes = [code for code in trace.code if not is_library_file(code.co_filename)]
    # A __hash__ method only puts its object into a dict, whose order does not depend on it.
    mentioned = {name for code in codes if code.co_name != "__hash__" for name in code.co_names}
    mentioned |= {"storage_offset"} if uses_offsets else set()
    values = list(enumerate(table.values))
    with table.covering("a fact that it asks for"):
        for name in sorted(mentioned & _OF_PROCESS.keys()):
            table.require(table.source(_OF_PROCESS[name]), "fact")
        if not mentioned.isdisjoint(_OF_DEVICE) and torch.cuda.is_available():
            table.require(table.nowhere(), "machine", "cuda")
        for name in sorted(mentioned & _OF_TENSOR.keys()):
            for source in (source for source, value in values if isinstance(value, torch.Tensor)):
                table.require(table.source(_OF_TENSOR[name], source), "fact")
        # A property such as `x.mT`, or a method that Dynamo answers itself, leaves no name in the graph.
        table.require(table.nowhere(), "patches", sorted(mentioned.intersection(dir(torch.Tensor))))
        asked = {name for _, name in trace.attributes.asked}
        if not mentioned.isdisjoint(("isinstance", "issubclass")):
            classes = [value for _, value in values if isinstance(value, type)]
            _pin_virtual_subclasses(table, classes)
            asked |= {name for cls in classes for name in _protocol_members(cls)}
        _pin_module_lookups(table, trace.attributes.asked)
        _pin_resolution(table, asked, mentioned | trace.attributes.named)
        _pin_introspection(table, trace, mentioned)
        _pin_decorators(table)


def _pin_virtual_subclasses(table: TableBuilder, classes: list[type]) -> None:
    """`ABC.register` makes subclasses that no MRO shows."""
    sources = {cls: source for cls in classes if (source := table.class_source(cls)) is not None}
    for base in (cls for cls in sources if isinstance(cls, abc.ABCMeta) and not getattr(cls, "_is_protocol", False)):
        others = [source for cls, source in sources.items() if base not in cls.__mro__ and not is_library(home(cls))]
        for source in others if not is_library(home(base)) else ():
            table.require(
                table.source(f"issubclass({{0}}, {escaped(table.expression(sources[base]))})", source), "fact"
            )


def _protocol_members(cls: type) -> set[str]:
    """What `isinstance` looks for, if this is a protocol."""
    bases = [vars(base) for base in cls.__mro__ if vars(base).get("_is_protocol")]
    return {name for base in bases for name in (*base, *base.get("__annotations__", ())) if not name.startswith("__")}


def _pin_module_lookups(table: TableBuilder, lookups: list[tuple[object, str]]) -> None:
    """As in `hasattr(torch.ops.vendor, "gemm")`. A lazy module can only be asked, as its dict does not tell."""
    for owner, name in lookups:
        if isinstance(owner, torch._ops._OpNamespace):
            table.require(table.source(f"getattr(torch.ops, {owner.name!r})"), "offers", name)
        elif isinstance(owner, types.ModuleType) and sys.modules.get(owner.__name__) is owner:
            table.require(table.source(f"module({owner.__name__!r})"), "offers", name)


def _pin_resolution(table: TableBuilder, asked: set[str], read: set[str]) -> None:
    """Dynamo guards the value that it found for a name, but not that the search would end there again."""
    objects = table.users_objects(object)
    # An object that was made while tracing takes no guard, so its class stands in.
    table.require_names("attributes", asked, objects)
    plain = {name for name in read | asked if not name.startswith("__")}
    table.require_names("definitions", plain, table.users_objects(type))
    table.require_names("shadows", plain, [source for source in objects if _has_fallback(type(table.values[source]))])


def _pin_decorators(table: TableBuilder) -> None:
    """`@torch.no_grad()` and its like keep a bound method of their context, of which Dynamo guards only the type."""
    for source, method in table.instances(types.MethodType):
        if isinstance(method.__self__, _DecoratorContextManager):
            table.require(source, "context")


def _has_fallback(cls: type) -> bool:
    return any("__getattr__" in vars(base) and not is_library(home(base)) for base in cls.__mro__)


def _pin_introspection(table: TableBuilder, trace: Trace, mentioned: set[str]) -> None:
    """Dynamo guards neither the keys of a `__dict__`, nor, in most releases, annotations and names."""
    # Python's own code asks on the user's behalf, as for `copy.copy(settings)` and `"gain" in arguments`.
    for_user = {name for code in trace.code if is_stdlib_file(code.co_filename) for name in code.co_names}
    if not (mentioned | for_user).isdisjoint(_OF_NAMESPACE):
        for source, value in table.instances(object):
            if type(value).__dictoffset__ and (isinstance(value, HOLDERS) or not is_library(home(value))):
                table.require(source, "namespace")
        for source in table.users_objects(type) if torch.__version__ < "2.12" else ():  # nor a class's values
            for name, value in vars(table.values[source]).items():
                if type(value) in (bool, int, float, str) and not name.startswith("__"):
                    table.require(source, "constant", name)
    for template in dict.fromkeys(_OF_DEFINITION[name] for name in sorted(mentioned & _OF_DEFINITION.keys())):
        for source in table.users_objects((types.FunctionType, type)):
            table.require(table.source(template, source), "fact")
