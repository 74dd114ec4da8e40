"""A device's streams, each with numbered fences that say how far its work has got."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Final

from hetmem._errors import is_interrupt, typed
from hetmem._locks import new_lock
from hetmem._memory import process
from hetmem._memory.process import LOCK, call_driver
from hetmem._threads import Helpers, yield_core
from hetmem.backend import Device, Span, WorkerStream

LONG: Final = 5e-4
"""Work of this many seconds gets a fence of its own, and is worth overlapping with other work."""
BRIEFEST: Final = LONG / 64
MOST_SECONDS: Final = 0.2
"""How much work may be queued, apart from what is running and what came last."""
_MOST_WEIGHT: Final = 512
"""How many works may be queued, each counted by its `Cost.weight`."""
_SHARED: Final = 4
_LEAST_SCRATCH: Final = 64 << 10
_MAIN_THREAD: Final = threading.main_thread().ident

_waiters: Final = Helpers(64)


class Failure:
    """An error, shared by all the work that it spoilt."""

    def __init__(self, error: Exception, seen: bool = False) -> None:
        # A traceback would keep frames alive, and with them the user's buffers.
        self.kind = type(error)
        self._text = str(error)
        self.seen = seen

    def report(self) -> Exception:
        self.seen = True
        return self.kind(self._text)


class Cost:
    """The seconds that one kind of launch takes. Until it is measured, it is taken to be slow.

    If data decides how long its loops are, its time `varies`, and the next launch may take far
    longer than the last. Fewer of those are queued, and fewer pass between two fences.
    """

    def __init__(self, varies: bool) -> None:
        self.seconds = MOST_SECONDS / 8
        self.least = LONG / 8 if varies else BRIEFEST
        self.weight = 16 if varies else 1


class Work:
    """Commands on a timeline. They lie after fence `first`, and fence `number` follows them."""

    first: int = 0
    number: int = 0
    seconds: float = BRIEFEST
    cost: Cost | None = None
    weight_before: int = 0
    """That of all the works before it on its timeline."""
    keep: object = None
    """What must outlive its commands."""

    def finish(self) -> None:
        """Called under `LOCK` once the commands have ended, and again if that is interrupted."""


class _Mark:
    """A fence. `total` is the timeline's as it was made, and its work was queued at `began`."""

    def __init__(self, number: int, total: float, began: float) -> None:
        self.number = number
        self.total = total
        self.began = began
        self.fence: Any = None  # untyped, or compiled code would check what a plugin returns
        self.failure: Failure | None = None
        self.follows: dict[Timeline, int] | None = None


class Timeline:
    """A stream. Its works finish in order, and after those of other timelines that they follow."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream: Any = call_driver(device.create_stream)
        self.launch: Any = self.stream.launch
        self.lock = new_lock()  # guards the stream, `fences` and `_follows`
        self.fences = 0
        self.reached = 0
        self.failure: Failure | None = None
        self.failed_at = 0
        """The last fence that failed."""
        self.busy_until = 0
        """The fence after the last long work."""
        # A stream that Python runs needs the GIL, which a long spin would keep from it.
        in_python = device.info.dialect is None or isinstance(self.stream, WorkerStream)
        self._shares_cpu = in_python or device.info.type != "discrete_gpu"
        # An interpreter reports each launch's faults, which must not spoil its neighbours.
        self._fence_every = 0.0 if device.info.dialect is None else LONG
        self._works: deque[Work] = deque()
        self._marks: deque[_Mark] = deque()
        self._follows: dict[Timeline, int] | None = None
        self._total = 0.0
        """The expected seconds of all work so far."""
        self._weight = 0
        self._fenced = 0.0
        self._retired = 0.0
        self._began = 0.0
        self._retired_at = 0.0
        self._scratch: dict[int, Any] = {}

    def scratch(self, nbytes: int) -> Any:
        """A span of device memory for its commands. It is not the pool's, and is never freed."""
        size = _LEAST_SCRATCH
        while size < nbytes:
            size *= 8
        if size not in self._scratch:
            block = call_driver(self.device.allocate, size, "device", False)
            self._scratch.setdefault(size, Span(block))
        return self._scratch[size]

    @property
    def idle(self) -> bool:
        return not self._works and not self._marks

    def add(self, work: Work) -> None:
        """Say that a work's commands are all on the stream. Call under `LOCK`."""
        if self._total == self._fenced:
            self._began = perf_counter()
        self._total += work.seconds
        work.number, work.weight_before = self.fences + 1, self._weight
        self._weight += 1 if work.cost is None else work.cost.weight
        if work.seconds >= LONG:
            self.busy_until = work.number
        self._works.append(work)

    def seal(self) -> int:
        """Put a fence after all the commands so far, and give its number."""
        with self.lock:
            # Counted first, so that work which is added meanwhile waits for the next one.
            self.fences += 1
            mark = _Mark(self.fences, self._total, self._began)
            try:
                mark.fence = self.stream.fence()
            except Exception as error:
                mark.failure = _failure(error)
            mark.follows, self._follows, self._fenced = self._follows, None, mark.total
            self._marks.append(mark)
        return mark.number

    def flush(self) -> None:
        """Put a fence after the works that none follows yet."""
        if self._total != self._fenced:
            self.seal()

    def _mark(self, number: int) -> _Mark | None:
        """The first fence from this number on, unless that is reached."""
        while self.reached < number:
            with LOCK:
                marks = self._marks
                if marks and marks[-1].number >= number:
                    if marks[-1].number == number:
                        return marks[-1]
                    return next(mark for mark in marks if mark.number >= number)
                if self.reached >= number:
                    return None
            self.seal()
        return None

    def follow(self, other: Timeline, number: int) -> None:
        """Hold later commands until another timeline of this device reaches a fence."""
        fence = None if other is self else other.fence(number)
        if other is not self:
            with self.lock:
                follows = self._follows = self._follows or {}
                follows[other] = max(number, follows.get(other, 0))
                if fence is not None:
                    call_driver(self.stream.wait_for, fence)

    def fence(self, number: int) -> Any:
        mark = self._mark(number)
        return None if mark is None else mark.fence

    def poll(self, reached: int = 0, waited: bool = False) -> None:
        """Finish the works that have ended. Fences up to `reached` are known to have."""
        while self._marks and not process.STATE.forked:
            try:
                mark = self._marks[0]
            except IndexError:
                return
            if mark.fence is not None and mark.number > reached and not mark.fence.done():
                return
            if mark.follows is not None:
                for other, number in mark.follows.items():
                    other.wait(number)
            try:
                if mark.fence is not None:
                    mark.fence.wait()
            except Exception as error:
                mark.failure = _failure(error)
            # To drop another library's array may call its driver, so that is left until after.
            kept: list[object] = []
            with LOCK:
                if self._marks and self._marks[0] is mark:
                    timed = waited and mark.number == reached and mark.total > self._retired
                    self._retire(mark, timed, kept)
            kept.clear()

    def _retire(self, mark: _Mark, timed: bool, kept: list[object]) -> None:
        """A fence that was waited for is `timed`. Of any other, only a longest time is known."""
        now, expected = perf_counter(), max(mark.total - self._retired, BRIEFEST)
        scale = (now - mark.began) / expected
        if not timed:
            scale = min(scale, 1.0)
        elif self._retired_at > mark.began:
            scale = (now - self._retired_at) / expected
        if mark.failure is not None:
            self.failure, self.failed_at = mark.failure, mark.number
        works = self._works
        while works:
            work = works[0]
            if work.number > mark.number:
                break
            if work.cost is not None:
                work.cost.seconds = max(work.seconds * scale, work.cost.least)
            kept.append(work.keep)
            work.finish()
            works.popleft()
        self.reached, self._retired, self._retired_at = mark.number, mark.total, now
        self._marks.popleft()

    def wait(self, number: int, brief: bool = False) -> None:
        """Wait for a fence, whatever the outcome."""
        if self.reached >= number:
            return
        process.check()
        mark = self._mark(number)
        if mark is not None:
            oldest = mark.number == self.reached + 1
            waited = mark.fence is not None and self.reach(mark.fence, brief and oldest)
            self.poll(mark.number, waited and oldest)

    def reach(self, fence: Any, brief: bool) -> bool:
        """Block, and say whether there was need. An interrupt ends a wait that is not `brief`."""
        if fence.done():
            return False
        if not brief:
            deadline = perf_counter() + (1e-4 if self._shares_cpu else 1e-2)
            while perf_counter() < deadline:
                if self._shares_cpu:
                    yield_core()
                if fence.done():
                    return True
        if brief or threading.get_ident() != _MAIN_THREAD:
            _block(fence)
        else:
            _block_on_a_helper(fence)
        return True

    def drain(self) -> None:
        """Wait for all the commands so far."""
        self.wait(self.seal())

    def throttle(self) -> None:
        """Fence now and then, and keep a program that never waits from piling up work."""
        if self._total - self._fenced < self._fence_every:
            return
        self.seal()
        self.poll()
        while True:
            with LOCK:
                marks = self._marks
                if len(marks) < 3:
                    return
                weight = self._weight - self._works[0].weight_before if self._works else 0
                if marks[-2].total - marks[0].total < MOST_SECONDS and weight < _MOST_WEIGHT:
                    return
                number = marks[0].number
            self.wait(number)


def _failure(error: Exception) -> Failure:
    if is_interrupt(error):
        raise error
    return Failure(typed(error))


def _block(fence: Any) -> None:
    try:
        fence.wait()
    except Exception as error:
        _failure(error)  # the fence raises it again for whoever retires it


def _block_on_a_helper(fence: Any) -> None:
    """A driver's wait does not return for a signal."""
    reached = threading.Lock()
    reached.acquire()

    def block() -> None:
        _block(fence)
        reached.release()

    _waiters.submit(block)
    while not reached.acquire(timeout=0.1) and not fence.done():
        pass


class Timelines:
    """The few timelines of one device."""

    def __init__(self, device: Device, on_new: Callable[[], None]) -> None:
        self.device = device
        self._on_new = on_new
        self._shared: list[Timeline] = []
        self._turn = 0
        self.every: list[Timeline] = []
        self.spare: list[Timeline] = []
        """Those that a streamed launch can have to itself, and then put back here."""

    def choose(self) -> Timeline:
        """An idle timeline if there is one."""
        for timeline in self._shared:
            if not timeline.idle:
                timeline.flush()
                timeline.poll()
            if timeline.idle:
                return timeline
        if len(self._shared) < _SHARED:
            self._shared.append(timeline := self._new())
            return timeline
        self._turn += 1
        return self._shared[self._turn % _SHARED]

    def borrow(self) -> Timeline:
        try:
            return self.spare.pop()
        except IndexError:
            return self._new()

    def _new(self) -> Timeline:
        self.every.append(timeline := Timeline(self.device))
        self._on_new()
        return timeline

    def poll(self, flushes: bool = False) -> None:
        for timeline in self.every:
            if flushes and not process.STATE.forked:
                timeline.flush()
            timeline.poll()

    def drain(self) -> None:
        """Wait for all work that has been issued."""
        for timeline in self._shared:
            if not timeline.idle:
                timeline.drain()
