"""Arrays of CuPy, PyTorch and their like, in and out, with no copy."""

from __future__ import annotations

import sys
from collections.abc import Callable
from ctypes import addressof, c_int
from functools import lru_cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from hetmem.backend import (
    DeviceArray,
    UnsupportedError,
    array_at,
    from_dlpack,
    is_interrupt,
    to_dlpack,
)
from hetmem_cuda._driver import Context

_DL_CUDA = 2
_DL_MANAGED = 13
_INTERFACE = "__cuda_array_interface__"
_DEVICE_ORDINAL = int(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
_TENSOR_DTYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_Reader = Callable[[Any], DeviceArray | None]
_bytes_at = lru_cache(256)(array_at)
"""For an array that keeps its own memory alive, and so needs no other owner."""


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
    shape, strides = tuple(map(int, interface["shape"])), interface.get("strides")
    if strides is not None:
        strides = tuple(map(int, strides))
    return array_at(int(pointer or 0), shape, strides, dtype, readonly=readonly, owner=foreign)


def _from_protocols(foreign: Any) -> DeviceArray | None:
    # The interface carries records, which DLPack cannot. But where the dtype is not NumPy's, only
    # DLPack refuses what the bytes do not say, such as a PyTorch tensor's pending conjugation.
    numpy_typed = isinstance(getattr(foreign, "dtype", None), np.dtype)
    if (numpy_typed and hasattr(foreign, _INTERFACE)) or not hasattr(foreign, "__dlpack_device__"):
        return _from_interface(foreign)
    if foreign.__dlpack_device__()[0] not in (_DL_CUDA, _DL_MANAGED):
        return None
    if hasattr(foreign, "is_neg") and foreign.is_neg():  # PyTorch would export it unnegated.
        raise UnsupportedError("the tensor has a pending negation; pass `tensor.resolve_neg()`")
    return from_dlpack(foreign)


def _from_torch(dtypes: dict[Any, np.dtype[Any]], strided: Any, tensor: Any) -> DeviceArray | None:
    """Read a tensor that is just its bytes. The protocols judge any other."""
    dtype = dtypes.get(tensor.dtype)
    if (
        dtype is None
        or not tensor.is_cuda
        or tensor.requires_grad
        or tensor.layout is not strided
        or tensor.is_neg()
        or (dtype.kind == "c" and tensor.is_conj())
    ):
        return _from_protocols(tensor)
    try:
        pointer, shape, steps = tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError as error:  # It is nested, or has no storage.
        if is_interrupt(error):
            raise
        return _from_protocols(tensor)
    strides = []
    for step in steps:
        strides.append(step * dtype.itemsize)
    return _bytes_at(pointer, shape, tuple(strides), dtype)


class Importer:
    """Describes other libraries' arrays on one device.

    CuPy's and PyTorch's own types are read directly, since their protocols cost as much as a
    launch. A subclass may mean something else by its bytes, so it goes through the protocols.
    """

    def __init__(self, context: Context, ordinal: int) -> None:
        self._context = context
        self._ordinal = ordinal
        self._readers: dict[type, _Reader] = {}
        self._cupy_array: type | None = None
        self._cupy_pooled: type | None = None

    def describe(self, foreign: Any) -> DeviceArray | None:
        kind = type(foreign)
        if kind is self._cupy_array:
            data = foreign.data
            # CuPy knows the device of what it allocated. Of other memory it has only been told.
            if data.device_id == self._ordinal and type(data.mem) is self._cupy_pooled:
                return _bytes_at(data.ptr, foreign.shape, foreign.strides, foreign.dtype)
        array = (self._readers.get(kind) or self._learn(kind))(foreign)
        if array is None or 0 in array.shape:
            return array
        ask, home = self._context.direct.pointer_attribute, c_int()
        question = addressof(home), _DEVICE_ORDINAL, array.identity + array.start.offset
        if ask(*question) and self._context.attempt(ask, *question):
            raise UnsupportedError("the array's pointer is not CUDA memory")
        if home.value != self._ordinal:
            raise UnsupportedError(
                f"the array is on CUDA device {home.value}, and this is device {self._ordinal}. "
                "Copy it here."
            )
        return array

    def _learn(self, kind: type) -> _Reader:
        cupy: Any = sys.modules.get("cupy")
        torch: Any = sys.modules.get("torch")
        if kind is getattr(cupy, "ndarray", None):
            self._cupy_pooled = getattr(cupy.cuda.memory, "PooledMemory", None)
            self._cupy_array = kind
        elif kind is getattr(torch, "Tensor", None):
            names = [name for name in _TENSOR_DTYPES.split() if hasattr(torch, name)]
            dtypes = {getattr(torch, name): np.dtype(name) for name in names}
            self._readers[kind] = partial(_from_torch, dtypes, torch.strided)
        return self._readers.get(kind, _from_protocols)
