"""Record all that a trace takes from outside: values, attributes, names, imports, dict keys and the results of calls.

Note [What a trace reads]
Dynamo guards only what it expects to change within one process. A stored frame meets other processes:

    self.act = torch.Tensor.relu    # Dynamo reads this, and installs no guard
    self.act = torch.Tensor.tanh    # in the next process

So nothing here asks what Dynamo guards. It records every read, and `capture/frame/` then makes a premise
of each one that no guard covers. A read that cannot become a premise makes the frame JIT.
"""

from __future__ import annotations

import collections
import dis
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.variables import FrozensetVariable, GetAttrVariable, SetVariable, SliceVariable, UserMethodVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.dicts import ConstDictVariable

from magicache.torch_compat.compiler.protocols import Instruction, Source, Translator, Variable, VariableBuilder
from magicache.torch_compat.protocols import Function

ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# Each finds its owner on top of the stack, and names the attribute itself.
_INSTRUCTIONS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR")
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "BINARY_OP")
# Each does the work of a builtin, which Dynamo no longer calls for it from torch 2.14.
_AS_CALLS: dict[str, object] = {
    "GET_ITER": iter,
    "GET_YIELD_FROM_ITER": iter,
    "FORMAT_VALUE": str,
    "FORMAT_SIMPLE": str,
}
# Each goes through an object on the stack with no call, and finds it at one of these places.
_UNPACKING = {
    **dict.fromkeys(("LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX"), slice(-1, None)),
    "CALL_FUNCTION_EX": slice(-2, None),
    "STORE_SUBSCR": slice(-3, -2),  # if the key is a slice
    "STORE_SLICE": slice(-4, -3),
}
OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__")
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
# Code of Dynamo's that looks at one key of a dict, or at none for the program. Any other code reads all its keys.
_OF_ONE_KEY = frozenset(
    """__contains__ __getitem__ __setitem__ __delitem__ get pop setdefault dict_get dict_pop dict_setdefault
    getitem_const maybe_getitem_const getitem_const_raise_exception_if_absent realize_key_vt install_dict_contains_guard
    mp_subscript_impl mp_ass_subscript_impl sq_contains_impl has_new_items reconstruct_kvs_into_new_dict
    is_python_constant __init__ setitem delitem getitem contains getitem_or_default""".split()
)

Handler = Callable[[Translator, Instruction], None]  # Dynamo's, for one opcode


class Meet(Protocol):
    def __call__(self, value: object, is_called: bool = False) -> None:
        """Is told of each real object that the trace gets hold of, and again before it calls one."""


class Attribute(NamedTuple):
    owner: Variable
    name: str
    result: Variable | None  # None if it is missing, or if only its presence was asked for
    is_inherited: bool = False  # read through `super()`


class TracedCall(NamedTuple):
    callee: Variable
    args: list[Variable]
    kwargs: dict[str, Variable]
    result: Variable | None  # None if it raised AttributeError
    is_traced: bool  # whether Dynamo traced Python code to answer it
    caller: str  # the module whose code made the call


@dataclass
class TraceReads:
    values: dict[Source, tuple[object, Variable]] = field(default_factory=dict)  # each value as it was then
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # id -> a container or an owner, and a copy
    attributes: list[Attribute] = field(default_factory=list)  # but for those that Dynamo answered by tracing
    opened: list[Variable] = field(default_factory=list)  # objects whose `__dict__` was asked for
    calls: list[TracedCall] = field(default_factory=list)
    builtins: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)  # globals, and names they lack
    globals: list[tuple[dict[str, Any], str, Variable]] = field(default_factory=list)  # where, which, and what it gave
    imports: dict[tuple[str, ...], types.CodeType] = field(default_factory=dict)  # a module and its members -> by whom
    whole_dicts: dict[Source, None] = field(default_factory=dict)
    keys: list[tuple[Source, Variable]] = field(default_factory=list)  # a dict, and a key that it lacked
    unpacked: list[Variable] = field(default_factory=list)  # as for `*names` or `a, b = names`
    variables: dict[bytes, bytes | None] = field(default_factory=dict)  # of the environment
    texts: set[str] = field(default_factory=set)  # that f-strings and `%` made
    inlined: int = 0  # how many calls were traced so far

    def copy(self, value: Any) -> None:
        """Keep what a container holds now, or what an object and its classes have as attributes."""
        if id(value) in self.copies or issubclass(type(value), types.ModuleType):
            return
        if type(value) in _CONTAINERS:
            self.copies[id(value)] = (value, value.copy())
        elif type(value).__dictoffset__:
            self.copies[id(value)] = (value, attributes_of(value))
            for cls in (value if issubclass(type(value), type) else type(value)).__mro__:
                self.copy(cls)


def attributes_of(value: object) -> dict[str, Any]:
    """A copy of an object's own attributes, taken without running any of its code."""
    own = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    if type(value) is types.FunctionType:
        own |= {name: getattr(value, name) for name in OF_A_FUNCTION}
    return own


def hooks_for(current: Callable[[], TraceReads], meet: Meet) -> dict[str, object]:
    """For the patches `reads` and `dict reads`. They record into whatever `current` gives."""
    return _value_hooks(current, meet) | _dict_hooks(current)


def _value_hooks(current: Callable[[], TraceReads], meet: Meet) -> dict[str, object]:
    def on_value(wrap: Function, builder: VariableBuilder, value: object) -> Variable:
        reads = current()
        reads.copy(value)
        meet(value)
        variable = wrap(builder, value)
        reads.values[builder.source] = (reads.values.get(builder.source, [value])[0], variable)
        return variable

    def on_builtin(load_builtin: Function, tx: Translator, name: str) -> object:
        current().builtins.setdefault(id(tx.f_globals), (tx.f_globals, set()))[1].add(name)
        return load_builtin(tx, name)

    def watched(run: Handler) -> Handler:
        def on_instruction(tx: Translator, instruction: Instruction) -> None:
            before, reads = tx.stack[-4:], current()
            inlined, is_inherited = reads.inlined, instruction.opname == "LOAD_SUPER_ATTR"
            if instruction.argval == "__dict__":
                reads.opened.append(before[-1])
            try:
                run(tx, instruction)
            except ObservedAttributeError:
                reads.attributes.append(Attribute(before[-1], instruction.argval, None))
                raise
            if reads.inlined == inlined:
                for result in tx.stack[-2:]:
                    if type(result).__name__ != "NullVariable" and not any(result is old for old in before):
                        reads.attributes.append(Attribute(before[-1], instruction.argval, result, is_inherited))
                        meet(vars(realized(result)).get("value"))

        return on_instruction

    def watched_global(run: Handler) -> Handler:
        def on_global(tx: Translator, instruction: Instruction) -> None:
            height = len(tx.stack)
            run(tx, instruction)
            current().globals += [(tx.f_globals, instruction.argval, found) for found in tx.stack[height:]]

        return on_global

    def watched_import(run: Handler) -> Handler:
        def on_import(tx: Translator, instruction: Instruction) -> None:
            level, members = (variable.as_python_constant() for variable in tx.stack[-2:])
            run(tx, instruction)
            name = importlib.util.resolve_name("." * level + instruction.argval, tx.calc_package() if level else None)
            current().imports[name, *(members or ())] = tx.f_code

        return on_import

    def watched_format(run: Handler) -> Handler:
        def on_format(tx: Translator, instruction: Instruction) -> None:
            run(tx, instruction)
            if tx.stack and type(text := real_object(tx.stack[-1])) is str:
                current().texts.add(text)

        return on_format

    def watched_unpacking(run: Handler) -> Handler:
        def on_unpack(tx: Translator, instruction: Instruction) -> None:
            if instruction.opname != "STORE_SUBSCR" or is_a(tx.stack[-1], SliceVariable):
                current().unpacked += tx.stack[_UNPACKING[instruction.opname]]
            run(tx, instruction)

        return on_unpack

    def watched_as_call(run: Handler) -> Handler:
        def on_builtins_work(tx: Translator, instruction: Instruction) -> None:
            flags = instruction.arg if instruction.opname == "FORMAT_VALUE" else 0
            if flags & 3:  # a conversion such as `!r`, which is a call
                return run(tx, instruction)
            reads, operand = current(), tx.stack[-2 if flags else -1]
            inlined, callee = reads.inlined, VariableTracker.build(tx, _AS_CALLS[instruction.opname])
            run(tx, instruction)
            caller = tx.f_globals.get("__name__") or ""
            for result in tx.stack[-1:]:  # a graph break may leave none
                reads.calls.append(TracedCall(callee, [operand], {}, result, reads.inlined != inlined, caller))

        return on_builtins_work

    def watched_table(table: list[Handler]) -> list[Handler]:
        watchers = dict.fromkeys(_INSTRUCTIONS, watched) | dict.fromkeys(_FORMATTING, watched_format)
        watchers |= dict.fromkeys(_UNPACKING, watched_unpacking)
        watchers |= {"LOAD_GLOBAL": watched_global, "IMPORT_NAME": watched_import}
        named = zip(dis.opname, table, strict=False)
        as_calls = [(name, watched_as_call(run) if name in _AS_CALLS else run) for name, run in named]
        return [watchers[name](run) if name in watchers else run for name, run in as_calls]

    def watched_call(call: Function) -> Function:
        def on_call(callee: Variable, tx: Translator, args: list[Variable], kwargs: dict[str, Variable]) -> object:
            reads, args = current(), list(args)
            inlined, caller = reads.inlined, tx.f_globals.get("__name__") or ""
            meet(vars(callee).get("value"), is_called=True)
            try:
                result = call(callee, tx, args, kwargs)
            except ObservedAttributeError:
                reads.calls.append(TracedCall(callee, args, dict(kwargs), None, reads.inlined != inlined, caller))
                raise
            reads.calls.append(TracedCall(callee, args, dict(kwargs), result, reads.inlined != inlined, caller))
            if result is not None:
                meet(vars(realized(result)).get("value"))
            return result

        return on_call

    hooks = {"__call__": on_value, "load_builtin_from_argval": on_builtin}
    return {**hooks, "dispatch_table": watched_table, "call_function": watched_call}


def _dict_hooks(current: Callable[[], TraceReads]) -> dict[str, object]:
    """In torch 2.11 these see sets too, and skip them: Dynamo guards every member of a set."""

    def get_items(variable: Variable) -> object:
        reader = sys._getframe(1)
        while reader.f_code.co_name in ("__getattr__", "<genexpr>", "<listcomp>", "<dictcomp>") and reader.f_back:
            reader = reader.f_back
        name = reader.f_locals.get("name") if reader.f_code.co_name == "call_method" else reader.f_code.co_name
        if variable.source and name not in _OF_ONE_KEY and not is_set(variable):
            current().whole_dicts[variable.source] = None
        return vars(variable)["items"]

    def on_contains(contains: Function, variable: Variable, key: Variable) -> bool:
        found = contains(variable, key)
        if not found and variable.source and not is_set(variable):
            current().keys.append((variable.source, key))
        return found

    def on_guard(guard_key: Function, variable: Variable, tx: object, asked: Any, **keywords: object) -> None:
        guard_key(variable, tx, asked, **keywords)
        key = asked[0] if isinstance(asked, list | tuple) else asked.vt  # the second from torch 2.16
        ConstDictVariable.__contains__(variable, key)  # which `on_contains` sees

    def on_get(get: Function, variable: Variable, tx: Translator, key: Variable) -> Variable:
        # Dynamo gives no global of `os` a source, so the environment is known by its identity.
        if tx.output.side_effects.id_to_variable.get(id(ENVIRONMENT)) is variable:
            name = key.as_python_constant()
            current().variables.setdefault(name, current().copies.get(id(ENVIRONMENT), [ENVIRONMENT])[-1].get(name))
        else:
            ConstDictVariable.__contains__(variable, key)
        return get(variable, tx, key)

    return {
        "items": property(get_items, lambda variable, items: vars(variable).update(items=items)),
        "__contains__": on_contains,
        "install_dict_contains_guard": on_guard,
        "getitem_const_raise_exception_if_absent": on_get,
    }


def realized(variable: Variable) -> Variable:
    """What a lazy variable has become. Asking it for more would add guards."""
    return variable.unwrap()


def is_a(variable: Variable, cls: type | tuple[type, ...]) -> bool:
    """`isinstance` would have Dynamo look at a lazy variable that the trace never needed."""
    return issubclass(type(realized(variable)), cls)


def is_set(variable: Variable) -> bool:
    return is_a(variable, SetVariable) or is_a(variable, FrozensetVariable)


def sets_in(variables: Iterable[Variable]) -> Iterator[Variable]:
    """The sets among these variables, and in the lists, tuples and dicts among them."""
    pending, seen = [*variables], set()
    while pending:
        variable = realized(pending.pop())
        if is_set(variable):
            yield variable
        elif id(variable) not in seen and isinstance(items := vars(variable).get("items"), list | dict):
            seen.add(id(variable))
            pending += items.values() if isinstance(items, dict) else items


def real_object(variable: Variable, default: object = None) -> Any:
    """The object of this process that a variable stands for, if it holds one."""
    variable = realized(variable)
    if cache := vars(variable).get("_cache"):
        return getattr(cache, "value", default)
    if type(variable).__name__.endswith("BuiltinVariable"):
        return variable.as_python_constant()
    if type(variable) is GetAttrVariable and isinstance(owner := real_object(vars(variable)["obj"]), type):
        return getattr(owner, vars(variable)["name"], default)  # a read that Dynamo has put off
    if type(variable).__name__ == "MethodDescriptorVariable":  # such as `set.difference`
        return vars(variable)["descriptor"]
    return vars(variable).get("value", vars(variable).get("fn", default))


def native_method(call: TracedCall) -> tuple[Variable, str] | None:
    """The owner and the name of the method that was called, if it is one that is not written in Python."""
    fields = vars(call.callee)
    if "obj" not in fields or is_a(call.callee, UserMethodVariable):
        return None
    return realized(fields["obj"]), fields.get("name") or fields.get("method_name") or fields["descriptor"].__name__


def opened_by(calls: Iterable[TracedCall]) -> Iterator[Variable]:
    """The owners in `getattr(owner, "__dict__")` and its like. The name itself stands for one that is not known."""
    for call in calls:
        if not call.is_traced and any(type(name) is str and name == "__dict__" for name in map(real_object, call.args)):
            owner = method[0] if len(call.args) == 1 and (method := native_method(call)) else call.args[0]
            yield vars(realized(owner)).get("objvar") or owner  # the first of `super()`
