"""What torch's C++ offers for running compiled kernels, none of which needs Inductor."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch


def prepare_cpp_kernels() -> None:
    """A C++ kernel reads the address of this function of torch's when it is imported."""
    pointer = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(pointer)


def load_cubin(cubin: bytes, launch: Any, device: int) -> Callable[..., Any]:
    """`launch` is its stored record. The result takes the grid, the stream and the kernel's arguments."""
    static = torch._C._StaticCudaLauncher
    with open(os.memfd_create("cubin"), "wb") as file, torch.cuda.device(device):
        file.write(cubin)
        file.flush()
        torch.cuda.set_device(device)  # gives this thread a CUDA context, if it has none
        path = f"/proc/self/fd/{file.fileno()}"
        function = static._load_kernel(path, launch.function, launch.shared_bytes, device)[-3]
    warps, shared, flags = launch.warps, launch.shared_bytes, launch.flags
    try:
        return torch._C._FastCudaLauncher(function, warps, shared, launch.types, launch.null_pointers, *flags)
    except (AttributeError, ValueError):  # before torch 2.13, and for a kernel with very many arguments
        types, nulls = launch.types + "O" * launch.null_pointers, (None,) * launch.null_pointers

    def start(x: int, y: int, z: int, stream: int, *args: Any) -> None:
        static._launch_kernel(function, x, y, z, warps, shared, types, args + nulls, stream, *flags)

    return start
