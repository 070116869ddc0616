"""Add premises for the calls that Dynamo answered while it traced. See Note [What a trace reads].

Such a call is known to be pure, or is repeated at load, or makes the frame JIT.
"""

import abc
import inspect
import operator
import re
import types

import torch

from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.guards import GuardTranslator
from magicache.capture.trace.reads import Attribute, TracedCall, is_a, native_method, real_object, realized
from magicache.capture.trace.trace import Trace
from magicache.cpython.names import home, reference
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth
from magicache.premises import kinds, purity
from magicache.premises.purity import ABOUT_THE_GPU, ASKED_OF_TENSOR, PURE_OF_TENSOR
from magicache.state.owners import Owner, is_library, owner_of_module
from magicache.store.records import escaped
from magicache.torch_compat import private
from magicache.torch_compat.compiler.dynamo import constant_fold_functions, variables
from magicache.torch_compat.compiler.protocols import Variable

# These are pure, but Dynamo runs them on real objects, of which they read more than it guards. A load repeats them.
_OF_REAL_OBJECTS: dict[object, str] = {
    **dict.fromkeys((str, format, str.format), "str({0})"),
    **dict.fromkeys((repr, ascii, operator.mod), "repr({0})"),
    inspect.signature: "signature({0})",
}
_ONLY_LOOK_AT_FUNCTIONS = ("builtins", "collections", "functools", "inspect", "operator", "torch", "typing")


def require_calls(table: TableBuilder, guards: GuardTranslator, trace: Trace) -> list[Attribute]:
    """Add the premises for a trace's calls.

    Return those that only read an attribute, which are judged as any other such read.
    """
    attributes = []
    if any("__hash__" in code.co_names and code.co_name != "__hash__" and not is_library(code) for code in trace.code):
        _require_hash_seed(table)
    for call in trace.reads.calls:
        function = real_object(call.callee)
        if any(function is access for access in (getattr, hasattr, setattr, delattr)):
            if len(call.args) < 2 or type(name := real_object(call.args[1])) is not str:
                continue
            trace.names.add(name)
            if (name, call.caller) == (
                "__globals__",
                "inspect",
            ):  # which it uses only for `eval`, and that is not traced
                continue
            if function is hasattr or call.result is None or (function is getattr and len(call.args) > 2):
                attributes.append(Attribute(call.args[0], name, None))
            if function is getattr and call.result is not None and not call.is_traced:
                attributes.append(Attribute(call.args[0], name, call.result))
        elif _gives_a_hash(call, function):
            _require_hash_seed(table)
        elif call.result is not None and not call.is_traced and function is not hash:
            called = getattr(function, "__name__", None) or vars(call.callee).get("name", "a method")
            with table.refuse_on_error(f"the call of {called}"):
                _require_call(table, guards, call, function)
    return attributes


def _require_hash_seed(table: TableBuilder) -> None:
    with table.refuse_on_error("the call of hash"):
        seed = purity.hash_seed("its result differs in each process, unless PYTHONHASHSEED is set")
        table.require_value(table.source(seed), Depth.STATELESS)


def _gives_a_hash(call: TracedCall, function: object) -> bool:
    """Say whether the traced code gets a hash that depends on the process, and not only a dict that looks for a key."""
    if function is not hash or call.calling_function == "__hash__":
        return False
    return not all(type(real_object(item)) in (int, bool) for argument in call.args for item in _items(argument))


def _require_call(table: TableBuilder, guards: GuardTranslator, call: TracedCall, function: object) -> None:
    if _formats_an_attribute(call, function) and _is_folded(call.result):
        raise Unportable("its format string reads an attribute or an item; an f-string would be traced")
    if _calls_back(call, function) and _is_folded(call.result):
        raise Unportable("Dynamo ran the function that it is given, and did not trace it")
    if method := native_method(call):
        _require_method(table, guards, *method, call.result)
    elif isinstance(function, types.MethodDescriptorType) and function.__objclass__ is private.TensorBase:
        _require_method(table, guards, realized(call.args[0]), function.__name__, call.result)
    elif function is isinstance or function is issubclass:
        _require_subclass(table, guards, call, function.__name__)
    elif function is dir and call.args and isinstance(real_object(call.args[0]), types.ModuleType):
        module = table.locate(real_object(call.args[0]))[0]
        table.require_value(table.source("dir({0})", module), Depth.STATELESS)
    elif any(function is other for other in _OF_REAL_OBJECTS):
        for argument in (item for given in (*call.args, *call.kwargs.values()) for item in _items(given)):
            if _is_folded(call.result) or function is inspect.signature:
                _repeat_on(table, guards, argument, _OF_REAL_OBJECTS[function])
    elif purity.is_question(function):
        # `inspect.unwrap` asks for the recursion limit, which Inductor raises. Its result does not depend on that.
        if not (owner_of_module(call.caller) is Owner.PYTHON and purity.is_pure_module(call.caller)):
            _repeat(table, guards, call, function)
    elif getattr(function, "__name__", "") in ABOUT_THE_GPU:
        table.require_here(kinds.MACHINE, str(torch.accelerator.current_accelerator()))
    elif callable(function) and _is_folded(call.result) and not _is_pure(call.callee, function):
        if function not in constant_fold_functions:
            raise Unportable("Dynamo ran it while tracing, and its result may differ in another process")
        _repeat(table, guards, call, function)


def _formats_an_attribute(call: TracedCall, function: object) -> bool:
    """Say whether a call is like `"{0.size}".format(Config)`, which Dynamo runs on the real object."""
    text, name = native_method(call) or (None, "")
    if function is str.format or function is str.format_map:
        text, name = call.args[0], "format"
    is_format = text is not None and name.startswith("format") and type(real_object(text)) is str
    return is_format and bool(re.search(r"{\w*[.[]", real_object(text)))  # type: ignore[arg-type]


def _calls_back(call: TracedCall, function: object) -> bool:
    """Say whether a call may run a function that it is given, as `re.sub(pattern, replace, text)` does.

    Builtins that do so do not count, as Dynamo has its own, traced versions of them.
    """
    owner = real_object(method[0]) if (method := native_method(call)) else function
    arguments = map(real_object, (*call.args, *call.kwargs.values()))
    has_function = any(type(each) in (types.FunctionType, types.MethodType) for each in arguments)
    return has_function and owner is not None and home(owner).partition(".")[0] not in _ONLY_LOOK_AT_FUNCTIONS


def _is_folded(result: Variable | None) -> bool:
    """Say whether a result has a constant in it.

    None does not count: a call that returns it is there for its effect, which the graph has.
    """
    constants = (realized(item) for item in (_items(result) if result is not None else ()))
    return any(is_a(item, variables.ConstantVariable) and item.value is not None for item in constants)


def _items(variable: Variable) -> list[Variable]:
    items = vars(realized(variable)).get("items")
    return [leaf for item in items for leaf in _items(item)] if isinstance(items, list) else [variable]


def _is_pure(callee: Variable, function: object) -> bool:
    if isinstance(function, type | private.OperatorBase | private.OpOverloadPacket):  # it builds an instance or a node
        return True
    is_pythons = owner_of_module(purity.module_and_name(function)[0]) is Owner.PYTHON
    if is_a(callee, variables.LambdaVariable) and not is_pythons:  # for a method of an object that has its own premise
        return True
    return purity.judge(function, [], is_folded=True) is purity.Verdict.PURE


def _repeat(table: TableBuilder, guards: GuardTranslator, call: TracedCall, function: object) -> None:
    """Have a load make the call again and compare the result."""
    if call.callee.source and guards.is_outside(call.callee.source):
        callee = guards.source(call.callee.source)
    else:
        callee = table.locate(function)[0]
    arguments = [table.spell(argument.as_python_constant()) for argument in call.args]
    arguments += [f"{name}={table.spell(value.as_python_constant())}" for name, value in call.kwargs.items()]
    source = table.source(f"{{0}}({', '.join(arguments)})", callee)
    assert call.result is not None
    then = realized(call.result)
    is_plain = is_a(then, variables.ConstantVariable) and type(then.value) in (bool, int, str)
    if is_plain and then.value != table.values[source]:
        raise Unportable("its result changed while it was compiled")
    table.require_value(source, Depth.STATELESS)


def _repeat_on(table: TableBuilder, guards: GuardTranslator, variable: Variable, template: str) -> None:
    """Have a load apply `template` again to the real object behind a variable, if a source or a name leads to it."""
    variable, value = realized(variable), real_object(variable)
    if is_a(variable, variables.ConstantVariable) or value is None or isinstance(value, str | int | float):
        return
    if variable.source and guards.is_outside(variable.source):
        source = table.source(template, guards.source(variable.source))
    elif reference(value):
        source = table.source(template, table.locate(value)[0])
    else:  # made while tracing, or part of something that is fingerprinted whole
        return
    if " at 0x" in str(table.values[source]) and "signature" not in template:
        raise Unportable("its result holds an address of this process")
    table.require_value(source, Depth.STATELESS)


def _require_subclass(table: TableBuilder, guards: GuardTranslator, call: TracedCall, question: str) -> None:
    """Have a load repeat an `isinstance` or `issubclass` that a metaclass decides.

    A class's fingerprint has its bases, but a metaclass can answer otherwise, as after `ABC.register`.
    """
    subject = realized(call.args[0])
    for cls in (real_object(item) for item in _items(call.args[1])):
        if not isinstance(cls, type) or type(cls).__instancecheck__ is type.__instancecheck__:
            continue
        has_source = subject.source is not None and guards.is_outside(subject.source)
        try:
            kind = real_object(subject) if question == "issubclass" else subject.python_type()
        except NotImplementedError:
            kind = type(real_object(subject))
        is_by_type = type(cls).__instancecheck__ is abc.ABCMeta.__instancecheck__
        if is_library(cls) and is_library(kind) and (is_by_type or not has_source):
            continue
        against = escaped(table.expression(table.locate(cls)[0]))
        if subject.source is not None and has_source and not is_by_type:
            source = table.source(f"{question}({{0}}, {against})", guards.source(subject.source))
        elif is_by_type:
            source = table.source(f"issubclass({{0}}, {against})", table.locate(kind)[0])
        else:
            raise Unportable(f"{type(cls).__name__} decides it for an object that was made while tracing")
        table.require_value(source, Depth.STATELESS)


def _require_method(
    table: TableBuilder, guards: GuardTranslator, owner: Variable, name: str, result: Variable | None
) -> None:
    """Add the premises for the call of a method that is not written in Python."""
    source = guards.source(owner.source) if owner.source and guards.is_outside(owner.source) else None
    if is_a(owner, variables.TensorVariable):
        require_tensor_fact(table, source, name, result)
    elif source is not None and _is_folded(result) and is_a(owner, variables.UserDefinedObjectVariable):
        defining = next((cls for cls in type(owner.value).__mro__ if name in vars(cls)), object)
        # A container's items have sources, and an optimizer's state has a premise of its own.
        if home(defining) not in ("builtins", "collections") and not isinstance(owner.value, torch.optim.Optimizer):
            table.require_value(source)


def require_tensor_fact(table: TableBuilder, source: int | None, name: str, result: Variable | None) -> None:
    """Require what an attribute or a method of a tensor gave.

    A tensor without a source may have its answer from any input, so then it is required of all.
    """
    if name in PURE_OF_TENSOR or not hasattr(torch.Tensor, name):
        return
    is_method = callable(getattr(torch.Tensor, name))
    is_value = not is_method and name in ASKED_OF_TENSOR
    if not (is_value or _is_folded(result) or type(result).__name__ == "UntypedStorageVariable"):
        return
    template = ASKED_OF_TENSOR.get(name, f"{{0}}.{name}()" if is_method else f"{{0}}.{name}")
    for each in [source] if source is not None else [source for source, _ in table.instances(torch.Tensor)]:
        table.require_value(table.source(template, each), Depth.STATELESS)
