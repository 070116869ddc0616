"""Python imports this at start-up in each process under `magicache run`, which puts its folder on PYTHONPATH.

It may run in any Python that the command starts, so it imports only what is loaded already.
"""

from __future__ import annotations

import os
import sys


def _install() -> None:
    try:
        import magicache
    except ImportError:
        sys.stderr.write("magicache: warning: not installed for " + sys.executable + ", so nothing is cached there\n")
        return
    magicache.install()


def _run_the_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` module that this one hides, if there is one."""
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
        __import__("import_hook").after_import("torch", _install)
        del sys.modules["import_hook"]  # the program may have a module of that name
    _run_the_hidden_sitecustomize()
