"""Print sizes, times and tables for people, and JSON for programs."""

import json
import shutil
import sys
import textwrap
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import click

from magicache.errors import plain as plain

T = TypeVar("T")
_NARROWEST_FOLD = 12
_WIDEST_NAME = 30

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON: sizes in bytes, times in seconds.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 99.95 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def age(when: float) -> str:
    seconds = time.time() - when
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def count(number: float, noun: str, plural: str = "") -> str:
    """Put a number before its noun, in the singular or the plural."""
    return f"{number:,.0f} {noun if number == 1 else plural or noun + 's'}"


def line(text: str = "", *, indent: int = 0, hang: int = 0, bold: bool = False) -> None:
    """Print one line. A terminal gets it wrapped, with later lines indented by `hang` more; a pipe gets it whole."""
    text = " " * indent + plain(text)
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns
        text = textwrap.fill(text, width, subsequent_indent=" " * (indent + hang), break_on_hyphens=False)
    click.echo(click.style(text, bold=True) if bold else text)


def heading(text: str) -> None:
    line()
    line(text, bold=True)


def fields(pairs: Iterable[tuple[str, object]], *, indent: int = 2) -> None:
    """Print names and values in two columns, leaving out empty values."""
    shown = [(plain(name), str(value)) for name, value in pairs if value != ""]
    width = max((len(name) for name, _ in shown if len(name) <= _WIDEST_NAME), default=0) + 2
    for name, value in shown:
        line(f"{name:{width - 2}}  {value}", indent=indent, hang=width)


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], *, right: Collection[str] = (), fold: Collection[str] = ()
) -> None:
    """Print a table. In a terminal the columns in `fold` wrap to fit; in a pipe each row is one whole line."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    if not sys.stdout.isatty():
        for row in (headings, *rows):
            cells = zip(row, widths, headings, strict=True)
            text = "  ".join(cell.rjust(width) if name in right else cell.ljust(width) for cell, width, name in cells)
            click.echo(text.rstrip())
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    columns = zip(headings, widths, strict=True)
    least = sum(2 + (min(width, _NARROWEST_FOLD) if name in fold else width) for name, width in columns)
    drawn = Table(box=None, pad_edge=False)
    for name in headings:
        whole = name not in fold and least - 2 <= console.width  # else fold them all, rather than cut any
        drawn.add_column(Text(name), justify="right" if name in right else "left", overflow="fold", no_wrap=whole)
    for row in rows:
        drawn.add_row(*map(Text, row))
    console.print(drawn)


def progress(items: Collection[T], what: str) -> Iterator[T]:
    """Yield the items. Once they have taken half a second, show a progress bar if stderr is a terminal."""
    rest, began = iter(items), time.monotonic()
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() - began > 0.5 and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            console = Console(stderr=True)
            yield from track(rest, what, total=len(items), completed=done, console=console, transient=True)


def first_few(names: Sequence[str], most: int) -> str:
    """Join the first `most` names, and say how many more there are."""
    return ", ".join(names) if len(names) <= most else f"{', '.join(names[:most])} and {len(names) - most:,} more"


def listing(lines: Sequence[str], most: int | None, rest: str = "") -> None:
    """Print the first lines, then how many are left out, followed by the hint `rest`."""
    for text in lines[:most]:
        line(text, indent=2, hang=2)
    if most is not None and len(lines) > most:
        line(f"and {len(lines) - most:,} more{rest}", indent=2, hang=2)
