"""Record all that a trace takes from outside: values, attributes, names, imports, dict keys and the results of calls.

Note [What a trace reads]
Dynamo guards only what it expects to change within one process. A stored frame meets other processes:

    self.act = torch.Tensor.relu    # Dynamo reads this, and installs no guard
    self.act = torch.Tensor.tanh    # in the next process

So nothing here asks what Dynamo guards. It records every read, and `capture/trace/` then makes a premise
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
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables import FrozensetVariable, GetAttrVariable, SetVariable, UserMethodVariable
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.dicts import ConstDictVariable

from magicache.torch_compat.compiler.protocols import Instruction, Source, Translator, Variable, VariableBuilder
from magicache.torch_compat.patches import InEachSubclass, InstanceAttribute
from magicache.torch_compat.private import is_dynamo_file
from magicache.torch_compat.protocols import Function

ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# Each finds its owner on top of the stack, and names the attribute itself.
_INSTRUCTIONS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR")
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "BINARY_OP")
_AS_STR = ("FORMAT_VALUE", "FORMAT_SIMPLE")  # each does the work of `str`, and from torch 2.14 with no call of it
_LONGEST_LIST_OF_TEXT = 64  # as `split` gives. A longer one is a list of tensors or layers
OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__")
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
# Code of Dynamo's that looks at one key of a dict, or at none for the program. Any other code reads all its keys.
_OF_ONE_KEY = frozenset(
    """__contains__ __getitem__ __setitem__ __delitem__ get pop setdefault dict_get dict_pop dict_setdefault
    getitem_const maybe_getitem_const getitem_const_raise_exception_if_absent realize_key_vt install_dict_contains_guard
    mp_subscript_impl mp_ass_subscript_impl sq_contains_impl has_new_items reconstruct_kvs_into_new_dict
    is_python_constant __init__ setitem delitem getitem contains getitem_or_default""".split()
)

_PASSING_A_READ_ON = ("__getattr__", "<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>", "set_items")
Handler = Callable[[Translator, Instruction], None]  # Dynamo's, for one opcode


class Meet(Protocol):
    def __call__(self, value: object, is_called: bool = False) -> None:
        """Is told of each real object that the trace gets hold of, and again before it calls one."""


class RunningCall(NamedTuple):
    callee: Variable
    args: list[Variable]
    kwargs: dict[str, Variable]


class SetRead(NamedTuple):
    """Dynamo has looked at the members of a set. `order.py` decides whether their order got into the trace."""

    variable: Variable
    reader: str  # Dynamo's function that looked
    instruction: str  # the name of the instruction that it was tracing
    calls: list[RunningCall]  # the calls that it was in the middle of
    module: str  # whose code it was tracing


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
    calling_function: str = ""
    only_key: str = ""  # if it gave a `__dict__`, which was asked for this key and then dropped


@dataclass
class TraceReads:
    values: dict[Source, tuple[object, Variable]] = field(default_factory=dict)  # each value as it was then
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # id -> a container or an owner, and a copy
    attributes: list[Attribute] = field(default_factory=list)  # but for those that Dynamo answered by tracing
    opened: list[Variable] = field(default_factory=list)  # objects whose `__dict__` was asked for
    keys_of_owners: set[str] = field(default_factory=set)  # as in `self.__dict__.get("name")`, which opens no object
    calls: list[TracedCall] = field(default_factory=list)
    builtins: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)  # globals, and names they lack
    globals: list[tuple[dict[str, Any], str, Variable]] = field(default_factory=list)  # where, which, and what it gave
    imports: dict[tuple[str, ...], types.CodeType] = field(default_factory=dict)  # a module and its members -> by whom
    whole_dicts: dict[Source, None] = field(default_factory=dict)
    keys: list[tuple[Source, Variable]] = field(default_factory=list)  # a dict, and a key that it lacked
    sets: list[SetRead] = field(default_factory=list)
    running: list[RunningCall] = field(default_factory=list)  # the innermost last
    variables: dict[bytes, bytes | None] = field(default_factory=dict)  # of the environment
    texts: set[str] = field(default_factory=set)  # that f-strings and `%` made
    # For each block that was stamped out, its sources beside the recorded block's. See Note [Stamping out a block].
    stamped: list[list[tuple[Source, Source]]] = field(default_factory=list)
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
    """Return a copy of an object's own attributes, taken without running any of its code."""
    own = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    if type(value) is types.FunctionType:
        own |= {name: getattr(value, name) for name in OF_A_FUNCTION}
    return own


def hooks_for(current: Callable[[], TraceReads], meet: Meet) -> dict[str, object]:
    """Return the patches that record each read into whatever `current` gives."""
    return _value_hooks(current, meet) | _container_hooks(current)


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
            if instruction.argval == "__dict__" and (key := _only_key_asked(tx)):
                reads.keys_of_owners.add(key)
            elif instruction.argval == "__dict__":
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

    def watched_as_str(run: Handler) -> Handler:
        def on_str(tx: Translator, instruction: Instruction) -> None:
            flags = instruction.arg if instruction.opname == "FORMAT_VALUE" else 0
            if flags & 3:  # a conversion such as `!r`, which is a call
                return run(tx, instruction)
            reads, operand = current(), tx.stack[-2 if flags else -1]
            inlined, callee = reads.inlined, VariableTracker.build(tx, str)
            run(tx, instruction)
            caller = tx.f_globals.get("__name__") or ""
            for result in tx.stack[-1:]:  # a graph break may leave none
                reads.calls.append(TracedCall(callee, [operand], {}, result, reads.inlined != inlined, caller))

        return on_str

    def watched_table(table: list[Handler]) -> list[Handler]:
        watchers = dict.fromkeys(_INSTRUCTIONS, watched) | dict.fromkeys(_FORMATTING, watched_format)
        watchers |= {"LOAD_GLOBAL": watched_global, "IMPORT_NAME": watched_import}
        named = zip(dis.opname, table, strict=False)
        as_calls = [(name, watched_as_str(run) if name in _AS_STR else run) for name, run in named]
        return [watchers[name](run) if name in watchers else run for name, run in as_calls]

    def watched_call(call: Function) -> Function:
        def on_call(callee: Variable, tx: Translator, args: list[Variable], kwargs: dict[str, Variable]) -> object:
            reads, args = current(), list(args)
            inlined, caller = reads.inlined, tx.f_globals.get("__name__") or ""
            meet(vars(callee).get("value"), is_called=True)
            reads.running.append(RunningCall(callee, args, dict(kwargs)))
            try:
                result = call(callee, tx, args, kwargs)
            except ObservedAttributeError:
                reads.calls.append(TracedCall(callee, args, dict(kwargs), None, reads.inlined != inlined, caller))
                raise
            finally:
                reads.running.pop()
            place = (caller, tx.f_code.co_name, _only_key_asked(tx) if "__dict__" in tx.f_code.co_consts else "")
            reads.calls.append(TracedCall(callee, args, dict(kwargs), result, reads.inlined != inlined, *place))
            if result is not None:
                meet(vars(realized(result)).get("value"))
            return result

        return on_call

    return {
        "torch._dynamo.variables.builder:VariableBuilder.__call__": on_value,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.load_builtin_from_argval": on_builtin,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.dispatch_table": InEachSubclass(watched_table),
        "torch._dynamo.variables:VariableTracker.call_function": InEachSubclass(watched_call),
    }


def _container_hooks(current: Callable[[], TraceReads]) -> dict[str, object]:
    """In torch 2.11 a set is a kind of dict. No key that it lacks is recorded, as Dynamo guards all its members."""

    def on_items(variable: Variable) -> None:
        if variable.source and _reader_of_items() not in _OF_ONE_KEY:
            current().whole_dicts[variable.source] = None

    def on_members(variable: Variable) -> None:
        if (root := getattr(tls, "current_tx", None)) is None:  # as while guards are built
            return
        tx = root.output.current_tx
        while tx is not root and is_dynamo_file(tx.f_code.co_filename):  # a polyfill works for its caller's instruction
            tx = tx.parent
        reads = current()
        instruction, module = tx.current_instruction.opname, tx.f_globals.get("__name__") or ""
        reads.sets.append(SetRead(variable, _reader_of_items(), instruction, [*reads.running], module))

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
        "torch._dynamo.variables.dicts:ConstDictVariable.items": InstanceAttribute(on_items),
        "torch._dynamo.variables:SetVariable.items": InstanceAttribute(on_members),
        "torch._dynamo.variables:FrozensetVariable.items": InstanceAttribute(on_members),
        "torch._dynamo.variables.dicts:ConstDictVariable.__contains__": on_contains,
        "torch._dynamo.variables.dicts:ConstDictVariable.install_dict_contains_guard": on_guard,
        "torch._dynamo.variables.dicts:ConstDictVariable.getitem_const_raise_exception_if_absent": on_get,
    }


def _only_key_asked(tx: Translator) -> str:
    """Return the key if the result of the current instruction goes into `.get("key")`, or else an empty string."""
    start = tx.instruction_pointer
    following = [step for step in tx.instructions[start : start + 4] if step.opname != "PUSH_NULL"] if start else []
    if len(following) < 3:
        return ""
    method, key, after = following[:3]
    is_get = method.opname in ("LOAD_METHOD", "LOAD_ATTR") and method.argval == "get"
    is_literal = key.opname == "LOAD_CONST" and type(key.argval) is str and key.argval.isidentifier()
    is_whole_argument = after.opname in ("PRECALL", "CALL")
    return key.argval if is_get and is_literal and is_whole_argument else ""


def _reader_of_items() -> str:
    """Return the name of Dynamo's function that reads a variable's `items`, or of the method that it stands for."""
    reader = sys._getframe(3)  # past the hook and the property that calls it
    while reader.f_code.co_name in _PASSING_A_READ_ON and reader.f_back:
        reader = reader.f_back
    name = reader.f_code.co_name
    return str(reader.f_locals.get("name")) if name == "call_method" else name


def realized(variable: Variable) -> Variable:
    """Return what a lazy variable has become. Asking it for more would add guards."""
    return variable.unwrap()


def is_a(variable: Variable, cls: type | tuple[type, ...]) -> bool:
    """Say whether a variable is of a class. `isinstance` would make Dynamo guard a lazy one."""
    return issubclass(type(realized(variable)), cls)


def is_set(variable: Variable) -> bool:
    return is_a(variable, SetVariable) or is_a(variable, FrozensetVariable)


def sets_in(variables: Iterable[Variable]) -> Iterator[Variable]:
    """Yield the sets among these variables, and in the lists, tuples and dicts among them."""
    pending, seen = [*variables], set()
    while pending:
        variable = realized(pending.pop())
        if is_set(variable):
            yield variable
        elif id(variable) not in seen and isinstance(items := vars(variable).get("items"), list | dict):
            seen.add(id(variable))
            pending += items.values() if isinstance(items, dict) else items


def constants_in(variables: Iterable[Variable | None]) -> Iterator[object]:
    """Yield the values of the constants among these variables, and in the lists and tuples among them."""
    for variable in variables:
        fields = vars(realized(variable)) if variable is not None else {}
        if type(items := fields.get("items")) is list and len(items) <= _LONGEST_LIST_OF_TEXT:
            yield from (vars(realized(item)).get("value") for item in items)
        else:
            yield fields.get("value")


def real_object(variable: Variable, default: object = None) -> Any:
    """Return the object of this process that a variable stands for, if it holds one."""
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


def native_method(call: TracedCall | RunningCall) -> tuple[Variable, str] | None:
    """Return the owner and the name of the method that was called, if it is not written in Python."""
    fields = vars(call.callee)
    if "obj" not in fields or is_a(call.callee, UserMethodVariable):
        return None
    return realized(fields["obj"]), fields.get("name") or fields.get("method_name") or fields["descriptor"].__name__


def opened_by(calls: Iterable[TracedCall]) -> Iterator[Variable]:
    """Yield the owners in `getattr(owner, "__dict__")` and its like. The name stands for an unknown one."""
    for call in calls:
        if call.is_traced or call.only_key:
            continue
        if any(type(name) is str and name == "__dict__" for name in map(real_object, call.args)):
            owner = method[0] if len(call.args) == 1 and (method := native_method(call)) else call.args[0]
            yield vars(realized(owner)).get("objvar") or owner  # the first of `super()`
