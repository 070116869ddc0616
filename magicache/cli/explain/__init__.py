"""`magicache explain`: say why something compiled or fell back, and what to do."""

from typing import Any

import click

from magicache.cli import display, selection
from magicache.cli.explain import misses
from magicache.cli.runs import as_data
from magicache.explain import contents
from magicache.explain.advice import about_blocks, advice
from magicache.explain.reasons import Reason
from magicache.explain.spelling import short_name
from magicache.store import journal
from magicache.store.events import Summary, TimedEvents

_MAX_LINES = 5
_SHORTEST_RUN_ID = 4
_OUTCOMES = {
    "compiled": "compiled",
    "traced": "fell back to JIT",
    "refused": "raised CacheMissError",
    "uncompiled": "ran uncompiled",
}
_AOT_OFF = "AOT was off, so it is traced at each start. Set MAGI_COMPILE_AOT=1 to store it whole."


@click.command()
@click.argument("name", required=False, metavar="[ID, TAG or RUN]")
@display.json_option
def explain(name: str | None, as_json: bool) -> None:
    """Say why something compiled or fell back, and what to do.

    Explains the first miss of the latest process that missed, on anything or on this TAG.
    With an ID, it explains the miss that stored that variant, and with a RUN from
    `magicache runs`, the first miss of that run.
    """
    view = selection.open_view(quick=True)
    summary = journal.summary_of(view.local)
    events = summary.events
    if run := _run_named(view, summary, name):
        miss = misses.of_run(view, events, run)
        if miss is None:
            return _print_run(as_data(run, summary.runs[run]), as_json)
    else:
        miss = misses.find(view, events, name)
    variant, reason = miss.variant, miss.reason
    nearest, also_changed = misses.nearest(view, miss)
    advised = reason._replace(cause="") if reason.cause == "new" and nearest else reason  # not the first after all
    steps = [advice(advised, miss.fallback, miss.outcome in ("refused", "uncompiled"))]
    if variant and variant.kind == "jit" and not (variant.fallback or miss.fallback):
        steps.append(_AOT_OFF)
    if variant and (hint := about_blocks(variant.details.repeated_blocks, miss.event.seconds)):
        steps.append(hint)
    work = variant.details.work if variant else {}
    data = {
        "tag": miss.event.tag,
        "time": miss.when,
        "outcome": miss.outcome,
        "seconds": miss.event.seconds,
        "cause": reason.cause,
        "code": (miss.fallback if miss.fallback and not reason.text else reason).code.name.lower(),
        "reason": reason.text,
        "fallback": miss.fallback.text if miss.fallback else "",
        "frame": variant and variant.frame,
        "called_with": reason.fields.get("called_with", ""),
        "variant": variant and variant.public_id,
        "mode": variant and contents.mode_of(variant),
        "nearest": nearest and nearest.public_id,
        "also_changed": [change.text for change in also_changed],
        "reused": {things: reused for things, (reused, _) in work.items()},
        "rebuilt": {things: rebuilt for things, (_, rebuilt) in work.items()},
        "advice": " ".join(filter(None, steps)),
        "hits_since": _hits_since(events, miss),
        "run": miss.event.process or None,
        "later_run": None if run else _later_run(summary, miss, name),
        "same_process": _other_reasons_in_process(events, miss),
    }
    if as_json:
        display.print_json(data)
    else:
        _print(data, f"{selection.short_id(nearest)}, compiled {display.age(nearest.created)}" if nearest else "")


def _run_named(view: selection.View, summary: Summary, name: str | None) -> str:
    """Return the run whose ID starts with this name, or an empty string. A tag or a variant's ID comes first."""
    wanted = (name or "").strip().lower()
    found = [run for run in summary.runs if len(wanted) >= _SHORTEST_RUN_ID and run.startswith(wanted)]
    if len(found) != 1 or any(entry.tag == name or entry.public_id.startswith(wanted) for entry in view.entries):
        return ""
    return found[0]


def _later_run(summary: Summary, miss: misses.Miss, name: str | None) -> dict[str, Any] | None:
    """Return the latest run, of all or of the tag that was asked for, if it began after the miss."""
    runs = {process: run for process, run in summary.runs.items() if name is None or miss.event.tag in run["counts"]}
    latest = max(runs, key=lambda process: runs[process]["time"], default=None)
    is_later = latest and latest != miss.event.process and runs[latest]["time"] > miss.when
    return as_data(latest, runs[latest]) if latest and is_later else None


def _about_run(run: dict[str, Any]) -> str:
    counts = [display.count(run["hits"], "hit")]
    counts += [display.count(run["graph_hits"], "graph hit")] if run["graph_hits"] else []
    counts += [display.count(run["misses"], "miss", "misses") if run["misses"] else "no miss"]
    return f"{run['id']} ({display.age(run['time'])}) had {' and '.join(counts)}."


def _print_run(run: dict[str, Any], as_json: bool) -> None:
    """Tell of a run of which the log has no miss."""
    advice = _AOT_OFF if run["graph_hits"] and not run["hits"] else ""
    advice = "The log no longer has their reasons." if run["misses"] else advice
    if as_json:
        display.print_json({"run": run["id"], "outcome": "traced" if run["graph_hits"] else "loaded", "advice": advice})
    else:
        display.line(f"Run {_about_run(run)} {advice}".strip())


def _hits_since(events: TimedEvents, miss: misses.Miss) -> int:
    variant = miss.variant
    hits = (event for when, event in events if event.kind == "hit" and when > miss.when)
    return sum((event.key, event.variant) == (variant.key, variant.id) for event in hits) if variant else 0


def _other_reasons_in_process(events: TimedEvents, miss: misses.Miss) -> list[dict[str, str]]:
    """List the process's other misses and faults, earliest first, since the first often causes the rest."""
    told = [miss.reason.text, *([miss.fallback.text] if miss.fallback else [])]
    others = dict.fromkeys(
        (event.tag, event.message)
        for _, event in events
        if event.kind in ("miss", "fallback", "error", "timeout")
        and miss.event.process
        and event.process == miss.event.process
        and not (event.tag == miss.event.tag and event.message in told)
        and not (event.kind == "fallback" and Reason.of(event).fields["why"] == miss.reason.text)
    )
    return [{"tag": tag, "reason": message} for tag, message in others]


def _format_counts(numbers: dict[str, int]) -> str:
    return ", ".join(display.count(number, things.removesuffix("s")) for things, number in numbers.items() if number)


def _print(data: dict[str, Any], nearest: str) -> None:
    if data["later_run"]:
        display.line(f"The latest run, {_about_run(data['later_run'])} In an earlier one:")
        display.line()
    took = f", in {display.duration(data['seconds'])}" if data["seconds"] else ""
    display.line(f"{data['tag']} {_OUTCOMES[data['outcome']]} {display.age(data['time'])}{took}:")
    display.line()
    is_repeated = data["fallback"].endswith(data["reason"])
    for text in filter(None, ("" if is_repeated else data["reason"], short_name(data["fallback"]))):
        display.line(text, indent=2, hang=2, bold=True)
    since = f", loaded {display.count(data['hits_since'], 'time')} since" if data["hits_since"] else ""
    facts = [
        ("frame", short_name(data["frame"] or "")),
        ("run", data["run"] or ""),
        ("called with", data["called_with"]),
        ("stored as", f"{data['variant'][:8]} ({data['mode']}){since}" if data["variant"] else ""),
        ("nearest variant", nearest),
        *((verb, _format_counts(data[verb])) for verb in ("reused", "rebuilt")),
    ]
    if any(value for _, value in facts):
        display.line()
        display.fields(facts, indent=0)
    if data["also_changed"]:
        display.heading("Also changed")
        rest = f"; see `magicache diff {data['nearest'][:8]} {data['variant'][:8]}`"
        display.listing(data["also_changed"], _MAX_LINES, rest)
    if data["same_process"]:
        display.heading("In the same process")
        display.listing([f"{other['tag']}: {other['reason']}" for other in data["same_process"]], _MAX_LINES)
    if data["advice"]:
        display.heading("What to do")
        display.line(data["advice"], indent=2)
