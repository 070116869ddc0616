"""One sentence for each way in which two variants can differ, for the log and the CLI alike. Imports no torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from magicache.premises.wording import arrow, dims, extent, readable, short_name, split_layout, without_digests

# A new Python changes the code's fingerprint too, and a new mesh the process groups: name the root first.
_FIRST_FACTORS = ("format", "python", "torch", "cpu", "C libraries", "rank")
_LAST_FACTORS = ("process groups",)
_FOLLOWERS = ("autocast defaults", "dispatch keys")  # of the state: other switches move these
_GLOBAL_HOOKS = ("forward pre-hooks", "forward hooks", "backward pre-hooks", "backward hooks")
_ARGUMENT = re.compile(r"L\['(?!self'|_magicache_)")


class Premises(Protocol):
    """What is needed here of a `table.Table`."""

    @property
    def premises(self) -> Sequence[Sequence[Any]]: ...

    def expression(self, index: int) -> str: ...


def changed_factors(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names of the factors that differ, the likeliest root cause first."""
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [n for n in _FIRST_FACTORS if n in names] + sorted(
        (name for name in names if name not in _FIRST_FACTORS), key=lambda name: name in _LAST_FACTORS
    )


def factor_change(name: str, before: Mapping[str, str], now: Mapping[str, str], place: str) -> str:
    old, new = before.get(name, "unset"), now.get(name, "unset")
    if name == "code":
        return _code_changed(now.get("frame", "the function"), place)
    if name.endswith(": placements"):
        return _layout_change(name.removesuffix(": placements"), before.get(name, ""), now.get(name, ""))
    if name == "format":
        return "an older magicache stored it (or a newer one), and this release trusts only what it has checked itself"
    if name == "torch":
        (release, _, commit), (new_release, _, new_commit) = old.partition(" "), new.partition(" ")
        rebuilt = f"torch {release}: built from commit {commit[:8]} → {new_commit[:8]}"
        return rebuilt if release == new_release else f"torch {release} → {new_release}"
    if name == "python":
        return f"Python {old} → {new}".replace("cpython ", "")
    if name == "cpu" and without_digests(old) == without_digests(new):
        return "cpu: another model, with other feature flags"
    if old.startswith("#") and new.startswith("#"):
        return f"{name}: {'value' if name.startswith('$') else 'code or state'} changed"
    return f"{name} {arrow(old, new)}"


def state_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Of the thread's state. inference_mode comes first, as it moves grad_mode with it."""
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    names = [name for name in names if name not in _FOLLOWERS] or names
    names.sort(key=lambda name: name != "inference_mode")
    return [f"{name}: {_state_change(name, before.get(name, 'unset'), now.get(name, 'unset'))}" for name in names]


def _state_change(name: str, old: Any, new: Any) -> str:
    if name == "global module hooks" and isinstance(old, list) and isinstance(new, list):
        return ", ".join(f"{hooks} {a} → {b}" for hooks, a, b in zip(_GLOBAL_HOOKS, old, new, strict=False) if a != b)
    return "changed" if name in _FOLLOWERS else arrow(state_value(name, old), state_value(name, new))


def state_value(name: str, value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    text = ", ".join(map(str, value)) or ("off" if name == "autocast" else "none")
    return re.sub(r"device type ([01])\b", lambda match: ("cpu", "cuda")[int(match[1])], text)


def premise_change(table: Premises, premise: Sequence[Any], now: Any, places: Mapping[str, str]) -> str:
    """`places` maps the qualified names of traced functions to their file and line."""
    source, kind, argument, before = premise
    expression = table.expression(source)
    name = readable(expression)
    if kind == "same":
        other, verb = (before, "is no longer") if before != source else (now, "is now")
        return f"{name} {verb} the same object as {readable(table.expression(other))}"
    if kind == "tensor":
        return _tensor_change(name, before, now, is_argument=bool(_ARGUMENT.match(expression)))
    if kind in ("method", "protocol"):
        method = argument or next(n for n in {**before, **now} if before.get(n) != now.get(n))
        pins = (observed for where, other, _, observed in table.premises if (where, other) == (source, "is"))
        function = f"{without_digests(next(pins, name))}.{method}"
        return _code_changed(function, places.get(function, ""))
    if kind == "operator":
        return f"custom op {argument}: its schema, fake or backward changed"
    if kind == "behaviour":
        return f"{name.removeprefix('global ')}: code changed, or something that it calls or reads"
    if str(before).startswith(("function ", "code #")) and without_digests(before) == without_digests(now):
        function = before.split()[1] if before.startswith("function ") else name.removesuffix(".__code__")
        return _code_changed(function, places.get(function, ""))
    if kind in _SENTENCES:
        return _SENTENCES[kind](name, argument, before, now)
    if (owner := name.removesuffix("'s type")) != name:
        return f"{owner}: class {arrow(before, now)}"
    return f"{name}: {arrow(before, now)}"


def unreachable(table: Premises, premise: Sequence[Any], why: str) -> str:
    source, kind, argument, _ = premise
    if kind == "source":
        return f"the source of module {argument[0]} cannot be read"
    if kind == "machine":
        return f"this machine has no device {argument}"
    name = f"custom op {argument}" if kind == "operator" else readable(table.expression(source))
    is_gone = why.startswith(("KeyError", "AttributeError", "IndexError", "NameError"))
    return f"{name} no longer exists" if is_gone else f"{name} cannot be reached: {why}"


def changed_trait(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return next(trait for trait in {**before, **now} if before.get(trait) != now.get(trait))


def _tensor_change(name: str, before: dict[str, Any], now: dict[str, Any], *, is_argument: bool) -> str:
    trait = changed_trait(before, now)
    old, new = before[trait], now[trait]
    if trait == "placements":
        return _layout_change(name, old, new)
    if trait == "dispatch keys":
        return f"{name}: dispatch keys changed, as when a tensor is made under inference_mode or is a lazy view"
    if trait == "dtype":
        return f"{name}: dtype {arrow(old.removeprefix('torch.'), new.removeprefix('torch.'))}"
    if trait not in ("size", "stride"):
        return f"{name}: {trait} {arrow(old, new)}"
    if len(old) != len(new):
        return f"{name}: {trait} {dims(old)} → {dims(new)}"
    dim = next(dim for dim in range(len(old)) if old[dim] != new[dim])
    advice = "; declare it in dynamic_arg_dims" if trait == "size" else "; pass it in one layout, as by .contiguous()"
    is_advisable = is_argument and before["type"] != "Parameter" and None not in (old[dim], new[dim])
    return f"{name}: {trait}[{dim}] {extent(old[dim])} → {extent(new[dim])}{advice * is_advisable}"


def _layout_change(name: str, old: str, new: str) -> str:
    (old_placements, old_mesh), (new_placements, new_mesh) = split_layout(old), split_layout(new)
    if old_placements == new_placements:
        return f"{name}: placements {old_placements} on {old_mesh} → {new_mesh}"
    change = f"{name}: placements {arrow(old_placements or 'none', new_placements or 'none')}"
    return f"{change}, on {old_mesh} → {new_mesh}" if old_mesh and new_mesh and old_mesh != new_mesh else change


def _code_changed(function: str, place: str) -> str:
    return f"{short_name(function)} ({place}): code changed" if place else f"{short_name(function)}: code changed"


def _length(name: str, argument: Any, before: int, now: int) -> str:
    owner, _, table = name.rpartition(".")
    if table.endswith("_hooks") or table in ("_modules", "_parameters", "_buffers"):
        return f"{owner or 'self'}: {table.strip('_').replace('_', ' ')} {before} → {now}"
    return f"{name}: length {before} → {now}"


def _keys(name: str, argument: Any, before: str, now: str) -> str:
    owner, _, table = name.rpartition(".")
    if table in ("_modules", "_parameters", "_buffers"):
        return f"{owner or 'self'}: {table.strip('_')} {arrow(before, now)}"
    return f"{name}: keys {arrow(before, now)}"


def _contains(name: str, key: str, before: bool, now: bool) -> str:
    owner, _, table = name.rpartition(".")
    if table == "__dict__":
        return f"{owner or 'self'}.{key} is {'now' if now else 'no longer'} set on the instance"
    return f"{name}[{key!r}] was {'added' if now else 'removed'}"


def _has(name: str, attribute: str, before: bool, now: bool) -> str:
    return f"{name.removeprefix('global ')}.{attribute} was {'added' if now else 'removed'}"


def _attributes(name: str, argument: Any, before: list[str], now: list[str]) -> str:
    attribute = min(set(before) ^ set(now))
    return f"{_owner(name)}.{attribute} was {'added' if attribute in now else 'removed'}"


def _globals(name: str, argument: Any, before: list[str], now: list[str]) -> str:
    hiding = min(set(before) ^ set(now))
    return f"global {hiding} was {'added' if hiding in now else 'removed'}"


def _definitions(name: str, argument: Any, before: dict[str, str], now: dict[str, str]) -> str:
    if before.keys() != now.keys():
        return _attributes(name, argument, list(before), list(now))
    attribute = changed_trait(before, now)
    return f"{_owner(name)}.{attribute}: {arrow(before[attribute], now[attribute])}"


def _closure(name: str, method: str | None, before: str, now: str) -> str:
    return f"{_owner(name)}{f'.{method}' if method else ''}: a default or a value in its closure changed"


def _owner(name: str) -> str:
    return name.removeprefix("global ").replace("'s type", "")


def _patches(name: str, argument: Any, before: dict[str, str], now: dict[str, str]) -> str:
    patched = changed_trait(before, now)
    if patched in before and patched in now:
        return f"{patched}: the function patched over it changed"
    return f"{patched} is {'now' if patched in now else 'no longer'} patched"


def _secret(name: str, argument: Any, before: str, now: str) -> str:
    return f"{name}: {'value changed' if before.startswith('#') and now.startswith('#') else arrow(before, now)}"


_SENTENCES: dict[str, Callable[[str, Any, Any, Any], str]] = {
    "length": _length,
    "keys": _keys,
    "all keys": _keys,
    "globals": _globals,
    "contains": _contains,
    "attributes": _attributes,
    "definitions": _definitions,
    "shadows": _attributes,
    "namespace": _attributes,
    "closure": _closure,
    "context": lambda name, argument, before, now: f"{name.partition('.__closure__')[0]}: {arrow(before, now)}",
    "constant": lambda name, attribute, before, now: f"{_owner(name)}.{attribute}: {arrow(before, now)}",
    "patches": _patches,
    "python kernels": lambda name, _, before, now: f"the Python kernel of {changed_trait(before, now)} changed",
    "secret": _secret,
    "layout": lambda name, argument, before, now: _layout_change(name, before, now),
    "spec": lambda name, argument, before, now: _layout_change(name.removesuffix("._spec"), before, now),
    "hooks": lambda name, argument, before, now: f"{name}: its forward hooks changed",
    "holds": lambda name, argument, before, now: f"the condition {name} no longer holds",
    "has": _has,
    "offers": _has,
    "present": lambda name, argument, before, now: f"{name} is {'no longer' if now else 'now'} None",
    "hints": lambda name, argument, before, now: f"{name}: the bounds or hints of its marked dims changed",
    "source": lambda name, argument, before, now: f"the source of module {argument[0]} changed",
    "marks": lambda name, argument, before, now: f"{name}: other dims are marked dynamic or static",
    "storage": lambda name, argument, before, now: "inputs that the graph writes to share memory in another way",
    "registered": lambda name, argument, before, now: f"{name}: what is registered for it changed",
    "machine": lambda name, argument, before, now: factor_change(changed_trait(before, now), before, now, ""),
    "device": lambda name, argument, before, now: f"device {arrow(before, now)}",  # of older releases
}
