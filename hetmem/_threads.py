"""The helper threads that hetmem starts, and waiting for threads to leave it."""

from __future__ import annotations

import os
import threading
from _thread import RLock, start_new_thread
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import sleep

from hetmem._locks import gate, gates


class _Local(threading.local):
    serves = False
    """Whether it is hetmem's own, or ends the program. It works during exit, and is waited for."""


THREAD = _Local()
yield_core: Callable[[], None] = getattr(os, "sched_yield", partial(sleep, 0))


def run_signal_handlers() -> None:
    """Python runs them as this function starts. Compiled code, left to itself, never does."""


def wait_for_other_threads() -> None:
    """Return once each thread has been seen outside hetmem, and so outside any driver."""
    for each in list(gates.values()):
        with each:
            pass


class Helpers:
    """Daemon threads, started on demand. Python runs no signal handler on them.

    `concurrent.futures` will not do: it refuses work once the interpreter starts to exit, which
    is just when queued work and write-backs have to finish.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = RLock()  # guards the two counts
        self._threads = 0
        self.unfinished = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._threads <= min(self.unfinished, self._most - 1):
                try:
                    self._threads += 1
                    start_new_thread(self._serve, ())
                except RuntimeError:  # Python refuses new threads at exit
                    self._threads -= 1
            if self._threads:
                self.unfinished += 1
                self._jobs.put(job)
                return
        job()

    def _serve(self) -> None:
        THREAD.serves = True
        while True:
            job = self._jobs.get()
            try:
                with gate():
                    job()
            finally:
                del job  # an idle thread must not keep its last job's memory alive
                with self._lock:
                    self.unfinished -= 1
