"""A stream for native functions on the host's cores, which it shares with hetmem's own copies."""

from __future__ import annotations

import ctypes
import mmap
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hetmem._cores import usable_cpus
from hetmem._errors import OutOfMemoryError, is_interrupt
from hetmem._threads import Helpers
from hetmem.backend._device import Fence, Stream
from hetmem.backend._host import host_bytes
from hetmem.backend._records import Location, Span
from hetmem.backend._worker import WorkerStream

try:
    from hetmem._cores import _native
except ImportError:
    _COMPILED = False
else:
    _COMPILED = True

_Task = tuple[int, bytes, int, int, bytearray, bool, object]
_ROWS = struct.Struct("6q")
_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


class HostStream(Stream):
    """A whole stream for a device that runs native code on the host's cores.

    It launches what `task` returns. The `handle` of each of the device's blocks is its address.
    Its threads keep within the affinity mask and the CPU quota, and sleep when idle.
    """

    def __init__(self) -> None:
        self._threads = usable_cpus()
        self._runner = (_NativeRunner if _COMPILED else _PythonRunner)(self._threads)
        self._scratch: mmap.mmap | None = None

    @staticmethod
    def task(
        function: int,
        data: bytes,
        count: int,
        *,
        scratch: int,
        timing: bytearray,
        owner: object,
        bounded: bool = True,
    ) -> Any:
        """Describe `count` units of work, which may run in any order and at once.

        Args:
            function: The address of `void f(const void *data, int64_t first, int64_t last, void
                *scratch)`, which does the units from `first` to before `last`.
            data: What it is passed, aligned to 8 bytes.
            scratch: How many bytes each thread needs for itself. They are aligned to 64.
            timing: A `bytearray(8)` that tasks share if their units take about as long. One that
                it shows to be brief starts on the calling thread.
            owner: What keeps the function loaded.
            bounded: Whether each unit is sure to end. If not, none runs on the calling thread,
                which has to stay free for Ctrl-C.
        """
        return function, data, count, scratch + -scratch % 64, timing, bounded, owner

    def launch(self, bound: Any) -> None:
        if bound[3]:
            self._reserve(bound[3] * self._threads)
        self._runner.run(bound, self._scratch)

    def _reserve(self, nbytes: int) -> None:
        try:
            if self._scratch is None or len(self._scratch) < nbytes:
                self._scratch = mmap.mmap(-1, nbytes, **_PRIVATE)
        except OSError as error:
            if is_interrupt(error):
                raise
            raise OutOfMemoryError(
                f"the host cannot spare {nbytes} bytes for work-groups. Use a smaller group."
            ) from None

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        self.copy_rectangle(source, nbytes, target, nbytes, nbytes, 1)

    def copy_rectangle(
        self,
        source: Location,
        source_pitch: int,
        target: Location,
        target_pitch: int,
        width: int,
        rows: int,
    ) -> None:
        ends = _address(target), _address(source)
        self._runner.copy_rows(*ends, width, rows, target_pitch, source_pitch)

    def fence(self) -> Fence:
        return self._runner.fence()

    def wait_for(self, fence: Fence) -> None:
        self._runner.wait_for(fence)


def _address(location: Location) -> int:
    return location.memory.handle + location.offset if isinstance(location, Span) else location


class _NativeFence(Fence):
    def __init__(self, stream: object, number: int) -> None:
        self.stream, self.number = stream, number

    def done(self) -> bool:
        return not self.number or _native.ended(self.stream) >= self.number

    def wait(self) -> None:
        if not self.done():
            _native.wait_until(self.stream, self.number)


class _NativeRunner:
    """Each command is one call into C, which no interrupt divides and whose threads need no GIL."""

    _COPY_PICOSECONDS = 100
    """For a byte. Page faults make measured copies too unlike to learn from."""

    def __init__(self, threads: int) -> None:
        self._stream = _native.new_stream(threads)
        self.run: Callable[[_Task, mmap.mmap | None], None] = partial(_native.launch, self._stream)

    def copy_rows(self, target: int, source: int, width: int, rows: int, *pitches: int) -> None:
        data = _ROWS.pack(target, source, width, rows, *pitches)
        timing = bytearray(struct.pack("q", self._COPY_PICOSECONDS))
        self.run((_native.rows_copier(), data, width * rows, 0, timing, True, None), None)

    def fence(self) -> Fence:
        return _NativeFence(self._stream, _native.pending(self._stream))

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _NativeFence)
        if not fence.done():
            _native.follow(self._stream, fence.stream, fence.number)


_Work = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_PIECES_EACH = 4
_helpers = Helpers(255)


class _PythonRunner(WorkerStream):
    """For a hetmem that was installed with no C compiler."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._threads = threads

    def run(self, task: _Task, scratch: mmap.mmap | None) -> None:
        self.submit(partial(_share_out, task, scratch, self._threads))

    def copy_rows(self, target: int, source: int, width: int, rows: int, *pitches: int) -> None:
        into, out_of = [
            np.ndarray((rows, width), np.uint8, host_bytes(at, (rows - 1) * p + width), 0, (p, 1))
            for at, p in zip((target, source), pitches, strict=True)
        ]
        self.submit(partial(np.copyto, into, out_of))

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        raise NotImplementedError

    def launch(self, bound: Any) -> None:
        raise NotImplementedError


def _share_out(task: _Task, scratch: mmap.mmap | None, threads: int) -> None:
    function, data, count, each, *_ = task
    work, threads = _Work(function), min(threads, count)
    base = ctypes.addressof(ctypes.c_char.from_buffer(scratch)) if scratch else 0
    piece = -(-count // (threads * _PIECES_EACH))
    starts = list(range(0, count, piece))[::-1]
    locks = [threading.Lock() for _ in range(threads)]

    def take_pieces(me: int) -> None:
        with locks[me]:
            while True:
                try:
                    first = starts.pop()
                except IndexError:
                    return
                work(data, first, min(first + piece, count), base + me * each)

    for me in range(1, threads):
        _helpers.submit(partial(take_pieces, me))
    take_pieces(0)
    for lock in locks:
        with lock:
            pass
