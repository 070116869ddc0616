"""The way of one call, from top to bottom.

1. `run` makes the dispatcher torch's frame callback, and calls the user's function.
2. A frame that has a bound variant whose premises still hold runs that, with no Python of ours but the check.
3. For any other frame torch calls `__call__`, which makes its key.
4. `_search` checks the premises of that key's stored variants, and `_load` loads and binds the first that holds.
5. If none holds, we take the lock and search again, as another process may have stored one meanwhile.
6. `_compile` lets torch compile the frame, and publishes the result. Its steps are in `miss.py`.
"""

import collections
import inspect
import marshal
import os
import threading
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from magicache.artifacts.faults import faults_caught
from magicache.config import Options, Settings, is_tested
from magicache.errors import Unportable, log, raise_if_fatal, warn_once
from magicache.keys.factors import frame_key
from magicache.keys.names import is_stdlib_file
from magicache.premises import binding
from magicache.premises.check import check
from magicache.replay.frame import load_frame
from magicache.runtime.search import Search
from magicache.store import Event, Variant, open_store
from magicache.store.records import Table
from magicache.torch_compat import frame_hook, private, trampoline
from magicache.torch_compat.patches import collector_paused

if TYPE_CHECKING:
    from magicache.runtime.miss import FrameCompiler

_MOST_BINDINGS = 256  # of one code object; past it, Dynamo's own recompile limit decides
_PLUMBING = (os.path.dirname(os.path.dirname(__file__)) + os.sep, *frame_hook.PLUMBING)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_dispatchers: list["Dispatcher"] = []


def dispatcher_for(options: Options, settings: Settings) -> "Dispatcher":
    """torch matches compiled frames by callback, so targets with equal options share them, and others never do."""
    for dispatcher in _dispatchers:
        if dispatcher.settings == settings and dispatcher.options == options:
            return dispatcher
    _dispatchers.append(Dispatcher(options, settings))
    return _dispatchers[-1]


class Dispatcher:
    def __init__(self, options: Options, settings: Settings) -> None:
        self.options, self.settings, self.store = options, settings, open_store(settings)
        self.aot = settings.aot if options.aot is None else options.aot
        if self.aot and not is_tested(torch.__version__):
            self.aot = False
            warn_once(f"torch {torch.__version__} is not a tested release, so frames are traced at each start (JIT)")
        self._calls = threading.local()
        self._bindings: collections.Counter[int] = collections.Counter()
        self._compiler: FrameCompiler | None = None
        self._making_compiler = threading.Lock()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, call: frame_hook.Call) -> Any:
        """Call `function` with this callback in place. The entry point has made sure that no other one is."""
        if frame_hook.is_being_traced():
            return function(*args, **kwargs)
        callback = frame_hook.begin_call(self)
        outer, self._calls.current = getattr(self._calls, "current", None), call
        prior = frame_hook.set_callback(callback)
        try:
            return function(*args, **kwargs)
        finally:
            frame_hook.set_callback(prior)
            self._calls.current = outer

    def __call__(self, frame: Any, *dynamos_state: Any) -> Any:
        code, tag = frame.f_code, self._calls.current.tag
        if _is_plumbing(code.co_filename) or (code.co_flags & _RESUMABLE and not self.options.fullgraph):
            return frame_hook.skip()
        try:
            with private.DisableTorchFunction():
                key = frame_key(frame, self.options)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no key", exc_info=True)
            refusal = str(error) if isinstance(error, Unportable) else f"its key could not be made ({error!r})"
            return self._compile(Search(frame, tag, None, refusal=refusal), dynamos_state)
        self._bindings[id(code)] += 1
        refresh = self.settings.mode == "refresh"
        may_load = self.aot and not refresh and self._bindings[id(code)] <= _MOST_BINDINGS
        search = self._search(Search(frame, tag, key), key.digest, may_load)
        if not search.has_found and not refresh and self.settings.on_miss == "compile":
            self._get_compiler()  # seconds of imports, which need not wait for the lock
            with self.store.lock(key.digest, tag):
                search = self._search(Search(frame, tag, key, fault=search.fault), key.digest, may_load)
                if not search.has_found:
                    return self._compile(search, dynamos_state)
        return search.answer or self._compile(search, dynamos_state)

    @collector_paused()
    def _search(self, search: Search, key: str, may_load: bool) -> Search:
        """Variants are tried oldest first, so that the same calls pick the same ones."""
        for variant in self.store.variants(key):
            with faults_caught(self.store, variant, search.tag) as faults:
                table = Table.from_json(self.store.read(variant, "premises"))
                accessors, recheck = marshal.loads(self.store.read(variant, "checks"))
                result = check(table, accessors, search.frame)
                if result.difference is not None:
                    result.values.clear()
                    search.others.append((variant, result))
                elif may_load and variant.kind == "aot" and self.settings.mode == "audit":
                    search.audited = variant
                    break
                elif may_load and variant.kind != "jit":
                    search.answer = self._load(variant, search, table, recheck, result.values)
                    break
                elif variant.kind != "skip":
                    search.holding.append(variant)
                    if not may_load:
                        break
            search.fault = faults[0] if faults else search.fault
        return search

    def _load(self, variant: Variant, search: Search, table: Table, code: CodeType, values: list[Any]) -> Any:
        frame, tag = search.frame, search.tag
        if variant.kind == "skip":
            self.store.used(variant)
            return frame_hook.skip(*variant.details["skip"])
        recheck = binding.bind(table, code, values, frame)
        if not recheck(frame.f_locals):
            raise RuntimeError("its premises held once and then did not")
        answer = frame_hook.run_instead(frame, load_frame(self.store, self.settings, variant, frame, values), recheck)
        tier = self.store.used(variant)
        message = f"loaded {variant.frame} from the {tier} store"
        log.info("%s: %s", tag, message)
        self.store.note(Event("hit", tag, message, "", variant.key, variant.id, tier, variant.compile_seconds))
        return answer

    def _compile(self, search: Search, dynamos_state: tuple[Any, ...]) -> Any:
        return self._get_compiler().compile(search, dynamos_state, self._calls.current.dynamic_dims)

    def _get_compiler(self) -> "FrameCompiler":
        with self._making_compiler:
            if self._compiler is None:
                is_first = private.optimized_module_class() is None
                from magicache.runtime.miss import FrameCompiler

                if is_first:
                    frame_hook.announce_entries()
                self._compiler = FrameCompiler(self.options, self.settings, self.store, self.aot)
            return self._compiler


def _is_plumbing(path: str) -> bool:
    """Code with nothing to compile, for which asking Dynamo would cost a hit seconds of imports."""
    return (path.startswith(_PLUMBING) and path != trampoline.__file__) or is_stdlib_file(path)
