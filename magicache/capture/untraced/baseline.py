"""List Inductor's decompositions and lowerings as torch ships them, to tell what `make_fallback` and the like changed.

Those leave no trace of who called them. So if the program has imported Inductor before us, a new process lists them.
That takes seconds: it runs beside the compile, and its answer is kept in torch's cache folder.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from magicache.errors import Unportable
from magicache.fingerprint.values import digest
from magicache.keys import machine
from magicache.state import settings, source_layout, tables

Rules = dict[str, dict[str, str]]  # table -> op -> the name of its function
_SECONDS = 300
_shipped: Rules = {}
_listers: dict[Path, subprocess.Popen[bytes]] = {}  # by the file that each writes


def import_inductor() -> None:
    """Import Inductor and note its rules. If it was imported before, have a new process list them."""
    is_untouched = _is_untouched()
    importlib.import_module(source_layout.INDUCTOR)
    if is_untouched:
        _shipped.update(tables.inductor_rules(None))
    _start_lister()


@contextlib.contextmanager
def listing_ahead() -> Iterator[None]:
    """Start the process now if `import_inductor` would. Stop it if it is still running after the block."""
    path = None if _is_untouched() else _start_lister()
    try:
        yield
    finally:
        if path:
            lister = _listers.pop(path)
            lister.kill()
            lister.wait()


def _is_untouched() -> bool:
    return sys.modules.keys().isdisjoint(tables.RULES_OF_INDUCTOR)


def _start_lister() -> Path | None:
    """Start the process that lists the rules unless they are known, and return the file that it will write."""
    if _shipped or (path := _path()).exists() or path in _listers:
        return None
    script = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as baseline; baseline.write(sys.argv[1])"
    script = f"import gc; gc.disable(); {script}"  # imports make no garbage, and collecting takes a fifth of their time
    command, nothing = [sys.executable, "-I", "-c", script, *map(str, [path, *sys.path])], subprocess.DEVNULL
    with contextlib.suppress(OSError, TypeError):  # an embedded Python has no executable
        _listers[path] = subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing)
        return path
    return None


def shipped_rules(ops: list[str]) -> Rules:
    """Return Inductor's own rules for these ops, waiting for the process that lists them if there is one."""
    if not _shipped:
        try:
            for lister in _listers.values():
                lister.wait(_SECONDS)
            _shipped.update(json.loads(next(iter(_listers), _path()).read_bytes()))
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise Unportable(f"a new process could not list Inductor's own rules ({type(error).__name__})") from None
    return {table: {op: names[op] for op in ops if op in names} for table, names in _shipped.items()}


def _path() -> Path:
    return Path(settings.inductor_folder(), f"magicache-rules-{digest(machine.torch_build())}.json")


def write(path: str) -> None:
    """Write Inductor's rules to a file. This is what the new process runs."""
    importlib.import_module(source_layout.INDUCTOR)
    Path(temporary := f"{path}.{os.getpid()}").write_text(json.dumps(tables.inductor_rules(None)))
    os.replace(temporary, path)
    os._exit(0)  # taking torch's modules apart would keep the compile waiting for most of a second
