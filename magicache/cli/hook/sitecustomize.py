"""Python imports this at start-up in each process under `magicache run`, which puts its folder on PYTHONPATH.

It may run in any Python that the command starts, so it imports only what is loaded already.
"""

import os
import sys


class _InstallAfterTorch:
    """An import hook that calls `magicache.install()` as soon as torch has been imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        finders = [f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")]  # type: ignore[arg-type]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None) if name == "torch" else None  # type: ignore[arg-type]
        if spec is not None and getattr(spec.loader, "name", None) == name:  # a loader of this module alone
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: object) -> None:
        def exec_module(module: object) -> None:
            del loader.exec_module  # type: ignore[attr-defined]
            loader.exec_module(module)  # type: ignore[attr-defined]
            sys.meta_path.remove(self)  # type: ignore[arg-type]
            _install()

        loader.exec_module = exec_module  # type: ignore[attr-defined]


def _install() -> None:
    try:
        import magicache
    except ImportError:
        sys.stderr.write("magicache: warning: not installed for " + sys.executable + ", so nothing is cached there\n")
        return
    magicache.install()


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
