"""What torch's C++ offers for running compiled kernels, none of which needs Inductor."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from magicache.replay.graph.donation import copied
from magicache.torch_compat.protocols import BoxedFunction
from magicache.torch_compat.tensors import ALIGNMENT


def align(inputs: list[Any], indices: Iterable[int]) -> None:
    """Put a copy in place of each of these inputs that is not aligned."""
    for index in indices:
        if inputs[index].data_ptr() % ALIGNMENT:
            inputs[index] = copied(inputs[index])


def aligning(call: BoxedFunction, inputs_to_check: Sequence[int], mutated_input_idxs: Iterable[int]) -> BoxedFunction:
    """Wrap `call`, whose kernels assume that these inputs are aligned. What it writes to a copy is copied back."""
    written = sorted({*inputs_to_check} & {*mutated_input_idxs})

    def run(inputs: list[Any]) -> Any:
        originals = {index: inputs[index] for index in written}
        align(inputs, inputs_to_check)
        copies = [(given, inputs[index]) for index, given in originals.items() if given is not inputs[index]]
        outputs = call(inputs)
        if copies:
            torch._foreach_copy_(*zip(*copies, strict=True))
        return outputs

    return run if inputs_to_check else call


def load_from_bytes(binary: bytes, load: Callable[[str], Any]) -> Any:
    """Call `load` with the path of a file that has these bytes, and that nobody else can change."""
    try:
        with open(os.memfd_create("kernel"), "wb") as file:
            file.write(binary)
            file.flush()
            return load(f"/proc/self/fd/{file.fileno()}")
    # Some builds of Python have no memfd_create. Some systems have no /proc, or forbid running code from memory.
    except (AttributeError, OSError, ImportError, RuntimeError):
        with tempfile.TemporaryDirectory(prefix="magicache-") as folder:
            with open(path := os.path.join(folder, "kernel"), "wb") as file:
                file.write(binary)
            return load(path)


def prepare_cpp_kernels() -> None:
    """Publish the address of a function of torch's, which a C++ kernel reads when it is imported."""
    pointer = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(pointer)


def load_cubin(cubin: bytes, launch: Any, device: int) -> Callable[..., Any]:
    """Load a cubin, and return a function that takes the grid, the stream and the kernel's arguments.

    `launch` is the kernel's stored record.
    """
    static = torch._C._StaticCudaLauncher
    warps, shared, flags = launch.warps, launch.shared_bytes, launch.flags
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # gives this thread a CUDA context, if it has none
        function = load_from_bytes(cubin, lambda path: static._load_kernel(path, launch.function, shared, device)[-3])
    try:
        return torch._C._FastCudaLauncher(function, warps, shared, launch.types, launch.null_pointers, *flags)
    except (AttributeError, ValueError):  # before torch 2.13, and for a kernel with very many arguments
        types, nulls = launch.types + "O" * launch.null_pointers, (None,) * launch.null_pointers

    def start(x: int, y: int, z: int, stream: int, *args: object) -> None:
        static._launch_kernel(function, x, y, z, warps, shared, types, args + nulls, stream, *flags)

    return start
