"""An in-order SYCL queue as a stream."""

from __future__ import annotations

import os
import time
import weakref
from ctypes import byref, c_void_p
from itertools import pairwise
from typing import Any

from hetmem.backend import DeviceError, Fence, Location, SharedPages, Stream, abandon_after_fork
from hetmem_sycl import _exchange, _level_zero, _library

_THREE, _ZERO = _library.size(3), _library.size(0)
_POLL_SECONDS = 0.001
_HANG_SECONDS = 0.6
"""Level Zero looks for a hung GPU only in a wait that lasts over half a second."""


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

    def pause(self) -> bool:
        """Wait a little, and say whether it is done."""
        time.sleep(_POLL_SECONDS)
        return self.done()


class _LevelZeroFence(_Fence):
    """dpctl swallows the error of a lost device, whose events then seem pending or complete."""

    def done(self) -> bool:
        return super().done() or _level_zero.wait(self.event, 0) != _level_zero.NOT_READY

    def wait(self) -> None:
        _library.event_wait(self.event)
        code = _level_zero.wait(self.event, 0)
        failed = code not in (0, _level_zero.NOT_READY)
        if failed or (code and _library.event_status(self.event) != _library.COMPLETE):
            cause = f"error {code:#x}" if failed else "a command never ended"
            raise DeviceError(
                f"the device is lost (Level Zero: {cause}). Its driver resets it after a fault, or "
                "a kernel that runs too long. Restart the program, with shorter launches."
            )

    def pause(self) -> bool:
        return _level_zero.wait(self.event, _HANG_SECONDS) != _level_zero.NOT_READY or self.done()


def _failure(what: str) -> DeviceError:
    return DeviceError(f"SYCL failed to run {what}. Set DPCTL_VERBOSITY=error to see its reason.")


def _pointer(location: Location) -> int:
    return location if isinstance(location, int) else location.memory.handle + location.offset


def _drain(
    queue: Any, kind: type[_Fence], events: dict[weakref.ref[Fence], int], process: int
) -> None:
    """The runtime crashes if the process ends with a command pending."""
    if os.getpid() != process or not (event := _library.barrier(queue.addressof_ref(), None, 0)):
        return
    last = kind(event)
    ended = last.done()
    while not ended:
        ended = last.pause()  # Ctrl-C cannot end the driver's own wait.
    queue.wait()
    _library.event_delete(event)
    for fence in list(events):
        if fence() is None:
            _library.event_delete(events.pop(fence))


class SyclStream(Stream):
    """`_last` is the event of the queue's last command, or None if that is not known.

    A command clears it before it calls the driver, since an interrupt can lose the call's result.
    """

    def __init__(self, queue: Any, level_zero: bool, pages: SharedPages | None) -> None:
        self._fence = _LevelZeroFence if level_zero else _Fence
        self._pages = pages
        self._last: int | None = None
        self._queue = queue
        self._ref = _library.pointer(queue.addressof_ref())
        # Each fence's event, under a weak reference whose callback is C: Python drops an interrupt
        # that lands in a finaliser. The next fence deletes the events of those that have died.
        self._events: dict[weakref.ref[Fence], int] = {}
        self._dead: list[weakref.ref[Fence]] = []
        abandon_after_fork(self)
        weakref.finalize(self, _drain, queue, self._fence, self._events, os.getpid())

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
        into, out_of = _pointer(target), _pointer(source)
        if self._pages is None:
            self._enqueue("a copy", _library.memcpy, into, out_of, nbytes)
            return
        # An array may have some pages in common with a shared one. The driver takes a pointer
        # into those for that allocation's, and refuses a copy that runs out of it.
        ends = (end for end in (source, target) if isinstance(end, int))
        edges = {edge for end in ends for edge in self._pages.edges(end, nbytes)}
        for start, stop in pairwise((0, *sorted(edges), nbytes)):
            self._enqueue("a copy", _library.memcpy, into + start, out_of + start, stop - start)

    def finish(self) -> None:
        _library.queue_wait(self._ref)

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
        fence = self._fence(event)
        self._events[weakref.ref(fence, self._dead.append)] = event
        fence.done()  # Level Zero batches commands, and sends a batch when asked about one.
        return fence

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        if not fence.done():
            self._enqueue("a barrier", _library.barrier, byref(fence.event), 1)

    def follow(self, foreign: object) -> None:
        _exchange.finish_work_on(foreign, self._queue)
