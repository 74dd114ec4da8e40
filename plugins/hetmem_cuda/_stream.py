"""A non-blocking CUDA stream, with one driver call for each command.

A stream or an event names its own context, so each call is first made with whatever context the
thread has. Only if the driver objects is it made again, with the device's pushed.
"""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from hetmem.backend import Fence, Location, Stream
from hetmem_cuda._driver import Context, Status, checked
from hetmem_cuda._pages import REGISTRY

_NOT_READY = Status.CUDA_ERROR_NOT_READY
_registered, _reach = REGISTRY.pieces, REGISTRY.reach
_copy = cu.cuMemcpyAsync
_record = cu.cuEventRecord
_query = cu.cuEventQuery
_synchronize = cu.cuEventSynchronize
_wait_event = cu.cuStreamWaitEvent


class _Fence(Fence):
    __slots__ = ("_reached", "_spare", "event")

    def __init__(self, event: Any, spare: list[Any]) -> None:
        self.event = event
        self._spare = spare
        self._reached = False

    def done(self) -> bool:
        if self._reached:
            return True
        status = _query(self.event)[0]
        self._reached = not status
        return bool(status != _NOT_READY)

    def wait(self) -> None:
        if not self._reached:
            checked(_synchronize(self.event))
            self._reached = True

    def __del__(self) -> None:
        # A stream that waits for the event keeps the state it had, so it can be recorded again.
        self._spare.append(self.event)


def _pointer(location: Location) -> int:
    if isinstance(location, int):
        return location
    memory, offset = location
    return (memory.address or memory.handle) + offset


class CudaStream(Stream):
    def __init__(self, context: Context) -> None:
        self._context = context
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = context.call(cu.cuStreamCreate, int(flags))
        self._spare_events: list[Any] = []

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        source, target = _pointer(source), _pointer(target)
        while nbytes:
            # The driver judges a range by its first byte. It refuses one that runs out of pinned
            # memory, and reads one that runs into pinned memory at once, out of the stream's order.
            part = _reach(target, _reach(source, nbytes)) if _registered else nbytes
            if _copy(target, source, part, self._stream)[0]:
                self._context.call(_copy, target, source, part, self._stream)
            source, target, nbytes = source + part, target + part, nbytes - part

    def copy_rectangle(
        self,
        source: Location,
        source_pitch: int,
        target: Location,
        target_pitch: int,
        width: int,
        rows: int,
    ) -> None:
        source, target = _pointer(source), _pointer(target)
        if rows == 1:
            self.copy(source, target, width)
            return
        reads, writes = (rows - 1) * source_pitch + width, (rows - 1) * target_pitch + width
        if _reach(source, reads) == reads and _reach(target, writes) == writes:
            plan = cu.CUDA_MEMCPY2D()
            plan.srcMemoryType = plan.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
            plan.srcDevice, plan.srcPitch = source, source_pitch
            plan.dstDevice, plan.dstPitch = target, target_pitch
            plan.WidthInBytes, plan.Height = width, rows
            result = self._context.attempt(cu.cuMemcpy2DAsync, plan, self._stream)
            if result[0] != Status.CUDA_ERROR_INVALID_VALUE:
                checked(result)
                return
        # Halving closes in on the rows that cross the edge of a registered range or an allocation.
        half = rows // 2
        for first, count in ((0, half), (half, rows - half)):
            read, write = source + first * source_pitch, target + first * target_pitch
            self.copy_rectangle(read, source_pitch, write, target_pitch, width, count)

    def launch(self, bound: Any) -> None:
        start, parameters, uploads, held = bound
        if uploads:
            self._launch_with_constants(start, parameters, uploads, held[0])
        elif start(self._stream, parameters, 0)[0]:
            self._context.call(start, self._stream, parameters, 0)

    def _launch_with_constants(
        self, start: Any, parameters: int, uploads: list[tuple[int, int, int]], program: Any
    ) -> None:
        with program.symbols_lock:
            self._call(_wait_event, self._stream, program.symbols_free, 0)
            try:
                for symbol, pointer, nbytes in uploads:
                    self.copy(pointer, symbol, nbytes)
                self._call(start, self._stream, parameters, 0)
            finally:
                self._call(_record, program.symbols_free, self._stream)

    def _call(self, function: Any, *arguments: Any) -> None:
        """The hot methods spell this out, to save a Python call."""
        if function(*arguments)[0]:
            self._context.call(function, *arguments)

    def fence(self) -> Fence:
        spare = self._spare_events
        if spare:
            event = spare.pop()
        else:
            flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            event = self._context.call(cu.cuEventCreate, int(flags))
        if _record(event, self._stream)[0]:
            self._context.call(_record, event, self._stream)
        return _Fence(event, spare)

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        self._call(_wait_event, self._stream, fence.event, 0)

    def follow(self, foreign: object) -> None:
        # The exchange protocols name only a library's current stream, and its work on the array
        # may be on any other. All of those are in the primary context.
        self._context.call(cu.cuCtxSynchronize)
