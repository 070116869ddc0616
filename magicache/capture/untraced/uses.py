"""The ways in which untraced code uses an object, and the premises that each needs. See Note [Untraced code].

Note [State of a pass]
A hit does not run a pass, so it does not change the pass's state either. That does no harm to state that is only
written, or that is written before it is read. Any other change keeps the graph from being stored:

    self.calls += 1          # stored
    if self.calls > 1: ...   # not stored

Only a later compile may turn out to read what an earlier one wrote. Then the earlier one is taken out of the store.
"""

import collections
import inspect
import os
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from magicache.capture.untraced.reads import Reads, has_library_state
from magicache.capture.writer import CONSTANTS
from magicache.cpython.names import home
from magicache.cpython.wrappers import held_by, is_plain_wrapper
from magicache.errors import Unportable
from magicache.fingerprint.values import MISSING
from magicache.premises import kinds, lookups, purity
from magicache.state import meshes, operators, settings, source_layout
from magicache.state.owners import LIBRARIES, Owner, is_programs, owner_of_module
from magicache.store.records import escaped
from magicache.torch_compat import private

DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter, types.MappingProxyType)
_ITEMS = (list, tuple, set, frozenset, collections.deque)
_BAKES_IN = "it uses the values of an example input"
_OWN_STATE = "it decides by state that it changes itself"
_ALL = object()  # in place of a name or a key: every part of an object
# By the id of an object: itself, the names or keys in it that a stored compile wrote to, and what removes that compile.
_written_by_stored: dict[int, list[tuple[object, set[object], Callable[[], None]]]] = collections.defaultdict(list)


def has_stored_writes() -> bool:
    """Say whether a compile that this process has stored wrote to an object from outside."""
    return bool(_written_by_stored)


class Uses:
    """Turns each use of an object by untraced code into premises in `reads`, and tracks what the code writes."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.examples: set[int] = set()  # ids of the real tensors that the backend was given
        self.may_draw = False  # whether the code may draw torch's random numbers
        self.has_patched = False  # whether the code has written to a library's module or class
        self._written: set[tuple[int, object]] = set()  # id of an owner, and a name or a key
        self._updated: set[object] = set()  # names and keys whose new value follows from one that was not required
        self._changed: dict[int, tuple[object, set[object]]] = {}  # by id: an object, and where it was written to

    @property
    def has_written(self) -> bool:
        """Say whether the code has written to an object from outside the compile."""
        return bool(self._changed)

    def was_stored(self, remove: Callable[[], None]) -> None:
        """Remember what this stored compile wrote, in case a later one reads it. See Note [State of a pass]."""
        for owner, keys in self._changed.values():
            _written_by_stored[id(owner)].append((owner, keys, remove))

    def _change(self, owner: object, key: object) -> None:
        self._changed.setdefault(id(owner), (owner, set()))[1].add(key)

    def _refuse_if_written_earlier(self, owner: object, key: object) -> None:
        earlier = _written_by_stored.get(id(owner), ())
        writers = [remove for _, keys, remove in earlier if key is _ALL or keys & {key, _ALL}]
        for remove in writers:
            remove()
        if writers:
            raise Unportable(_OWN_STATE)

    def load(self, owner: object, name: str, is_update: bool) -> Any:
        """Note the read of an attribute, a cell's contents or a global.

        Return the value, or None if it needs no premise.
        """
        source = self.reads.path_to(owner)
        if source is None or is_update or (id(owner), name) in self._written:
            return None
        if _slot(owner, name) in self._updated:
            raise Unportable(f"{_OWN_STATE} ({name})")
        self._refuse_if_written_earlier(owner, name)
        lookup = "item" if type(owner) is dict else "attribute"
        return self.reads.read(f"{lookup}({{0}}, {escaped(repr(name))})", source)

    def store(self, owner: object, name: str, is_update: bool) -> None:
        """Note a write to an attribute, a cell's contents or a global."""
        self.has_patched |= isinstance(owner, type | types.ModuleType) and not is_programs(owner)
        if (source := self.reads.path_to(owner)) is not None:
            self._change(owner, name)
            if is_update and not self.reads.has_read(f"attribute({{0}}, {escaped(repr(name))})", source):
                self._updated.update([] if (id(owner), name) in self._written else [_slot(owner, name)])
            else:
                self._written.add((id(owner), name))

    def attribute(self, owner: Any, name: str, is_update: bool = False) -> bool:
        """Note the read of an attribute.

        Say whether the premise repeats a getter, whose own reads then do not count.
        """
        cls = type(owner)
        is_method_of_container = (cls in _ITEMS or cls in DICTS) and callable(getattr(cls, name, None))
        if cls in CONSTANTS or is_method_of_container:
            if cls is torch.device and name == "index":
                self.use_gpu_index()
            return False
        if id(owner) in self.examples and hasattr(torch.Tensor, name) and name not in purity.TRAITS_OF_TENSOR:
            raise Unportable(f"it reads `{name}` of an example input")
        if name in meshes.OF_ONE_RANK and meshes.real_mesh_or_group(owner) is not None:
            self.reads.require_here(kinds.ALL_GROUPS)
        if setting := settings.setting_outside_the_key(owner, name):
            self.reads.read("module({!r}).{}".format(*setting))
        elif cls is super:
            self.inherited(owner.__self__, name)
        elif cls is private.OpNamespace:
            if operators.is_custom_namespace(owner.name):
                self.reads.read(f"hasattr(torch.ops.{owner.name}, {name!r})")
        elif issubclass(cls, types.ModuleType):
            module = home(owner)
            if not any(map(source_layout.is_of_the_compiler, (module, f"{module}.{name}"))):
                return self._by_getter(owner, name, is_update)
        elif self.reads.path_to(owner) is not None:
            return self._by_getter(owner, name, is_update)
        elif is_programs(cls) and (issubclass(cls, type) or not _is_own_attribute(owner, name)):
            self.load(cls, name, is_update)
        return False

    def _by_getter(self, owner: object, name: str, is_update: bool) -> bool:
        found = inspect.getattr_static(owner, name, MISSING)
        if not is_programs(type(owner)) and isinstance(found, types.MethodDescriptorType):
            return False
        value = self.load(owner, name, is_update)
        is_computed = value is not None and value is not found and not _is_programs_getter(owner, name, value)
        if is_computed and self.reads.has_path(value) and lookups.attribute(owner, name) is not value:
            self.reads.use_whole(value)  # the program gets another one, which has no path
        return is_computed

    def inherited(self, owner: object, name: str) -> None:
        """Note a read through `super()`, which may find the name in any of the program's base classes."""
        for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if is_programs(base):
                self.load(base, name, False)

    def item(self, container: object, key: Any, is_update: bool = False) -> None:
        """Note the read of `container[key]`."""
        if container is os.environ:
            self._variable(key)
        elif not self._is_keyed(container, key):
            self.note_iteration([container])
            self.note_escape_to_library([key], opens_instances=False)
        elif not is_update and not self._is_written(container, key):
            self._by_key("item({{0}}, {})", container, key)

    def membership(self, container: object, key: Any) -> None:
        """Note the test `key in container`."""
        if container is os.environ:
            self._variable(key)
        elif type(container) in (list, tuple) or not self._is_keyed(container, key):
            self.note_iteration([container])
        elif not self._is_written(container, key):
            self._by_key("({} in {{0}})", container, key)

    def store_item(self, container: object, key: object, is_update: bool) -> None:
        """Note a write to `container[key]`."""
        if container is os.environ or self._is_keyed(container, key):
            self._change(container, key)
            if is_update and (id(container), key) not in self._written:
                self._updated.add((id(container), key))
            else:
                self._written.add((id(container), key))
        elif type(container) in DICTS or type(container) in _ITEMS:
            self.add_to(container)
        else:
            self.note_iteration([container])

    def add_to(self, container: object) -> None:
        """Note that a container was added to. Nothing that is in it counts, and so it may not be read afterwards."""
        if self.reads.has_path(container):
            self._change(container, _ALL)
            self._updated.add(id(container))

    def _variable(self, name: str) -> None:
        if not self._is_written(os.environ, name):
            self.reads.read_variable(name)

    def _is_keyed(self, container: object, key: object) -> bool:
        is_plain = type(container) in DICTS or type(container) in (list, set)
        return is_plain and self.reads.has_path(container) and type(key).__hash__ is not None and type(key) is not slice

    def _is_written(self, container: object, key: object) -> bool:
        if id(container) in self._updated or (id(container), key) in self._updated:
            raise Unportable(_OWN_STATE)
        if (id(container), key) not in self._written:
            self._refuse_if_written_earlier(container, key)
        return (id(container), key) in self._written

    def _by_key(self, template: str, container: object, key: object) -> None:
        try:
            spelt = self.reads.spell(key)
        except Unportable:
            self.note_iteration([container])
        else:
            self.reads.read(template.format(spelt), self.reads.path_to(container) or 0)

    def imported(self, name: str, members: Iterable[str]) -> None:
        """Have a load repeat an import, unless it is of torch."""
        if owner_of_module(name) is not Owner.TORCH:
            self.reads.read(f"imported{(name, *members)!r}")

    def note_iteration(self, values: Iterable[Any], in_order: bool = False) -> None:
        """Note that Python looks at these objects and their items, but not inside the items."""
        for value in values:
            if id(value) in self.examples:
                raise Unportable(_BAKES_IN)
            cls = type(value)
            uses_order_of_set = in_order and cls in (set, frozenset) and len(value) > 1
            if uses_order_of_set and any(type(item) in (str, bytes) for item in value):
                self.reads.read(purity.hash_seed())
            if self.reads.has_path(value) and _is_opaque(value):
                self._whole(value)

    def note_escape_to_library(
        self, values: Iterable[Any], opens_instances: bool, takes_examples: bool = False
    ) -> None:
        """Note that unobserved code gets these objects, and may look at all that is in them."""
        pending, seen = [*values], set()
        while pending:
            cls = type(value := pending.pop())
            if cls in CONSTANTS or id(value) in seen:
                continue
            seen.add(id(value))
            if id(value) in self.examples and not takes_examples:
                raise Unportable(_BAKES_IN)
            if issubclass(cls, operators.OPERATORS):
                self.reads.add_operator(value)
            elif value is os.environ:
                raise Unportable("it uses the whole environment")
            elif cls in (types.FunctionType, types.BuiltinFunctionType, types.MethodWrapperType):
                self._refuse_if_impure(value)
                holder = getattr(value, "__self__", None)
                pending += [] if isinstance(holder, types.ModuleType) else [holder]
            elif issubclass(cls, type | types.ModuleType):
                pending += self._members(value) if self.reads.path_to(value) is not None and opens_instances else ()
            elif self.reads.has_path(value):
                pending += [*self._whole(value), cls] if _is_opaque(value) or opens_instances else ()
            elif issubclass(cls, (dict, *_ITEMS)):
                pending += [*dict.keys(value), *dict.values(value)] if issubclass(cls, dict) else _items_of(value)
            elif is_plain_wrapper(value):
                pending += held_by(value)
            elif is_programs(cls):
                self.reads.path_to(cls)
                is_opened = opens_instances and not issubclass(cls, torch.Tensor)
                pending += [*getattr(value, "__dict__", {}).values(), cls] if is_opened else ()

    def _members(self, owner: object) -> list[Any]:
        """Require and return the values in a class or a module of the program's, but for callables and modules."""
        if not is_programs(owner):
            return []
        source = self.reads.path_to(owner) or 0
        names = self.reads.read("[name for name in dir({0}) if name[:2] != '__' and name != '_abc_impl']", source)
        self.reads.use_whole(names)
        found = (self.load(owner, name, False) for name in names if not callable(lookups.attribute(owner, name)))
        return [value for value in found if not isinstance(value, types.ModuleType | property)]

    def _whole(self, value: object) -> list[Any]:
        if id(value) in self._changed:
            raise Unportable(_OWN_STATE)
        self._refuse_if_written_earlier(value, _ALL)
        return self.reads.use_whole(value)

    def _refuse_if_impure(self, function: object) -> None:
        """Refuse a function that is not pure, as the library that gets it may call it, the way `map` does."""
        module, name = purity.module_and_name(function)
        owner = owner_of_module(module)
        if type(function) is not types.FunctionType and owner not in LIBRARIES:
            raise Unportable(f"it uses {module}.{name}, which is native code")
        is_random = owner is Owner.DEPENDENCY and "random" in module
        if is_random or (owner is Owner.PYTHON and purity.judge(function, []) is not purity.Verdict.PURE):
            raise purity.refusal(function)

    def use_gpu_index(self) -> None:
        """Require the index of the current GPU, if CUDA has started. See Note [The current GPU]."""
        if torch.cuda.is_initialized():
            self.reads.require_here(kinds.GPU_INDEX)


def _slot(owner: object, name: str) -> object:
    """Return the key under which an update is remembered.

    An attribute is known by its name alone, as one of a class may also be read through an instance.
    """
    return id(owner) if type(owner) is types.CellType else name


def _is_opaque(value: object) -> bool:
    """Say whether Python's operators on this value run code that is not observed."""
    is_definition = isinstance(value, type | types.FunctionType | types.ModuleType)
    return not is_definition and (has_library_state(type(value)) or not is_programs(type(value)))


def _is_own_attribute(owner: object, name: str) -> bool:
    return bool(type(owner).__dictoffset__) and name in object.__getattribute__(owner, "__dict__")


def _is_programs_getter(owner: object, name: str, value: object) -> bool:
    return value is inspect.getattr_static(type(owner), "__getattr__", None)


def _items_of(value: Any) -> list[Any]:
    base = next(base for base in _ITEMS if isinstance(value, base))
    return [*base.__iter__(value)]
