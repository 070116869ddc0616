"""Make the check that later calls run, once a set of premises has held in this process.

It compares with the live objects of that first call, not with fingerprints. Its code is stored with the variant.
"""

from __future__ import annotations

import weakref

from magicache.keys.process_state import BoundState
from magicache.premises import kinds, rechecks
from magicache.premises.check import Check
from magicache.premises.scope import scope_of
from magicache.torch_compat.frame_hook import Recheck
from magicache.torch_compat.private import TensorGuards, dict_version
from magicache.torch_compat.protocols import Frame


def _version_of(container: object) -> object:
    """Return a value that stays equal only for one plain dict that nothing has written to."""
    return dict_version(container) if type(container) is dict else object()


def bind(check: Check, frame: Frame, graphs: list[str]) -> Recheck:
    """Attach the stored check of later calls to the live objects that `check` found, and return it.

    `graphs` names the frame's globals that hold its graph, which may hold tensors such as an optimizer's state.
    """
    checks, values = check.checks, check.values
    scope, frame_globals = scope_of(frame, check.texts), frame.f_globals

    def release(_: object) -> None:
        """Drop the check and the graphs when an object that a premise is about has died, as it can never hold again."""
        scope.clear()
        for name in graphs:
            if name in frame_globals:  # Dynamo deletes the names that it made, and fails if one is gone
                frame_globals[name] = None

    scope["version_of"], scope["texts"] = _version_of, check.texts.by_hash
    for part in checks.recheck:
        exec(part, scope)
    static = checks.arguments_of(kinds.TENSOR)
    for name, (source, recheck) in scope["KEPT"].items():
        kept = scope[name] = rechecks.BY_NAME[recheck].keep(values[source])
        if isinstance(kept, weakref.ref) and kept is not values[source]:
            scope[name] = weakref.ref(values[source], release)
    for name, guarded in scope["TENSORS"].items():
        if guarded:  # the check also requires that no two of them are one tensor
            tensors = [values[source] for source in guarded]
            sizes, strides = ([static[source][part] for source in guarded] for part in (0, 1))
            scope[name] = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    scope["state"] = BoundState().holds
    return scope["recheck"]
