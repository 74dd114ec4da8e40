"""Device pointers to and from DLPack capsules. NumPy makes the capsules and frees them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmem._errors import UnsupportedError, is_interrupt
from hetmem.backend._host import host_bytes
from hetmem.backend._records import DeviceArray, Memory, Span

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_READ_ONLY = 1
_COPIED = 2
_new_tuple = tuple.__new__


def _draft_of(record: type) -> Any:
    """A class whose objects are filled in field by field, and then become frozen records.

    `array_at` runs for each foreign array of each launch, and this takes a quarter of the time
    of a frozen dataclass's `__init__`.
    """
    thawed = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"{record.__name__}Draft", (record,), {"__slots__": (), **thawed})


_MemoryDraft, _ArrayDraft = _draft_of(Memory), _draft_of(DeviceArray)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    if _name(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise UnsupportedError(f"the array uses DLPack {managed.major}, and hetmem reads DLPack 1")
    return managed.tensor, managed.flags


def to_dlpack(
    array: DeviceArray,
    data: int,
    device: tuple[int, int],
    *,
    byte_offset: int = 0,
    null_if_empty: bool = True,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Make the capsule that `__dlpack__` returns. It holds `array.owner`.

    The first element is `byte_offset` past the pointer or handle `data`, on the DLPack `device`.
    DLPack wants an empty array's pointer null; clear `null_if_empty` for consumers that fail on it.
    The last three arguments are the consumer's.
    """
    if copy or (dl_device is not None and tuple(dl_device) != device):
        raise BufferError("a device view is exported only in place; import it, then copy it")
    itemsize = array.dtype.itemsize
    if any(s % itemsize for n, s in zip(array.shape, array.strides, strict=True) if n > 1):
        raise BufferError(f"DLPack cannot step {array.strides} bytes over {array.dtype} elements")
    # NumPy exports one harmless element, repeated, and the capsule is then pointed at the device.
    element = np.zeros(itemsize, np.uint8)
    window = host_bytes(
        element.ctypes.data, itemsize, owner=(element, array), writable=not array.readonly
    )
    stand_in = np.ndarray(array.shape, array.dtype, window, strides=(0,) * len(array.shape))
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    null = null_if_empty and not stand_in.size
    tensor.data, tensor.byte_offset = (None, 0) if null else (data, byte_offset)
    tensor.device_type, tensor.device_id = device
    if tensor.strides:
        for axis, stride in enumerate(array.strides):
            tensor.strides[axis] = stride // itemsize
    return capsule


def from_dlpack(foreign: Any, stream: object = None) -> DeviceArray:
    """Describe a DLPack producer's array, as `array_at` does, ordering `stream` after its work."""
    try:
        try:
            capsule = foreign.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError as error:
            if is_interrupt(error):
                raise
            capsule = foreign.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        if is_interrupt(error):
            raise
        raise UnsupportedError(f"its library will not export the array: {error}") from error
    tensor, flags = _open(capsule)
    if flags & _COPIED:
        raise UnsupportedError("its library exports the array only as a copy")
    if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise UnsupportedError(
            f"NumPy has no dtype for the array's {getattr(foreign, 'dtype', 'elements')}; "
            "convert it to float32"
        )
    dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    axes = range(tensor.ndim)
    return array_at(
        (tensor.data or 0) + tensor.byte_offset,
        [tensor.shape[axis] for axis in axes],
        [tensor.strides[axis] * dtype.itemsize for axis in axes] if tensor.strides else None,
        dtype,
        readonly=bool(flags & _READ_ONLY),
        # A capsule that nobody has consumed calls the producer's deleter when it is collected.
        owner=(capsule, foreign),
    )


def array_at(
    pointer: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: np.dtype[Any],
    *,
    readonly: bool = False,
    owner: object = None,
) -> DeviceArray:
    """Describe the array whose first element is at a device pointer. No `strides` means C order.

    Its block covers every element and starts at a multiple of 64. That start is both the
    block's handle and the array's identity.
    """
    if strides is None:
        steps = [dtype.itemsize]
        for length in reversed(shape):
            steps.append(steps[-1] * max(length, 1))
        strides = steps[:-1][::-1]
    elif len(strides) != len(shape):
        raise ValueError(f"an array of shape {shape} cannot have strides {strides}")
    low, high, axis = pointer, pointer + dtype.itemsize, 0
    for length in shape:
        if not length:
            low = high = pointer
            break
        reach = (length - 1) * strides[axis]
        if reach < 0:
            low += reach
        else:
            high += reach
        axis += 1  # noqa: SIM113  # `enumerate` and `zip` each cost more than the loop.
    low -= low % 64
    memory = _MemoryDraft()
    memory.handle, memory.nbytes, memory.address = low, high - low, None
    memory.__class__ = Memory
    array = _ArrayDraft()
    array.start = _new_tuple(Span, (memory, pointer - low))
    array.shape, array.strides, array.dtype = tuple(shape), tuple(strides), dtype
    array.readonly, array.owner, array.identity = readonly, owner, low
    array.__class__ = DeviceArray
    return array  # type: ignore[no-any-return]
