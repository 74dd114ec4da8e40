"""A non-blocking CUDA stream, with one driver call for each command.

A stream or an event names its own context, so each call is first made with whatever context the
thread has. Only if the driver objects is it made again, with the device's pushed.
"""

from __future__ import annotations

from typing import Any
from weakref import ref

from cuda.bindings import driver as cu

from hetmem.backend import Fence, Location, Span, Stream
from hetmem_cuda import _packing
from hetmem_cuda._direct import EntryPoints, launcher
from hetmem_cuda._driver import Context, Status, checked, failure
from hetmem_cuda._pages import REGISTRY
from hetmem_cuda._program import Constants, Inputs

_NOT_READY = int(Status.CUDA_ERROR_NOT_READY)
_STREAM_WORD = _packing.STREAM_AT // 8
_registered, _reach = REGISTRY.pieces, REGISTRY.reach


class _Fence(Fence):
    """The stream sets the fields, since an `__init__` would cost a Python call."""

    __slots__ = ("direct", "event", "reached")
    direct: EntryPoints
    event: int
    reached: bool

    def done(self) -> bool:
        if self.reached:
            return True
        if status := self.direct.query_event(self.event):
            return status != _NOT_READY
        self.reached = True
        return True

    def wait(self) -> None:
        if not self.reached:
            if status := self.direct.synchronize_event(self.event):
                raise failure(status)
            self.reached = True


class _Lease(ref[_Fence]):
    """A fence's use of an event. Its callback is C, since Python drops a finaliser's interrupt."""

    __slots__ = ("event", "number")
    event: int
    number: int


def _pointer(location: Location) -> int:
    if isinstance(location, int):
        return location
    memory, offset = location
    return (memory.address or memory.handle) + offset


class CudaStream(Stream):
    """It is given one command at a time, so every launch can use the same buffer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._direct = context.direct
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._handle = int(context.call(cu.cuStreamCreate, int(flags)))

        self._buffer = buffer = _packing.LaunchBuffer()
        self._launch, self._config, self._extra = buffer.bytes, buffer.config, buffer.extra
        self._packed = b""
        """What the buffer holds."""
        self._launch_words = memoryview(self._launch).cast("B").cast("Q")
        self.launch = launcher(self._handle, self.launch)  # type: ignore[method-assign,assignment]

        self._leases: dict[int, _Lease] = {}  # A weak reference calls back only while it is kept.
        self._ended: list[_Lease] = []
        self._end_lease = self._ended.append

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        # This spells out `_pointer`, to save two Python calls.
        if isinstance(source, Span):
            source = (source.memory.address or source.memory.handle) + source.offset
        if isinstance(target, Span):
            target = (target.memory.address or target.memory.handle) + target.offset
        while True:
            # The driver judges a range by its first byte. It refuses one that runs out of pinned
            # memory, and reads one that runs into pinned memory at once, out of the stream's order.
            part = _reach(target, _reach(source, nbytes)) if _registered else nbytes
            if self._direct.copy(target, source, part, self._handle):
                self._context.call_direct(self._direct.copy, target, source, part, self._handle)
            if part == nbytes:
                return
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
            result = self._context.attempt(cu.cuMemcpy2DAsync, plan, self._handle)
            if result[0] != Status.CUDA_ERROR_INVALID_VALUE:
                checked(result)
                return
        # Halving closes in on the rows that cross the edge of a registered range or an allocation.
        half = rows // 2
        for first, count in ((0, half), (half, rows - half)):
            read, write = source + first * source_pitch, target + first * target_pitch
            self.copy_rectangle(read, source_pitch, write, target_pitch, width, count)

    def launch(self, bound: Any) -> None:
        function, packed, inputs, _ = bound
        if inputs is not None:
            self._context.attempt(self._launch_with_inputs, function, packed, inputs)
            return
        if packed is None:
            if self._direct.launch_graph(function, self._handle):
                self._context.call_direct(self._direct.launch_graph, function, self._handle)
            return
        if packed is not self._packed:
            self._launch.raw = self._packed = packed
            self._launch_words[_STREAM_WORD] = self._handle
        if self._direct.launch(self._config, function, 0, self._extra):
            self._context.call_direct(self._direct.launch, self._config, function, 0, self._extra)

    def _launch_with_inputs(self, function: int, packed: bytes, inputs: Inputs) -> None:
        for rectangle in inputs.textures:
            self.copy_rectangle(*rectangle)
        if inputs.constants is None:
            self.launch((function, packed, None, None))
        else:
            self._launch_with_constants(function, packed, inputs.constants)

    def _launch_with_constants(self, function: int, packed: bytes, constants: Constants) -> None:
        uploads, lock, unused = constants
        with lock:
            if status := self._direct.wait_event(self._handle, unused, 0):
                raise failure(status)
            try:
                for upload in uploads:
                    self.copy(*upload)
                self.launch((function, packed, None, None))
            finally:
                status = self._direct.record_event(unused, self._handle)
        if status:
            raise failure(status)

    def fence(self) -> Fence:
        if self._ended:
            # A stream that waits for the event keeps the state it had, so it can be recorded again.
            ended = self._ended.pop()
            event, number = ended.event, ended.number
        else:
            event, number = self._context.create_event(), len(self._leases)
        fence = _Fence()
        fence.direct, fence.event, fence.reached = self._direct, event, False
        lease = self._leases[number] = _Lease(fence, self._end_lease)
        lease.event, lease.number = event, number
        if self._direct.record_event(event, self._handle):
            self._context.call_direct(self._direct.record_event, event, self._handle)
        return fence

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        if not fence.reached and self._direct.wait_event(self._handle, fence.event, 0):
            self._context.call_direct(self._direct.wait_event, self._handle, fence.event, 0)

    def follow(self, foreign: object) -> bool:
        # The exchange protocols name only a library's current stream, and its work on the array
        # may be on any other. All of those are in the primary context.
        if self._direct.synchronize_context(self._context.handle):
            self._context.call(cu.cuCtxSynchronize)
        return True
