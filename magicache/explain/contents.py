"""Read the parts of a variant that are plain data. Its other blobs are code, and are never decoded here."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from magicache.errors import Damaged
from magicache.explain import spelling
from magicache.store.local import Local
from magicache.store.records import Table, Variant

_PLACEMENTS = ": placements"


@contextlib.contextmanager
def understood(*variants: Variant) -> Iterator[None]:
    """Raise Damaged if the block trips over what the store does not check: a record's details, or JSON in its blobs."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        names = " or ".join(variant.public_id[:8] for variant in variants)
        raise Damaged(f"variant {names} is damaged, or is not as this release writes it ({error!r})") from None


def premises_of(local: Local, variant: Variant) -> Table:
    table = _json_blob(local, variant, "premises")
    return Table(*(table.get(name, {}) for name in Table.__match_args__))


def aliases(table: Table) -> list[tuple[str, ...]]:
    """Return the name of each source that is the same object as an earlier one, with the name of that earlier one."""
    pairs = (pair for pair in zip(table.objects, table.firsts, strict=True) if pair[0] != pair[1])
    return [tuple(spelling.readable(table.expression(source)) for source in pair) for pair in pairs]


def graphs_of(local: Local, variant: Variant) -> dict[str, Any]:
    """Return the summaries `forward` and, if there is one, `backward`, each with its `nodes` and `collectives`."""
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
    """Return the placements and the mesh of each distributed tensor, by its name."""
    return {
        name.removesuffix(_PLACEMENTS): spelling.split_layout(text)
        for name, text in variant.factors.items()
        if name.endswith(_PLACEMENTS)
    }


def plain_factors(variant: Variant) -> dict[str, str]:
    """Return the factors of a variant, without the placements of its tensors."""
    return {name: text for name, text in variant.factors.items() if not name.endswith(_PLACEMENTS)}


def mode_of(variant: Variant) -> str:
    """Return AOT or JIT for a frame, and the kind of any other variant."""
    return variant.kind.upper() if variant.is_frame else variant.kind
