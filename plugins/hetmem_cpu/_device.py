"""The two reference devices: one shares the host's memory, and one keeps its own."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetmem.backend import (
    Argument,
    Device,
    DeviceArray,
    DeviceError,
    DeviceInfo,
    Limits,
    Location,
    Memory,
    MemoryKind,
    OutOfMemoryError,
    Program,
    Source,
    Span,
    Stream,
    Triple,
    UnsupportedError,
    WorkerStream,
    host_bytes,
    is_interrupt,
)

_GROUP_SIZE = 1024
_Bytes = NDArray[np.uint8]


class _Block:
    """A handle that `free` empties, so that a late use is an error and not a crash."""

    def __init__(self, data: _Bytes) -> None:
        self.data: _Bytes | None = data


def _rest(span: Span) -> _Bytes:
    block: _Block = span.memory.handle
    if block.data is None:
        raise DeviceError("a command used memory that had been freed")
    return block.data[span.offset :]


def _rows(location: Location, pitch: int, width: int, rows: int) -> _Bytes:
    reach = (rows - 1) * pitch + width
    data = _rest(location) if isinstance(location, Span) else host_bytes(location, reach)
    return np.ndarray((rows, width), np.uint8, data, strides=(pitch, 1))


class _Program(Program):
    max_group_size = _GROUP_SIZE

    def __init__(self, function: Callable[[Triple, Triple, Sequence[Any]], None]) -> None:
        self._function = function

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        return partial(self._run, groups, group, tuple(arguments))

    def _run(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> None:
        self._function(groups, group, [_rest(a) if isinstance(a, Span) else a for a in arguments])


class _Stream(WorkerStream):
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
        self.submit(
            lambda: np.copyto(
                _rows(target, target_pitch, width, rows), _rows(source, source_pitch, width, rows)
            )
        )

    def launch(self, bound: Any) -> None:
        self.submit(bound)


def _physical_memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    except (AttributeError, ValueError) as error:
        if is_interrupt(error):
            raise
        return 1 << 40  # The system will not say, so its allocator is left to refuse.


class ReferenceDevice(Device):
    def __init__(self, *, shares: bool) -> None:
        memory = _physical_memory()
        kinds: set[MemoryKind] = {"device", "host", "shared"} if shares else {"device"}
        self.info = DeviceInfo(
            name="Reference, shared memory" if shares else "Reference, separate memory",
            type="cpu" if shares else "other",
            driver=f"NumPy {np.__version__}",
            # A typical GPU's figures, so that a kernel that fits here is likely to fit there.
            limits=Limits(
                memory=memory,
                max_allocation=memory,
                constant_memory=64 << 10,
                local_memory=64 << 10,
                group_size=_GROUP_SIZE,
            ),
            dialect=None,
            kinds=frozenset(kinds),
            shares_host_memory=shares,
            copies_rectangles=True,
        )

    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        if kind not in self.info.kinds:
            raise UnsupportedError(f"{self.info.name} has no {kind} memory")
        if nbytes > (limit := self.info.limits.max_allocation):
            raise OutOfMemoryError(f"{nbytes} bytes were asked for, and the host has {limit}")
        try:
            padded = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
        except MemoryError as error:
            if is_interrupt(error):
                raise
            raise OutOfMemoryError(f"the host cannot spare {nbytes} bytes") from None
        data = padded[-padded.ctypes.data % mmap.PAGESIZE :][:nbytes]
        return Memory(_Block(data), nbytes, None if kind == "device" else data.ctypes.data)

    def free(self, memory: Memory) -> None:
        memory.handle.data = None

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        if not self.info.shares_host_memory:
            raise UnsupportedError("it keeps a memory of its own, and cannot see the host's")
        return Memory(_Block(host_bytes(address, nbytes, writable=writable)), nbytes, address)

    def compile(self, source: Source, binary: bytes | None) -> Program:
        if source.function is None:
            raise UnsupportedError(f"the reference runs Python kernels, not {source.language}")
        return _Program(source.function)

    def create_stream(self) -> Stream:
        return _Stream()

    def export_array(self, array: DeviceArray) -> object:
        block, offset = array.start
        data = _rest(Span(block))
        window = host_bytes(
            data.ctypes.data, data.size, owner=(data, array), writable=not array.readonly
        )
        return np.ndarray(array.shape, array.dtype, window, offset, array.strides)
