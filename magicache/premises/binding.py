"""The check that later calls make, once a set of premises has held in this process.

It compares with the live objects of that first call, not with fingerprints. Its code is stored with the variant.
"""

from __future__ import annotations

import weakref
from typing import Any

from magicache import kinds
from magicache.premises.check import Checks
from magicache.premises.scope import scope_of
from magicache.torch_compat.frame_hook import Recheck
from magicache.torch_compat.private import TensorGuards, dict_version
from magicache.torch_compat.protocols import Frame
from magicache.torch_compat.thread_state import BoundState


def _version_of(container: object) -> object:
    """Equal only for one dict that nothing has written to."""
    return dict_version(container) if type(container) is dict else object()


def bind(checks: Checks, values: list[Any], frame: Frame, graphs: list[str]) -> Recheck:
    """`graphs` are the frame's globals that hold its graph, which may hold tensors such as an optimizer's state."""
    scope, frame_globals = scope_of(frame), frame.f_globals

    def release(_: object) -> None:
        """An object that a premise is about has died, so it can never hold again."""
        scope.clear()
        for name in graphs:
            if name in frame_globals:  # Dynamo deletes the names that it made, and fails if one is gone
                frame_globals[name] = None

    scope["version_of"] = _version_of
    for part in checks.recheck:
        exec(part, scope)
    premises = checks.table.premises
    for name, index in scope["KEPT"].items():
        source, kind, argument, _ = premises[index]
        kept = scope[name] = kinds.BY_NAME[kind].keep(values[source], argument)
        if isinstance(kept, weakref.ref) and kept is not values[source]:
            scope[name] = weakref.ref(values[source], release)
    for name, indices in scope["TENSORS"].items():
        if indices:  # the check also requires that no two of them are one tensor
            sizes, strides = ([premises[index][2][part] for index in indices] for part in (0, 1))
            tensors = [values[premises[index][0]] for index in indices]
            scope[name] = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    scope["state"] = BoundState().holds
    return scope["recheck"]
