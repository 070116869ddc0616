"""Turn Dynamo's guards into premises. A kind of guard that is not known here makes the frame JIT.

Note [Filtered guards]
`guard_filter_fn` says what will not change after the first call. It says nothing of the next process:

    SCALE = 2    # a global whose guard is dropped, so torch keeps multiplying by 2 after `SCALE = 3`
    SCALE = 3    # at the start of the next process, where a fresh torch.compile would multiply by 3

So a dropped guard is still a premise, which is checked once. Later calls check only the guards that were kept.
"""

import ast
import contextlib
import re
import types
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.reads import ENVIRONMENT
from magicache.capture.trace.trace import Trace
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth
from magicache.fingerprint.hidden import hash_of
from magicache.premises import kinds, rechecks, registries
from magicache.state import layouts
from magicache.state.owners import is_library
from magicache.state.settings import is_relevant_setting
from magicache.store.records import ROOT, escaped
from magicache.torch_compat import private, tensors
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.compiler.dynamo import ChainedSource, keywords_of
from magicache.torch_compat.compiler.protocols import Guard, Source
from magicache.torch_compat.protocols import Frame
from magicache.torch_compat.tensors import HOOK_TABLES, dim_marks

# These guards need no premise, as the table's `state` covers them.
_OF_STATE = frozenset(
    """GRAD_MODE DETERMINISTIC_ALGORITHMS FSDP_TRAINING_STATE GLOBAL_STATE TORCH_FUNCTION_STATE DEFAULT_DEVICE
    DUAL_LEVEL FUNCTORCH_STACK_MATCH AUTOGRAD_SAVED_TENSORS_HOOKS FX_ANNOTATION""".split()
)
_OF_THIS_TRACE = ("CONSTANT", "SYNTHETIC_LOCAL", "EPHEMERAL", "TEMP_LOCAL", "RANDOM_VALUE", "BACKWARD_STATE")
_LASTING = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_ADDRESS = re.compile(r"\d{9}")
_GLOBAL = re.compile(r"G\['([^']+)'\]")
_ENVIRON = re.compile(r"\benviron\b")
_IMPORT = re.compile(r"__import__\('(\w+)[\w.]*'\)")


class GuardTranslator:
    """Adds a premise to `table` for each guard of a trace. `_BY_TRANSLATION` says which method takes which guard."""

    def __init__(self, table: TableBuilder, trace: Trace, frame: Frame) -> None:
        self.table = table
        self.trace = trace
        self.globals = frame.f_globals
        self.registries: set[str] = set()  # those that the trace looked into
        self._typed = {guard.name for guard in trace.guards + trace.dropped if guard.create_fn_name() == "TYPE_MATCH"}
        self.results: dict[int, int] = {}  # id of what an `assume_constant_result` function gave -> that call
        self._sources: dict[Source, int] = {}
        self._tensors: dict[int, int] = {}  # id -> source

    def translate(self, with_sizes: bool) -> None:
        """Add the premises for all guards, those that were kept first. See Note [Filtered guards]."""
        kept, dropped, ordered = self.trace.guards, self.trace.dropped, self.trace.ordered
        self._translate_all(kept, with_sizes)
        self._require_order([s for s in ordered if not dropped or any(s.name in guard.name for guard in kept)])
        for guard in self.trace.alias_guards:
            with self.table.refuse_on_error("inputs that the graph writes to"):
                if not hasattr(guard, "input_source_a"):
                    raise Unportable("they overlap in memory")
                self.table.require_same(self.source(guard.input_source_a), self.source(guard.input_source_b))
        if dropped:
            self.table.check_the_rest_once(has_state=any(guard.create_fn_name() in _OF_STATE for guard in kept))
            self._translate_all(dropped, with_sizes)
            self._require_order(ordered)

    def _translate_all(self, guards: list[Guard], with_sizes: bool) -> None:
        for guard in sorted(guards, key=_order):
            kind = guard.create_fn_name()
            if kind not in _OF_STATE and (with_sizes or kind not in ("TENSOR_MATCH", "SHAPE_ENV")):
                self.table.in_turn(guard.name or "a shape guard", partial(self._translate_one, guard, with_sizes))

    def _translate_one(self, guard: Guard, with_sizes: bool) -> None:
        if not self.is_in_dynamo(guard.originating_source):
            self._translate(kind := guard.create_fn_name(), guard)
            if with_sizes and kind == "TYPE_MATCH":
                self._require_outer_tensor(guard)

    def _require_outer_tensor(self, guard: Guard) -> None:
        """Require the traits of a wrapper subclass itself.

        Dynamo may guard only the type and the inner tensors of a wrapper, as it does for a DTensor.

        Those do not tell its own sizes: rank 0 of 2 has three rows of a DTensor with six, and of one with five.
        """
        if guard.originating_source in self.trace.static_sizes:
            source = self.source(guard.originating_source)
            if private.is_traceable_wrapper_subclass(self.table.values[source]):
                self.tensor(source, guard)

    def _require_order(self, dicts: list[Source]) -> None:
        for source in dicts:
            with self.table.refuse_on_error(source.name):
                if not self.is_in_dynamo(source):
                    self.keys(self.source(source), None)

    def is_in_dynamo(self, source: Source) -> bool:
        """Say whether a source leads into Dynamo itself.

        Such a source needs no premise, as the key has torch's build and settings, and a check of it would import
        Dynamo.
        """
        if not all(map(is_relevant_setting, dynamo.settings_read_by(source))):
            return False
        if dynamo.IN_DYNAMO.search(source.name):
            return True
        while dynamo.ITS_NAME_IN_TORCH in source.name and isinstance(source, ChainedSource):
            is_named_so = getattr(source, "member", "") == dynamo.ITS_NAME_IN_TORCH
            if is_named_so and self.table.values[self.source(source.base)] is torch:
                return True
            source = source.base
        return False

    def is_outside(self, source: Source) -> bool:
        """Say whether a source leads to something of the program's, not to what Dynamo has or made for this trace."""
        return source.guard_source.name not in _OF_THIS_TRACE and not self.is_in_dynamo(source)

    def _translate(self, kind: str, guard: Guard) -> None:
        source = guard.originating_source
        if kind == "SHAPE_ENV":
            for expression in guard.code_list or ():
                condition = self.table.source(self._portable(escaped(expression)))
                if not self.table.require(condition, kinds.SHAPE_GUARD):
                    raise Unportable(f"{expression} does not hold")
        elif kind == "HASATTR":
            owner, name = dynamo.attribute_asked_for(guard)
            self.table.require(self.source(owner), kinds.HASATTR, name)
        elif kind not in _TRANSLATIONS:
            raise Unportable(f"Dynamo's {kind} guard cannot be stored")
        elif not self.is_incidental_key(source):
            _TRANSLATIONS[kind](self, self.source(source), guard)

    def source(self, source: Source) -> int:
        """Return the number in our table of one of Dynamo's sources, adding it and its bases if need be."""
        if source not in self._sources:
            if isinstance(source, ChainedSource):
                self._sources[source] = self.table.source(self._template(source), self.source(source.base))
            else:
                self._sources[source] = self.table.source(self._portable(escaped(source.name)))
        return self._sources[source]

    def _template(self, source: Source) -> str:
        template, index = dynamo.template_of(source), getattr(source, "index", None)
        if isinstance(index, dynamo.Source):  # the n-th key of the same dict
            base = self.source(source.base)
            key = list(dict.keys(self.table.values[base]))[index.index]
            by_position = escaped(index.name).replace(escaped(source.base.name), "{0}")
            by_value = type(key) is str or self._is_registry(base)
            template = template.replace(escaped(index.name), self.table.spell(key) if by_value else by_position)
        elif type(index) is int and index in self.table.addresses:
            template = template.replace(str(index), self.table.spell(index))
        if "{0}" not in template:  # a default argument's source spells out its base
            template = template.replace(escaped(source.base.name), "{0}")
        return "{0}.__dict__" if template == "dict({0}.__dict__)" else self._portable(template)

    def _portable(self, template: str) -> str:
        """Return a template in which the globals that Dynamo made are spelt as another process can follow them."""
        return _IMPORT.sub(r"module('\1')", _GLOBAL.sub(self._portable_global, template))

    def _portable_global(self, match: re.Match[str]) -> str:
        name = match[1]
        if name.startswith(dynamo.BUILTINS):
            return "B"
        if not name.startswith(dynamo.IMPORT) and name not in self.trace.installed:
            return match[0]
        value = self.globals[name]
        if isinstance(value, types.ModuleType):
            return f"module({value.__name__!r})"
        if value is self.globals:
            return "G"
        if type(value) is dict and str(value.get("__name__")).startswith("namedtuple_"):
            return "dict(_tuple_new=tuple.__new__, __builtins__=dict(), __name__='')"  # of its generated `__new__`
        for source, known in enumerate(self.table.values):
            if value is known and isinstance(value, type):  # a tensor subclass
                return escaped(self.table.expression(source))
            if isinstance(value, weakref.ref) and value() is known:  # the source goes on to call it
                return f"(lambda: {escaped(self.table.expression(source))})"
            # The globals of code that exec made.
            if isinstance(known, types.FunctionType) and known.__globals__ is value:
                return escaped(f"{self.table.expression(source)}.__globals__")
            if isinstance(known, type):
                for name in ("__new__", "__init__", "forward"):
                    if getattr(getattr(known, name, None), "__globals__", None) is value:
                        return escaped(f"{self.table.expression(source)}.{name}.__globals__")
        raise Unportable("Dynamo reaches it through an address in this process")

    def _hook_owner(self, source: int) -> int | None:
        """Return the source of the module whose table of hooks this is, or None.

        The keys of such a table are counters of the process.
        """
        template, parent = self.table.parent_of(source)
        if template.removeprefix("{0}.") in HOOK_TABLES and isinstance(self.table.values[parent], torch.nn.Module):
            return parent
        return None

    def _is_registry(self, source: int) -> bool:
        if name := registries.name_of(self.table.values[source]):
            self.registries.add(name)
        return name is not None

    def _is_param_group(self, source: int) -> bool:
        """Say whether this is a param group that only torch's code has read, which never uses the order of its keys.

        `load_state_dict` changes that order.
        """
        groups = self.table.parent_of(source)[1]
        if groups == ROOT or self.table.parent_of(groups)[0] != "{0}.param_groups":
            return False
        optimizer = self.table.values[self.table.parent_of(groups)[1]]
        return isinstance(optimizer, torch.optim.Optimizer) and self._is_all_torchs

    @cached_property
    def _is_all_torchs(self) -> bool:
        return all(map(is_library, self.trace.code))

    def _is_from_environment(self, source: int) -> bool:
        """Say whether this is text from the environment, or from a copy of it that is named `environ`."""
        parent, value = self.table.parent_of(source)[1], self.table.values[source]
        if parent != ROOT and self.table.values[parent] is ENVIRONMENT:
            return True
        return isinstance(value, str | bytes) and bool(_ENVIRON.search(self.table.expression(source)))

    def is_incidental_key(self, source: Source) -> bool:
        """Say whether this is a hook's id or some key of a registry, for which a premise of another kind stands."""
        if not source.is_dict_key() or not isinstance(source, ChainedSource):
            return False
        owner = self._hook_owner(self.source(source.base))
        if owner is not None:
            self.table.require(owner, kinds.HOOKS)
        elif self._is_param_group(self.source(source.base)):
            self.keys(self.source(source.base), None)
            return True
        return owner is not None or self._is_registry(self.source(source.base))

    def identity(self, source: int, guard: Guard) -> None:
        value = self.table.values[source]
        is_lasting = value is None or isinstance(value, _LASTING)
        if isinstance(value, types.CodeType):
            self.table.require_value(source, recheck=rechecks.EQUALITY)
            owner = self.table.parent_of(source)[1]
            if isinstance(self.table.values[owner], types.FunctionType):
                self.table.require_value(owner, recheck=rechecks.CODE)
            return
        self.table.addresses.setdefault(id(value), source)
        # With a guard on its type, Dynamo treats it as any other object, and guards what it reads of it.
        is_traced = isinstance(value, torch.optim.Optimizer) or guard.name in self._typed
        is_traced = is_traced and not isinstance(value, torch.Tensor)
        depth = Depth.CLASS if is_traced and not is_lasting else Depth.VALUE
        self.table.require_value(source, depth, rechecks.IDENTITY if is_lasting else rechecks.WEAK_IDENTITY)

    def equality(self, source: int, guard: Guard) -> None:
        value = self.table.values[source]
        if isinstance(value, types.CodeType):
            self.identity(source, guard)
        elif self._is_from_environment(source):
            self.table.require_value(source, Depth.VARIABLE, rechecks.EQUALITY)
            self.table.type_of(source)
        else:
            is_nan = isinstance(value, float | complex) and value != value
            self.table.require_value(source, recheck=rechecks.FINGERPRINT if is_nan else rechecks.EQUALITY)

    def function(self, source: int, guard: Guard) -> None:
        if type(self.table.values[source]) is types.FunctionType:
            self.table.require_value(source, recheck=rechecks.CODE)
        else:
            self.identity(source, guard)

    def length(self, source: int, guard: Guard) -> None:
        if not self._is_registry(source):
            self.table.require(source, kinds.LENGTH)
        if not isinstance(self.table.values[source], dict):
            self.table.type_of(source)

    def keys(self, source: int, guard: Guard | None) -> None:
        mapping = self.table.values[source]
        if mapping and (owner := self._hook_owner(source)) is not None:
            self.table.require(owner, kinds.HOOKS)
        elif self._is_param_group(source):
            self.table.require(source, kinds.KEYS, "in any order")
        elif not self._is_registry(source):
            self.table.require(source, kinds.KEYS)

    def contents(self, source: int, guard: Guard) -> None:
        if not self._is_registry(source):
            self.table.require_value(source, Depth.EVERYTHING, rechecks.ITEMS)

    def contains(self, source: int, guard: Guard) -> None:
        self._has_key(source, keywords_of(guard)["key"])

    def lacks(self, source: int, key: Any) -> None:
        """Require that a dict lacks a key that the trace looked for in vain. `key` is Dynamo's variable for it."""
        if not (self.table.is_rechecked(source, rechecks.KEYS, rechecks.ITEMS) or self._is_registry(source)):
            if key.is_python_constant() and _is_spellable(key.as_python_constant()):
                self._has_key(source, key.as_python_constant())
            else:
                self.all_keys(source)

    def all_keys(self, source: int) -> None:
        """Require all the keys of a dict or a set that the trace used as a whole."""
        stays_empty = self.table.is_rechecked(source, rechecks.LENGTH) and not self.table.values[source]
        if stays_empty or self._is_registry(source):
            return
        if (owner := self._hook_owner(source)) is not None:
            self.table.require(owner, kinds.HOOKS)
        else:
            order = "in any order" if self._is_param_group(source) else None
            self.table.require(source, kinds.KEYS, order, recheck=rechecks.ONCE)

    def _has_key(self, source: int, key: Any) -> None:
        container = self.table.values[source]
        if (owner := self._hook_owner(source)) is not None:
            self.table.require(owner, kinds.HOOKS)
        elif container is ENVIRONMENT:
            self.table.require_variable(key, ENVIRONMENT.get(key))
        elif type(key) is str and self.table.secrets.may_be_one(key):
            found = self.table.source(f"has_key({{0}}, {hash_of(key)!r})", source)
            self.table.require_value(found, recheck=rechecks.EQUALITY)
        elif type(key) is str and type(container) in (dict, set, types.MappingProxyType):
            self.table.require(source, kinds.CONTAINS, key)
        else:
            base = "dict" if isinstance(container, dict) else "type({0})"
            found = self.table.source(f"{base}.__contains__({{0}}, {self.table.spell(key)})", source)
            self.table.require_value(found, recheck=rechecks.EQUALITY)

    def tensor(self, source: int, guard: Guard) -> None:
        tensor = self.table.values[source]
        if dynamo.match_on_id_for_tensor(guard):
            self.identity(source, guard)
        elif (first := self._tensors.setdefault(id(tensor), source)) != source:
            self.table.require_same(first, source)
        else:
            self.table.require(source, kinds.TENSOR, self.trace.static_sizes[guard.originating_source])
            if not isinstance(tensor, torch.nn.Parameter):
                self.table.require(source, kinds.MARKS, dim_marks(tensor))
                self.table.require(source, kinds.HINTS)
            if layouts.has_spmd_types(tensor):
                self.table.require(source, kinds.LAYOUT)
            self._require_what_backends_assume(source, tensor)

    def _require_what_backends_assume(self, source: int, tensor: torch.Tensor) -> None:
        """Require the facts about a tensor that shape the compiled code, though Dynamo has no guard for them."""
        if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            # AOTAutograd writes to a leaf in another way, and detaches a non-leaf that gets no gradient.
            self.table.require_value(self.table.source("{0}.is_leaf", source), Depth.STATELESS)
        if not tensor.is_cpu and tensors.is_static_input(tensor):
            self.table.require_value(self.table.source("is_misaligned({0})", source), Depth.STATELESS)

    def spec(self, source: int, guard: Guard) -> None:
        """Require a DTensor's spec, and each placement whose class is the program's, as DTensor calls its methods."""
        self.table.require(source, kinds.SPEC)
        for index, placement in enumerate(self.table.values[source].placements):
            if not is_library(placement):
                self.table.require_value(self.table.source(f"{{0}}.placements[{index}]", source))

    def opaque(self, source: int, guard: Guard) -> None:
        """Require the state of an opaque object that has a guard function.

        Those of torch's are compared directly: they never change, and a hit may not have their guard functions.
        """
        if dynamo.has_guard_function(cls := type(self.table.values[source])):
            if is_library(cls):
                self.table.require_value(source, recheck=rechecks.EQUALITY)
            else:
                self.table.require_value(source)
                self.table.require_value(self.table.source("guarded_state({0})", source), recheck=rechecks.EQUALITY)

    def duplicate(self, source: int, guard: Guard) -> None:
        other = keywords_of(guard)["source_b"]
        if not self.is_in_dynamo(other) and self.table.values[source] is self.table.values[self.source(other)]:
            self.table.require_same(source, self.source(other))


_Translation = Callable[[GuardTranslator, int, Guard], object]


def _premise(kind: kinds.Kind) -> _Translation:
    return lambda self, source, guard: self.table.require(source, kind)


def _value(template: str, recheck: rechecks.Recheck = rechecks.EQUALITY) -> _Translation:
    return lambda self, source, guard: self.table.require_value(self.table.source(template, source), recheck=recheck)


def _typed(template: str) -> _Translation:
    return lambda self, source, guard: (self.table.type_of(source), _value(template)(self, source, guard))


def _not_in_dict(self: GuardTranslator, source: int, guard: Guard) -> None:
    self.table.require(self.table.source("{0}.__dict__", source), kinds.CONTAINS, keywords_of(guard)["attr"])


def _order(guard: Guard) -> tuple[object, ...]:
    """Return the key by which guards are sorted for translation.

    Shape guards come last, as they read tensors that the others vouch for. Dynamo's own globals, and keys that are the
    address of an object, come late, as they are found through the sources of the others.
    """
    has_address = bool(_ADDRESS.search(f"{guard.name} {keywords_of(guard).get('key')}"))
    is_late = has_address or guard.name.startswith(f"G['{dynamo.OTHER}")
    return not guard.name, is_late, guard.name.count("."), guard.name, guard.create_fn_name()


def _is_spellable(value: object) -> bool:
    if type(value) in (str, int):
        return True
    if type(value) is tuple:
        return all(map(_is_spellable, value))
    with contextlib.suppress(ValueError, SyntaxError):
        return isinstance(value, torch.dtype | torch.device) or ast.literal_eval(repr(value)) == value
    return False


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
    ("NOT_NONE_MATCH WEAKREF_ALIVE", _premise(kinds.NOT_NONE)),
    ("NATIVE_METHOD_MATCH", _value("{0}", rechecks.FINGERPRINT)),
    ("DISPATCH_KEY_SET_MATCH", _value("{0}.raw_repr()")),
    ("TENSOR_SUBCLASS_METADATA_MATCH", _premise(kinds.SUBCLASS)),
    ("DTENSOR_SPEC_MATCH", GuardTranslator.spec),
    ("CONSTANT_SUBCLASS_MATCH", _typed("{0}.__getnewargs__()")),
    ("TUPLE_ITERATOR_LEN LIST_REVERSEITERATOR_LEN", _typed("{0}.__length_hint__()")),
    ("RANGE_ITERATOR_MATCH", _typed("{0}.__reduce__()[1:]")),
    ("COUNT_ITERATOR_MATCH", _typed("repr({0})")),
    ("NO_TANGENT_MATCH", _value("has_tangent({0})")),
    ("FAKE_TENSOR_MATCH", _value("is_fake_tensor({0})")),
    ("COW_TENSOR_MATCH", _value("is_cow_tensor({0})")),
]
_TRANSLATIONS = {kind: translation for kinds, translation in _BY_TRANSLATION for kind in kinds.split()}
