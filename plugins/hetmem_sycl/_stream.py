"""An in-order SYCL queue as a stream."""

from __future__ import annotations

import os
import weakref
from ctypes import byref, c_void_p
from typing import Any

from hetmem.backend import DeviceError, Fence, Location, Stream, abandon_after_fork
from hetmem_sycl import _exchange, _library


class _Fence(Fence):
    _delete = staticmethod(_library.event_delete)  # Modules may be gone when `__del__` runs.

    def __init__(self, event: int) -> None:
        self.event = c_void_p(event)
        abandon_after_fork(self)

    def done(self) -> bool:
        # A status that cannot be read is 0, and waiting would not block then.
        return _library.event_status(self.event) in (_library.COMPLETE, 0)

    def wait(self) -> None:
        _library.event_wait(self.event)
        if not _library.event_status(self.event):
            raise _failure("a command")

    def __del__(self) -> None:
        self._delete(self.event)


def _failure(what: str) -> DeviceError:
    return DeviceError(f"SYCL failed to run {what}. Set DPCTL_VERBOSITY=error to see its reason.")


def _pointer(location: Location) -> int:
    return location if isinstance(location, int) else location.memory.handle + location.offset


def _drain(queue: Any, process: int) -> None:
    """The runtime crashes if the process ends with a command pending."""
    if os.getpid() == process:
        queue.wait()


class SyclStream(Stream):
    _delete = staticmethod(_library.event_delete)

    def __init__(self, queue: Any) -> None:
        self._last: int | None = None
        self._queue = queue
        self._ref = c_void_p(queue.addressof_ref())
        abandon_after_fork(self)
        weakref.finalize(self, _drain, queue, os.getpid())

    def _queued(self, event: int | None, what: str) -> None:
        if event is None:
            raise _failure(what)
        previous, self._last = self._last, event
        if previous is not None:
            self._delete(previous)

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        event = _library.memcpy(self._ref, _pointer(target), _pointer(source), nbytes)
        self._queued(event, "a copy")

    def launch(self, bound: Any) -> None:
        self._queued(_library.submit(bound.program.kernel, self._ref, *bound.packed), bound.label)

    def fence(self) -> Fence:
        # The queue is in order, so its last command's event is as good as a barrier's, and is free.
        if self._last is None:
            self._queued(_library.barrier(self._ref, None, 0), "a barrier")
        assert self._last is not None
        event, self._last = self._last, None
        fence = _Fence(event)
        fence.done()  # Level Zero batches commands, and sends a batch when asked about one.
        return fence

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        if not fence.done():
            self._queued(_library.barrier(self._ref, byref(fence.event), 1), "a barrier")

    def follow(self, foreign: object) -> None:
        _exchange.finish_work_on(foreign, self._queue)

    def __del__(self) -> None:
        if self._last is not None:
            self._delete(self._last)
