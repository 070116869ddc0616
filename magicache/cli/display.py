"""Sizes, times and tables as people read them."""

import sys
from collections.abc import Collection, Sequence

import click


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


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def plain(text: str) -> str:
    """Stored text, with control characters spelt out so that it cannot drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, right: Collection[str] = ()) -> None:
    """Fit the terminal by folding the first column; into a pipe, write one whole line a row."""
    rows = [[plain(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
        for row in (headings, *rows):
            cells = zip(row, widths, headings, strict=True)
            line = "  ".join(cell.rjust(width) if name in right else cell.ljust(width) for cell, width, name in cells)
            click.echo(line.rstrip())
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=None, pad_edge=False)
    for position, name in enumerate(headings):
        drawn.add_column(name, justify="right" if name in right else "left", overflow="fold", no_wrap=position > 0)
    for row in rows:
        drawn.add_row(*map(Text, row))
    Console().print(drawn)
