"""`magicache explain`: why something compiled or fell back, and what to do."""

from typing import Any

import click

from magicache.cli import contents, display, selection
from magicache.cli.explain import occasions
from magicache.cli.explain.advice import advice
from magicache.premises.wording import short_name

_MOST_LINES = 5
_OUTCOMES = {
    "compiled": "compiled {age}",
    "traced": "fell back to JIT {age}",
    "refused": "raised CacheMissError {age}",
}
_AOT_OFF = "AOT was off, so it is traced at each start. Set MAGI_COMPILE_AOT=1 to store it whole."


@click.command()
@click.argument("name", required=False, metavar="[ID or TAG]")
@display.json_option
def explain(name: str | None, as_json: bool) -> None:
    """Say why something compiled or fell back, and what to do.

    Explains the latest miss of all, the latest of a TAG, or the one that stored the variant ID.
    """
    view = selection.open_view()
    events = occasions.recent_events(view)
    occasion = occasions.find(view, events, name)
    variant = occasion.variant
    nearest, changes = occasions.nearest(view, occasion)
    cause = "" if occasion.cause == "new" and nearest else occasion.cause  # it is not the first after all
    steps = [advice(cause, occasion.reason, occasion.fallback, occasion.outcome)]
    if variant and variant.kind == "jit" and not (variant.fallback or occasion.fallback):
        steps.append(_AOT_OFF)
    data = {
        "tag": occasion.tag,
        "time": occasion.when,
        "outcome": occasion.outcome,
        "seconds": occasion.seconds,
        "cause": occasion.cause,
        "reason": occasion.reason,
        "fallback": occasion.fallback,
        "frame": variant and variant.frame,
        "variant": variant and variant.public_id,
        "mode": variant and contents.mode_of(variant),
        "nearest": nearest and nearest.public_id,
        "also_changed": [change for change in changes if not occasions.is_same_change(occasion.reason, change)],
        "advice": " ".join(filter(None, steps)),
        "hits_since": _hits_since(events, occasion),
        "same_process": _same_process(events, occasion),
    }
    if as_json:
        display.print_json(data)
    else:
        _print(data, f"{selection.short_id(nearest)}, compiled {display.age(nearest.created)}" if nearest else "")


def _hits_since(events: occasions.Events, occasion: occasions.Occasion) -> int:
    variant = occasion.variant
    hits = (event for when, event in events if event.kind == "hit" and when > occasion.when)
    return sum((event.key, event.variant) == (variant.key, variant.id) for event in hits) if variant else 0


def _same_process(events: occasions.Events, occasion: occasions.Occasion) -> list[dict[str, str]]:
    """Its other reasons, earliest first: one edit can cost several frames, and the first tells most."""
    others = dict.fromkeys(
        (event.tag, event.message)
        for _, event in events
        if event.kind in ("miss", "fallback", "error", "timeout")
        and occasion.process
        and event.process == occasion.process
        and not (event.tag == occasion.tag and event.message in (occasion.reason, occasion.fallback))
        and not (event.kind == "fallback" and occasion.reason and event.message.endswith(occasion.reason))
    )
    return [{"tag": tag, "reason": message} for tag, message in others]


def _print(data: dict[str, Any], nearest: str) -> None:
    took = f", in {display.duration(data['seconds'])}" if data["seconds"] else ""
    display.line(f"{data['tag']} {_OUTCOMES[data['outcome']].format(age=display.age(data['time']))}{took}:")
    display.line()
    is_repeated = data["fallback"].endswith(data["reason"])
    for sentence in filter(None, ("" if is_repeated else data["reason"], short_name(data["fallback"]))):
        display.line(sentence, indent=2, hang=2, bold=True)
    since = f", loaded {display.count(data['hits_since'], 'time')} since" if data["hits_since"] else ""
    facts = [
        ("frame", short_name(data["frame"] or "")),
        ("stored as", f"{data['variant'][:8]} ({data['mode']}){since}" if data["variant"] else ""),
        ("nearest variant", nearest),
    ]
    if any(value for _, value in facts):
        display.line()
        display.fields(facts, indent=0)
    if data["also_changed"]:
        display.heading("Also changed")
        rest = f"; see `magicache diff {data['nearest'][:8]} {data['variant'][:8]}`"
        display.listing(data["also_changed"], _MOST_LINES, rest)
    if data["same_process"]:
        display.heading("In the same process")
        display.listing([f"{other['tag']}: {other['reason']}" for other in data["same_process"]], _MOST_LINES)
    if data["advice"]:
        display.heading("What to do")
        display.line(data["advice"], indent=2)
