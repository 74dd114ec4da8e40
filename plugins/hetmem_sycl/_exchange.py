"""dpnp's and dpctl's arrays in and out, with no copy."""

from __future__ import annotations

from typing import Any

import dpctl
import numpy as np
from dpctl.memory import MemoryUSMDevice, MemoryUSMHost, MemoryUSMShared
from dpctl.utils import SequentialOrderManager

from hetmem.backend import (
    DeviceArray,
    UnsupportedError,
    array_at,
    from_dlpack,
    is_interrupt,
    to_dlpack,
)
from hetmem_sycl import _library

_DL_ONEAPI = 14
_USM_OBJECTS = (MemoryUSMDevice, MemoryUSMHost, MemoryUSMShared)


class DeviceView:
    """USM memory, for `dpnp.from_dlpack` and for readers of the SYCL array interface."""

    def __init__(self, array: DeviceArray, queue: Any) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.sycl_queue = queue
        self._array = array
        self.readonly = array.readonly
        self.queues = [queue]
        """Those on which its consumers may queue work."""
        # Under both protocols dpnp wants the lowest byte, and an offset to the first element.
        axes = zip(array.shape, array.strides, strict=True)
        self._offset = -sum(min(stride, 0) * max(length - 1, 0) for length, stride in axes)
        self._lowest = array.start.memory.handle + array.start.offset - self._offset

    def __repr__(self) -> str:
        return f"<SYCL device view of {self.dtype} {self.shape}>"

    @property
    def __sycl_usm_array_interface__(self) -> dict[str, Any]:
        array, itemsize = self._array, self.dtype.itemsize
        if any(stride % itemsize for stride in array.strides):
            raise BufferError(f"SYCL cannot step {array.strides} bytes over {self.dtype} elements")
        return {
            "version": 1,
            "data": (self._lowest, array.readonly),
            "offset": self._offset // itemsize,
            "shape": self.shape,
            "strides": tuple(stride // itemsize for stride in array.strides),
            "typestr": self.dtype.str,
            "syclobj": self.sycl_queue,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_ONEAPI, self.sycl_queue.sycl_device.get_device_id()

    def __dlpack__(self, *, stream: object = None, **request: Any) -> Any:
        if isinstance(stream, dpctl.SyclQueue) and stream not in self.queues:
            self.queues.append(stream)
        device = self.__dlpack_device__()
        # dpnp 0.20 raises TypeError for a null pointer, and gives its own empty arrays a real one.
        return to_dlpack(
            self._array,
            self._lowest,
            device,
            byte_offset=self._offset,
            null_if_empty=False,
            **request,
        )


def is_usm(pointer: int, queue: Any) -> bool:
    return bool(_library.pointer_type(pointer, queue.sycl_context.addressof_ref()))


def _speaks_oneapi(foreign: Any) -> bool:
    return hasattr(foreign, "__dlpack_device__") and foreign.__dlpack_device__()[0] == _DL_ONEAPI


def _from_interface(foreign: Any, interface: dict[str, Any]) -> DeviceArray:
    dtype = np.dtype(interface["typestr"])
    strides = interface.get("strides")
    # The interface's flag means read-only, but dpctl's own memory objects set it for writable.
    flag = bool(interface["data"][1])
    writable = flag if isinstance(foreign, _USM_OBJECTS) else not flag
    writable = getattr(getattr(foreign, "flags", None), "writable", writable)
    return array_at(
        interface["data"][0] + interface.get("offset", 0) * dtype.itemsize,
        interface["shape"],
        None if strides is None else [stride * dtype.itemsize for stride in strides],
        dtype,
        readonly=not writable,
        owner=foreign,
    )


def import_array(foreign: Any, queue: Any) -> DeviceArray | None:
    device = queue.sycl_device
    if (interface := getattr(foreign, "__sycl_usm_array_interface__", None)) is not None:
        array = _from_interface(foreign, interface)
        here = getattr(interface["syclobj"], "sycl_device", device) == device
    elif _speaks_oneapi(foreign):
        try:
            array = from_dlpack(foreign, queue)
        except TypeError as error:
            if is_interrupt(error):
                raise
            raise UnsupportedError(f"its library cannot order a dpctl queue: {error}") from error
        here = foreign.__dlpack_device__()[1] == device.get_device_id()
    else:
        return None
    first = array.start.memory.handle + array.start.offset
    if not here or (all(array.shape) and not is_usm(first, queue)):
        raise UnsupportedError(
            "the array is on another SYCL device, or in a context of its own. "
            f'Move it with `array.to_device("{device.filter_string}")`.'
        )
    return array


def finish_work_on(foreign: Any, ours: Any) -> None:
    """Wait for the queues on which other libraries may have work for an array."""
    if isinstance(foreign, DeviceView):
        queues = foreign.queues
    elif (interface := getattr(foreign, "__sycl_usm_array_interface__", None)) is not None:
        named = interface["syclobj"]
        if not isinstance(named, dpctl.SyclQueue):
            named = dpctl.get_device_cached_queue(ours.sycl_device)
        queues = [named]
    else:
        if _speaks_oneapi(foreign):
            from_dlpack(foreign, ours)  # The producer orders the queue that it is given.
            ours.wait()
        return
    for queue in queues:
        # dpnp records its work in the order manager. Plain dpctl code only queues it.
        dpctl.SyclEvent.wait_for(SequentialOrderManager[queue].submitted_events)
        queue.wait()
