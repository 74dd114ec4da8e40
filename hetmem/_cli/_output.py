"""What commands print with. Names come from drivers and users, so nothing is read as markup."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text


class UsageError(Exception):
    """What the user gave cannot be used. The message is one line, with the way out."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError


def console(stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: object) -> str:
    """The text on one line, with its control characters spelt out for a terminal to show."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def indented(text: str, depth: int = 2, style: str = "") -> Text:
    """A paragraph whose every line is indented."""
    margin = " " * depth
    wrapper = textwrap.TextWrapper(console().width, margin, margin, break_on_hyphens=False)
    return Text("\n".join(wrapper.fill(printable(line)) for line in text.split("\n")), style)


def table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1, allow_nan=False))


@contextmanager
def progress(steps: int) -> Iterator[Callable[[int, str], None]]:
    """Give a function of (steps done, present work): a bar on a terminal, else lines on stderr."""
    errors = console(stderr=True)
    if not errors.is_interactive:
        yield lambda done, work: print(f"[{done + 1}/{steps}] {printable(work)}", file=sys.stderr)
        return
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # It is redrawn only between steps: a drawing thread would disturb what is being timed.
    with Progress(
        *columns, console=errors, auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=steps)
        yield lambda done, work: bar.update(
            task, completed=done, description=printable(work), refresh=True
        )
