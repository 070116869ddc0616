"""Take the cubins of the Triton kernels that Inductor builds. See Note [Tuning records]."""

import ast
from dataclasses import dataclass, field
from typing import Any

from magicache.artifacts.records import TritonKernel
from magicache.artifacts.tuning import Tuners, first_choice, save_choices
from magicache.capture.graph.inductor_hooks import Output
from magicache.errors import Unportable
from magicache.fingerprint.values import digest
from magicache.state.devices import current_gpu
from magicache.store import Store, Variant


@dataclass
class Collected:
    """The Triton kernels of one graph."""

    kernels: dict[str, TritonKernel] = field(default_factory=dict)
    cubins: dict[str, bytes] = field(default_factory=dict)  # by role
    tuners: dict[str, tuple[Any, str]] = field(default_factory=dict)  # by source, each with its `cache`
    refusals: dict[str, str] = field(default_factory=dict)  # kernel -> why only Triton can launch it

    def add(self, name: str, source: str, tuner: object, cache: str) -> None:
        """Add a compiled kernel with its autotuner. `cache` is the folder that Triton compiled into."""
        from magicache.artifacts.triton_tuners import always_sets_allocator, needs_tuning

        if not getattr(tuner, "launchers", None):
            raise Unportable(f"Triton has not compiled kernel {name}")
        self.tuners[source] = (tuner, cache)
        first, refusal = first_choice(tuner, self.cubins, current_gpu(), cache)
        if refusal:
            self.refusals[digest(source)] = f"kernel {name} {refusal}"
        traits = (needs_tuning(tuner), always_sets_allocator(tuner))
        self.kernels[digest(source)] = TritonKernel(name, source, current_gpu(), first, *traits)


def defined_by(builder: str, call: ast.Call) -> tuple[str, str] | None:
    """Return the name and the source of the Triton kernel that this call in a wrapper builds, or else None."""
    if builder != "async_compile.triton":
        return None
    return ast.literal_eval(call.args[0]), ast.literal_eval(call.args[1])


def save_when_tuned(output: Output, tuners: Tuners, store: Store, variant: Variant) -> None:
    """Have a forward or a backward store the choices of these kernels as soon as it has run them."""
    graph, program, gpu = output.graph, output.graph.current_callable, current_gpu()

    def run(inputs: list[Any]) -> Any:
        outputs = program(inputs)
        save_choices(tuners, store, variant, gpu, output.triton_cache)
        if not tuners:
            graph.current_callable = program
        return outputs

    graph.current_callable = run
