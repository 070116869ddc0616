"""Add events up by process and by variant, for `magicache runs` and `ls --variants`.

A process's first event says what it is, and any event may say how many seconds it has spent on what.
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from magicache.store import counters
from magicache.store.records import Event, public_id_of

Run = dict[str, Any]  # as JSON: what `this_process` gives, its `counts` by model, and the seconds of each of `PHASES`
PHASES = ("loading", "tracing", "compiling")
ABOUT, SPENT = "run", "spent"  # among the fields of an event
_KEPT_RUNS, _KEPT_VARIANTS = 200, 5000
_MAX_WORDS = 40
_HIDDEN = "…"
_OPTION = re.compile(r"--[a-z][a-z_-]{0,30}(?==|$)|-[a-zA-Z]")


def this_process() -> Run:
    return {"command": public_command(sys.orig_argv), "host": os.uname().nodename, "pid": os.getpid()}


def public_command(words: list[str]) -> str:
    """Spell a command line with only its program, its script or modules, and the names of its options.

    Any other word may be a secret.
    """
    shown = [os.path.basename(word) for word in words[:1]]
    for word in words[1:_MAX_WORDS]:
        if option := _OPTION.match(word):
            shown += [word] if option[0] == word else [option[0], _HIDDEN]
        elif _is_code(word):
            shown.append(os.path.basename(word))
        elif shown[-1] != _HIDDEN:
            shown.append(_HIDDEN)
    return " ".join(shown)


def _is_code(word: str) -> bool:
    """Say whether a word names the script, a module, or an object in a module as `app:server` does."""
    module, _, name = word.partition(":")
    if module in sys.modules:
        return not name or name in getattr(sys.modules[module], "__dict__", ())
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    if getattr(main.get("__spec__"), "name", None) in (word, f"{word}.__main__"):
        return True
    return os.path.isfile(word) and os.path.abspath(word) == os.path.abspath(main.get("__file__") or "")


def add(runs: dict[str, Run], hits: dict[str, int], when: float, event: Event) -> None:
    """Add the event to its process's run, and a hit to its variant's count. What was used last comes last in both.

    What the event says about its process is moved to the run.
    """
    if event.kind == "hit":
        variant = public_id_of(event.key, event.variant)
        hits[variant] = hits.pop(variant, 0) + 1
    if not event.process:
        return
    spent = event.fields.get(SPENT, {})
    first: Run = {"command": "", "host": "", "pid": None, "time": when - sum(spent.values()), "counts": {}}
    run = runs[event.process] = runs.pop(event.process, {}) or first | dict.fromkeys(PHASES, 0.0)
    run |= event.fields.pop(ABOUT, {})
    run["last"] = when
    counters.add(run["counts"], event)
    for phase in PHASES:
        run[phase] += spent.get(phase, 0.0)


def latest(runs: dict[str, Run], hits: dict[str, int]) -> tuple[dict[str, Run], dict[str, int]]:
    """Return as many of each as the log keeps."""
    return dict([*runs.items()][-_KEPT_RUNS:]), dict([*hits.items()][-_KEPT_VARIANTS:])
