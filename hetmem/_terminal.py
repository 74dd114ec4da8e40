"""Printing for people. Names come from drivers and users, so nothing is read as markup.

rich loads at first use, since a benchmark that prints nothing should not count its memory.
"""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_REDRAW_SECONDS = 0.2


def console(stderr: bool = False, **options: Any) -> Console:
    from rich.console import Console

    class Strict(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True
            raise BrokenPipeError

    return Strict(stderr=stderr, markup=False, emoji=False, highlight=False, **options)


def printable(text: object) -> str:
    """The text on one line, with its control characters spelt out for a terminal to show."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def indented(text: str, depth: int = 2, style: str = "") -> Text:
    """A paragraph whose every line is indented."""
    from rich.text import Text

    margin = " " * depth
    wrapper = textwrap.TextWrapper(console().width, margin, margin, break_on_hyphens=False)
    return Text("\n".join(wrapper.fill(printable(line)) for line in text.split("\n")), style)


def table() -> Table:
    from rich import box
    from rich.table import Table

    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))


@contextmanager
def progress(steps: int, silent_in_logs: bool = False) -> Iterator[Callable[..., None]]:
    """Give a function of (steps done, present work): a bar on a terminal, else a line a step."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    errors = console(stderr=True, force_jupyter=False)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # It is redrawn only between runs: a drawing thread would disturb what is being timed.
    bar = Progress(
        *columns, console=errors, auto_refresh=False, transient=True, redirect_stdout=False
    )
    task, step, due = bar.add_task("", total=steps), -1, 0.0

    def show(done: int, *parts: str) -> None:
        nonlocal step, due
        work = ": ".join(parts)
        if errors.is_interactive and (done != step or monotonic() > due):
            bar.update(task, completed=done, description=printable(work), refresh=True)
            due = monotonic() + _REDRAW_SECONDS
        elif done != step and not silent_in_logs:
            print(f"[{done + 1}/{steps}] {printable(work)}", file=sys.stderr)
        step = done

    with bar if errors.is_interactive else nullcontext():
        yield show


@contextmanager
def share_done(title: str) -> Iterator[Callable[[float], None]]:
    """Give a function of the share that is done, for a bar. A log gets only its last state."""
    from rich.progress import Progress

    bar = Progress(console=console(stderr=True), auto_refresh=False, redirect_stdout=False)
    task, due = bar.add_task(title, total=1.0), 0.0

    def show(share: float) -> None:
        nonlocal due
        bar.update(task, completed=share, refresh=(late := monotonic() > due))
        due = monotonic() + _REDRAW_SECONDS if late else due

    with bar:
        yield show
        show(1.0)
