"""Take the cubins of the Triton kernels that Inductor builds, and store which one each kernel settles on.

See Note [Tuning records] in replay/triton_kernels.py. A "tuner" is Inductor's CachingAutotuner: it holds
a launcher for each candidate until the kernel's first run, and after that only the winner's.
"""

import ast
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from magicache.artifacts import Choice, Launch, TritonKernel, kernel_role
from magicache.capture.lowering import Output
from magicache.errors import Unportable
from magicache.faults import faults_caught
from magicache.keys.values import digest
from magicache.replay import pickling
from magicache.replay.triton_kernels import tuning_key
from magicache.store import Store, Variant
from magicache.store import digest as blob_digest

Tuners = dict[str, Any]  # by the digest of their source
_NEVER_DESCEND = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")  # kinds of kernel that coordinate descent leaves alone
_LAUNCH_FEATURES = {"launch_cooperative_grid": "a cooperative grid", "launch_pdl": "a programmatic dependent launch"}


@dataclass
class Collected:
    """The Triton kernels of one graph."""

    kernels: dict[str, TritonKernel] = field(default_factory=dict)
    cubins: dict[str, bytes] = field(default_factory=dict)  # by role
    refusals: dict[str, str] = field(default_factory=dict)  # kernel -> why only Triton can launch it

    def add(self, name: str, source: str, tuner: Any, cache: str) -> None:
        """`cache` is the folder that Triton compiled into."""
        if not getattr(tuner, "launchers", None):
            raise Unportable(f"Triton has not compiled kernel {name}")
        first, refusal = _choice(tuner, self.cubins, cache)
        if refusal:
            self.refusals[digest(source)] = f"kernel {name} {refusal}"
        self.kernels[digest(source)] = TritonKernel(name, source, first, _needs_tuning(tuner))


def defined_by(builder: str, call: ast.Call) -> tuple[str, str] | None:
    """The name and the source of the kernel that this call in a wrapper builds, if it is a Triton kernel."""
    if builder != "async_compile.triton":
        return None
    return ast.literal_eval(call.args[0]), ast.literal_eval(call.args[1])


def save_when_tuned(output: Output, tuners: Tuners, store: Store, variant: Variant) -> None:
    """Have a forward or a backward store the choices of these kernels as soon as it has run them."""
    graph, program = output.graph, output.graph.current_callable

    def run(inputs: list[Any]) -> Any:
        outputs = program(inputs)
        save_choices(tuners, store, variant, output.triton_cache)
        if not tuners:
            graph.current_callable = program
        return outputs

    graph.current_callable = run


def save_choices(tuners: Tuners, store: Store, graph: Variant, *caches: str) -> None:
    """Store what the tuners have chosen, and take those out. One in a branch that was not taken stays."""
    done = {source: tuner for source, tuner in list(tuners.items()) if len(tuner.launchers) == 1}
    if not done:
        return
    for source in done:
        tuners.pop(source, None)
    with faults_caught(store, None, graph.tag):
        contents: dict[str, bytes] = {}
        choices = {source: _choice(tuner, contents, *caches)[0] for source, tuner in done.items()}
        contents["choices"] = pickling.dumps(choices)
        roles = {role: blob_digest(content) for role, content in contents.items()}
        blobs = {roles[role]: content for role, content in contents.items()}
        roles["graph"] = graph.blobs["graph"]  # so that it is exported and removed with its graph
        record = Variant(
            tuning_key(graph), digest(sorted(done)), "graph", graph.tag, graph.frame, time.time(), blobs=roles
        )
        store.publish(record, blobs)


def new_tuner(kernel: TritonKernel, choice: Choice | None = None) -> Any:
    """Have Inductor build a kernel: all of its candidates, or only one that was chosen before."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache

    # With one thread Inductor compiles the very tuner that is changed here, and not a worker's copy.
    with compile_lock, torch._inductor.config.patch(compile_threads=1):
        tuner = getattr(PyCodeCache.load(kernel.source), kernel.name)
        if tuner.launchers:
            return tuner
        if choice:
            config = pickle.loads(choice.config)
            config.found_by_coordesc = config.found_by_combo_autotune = True
            tuner.configs, tuner.inductor_meta["dynamic_scale_rblock"] = [config], False
        return AsyncCompile().triton(kernel.name, kernel.source)


def _needs_tuning(tuner: Any) -> bool:
    meta = tuner.inductor_meta
    descends = meta.get("coordinate_descent_tuning") and tuner.heuristic_type.name not in _NEVER_DESCEND
    return bool(len(tuner.launchers) > 1 or descends or meta.get("combo_tuning_groups"))


def _choice(tuner: Any, cubins: dict[str, bytes], *caches: str) -> tuple[Choice, str]:
    """The tuner's first candidate, and why one of its candidates needs Triton, if one does. Adds to `cubins`."""
    config = pickle.dumps(tuner.launchers[0].config)
    try:
        for other in tuner.launchers[1:]:
            _static_kernel(tuner, other)
        return Choice(config, _launch(tuner, cubins, *caches)), ""
    except Unportable as error:
        return Choice(config, None), str(error)


def _launch(tuner: Any, cubins: dict[str, bytes], *caches: str) -> Launch:
    from torch._inductor.runtime.triton_heuristics import GridExpr

    launcher = tuner.launchers[0]
    kernel = _static_kernel(tuner, launcher)
    cubin = getattr(kernel, "cubin_raw", None) or _read_cubin(tuner, launcher, caches)
    cubins[kernel_role(blob_digest(cubin))] = cubin

    grid, types = GridExpr.from_meta(tuner.inductor_meta, launcher.config), kernel.arg_tys
    parameters = launcher.__code__.co_varnames[: launcher.__code__.co_argcount]
    arguments = [name for index, name in enumerate(kernel.arg_names) if index not in kernel.full_constexprs]
    if len(arguments) != len(types) or not set(arguments) <= set(parameters):
        raise Unportable("takes other arguments than the wrapper gives it")
    null_pointers = kernel.has_global_scratch + kernel.has_profile_scratch
    if size := getattr(kernel, "global_scratch_size", 0):
        arguments.append(f"torch.empty(grid_0 * grid_1 * grid_2 * {size}, dtype=torch.int8, device='cuda')")
        types, null_pointers = types + "O", null_pointers - 1
    lines = [
        f"def run({', '.join(parameters)}):",
        *grid.prefix,
        f"grid_0, grid_1, grid_2 = {grid.x_grid}, {grid.y_grid}, {grid.z_grid}",
        f"runner({', '.join(['grid_0', 'grid_1', 'grid_2', 'stream', *arguments])})",
    ]
    return Launch(
        cubin=blob_digest(cubin),
        function=kernel.name,
        device=tuner.triton_meta["device"],
        warps=kernel.num_warps,
        shared_bytes=kernel.shared,
        types=types,
        null_pointers=null_pointers,
        flags=(True,) if getattr(kernel, "launch_pdl", False) else (),
        code=compile("\n    ".join(lines), f"<magicache launch of {kernel.name}>", "exec"),
    )


def _static_kernel(tuner: Any, launcher: Any) -> Any:
    """torch's own description of a candidate for its static launcher, or Unportable if that cannot launch it."""
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

    if tuner.device_props.type != "cuda" or tuner.triton_meta["device"] is None:
        raise Unportable("is not built for one NVIDIA GPU")
    if tuner.inductor_meta.get("host_tma_descriptor_args") or any(
        str(kind).startswith(("tensordesc", "nvTmaDesc")) for kind in tuner.triton_meta["signature"].values()
    ):
        raise Unportable("takes TMA descriptors that Triton makes on the host")
    if getattr(launcher, "_is_static", False):
        return launcher.__globals__["runner"].__self__
    # torch leaves users' kernels to Triton's launcher, though its own can start most of them.
    compiled = launcher.__globals__["bin"]
    if odd := [
        kind for kind in compiled.src.signature.values() if not isinstance(kind, str) or kind in ("fp16", "bf16")
    ]:
        raise Unportable(f"takes an argument of type {odd[0]}")
    compiled._cubin_path = ""
    try:
        kernel = StaticallyLaunchedCudaKernel(compiled)
    except (NotImplementedError, KeyError) as error:
        raise Unportable(f"is refused by torch's static launcher ({error})") from None
    for feature, words in _LAUNCH_FEATURES.items():
        if getattr(compiled.metadata, feature, False) and not getattr(kernel, feature, False):
            raise Unportable(f"needs {words}")
    return kernel


def _read_cubin(tuner: Any, launcher: Any, caches: tuple[str, ...]) -> bytes:
    from torch._inductor.runtime.runtime_utils import triton_cache_dir

    for folder in (triton_cache_dir(tuner.triton_meta["device"]), *caches):
        for path in Path(folder, launcher.cache_hash).glob("*.cubin"):
            return path.read_bytes()
    raise Unportable("has no cubin in Triton's cache folder")
