"""The columns and tables of pandas, Arrow and polars, known without importing those libraries."""

from __future__ import annotations

from typing import Any

import numpy as np


def _is_array_of(library: str, value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__array__") and any(
        getattr(base, "__module__", "").partition(".")[0] == library for base in kind.__mro__
    )


def is_arrow(value: Any) -> bool:
    return _is_array_of("pyarrow", value)


def is_polars(value: Any) -> bool:
    return _is_array_of("polars", value)


def is_pandas(value: Any) -> bool:
    return _is_array_of("pandas", value)


def of_pandas(value: Any) -> list[Any]:
    """The columns of a frame, or else the one column."""
    return (
        [column for _, column in value.items()]
        if value.ndim == 2 and hasattr(type(value), "columns")
        else [value]
    )


def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    """What the values of a pandas dtype are, if they are numbers or times and nothing more."""
    if type(dtype).__name__ == "SparseDtype":
        dtype = dtype.subtype
    found = getattr(dtype, "numpy_dtype", dtype)
    return found if isinstance(found, np.dtype) else None


def from_pandas(value: Any) -> np.ndarray[Any, Any]:
    """The values, none of which is missing. Asking for no dtype could give Python objects."""
    dtypes = [column.dtype for column in of_pandas(value)]
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return np.asarray(value)
    try:
        common = np.result_type(*map(numpy_dtype, dtypes))
    except np.exceptions.DTypePromotionError:
        common = np.dtype(object)
    array: np.ndarray[Any, Any] = value.to_numpy(dtype=common)
    return array


def arrow_has_nulls(value: Any) -> bool:
    """An encoded or nested array can have nulls that its own `null_count` leaves out."""
    if hasattr(value, "chunks"):
        return any(map(arrow_has_nulls, value.chunks))
    if value.null_count:
        return True
    if hasattr(value, "storage"):
        return arrow_has_nulls(value.storage)
    if hasattr(value, "dictionary"):
        return arrow_has_nulls(value.dictionary_decode())
    if hasattr(value, "run_ends"):
        runs = value.values.slice(value.find_physical_offset(), value.find_physical_length())
        return arrow_has_nulls(runs)
    return hasattr(value.type, "list_size") and arrow_has_nulls(value.flatten())


def polars_has_nulls(value: Any) -> bool:
    if value.null_count():
        return True
    if hasattr(value.dtype, "fields"):
        return any(map(polars_has_nulls, value.struct.unnest().get_columns()))
    nested = hasattr(value.dtype, "shape") and len(value) > 0
    return nested and polars_has_nulls(value.explode())
