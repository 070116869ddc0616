"""Make recorded calls again, so that each is loaded or compiled."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import torch

from magicache.cpython import names
from magicache.errors import is_emergency, log
from magicache.runtime.calls.rebuilding import CannotRebuild, Rebuilt, parts
from magicache.runtime.calls.recorder import replay
from magicache.runtime.calls.snapshot import Snapshot
from magicache.store import counters
from magicache.store.calls import Calls

_NUMBER = re.compile(r"(?<=[\[,:])-?\d[\d.e+-]*")
_MAX_CHOICES_OF_MODULES = 256
Varying = list[set[int]]  # for each tensor of a signature, the dims whose size varies


class _Searched(BaseException):
    """Ends a call that was to be served by what this process has."""


class _Replay:
    def __init__(self, dynamic_dims: list[tuple[torch.Tensor, int]], may_search: bool) -> None:
        self.dynamic_dims, self._may_search = dynamic_dims, may_search

    def on_search(self) -> None:
        if not self._may_search:
            raise _Searched


def varying_dims(recorded: list[Calls]) -> dict[str, Varying]:
    """Return, by signature, the dims whose size differs among the signatures that differ only in sizes and numbers.

    Sizes of 0 and 1 do not count, since torch compiles those apart in any case.
    """
    alike = collections.defaultdict(list)
    for calls in recorded:
        sizes = [tensor["size"] for tensor in parts(json.loads(calls.signature), "tensor")]
        alike[_NUMBER.sub("", calls.signature)].append((calls.signature, sizes))
    found: dict[str, Varying] = {}
    for members in alike.values():
        varying = []
        for of_tensor in zip(*(sizes for _, sizes in members), strict=True):
            of_dims = enumerate(zip(*of_tensor, strict=True))
            varying.append({dim for dim, seen in of_dims if len({*seen} - {0, 1}) > 1})
        found |= {signature: varying for signature, _ in members}
    return found


class Replayer:
    """Makes recorded calls, and puts back what each has changed."""

    def __init__(self, modules: list[torch.nn.Module], snapshot: Snapshot) -> None:
        """`modules` are those that a call may take as arguments."""
        self._snapshot = snapshot
        self._modules = collections.defaultdict(list)
        for module in modules:
            self._modules[type(module).__qualname__].append(module)

    def build(self, described: dict[str, Any], varying: Varying, functions: list[tuple[Any, Any]]) -> Exception | None:
        """Make a call with each function and its owner that may have had it. Return an error if none took it."""
        classes = sorted({module["module"] for module in parts([described["args"], described["kwargs"]], "module")})
        if missing := [name for name in classes if name not in self._modules]:
            return CannotRebuild(f"it takes a {missing[0]}, so give that module to warm_up too")
        choices = itertools.product(*(self._modules[name] for name in classes))
        errors: list[Exception | None] = []
        for chosen in itertools.islice(choices, _MAX_CHOICES_OF_MODULES):
            for function, owner in functions:
                call = _Call(function, owner, described, dict(zip(classes, chosen, strict=True)))
                error = self._attempt(call, varying)
                if error and any(varying):  # as in Note [What we add to a compile]
                    error = self._attempt(call, [])
                errors.append(error)
        return errors[0] if all(errors) else None

    def _attempt(self, call: _Call, varying: Varying) -> Exception | None:
        uncompiled = counters.stats()["uncompiled_calls"]
        try:
            call.set_training_flags()
            call.make(varying)
            if self._snapshot.has_changed_attributes():  # later calls may need another variant than the first
                call.make(varying)
            if counters.stats()["uncompiled_calls"] > uncompiled:
                raise CannotRebuild("it is not stored, and MAGICACHE_ON_MISS has it run uncompiled")
            call.require_no_use_of_stand_ins()
        except Exception as error:
            if is_emergency(error):
                raise
            log.debug("a recorded call failed", exc_info=True)
            return error.with_traceback(None)
        finally:
            self._snapshot.restore()
        return None


class _Call:
    """One recorded call, with the function and the modules that it is made with."""

    def __init__(self, function: Callable[..., Any], owner: Any, described: dict[str, Any], modules: Any) -> None:
        self._function, self._owner, self._described, self._modules = function, owner, described, modules

    def set_training_flags(self) -> None:
        """Put each module into training or evaluation mode. The snapshot takes that back."""
        for recorded in parts(self._described, "module"):
            module = self._owner if recorded is self._described.get("owner") else self._modules[recorded["module"]]
            if module.training != recorded["training"]:
                module.train(recorded["training"])

    def make(self, varying: Varying, stand_in: int = 0, may_search: bool = True) -> None:
        rebuilt = Rebuilt(self._described, self._modules, stand_in)
        args, kwargs, modes = rebuilt.signature
        dims = [(tensor, dim) for tensor, dims in zip(rebuilt.tensors, varying, strict=False) for dim in dims]
        token = replay.set(_Replay(dims, may_search))
        try:
            with modes.entered(), self._script_spelt_as_recorded():
                self._function(*args, **kwargs)
        finally:
            replay.reset(token)

    def _script_spelt_as_recorded(self) -> contextlib.AbstractContextManager[None]:
        """If the call was made under another script, as in gunicorn, that imported this one. See Note [The script]."""
        script = names.script_as_module()
        return names.script_spelt_as(script if script and script != self._described["script"] else "__main__")

    def require_no_use_of_stand_ins(self) -> None:
        """Raise if the variant depends on a value that is not recorded, as shown by a call with another."""
        if unknown := next(parts(self._described, "unknown"), None):
            try:
                self.make([], stand_in=1, may_search=False)
            except _Searched:
                why = f"its code depends on an argument that is not recorded ({unknown['unknown']})"
                raise CannotRebuild(why) from None
