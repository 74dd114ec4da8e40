"""Finding the ndarray behind an object, and refusing one that holds more than its bytes say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hetmem._errors import is_interrupt
from hetmem._execute import columns, refusals
from hetmem._options import as_dtype, check_rank

_HOST_DLPACK_DEVICES = (1, 3)


def is_on_a_device(value: Any) -> bool:
    if isinstance(value, type):
        return False
    if columns.is_arrow(value):  # its `__dlpack_device__` raises for nulls, and for most types
        return not getattr(value, "is_cpu", True)
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _HOST_DLPACK_DEVICES
    interfaces = ("__cuda_array_interface__", "__sycl_usm_array_interface__")
    return any(hasattr(value, interface) for interface in interfaces)


def host_array(value: Any, name: str) -> np.ndarray[Any, Any]:
    """The ndarray over an object's own memory; a read-only copy if it has none to offer."""
    if type(value) is not np.ndarray:
        refusals.check_nothing_is_lost(value, name)
        value = _unwrap(value, name)
    if value.dtype.hasobject:
        raise refusals.holds_objects(value.dtype, name)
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


def _unwrap(value: Any, name: str) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, type):
        raise refusals.not_an_array(value, name)
    if is_on_a_device(value):
        raise TypeError(
            f"{name} is a {type(value).__name__} on a device, not host memory. Pass it straight "
            "to a kernel or to queue.copy."
        )
    if columns.is_arrow(value) or columns.is_polars(value):
        return _read_only(np.asarray(value))  # their memory is immutable, or shared unseen
    if columns.is_pandas(value) and hasattr(value, "get_loc"):
        return _read_only(columns.from_pandas(value))  # an index caches what it knows of its values
    if columns.is_pandas(value):
        return _own_or_read_only(lambda: columns.from_pandas(value))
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
        return _own_or_read_only(lambda: _converted(value, name))
    try:
        return np.asarray(memoryview(value))
    except TypeError as error:
        if is_interrupt(error):
            raise
        raise refusals.not_an_array(value, name) from None


def _converted(value: Any, name: str) -> np.ndarray[Any, Any]:
    array = np.asanyarray(value)
    refusals.check_nothing_is_lost(array, name)  # a variable in a file may give a masked array
    return np.asarray(array)


def _own_or_read_only(convert: Callable[[], np.ndarray[Any, Any]]) -> np.ndarray[Any, Any]:
    """Results written to a copy would be lost. Two conversions that copy share no memory."""
    array = convert()
    if array.flags.writeable and array.size and not np.may_share_memory(array, convert()):
        return _read_only(array)
    return array


def _read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    array = array.view()
    array.flags.writeable = False
    return array
