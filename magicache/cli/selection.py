"""Open the store, and find the variants that a person means by an ID, a tag or a filter."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import click

from magicache.cli import display, failures
from magicache.config import Settings, parse_duration, parse_size
from magicache.policy import Policy
from magicache.store.entries import Entry
from magicache.store.inventory import Inventory, indexed_inventory
from magicache.store.local import Local
from magicache.store.records import Variant

Library = tuple[str, str]  # the name of a package, and a pattern for its version


@dataclass(frozen=True)
class View:
    """The contents of the local store or the remote, as one verb sees them."""

    settings: Settings
    local: Local
    inventory: Inventory
    where: str  # the folder, or the remote

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """All that was compiled, which leaves out the records of calls."""
        return [entry for entry in self.inventory.entries if not entry.is_calls]

    def empty_message(self) -> str:
        hint = " Set MAGICACHE_DIR to look elsewhere." if self.where == self.settings.dir else ""
        return f"Nothing is cached in {self.where} yet.{hint}"

    def require_entries(self) -> None:
        if not self.inventory.entries:
            raise failures.Failure(self.empty_message(), failures.NOT_FOUND)

    def named(self, names: Sequence[str]) -> list[Entry]:
        """Return the entries that match any of `names`, or all entries if no name is given."""
        found = {id(entry): entry for name in names for entry in self._matching(name)}
        return list(found.values()) if names else self.entries

    def with_graphs(self, names: Sequence[str], torch: str | None) -> Inventory:
        """Return the entries that match, with their recorded calls and the graphs that are needed to serve them."""
        chosen = filtered(self.named(names), torch=torch)
        tags = {entry.tag for entry in chosen}
        is_all = not names and torch is None
        chosen += [entry for entry in self.inventory.entries if entry.is_calls and (is_all or entry.tag in tags)]
        return replace(self.inventory, entries=self.inventory.with_graphs(chosen))

    def single(self, name: str) -> Entry:
        """Return the entry with this ID, or the latest frame with this tag."""
        return max(self._matching(name), key=lambda entry: (entry.is_frame, entry.created))

    def _matching(self, name: str) -> list[Entry]:
        """Match the name as a tag, or else as the prefix of one ID, or else as a pattern of tags."""
        self.require_entries()
        if found := [entry for entry in self.entries if entry.tag == name]:
            return found
        if re.fullmatch(r"[0-9a-f]+", prefix := name.lower()):
            found = [entry for entry in self.entries if entry.public_id.startswith(prefix)]
            if len(found) > 1:
                some = ", ".join(f"{entry.public_id[:12]} ({entry.tag})" for entry in found[:3])
                raise failures.Failure(f"{name} matches {len(found)} variants, such as {some}", failures.NOT_FOUND)
        found = found or [entry for entry in self.entries if fnmatchcase(entry.tag, name)]
        if not found:
            raise failures.Failure(
                f"no tag or ID in {self.where} matches {name!r}; {self._suggestion(name)}", failures.NOT_FOUND
            )
        return found

    def _suggestion(self, name: str) -> str:
        import difflib

        tags = sorted({entry.tag for entry in self.entries})
        close = [tag for tag in tags if name and name.lower() in tag.lower()]
        close = close or difflib.get_close_matches(name, tags, 1)
        return f"did you mean {close[0]}?" if close else "`magicache ls --variants` lists them"


def open_local(*, changing: bool = False) -> tuple[Settings, Local]:
    """Open the local store. A verb that is `changing` it is refused in read-only mode."""
    settings = Settings.from_environment()
    if changing and not Policy.of(settings).may_write:
        raise failures.Failure("nothing is changed while MAGICACHE_MODE is readonly", failures.USAGE)
    local = Local(settings)
    local.check_trust()
    return settings, local


def open_view(*, remote: bool = False, changing: bool = False, quick: bool = False) -> View:
    """List the local store or the remote, and warn of records that cannot be used.

    `indexed_inventory` says what a `quick` view lacks.
    """
    settings, local = open_local(changing=changing)
    if remote:
        from magicache.store.remote.direct import DirectRemote

        tier = DirectRemote(settings)
        view = View(settings, local, tier.inventory(display.progress), tier.name)
    else:
        view = View(settings, local, indexed_inventory(local, display.progress, quick=quick), settings.dir)
    if unreadable := list(view.inventory.unreadable.values()):
        hint = "" if remote else "; see `magicache verify`"
        message = f"Left out {display.count(len(unreadable), 'unusable record')}: {unreadable[0]}{hint}"
        click.echo(display.plain(message), err=True)
    return view


def short_id(variant: Variant | Entry) -> str:
    return variant.public_id[:8]


def filtered(
    entries: Iterable[Entry],
    *,
    torch: str | None = None,
    library: Library | None = None,
    older_than: float | None = None,
) -> list[Entry]:
    """Keep the entries that match the filters."""
    if torch is not None:
        entries = (entry for entry in entries if _is_version(entry.torch, torch))
    if library is not None:
        entries = (entry for entry in entries if _has_run(entry, library))
    if older_than is not None:
        entries = (entry for entry in entries if time.time() - entry.last_used > older_than)
    return list(entries)


def _is_version(version: str, wanted: str) -> bool:
    """Say whether a version is the wanted one. `2.13` matches 2.13.0+cpu, and `2.1` does not."""
    return bool(version) and (fnmatchcase(version, wanted) or fnmatchcase(version, f"{wanted}[!0-9]*"))


def _has_run(entry: Entry, library: Library) -> bool:
    versions = dict(line.lower().split(" ", 1) for line in entry.libraries.splitlines()) | {"torch": entry.torch}
    return _is_version(versions.get(library[0], ""), library[1])


def _parse_library(text: str) -> Library:
    if not (found := re.fullmatch(r"([a-z][\w.-]*)(?:(?:\s*(?:==?|@)\s*|\s+)v?([\d*][\w.*+!-]*))?", text.lower())):
        raise ValueError("a package, or one with a version, such as transformers==5.26")
    return found[1].replace("-", "_"), found[2] or "*"


def _parsed_by(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def callback(ctx: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text.strip())
        except ValueError as accepted:
            raise click.BadParameter(f"expected {accepted}") from None

    return callback


def _parse_age(text: str) -> float:
    # A bare 30 or 3m is more likely meant as days or months than as seconds or minutes.
    try:
        if re.fullmatch(r"[\d.]+\s*m?", text, re.IGNORECASE):
            raise ValueError
        return parse_duration(text)
    except ValueError:
        raise ValueError("a time with a unit, such as 30d, 2 weeks, 12h or 90min") from None


def _parse_size_with_unit(text: str) -> int:
    if re.fullmatch(r"[\d.]+", text):  # a bare 5 is hardly meant as bytes
        raise ValueError("a size with a unit, such as 5GB or 500 MiB")
    return parse_size(text)


names_argument = click.argument("names", nargs=-1, metavar="[TAG or ID]...")
torch_option = click.option("--torch", metavar="VERSION", help="Only what this torch compiled, such as 2.13.")
library_option = click.option(
    "--library",
    metavar="NAME[==VERSION]",
    callback=_parsed_by(_parse_library),
    help="Only what ran code of this package, such as transformers==5.26.",
)
older_than_option = click.option(
    "--older-than",
    metavar="TIME",
    callback=_parsed_by(_parse_age),
    help="Only what is unused for so long, such as 30d.",
)
max_size_option = click.option(
    "--max-size",
    metavar="SIZE",
    callback=_parsed_by(_parse_size_with_unit),
    help="Remove only until the store fits this.",
)
dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Say what would happen, and change nothing.")
