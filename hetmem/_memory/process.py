"""What belongs to the whole process: the bookkeeping lock, sleeping on it, forks and exit.

Python runs a signal handler only as a function starts, as a call into C returns, or as a loop
turns. So statements with none of those between them are *one step*, which no interrupt divides.
Every change under `LOCK` is either one step, or can safely be made again from its start.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Final, NoReturn, TypeVar

from hetmem._errors import DeviceError, typed
from hetmem._locks import Lock, new_lock, reset_after_fork
from hetmem._threads import THREAD, run_signal_handlers

T = TypeVar("T")

LOCK: Final[Lock] = new_lock()
"""Guards the tracker, the pools' records and the state of tasks. No driver is called under it."""

sleepers: Final[list[Any]] = []


class _State:
    def __init__(self) -> None:
        self.started = False
        self.forked = False
        self.exiting = False


STATE: Final = _State()


def check() -> None:
    """Refuse work in a forked child, and end a daemon thread that works during exit."""
    if STATE.forked:
        raise DeviceError(
            "hetmem was started before this process was forked, and drivers do not survive a "
            'fork. Start processes with "spawn": multiprocessing.get_context("spawn").'
        )
    if STATE.exiting and not THREAD.serves:
        raise SystemExit


def wait_until(condition: Callable[[], object]) -> None:
    """Sleep until a condition, which is tested under `LOCK`, holds.

    `threading.Condition` will not do: an interrupt can leave its lock in the wrong state.
    """
    while True:
        alarm = threading.Lock()
        alarm.acquire()
        with LOCK:
            if condition():
                return
            sleepers.append(alarm)
        # The time limit covers an interrupted waker, and a signal that did not end the sleep.
        alarm.acquire(timeout=0.1)
        run_signal_handlers()
        check()


def wake() -> None:
    """Have the sleepers test their conditions again. Call under `LOCK`."""
    while sleepers:
        sleepers.pop().release()


def reraise(error: Exception) -> NoReturn:
    """Raise a plugin's exception as one of ours."""
    ours = typed(error)
    if ours is error:
        raise error
    raise ours from error


def call_driver(function: Callable[..., T], *arguments: object) -> T:
    check()
    try:
        return function(*arguments)
    except Exception as error:
        reraise(error)


def _after_fork() -> None:
    STATE.forked = STATE.started
    reset_after_fork(LOCK)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
