"""Launch Triton kernels from their stored cubins, with neither Inductor nor Triton. See Note [Tuning records]."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from magicache.artifacts import unpickling
from magicache.artifacts.faults import faults_caught
from magicache.artifacts.records import Choice, Launch, TritonKernel, kernel_role
from magicache.artifacts.tuning import save_choices, tuning_key
from magicache.config import Settings
from magicache.errors import log, raise_if_fatal, warn_once
from magicache.policy import Policy
from magicache.replay.graph import launchers
from magicache.state import triton_setup
from magicache.state.devices import current_gpu
from magicache.store import Event, Store, Variant
from magicache.torch_compat.protocols import BoxedFunction

Launcher = Callable[..., Any]  # takes the wrapper's arguments, and `stream`

_started: dict[tuple[str, int], Launcher] = {}  # by cubin and device


class TritonKernels:
    """The Triton kernels of one stored graph."""

    def __init__(self, store: Store, settings: Settings, graph: Variant, kernels: dict[str, TritonKernel]) -> None:
        self._store, self._settings, self._graph, self._kernels = store, settings, graph, kernels
        self._gpu = current_gpu() or 0
        triton_setup.set_variables(self._gpu)
        self._runs = {
            source: self._load(graph, source, kernel.first)
            for source, kernel in kernels.items()
            if not kernel.needs_tuning
        }
        self._tuners: dict[str, Any] = {}  # Inductor's autotuners whose choices are not stored yet
        self._has_tuned = False
        self._read_choices()

    def find(self, source: str) -> SimpleNamespace:
        """Return the object that stands for a kernel in the wrapper, which only calls its `run`."""

        def run_first(*args: object, **kwargs: object) -> None:
            if source not in self._runs:
                self._read_choices()  # another process may have tuned it since the load
            if source not in self._runs:
                self._runs[source] = self._untuned(source)
            triton_setup.set_allocator()  # see Note [What Inductor leaves behind]
            kernel.run = self._runs[source]
            kernel.run(*args, **kwargs)

        kernel = SimpleNamespace(run=run_first)
        return kernel

    def saving(self, program: BoxedFunction) -> BoxedFunction:
        """Wrap `program` to store the choices of the kernels that it has to tune, and to set Triton's allocator."""
        if any(kernel.always_sets_allocator for kernel in self._kernels.values()):
            program = _setting_allocator(program)
        if len(self._runs) == len(self._kernels):
            return program

        def run(inputs: list[Any]) -> Any:
            outputs = program(inputs)
            if self._tuners:
                save_choices(self._tuners, self._store, self._graph, self._gpu)
            return outputs

        return run

    def _read_choices(self) -> None:
        if len(self._runs) == len(self._kernels):
            return
        for record in self._store.variants(tuning_key(self._graph)):
            with faults_caught(self._store, record, self._graph.tag):
                choices: dict[str, Choice] = unpickling.loads(self._store.read(record, "choices"))
                for source in choices.keys() - self._runs.keys():
                    self._runs[source] = self._load(record, source, choices[source])
                self._store.used(record)
            if len(self._runs) == len(self._kernels):
                break  # before the remote is asked

    def _load(self, record: Variant, source: str, choice: Choice) -> Launcher:
        if choice.launch and self._settings.direct_load:
            return _launcher(choice.launch, self._store, record, self._gpu)
        return _new_tuner(self._kernels[source], self._gpu, choice.config).run

    def _untuned(self, source: str) -> Launcher:
        """Tune the kernel as torch.compile would now. Where nothing may or can be compiled, any candidate is right."""
        kernel, tag = self._kernels[source], self._graph.tag
        if Policy.of(self._settings).may_compile:
            try:
                tuner = self._tuners[kernel.source] = _new_tuner(kernel, self._gpu)
            except Exception as error:
                raise_if_fatal(error)
                warn_once(f"{tag}: kernels that were never tuned run untuned, as Triton cannot compile ({error})")
            else:
                if not self._has_tuned:
                    self._has_tuned = True
                    message = "tuning kernels that had not run when their graph was stored"
                    log.info("%s: %s", tag, message)
                    self._store.note(Event("graph_miss", tag, message, key=self._graph.key))
                return tuner.run
        return self._load(self._graph, source, kernel.first)


def _setting_allocator(program: BoxedFunction) -> BoxedFunction:
    """Set Triton's allocator once for each call, where Inductor's launcher would for each kernel."""

    def run(inputs: list[Any]) -> Any:
        triton_setup.set_allocator()
        return program(inputs)

    return run


def _new_tuner(kernel: TritonKernel, gpu: int, chosen: bytes = b"") -> Any:
    from magicache.artifacts.triton_tuners import new_tuner

    source = kernel.source.replace(f"type='cuda', index={kernel.gpu},", f"type='cuda', index={gpu},")
    return new_tuner(kernel.name, source, chosen)


def _launcher(launch: Launch, store: Store, record: Variant, gpu: int) -> Launcher:
    place = (launch.cubin, gpu if launch.device is None else launch.device)
    if place not in _started:
        _started[place] = launchers.load_cubin(store.read(record, kernel_role(launch.cubin)), launch, place[1])
    scope = {"runner": _started[place], "math": math, "torch": torch}
    exec(launch.code, scope)
    return scope["run"]
