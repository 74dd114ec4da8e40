"""PyOpenCL arrays in and out, with no copy."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from hetmem.backend import DeviceArray, Memory, Span, UnsupportedError, to_dlpack
from hetmem_opencl._memory import PROBE_BYTES, Block, is_in_place

_DL_CPU = (1, 0)
_DL_OPENCL = 4


def is_array(foreign: object) -> bool:
    # Whoever has such an array has imported its module, which is too slow to import for a test.
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(foreign, module.Array)


def finish_work_on(array: Any) -> None:
    """Wait for what PyOpenCL recorded on the array, and for other kernels in its queue."""
    if is_array(array):
        array.finish()
        if array.queue is not None:
            array.queue.finish()


def describe(array: Any, memory: Memory, offset: int, identity: int) -> DeviceArray:
    return DeviceArray(
        start=Span(memory, offset + int(array.offset)),
        shape=tuple(map(int, array.shape)),
        strides=tuple(map(int, array.strides)),
        dtype=array.dtype,
        readonly=getattr(array.base_data, "hetmem_readonly", False),
        owner=array,
        identity=identity,
    )


def root_buffer(array: Any) -> tuple[Any, int]:
    """The whole buffer that holds an array's data, and where that data starts in it."""
    data = array.base_data
    if not isinstance(data, cl.MemoryObjectHolder):
        raise UnsupportedError(
            "the PyOpenCL array is held in SVM; allocate it in a buffer, which is the default"
        )
    try:
        parent = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    except cl.LogicError:
        parent = None  # Intel's CPU runtime gives a buffer over SVM a parent that is no buffer.
    if parent is None:
        return cl.Buffer.from_int_ptr(data.int_ptr), 0
    return parent, data.get_info(cl.mem_info.OFFSET)


def import_own(array: Any, addressed: bool) -> DeviceArray:
    """Describe an array in the device's own context; if `addressed`, with any host address."""
    if array.base_data is None:
        return describe(array, Memory(Block(None), 0), 0, 0)
    buffer, offset = root_buffer(array)
    address = None
    if addressed and buffer.flags & cl.mem_flags.USE_HOST_PTR:
        address = buffer.get_host_array((1,), np.uint8).ctypes.data
    memory = Memory(Block(buffer), buffer.size, address)
    # A buffer has no pointer. Its handle, spaced wider than any buffer is long, stands for one.
    return describe(array, memory, offset, buffer.int_ptr << 48)


def mapped_address(queue: Any, buffer: Any) -> tuple[Any, int]:
    """Map a buffer for reading. Returns the mapping, to be released, and its address."""
    mapped, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.uint8)
    return mapped.base, mapped.ctypes.data


def maps_in_place(queue: Any) -> bool:
    """Whether mapping a buffer of this queue's context gives the buffer's own storage."""
    half = PROBE_BYTES // 2
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, PROBE_BYTES)
    mapping, address = mapped_address(queue, buffer)
    try:
        return is_in_place(
            address,
            lambda: cl.enqueue_copy(queue, buffer, buffer, dst_offset=half, byte_count=half).wait(),
        )
    finally:
        mapping.release(queue).wait()


@cache
def _view_class() -> Any:
    from pyopencl.array import Array

    class DeviceView(Array):  # type: ignore[misc]
        """A PyOpenCL array that speaks DLPack: as host memory if it is that, else as OpenCL."""

        def __dlpack_device__(self) -> tuple[int, int]:
            on_host = getattr(self.base_data, "hetmem_address", None) is not None
            return _DL_CPU if on_host else (_DL_OPENCL, 0)

        def __dlpack__(self, *, stream: object = None, **request: Any) -> Any:
            finish_work_on(self)
            array = describe(self, Memory(None, 0), 0, 0)
            device, offset = self.__dlpack_device__(), array.start.offset
            if device == _DL_CPU:
                return to_dlpack(array, self.base_data.hetmem_address + offset, device, **request)
            handle = 0 if self.base_data is None else self.base_data.int_ptr
            return to_dlpack(array, handle, device, byte_offset=offset, **request)

    return DeviceView


def export(queue: Any, array: DeviceArray) -> object:
    memory, offset = array.start
    # Every slice of a PyOpenCL array holds its buffer object, so a private one carries the owner.
    data = cl.Buffer.from_int_ptr(memory.handle.lend(array).int_ptr)
    data.hetmem_owner = (array, memory.handle.backing)
    data.hetmem_address = memory.address
    data.hetmem_readonly = array.readonly
    shape = tuple(array.shape)
    return _view_class()(queue, shape, array.dtype, data=data, offset=offset, strides=array.strides)
