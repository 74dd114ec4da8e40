"""An asynchronous stream for a device whose commands are blocking Python calls."""

from __future__ import annotations

import _thread
import sys
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from hetmem._errors import DeviceError, is_interrupt
from hetmem._locks import gate
from hetmem._threads import THREAD
from hetmem.backend._device import Fence, Stream

_Errors = list[BaseException]
"""Holds the first error, if any, of the commands between two fences."""


def _closed_latch() -> threading.Lock:
    """A lock to wait for by `with`. An interrupt can break the wait of a `threading.Event`."""
    latch = threading.Lock()
    latch.acquire()
    return latch


class _WorkerFence(Fence):
    def __init__(self, errors: _Errors) -> None:
        self._errors = errors
        self._reached = False
        self._latch = _closed_latch()

    def reach(self) -> None:
        self._reached = True
        self._latch.release()

    def done(self) -> bool:
        return self._reached or sys.is_finalizing()

    def arrive(self) -> None:
        if self._reached:
            return
        if sys.is_finalizing():
            raise DeviceError("the interpreter stopped before this work had ended")
        with self._latch:
            pass

    def wait(self) -> None:
        self.arrive()
        if self._errors:
            raise self._errors[0]


class _Worker:
    """What the thread holds. It is apart from the stream so that the stream can be collected."""

    def __init__(self, stream: Stream) -> None:
        self.commands: SimpleQueue[Any] = SimpleQueue()
        """Pairs of a command and its `_Errors`, and at last the dead reference to the stream."""
        self.serving = False
        self._stream = weakref.ref(stream, self.commands.put)
        self._lock = threading.Lock()  # Guards the start of the thread.

    def start(self) -> None:
        """Start the thread, unless it has started or Python refuses it, as it does at exit."""
        # An interrupt in `Thread.start` can leave the new thread stuck, or its existence unknown.
        # Signal handlers run only on the main thread, so a bare thread makes that call.
        latch = _closed_latch()
        try:
            _thread.start_new_thread(self._start_once, (latch,))
        except RuntimeError as error:
            if is_interrupt(error):
                raise
            return
        with latch:
            pass

    def _start_once(self, latch: threading.Lock) -> None:
        THREAD.serves = True
        try:
            with self._lock:
                if not self.serving:
                    threading.Thread(target=self._serve, name="hetmem-stream", daemon=True).start()
                    self.serving = True
        except RuntimeError:
            pass
        finally:
            latch.release()

    def _serve(self) -> None:
        THREAD.serves = True
        while (item := self.commands.get()) is not self._stream:
            command, errors = item
            try:
                with gate():
                    command()
            except BaseException as error:
                if not errors:
                    errors.append(error)
            del item, command, errors  # An idle thread must not keep their memory alive.


class WorkerStream(Stream):
    """A base for streams: write `copy` and `launch` with `submit`, and get ordering and fences.

    Its thread starts with the first command, sleeps when idle, and ends with the stream.
    """

    def __init__(self) -> None:
        self._worker = _Worker(self)
        self._errors: _Errors = []

    def submit(self, command: Callable[[], object]) -> None:
        """Run `command` after the earlier ones. What it raises goes to the next fence."""
        if not self._worker.serving and not sys.is_finalizing():
            self._worker.start()
        self._put(command)

    def fence(self) -> Fence:
        fence = _WorkerFence(self._errors)
        self._put(fence.reach)
        self._errors = []  # Last, so that the next fence has the error of one that is interrupted.
        return fence

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _WorkerFence)
        if not fence.done():
            self.submit(fence.arrive)

    def _put(self, command: Callable[[], object]) -> None:
        # Daemon threads serve through `atexit`, and stop for good once finalisation begins.
        if self._worker.serving and not sys.is_finalizing():
            self._worker.commands.put((command, self._errors))
            return
        try:
            command()
        except Exception as error:
            if not sys.is_finalizing() and is_interrupt(error):
                raise
            if not self._errors:
                self._errors.append(error)
