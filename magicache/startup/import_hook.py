"""Act at the end of a module's import.

`sitecustomize.py` uses this before magicache is known to be installed, so it imports only what is loaded already.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Finder:
    """Runs actions after imports. It stays in `sys.meta_path`, as another thread may be going through that list."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self.actions.get(name):
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and getattr(spec.loader, "name", None) == name:  # a loader of this module alone
            self._watch(spec.loader, self.actions[name])
        return spec

    @staticmethod
    def _watch(loader: Any, actions: list[Callable[[], object]]) -> None:
        def exec_module(module: object) -> None:
            del loader.exec_module
            loader.exec_module(module)
            while actions:
                actions.pop(0)()

        loader.exec_module = exec_module


_finder = _Finder()


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once, when the module `name` has run. That import must not have begun yet."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if action not in (actions := _finder.actions.setdefault(name, [])):
        actions.append(action)
