"""Build Inductor's Triton kernels, and read their cubins and how to launch them.

Each kernel is an autotuner (a CachingAutotuner, `tuner` for short). It holds a launcher for each candidate
configuration until the kernel's first run, and after that only the winner's.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache, write_atomic
from torch._inductor.runtime.runtime_utils import triton_cache_dir
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

from magicache.errors import Unportable
from magicache.torch_compat.patches import patched

_INDEX, _FOLDER = "__grp__", b"<folder>"  # the file that has the paths of the others, and what stands for their folder
_NEVER_DESCEND = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")  # kinds of kernel that coordinate descent leaves alone
_LAUNCH_FEATURES = {"launch_cooperative_grid": "a cooperative grid", "launch_pdl": "a programmatic dependent launch"}


def new_tuner(name: str, source: str, chosen: bytes = b"") -> Any:
    """Have Inductor build a kernel: all of its candidates, or only the pickled one that was chosen before."""
    # With one thread Inductor compiles the very tuner that is changed here, and not a worker's copy.
    with patched({"torch._inductor.config:compile_threads": 1}):
        tuner = getattr(PyCodeCache.load(source), name)
        if tuner.launchers:
            return tuner
        if chosen:
            config = pickle.loads(chosen)
            config.found_by_coordesc = config.found_by_combo_autotune = True
            tuner.configs, tuner.inductor_meta["dynamic_scale_rblock"] = [config], False
        return AsyncCompile().triton(name, source)


def cached_files(tuner: Any, *caches: str) -> dict[str, bytes]:
    """Return the files that Triton's cache has for the autotuner's candidates, by their path in it.

    Return no files if the cache lacks one of the candidates.
    """
    files = {}
    for launcher in tuner.launchers:
        roots = (triton_cache_dir(tuner.triton_meta["device"]), *caches)
        places = (Path(root, launcher.cache_hash) for root in roots)
        folder = next((place for place in places if any(place.glob(_INDEX + "*"))), None)
        if not folder:
            return {}
        for path in filter(Path.is_file, folder.iterdir()):
            content = path.read_bytes()
            is_index = path.name.startswith(_INDEX)
            files[f"{folder.name}/{path.name}"] = content.replace(bytes(folder), _FOLDER) if is_index else content
    return files


def restore_files(files: dict[str, bytes], gpu: int | None) -> None:
    """Put what `cached_files` gave into Triton's cache. The index goes last, as Triton finds the rest by it."""
    for name in sorted(files, key=lambda name: _INDEX in name):
        if not (path := Path(triton_cache_dir(gpu), name)).exists():
            content = files[name].replace(_FOLDER, bytes(path.parent)) if _INDEX in name else files[name]
            write_atomic(str(path), content, make_dirs=True)


def needs_tuning(tuner: Any) -> bool:
    """Say whether the autotuner will run benchmarks at the kernel's first call."""
    meta = tuner.inductor_meta
    descends = meta.get("coordinate_descent_tuning") and tuner.heuristic_type.name not in _NEVER_DESCEND
    return bool(len(tuner.launchers) > 1 or descends or meta.get("combo_tuning_groups"))


def always_sets_allocator(tuner: Any) -> bool:
    """Say whether each launch sets Triton's allocator. An autotuner with a fast path does so only at its first."""
    return not getattr(tuner, "_cache_eligible", False)


def launch_of(tuner: Any, *caches: str) -> tuple[bytes, dict[str, Any]]:
    """Return the cubin of an autotuner's first candidate, and how to launch it.

    Raise Unportable if any candidate can be launched only by Triton.
    """
    from torch._inductor.runtime.triton_heuristics import GridExpr

    launcher = tuner.launchers[0]
    kernel, *_ = [_static_kernel(tuner, each) for each in tuner.launchers]
    cubin = getattr(kernel, "cubin_raw", None) or _read_cubin(tuner, launcher, caches)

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
    return cubin, {
        "function": kernel.name,
        "device": tuner.triton_meta["device"],
        "warps": kernel.num_warps,
        "shared_bytes": kernel.shared,
        "types": types,
        "null_pointers": null_pointers,
        "flags": (True,) if getattr(kernel, "launch_pdl", False) else (),
        "code": compile("\n    ".join(lines), f"<magicache launch of {kernel.name}>", "exec"),
    }


def _static_kernel(tuner: Any, launcher: Any) -> Any:
    """Return torch's description of a candidate for its static launcher. Raise Unportable if that cannot launch it."""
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
    types = compiled.src.signature.values()
    unsupported = [kind for kind in types if not isinstance(kind, str) or kind in ("fp16", "bf16")]
    if unsupported:
        raise Unportable(f"takes an argument of type {unsupported[0]}")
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
    for folder in (triton_cache_dir(tuner.triton_meta["device"]), *caches):
        for path in Path(folder, launcher.cache_hash).glob("*.cubin"):
            return path.read_bytes()
    raise Unportable("has no cubin in Triton's cache folder")
