"""Sharing host memory with a driver that takes only whole pages, and no page twice."""

from __future__ import annotations

import mmap
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from hetmem._errors import DeviceError, UnsupportedError
from hetmem.backend._device import Fence, Stream
from hetmem.backend._fork import abandon_after_fork
from hetmem.backend._records import Location

_Range = tuple[int, int]
_START, _STOP = attrgetter("start"), attrgetter("stop")


class _Run:
    """Pages that the driver has as one object: exactly those of some ranges that overlap."""

    def __init__(self, ranges: Counter[_Range]) -> None:
        self.ranges = ranges
        self.start = min(start for start, _ in ranges)
        self.stop = max(stop for _, stop in ranges)
        self.handle: Any = None
        self.given = False
        """Whether the driver may have it. It is set first, since an interrupt can lose `handle`."""
        self.crossed = False
        """Whether a copy has gone through it without holding a share of it."""
        self.holders: list[weakref.ref[Any]] = []

    def is_held(self) -> bool:
        return bool([holder for holder in self.holders if holder() is not None])


def _runs_of(ranges: Counter[_Range]) -> list[_Run]:
    groups: list[Counter[_Range]] = []
    reach = 0
    for start, stop in sorted(ranges):
        if start >= reach:
            groups.append(Counter())
        groups[-1][start, stop] = ranges[start, stop]
        reach = max(reach, stop)
    return [_Run(group) for group in groups]


class SharedPages:
    """Gives a driver the pages of shared ranges, so that no two of its objects overlap.

    Ranges that have a page in common are one object, which is made anew when they change. So look
    an object up with `locate` for each command, and pass every stream through `guard`.

    `register(address, nbytes)` returns the driver's object, which is not None, or raises
    `UnsupportedError`.
    `unregister(address, handle)` undoes it. After an interrupt it can be called again, or with a
    handle of None for pages that may not have reached the driver.
    """

    def __init__(
        self, register: Callable[[int, int], Any], unregister: Callable[[int, Any], None]
    ) -> None:
        self._register, self._unregister = register, unregister
        self._lock = threading.RLock()  # Guards the runs' ranges, and the list of streams.
        self._streams: list[weakref.ref[_GuardedStream]] = []
        self._runs: list[_Run] = []
        """By address. It is replaced whole, and only while every stream's lock is held."""
        self._lacking = False
        """Whether the driver may lack a run. Kernels would not notice, so none is launched."""
        abandon_after_fork(self)

    def acquire(self, address: int, nbytes: int) -> tuple[int, int]:
        """Share a range's pages. Returns their start and end, which `release` takes."""
        end = address + nbytes
        pages = start, stop = address - address % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        with self._lock:
            old = self._meeting(start, stop)
            if old and old[0].handle is not None and old[0].start <= start and stop <= old[0].stop:
                old[0].ranges[pages] += 1
                return pages
            if any(run.is_held() for run in old):
                raise UnsupportedError("it shares a page with an array that is exported")
            ranges = Counter([pages])
            for run in old:
                ranges.update(run.ranges)
            self._pausing(lambda: self._replace(old, [_Run(ranges)], old))
        return pages

    def release(self, start: int, stop: int) -> None:
        """Undo one `acquire`. The driver keeps no page that no other range has."""
        with self._lock:
            (run,) = self._meeting(start, stop)
            if run.ranges[start, stop] > 1:
                run.ranges[start, stop] -= 1
                return
            del run.ranges[start, stop]
            new = _runs_of(run.ranges)
            if [(each.start, each.stop) for each in new] != [(run.start, run.stop)]:
                self._pausing(lambda: self._replace([run], new, new))

    def locate(self, address: int) -> tuple[Any, int] | None:
        """The driver's object that has an address, and the offset in it."""
        for run in self._meeting(address, address + 1):
            return run.handle, address - run.start
        return None

    def edges(self, address: int, nbytes: int) -> list[int]:
        """The offsets at which a guarded copy of host memory enters or leaves an object.

        For a driver that resolves addresses to its objects. Those then outlast the copy.
        """
        found = []
        for run in self._meeting(address, address + nbytes):
            run.crossed = True
            found += [run.start - address, run.stop - address]
        return [offset for offset in found if 0 < offset < nbytes]

    def hold(self, address: int, holder: object) -> Any:
        """The object that has a shared address, which stays while `holder` and its range do.

        Raises `UnsupportedError` if the object may have a neighbour's pages too, since those could
        be freed under it.
        """
        with self._lock:
            (run,) = self._meeting(address, address + 1)
            around = [(start, stop) for start, stop in run.ranges if start <= address < stop]
            if around != [(run.start, run.stop)]:
                raise UnsupportedError("it shares a page with another array that is used in place")
            run.holders = [*(h for h in run.holders if h() is not None), weakref.ref(holder)]
            return run.handle

    def guard(self, stream: Stream, drain: Callable[[], object]) -> Stream:
        """Wrap a stream, to keep its commands apart from changes. `drain` waits for them."""
        guarded = _GuardedStream(stream, drain)
        with self._lock:
            guarded.bar(self._lacking)
            self._streams = [*(s for s in self._streams if s() is not None), weakref.ref(guarded)]
        return guarded

    def _meeting(self, start: int, stop: int) -> list[_Run]:
        runs = self._runs
        return runs[bisect_right(runs, start, key=_STOP) : bisect_left(runs, stop, key=_START)]

    def _pausing(self, action: Callable[[], None], first: int = 0) -> None:
        """Act while no stream takes a command. Only `with` gives a lock back on any interrupt."""
        if first == len(self._streams):
            action()
        elif (stream := self._streams[first]()) is None:
            self._pausing(action, first + 1)
        else:
            with stream.lock:
                self._pausing(action, first + 1)

    def _replace(self, old: list[_Run], new: list[_Run], fallback: list[_Run]) -> None:
        """Go from `old` runs to `new` ones, or on any exception to those of `fallback`."""
        try:
            self._swap(old, new)
        except BaseException:
            self._bar(True)
            self._swap([run for run in (*old, *new) if run not in fallback], fallback)
            raise
        finally:
            if self._lacking:
                self._bar(any(run.handle is None and run.ranges for run in self._runs))

    def _bar(self, lacking: bool) -> None:
        self._lacking = True  # It is cleared last, so that the next change ends an interrupted one.
        for stream in self._streams:
            if (guarded := stream()) is not None:
                guarded.bar(lacking)
        self._lacking = lacking

    def _swap(self, old: list[_Run], new: list[_Run]) -> None:
        if [run for run in old if run.handle is not None and (run.ranges or run.crossed)]:
            for stream in self._streams:
                if (guarded := stream()) is not None:
                    guarded.drain()
        for run in old:
            self._take_back(run)
        runs = self._runs[:]
        for run in (*old, *new):
            at = bisect_left(runs, run.start, key=_START)
            if at < len(runs) and runs[at] is run:
                del runs[at]
        for run in new:
            runs.insert(bisect_left(runs, run.start, key=_START), run)
        self._runs = runs
        for run in new:
            if run.handle is None:
                self._take_back(run)
                run.given = True
                run.handle = self._register(run.start, run.stop - run.start)

    def _take_back(self, run: _Run) -> None:
        if run.given:
            handle, run.handle = run.handle, None
            self._unregister(run.start, handle)
            run.given = False


class _Barred:
    def launch(self, bound: Any) -> None:
        raise DeviceError(
            "the driver has refused to map again the pages of an array that is used in place. "
            "Close the buffers that are open, or free host memory."
        )


class _GuardedStream(Stream):
    def __init__(self, stream: Stream, drain: Callable[[], object]) -> None:
        self._stream = stream
        self._launcher: Stream | _Barred = stream
        self.drain = drain
        self.lock = threading.RLock()  # Held for each command that names memory.

    def bar(self, barred: bool) -> None:
        self._launcher = _Barred() if barred else self._stream

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        with self.lock:
            self._stream.copy(source, target, nbytes)

    def copy_rectangle(self, *arguments: Any, **options: Any) -> None:
        with self.lock:
            self._stream.copy_rectangle(*arguments, **options)

    def launch(self, bound: Any) -> None:
        with self.lock:
            self._launcher.launch(bound)

    def fence(self) -> Fence:
        return self._stream.fence()

    def wait_for(self, fence: Fence) -> None:
        self._stream.wait_for(fence)

    def follow(self, foreign: object) -> bool | None:
        return self._stream.follow(foreign)
