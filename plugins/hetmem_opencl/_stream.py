"""An in-order OpenCL queue as a stream."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl

from hetmem.backend import Fence, Location, Span, Stream, abandon_after_fork, host_bytes
from hetmem_opencl._errors import translate
from hetmem_opencl._exchange import finish_work_on

_COMPLETE = cl.command_execution_status.COMPLETE


class _Fence(Fence):
    def __init__(self, event: Any) -> None:
        self.event = event
        abandon_after_fork(self)

    def done(self) -> bool:
        return _has_ended(self.event)

    def wait(self) -> None:
        try:
            self.event.wait()
        except cl.Error as error:
            raise translate(error) from None


def _has_ended(event: Any) -> bool:
    try:
        return bool(event.command_execution_status <= _COMPLETE)  # Failures are below it.
    except cl.Error:
        return True


def _end(location: Location, reach: int) -> tuple[Any, int | None]:
    """A buffer and the offset in it, or host bytes and None."""
    if not isinstance(location, Span):
        return host_bytes(location, reach), None
    memory, offset = location
    if memory.address is not None and memory.handle.staging:
        return host_bytes(memory.address + offset, reach), None
    return memory.handle.buffer, offset


class OpenCLStream(Stream):
    """`_last` is the event of the queue's last command, or None if that is not known.

    A command clears it before it calls the driver, since an interrupt can lose the call's result.
    """

    def __init__(self, context: Any) -> None:
        self._queue = cl.CommandQueue(context)
        self._last: Any = None
        # Dropping the event of a copy to or from the host waits for it, so it is kept till it ends.
        self._host_copies: deque[Any] = deque()
        abandon_after_fork(self)

    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        reader, read_at = _end(source, nbytes)
        writer, write_at = _end(target, nbytes)
        if read_at is None and write_at is None:
            self._copy_on_host(reader, nbytes, writer, nbytes, nbytes, 1)
        elif read_at is None:
            self._enqueue(writer, reader, dst_offset=write_at, is_blocking=False)
        elif write_at is None:
            self._enqueue(writer, reader, src_offset=read_at, is_blocking=False)
        else:
            self._enqueue(
                writer, reader, src_offset=read_at, dst_offset=write_at, byte_count=nbytes
            )

    def copy_rectangle(
        self,
        source: Location,
        source_pitch: int,
        target: Location,
        target_pitch: int,
        width: int,
        rows: int,
    ) -> None:
        reader, read_at = _end(source, (rows - 1) * source_pitch + width)
        writer, write_at = _end(target, (rows - 1) * target_pitch + width)
        if read_at is None and write_at is None:
            self._copy_on_host(reader, source_pitch, writer, target_pitch, width, rows)
            return
        if source_pitch != target_pitch and reader is writer:
            whole = 0  # Within one buffer, OpenCL takes only equal pitches.
        else:
            # Some drivers want the whole pitch of the last row to lie inside the buffer.
            ends = ((reader, read_at, source_pitch), (writer, write_at, target_pitch))
            whole = min(rows, *((b.size - at) // pitch for b, at, pitch in ends if at is not None))
        if whole:
            self._rectangle(
                reader, read_at, source_pitch, writer, write_at, target_pitch, (width, whole)
            )
        for row in range(whole, rows):
            self.copy(_past(source, row * source_pitch), _past(target, row * target_pitch), width)

    def _rectangle(
        self,
        reader: Any,
        read_at: int | None,
        source_pitch: int,
        writer: Any,
        write_at: int | None,
        target_pitch: int,
        region: tuple[int, int],
    ) -> None:
        if read_at is not None and write_at is not None:
            self._enqueue(
                writer,
                reader,
                src_origin=(read_at, 0),
                dst_origin=(write_at, 0),
                region=region,
                src_pitches=(source_pitch,),
                dst_pitches=(target_pitch,),
            )
            return
        up = read_at is None
        self._enqueue(
            writer,
            reader,
            buffer_origin=(write_at if up else read_at, 0),
            host_origin=(0, 0),
            region=region,
            buffer_pitches=(target_pitch if up else source_pitch,),
            host_pitches=(source_pitch if up else target_pitch,),
            is_blocking=False,
        )

    def _enqueue(self, writer: Any, reader: Any, **how: Any) -> None:
        copies = self._host_copies
        while copies and _has_ended(copies[0]):
            copies.popleft()
        self._last = None
        try:
            self._last = cl.enqueue_copy(self._queue, writer, reader, **how)
        except cl.Error as error:
            raise translate(error) from None
        if "is_blocking" in how:
            copies.append(self._last)

    def finish(self) -> None:
        try:
            self._queue.finish()
        except cl.Error as error:
            raise translate(error) from None

    def _copy_on_host(
        self, reader: Any, source_pitch: int, writer: Any, target_pitch: int, width: int, rows: int
    ) -> None:
        self.finish()  # OpenCL has no command that copies from host memory to host memory.
        into = np.ndarray((rows, width), np.uint8, writer, strides=(target_pitch, 1))
        into[:] = np.ndarray((rows, width), np.uint8, reader, strides=(source_pitch, 1))

    def launch(self, bound: Any) -> None:
        program, token, values, items, group = bound
        self._last = None
        try:
            self._last = program.enqueue(self._queue, token, values, items, group)
        except cl.Error as error:
            raise translate(error) from None

    def fence(self) -> Fence:
        # The queue is in order, so its last command's event is as good as a marker, and is free.
        event, self._last = self._last, None
        try:
            if event is None:
                event = cl.enqueue_marker(self._queue)
            self._queue.flush()
        except cl.Error as error:
            raise translate(error) from None
        return _Fence(event)

    def wait_for(self, fence: Fence) -> None:
        assert isinstance(fence, _Fence)
        if not fence.done():
            self._last = None
            try:
                self._last = cl.enqueue_barrier(self._queue, wait_for=[fence.event])
            except cl.Error as error:
                raise translate(error) from None

    def follow(self, foreign: object) -> None:
        try:
            finish_work_on(foreign)
        except cl.Error as error:
            raise translate(error) from None


def _past(location: Location, step: int) -> Location:
    if isinstance(location, Span):
        return Span(location.memory, location.offset + step)
    return location + step
