"""One CUDA device: what it can do, and its memory."""

from __future__ import annotations

import mmap
from collections.abc import Callable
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
from hetmem_cuda._driver import Context, checked, explain
from hetmem_cuda._pages import REGISTRY
from hetmem_cuda._program import CudaProgram
from hetmem_cuda._stream import CudaStream


def attribute(device: Any, name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(key, device)))


def name_of(device: Any) -> str:
    return str(checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode().strip())


class _Pinner:
    def __init__(self, context: Context) -> None:
        self._context = context

    def pinned_until(self, address: int) -> int | None:
        ask, keys = partial(self._context.attempt, cu.cuPointerGetAttribute), cu.CUpointer_attribute
        unknown, start = ask(keys.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address)
        if unknown:
            return None
        end = int(start) + int(checked(ask(keys.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)))
        unmapped, pointer = ask(keys.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)
        if unmapped or int(pointer) != address or not int(start) <= address < end:
            raise UnsupportedError("another library pinned it without mapping it for this GPU")
        return end

    def register(self, start: int, end: int, writable: bool) -> bool:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        register = partial(self._context.attempt, cu.cuMemHostRegister, start, end - start)
        # Writable if the pages allow it, since a later range that overlaps this one may be written.
        (status,) = register(flags)
        if not status:
            return True
        if not writable and not register(flags | cu.CU_MEMHOSTREGISTER_READ_ONLY)[0]:
            return False
        raise UnsupportedError(f"the driver will not pin its pages: {explain(status)}")

    def unregister(self, start: int) -> None:
        # It fails only when the context is lost, and the registration has gone with that.
        self._context.attempt(cu.cuMemHostUnregister, start)


class CudaDevice(Device):
    """A block's handle is its device pointer."""

    def __init__(self, ordinal: int, target: str, driver: str) -> None:
        device = checked(cu.cuDeviceGet(ordinal))
        self._ordinal = ordinal
        self._target = target
        self._context = Context(device)
        self._pinner = _Pinner(self._context)
        self._releases: dict[Memory, Callable[[], object]] = {}
        ask = partial(attribute, device)
        memory = int(checked(cu.cuDeviceTotalMem(device)))
        self.info = DeviceInfo(
            name=name_of(device),
            type="integrated_gpu" if ask("INTEGRATED") else "discrete_gpu",
            driver=driver,
            limits=Limits(
                memory=memory,
                max_allocation=memory,
                constant_memory=ask("TOTAL_CONSTANT_MEMORY"),
                local_memory=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
                group_size=ask("MAX_THREADS_PER_BLOCK"),
            ),
            dialect=CUDA_C,
            languages=frozenset({"cuda-c"}),
            kinds=frozenset({"device", "host"}),
            # A range may be pinned in pieces, which are adjacent only at their host addresses.
            shares_host_memory=bool(
                ask("HOST_REGISTER_SUPPORTED") and ask("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")
            ),
            copies_rectangles=True,
            max_groups=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
            max_group=(ask("MAX_BLOCK_DIM_X"), ask("MAX_BLOCK_DIM_Y"), ask("MAX_BLOCK_DIM_Z")),
        )

    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        if kind not in self.info.kinds:
            raise UnsupportedError(f"{self.info.name} has no {kind} memory")
        try:
            if kind == "host":
                return self._allocate_host(nbytes, write_combined)
            pointer = int(self._context.call(cu.cuMemAlloc, nbytes))
        except (OutOfMemoryError, OverflowError):
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of {kind} memory") from None
        memory = Memory(pointer, nbytes)
        self._releases[memory] = partial(self._context.call, cu.cuMemFree, pointer)
        return memory

    def _allocate_host(self, nbytes: int, write_combined: bool) -> Memory:
        call = self._context.call
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        if write_combined:
            flags |= cu.CU_MEMHOSTALLOC_WRITECOMBINED
        base = int(call(cu.cuMemHostAlloc, nbytes + -nbytes % mmap.PAGESIZE, flags))
        if base % mmap.PAGESIZE:  # The driver packs small blocks behind other libraries' odd sizes.
            call(cu.cuMemFreeHost, base)
            base = int(call(cu.cuMemHostAlloc, nbytes + mmap.PAGESIZE, flags))
        skip = -base % mmap.PAGESIZE
        memory = Memory(
            int(call(cu.cuMemHostGetDevicePointer, base, 0)) + skip, nbytes, base + skip
        )
        self._releases[memory] = partial(call, cu.cuMemFreeHost, base)
        return memory

    def free(self, memory: Memory) -> None:
        self._releases.pop(memory)()

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        if not self.info.shares_host_memory:
            raise UnsupportedError("its driver cannot map ordinary memory; use an hm.empty array")
        pieces = REGISTRY.acquire(self._pinner, address, nbytes, writable)
        memory = Memory(address, nbytes, address)
        self._releases[memory] = partial(REGISTRY.release, self._pinner, pieces)
        return memory

    def compile(self, source: Source, binary: bytes | None) -> Program:
        if source.language not in self.info.languages:
            raise UnsupportedError(f"{self.info.name} does not build {source.language}")
        limit = self.info.limits.local_memory
        return CudaProgram(self._context, self._target, limit, source, binary)

    def create_stream(self) -> Stream:
        return CudaStream(self._context)

    def import_array(self, foreign: object) -> DeviceArray | None:
        return _exchange.import_array(foreign, self._context, self._ordinal)

    def export_array(self, array: DeviceArray) -> object:
        return _exchange.DeviceView(array, self._ordinal)
