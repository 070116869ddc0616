"""Which of torch's modules a compile runs, and which of them a hit should not import."""

from __future__ import annotations

import functools

from magicache.torch_compat.private import TORCH_FOLDER

# Dynamo traces the rest, such as the layers of `torch.nn`, so that their code has premises of its own.
COMPILING = tuple(
    """_decomp _dispatch _dynamo _functorch _guards _higher_order_ops _inductor _jit_internal _library
    _meta_registrations _numpy _ops _prims _prims_common _refs _subclasses _tensor _utils _VF amp autograd fft func
    functional fx library linalg nn._reduction nn.attention nn.functional nn.grad nn.modules.utils nn.parameter
    overrides special utils._python_dispatch utils._pytree utils._sympy utils.checkpoint utils.flop_counter
    distributed.tensor distributed._functional_collectives""".split()
)
_EXACT = frozenset({"torch", "torch._C._nn", *(f"torch.{name}" for name in COMPILING)})
_PREFIXES = tuple(f"torch.{name}." for name in COMPILING)
# Module -> itself, or its classes. They hold native functions, and `import torch` imports them all.
PUBLIC_NAMESPACES = {
    **{f"torch.{name}": ("",) for name in ("functional", "nn.functional", "nn._reduction", "fft", "linalg", "special")},
    **{"torch": ("", "Tensor"), "torch._C._nn": ("",), "torch._VF": ("",), "torch.nn.parameter": ("Parameter",)},
}
# Their state belongs to the compile that is under way, or is in the key.
_OF_THE_COMPILER = tuple(
    f"torch.{name}."
    for name in """_decomp _dynamo _export _functorch _guards _higher_order_ops _inductor _library _logging _ops _prims
    _refs _subclasses ao compiler distributed.tensor distributed._functional_collectives export fx ops utils._pytree
    utils._python_dispatch utils._sympy""".split()
)
# These spell out the strings that torch's ops take, such as "mean" or "tanh", and the messages that a trace adds.
FILES_WITH_OPTIONS = tuple(TORCH_FOLDER + name for name in ("nn/functional.py", "fx/passes/runtime_assert.py"))
INDUCTOR = "torch._inductor.compile_fx"


def is_of_the_compiler(module: str) -> bool:
    return f"{module}.".startswith(_OF_THE_COMPILER)


@functools.cache
def takes_part(module: str, library: str) -> bool:
    """Say whether a compile may run this module of the library."""
    if library == "torch":
        return module in _EXACT or module.startswith(_PREFIXES)
    return f"{module}.".startswith(f"{library}.")


def other_part_of_torch(module: str) -> str:
    """Return the package, such as `torch.nn`, of a Python module that a compile runs only if the program calls it.

    Return an empty string for any other module.
    """
    is_other = module.startswith("torch.") and not (module.startswith("torch._C") or takes_part(module, "torch"))
    return ".".join(module.split(".")[:2]) if is_other else ""
