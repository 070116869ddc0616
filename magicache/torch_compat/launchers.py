"""What torch's C++ offers for running compiled kernels, none of which needs Inductor."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from magicache.torch_compat.donation import copied
from magicache.torch_compat.protocols import Program

ALIGNMENT = 16  # bytes, which a GPU kernel may assume of a pointer


def is_static_input(tensor: torch.Tensor) -> bool:
    """Whether Dynamo has marked a tensor, such as a weight, as one whose alignment need not be checked on each call."""
    return isinstance(tensor, torch.nn.Parameter) or "_dynamo_static_input_type" in vars(tensor)


def is_misaligned(tensor: Any) -> bool | list[Any]:
    """Whether Inductor makes slower GPU kernels for a tensor, for where it starts. A list, for a subclass's parts."""
    if is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [is_misaligned(part) for part in parts if isinstance(part, torch.Tensor)]
    offset = 0 if tensor.is_cpu else tensor.storage_offset()
    return type(offset) is not int or offset * tensor.element_size() % ALIGNMENT != 0


def misaligned_static_inputs(graph: torch.fx.GraphModule, held: Iterable[torch.Tensor]) -> list[Any]:
    """`is_misaligned` for each tensor that one of Dynamo's graphs holds, and for each of its static inputs."""
    metas = (node.meta for node in graph.graph.find_nodes(op="placeholder"))
    static = (meta["example_value"] for meta in metas if "_dynamo_static_input_type" in meta.get("tensor_dict", ()))
    return [is_misaligned(tensor) for tensor in (*held, *static)]


def align(inputs: list[Any], indices: Iterable[int]) -> None:
    """Put a copy in place of each of these inputs that is not aligned."""
    for index in indices:
        if inputs[index].data_ptr() % ALIGNMENT:
            inputs[index] = copied(inputs[index])


def aligning(call: Program, inputs_to_check: Sequence[int], mutated_input_idxs: Iterable[int]) -> Program:
    """`call`, whose kernels assume that these inputs are aligned. What it writes to a copy is copied back."""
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
    """A C++ kernel reads the address of this function of torch's when it is imported."""
    pointer = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(pointer)


def load_cubin(cubin: bytes, launch: Any, device: int) -> Callable[..., Any]:
    """`launch` is its stored record. The result takes the grid, the stream and the kernel's arguments."""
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
