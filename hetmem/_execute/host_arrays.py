"""Finding the ndarray behind an object, and refusing one that holds more than its bytes say."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmem._errors import is_interrupt
from hetmem._options import as_dtype, check_rank

_HOST_DLPACK_DEVICES = (1, 3)


def is_on_a_device(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _HOST_DLPACK_DEVICES
    interfaces = ("__cuda_array_interface__", "__sycl_usm_array_interface__")
    return any(hasattr(value, interface) for interface in interfaces)


def host_array(value: Any, name: str) -> np.ndarray[Any, Any]:
    """The ndarray over an object's own memory; a read-only copy if it has none to offer."""
    if type(value) is not np.ndarray:
        _refuse_more_than_bytes(value, name)
        value = _unwrap(value, name)
    as_dtype(value.dtype)
    check_rank(value.ndim)
    return _with_true_gaps(value) if value.dtype.isalignedstruct else value


def _with_true_gaps(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Fields that were left out of a view can lie just where an aligned record's padding would."""
    dtype, parent = array.dtype, getattr(array.base, "dtype", array.dtype)
    if dtype.fields is None or parent.names is None or parent == dtype:
        return array
    formats, offsets = zip(*(dtype.fields[name][:2] for name in dtype.names or ()), strict=True)
    fields = {"names": dtype.names, "formats": formats, "offsets": offsets}
    return array.view(np.dtype({**fields, "itemsize": dtype.itemsize}))  # type: ignore[call-overload]


def _refuse_more_than_bytes(value: Any, name: str) -> None:
    kind = type(value)
    if isinstance(value, np.ndarray):
        if hasattr(kind, "mask") or kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
            raise TypeError(
                f"{name} is a {kind.__name__}, whose mask, units or other state would be lost. "
                "Pass its plain data: np.asarray(a), or a.filled(value)."
            )
    elif kind.__module__.partition(".")[0] == "pandas":
        dtypes = list(value.dtypes) if hasattr(value, "columns") else [getattr(value, "dtype", 0)]
        for dtype in dtypes:
            if not isinstance(getattr(dtype, "numpy_dtype", dtype), np.dtype) or (
                hasattr(dtype, "na_value") and type(dtype).__name__ != "NumpyEADtype"
            ):
                raise TypeError(
                    f"{name} has the pandas dtype {dtype}, whose missing values, categories or "
                    "time zone would be lost. Convert it with to_numpy(dtype)."
                )


def _unwrap(value: Any, name: str) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if is_on_a_device(value):
        raise TypeError(
            f"{name} is a {type(value).__name__} on a device, not host memory. Pass it straight "
            "to a kernel or to queue.copy."
        )
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError) as error:  # DLPack carries few dtypes
            if not hasattr(value, "__array__") or is_interrupt(error):
                raise
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        if isinstance(value, np.generic):
            value = np.array(value)
            value.flags.writeable = False
        array = np.asarray(value)
        if array.size and not np.may_share_memory(array, np.asarray(value)):
            array = array.view()
            array.flags.writeable = False  # a copy: results written to it would be lost
        return array
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which is not an array. Use np.asarray() on it."
        ) from None
