"""The reason for each way in which a stored variant can differ from a call, or from another variant."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from magicache.explain.reasons import Code, Reason
from magicache.explain.spelling import dims, extent, readable, short_name, split_layout, without_digests
from magicache.store.records import Missing, Table

# A new Python changes the code's fingerprint too, and a new mesh the process groups: name the root first.
_FIRST_FACTORS = ("format", "python", "torch", "cpu", "C libraries", "rank")
_LAST_FACTORS = ("process groups",)
_FOLLOWERS = ("autocast defaults", "dispatch keys")  # of the state: other switches move these
_GLOBAL_HOOKS = ("forward pre-hooks", "forward hooks", "backward pre-hooks", "backward hooks")
_ARGUMENT = re.compile(r"L\['(?!self'|_magicache_)")
_MEMBERS = ("_modules", "_parameters", "_buffers")
# Cause -> factors, kinds of premise and traits of a tensor. Any other factor is `config`, and any other kind `value`.
_OF_CAUSE = {
    "code": "code,function,source,registered,context,globals,method,protocol,patches,overrides,inductor rules",
    "structure": "length,keys,hooks,has,contains,all keys,attributes,namespace,offers,definitions",
    "shape": "holds,marks,hints,size,stride",
    "placements": "spec,layout,placements",
    "aliasing": "storage,same,offsets",
    "ranks": "rank,ranks,groups,all groups,process groups",
    "software": "format,torch,python,Triton,GPU toolkit",
    "machine": "machine,host,current device,gpu index,cpu,C libraries,num_threads",
    "state": "state",
    "tensor": "tensor",
}
_CAUSES = {name: cause for cause, names in _OF_CAUSE.items() for name in names.split(",")}
# Kinds of premise that hold only a hash -> what that is of.
_HASH_OF = {
    "closure": "a default or a value in its closure",
    "hooks": "its forward hooks",
    "weights": "the values that freezing put into the code",
    "hints": "the bounds or hints of its marked dims",
    "registered": "what is registered for it",
    "definition": "its code or contents",
}


def changed_names(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def of_factors(before: Mapping[str, str], now: Mapping[str, str], place: str) -> list[Reason]:
    """One for each factor that differs, the likeliest root cause first. `place` is the frame's file and line."""
    order = {name: rank for rank, name in enumerate(_FIRST_FACTORS, -len(_FIRST_FACTORS))}
    names = sorted(changed_names(before, now), key=lambda name: order.get(name, name in _LAST_FACTORS))
    return [_of_factor(name, before, now, place) for name in names]


def _of_factor(name: str, before: Mapping[str, str], now: Mapping[str, str], place: str) -> Reason:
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
                return Code.OTHER_COMMIT(cause, name=f"torch {old}", **_change(commit[:8], new_commit[:8]))
        case "num_threads":
            return Code.THREADS(cause, **_change(old, new))
        case "python":
            name, old, new = "Python", old.removeprefix("cpython "), new.removeprefix("cpython ")
        case "cpu" if without_digests(old) == without_digests(new):
            return Code.OTHER_CPU(cause)
    if name.endswith(": placements"):
        return _of_layout(name.removesuffix(": placements"), before.get(name, ""), now.get(name, ""))
    if old.startswith("#") and new.startswith("#"):
        return Code.HIDDEN(cause, name=name, trait="value" if name.startswith("$") else "code or state")
    return Code.FACTOR(cause, name=name, **_change(old, new))


def of_state(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Reason]:
    """Of the thread's state. inference_mode comes first, as it moves grad_mode with it."""
    names = [name for name in changed_names(before, now) if name not in _FOLLOWERS] or changed_names(before, now)
    reasons = []
    for name in sorted(names, key=lambda name: name != "inference_mode"):
        old, new = before.get(name, "unset"), now.get(name, "unset")
        if name == "global module hooks" and isinstance(old, list) and isinstance(new, list):
            counts = zip(_GLOBAL_HOOKS, old, new, strict=False)
            reasons += [
                Code.TRAIT("state", name=name, trait=hooks, **_change(a, b)) for hooks, a, b in counts if a != b
            ]
        else:
            change = {} if name in _FOLLOWERS else _change(state_value(name, old), state_value(name, new))
            reasons.append(Code.VALUE("state", name=name, **change))
    return reasons


def state_value(name: str, value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    text = ", ".join(map(str, value)) or ("off" if name == "autocast" else "none")
    return re.sub(r"device type ([01])\b", lambda match: ("cpu", "cuda")[int(match[1])], text)


def of_premise(table: Table, premise: Sequence[Any], now: Any, places: Mapping[str, str]) -> Reason:
    """`now` is what was found in place of the premise's observation. `places` has each traced function's line."""
    source, kind, argument, before = premise
    if kind == "state":
        return of_state(before, now)[0]
    expression, cause = table.expression(source), _CAUSES.get(kind, "value")
    name = readable(expression)
    if isinstance(now, Missing):
        return _unreachable(name, kind, argument, now.error)._replace(cause=cause)
    if kind == "tensor":
        return _of_tensor(name, before, now, is_argument=bool(_ARGUMENT.match(expression)))
    if kind == "same":
        trait = f"the same object as {readable(table.expression(now if before == source else before))}"
        return (Code.IS_NOW if before == source else Code.IS_NO_LONGER)(cause, name=name, trait=trait)
    is_code, function = str(before).startswith(("function ", "code #")), ""
    if kind in ("method", "protocol"):
        cls = next((seen for where, other, _, seen in table.premises if (where, other) == (source, "is")), name)
        function = f"{without_digests(cls)}.{argument or changed_names(before, now)[0]}"
    elif is_code and without_digests(before) == without_digests(now):
        function = before.split()[1] if before.startswith("function ") else name.removesuffix(".__code__")
    if function:
        return Code.CODE("code", name=short_name(function), place=places.get(function, ""))
    cause = "structure" if kind == "is" and table.sources[source][0] == "type({0})" else cause
    return _of_kind(name, kind, argument, before, now)._replace(cause="code" if is_code else cause)


def _of_kind(name: str, kind: str, argument: Any, before: Any, now: Any) -> Reason:
    owner = name.removeprefix("global ").replace("'s type", "")
    module, _, table = name.rpartition(".")
    match kind:
        case "length" | "keys" | "all keys" if table in _MEMBERS or (kind == "length" and table.endswith("_hooks")):
            return Code.TRAIT(name=module or "self", trait=table.strip("_").replace("_", " "), **_change(before, now))
        case "length" | "keys" | "all keys":
            return Code.TRAIT(name=name, trait=kind.removeprefix("all "), **_change(before, now))
        case "contains" if table == "__dict__":
            name = f"{module or 'self'}.{argument}"
            return (Code.IS_NOW if now else Code.IS_NO_LONGER)(name=name, trait="set on the instance")
        case "contains":
            return (Code.ADDED if now else Code.REMOVED)(name=f"{name}[{argument!r}]")
        case "has" | "offers":
            return (Code.ADDED if now else Code.REMOVED)(name=f"{name.removeprefix('global ')}.{argument}")
        case "definitions" if before.keys() == now.keys():
            attribute = changed_names(before, now)[0]
            return Code.VALUE(name=f"{owner}.{attribute}", **_change(before[attribute], now[attribute]))
        case "attributes" | "definitions" | "shadows" | "namespace" | "globals":
            attribute = min(set(before) ^ set(now))
            name = f"global {attribute}" if kind == "globals" else f"{owner}.{attribute}"
            return (Code.ADDED if attribute in now else Code.REMOVED)(name=name)
        case "patches":
            if (patched := changed_names(before, now)[0]).endswith(".py") or "." not in patched:
                return Code.HIDDEN(name=patched, trait="its source")
            was, is_now = (str(found.get(patched)).startswith("patched") for found in (before, now))
            if was and is_now:
                return Code.HIDDEN(name=patched, trait="the function patched over it")
            return (Code.IS_NO_LONGER if was or patched not in now else Code.IS_NOW)(name=patched, trait="patched")
        case "present":
            return (Code.IS_NO_LONGER if now else Code.IS_NOW)(name=name, trait="None")
        case "secret" | "read" if before.startswith("#") and now.startswith("#"):
            return Code.HIDDEN(name=name, trait="value")
        case "layout" | "spec":
            return _of_layout(name.removesuffix("._spec"), before, now)
        case "ranks" if before["rank"] != now["rank"]:
            return Code.NEW_RANK(rank=now["rank"])
        case "gpu index":
            return Code.FACTOR(name="the current GPU, whose index it uses:", **_change(before, now))
        case "machine" | "host" | "ranks" | "groups" | "all groups" | "inductor rules":
            return _of_factor(changed_names(before, now)[0], before, now, "")
        case "offsets":
            return Code.TRAIT(name="its inputs", trait="storage_offset()", **_change(before, now))
        case "overrides":
            return Code.PYTHON_KERNEL(name=changed_names(before, now)[0])
        case "source":
            return Code.SOURCE(name=argument[0])
        case "holds" | "marks" | "storage":
            return {"holds": Code.CONDITION, "marks": Code.MARKS, "storage": Code.SHARED_MEMORY}[kind](name=name)
        case "device":  # of the first release
            return Code.FACTOR(name=kind, **_change(before, now))
        case "context":
            name = name.partition(".__closure__")[0]
        case "constant" | "closure":
            name = f"{owner}.{argument}" if argument else owner
    if kind in _HASH_OF:
        return Code.HIDDEN(name=name, trait=_HASH_OF[kind])
    if name.endswith("'s type"):
        return Code.TRAIT(name=name.removesuffix("'s type"), trait="class", **_change(before, now))
    return Code.VALUE(name=name, **_change(before, now))


def _unreachable(name: str, kind: str, argument: Any, error: Exception) -> Reason:
    if kind in ("source", "machine"):
        return Code.NO_SOURCE(name=argument[0]) if kind == "source" else Code.NO_DEVICE(name=argument)
    if isinstance(error, LookupError | AttributeError | NameError):
        return Code.GONE(name=name)
    return Code.UNREACHABLE(name=name, error=f"{type(error).__name__}: {error}")


def _of_tensor(name: str, before: dict[str, Any], now: dict[str, Any], *, is_argument: bool) -> Reason:
    trait = changed_names(before, now)[0]
    old, new, cause = before[trait], now[trait], _CAUSES.get(trait, "tensor")
    if trait == "placements":
        return _of_layout(name, old, new)
    if trait == "dispatch keys":
        return Code.DISPATCH_KEYS(cause, name=name)
    if trait not in ("size", "stride"):
        return Code.TRAIT(
            cause, name=name, trait=trait, **_change(*(str(v).removeprefix("torch.") for v in (old, new)))
        )
    if len(old) != len(new):
        return Code.TRAIT(cause, name=name, trait=trait, **_change(dims(old), dims(new)))
    dim = next(dim for dim in range(len(old)) if old[dim] != new[dim])
    is_advisable = is_argument and before["type"] != "Parameter" and None not in (old[dim], new[dim])
    code = Code.TRAIT if not is_advisable else Code.ARGUMENT_SIZE if trait == "size" else Code.ARGUMENT_STRIDE
    return code(cause, name=name, trait=f"{trait}[{dim}]", dim=dim, **_change(extent(old[dim]), extent(new[dim])))


def _of_layout(name: str, before: str, now: str) -> Reason:
    (old, old_mesh), (new, new_mesh) = split_layout(before), split_layout(now)
    if old == new:
        return Code.MESH("placements", name=name, placements=old, before=old_mesh, now=new_mesh)
    change = _change(old or "none", new or "none")
    if old_mesh and new_mesh and old_mesh != new_mesh:
        return Code.PLACEMENTS_AND_MESH("placements", name=name, **change, mesh_before=old_mesh, mesh_now=new_mesh)
    return Code.PLACEMENTS("placements", name=name, **change)


def _change(before: object, now: object) -> dict[str, Any]:
    """The fields of a change. Of a value that is stored only as a hash, they can say no more than `set`."""
    old, new = (without_digests(value).replace("<locals>.", "") or "set" for value in (before, now))
    return {"before": old, "now": new}
