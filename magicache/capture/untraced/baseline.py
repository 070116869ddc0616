"""Inductor's decompositions and lowerings as torch ships them, to tell what `make_fallback` and the like have changed.

Those leave no trace of who called them. If the program has imported Inductor before us, another process is asked.
"""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys

from magicache.errors import Unportable
from magicache.keys import machine
from magicache.keys.values import digest
from magicache.torch_compat import settings, source_layout

Rules = dict[str, dict[str, str]]  # table -> op -> the name of its function
_SECONDS = 300
_shipped: Rules = {}


def import_inductor() -> None:
    is_untouched = sys.modules.keys().isdisjoint(settings.RULES_OF_INDUCTOR)
    importlib.import_module(source_layout.INDUCTOR)
    if is_untouched:
        _shipped.update(settings.inductor_rules(None))


def shipped_rules(ops: list[str]) -> Rules:
    rules = _shipped or _of_another_process()
    return {table: {op: names[op] for op in ops if op in names} for table, names in rules.items()}


@functools.cache
def _of_another_process() -> Rules:
    """That takes seconds, so its answer is kept beside torch's own cache."""
    path = os.path.join(settings.inductor_folder(), f"magicache-rules-{digest(machine.torch_build())}.json")
    with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        return json.load(file)
    script = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as rules; rules.main()"
    try:
        done = subprocess.run([sys.executable, "-I", "-c", script], capture_output=True, check=True, timeout=_SECONDS)
        rules = json.loads(text := done.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        raise Unportable(f"no process could be started to list Inductor's own rules ({type(error).__name__})") from None
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(text)
    return rules


def main() -> None:
    importlib.import_module(source_layout.INDUCTOR)
    print(f"\n{json.dumps(settings.inductor_rules(None))}")
