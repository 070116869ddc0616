"""`magicache verify`: check every byte and signature."""

import os
import sys
from typing import NamedTuple

import click

from magicache.cli import display, failures, selection
from magicache.errors import Damaged
from magicache.store import format, removal
from magicache.store.format import is_damage
from magicache.store.inventory import Inventory, take_inventory
from magicache.store.local import Local
from magicache.store.records import Variant

_MAX_LINES = 20


class _Problem(NamedTuple):
    record: str
    variant: Variant | None  # None if the record itself cannot be read
    text: str
    is_damage: bool


@click.command()
@click.option("--repair", is_flag=True, help="Remove what is damaged. It is compiled again when it is needed.")
@display.json_option
def verify(repair: bool, as_json: bool) -> None:
    """Check every byte and signature of the local store."""
    settings, local = selection.open_local(changing=repair)
    inventory = take_inventory(local, display.progress)
    # A blob that no record names is not read: nothing can load it.
    blobs = {sha256 for entry in inventory.entries for sha256 in entry.variant.blobs.values()}
    faults = {}
    for sha256 in display.progress(blobs, "Verifying"):
        if error := _check_blob(local, sha256):
            faults[sha256] = error
    problems = _find_problems(local, inventory, faults)
    removed = _repair(local, problems) if repair else set()
    left = [problem for problem in problems if problem.record not in removed]
    records, size = len(inventory.entries) + len(inventory.unreadable), inventory.size(inventory.entries)
    blobs &= inventory.blob_bytes.keys()
    if as_json:
        found = [_problem_as_json(problem) | {"removed": problem.record in removed} for problem in problems]
        counts = {"records": records, "blobs": len(blobs), "size": size}
        display.print_json(counts | {"signatures_checked": bool(settings.signing_keys), "problems": found})
    elif not records:
        display.line(f"Nothing is cached in {settings.dir}, so there is nothing to check.")
    else:
        checked = f"{display.count(records, 'record')} and {display.count(len(blobs), 'blob')}"
        how = "with their signatures" if settings.signing_keys else "without signatures, as no key is set"
        display.line(f"Checked {checked} ({display.size(size)}), {how}.")
        display.listing(list(map(_problem_as_text, problems)), _MAX_LINES, "; see --json")
        display.line(_conclusion(len(removed), left, repair), bold=True)
    sys.exit(failures.DAMAGED if left else 0)


def _check_blob(local: Local, sha256: str) -> Exception | None:
    try:
        local.check_blob(sha256)
    except (Damaged, OSError) as error:
        return error
    return None


def _find_problems(local: Local, inventory: Inventory, faults: dict[str, Exception]) -> list[_Problem]:
    problems = [_Problem(name, None, str(error), is_damage(error)) for name, error in inventory.unreadable.items()]
    for entry in inventory.entries:
        errors = {role: faults[sha256] for role, sha256 in entry.variant.blobs.items() if sha256 in faults}
        if errors and os.path.exists(local.folder.path(entry.name)):  # else it was evicted meanwhile
            role = max(errors, key=lambda role: is_damage(errors[role]))
            text = str(errors[role]).removeprefix(format.blob_name(entry.variant.blobs[role])).strip()
            problems.append(_Problem(entry.name, entry.variant, f"its `{role}` blob {text}", is_damage(errors[role])))
    return problems


def _repair(local: Local, problems: list[_Problem]) -> set[str]:
    """Remove the damaged records, with the blobs that only they need, and return the names of those that went."""
    records = {problem.record for problem in problems if problem.is_damage}
    return records - set(removal.of_records(local.folder, records).carry_out())


def _conclusion(removed: int, left: list[_Problem], repair: bool) -> str:
    damaged = sum(problem.is_damage for problem in left)
    parts = [f"Removed {display.count(removed, 'damaged record')}."] if removed else []
    if damaged and repair:
        parts.append(f"Could not remove {display.count(damaged, 'damaged record')}.")
    elif damaged:
        parts.append(f"Found {display.count(damaged, 'damaged record')}, which `magicache verify --repair` removes.")
    if others := len(left) - damaged:
        parts.append(
            f"{display.count(others, 'record')} cannot be used here, and may serve others: --repair removes none."
        )
    return " ".join(parts) or "All is sound."


def _problem_as_text(problem: _Problem) -> str:
    variant = problem.variant
    return f"{selection.short_id(variant)} ({variant.tag}): {problem.text}" if variant else problem.text


def _problem_as_json(problem: _Problem) -> dict[str, object]:
    variant = problem.variant
    return {
        "record": problem.record,
        "id": variant and variant.public_id,
        "tag": variant and variant.tag,
        "problem": problem.text,
        "damaged": problem.is_damage,
    }
