"""Arrays of CuPy, PyTorch and their like, in and out, with no copy."""

from __future__ import annotations

from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from hetmem.backend import DeviceArray, UnsupportedError, array_at, from_dlpack, to_dlpack
from hetmem_cuda._driver import Context

_DL_CUDA = 2
_DL_MANAGED = 13
_INTERFACE = "__cuda_array_interface__"


class DeviceView:
    """Memory for `from_dlpack` and for readers of the CUDA array interface. It needs no wait."""

    def __init__(self, array: DeviceArray, ordinal: int) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._array = array
        self._pointer: int = array.start.memory.handle + array.start.offset
        self._ordinal = ordinal

    def __repr__(self) -> str:
        return f"<CUDA device view of {self.dtype} {self.shape}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = {
            "version": 3,
            "data": (self._pointer if all(self.shape) else 0, self._array.readonly),
            "shape": self.shape,
            "strides": self._array.strides,
            "typestr": self.dtype.str,
            "stream": None,
        }
        return {**interface, "descr": self.dtype.descr} if self.dtype.names else interface

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, self._ordinal

    def __dlpack__(self, *, stream: object = None, **request: Any) -> Any:
        return to_dlpack(self._array, self._pointer, self.__dlpack_device__(), **request)


def _from_interface(foreign: Any) -> DeviceArray | None:
    interface = getattr(foreign, _INTERFACE, None)
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise UnsupportedError("the array has a mask, which kernels would ignore")
    dtype = getattr(foreign, "dtype", None)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and "descr" in interface:
            dtype = np.dtype(interface["descr"])
    pointer, readonly = interface["data"]
    shape, strides = interface["shape"], interface.get("strides")
    return array_at(pointer or 0, shape, strides, dtype, readonly=readonly, owner=foreign)


def import_array(foreign: Any, context: Context, ordinal: int) -> DeviceArray | None:
    array: DeviceArray | None
    # The interface carries records, which DLPack cannot. But where the dtype is not NumPy's, only
    # DLPack refuses what the bytes do not say, such as a PyTorch tensor's pending conjugation.
    numpy_typed = isinstance(getattr(foreign, "dtype", None), np.dtype)
    if (numpy_typed and hasattr(foreign, _INTERFACE)) or not hasattr(foreign, "__dlpack_device__"):
        array = _from_interface(foreign)
    elif foreign.__dlpack_device__()[0] in (_DL_CUDA, _DL_MANAGED):
        if hasattr(foreign, "is_neg") and foreign.is_neg():  # PyTorch would export it unnegated.
            raise UnsupportedError("the tensor has a pending negation; pass `tensor.resolve_neg()`")
        array = from_dlpack(foreign)
    else:
        return None
    if array is not None and all(array.shape):
        first = array.start.memory.handle + array.start.offset
        ask = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        unknown, home = context.attempt(cu.cuPointerGetAttribute, ask, first)
        if unknown:
            raise UnsupportedError("the array's pointer is not CUDA memory")
        if home != ordinal:
            raise UnsupportedError(
                f"the array is on CUDA device {home}, and this is device {ordinal}. Copy it here."
            )
    return array
