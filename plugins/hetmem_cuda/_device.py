"""One CUDA device: what it can do, and its memory."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from hetmem.backend import (
    CUDA_C,
    Device,
    DeviceArray,
    DeviceInfo,
    Limits,
    Memory,
    MemoryKind,
    OutOfMemoryError,
    Program,
    Source,
    Stream,
    UnsupportedError,
)
from hetmem_cuda import _exchange
from hetmem_cuda._driver import Context, checked
from hetmem_cuda._graphs import bind_graph
from hetmem_cuda._handles import Handle, Handles
from hetmem_cuda._pages import REGISTRY, Piece
from hetmem_cuda._pinning import Pinner
from hetmem_cuda._program import CudaProgram
from hetmem_cuda._stream import CudaStream
from hetmem_cuda._textures import Textures


def attribute(device: Any, name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(key, device)))


def name_of(device: Any) -> str:
    return str(checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode().strip())


class CudaDevice(Device):
    """A block's handle is its device pointer."""

    def __init__(self, ordinal: int, target: str, driver: str) -> None:
        device = checked(cu.cuDeviceGet(ordinal))
        self._ordinal = ordinal
        self._target = target
        self.context = Context(device)
        ask = partial(attribute, device)
        self._pinner = Pinner(self.context, bool(ask("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")))
        # Where pageable memory is reached only by page faults and migration, pinning still pays.
        self._reaches_any_page = bool(
            ask("PAGEABLE_MEMORY_ACCESS") and ask("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES")
        )
        self._importer = _exchange.Importer(self.context, ordinal)
        # This saves a call for each foreign array of each launch.
        self.import_array = self._importer.describe  # type: ignore[method-assign]
        self._allocations: dict[Memory, Handle] = {}
        self._shares: dict[Memory, list[Piece]] = {}
        self._modules, self._graphs = Handles(self.context), Handles(self.context)
        self._textures = Textures(self.context, ask)
        memory = int(checked(cu.cuDeviceTotalMem(device)))
        self.info = DeviceInfo(
            name=name_of(device),
            type="integrated_gpu" if ask("INTEGRATED") else "discrete_gpu",
            driver=driver,
            limits=Limits(
                memory=memory,
                max_allocation=memory,
                constant_memory=ask("TOTAL_CONSTANT_MEMORY"),
                # A GPU that has nothing to opt in to may give 0 for the second.
                local_memory=max(
                    ask("MAX_SHARED_MEMORY_PER_BLOCK"), ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
                ),
                group_size=ask("MAX_THREADS_PER_BLOCK"),
            ),
            dialect=CUDA_C,
            languages=frozenset({"cuda-c"}),
            kinds=frozenset({"device", "host"}),
            shares_host_memory=self._reaches_any_page or bool(ask("HOST_REGISTER_SUPPORTED")),
            copies_rectangles=True,
            max_groups=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
            max_group=(ask("MAX_BLOCK_DIM_X"), ask("MAX_BLOCK_DIM_Y"), ask("MAX_BLOCK_DIM_Z")),
        )

    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        if kind not in self.info.kinds:
            raise UnsupportedError(f"{self.info.name} has no {kind} memory")
        direct = self.context.direct
        allocation = Handle(direct.free_host if kind == "host" else direct.free)
        try:
            if nbytes >> 63:  # The call would wrap it.
                raise OutOfMemoryError
            if kind == "host":
                memory = self._allocate_host(allocation, nbytes, write_combined)
            else:
                self.context.call_direct(direct.allocate, allocation.place, nbytes)
                memory = Memory(allocation.value, nbytes)
            self._allocations[memory] = allocation
        except OutOfMemoryError:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of {kind} memory") from None
        except BaseException:
            if allocation.pointer:
                self.context.attempt(allocation.free)
            raise
        return memory

    def _allocate_host(self, allocation: Handle, nbytes: int, write_combined: bool) -> Memory:
        context = self.context
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        if write_combined:
            flags |= cu.CU_MEMHOSTALLOC_WRITECOMBINED

        def allocate(padding: int) -> int:
            size = nbytes + padding
            context.call_direct(context.direct.allocate_host, allocation.place, size, flags)
            return allocation.value

        base = allocate(-nbytes % mmap.PAGESIZE)
        if base % mmap.PAGESIZE:  # The driver packs small blocks behind other libraries' odd sizes.
            context.call_direct(allocation.free)
            base = allocate(mmap.PAGESIZE)
        skip = -base % mmap.PAGESIZE
        mapped = int(context.call(cu.cuMemHostGetDevicePointer, base, 0))
        return Memory(mapped + skip, nbytes, base + skip)

    def free(self, memory: Memory) -> None:
        try:
            self._release(memory)
        except BaseException:
            self._release(memory)
            raise

    def _release(self, memory: Memory) -> None:
        """It is safe to call again, wherever an interrupt has stopped it."""
        if memory in self._shares:
            REGISTRY.release(self._pinner, self._shares[memory])
            del self._shares[memory]
        elif memory in self._allocations:
            self._graphs.collect()
            self._textures.release(memory)
            self.context.call_direct(self._allocations[memory].free)
            del self._allocations[memory]

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        if not self.info.shares_host_memory:
            raise UnsupportedError("its driver cannot map ordinary memory; use an hm.empty array")
        if self._reaches_any_page:
            return Memory(address, nbytes, address)
        held = REGISTRY.acquire(self._pinner, address, nbytes, writable)
        try:
            memory = Memory(self._pinner.device_pointer(address, nbytes), nbytes, address)
            self._shares[memory] = held
        except BaseException:
            REGISTRY.release(self._pinner, held)
            raise
        return memory

    def find_pinned(self, address: int, nbytes: int) -> Memory | None:
        return self._pinner.find(address, nbytes)

    def compile(self, source: Source, binary: bytes | None) -> Program:
        if source.language not in self.info.languages:
            raise UnsupportedError(f"{self.info.name} does not build {source.language}")
        self._graphs.collect()  # They hold modules.
        limit = self.info.limits.local_memory
        return CudaProgram(
            self.context, self._modules, self._textures, self._target, limit, source, binary
        )

    def bind_sequence(self, launches: Sequence[Any]) -> Any:
        return bind_graph(self.context, self._graphs, launches)

    def texture_limit(self, dtype: Any, channels: int) -> tuple[int, int]:
        return self._textures.limit(dtype, channels)

    def create_stream(self) -> Stream:
        return CudaStream(self.context)

    def import_array(self, foreign: object) -> DeviceArray | None:
        return self._importer.describe(foreign)

    def export_array(self, array: DeviceArray) -> object:
        return _exchange.DeviceView(array, self._ordinal)
