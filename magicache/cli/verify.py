"""`magicache verify`: check every byte and signature."""

import sys

import click

from magicache.cli import display, failures, selection
from magicache.config import Settings
from magicache.store import removal
from magicache.store.audit import Audit, Finding, audit
from magicache.store.local import Local

_MOST_LINES = 20


@click.command()
@click.option("--repair", is_flag=True, help="Remove what is damaged. It is compiled again when it is needed.")
@display.json_option
def verify(repair: bool, as_json: bool) -> None:
    """Check every byte and signature of the local store."""
    settings = Settings.from_environment()
    if repair:
        selection.require_writable(settings)
    local = Local(settings)
    result = audit(local, display.progress)
    removed = _repair(local, result) if repair else set()
    left = [finding for finding in result.findings if finding.name not in removed]
    if as_json:
        display.print_json(
            {
                "records": result.records,
                "blobs": result.blobs,
                "size": result.size,
                "signatures_checked": bool(settings.signing_keys),
                "problems": [_data(finding) | {"removed": finding.name in removed} for finding in result.findings],
            }
        )
    elif not result.records:
        display.line(f"Nothing is cached in {settings.dir}, so there is nothing to check.")
    else:
        checked = f"{display.count(result.records, 'record')} and {display.count(result.blobs, 'blob')}"
        how = "with their signatures" if settings.signing_keys else "without signatures, as no key is set"
        display.line(f"Checked {checked} ({display.size(result.size)}), {how}.")
        display.listing(list(map(_line, result.findings)), _MOST_LINES, "; see --json")
        display.line(_conclusion(len(removed), left, repair), bold=True)
    sys.exit(failures.DAMAGED if left else 0)


def _repair(local: Local, result: Audit) -> set[str]:
    names = {finding.name for finding in result.findings if finding.is_damaged}
    files = removal.of_records(local.folder, names).files | result.damaged_blobs
    return names - set(removal.Removal(local.folder, files).carry_out())


def _conclusion(removed: int, left: list[Finding], repair: bool) -> str:
    damaged = sum(finding.is_damaged for finding in left)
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


def _line(finding: Finding) -> str:
    variant = finding.variant
    return f"{selection.short_id(variant)} ({variant.tag}): {finding.problem}" if variant else finding.problem


def _data(finding: Finding) -> dict[str, object]:
    variant = finding.variant
    return {
        "record": finding.name,
        "id": variant and variant.public_id,
        "tag": variant and variant.tag,
        "problem": finding.problem,
        "damaged": finding.is_damaged,
    }
