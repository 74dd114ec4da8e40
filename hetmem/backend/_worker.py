"""An asynchronous stream for a device whose commands are blocking Python calls."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from hetmem._errors import DeviceError
from hetmem.backend._device import Fence, Stream


class _WorkerFence(Fence):
    def __init__(self) -> None:
        self.reached = threading.Event()
        self.error: BaseException | None = None

    def done(self) -> bool:
        return self.reached.is_set() or sys.is_finalizing()

    def arrive(self) -> None:
        if self.reached.is_set():
            return
        if sys.is_finalizing():
            raise DeviceError("the interpreter stopped before this work had ended")
        self.reached.wait()

    def wait(self) -> None:
        self.arrive()
        if self.error is not None:
            raise self.error


_Command = Callable[[], object] | _WorkerFence


class _Worker:
    """What the thread holds. It is apart from the stream so that the stream can be collected."""

    def __init__(self) -> None:
        self.commands: SimpleQueue[_Command | None] = SimpleQueue()
        self._error: BaseException | None = None

    def serve(self) -> None:
        while (command := self.commands.get()) is not None:
            self.run(command)
            del command  # An idle thread must not keep the last command's memory alive.

    def run(self, command: _Command) -> None:
        if isinstance(command, _WorkerFence):
            command.error, self._error = self._error, None
            command.reached.set()
            return
        try:
            command()
        except BaseException as error:
            if self._error is None:
                self._error = error


class WorkerStream(Stream):
    """A base for streams: write `copy` and `launch` with `submit`, and get ordering and fences.

    Its thread starts with the first command, sleeps when idle, and ends with the stream.
    """

    def __init__(self) -> None:
        self._worker = _Worker()
        self._started = False

    def submit(self, command: Callable[[], object]) -> None:
        """Run `command` after the earlier ones. What it raises goes to the next fence."""
        if not self._started and not sys.is_finalizing():
            self._start()
        self._put(command)

    def fence(self) -> Fence:
        fence = _WorkerFence()
        self._put(fence)
        return fence

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _WorkerFence)
        if not fence.done():
            self.submit(fence.arrive)

    def _start(self) -> None:
        try:
            threading.Thread(target=self._worker.serve, name="hetmem-stream", daemon=True).start()
        except RuntimeError:
            return  # Python refuses new threads at exit. Commands then run as they are given.
        self._started = True

    def _put(self, command: _Command) -> None:
        # Daemon threads serve through `atexit`, and stop for good once finalisation begins.
        if self._started and not sys.is_finalizing():
            self._worker.commands.put(command)
        else:
            self._worker.run(command)

    def __del__(self) -> None:
        self._worker.commands.put(None)
