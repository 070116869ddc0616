"""Keep in the store the Triton kernels that a program launches outside any graph, with their tuning.

Note [Triton's own key]
Triton's cache stays on one machine, so its key leaves out what seldom changes there. Ours adds that:

    of a kernel    constants that it reads as `module.NAME` or as defaults, and the types of its constexpr arguments
    of a tuning    the model of GPU, and the constexpr arguments that are not in the autotuner's `key`
    of a launcher  the C library, against which it is linked

Each such key has a folder of its own in Triton's cache, so a stale file of Triton's never gets into the store.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from triton import knobs
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager, triton_key
from triton.runtime.jit import JITFunction

from magicache.config import Settings
from magicache.errors import log, raise_if_fatal
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import digest
from magicache.keys import machine
from magicache.policy import Policy
from magicache.state.owners import Owner, owner_of_file
from magicache.store import Variant, by_id, open_store
from magicache.torch_compat import frame_hook

TAG = "Triton kernels"
_OF_A_LAUNCH = ("grid", "warmup")


def take_over() -> None:
    """Have Triton use the store from now on, unless the program has chosen another cache for it."""
    if knobs.cache.manager_class is not None:
        return
    # Setting a knob in the usual way would also set a variable, which Inductor's workers would inherit.
    vars(knobs.cache)["manager_class"] = CacheManager
    if "TRITON_CACHE_AUTOTUNING" not in os.environ:
        vars(knobs.autotuning)["cache"] = True
    Autotuner.check_disk_cache = _load_or_tune
    for function in (_load_or_tune, *vars(CacheManager).values()):
        if inspect.isfunction(function):
            frame_hook.shield(function.__code__)


class CacheManager(FileCacheManager):  # type: ignore[misc]
    """Triton's cache of one kernel or one launcher, which is filled from the store. See Note [Triton's own key]."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._key, self._is_kernel, self._began = "", False, time.monotonic()
        if not (override or dump):
            with _or_else_not_stored():
                asking = sys._getframe(2)  # past `get_cache_manager`
                self._is_kernel = asking.f_globals.get("__name__") == "triton.compiler.compiler"
                left_out = _left_out_of_kernel(asking) if self._is_kernel else _left_out_of_launcher(asking)
                self._key = digest("Triton", key, left_out) if left_out else ""
        super().__init__(self._key or key, override, dump)

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        stored = _fetch(self._key) if self._key else {}
        if stored and not group:
            group = {name: FileCacheManager.put(self, content, name) for name, content in stored.items()}
            FileCacheManager.put_group(self, filename, group)
        elif self._key and group and not stored:
            self._publish(filename, group)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        if self._key:
            self._publish(filename, group)
        return super().put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        path = super().get_file(filename)
        if self._key and not self._is_kernel:
            if (stored := _fetch(digest(self._key, filename))) and not path:
                path = FileCacheManager.put(self, stored[filename], filename)
            elif path and not stored:
                self._publish(filename, {filename: path})
        return path

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path = super().put(data, filename, binary)
        if self._key and not self._is_kernel:
            self._publish(filename, {filename: path})
        return path

    def _publish(self, filename: str, paths: dict[str, str]) -> None:
        with _or_else_not_stored():
            contents = {}
            for name, path in paths.items():
                with open(path, "rb") as file:
                    contents[name] = file.read()
            key = self._key if self._is_kernel else digest(self._key, filename)
            _publish(key, filename.partition(".")[0], contents, time.monotonic() - self._began)


def _left_out_of_kernel(compiling: FrameType) -> object:
    """Return what Triton's key lacks of the kernel that this frame compiles, or None if it is not to be stored."""
    source, options = compiling.f_locals["src"], compiling.f_locals["options"]
    is_inductors = compiling.f_back and owner_of_file(compiling.f_back.f_code.co_filename) is Owner.TORCH
    is_overridden = knobs.compilation.override or getattr(options, "ir_override", None)
    if is_inductors or is_overridden or knobs.compilation.always_compile:  # Inductor's are stored with their graphs
        return None
    constants = sorted((place, fingerprint(value, Depth.VALUE)) for place, value in source.constants.items())
    return fingerprint(source.fn, Depth.EVERYTHING), constants


def _left_out_of_launcher(building: FrameType) -> object:
    """Return what Triton's key lacks of the C module that this frame builds, or None if it builds none."""
    is_build = building.f_globals.get("__name__") == "triton.runtime.build"
    return machine.host(["C libraries"]) if is_build and not knobs.build.impl else None


def _load_or_tune(tuner: Any, tuning_key: tuple[object, ...], configs: list[Any], tune: Callable[[], None]) -> bool:
    """Take the place of `Autotuner.check_disk_cache`, and say whether a stored tuning was used.

    Triton's own stores the configs as JSON, and so fails for one that holds a dtype.
    """
    key, began = "", time.monotonic()
    with _or_else_not_stored():
        key = _key_of_tuning(tuner, tuning_key, configs, inspect.getclosurevars(tune).nonlocals["kwargs"])
    if key and (stored := _fetch(key)):
        tuner.configs_timings = dict(zip(configs, json.loads(stored["timings"]), strict=True))
        tuner.cache[tuning_key] = min(tuner.configs_timings, key=tuner.configs_timings.__getitem__)
        return True
    tune()
    if key:
        with _or_else_not_stored():
            timings = json.dumps([tuner.configs_timings[config] for config in configs]).encode()
            _publish(key, tuner.base_fn.__name__, {"timings": timings}, time.monotonic() - began)
    return False


def _key_of_tuning(tuner: Any, tuning_key: tuple[object, ...], configs: list[Any], keywords: dict[str, Any]) -> str:
    kernel = tuner.fn
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    varying = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}.union(_OF_A_LAUNCH)
    given = sorted((tuner.nargs | keywords).items())
    constants = [(name, value) for name, value in given if name not in varying or value is None]
    parts = (tuner.fn, tuning_key, constants, [config.all_kwargs() for config in configs])
    return digest("Triton tuning", triton_key(), machine.traits("cuda"), fingerprint(parts, Depth.EVERYTHING))


def _fetch(key: str) -> dict[str, bytes]:
    """Return the files of a record by their names, or none if there is no such record."""
    settings = Settings.from_environment()
    policy = Policy.of(settings)
    found = open_store(settings).fetch([key]).get(key, {}) if policy.is_cached and policy.may_reuse else {}
    return {name: content for name, content in found.items() if os.path.basename(name) == name}


def _publish(key: str, name: str, contents: dict[str, bytes], seconds: float) -> None:
    roles, blobs = by_id(contents)
    factors = {"torch": machine.torch_build()}
    record = Variant(key, key, "graph", TAG, name, time.time(), factors, roles, compile_seconds=seconds)
    settings = Settings.from_environment()
    if Policy.of(settings).is_cached and open_store(settings).publish(record, blobs):
        log.info("%s: stored %s, which took %.1f s", TAG, name, seconds)


@contextlib.contextmanager
def _or_else_not_stored() -> Iterator[None]:
    """Swallow a failure of ours, so that Triton goes on as it does without the store."""
    try:
        yield
    except Exception as error:
        raise_if_fatal(error)
        log.info("%s: one is left to Triton's own cache: %s", TAG, error)
