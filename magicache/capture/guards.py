"""Turn Dynamo's guards into premises. A kind of guard that is not known here makes the frame JIT."""

import ast
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._guards import ChainedSource, Source

from magicache.capture.builder import TableBuilder, escaped
from magicache.capture.observe import Trace
from magicache.errors import Unportable
from magicache.keys.names import functions_in, reference
from magicache.premises.kinds import HOOK_TABLES, dim_marks

# The table's state covers these.
_OF_STATE = frozenset(
    """GRAD_MODE DETERMINISTIC_ALGORITHMS FSDP_TRAINING_STATE GLOBAL_STATE TORCH_FUNCTION_STATE DEFAULT_DEVICE
    DUAL_LEVEL FUNCTORCH_STACK_MATCH AUTOGRAD_SAVED_TENSORS_HOOKS FX_ANNOTATION""".split()  # noqa: SIM905
)
# Dynamo's own code is pinned by torch's build, and its settings by the key.
_IN_DYNAMO = re.compile(r"G\['__import_torch_dot__dynamo|__import__\('torch\._dynamo|G\['__import_torch'\]\._dynamo")
_GLOBAL = re.compile(r"G\['([^']+)'\]")
_IMPORT = re.compile(r"__import__\('(\w+)[\w.]*'\)")


class GuardTranslator:
    def __init__(self, table: TableBuilder, trace: Trace, frame: Any) -> None:
        self.table = table
        self.trace = trace
        self.globals = frame.f_globals
        self.uses_pytrees = False
        self._traced = set(map(id, trace.code))
        self._sources: dict[Any, int] = {}
        self._tensors: dict[int, int] = {}  # id -> source

    def translate(self, with_sizes: bool) -> None:
        for guard in sorted(self.trace.guards, key=_order):
            kind = guard.create_fn_name()
            if kind in _OF_STATE or _IN_DYNAMO.search(guard.name):
                continue
            if with_sizes or kind not in ("TENSOR_MATCH", "SHAPE_ENV"):
                with self.table.covering(guard.name or "a shape guard"):
                    self._translate(kind, guard)
        for source in self.trace.ordered:
            if not _IN_DYNAMO.search(source.name):
                with self.table.covering(source.name):
                    self.keys(self.source(source), None)
        for guard in self.trace.alias_guards:
            with self.table.covering("inputs that the graph writes to"):
                if not hasattr(guard, "input_source_a"):
                    raise Unportable("they overlap in memory")
                self.table.require_same(self.source(guard.input_source_a), self.source(guard.input_source_b))

    def _translate(self, kind: str, guard: Any) -> None:
        source = guard.originating_source
        if kind == "SHAPE_ENV":
            for expression in guard.code_list or ():
                if not self.table.require(self.table.source(self._portable(escaped(expression))), "holds"):
                    raise Unportable(f"{expression} does not hold")
        elif kind == "HASATTR":
            name = _keywords(guard).get("attr")
            while name is None and not hasattr(source, "member"):  # torch 2.11 has it in the source
                source = source.base
            owner = self.source(source if name else source.base)
            self.table.require(owner, "has", name or source.member)
        elif kind not in _TRANSLATIONS:
            raise Unportable(f"Dynamo's {kind} guard cannot be stored")
        elif not self._is_hook_id(source):
            _TRANSLATIONS[kind](self, self.source(source), guard)

    def source(self, source: Any) -> int:
        if source not in self._sources:
            if isinstance(source, ChainedSource):
                self._sources[source] = self.table.source(self._template(source), self.source(source.base))
            else:
                self._sources[source] = self.table.source(self._portable(escaped(source.name)))
        return self._sources[source]

    def _template(self, source: Any) -> str:
        template, index = source._name_template, getattr(source, "index", None)
        if isinstance(index, Source):  # the n-th key of the same dict
            key = self.table.values[self.source(index)]
            by_position = escaped(index.name).replace(escaped(source.base.name), "{0}")
            template = template.replace(escaped(index.name), escaped(repr(key)) if type(key) is str else by_position)
        if "{0}" not in template:  # a default argument's source spells out its base
            template = template.replace(escaped(source.base.name), "{0}")
        return "{0}.__dict__" if template == "dict({0}.__dict__)" else self._portable(template)

    def _portable(self, template: str) -> str:
        return _IMPORT.sub(r"module('\1')", _GLOBAL.sub(self._portable_global, template))

    def _portable_global(self, match: re.Match[str]) -> str:
        name = match[1]
        if name.startswith("__builtins_dict__"):
            return "B"
        if not name.startswith("__import_") and name not in self.trace.installed:
            return match[0]
        value = self.globals[name]
        if isinstance(value, types.ModuleType):
            return f"module({value.__name__!r})"
        if value is self.globals:
            return "G"
        for source, known in enumerate(self.table.values):  # the globals of code that exec made, as for a namedtuple
            if isinstance(known, types.FunctionType) and known.__globals__ is value:
                return escaped(f"{self.table.expression(source)}.__globals__")
            for name in ("__new__", "__init__", "forward") if isinstance(known, type) else ():
                if getattr(getattr(known, name, None), "__globals__", None) is value:
                    return escaped(f"{self.table.expression(source)}.{name}.__globals__")
        raise Unportable("Dynamo reaches it through an address in this process")

    def _hook_owner(self, source: int) -> int | None:
        """The module of which this source is a table of hooks, keyed by counters of the process."""
        template, parent = self.table.parent_of(source)
        if template.removeprefix("{0}.") in HOOK_TABLES and isinstance(self.table.values[parent], torch.nn.Module):
            return parent
        return None

    def _is_hook_id(self, source: Any) -> bool:
        owner = self._hook_owner(self.source(source.base)) if source.is_dict_key() else None
        if owner is not None:
            self.table.require(owner, "hooks")
        return owner is not None

    def identity(self, source: int, guard: Any) -> None:
        value = self.table.values[source]
        is_lasting = isinstance(value, type | types.ModuleType | types.FunctionType | types.BuiltinFunctionType)
        if isinstance(value, types.CodeType):
            self.table.require(source, "equals")
            owner = self.table.parent_of(source)[1]
            if isinstance(self.table.values[owner], types.FunctionType):
                self.table.require(owner, "function")
        else:
            self.table.require(source, "is" if is_lasting else "instance")

    def equality(self, source: int, guard: Any) -> None:
        value = self.table.values[source]
        if isinstance(value, types.CodeType):
            self.identity(source, guard)
        elif value is not None and "environ" in self.table.expression(source):
            self.table.require(source, "secret")
        else:
            self.table.require(source, "described" if _is_nan(value) else "equals")

    def function(self, source: int, guard: Any) -> None:
        value = self.table.values[source]
        calls = functions_in(inspect.getattr_static(type(value), "__call__", None))
        if type(value) is types.FunctionType:
            self.table.require(source, "function")
        elif type(value) is functools.partial or any(id(call.__code__) in self._traced for call in calls):
            self.table.require(source, "traced instance")
        else:
            self.identity(source, guard)

    def length(self, source: int, guard: Any) -> None:
        self.table.require(source, "length")
        if not isinstance(self.table.values[source], dict):
            self.table.type_of(source)

    def keys(self, source: int, guard: Any) -> None:
        mapping = self.table.values[source]
        if mapping and (owner := self._hook_owner(source)) is not None:
            self.table.require(owner, "hooks")
        elif mapping is torch.utils._pytree.SUPPORTED_NODES:
            # Which classes are registered depends on what was imported. Only those in this frame matter.
            self.uses_pytrees = True
        else:
            self.table.require(source, "keys")

    def contents(self, source: int, guard: Any) -> None:
        if self.table.values[source] is torch.utils._pytree.SUPPORTED_NODES:
            self.uses_pytrees = True
        else:
            self.table.require(source, "contents")

    def contains(self, source: int, guard: Any) -> None:
        key, container = _keywords(guard)["key"], self.table.values[source]
        if (owner := self._hook_owner(source)) is not None:
            self.table.require(owner, "hooks")
        elif type(key) in (str, int) and type(container) in (dict, set, types.MappingProxyType):
            self.table.require(source, "contains", key)
        else:
            base = "dict" if isinstance(container, dict) else "type({0})"
            self.table.require(self.table.source(f"{base}.__contains__({{0}}, {_literal(key)})", source), "equals")

    def tensor(self, source: int, guard: Any) -> None:
        tensor = self.table.values[source]
        if dynamo_guards.match_on_id_for_tensor(guard):
            self.identity(source, guard)
        elif (first := self._tensors.setdefault(id(tensor), source)) != source:
            self.table.require_same(first, source)
        else:
            self.table.require(source, "tensor", self.trace.static_sizes[guard.originating_source])
            if not isinstance(tensor, torch.nn.Parameter):
                self.table.require(source, "marks", dim_marks(tensor))
            if "_local_type" in vars(tensor):
                self.table.require(source, "layout")

    def opaque(self, source: int, guard: Any) -> None:
        info = torch._library.opaque_object.get_opaque_obj_info(type(self.table.values[source]))
        if info and info.guard_fn:
            self.table.require(source, "equals")

    def duplicate(self, source: int, guard: Any) -> None:
        other = _keywords(guard)["source_b"]
        if not _IN_DYNAMO.search(other.name) and self.table.values[source] is self.table.values[self.source(other)]:
            self.table.require_same(source, self.source(other))


_Translation = Callable[[GuardTranslator, int, Any], object]


def _premise(kind: str, template: str = "{0}") -> _Translation:
    return lambda self, source, guard: self.table.require(self.table.source(template, source), kind)


def _typed(template: str) -> _Translation:
    return lambda self, source, guard: (self.table.type_of(source), _premise("equals", template)(self, source, guard))


def _not_in_dict(self: GuardTranslator, source: int, guard: Any) -> None:
    self.table.require(self.table.source("{0}.__dict__", source), "contains", _keywords(guard)["attr"])


def _order(guard: Any) -> tuple[object, ...]:
    """Shape guards read tensors that the others vouch for, and a nameless scope is found through the others."""
    return not guard.name, guard.name.startswith("G['___"), guard.name.count("."), guard.name, guard.create_fn_name()


def _keywords(guard: Any) -> dict[str, Any]:
    return getattr(guard.create_fn, "keywords", {})


def _is_nan(value: object) -> bool:
    return isinstance(value, float | complex) and value != value


def _literal(value: object) -> str:
    if named := reference(value):
        return f"resolve{named!r}"
    try:
        if isinstance(value, torch.dtype) or ast.literal_eval(repr(value)) == value:
            return escaped(repr(value))
    except (ValueError, SyntaxError):
        pass
    raise Unportable(f"its key {value!r} has no name in another process")


_BY_TRANSLATION: list[tuple[str, _Translation]] = [
    ("TYPE_MATCH FAKE_SCRIPT_TYPE_MATCH", lambda self, source, guard: self.table.type_of(source)),
    ("ID_MATCH FUNCTION_MATCH CLASS_MATCH MODULE_MATCH BUILTIN_MATCH NN_MODULE", GuardTranslator.identity),
    ("EQUALS_MATCH CONSTANT_MATCH BOOL_MATCH NONE_MATCH", GuardTranslator.equality),
    ("CLOSURE_MATCH FUNCTION_CODE_MATCH", GuardTranslator.function),
    ("SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT", GuardTranslator.length),
    ("DICT_KEYS_MATCH MAPPING_KEYS_CHECK ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH", GuardTranslator.keys),
    ("DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS", GuardTranslator.contains),
    ("DICT_VERSION", GuardTranslator.contents),
    ("TENSOR_MATCH", GuardTranslator.tensor),
    ("OPAQUE_OBJ_GUARD_FN_MATCH", GuardTranslator.opaque),
    ("DUPLICATE_INPUT", GuardTranslator.duplicate),
    ("NOT_PRESENT_IN_GENERIC_DICT", _not_in_dict),
    ("NOT_NONE_MATCH WEAKREF_ALIVE", _premise("present")),
    ("NATIVE_METHOD_MATCH", _premise("described")),
    ("DISPATCH_KEY_SET_MATCH", _premise("equals", "{0}.raw_repr()")),
    ("TENSOR_SUBCLASS_METADATA_MATCH", _premise("subclass")),
    ("DTENSOR_SPEC_MATCH", _premise("spec")),
    ("CONSTANT_SUBCLASS_MATCH", _typed("{0}.__getnewargs__()")),
    ("TUPLE_ITERATOR_LEN LIST_REVERSEITERATOR_LEN", _typed("{0}.__length_hint__()")),
    ("RANGE_ITERATOR_MATCH", _typed("{0}.__reduce__()[1:]")),
    ("COUNT_ITERATOR_MATCH", _typed("repr({0})")),
    ("NO_TANGENT_MATCH", _premise("equals", "has_tangent({0})")),
    ("FAKE_TENSOR_MATCH", _premise("equals", "torch._C._is_fake_tensor({0})")),
    ("COW_TENSOR_MATCH", _premise("equals", "torch._C._is_cow_tensor({0})")),
]
_TRANSLATIONS = {kind: translation for kinds, translation in _BY_TRANSLATION for kind in kinds.split()}
