"""An in-order SYCL queue as a stream."""

from __future__ import annotations

import os
import time
import weakref
from ctypes import byref, c_void_p
from typing import Any

from hetmem.backend import DeviceError, Fence, Location, Stream, abandon_after_fork
from hetmem_sycl import _exchange, _library

_THREE, _ZERO = _library.size(3), _library.size(0)
_POLL_SECONDS = 0.001


class _Fence(Fence):
    def __init__(self, event: int) -> None:
        self.event = c_void_p(event)

    def done(self) -> bool:
        # A status that cannot be read is 0, and waiting would not block then.
        return _library.event_status(self.event) in (_library.COMPLETE, 0)

    def wait(self) -> None:
        _library.event_wait(self.event)
        if not _library.event_status(self.event):
            raise _failure("a command")


def _failure(what: str) -> DeviceError:
    return DeviceError(f"SYCL failed to run {what}. Set DPCTL_VERBOSITY=error to see its reason.")


def _pointer(location: Location) -> int:
    return location if isinstance(location, int) else location.memory.handle + location.offset


def _drain(queue: Any, events: dict[weakref.ref[Fence], int], process: int) -> None:
    """The runtime crashes if the process ends with a command pending."""
    if os.getpid() != process or not (event := _library.barrier(queue.addressof_ref(), None, 0)):
        return
    while _library.event_status(event) not in (_library.COMPLETE, 0):
        time.sleep(_POLL_SECONDS)  # Ctrl-C cannot end the driver's own wait.
    queue.wait()
    _library.event_delete(event)
    for fence in list(events):
        if fence() is None:
            _library.event_delete(events.pop(fence))


class SyclStream(Stream):
    """`_last` is the event of the queue's last command, or None if that is not known.

    A command clears it before it calls the driver, since an interrupt can lose the call's result.
    """

    def __init__(self, queue: Any) -> None:
        self._last: int | None = None
        self._queue = queue
        self._ref = _library.pointer(queue.addressof_ref())
        # Each fence's event, under a weak reference whose callback is C: Python drops an interrupt
        # that lands in a finaliser. The next fence deletes the events of those that have died.
        self._events: dict[weakref.ref[Fence], int] = {}
        self._dead: list[weakref.ref[Fence]] = []
        abandon_after_fork(self)
        weakref.finalize(self, _drain, queue, self._events, os.getpid())

    def _enqueue(self, what: str, function: Any, *arguments: Any) -> int:
        previous, self._last = self._last, None
        event: int | None = function(self._ref, *arguments)
        self._last = event
        if previous is not None:
            _library.event_delete(previous)
        if event is None:
            raise _failure(what)
        return event

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        self._enqueue("a copy", _library.memcpy, _pointer(target), _pointer(source), nbytes)

    def launch(self, bound: Any) -> None:
        program, values, items, group, _ = bound
        previous, self._last = self._last, None
        self._last = _library.submit(
            program.kernel,
            self._ref,
            values,
            program.types,
            program.count,
            items,
            group,
            _THREE,
            None,
            _ZERO,
        )
        if previous is not None:
            _library.event_delete(previous)
        if self._last is None:
            raise _failure(f"kernel `{program.name}`")

    def fence(self) -> Fence:
        while self._dead:
            _library.event_delete(self._events.pop(self._dead.pop(), None))
        # The queue is in order, so its last command's event is as good as a barrier's, and is free.
        event = self._last or self._enqueue("a barrier", _library.barrier, None, 0)
        self._last = None
        fence = _Fence(event)
        self._events[weakref.ref(fence, self._dead.append)] = event
        fence.done()  # Level Zero batches commands, and sends a batch when asked about one.
        return fence

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        if not fence.done():
            self._enqueue("a barrier", _library.barrier, byref(fence.event), 1)

    def follow(self, foreign: object) -> None:
        _exchange.finish_work_on(foreign, self._queue)
