"""The ways to put a change into words. `wordings.py` says which one each kind of premise takes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from magicache.explain.reasons import Code, Reason
from magicache.explain.spelling import dims, extent, readable, short_name, signature, split_layout, without_digests
from magicache.store.records import MARKED, ROOT, Table

_FOLLOWERS = ("autocast defaults", "dispatch keys")  # parts of the thread's state that change along with others
_GLOBAL_HOOKS = ("forward pre-hooks", "forward hooks", "backward pre-hooks", "backward hooks")
_ARGUMENT = re.compile(r"L\['(?!self'|_magicache_)")
_KEY = r"'[^']*'|text #[0-9a-f]+"  # in the fingerprint of a list of keys
_MEMBERS = ("_modules", "_parameters", "_buffers")
_ASKED_OF_FIXED = (*(f"{{0}}.{table}" for table in _MEMBERS), "is_misaligned({0})")
# Any other factor has the cause `config`.
_FACTORS_BY_CAUSE = {
    "code": ("code",),
    "ranks": ("rank",),
    "software": ("format", "torch", "python", "Triton", "GPU toolkit", "cuDNN", "ptxas", "libdevice"),
    "machine": ("current device", "cpu", "C libraries", "num_threads"),
}
_CAUSES = {name: cause for cause, names in _FACTORS_BY_CAUSE.items() for name in names}


class Change(NamedTuple):
    """A premise, and what was found in place of its observation."""

    table: Table
    source: int
    name: str  # of the source, as a user would spell it
    argument: Any
    before: Any
    now: Any
    places: Mapping[str, str]  # the file and line of each traced function


def changed_names(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def first_changed(change: Change) -> str:
    return changed_names(change.before, change.now)[0]


def _fields(before: object, now: object) -> dict[str, Any]:
    """Return the fields `before` and `now` of a reason. For a value that is stored only as a hash, they say `set`."""
    old, new = (without_digests(value).replace("<locals>.", "") or "set" for value in (before, now))
    return {"before": old, "now": new}


def _owner(change: Change) -> str:
    return change.name.removeprefix("global ").replace("'s type", "")


def member(change: Change) -> Change:
    """Return the change, named after the attribute that the premise's argument names."""
    return change._replace(name=f"{_owner(change)}.{change.argument}" if change.argument else _owner(change))


def of_value(change: Change) -> Reason:
    is_type = change.source != ROOT and change.table.sources[change.source][0] == "type({0})"
    reason = _of_fingerprint(change)
    return reason._replace(cause="structure") if is_type else reason


def _of_fingerprint(change: Change) -> Reason:
    name, before, now = change.name, str(change.before), str(change.now)
    old, _, old_marks = before.partition(MARKED)
    new, _, new_marks = now.partition(MARKED)
    if old == new and old_marks != new_marks:
        code = Code.IS_NOW if new_marks else Code.IS_NO_LONGER
        return code("code", name=name, trait=f"marked with {new_marks or old_marks}")
    is_code = before.startswith(("function ", "code #"))
    if is_code and without_digests(before) == without_digests(now):
        return _of_code(change, before.split()[1] if before.startswith("function ") else name.removesuffix(".__code__"))
    if before.startswith("#") and now.startswith("#"):
        return of_hash(change, "value")
    if name.endswith("'s type"):
        return of_trait(change._replace(name=name.removesuffix("'s type")), "class")
    return Code.VALUE("code" if is_code else "", name=name, **_fields(before, now))


def of_trait(change: Change, trait: str) -> Reason:
    return Code.TRAIT(name=change.name, trait=trait, **_fields(change.before, change.now))


def of_hash(change: Change, what: str) -> Reason:
    """Explain a change in `what`, of which only a hash is stored."""
    return Code.HIDDEN(name=change.name, trait=what)


def of_none(change: Change) -> Reason:
    return (Code.IS_NO_LONGER if change.now else Code.IS_NOW)(name=change.name, trait="None")


def of_sameness(change: Change) -> Reason:
    """Explain that two sources have become one object, or have ceased to be."""
    was_first = change.before == change.source
    trait = f"the same object as {readable(change.table.expression(change.now if was_first else change.before))}"
    return (Code.IS_NOW if was_first else Code.IS_NO_LONGER)(name=change.name, trait=trait)


def _of_code(change: Change, function: str) -> Reason:
    return Code.CODE("code", name=short_name(function), place=change.places.get(function, ""))


def of_method(change: Change) -> Reason:
    """Explain that a method's code changed. The name of its class comes from the first premise of the same source."""
    first = next(observed for source, _, _, observed in change.table.premises if source == change.source)
    return _of_code(change, f"{without_digests(first)}.{change.argument or first_changed(change)}")


def of_members(change: Change, trait: str) -> Reason:
    """Explain a change in a container's length or keys.

    A module's table of members or hooks is named in plain words.
    """
    module, _, table = change.name.rpartition(".")
    if trait == "keys" and (reason := _of_keys(change, module or "self" if table in _MEMBERS else "")):
        return reason
    if table in _MEMBERS or (trait == "length" and table.endswith("_hooks")):
        return of_trait(change._replace(name=module or "self"), table.strip("_").replace("_", " "))
    return of_trait(change, trait)


def _of_keys(change: Change, module: str) -> Reason | None:
    """Name the keys that were added or else removed, as members of `module` if that is given."""
    before, now = (re.findall(_KEY, str(keys)) for keys in (change.before, change.now))
    added, removed = [key for key in now if key not in before], [key for key in before if key not in now]
    if bool(added) == bool(removed) or "items #" in f"{change.before}{change.now}":  # a long list is only a hash
        return None
    keys = [without_digests(key) for key in added or removed]
    first = f"{module}.{keys[0][1:-1]}".removeprefix("self.") if module else f"{change.name}[{keys[0]}]"
    more = f", with {len(keys) - 1} more," if len(keys) > 1 else ""
    return (Code.ADDED if added else Code.REMOVED)(name=first + more)


def of_key(change: Change) -> Reason:
    module, _, table = change.name.rpartition(".")
    if table == "__dict__":
        name = f"{module or 'self'}.{change.argument}"
        return (Code.IS_NOW if change.now else Code.IS_NO_LONGER)(name=name, trait="set on the instance")
    return (Code.ADDED if change.now else Code.REMOVED)(name=f"{change.name}[{change.argument!r}]")


def of_attribute(change: Change) -> Reason:
    return (Code.ADDED if change.now else Code.REMOVED)(name=f"{change.name.removeprefix('global ')}.{change.argument}")


def of_names(change: Change, prefix: str = "") -> Reason:
    """Explain a change in a list of names, or in a dict that says what each name stands for."""
    before, now, prefix = change.before, change.now, prefix or f"{_owner(change)}."
    if names := set(before) ^ set(now):
        return (Code.ADDED if min(names) in now else Code.REMOVED)(name=prefix + min(names))
    name = first_changed(change)
    return Code.VALUE(name=prefix + name, **_fields(before[name], now[name]))


def of_patch(change: Change) -> Reason:
    """Explain that a function or a file of a library was patched or edited, or is back as released."""
    name = first_changed(change)
    if name.endswith(".py") or "." not in name:
        return Code.HIDDEN(name=name, trait="its source")
    if name.endswith(".*"):
        return Code.HIDDEN(name=name.removesuffix(".*"), trait="a default argument of one of its functions")
    was, is_now = (str(found.get(name)).startswith("patched") for found in (change.before, change.now))
    if was and is_now:
        return Code.HIDDEN(name=name, trait="the function patched over it")
    return (Code.IS_NO_LONGER if was or name not in change.now else Code.IS_NOW)(name=name, trait="patched")


def of_setting(change: Change) -> Reason:
    return of_factor(first_changed(change), change.before, change.now, "")._replace(cause="")


def of_ranks(change: Change) -> Reason:
    is_other_rank = change.before.get("rank") != change.now.get("rank")
    return Code.NEW_RANK(rank=change.now["rank"]) if is_other_rank else of_setting(change)


def of_rank(change: Change) -> Reason:
    return Code.OTHER_RANK("new", name=_asked_of_rank(*change.argument), **_fields(change.before, change.now))


def rank_statement(change: Change) -> tuple[str, str]:
    return _asked_of_rank(*change.argument), str(change.before)


def _asked_of_rank(group: str, size: int | None) -> str:
    return f"its rank in the {group}" if size is None else f"its shard of {size} rows in the {group}"


def of_gpu_index(change: Change) -> Reason:
    return Code.FACTOR(name="the current GPU, whose index it uses:", **_fields(change.before, change.now))


def of_tensor(change: Change) -> Reason:
    """Explain the first trait in which a tensor differs. For a size, the message says if it can be made dynamic."""
    name, trait = change.name, first_changed(change)
    old, new = change.before[trait], change.now[trait]
    if trait == "placements":
        return of_layout(name, old, new)
    if trait == "dispatch keys":
        return Code.DISPATCH_KEYS(name=name)
    if trait not in ("size", "stride"):
        return Code.TRAIT(name=name, trait=trait, **_fields(*(str(v).removeprefix("torch.") for v in (old, new))))
    if len(old) != len(new):
        return Code.TRAIT("shape", name=name, trait=trait, **_fields(dims(old), dims(new)))
    dim = next(dim for dim in range(len(old)) if old[dim] != new[dim])
    if change.before["type"] == "Parameter" or None in (old[dim], new[dim]):
        code = Code.TRAIT
    elif _has_fixed_size(change.table, change.source):
        code = Code.HELD_SIZE if trait == "size" else Code.TRAIT
    elif trait == "size" and min(old[dim], new[dim]) <= 1:
        code = Code.SMALL_SIZE
    elif _ARGUMENT.match(change.table.expression(change.source)):
        code = Code.ARGUMENT_SIZE if trait == "size" else Code.ARGUMENT_STRIDE
    else:
        code = Code.TRAIT
    return code("shape", name=name, trait=f"{trait}[{dim}]", dim=dim, **_fields(extent(old[dim]), extent(new[dim])))


def _has_fixed_size(table: Table, source: int) -> bool:
    """Say whether a tensor belongs to a module, or its address is marked static. A KV cache is usually one of these."""
    fixed = {parent for template, parent in table.sources if template in _ASKED_OF_FIXED}
    while source != ROOT and source not in fixed:
        source = table.sources[source][1]
    return source != ROOT


def of_layout(name: str, before: str, now: str) -> Reason:
    name = name.removesuffix("._spec")
    (old, old_mesh), (new, new_mesh) = split_layout(before), split_layout(now)
    if old == new:
        return Code.MESH("placements", name=name, placements=old, before=old_mesh, now=new_mesh)
    change = _fields(old or "none", new or "none")
    if old_mesh and new_mesh and old_mesh != new_mesh:
        return Code.PLACEMENTS_AND_MESH("placements", name=name, **change, mesh_before=old_mesh, mesh_now=new_mesh)
    return Code.PLACEMENTS("placements", name=name, **change)


def of_factor(name: str, before: Mapping[str, str], now: Mapping[str, str], place: str) -> Reason:
    """Explain a change in one factor of the key. `place` is the frame's file and line."""
    old, new = before.get(name, "unset"), now.get(name, "unset")
    cause = _CAUSES.get(name, "machine" if name.startswith("device") else "config")
    match name:
        case "code":
            return Code.CODE(cause, name=short_name(now.get("frame", "the function")), place=place)
        case "format":
            return Code.OTHER_RELEASE(cause)
        case "torch":
            (old, _, commit), (new, _, new_commit) = old.partition(" "), new.partition(" ")
            if old == new:
                return Code.OTHER_COMMIT(cause, name=f"torch {old}", **_fields(commit[:8], new_commit[:8]))
        case "num_threads":
            return Code.THREADS(cause, **_fields(old, new))
        case "python":
            name, old, new = "Python", old.removeprefix("cpython "), new.removeprefix("cpython ")
        case "cpu" if without_digests(old) == without_digests(new):
            return Code.OTHER_CPU(cause)
    if name.endswith(": placements"):
        return of_layout(name.removesuffix(": placements"), before.get(name, ""), now.get(name, ""))
    if old.startswith("#") and new.startswith("#"):
        return Code.HIDDEN(cause, name=name, trait="value" if name.startswith("$") else "code or state")
    return Code.FACTOR(cause, name=name, **_fields(old, new))


def of_state(before: Mapping[str, object], now: Mapping[str, object]) -> list[Reason]:
    """Explain each change in the thread's state. inference_mode comes first, as it changes grad_mode with it."""
    names = [name for name in changed_names(before, now) if name not in _FOLLOWERS] or changed_names(before, now)
    reasons = []
    for name in sorted(names, key=lambda name: name != "inference_mode"):
        old, new = before.get(name, "unset"), now.get(name, "unset")
        if name == "global module hooks" and isinstance(old, list) and isinstance(new, list):
            counts = zip(_GLOBAL_HOOKS, old, new, strict=False)
            reasons += [
                Code.TRAIT("state", name=name, trait=hooks, **_fields(a, b)) for hooks, a, b in counts if a != b
            ]
        else:
            change = {} if name in _FOLLOWERS else _fields(state_value(name, old), state_value(name, new))
            reasons.append(Code.VALUE("state", name=name, **change))
    return reasons


# These say what a premise requires, for `magicache show`.


def state_value(name: str, value: object) -> str:
    if not isinstance(value, list):
        return str(value)
    text = ", ".join(map(str, value)) or ("off" if name == "autocast" else "none")
    return re.sub(r"device type ([01])\b", lambda match: ("cpu", "cuda")[int(match[1])], text)


def presence(change: Change) -> tuple[str, str]:
    return change.name, f"{'has' if change.before else 'lacks'} {change.argument!r}"


def tensor(change: Change) -> tuple[str, str]:
    seen = change.before
    traits = (seen["type"], signature(seen), seen["requires_grad"] and "requires grad", seen["placements"])
    return change.name, ", ".join([*filter(None, traits), f"strides {dims(seen['stride'])}"])


def listed(traits: Mapping[str, object]) -> str:
    return ", ".join(f"{trait} {value}" for trait, value in traits.items())


def patched(found: Mapping[str, str]) -> str:
    """Say in words which functions of a library are patched or edited."""
    names = [name for name, text in found.items() if text.startswith(("patched", "edited"))]
    return f"as released, but for {', '.join(names)}" if names else "as released"
