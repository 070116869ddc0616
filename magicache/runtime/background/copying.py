"""Send the child its copy of a frame, and load it there. See Note [Compiling in the background].

server    the setup: what has to exist before the call is unpickled, such as modules and the schemas of operators
child     the outlines of the packages that it has imported. See Note [Changes to imported modules]
server    the values of those tensors that need them; the call; and all changes to the process
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import sys
import types
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import torch

from magicache.cpython.undo import collector_paused
from magicache.errors import log
from magicache.keys import process_state
from magicache.record import Record
from magicache.runtime.background import changes, modules
from magicache.runtime.background.pickler import ProgramPickler, ProgramUnpickler, scope_of
from magicache.runtime.calls.pickled import placeholders
from magicache.runtime.calls.signature import CallSignature
from magicache.state import as_if_imported, operator_copies
from magicache.state.owners import Owner, has_programs_code, is_programs, owner_of_module
from magicache.torch_compat import frame_hook
from magicache.torch_compat.protocols import Frame

# The child keeps all that it has loaded. The `__del__` of a copy could remove a file that the server still uses.
_unpicklers: list[ProgramUnpickler] = []
_modes = contextlib.ExitStack()  # it stays in those of the call


class _Setup(Record):
    """What the child needs before it can unpickle the call."""

    copied: dict[str, dict[str, Any]]  # the first globals of each module that is not to be imported
    native: dict[str, str]  # the file of each extension module of the user's
    imported: list[str]
    used: set[str]  # the packages that the call refers to
    libraries: list[str]  # that `torch.ops.load_library` has loaded
    schemas: list[operator_copies.Schema]


class Copy:
    """The copy of one frame, and of the process around it. Its methods are called once each, in their order."""

    @collector_paused()
    def __init__(self, frame: Frame, order: object, needs_weights: bool, may_import: bool) -> None:
        """Copy the call, in the thread that makes it. `order` may refer to the frame's tensors.

        With `may_import`, the child imports the user's modules, but for the script and those that hold a model.
        """
        self._copied = modules.to_copy(frame.f_globals, may_import)
        self._file = io.BytesIO()
        self._pickler = ProgramPickler(self._file, {*self._copied}, needs_weights)
        function = types.FunctionType(frame.f_code, frame.f_globals, None, None, frame.closure)
        is_entry = id(frame.f_code) in frame_hook.entry_codes
        self._pickler.dump((function, is_entry, CallSignature.of(frame), process_state.setters(), order))

    def send_setup(self, child: Connection) -> None:
        """Add what the program has done to torch, and tell the child what to import."""
        pickler = self._pickler
        self._add(changes.changes_to_torch(pickler))
        packages = {name.partition(".")[0] for name in pickler.imported if name}
        used = {name for name in packages if owner_of_module(name) in (Owner.PACKAGE, Owner.USER)}
        operators = operator_copies.of_the_program(has_programs_code)
        self._add(operator.register for operator in operators)
        imported = pickler.imported | modules.packages_imported_by(self._copied) | operator_copies.defining_packages()
        setup = _Setup(
            copied={name: modules.first_globals(scope) for name, scope in self._copied.items()},
            native=modules.native_files(),
            imported=sorted(imported & sys.modules.keys()),
            used=used,
            libraries=sorted(torch.ops.loaded_libraries),
            schemas=[operator.schema for operator in operators],
        )
        child.send(setup)

    def send_call(self, child: Connection, outlines: changes.Outlines) -> None:
        """Add what differs from the child's packages, send the copy, and let go of the call's arguments."""
        self._add(changes.changes_to_packages(outlines))
        self._add(changes.marks_of(self._pickler.definitions))
        self._pickler.dump(None)
        storages = self._pickler.storages
        child.send([(number, storage.device) for number, storage in storages.items()])
        for storage in storages.values():
            on_host = storage.cpu()
            child.send_bytes((ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr()))
        child.send_bytes(self._file.getvalue())
        del self._pickler, self._file

    @collector_paused()  # a full collection holds the GIL, and so holds up a request
    def _add(self, found: Iterable[changes.Change]) -> None:
        """Pickle changes, and then the globals of copied modules that have come into use."""
        self._pickler.dump([*found])
        while missing := self._pickler.missing_globals():
            self._pickler.dump([functools.partial(_set_global, *each) for each in missing])


def load(server: Connection) -> tuple[functools.partial[Any], Any]:
    """Make this process like the server. Return the call that starts the frame, and the order."""
    setup: _Setup = server.recv()
    _set_up(setup)
    server.send(changes.outline_packages(setup.used, {*setup.copied}))
    for number, device in server.recv():
        placeholders.supply(number, _storage_of(server.recv_bytes(), device))
    _unpicklers.append(unpickler := ProgramUnpickler(io.BytesIO(server.recv_bytes())))
    function, is_entry, signature, setters, order = unpickler.load()
    unpickler.is_forgiving = True  # most of what follows is of no use to this compile
    while (found := unpickler.load()) is not None:
        for change in found:
            _attempt(change)
    _modes.enter_context(signature.modes.entered())
    for setter in setters:
        setter()
    if is_entry:
        frame_hook.entry_codes[id(function.__code__)] = function.__code__
    return functools.partial(function, *signature.args, **signature.kwargs), order


def _set_up(setup: _Setup) -> None:
    as_if_imported.prepare_process(is_programs)
    for name, scope in setup.copied.items():
        if name == "__main__" or name not in sys.modules:
            vars(sys.modules.setdefault(name, types.ModuleType(name))).update(scope)
    sys.modules["__mp_main__"] = sys.modules["__main__"]
    for name, path in setup.native.items():
        _attempt(functools.partial(modules.import_file, name, path))
    for name in setup.imported:
        _attempt(functools.partial(importlib.import_module, name))
    for path in setup.libraries:
        _attempt(functools.partial(torch.ops.load_library, path))
    for schema in setup.schemas:
        _attempt(schema.define)


def _attempt(step: Callable[[], object]) -> None:
    """Take one step towards the server's state. If it fails and mattered, the server's check will say so."""
    try:
        step()
    except Exception:
        log.debug("the child in the background differs from the server", exc_info=True)


def _set_global(module: types.ModuleType, name: str, value: object) -> None:
    scope_of(module)[name] = value


def _storage_of(content: bytes, device: torch.device) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content))
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage.to(device=device)
