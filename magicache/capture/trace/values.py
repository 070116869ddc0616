"""Add premises for the values, attributes and keys that a trace read. See Note [What a trace reads]."""

import builtins
import enum
import types
from functools import partial
from typing import Any

import torch

from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.calls import require_calls, require_tensor_fact
from magicache.capture.trace.guards import GuardTranslator
from magicache.capture.trace.order import ordered_sets, uses_order_of_own_set
from magicache.capture.trace.reads import (
    OF_A_FUNCTION,
    Attribute,
    TraceReads,
    attributes_of,
    is_a,
    opened_by,
    real_object,
    realized,
)
from magicache.capture.trace.trace import Trace
from magicache.cpython import trampoline
from magicache.cpython.names import home, is_immutable
from magicache.cpython.wrappers import held_by
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, fingerprint, reached_from
from magicache.premises import kinds, purity, rechecks
from magicache.state import operators
from magicache.state.owners import LIBRARIES, Owner, is_library, owner_of, owner_of_module
from magicache.store.records import escaped
from magicache.torch_compat import patches, private
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Source, Variable

_ABSENT = object()
_LITERALS = (bool, int, float, complex, str, bytes, type(None))
# Dynamo reads whatever it uses of these through sources of their own, so of the object itself only the type counts.
_READ_BY_PARTS = frozenset(
    """UserDefinedObjectVariable ConstDictVariable SetVariable BaseListVariable IteratorVariable ListIteratorVariable
    MappingProxyVariable DictViewVariable FunctoolsPartialVariable WeakRefVariable CellVariable
    NumpyNdarrayVariable TensorVariable SymNodeVariable LazyVariableTracker WrapperUserFunctionVariable
    TorchFunctionModeVariable TorchScriptObjectVariable StreamVariable EventVariable
    LoggingLoggerVariable""".split()
)
_TAKEN_AS_CONSTANT = (variables.ConstantVariable, variables.GetAttrVariable)
_LEFT_OUT_OF_CODE = ("co_name", "co_qualname", "co_filename", "co_firstlineno")  # of its fingerprint
# `inspect.signature` looks at no attributes but a callable's. BERT and its like call it in each layer.
_OF_A_SIGNATURE = ("_signature_", "get_annotations")
_DEFINITIONS = (type, types.FunctionType, types.ModuleType)


def require_reads(table: TableBuilder, guards: GuardTranslator, trace: Trace) -> None:
    """Add a premise for each read of the trace that no guard covers."""
    reads = trace.reads
    for name, text in sorted(reads.variables.items()):
        table.require_variable(name, text)
    for source, (value, variable) in list(reads.values.items()):
        table.in_turn(source.name, partial(_require_read, table, guards, source, value, variable))
    attributes = reads.attributes + require_calls(table, guards, trace)
    for attribute in attributes:
        table.in_turn(_subject_of(attribute), partial(_require_attribute, table, guards, trace, attribute))
    for source, key in reads.keys:
        with table.refuse_on_error(source.name):
            if guards.is_outside(source):
                guards.lacks(guards.source(source), realized(key))
    for source in (*reads.whole_dicts, *ordered_sets(reads)):
        with table.refuse_on_error(source.name):
            if guards.is_outside(source):
                guards.all_keys(guards.source(source))
    if uses_order_of_own_set(reads, trace.code):
        with table.refuse_on_error("a set that it makes"):
            table.require_value(table.source(purity.hash_seed()), Depth.STATELESS)
    _require_globals(table, reads)
    trace.names |= {attribute.name for attribute in attributes if attribute.result is None}


def _require_read(table: TableBuilder, guards: GuardTranslator, source: Source, value: object, read: Variable) -> None:
    try:
        if guards.is_outside(source) and not guards.is_incidental_key(source):
            _require_value(table, guards.source(source), value, read)
    except AttributeError:  # Dynamo gives its own helpers sources that lead nowhere, as it never follows them
        if not (callable(value) and is_library(value)):
            raise


def _subject_of(attribute: Attribute) -> str:
    holder = real_object(attribute.owner)
    if isinstance(holder, private.OpNamespace | private.OpOverloadPacket):
        return f"torch.ops.{vars(holder).get('name', holder)}.{attribute.name}"
    return f"attribute {attribute.name}"


def _require_globals(table: TableBuilder, reads: TraceReads) -> None:
    """Require that no global hides a builtin, and that each one which the trace fetched and did not use is there."""
    asked = [*reads.builtins.values()]
    for name in sorted({name for _, names in asked for name in names}):
        if not callable(getattr(builtins, name, id)):  # Dynamo gives only a callable one a source
            table.require_value(table.source(f"B[{name!r}]"))
    asked += [(scope, {name}) for scope, name, found in reads.globals if not found.is_realized() and name[:2] != "__"]
    for scope, names in asked:
        with table.refuse_on_error(f"the name {min(names)}"):
            if owner_of_module(scope.get("__name__") or "") not in LIBRARIES and scope is not vars(trampoline):
                table.require(table.globals_source(scope), kinds.GLOBALS, sorted(names))


def _require_value(table: TableBuilder, source: int, value: object, variable: Variable) -> None:
    """Require a value that the trace read, or only its type if its parts are read one by one.

    `value` is what the trace got from the source, and `variable` what Dynamo made of it.
    """
    now = table.values[source]
    if now is not value and _summary(now) != _summary(value):
        raise Unportable("it changed while it was compiled")
    if table.is_fixed(source):
        return
    is_dynamic = type(value) in _LITERALS and not is_a(variable, _TAKEN_AS_CONSTANT)
    is_partly_read = not _READ_BY_PARTS.isdisjoint(cls.__name__ for cls in type(variable).__mro__)
    if is_dynamic or (is_partly_read and not isinstance(value, types.FunctionType | types.MethodType)):
        table.type_of(source)
    else:
        table.require_value(source)
    # `@torch.no_grad()` and its like keep a bound method of their context, whose mode Dynamo reads directly.
    if isinstance(value, types.MethodType) and isinstance(value.__self__, private.DecoratorContext):
        table.require(source, kinds.CONTEXT)


def _summary(value: object) -> object:
    """Return enough of a value to tell whether another object from the same source is alike."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.device, value.shape, value.requires_grad
    if isinstance(value, list | dict | set | tuple):
        return type(value), len(value)
    return type(value), fingerprint(value, Depth.OUTLINE)


def _require_attribute(table: TableBuilder, guards: GuardTranslator, trace: Trace, attribute: Attribute) -> None:
    owner, name, result = realized(attribute.owner), attribute.name, attribute.result
    if result is not None and _is_only_fetched(real_object(owner), result):
        result = None
    if result is not None and (result.source in trace.reads.values or not result.is_realized()):
        return  # it is a value of its own, or was never looked at
    if name == "__dict__":
        return  # its items have sources, and its keys are in `require_resolution`
    if is_super := is_a(owner, variables.SuperVariable):
        owner = realized(vars(owner)["objvar"])
    if owner.source and not guards.is_outside(owner.source):
        return
    holder = real_object(owner, _ABSENT)
    source = guards.source(owner.source) if owner.source else None
    if holder is not _ABSENT and source is not None:
        holder = table.values[source]  # Dynamo may hold a fake of it
    is_member = isinstance(holder, enum.Enum)
    if is_member and source is None and not is_library(holder):
        _require_member(table, holder)
    if result is None:
        _require_presence(table, source, holder, name)
    elif is_a(owner, variables.TensorVariable):
        require_tensor_fact(table, source, name, result)
    elif isinstance(holder, _DEFINITIONS):
        _require_definition(table, holder, name)
    elif isinstance(holder, types.CodeType) and source is not None and name in _LEFT_OUT_OF_CODE:
        table.require_value(table.source(f"{{0}}.{name}", source), Depth.STATELESS)
    elif holder is not _ABSENT and not is_a(owner, variables.ConstantVariable):
        if is_super or attribute.is_inherited or name not in attributes_of(holder):
            if not is_a(result, variables.UserMethodVariable):  # which has a premise for its code
                _require_definition(table, type(holder), name)
        elif source is not None:  # Dynamo built its variable by hand
            spelt = f"{{0}}.__dict__[{escaped(repr(name))}]"
            own = guards.source(result.source) if result.source else table.source(spelt, source)
            _require_value(table, own, table.values[own], result)
        elif not (is_member or owner.mutation_type or _is_machinery(holder) or _is_covered(trace, holder)):
            table.require(table.locate(holder)[0], kinds.CONSTANT, name)


def _is_only_fetched(holder: object, result: Variable) -> bool:
    """Say whether no other premise may show that a module has an attribute, as after `try: flash.attend`."""
    if isinstance(holder, private.OpNamespace):
        return operators.is_custom_namespace(holder.name)
    return isinstance(holder, types.ModuleType) and not result.is_realized()


def _require_member(table: TableBuilder, member: Any) -> None:
    """Require the objects in a member of an enum.

    The fingerprint of its class has its value and its attributes, but of a dict or an object only the type.
    """
    of_class = table.locate(type(member))[0]
    for name, value in {"value": member.value, **vars(member)}.items():
        if not name.endswith("_") and type(value) not in _LITERALS:
            table.require_value(table.source(f"{{0}}.__members__[{member.name!r}].{name}", of_class))


def _require_presence(table: TableBuilder, source: int | None, holder: object, name: str) -> None:
    if source is not None:
        table.require(source, kinds.HASATTR, name, recheck=rechecks.ONCE)
    elif isinstance(holder, private.OpNamespace):
        table.require(table.source(f"getattr(torch.ops, {holder.name!r})"), kinds.HASATTR, name, recheck=rechecks.ONCE)
    elif isinstance(holder, types.ModuleType):  # a lazy module can only be asked, as its dict does not tell
        table.require(table.locate(holder)[0], kinds.HASATTR, name, recheck=rechecks.ONCE)
    elif holder is not _ABSENT:
        _require_definition(table, holder if isinstance(holder, _DEFINITIONS) else type(holder), name)


def _require_definition(table: TableBuilder, holder: object, name: str) -> None:
    """Require an attribute of a class, a function or a module that Dynamo took for a constant."""
    defining = [cls for cls in getattr(holder, "__mro__", [holder]) if name in vars(cls)]
    is_number = any(type(vars(cls)[name]) in (bool, int, float) for cls in defining)
    if is_number or not all(map(is_library, (holder, *defining))):  # FSDP2 and the like subclass the program's class
        table.require(table.locate(holder)[0], kinds.CONSTANT, name)


def _is_machinery(value: object) -> bool:
    """Say whether Dynamo itself made this of an input, as it does a TreeSpec, or it is one of Python's descriptors."""
    return owner_of(value) is Owner.TORCH or (is_library(value) and hasattr(type(value), "__get__"))


def _is_covered(trace: Trace, value: object) -> bool:
    """Say whether an object without a source lies within one that is fingerprinted whole."""
    roots = [real_object(attribute.owner) for attribute in trace.reads.attributes]
    owners = {id(root): root for root in roots if isinstance(root, type | types.FunctionType)}
    return id(value) in reached_from([*owners.values(), *map(held_by, trace.closures)])


def require_resolution(table: TableBuilder, trace: Trace) -> None:
    """Require that the search for each name would end in the same place again. A guard only says what was found.

    These premises come last, when every object and class that the trace met has a source.
    """
    spelt = {name for code in trace.code if not private.is_dynamo_file(code.co_filename) for name in code.co_names}
    asked = {*trace.reads.keys_of_owners, *(call.only_key for call in trace.reads.calls if call.only_key)}
    names = trace.names | asked | {name for name in spelt if not name.startswith("__")}
    _refuse_changes(table, trace, names)
    objects = [(source, value) for source, value in table.instances(object) if _has_attributes(value)]
    classes = [source for source, value in objects if isinstance(value, type)]
    table.require_names(kinds.ATTRIBUTES, names, [source for source, value in objects if not isinstance(value, type)])
    table.require_names(kinds.DEFINITIONS, names, classes)
    _require_namespaces(table, trace, objects)
    for source, value in table.instances(object):
        if callable(value) and not isinstance(value, (*_DEFINITIONS, torch.nn.Module)):
            table.require(source, kinds.COMPILER_MARKS)


def _require_namespaces(table: TableBuilder, trace: Trace, objects: list[tuple[int, object]]) -> None:
    """Require the names of all attributes of each object, if the trace listed those of some object.

    Code that looks at all the attributes of an object may have looked at those of any. Classes of objects are told
    apart where that is certain, since modules and configs have many attributes that no forward reads.
    """
    users = {name for code in trace.code if not is_library(code) for name in code.co_names}
    callees = (real_object(call.callee) for call in trace.reads.calls if owner_of_module(call.caller) not in LIBRARIES)
    users |= {callee.__name__ for callee in callees if callee is vars or callee is dir}  # under any name
    # Python's own code asks on the user's behalf, as for `copy.copy(settings)` and `"gain" in arguments`.
    pythons = (code for code in trace.code if owner_of(code) is Owner.PYTHON)
    for_users = {name for code in pythons if not code.co_name.startswith(_OF_A_SIGNATURE) for name in code.co_names}
    ways = (users | for_users).intersection(("__dict__", "vars", "dir"))
    by_calls = [*opened_by(trace.reads.calls)]
    if not (ways or by_calls):
        return
    opened = {type(real_object(owner, _ABSENT)) for owner in (*trace.reads.opened, *by_calls)}
    is_certain = ways <= {"__dict__"} and "__dict__" not in for_users and opened.isdisjoint((object, super, str))
    for source, value in objects:
        if is_certain and type(value) not in opened:
            continue
        if not is_library(value) if isinstance(value, type) else type(value).__dictoffset__:
            table.require(source, kinds.NAMESPACE)


def _refuse_changes(table: TableBuilder, trace: Trace, names: set[str]) -> None:
    """Refuse the frame if an attribute has changed since the trace read it, as another thread may cause.

    Premises describe objects as they are at the end of the compile.
    """
    for value, before in trace.reads.copies.values():
        if isinstance(before, dict) and not isinstance(value, dict):
            now = attributes_of(value)
            for name in names.union(OF_A_FUNCTION) & (before.keys() | now.keys()):
                is_wrapped_by_torch = callable(now.get(name)) and private.is_dynamo(home(now[name]))
                is_expected = is_wrapped_by_torch or patches.is_hook(before.get(name))
                if before.get(name, _ABSENT) is not now.get(name, _ABSENT) and not is_expected:
                    table.problems.append(f"attribute {name}: it changed while it was compiled")


def _has_attributes(value: object) -> bool:
    """Say whether a premise should list which names this object has.

    Python modules gain names as a script runs, so they are only asked for those that a trace missed.
    """
    if isinstance(value, type):
        return not is_immutable(value) and not issubclass(value, torch.Tensor)
    if isinstance(value, types.ModuleType | torch.Tensor):
        return False
    if is_library(value) and (callable(value) or isinstance(value, dict)):
        return isinstance(value, torch.nn.Module)  # on its functions and operators, a library caches what it likes
    return bool(type(value).__dictoffset__ or hasattr(type(value), "__slots__"))
