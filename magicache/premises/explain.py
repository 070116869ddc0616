"""Say what differs from a stored variant, in the user's terms."""

import re
from dataclasses import dataclass
from typing import Any

from magicache.premises.kinds import KINDS
from magicache.premises.table import Difference, Missing

_DIGEST = re.compile(r" ?#[0-9a-f]{32}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"L\['_magicache_target'\]\.__self__", "self"),
        (r"L\['_magicache_target'\]", "the compiled function"),
        (r"L\['_magicache_self'\]", "self"),
        (r"L\['(\w+)'\]", r"\1"),
        (r"^G\['(\w+)'\]$", r"global \1"),
        (r"[GB]\['(\w+)'\]", r"\1"),
        (r"module\('([\w.]+)'\)", r"\1"),
        (r"resolve\('([\w.]+)', '([\w.]+)'\)", r"\1.\2"),
        (r"\.(?:_modules|_parameters|_buffers|__dict__)\['([^']+)'\]", r".\1"),
        (r"\.size\(\)\[", ".size["),
        (r"^type\((.*)\)$", r"\1's type"),
        (r"^self\.", ""),
    )
]
_FACTOR_CAUSES = {"code": "code", "rank": "ranks", "process groups": "ranks", "torch": "software", "python": "software"}


@dataclass(frozen=True)
class Reason:
    cause: str  # a class of reasons, to count by
    text: str


def readable(expression: str) -> str:
    for pattern, replacement in _REWRITES:
        expression = pattern.sub(replacement, expression)
    return expression


def explain_premise(difference: Difference, places: dict[str, str]) -> Reason:
    """`places` maps the qualified names of traced functions to their file and line."""
    table, (source, kind, argument, before), now = difference.table, difference.premise, difference.now
    if kind == "state":
        return Reason("state", _first_change(before, now))
    name = readable(table.expression(source))
    if kind == "same":
        other, verb = (before, "is no longer") if before != source else (now, "is now")
        return Reason("aliasing", f"{name} {verb} the same object as {readable(table.expression(other))}")
    cause = KINDS[kind].cause
    if isinstance(now, Missing):
        return Reason(cause, f"{argument if kind == 'operator' else name} cannot be reached: {now.why}")
    if kind == "tensor":
        return _explain_tensor(name, before, now)
    if kind in ("method", "protocol"):
        method = argument or next(n for n in {**before, **now} if before.get(n) != now.get(n))
        return _code_changed(f"{_class_of(difference)}.{method}", places)
    if str(before).startswith(("function ", "code #")) and _DIGEST.sub("", before) == _DIGEST.sub("", now):
        if kind == "operator":
            return Reason("code", f"custom op {argument}: its schema, fake or backward changed")
        return _code_changed(before.split()[1] if before.startswith("function ") else name, places)
    return Reason(cause, _SENTENCES.get(kind, _changed)(name, argument, before, now))


def explain_factors(before: dict[str, str], now: dict[str, str], place: str) -> Reason:
    name = next(name for name in {**before, **now} if before.get(name) != now.get(name))
    old, new = before.get(name, "unset"), now.get(name, "unset")
    if name == "code":
        return Reason("code", f"{now['frame']} ({place}): code changed")
    if name.endswith(": placements"):
        return Reason("placements", f"{name} {_placements(old, new)}")
    if name == "torch" and old.split()[0] != new.split()[0]:
        old, new = old.split()[0], new.split()[0]
    cause = _FACTOR_CAUSES.get(name, "machine" if name.startswith(("cpu", "C lib", "device")) else "config")
    if old.startswith("#") and new.startswith("#"):
        return Reason(cause, f"{name}: {'value' if name.startswith('$') else 'code or state'} changed")
    return Reason(cause, f"{name} {_arrow(old, new)}")


def _explain_tensor(name: str, before: dict[str, Any], now: dict[str, Any]) -> Reason:
    trait = next(trait for trait in before if before[trait] != now[trait])
    old, new = before[trait], now[trait]
    if trait == "placements":
        return Reason("placements", f"{name}: placements {_placements(old, new)}")
    if trait in ("size", "stride") and len(old) == len(new):
        dim = next(dim for dim in range(len(old)) if old[dim] != new[dim])
        advice = "; declare it in dynamic_arg_dims" if trait == "size" and before["type"] != "Parameter" else ""
        return Reason("shape", f"{name}: {trait}[{dim}] {old[dim]} → {new[dim]}{advice}")
    return Reason("shape" if trait == "size" else "tensor", f"{name}: {trait} {_arrow(old, new)}")


def _class_of(difference: Difference) -> str:
    source = difference.premise.source
    pins = (observed for where, kind, _, observed in difference.table.premises if where == source and kind == "is")
    return _DIGEST.sub("", next(pins, readable(difference.table.expression(source))))


def _code_changed(name: str, places: dict[str, str]) -> Reason:
    return Reason("code", f"{name} ({places[name]}): code changed" if name in places else f"{name}: code changed")


def _placements(old: str, new: str) -> str:
    (old_placements, _, old_mesh), (new_placements, _, new_mesh) = old.partition(" on "), new.partition(" on ")
    arrow = _arrow(old_placements, new_placements) if old_mesh == new_mesh else _arrow(old or "none", new or "none")
    return arrow.replace("(dim=", "(")


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str:
    name = min((n for n in {**before, **now} if before.get(n) != now.get(n)), key=lambda n: n != "inference_mode")
    return f"{name}: {_arrow(before.get(name, 'as in torch'), now.get(name, 'as in torch'))}"


def _arrow(before: object, now: object) -> str:
    old, new = _DIGEST.sub("", str(before)) or "set", _DIGEST.sub("", str(now)) or "set"
    return f"{old} → {new}" if old != new else "changed" if old == "set" else f"{old} changed"


def _changed(name: str, argument: Any, before: Any, now: Any) -> str:
    return f"{name}: {_arrow(before, now)}"


def _length(name: str, argument: Any, before: int, now: int) -> str:
    owner, _, table = name.rpartition(".")
    if table.endswith("_hooks"):
        return f"{owner or 'self'}: {table.strip('_').replace('_', ' ')} {before} → {now}"
    return f"{name}: length {before} → {now}"


_SENTENCES = {
    "length": _length,
    "keys": lambda name, argument, before, now: f"{name}: keys {_arrow(before, now)}",
    "hooks": lambda name, argument, before, now: f"{name}: its forward hooks changed",
    "holds": lambda name, argument, before, now: f"{name} no longer holds",
    "has": lambda name, argument, before, now: f"{name}.{argument} was {'added' if now else 'removed'}",
    "contains": lambda name, argument, before, now: f"{name}[{argument!r}] was {'added' if now else 'removed'}",
    "marks": lambda name, argument, before, now: f"{name}: other dims are marked dynamic or static",
    "patches": lambda name, argument, before, now: _first_change(before, now),
    "storage": lambda name, argument, before, now: "inputs that the graph writes to share memory in another way",
    "device": lambda name, argument, before, now: f"device {_arrow(before, now)}",
}
