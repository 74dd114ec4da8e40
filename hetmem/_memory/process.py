"""What belongs to the whole process: the bookkeeping lock, forks, and helper threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from types import TracebackType

from hetmem._errors import DeviceError, HetmemError, typed

LOCK = threading.RLock()
"""Guards the ordering and validity maps, task states, and the retiring of tickets."""
CHANGED = threading.Condition(LOCK)
"""Notified when a task is issued or a claim is released."""

epoch = 0
"""Rises after a host address has come to mean something else, or plans may have lapsed."""
started = False
forked = False
exiting = False


def check_not_forked() -> None:
    if forked:
        raise DeviceError(
            "hetmem was started before this process was forked, and drivers do not survive a "
            'fork. Start processes with "spawn": multiprocessing.get_context("spawn").'
        )


def new_epoch() -> None:
    global epoch
    with LOCK:
        epoch += 1


def _after_fork() -> None:
    global forked
    forked = started
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    new_epoch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _DriverErrors:
    def __enter__(self) -> None:
        check_not_forked()

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, HetmemError):
            raise typed(error) from error


driver_call = _DriverErrors()
"""Goes round a call into a plugin: refuses it after a fork, and types its errors."""


class Helpers:
    """Daemon threads, started on demand.

    `concurrent.futures` will not do: it refuses work once the interpreter starts to exit, which
    is just when queued work and write-backs have to finish.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()  # guards the two counts
        self._threads = 0
        self._unfinished = 0

    @property
    def busy(self) -> bool:
        return self._unfinished > 0

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._unfinished += 1
            grow = self._threads < min(self._unfinished, self._most)
            self._threads += grow
        self._jobs.put(job)
        if grow:
            try:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            except RuntimeError:
                with self._lock:
                    self._threads -= 1
                if not self._threads:
                    self._run_one()

    def _serve(self) -> None:
        while True:
            self._run_one()

    def _run_one(self) -> None:
        try:
            self._jobs.get()()
        finally:
            with self._lock:
                self._unfinished -= 1
