"""Python imports this at start-up in each process under `magicache run`, which puts its folder on PYTHONPATH.

It may run in any Python that the command starts, so it imports only what is loaded already.
"""

import os
import sys


class _InstallAfterTorch:
    """An import hook that calls `magicache.install()` as soon as torch has been imported."""

    def __init__(self) -> None:
        self.depth = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        # Where one of our modules imports torch, it must be whole before `install` can use it.
        if name != "torch" and not name.startswith("magicache."):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:  # type: ignore[arg-type]
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None  # type: ignore[arg-type]
            if spec is not None:
                if getattr(spec.loader, "name", None) == name:  # a loader of this module alone
                    self._watch(spec.loader)
                return spec
        return None

    def _watch(self, loader: object) -> None:
        execute = loader.exec_module  # type: ignore[attr-defined]

        def exec_module(module: object) -> None:
            del loader.exec_module  # type: ignore[attr-defined]
            self.depth += 1
            try:
                execute(module)
            finally:
                self.depth -= 1
            if not self.depth and "torch" in sys.modules and self in sys.meta_path:  # type: ignore[comparison-overlap]
                sys.meta_path.remove(self)  # type: ignore[arg-type]
                _install()

        loader.exec_module = exec_module  # type: ignore[attr-defined]


def _install() -> None:
    try:
        import magicache
    except ImportError:
        sys.stderr.write("magicache: warning: not installed for " + sys.executable + ", so nothing is cached there\n")
        return
    from magicache.store import counters

    magicache.install()
    counters.copy_events_to(os.environ.get("_MAGICACHE_EVENTS", ""))


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if "torch" in sys.modules:  # a .pth file has imported it
        _install()
    else:
        sys.meta_path.insert(0, _InstallAfterTorch())  # type: ignore[arg-type]
    _run_the_hidden_sitecustomize()
