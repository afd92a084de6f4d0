"""Tables, JSON and progress bars. Whatever came from a job is made safe for a terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import click
lazy from tabulate import tabulate

MAX_CELL_CHARACTERS = 100


def plain(value: object, keep: str = "") -> str:
    """Return the value as text, with control characters written out, as in `\\x1b`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(value))


def table(rows: Iterable[Mapping[str, Any]], empty: str, width: int = MAX_CELL_CHARACTERS) -> None:
    def cell(value: Any) -> str:
        text = f"{value:,}" if type(value) is int else plain("" if value is None else value)
        return text if len(text) <= width else f"{text[: width - 1]}…"

    if not (found := list(rows)):
        click.echo(empty)
        return
    cells = [list(map(cell, row.values())) for row in found]
    sides = ["right" if type(value) is int else "left" for value in found[0].values()]
    heads = [name.replace("_", " ").upper() for name in found[0]]
    click.echo(tabulate(cells, heads, "plain", disable_numparse=True, colalign=sides))


def array(rows: Iterable[Any]) -> None:
    """Print a JSON array as its elements come, one on each line."""
    opening = "["
    for row in rows:
        sys.stdout.write(f"{opening}\n{json.dumps(row)}")
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def counts(figures: Mapping[str, int]) -> None:
    click.echo(", ".join(f"{number:,} {name}" for name, number in figures.items()))


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on standard error if that is a terminal. Yield what advances it."""
    if not sys.stderr.isatty():
        yield lambda steps: None
        return
    steps = count() if total is None else range(total)
    with click.progressbar(steps, label=label, file=sys.stderr, show_pos=True) as bar:
        yield bar.update


@contextmanager
def counter(label: str) -> Iterator[Callable[[int], object]]:
    """Show a count on standard error if that is a terminal, and clear it at the end."""
    if not sys.stderr.isatty():
        yield int
        return
    try:
        yield lambda number: click.echo(f"\r{label} {number:,}…", err=True, nl=False)
    finally:
        click.echo("\r\x1b[K", err=True, nl=False)
