"""One SYCL device: what it can do, and its unified shared memory."""

from __future__ import annotations

import mmap
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any

import dpctl
import dpctl.memory

from hetmem.backend import (
    OPENCL_C,
    Device,
    DeviceArray,
    DeviceInfo,
    Limits,
    Memory,
    MemoryKind,
    OutOfMemoryError,
    Program,
    SharedPages,
    Source,
    Span,
    Stream,
    UnsupportedError,
    abandon_after_fork,
    is_interrupt,
)
from hetmem_sycl import _exchange, _level_zero, _library, _sharing
from hetmem_sycl._abilities import abilities_of
from hetmem_sycl._program import SyclProgram, references_for
from hetmem_sycl._references import References
from hetmem_sycl._spirv import Compiler
from hetmem_sycl._stream import SyclStream

_USM: dict[MemoryKind, Any] = {
    "device": dpctl.memory.MemoryUSMDevice,
    "host": dpctl.memory.MemoryUSMHost,
    "shared": dpctl.memory.MemoryUSMShared,
}
_STAGGERED_FROM, _STAGGER_PERIOD = 2 << 20, 16 * mmap.PAGESIZE
_STAGGERS = cycle(range(0, _STAGGER_PERIOD, mmap.PAGESIZE))
"""Intel's CPU runtime lays large blocks a round distance apart. On some CPUs, a kernel that uses
two such blocks runs at half speed, so each starts a page later than the last."""


class SyclDevice(Device):
    """A block's handle is its pointer. With a `compiler`, kernels are built through SPIR-V."""

    def __init__(self, device: Any, compiler: Compiler | None) -> None:
        self._device = device
        self._compiler = compiler
        self._allocations: dict[Memory, Any] = {}
        abandon_after_fork(self)
        self._abilities = abilities = abilities_of(device)
        kind = abilities.type
        # A discrete GPU that takes system pointers migrates their pages, which is a copy.
        takes_any = device.has_aspect_usm_system_allocations and kind != "discrete_gpu"
        self._pages: SharedPages | None = None
        self._shares: set[Memory] = set()
        if device.is_gpu and not takes_any:
            self._pages = _sharing.pages_of(device.sycl_platform.default_context)
        route = f"{device.backend.name}{', SPIR-V' if compiler else ''}"
        self.info = DeviceInfo(
            name=device.name.strip(),
            type=kind,
            driver=f"SYCL ({route}) {device.driver_version}",
            limits=Limits(
                memory=device.global_mem_size,
                max_allocation=device.max_mem_alloc_size,
                constant_memory=abilities.constant_memory,
                local_memory=device.local_mem_size,
                group_size=device.max_work_group_size,
            ),
            dialect=OPENCL_C,
            languages=frozenset({"opencl-c", "spirv"}),
            kinds=frozenset(k for k in _USM if getattr(device, f"has_aspect_usm_{k}_allocations")),
            shares_host_memory=takes_any or self._pages is not None,
            doubles=device.has_aspect_fp64,
            wide_atomics=device.has_aspect_atomic64,
            host_atomics=abilities.host_atomics,
            max_group=tuple(device.max_work_item_sizes3d[::-1]),
        )

    @cached_property
    def _queue(self) -> Any:
        """dpnp's own queue. Its context is the platform's default, the only one DLPack knows."""
        return dpctl.get_device_cached_queue(self._device)

    @cached_property
    def _context(self) -> Any:
        return _library.pointer(self._queue.sycl_context.addressof_ref())

    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        if kind not in self.info.kinds:
            raise UnsupportedError(f"{self.info.name} has no {kind} memory")
        if nbytes > (limit := self.info.limits.max_allocation):
            raise OutOfMemoryError(
                f"{nbytes} bytes were asked for, and the driver allows {limit} in one allocation"
            )
        # Drivers refuse an alignment as large as a page, so the block is aligned inside.
        slack, phase = 0 if kind == "device" else mmap.PAGESIZE, 0
        if kind == "device" and self.info.type == "cpu" and nbytes >= _STAGGERED_FROM:
            slack, phase = _STAGGER_PERIOD, next(_STAGGERS)
        slack = 0 if nbytes + slack > limit else slack
        try:
            usm = _USM[kind](nbytes + slack, alignment=64, queue=self._queue)
        except (dpctl.memory.USMAllocationError, MemoryError) as error:
            if is_interrupt(error):
                raise
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of {kind} memory") from None
        pointer = usm.__sycl_usm_array_interface__["data"][0]
        pointer += (phase - pointer) % (slack or 1)
        memory = Memory(pointer, nbytes, None if kind == "device" else pointer)
        self._allocations[memory] = usm
        return memory

    def free(self, memory: Memory) -> None:
        self._allocations.pop(memory, None)
        if self._pages is not None and memory in self._shares:
            self._shares.remove(memory)
            self._pages.release(memory.handle, memory.handle + memory.nbytes)

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        if not self.info.shares_host_memory:
            raise UnsupportedError("its kernels reach only USM memory; use an hm.empty array")
        if self._pages is None:
            return Memory(address, nbytes, address)
        start, stop = self._pages.acquire(address, nbytes)
        self._shares.add(memory := Memory(start, stop - start, start))
        return memory

    def _is_shared(self, address: int) -> bool:
        """Such memory is USM to the driver, but only until its last share is freed."""
        return self._pages is not None and self._pages.locate(address) is not None

    def find_pinned(self, address: int, nbytes: int) -> Memory | None:
        # SYCL does not tell where an allocation ends, so both ends of the range are asked about.
        last = address + nbytes - 1
        if self._is_pinned(address) and self._is_pinned(last):
            return Memory(address, nbytes, address)
        return None

    def _is_pinned(self, address: int) -> bool:
        # The driver is asked again, since another thread may have just ended a share.
        return (
            _library.pointer_type(address, self._context) == _library.USM_HOST
            and not self._is_shared(address)
            and (
                self._pages is None
                or _library.pointer_type(address, self._context) == _library.USM_HOST
            )
        )

    @cached_property
    def _references(self) -> References | None:
        return references_for(self._queue, self._compiler)

    def compile(self, source: Source, binary: bytes | None) -> Program:
        if source.language not in self.info.languages:
            raise UnsupportedError(f"{self.info.name} does not build {source.language}")
        return SyclProgram(
            self._queue, self._compiler, self._abilities, source, binary, self._references
        )

    def create_stream(self) -> Stream:
        context = self._queue.sycl_context
        queue = dpctl.SyclQueue(context, self._device, property="in_order")
        stream = SyclStream(queue, _level_zero.drives(self._device), self._pages)
        return stream if self._pages is None else self._pages.guard(stream, stream.finish)

    def import_array(self, foreign: object) -> DeviceArray | None:
        array = _exchange.import_array(foreign, self._queue)
        if array is None or self.info.host_atomics:
            return array
        memory, offset = array.start
        if _library.pointer_type(memory.handle + offset, self._context) != _library.USM_HOST:
            return array
        return replace(array, start=Span(replace(memory, address=memory.handle), offset))

    def export_array(self, array: DeviceArray) -> object:
        memory = array.start.memory
        if memory in self._shares or not _exchange.is_usm(memory.handle, self._queue):
            raise UnsupportedError(
                "SYCL libraries take only USM memory, and this is an ordinary host array. "
                'Use placement="copy", or an hm.empty array.'
            )
        return _exchange.DeviceView(array, self._queue)
