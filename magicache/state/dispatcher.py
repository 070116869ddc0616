"""Read back what a program has registered in torch's dispatcher.

Note [Reading a kernel back]
The dispatcher holds a Python kernel in C++, and gives it to nobody. So the kernel is called with empty arguments,
and stopped before its first instruction:

    library.impl("scale", scaled_by(2), "CompositeImplicitAutograd")
    python_kernel(torch.ops.app.scale.default, "CompositeImplicitAutograd")    # [the closure, its bound arguments]

What a C++ kernel does cannot be seen at all. A graph is not stored if its compile ran one that is not torch's.
"""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from magicache.cpython.undo import collector_paused
from magicache.errors import Unportable
from magicache.torch_compat.private import TORCH_FOLDER

NATIVE = "a C++ kernel"
# Tracing runs the kernels for these keys. It leaves those for a device to the compiled graph, which calls them by name.
_TRACED_KEYS = ("Autograd", "Autocast", "CompositeImplicit", "Functionalize", "FuncTorch", "Meta", "ADInplaceOrView")
_ASKED_OF_TORCHS = {
    name: torch._C._parse_dispatch_key(name)
    for name in ("AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "Functionalize", "FuncTorchBatched")
}
_KERNEL = re.compile(r"^([A-Z]\w+)(?:\[alias\])?( \(inactive\))?: (fallthrough )?(registered at .*)", re.MULTILINE)
_OTHER_NATIVE_SOURCE = re.compile(r"registered at (?!.*(aten/src/ATen/|torch/csrc/|/dev/null|\.py:|>:))")
_EMPTY: dict[str, object] = {"int": 0, "float": 0.0, "bool": False, "str": "", "number": 0, "Device": "cpu"}


def is_traced(key: str) -> bool:
    """Say whether tracing runs the kernels for this dispatch key."""
    return key.startswith(_TRACED_KEYS)


def registered(op: Any, traced: bool, known: tuple[str, ...] = ()) -> dict[str, object]:
    """Return the kernels of a custom op's overload by dispatch key: those that tracing runs, or else the others.

    The `known` keys are left out, unless their kernel has been replaced.
    """
    rows = _KERNEL.findall(torch._C._dispatch_dump(op.name()))
    replaced = {key for key, is_inactive, _, _ in rows if is_inactive}
    found: dict[str, object] = {}
    for key, is_inactive, falls_through, place in rows:
        if is_inactive or is_traced(key) != traced or (key in known and key not in replaced):
            continue
        if falls_through:
            found[key] = "falls through"
        elif is_python(op.name(), key):
            found[key] = python_kernel(op, key)
        elif _OTHER_NATIVE_SOURCE.search(place):
            raise Unportable(f"{op.name()} has a C++ kernel for {key}, and what that does cannot be seen")
    return found


def is_defined_by_torch(name: str) -> bool:
    """Say whether torch defines this overload. An op of TorchScript's, which the dispatcher does not know, counts."""
    place = re.search(r"^debug: (.*)", torch._C._dispatch_dump(name), re.MULTILINE)
    return not place or _is_in_torch(place[1])


def _is_in_torch(place: str) -> bool:
    """Say whether torch made the registration at this place.

    `torch.library` does not count: its functions give their own file, whoever has called them.
    """
    if TORCH_FOLDER in place:
        return f"{TORCH_FOLDER}library.py:" not in place
    return "aten/src/ATen/" in place or "torch/csrc/" in place


def python_overrides(is_wanted: Callable[[str], bool]) -> list[tuple[str, str]]:
    """Return the wanted overloads and their keys where a Python kernel may be the program's. Fakes are left out."""
    entries = (entry.rpartition("/")[0] for entry in list(torch.library._impls) if not entry.endswith("/Meta"))
    found = []
    for name in sorted(filter(is_wanted, {entry.replace("/", "::") for entry in entries})):
        for key, is_inactive, falls_through, place in _KERNEL.findall(torch._C._dispatch_dump(name)):
            may_run = (is_traced(key) and key != "Meta") or key.startswith(("CPU", "CUDA", "Composite"))
            if may_run and not (is_inactive or falls_through or _is_in_torch(place)) and is_python(name, key):
                found.append((name, key))
    return found


def is_python(name: str, key: str) -> bool:
    """Say whether Python code has registered a kernel for this overload and dispatch key."""
    spellings = [key, ""] if key == "CompositeImplicitAutograd" else [key]
    return any(f"{name.replace('::', '/')}/{spelling}" in torch.library._impls for spelling in spellings)


def native_overrides(name: str) -> list[str]:
    """Return the keys for which tracing would run another library's kernel for this overload of torch's."""
    found = []
    for key, parsed in _ASKED_OF_TORCHS.items():
        try:
            if key == "AutogradCPU" or torch._C._dispatch_has_kernel_for_dispatch_key(name, parsed):
                kernel = repr(torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, parsed))
                found += [key] if _OTHER_NATIVE_SOURCE.search(kernel) else []
        except RuntimeError:  # the dispatcher knows no higher-order op, and none of TorchScript's
            continue
    return found


def python_kernel(op: Any, key: str) -> list[object]:
    """Return a Python kernel's function, and the arguments bound to it. See Note [Reading a kernel back]."""
    from magicache.cpython import interpreter  # most hits read no kernel back

    found: list[object] = []

    def call() -> None:
        given = {argument: _empty(argument.type) for argument in op._schema.arguments}

        def stop(frame: FrameType, event: str, _: object) -> None:
            if event == "call":
                names = {argument.name for argument in given}
                code, values = frame.f_code, frame.f_locals
                bound = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                own = [values[name] for name in bound if name not in names and not torch.is_tensor(values[name])]
                found.extend([interpreter.function_of(frame), own])
                raise StopIteration

        args = [value for argument, value in given.items() if not argument.kwarg_only]
        keywords = {argument.name: value for argument, value in given.items() if argument.kwarg_only}
        parsed = torch._C._parse_dispatch_key(key)
        try:
            sys.setprofile(stop)
            op._op_dk(parsed, *args, **keywords)
        except Exception:
            return
        finally:
            sys.setprofile(None)

    if interpreter.is_layout_known():
        thread = threading.Thread(target=call)  # a new thread has none of this one's modes and hooks
        with collector_paused():  # otherwise the first function to run may be a finalizer
            thread.start()
            thread.join()
    if not found:
        raise Unportable(f"{op.name()} has a kernel for {key} that cannot be read back")
    return found


def _empty(kind: object) -> object:
    if isinstance(kind, torch.ListType):
        return []
    return torch.empty(0) if isinstance(kind, torch.TensorType) else _EMPTY.get(str(kind))
