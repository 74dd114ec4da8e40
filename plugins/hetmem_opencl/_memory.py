"""Blocks of OpenCL memory, and the test of whether a driver really uses host memory in place."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np
import pyopencl as cl

from hetmem.backend import Memory, SharedPages, UnsupportedError, abandon_after_fork, host_bytes

_FLAGS = cl.mem_flags
PROBE_BYTES = 128


class Block:
    """The handle of a `Memory`."""

    def __init__(
        self,
        buffer: Any,
        *,
        backing: object = None,
        release: Callable[[], object] | None = None,
        staging: bool = False,
    ) -> None:
        self.buffer: Any = buffer
        self.backing = backing
        self.staging = staging
        """Whether it stays mapped. The device may not use it then, so copies use its address."""
        self.images: dict[object, Any] = {}
        """Those that textures in it have used."""
        self._release = release
        # Not a WeakSet, whose callback is Python code: an interrupt that lands in one is dropped.
        self._parts: set[ref[Block]] = set()
        abandon_after_fork(self)

    def part(self, offset: int) -> Block:
        """The block from `offset` on. It is freed with this one, if it lasts that long."""
        part = Block(self.buffer.get_sub_region(offset, self.buffer.size - offset))
        self._parts.add(ref(part, self._parts.discard))
        return part

    def lend(self, holder: object) -> Any:
        """The buffer, for another library. It stays the block's while `holder` lives."""
        return self.buffer

    def free(self) -> None:
        self.images.clear()
        for weak in list(self._parts):
            if (part := weak()) is not None:
                part.free()
        release, self._release = self._release, None
        if release is not None:
            release()
        # The buffer goes before the memory under it.
        self.buffer = None
        self.backing = None


class SharedBlock(Block):
    """Whole pages of ordinary host memory. Neighbours that share a page lie in one buffer."""

    backing, staging = None, False

    def __init__(self, pages: SharedPages, start: int, stop: int) -> None:
        self._pages, self._start, self._stop = pages, start, stop
        self._freed = False

    @property
    def buffer(self) -> Any:
        """It is good for one command of a guarded stream."""
        found = self._pages.locate(self._start)
        if found is None or found[0] is None:
            raise UnsupportedError("the driver has refused pages that it had accepted before")
        (buffer, parts), offset = found
        part = offset, self._stop - self._start
        if part == (0, buffer.size):
            return buffer
        if part not in parts:
            parts[part] = buffer.get_sub_region(*part)
        return parts[part]

    def part(self, offset: int) -> Block:
        return SharedBlock(self._pages, self._start + offset, self._stop)

    def lend(self, holder: object) -> Any:
        self._pages.hold(self._start, holder)
        return self.buffer

    def free(self) -> None:
        freed, self._freed = self._freed, True
        if not freed:
            self._pages.release(self._start, self._stop)


def shared_pages(wrap: Callable[[int, int], Memory]) -> SharedPages:
    """Its objects are a buffer, and the parts of it that have been asked for."""

    def unregister(_address: int, handle: Any) -> None:
        if handle is not None:
            handle[1].clear()  # The buffer goes with the last reference to it.

    return SharedPages(
        lambda address, nbytes: (wrap(address, nbytes).handle.buffer, {}), unregister
    )


def device_memory(context: Any, nbytes: int) -> Memory:
    return Memory(Block(cl.Buffer(context, _FLAGS.READ_WRITE, nbytes)), nbytes)


def pinned_memory(queue: Any, nbytes: int) -> Memory:
    """It starts on a page, as the arrays of `hm.pinned_arrays` must, unless it is too large to."""
    block, address = _pin(queue, nbytes)
    padded = nbytes + mmap.PAGESIZE
    # NVIDIA's driver packs small blocks behind others of any size.
    if address % mmap.PAGESIZE and padded <= queue.device.max_mem_alloc_size:
        block.free()
        block, address = _pin(queue, padded)
        address += -address % mmap.PAGESIZE
    return Memory(block, nbytes, address)


def _pin(queue: Any, nbytes: int) -> tuple[Block, int]:
    buffer = cl.Buffer(queue.context, _FLAGS.READ_WRITE | _FLAGS.ALLOC_HOST_PTR, nbytes)
    mapped, _ = cl.enqueue_map_buffer(
        queue, buffer, cl.map_flags.WRITE_INVALIDATE_REGION, 0, (nbytes,), np.uint8
    )
    block = Block(
        buffer, backing=mapped, release=lambda: mapped.base.release(queue).wait(), staging=True
    )
    return block, mapped.ctypes.data


def wrapped_memory(context: Any, address: int, nbytes: int, backing: object = None) -> Memory:
    """A buffer over host memory."""
    # Never READ_ONLY: Intel's GPU driver takes that as leave to copy pages that it cannot pin.
    flags = _FLAGS.READ_WRITE | _FLAGS.USE_HOST_PTR
    buffer = cl.Buffer(context, flags, hostbuf=host_bytes(address, nbytes))
    return Memory(Block(buffer, backing=backing), nbytes, address)


def aligned_memory(context: Any, nbytes: int, skew: int = 0) -> Memory:
    """New host memory that starts `skew` bytes into a page."""
    # It has its last page to itself too, since a neighbour there could be shared.
    pages = np.empty(nbytes + skew + 2 * mmap.PAGESIZE, np.uint8)
    address = pages.ctypes.data + -pages.ctypes.data % mmap.PAGESIZE + skew
    return wrapped_memory(context, address, nbytes, pages)


def svm_memory(context: Any, nbytes: int) -> Memory:
    """Fine-grain SVM. A buffer made over it has it for storage, so all blocks are used alike."""
    flags = cl.svm_mem_flags.READ_WRITE | cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER
    # Drivers refuse an alignment as large as a page, so the block is aligned inside the allocation.
    svm = cl.SVMAllocation(context, nbytes + mmap.PAGESIZE, 0, flags)
    return wrapped_memory(context, svm.svm_ptr + -svm.svm_ptr % mmap.PAGESIZE, nbytes, svm)


def is_in_place(address: int, repeat: Callable[[], object]) -> bool:
    """Whether the host and the device see each other's writes at `address`, with no mapping.

    `repeat` has the device copy the first half of PROBE_BYTES there to the second half, and waits.
    """
    first, second = host_bytes(address, PROBE_BYTES).reshape(2, -1)
    # A driver that keeps a copy may fill it at first use, and only a second round shows that.
    for value in (1, 2):
        first[:], second[:] = value, 0
        repeat()
        if (second != value).any():
            return False
    return True
