"""The device: the host's memory and cores."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import re
from contextlib import suppress
from typing import Any

import numpy as np

from hetmem.backend import (
    Device,
    DeviceArray,
    DeviceInfo,
    HostStream,
    Limits,
    Memory,
    MemoryKind,
    OutOfMemoryError,
    Program,
    Source,
    Stream,
    UnsupportedError,
    host_bytes,
    is_interrupt,
)
from hetmem_multicore._compiler import Compiler
from hetmem_multicore._program import MulticoreProgram
from hetmem_multicore._source import DIALECT

_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
_HUGE_PAGE = 2 << 20


def _physical_memory() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    except (AttributeError, ValueError) as error:
        if is_interrupt(error):
            raise
        return 1 << 40  # The system will not say, so its allocator is left to refuse.


def _processor() -> str:
    with (
        suppress(FileNotFoundError, PermissionError),
        open("/proc/cpuinfo", encoding="ascii", errors="replace") as file,
    ):
        if found := re.search(r"^model name\s*: (.+)", file.read(1024), re.MULTILINE):
            return found[1]
    return f"{platform.machine()} processor"


class MulticoreDevice(Device):
    """A block's handle is its address."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._mappings: dict[Memory, mmap.mmap] = {}
        memory = _physical_memory()
        self.info = DeviceInfo(
            name=_processor(),
            type="cpu",
            driver=compiler.identity,
            limits=Limits(
                memory=memory,
                max_allocation=memory,
                constant_memory=64 << 10,
                local_memory=256 << 10,
                group_size=MulticoreProgram.max_group_size,
            ),
            dialect=DIALECT,
            kinds=frozenset({"device", "host", "shared"}),
            shares_host_memory=True,
            shares_all_memory=True,
            copies_rectangles=True,
        )

    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        if kind not in self.info.kinds:
            raise UnsupportedError(f"{self.info.name} has no {kind} memory")
        if nbytes > (limit := self.info.limits.max_allocation):
            raise OutOfMemoryError(f"{nbytes} bytes were asked for, and the host has {limit}")
        try:
            pages = mmap.mmap(-1, nbytes, **_PRIVATE)
        except OSError as error:
            if is_interrupt(error):
                raise
            raise OutOfMemoryError(f"the host cannot spare {nbytes} bytes") from None
        if nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            try:
                pages.madvise(mmap.MADV_HUGEPAGE)
            except OSError as error:  # The system has none.
                if is_interrupt(error):
                    raise
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        memory = Memory(address, nbytes, None if kind == "device" else address)
        self._mappings[memory] = pages
        return memory

    def free(self, memory: Memory) -> None:
        self._mappings.pop(memory, None)

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        return Memory(address, nbytes, address)

    def compile(self, source: Source, binary: bytes | None) -> Program:
        if source.language != DIALECT.language or source.native:
            raise UnsupportedError(f"multicore runs hetmem's own kernels, not {source.language}")
        return MulticoreProgram(self._compiler, source, binary)

    def create_stream(self) -> Stream:
        return HostStream()

    def export_array(self, array: DeviceArray) -> object:
        block, offset = array.start
        owner = self._mappings.get(block), array
        window = host_bytes(block.handle, block.nbytes, owner=owner, writable=not array.readonly)
        return np.ndarray(array.shape, array.dtype, window, offset, array.strides)
