"""Timing work as the program submits it, without making a call wait that otherwise would not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter

from hetmem._memory.tasks import Task
from hetmem._threads import Helpers, yield_core

_PATIENCE = 1e-3
"""For so long the caller polls. A helper's clock is too coarse for less, as it needs the GIL."""

_watchers = Helpers(16)


def end_soon(tasks: Sequence[Task]) -> bool:
    deadline = perf_counter() + _PATIENCE
    for task in tasks:
        while not task.poll():
            if perf_counter() > deadline:
                return False
            yield_core()
    return True


def watch(
    ahead: list[Task], task: Task, began: float, report: Callable[[float | None], None]
) -> None:
    """Report the seconds that a task takes in its turn, or None if they cannot be told."""
    if not ahead and end_soon([task]):
        report(None if task.failure else perf_counter() - began)
    elif task.done:
        report(None)
    else:
        _watchers.submit(partial(_wait_out, ahead, task, began, report))


def _wait_out(
    ahead: list[Task], task: Task, began: float, report: Callable[[float | None], None]
) -> None:
    seconds = 0.0
    with suppress(Exception, SystemExit):  # whoever waits for the task is told
        for each in ahead:
            each.settle()
        began = perf_counter() if ahead else began
        task.settle()
        seconds = 0.0 if task.failure else perf_counter() - began
    report(seconds if seconds > _PATIENCE / 2 else None)
