"""The backend that Dynamo calls. It gets each graph from `graphs.py`, whole or in pieces."""

from __future__ import annotations

import time
from typing import Any

from torch import fx

from magicache.capture.graph import Graph
from magicache.capture.graph.blocks import repeated_blocks
from magicache.capture.trace import shapes
from magicache.config import STORED_BACKENDS, Options, Settings
from magicache.errors import is_fatal
from magicache.keys import cpu
from magicache.runtime import weightless
from magicache.runtime.graphs import Provider
from magicache.runtime.job import Job
from magicache.runtime.pieces import provide_in_pieces
from magicache.state.settings import staying_unset
from magicache.store import Store
from magicache.torch_compat.compiler import inductor

_OVERFLOW = "a product of its dynamic integers overflows 64 bits, which it would not in a process where they are static"


class RecalledSizesError(Exception):
    """Ends an attempt before it compiles anything. See Note [What we add to a compile]."""


class CachingBackend:
    """The backend that Dynamo is given.

    It wraps the user's backend, and runs that only for a graph that is not stored.
    """

    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self.options, self.store = options, store
        self.backend = inductor.torch_backend(options)
        self.__name__ = self.compiler_name = self.backend.compiler_name
        # a custom backend may share a name with one of torch's
        self.backend.builtin = options.backend if options.backend in STORED_BACKENDS else ""
        self.backend.level = cpu.usable(settings.cpu)
        self.job: Job

    def reset(self) -> None:
        """Reset the wrapped backend. torch.compiler.reset() calls this."""
        self.backend.reset()

    @staying_unset()
    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        graph, job, started = Graph(), self.job, time.perf_counter()
        if job.has_unexpected_break:
            raise RecalledSizesError("the graph breaks in another place")
        if not shapes.guard_against_overflow(module):
            if job.has_recalled_sizes:
                raise RecalledSizesError("an integer overflows")
            job.search = job.search.replace(policy=job.search.policy.tracing(_OVERFLOW))
        try:
            provider = Provider(self.backend, self.store, job)
            if provider.freezes and weightless.builds:
                job.needs_weights("Inductor's freezing puts their values into the code")
            provider.identify(graph, module)
            may_split = self.options.split_blocks and not job.earlier_failure and repeated_blocks(module)
            if not (may_split and provide_in_pieces(provider, graph, module, inputs)):
                provider.provide(graph, module, inputs, job.bucket_bytes)
                job.repeated_blocks = repeated_blocks(module) if graph.compiled and not self.options.split_blocks else 0
        except BaseException as error:
            if is_fatal(error):
                job.error = job.error or error
            raise
        job.lowering_failure, job.has_torchs_error = None, False  # a piece may have failed where the whole did not
        job.graphs.append(graph)
        job.seconds["compiling" if graph.compiled else "loading"] += time.perf_counter() - started
        return graph.run
