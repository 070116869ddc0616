"""Read torch's private globals without importing their modules, and refuse if one has moved.

A table that has moved must not read as empty: what a program adds to it would then be in no key.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch

RELEASE = tuple(map(int, torch.version.__version__.split(".")[:2]))
_LATEST = (99, 0)
# Globals that only some of the supported releases have -> the first and the last release that must have it.
SPANS = {
    "torch._dynamo.backends.registry._default_backend": ((2, 13), _LATEST),
    "torch._dynamo.utils._cudagraph_override": ((2, 14), _LATEST),
    "torch._inductor.choices._registered_inductor_choices": ((2, 16), _LATEST),
    "torch._inductor.heuristics.registry._HEURISTIC_REGISTRY": ((2, 14), _LATEST),
    "torch._inductor.template_heuristics.registry._TEMPLATE_HEURISTIC_REGISTRY": ((2, 11), (2, 13)),
}


def if_imported(name: str) -> Any:
    """Return the global with this dotted name, or None as long as its module is not imported.

    Raise AttributeError or ImportError if this release of torch ought to have it and does not.
    """
    module_name, _, attribute = name.rpartition(".")
    module = sys.modules.get(module_name)
    scope = getattr(module, "__dict__", {})
    if attribute in scope:
        return scope[attribute]
    if not is_expected(name):
        return None
    if module is None:
        _require_module(module_name)
        return None
    is_being_imported = getattr(module.__spec__, "_initializing", False)
    return getattr(module, attribute, None) if is_being_imported else getattr(module, attribute)


def is_expected(name: str) -> bool:
    """Say whether this release of torch must have a global. Nothing is expected of another package."""
    first, last = SPANS.get(name, (RELEASE, RELEASE))
    return name.startswith("torch.") and first <= RELEASE <= last


@functools.cache
def _require_module(name: str) -> None:
    """Raise if torch lacks this module. Look for its file, since `find_spec` would import the packages around it."""
    path = os.path.join(os.path.dirname(torch.__file__), *name.split(".")[1:])
    if not (os.path.isdir(path) or os.path.exists(f"{path}.py")):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
