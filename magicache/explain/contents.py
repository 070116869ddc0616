"""The parts of a variant that are plain data. Its other blobs are code, and are never decoded here."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from magicache.errors import Damaged
from magicache.explain import spelling
from magicache.store.local import Local
from magicache.store.records import Table, Variant

_PLACEMENTS = ": placements"


@contextlib.contextmanager
def understood(*variants: Variant) -> Iterator[None]:
    """For a block that reads what the store does not check: a record's details, and the JSON in its blobs."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        names = " or ".join(variant.public_id[:8] for variant in variants)
        raise Damaged(f"variant {names} is damaged, or is not as this release writes it ({error!r})") from None


def premises_of(local: Local, variant: Variant) -> Table:
    table = _json_blob(local, variant, "premises")
    return Table(*(table.get(name, {}) for name in Table.__match_args__))


def aliases(table: Table) -> list[tuple[str, ...]]:
    """The name of each source that is one object with an earlier one, and the name of that."""
    pairs = (pair for pair in zip(table.objects, table.firsts, strict=True) if pair[0] != pair[1])
    return [tuple(spelling.readable(table.expression(source)) for source in pair) for pair in pairs]


def graphs_of(local: Local, variant: Variant) -> dict[str, Any]:
    """`forward` and `backward`, where there is one, each with its `nodes` and `collectives`."""
    return _json_blob(local, variant, "summary")


def _json_blob(local: Local, variant: Variant, role: str) -> dict[str, Any]:
    if role not in variant.blobs:
        return {}
    try:
        content = json.loads(local.blob(variant.blobs[role]))
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise Damaged(f"the {role} of variant {variant.public_id[:8]} is not what magicache writes")
    return content


def layouts_of(variant: Variant) -> dict[str, tuple[str, str]]:
    """The placements and the mesh of each distributed tensor, by its name."""
    return {
        name.removesuffix(_PLACEMENTS): spelling.split_layout(text)
        for name, text in variant.factors.items()
        if name.endswith(_PLACEMENTS)
    }


def plain_factors(variant: Variant) -> dict[str, str]:
    return {name: text for name, text in variant.factors.items() if not name.endswith(_PLACEMENTS)}


def mode_of(variant: Variant) -> str:
    return variant.kind.upper() if variant.kind in ("aot", "jit") else variant.kind


def signature(tensor: dict[str, Any]) -> str:
    """As in `float32[dynamic, 4] on cuda:0`."""
    text = f"{str(tensor.get('dtype')).removeprefix('torch.')}{spelling.dims(tensor.get('size', []))}"
    return text if tensor.get("device") in (None, "cpu") else f"{text} on {tensor['device']}"


def statement(table: Table, premise: Sequence[Any]) -> tuple[str, str]:
    """What a premise is about, and what it says of it."""
    source, kind, argument, observed = premise
    name = spelling.readable(table.expression(source))
    if kind == "tensor":
        traits = (signature(observed), "requires grad" * observed["requires_grad"], observed["placements"])
        return name, ", ".join(
            filter(None, (observed["type"], *traits, f"strides {spelling.dims(observed['stride'])}"))
        )
    if kind in ("has", "contains"):
        return name, f"{'has' if observed else 'lacks'} {argument!r}"
    if kind == "method":
        return f"{name}.{argument}", observed
    if kind == "source":
        return f"module {argument[0]}", "its source, but for comments and layout"
    if kind in ("machine", "host", "ranks"):
        return f"machine, for {argument}" if kind == "machine" else kind, ", ".join(
            f"{trait} {value}" for trait, value in observed.items()
        )
    if kind in ("operator", "device"):
        return f"{kind} {argument}", observed
    if kind in ("python kernels", "patches"):
        return f"{kind} for torch's ops", ", ".join(observed) or "none"
    if kind == "protocol":
        return name, f"the code of {', '.join(observed) or 'no special method'}"
    if kind == "marks":
        return name, f"dims marked within {argument}" if argument else "no dim is marked dynamic or static"
    if kind == "holds":
        return name, "holds"
    is_value = kind in ("is", "equals", "described", "function", "instance", "code")
    return name, str(observed) if is_value else f"{kind} {observed}"
