"""Why a value cannot serve as an array, and what to pass in its place.

Other libraries are recognised by their attributes, so that none is imported.
"""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from hetmem._execute import columns


def check_nothing_is_lost(value: Any, name: str) -> None:
    """Raise `TypeError` for an array that holds more than its bytes say."""
    found = _loss(value)
    if found is not None:
        lost, advice = found
        raise TypeError(f"{name} is {_a(value)}, whose {lost} would be lost. Pass {advice}.")


def _loss(value: Any, path: str = "a") -> tuple[str, str] | None:
    """What an array's bytes leave out, and code that gives plain data. `path` is code for it."""
    kind = type(value)
    if isinstance(value, np.generic) or not hasattr(kind, "__array__"):
        return None
    if columns.is_pandas(value):
        return _pandas_loss(value, path)
    if columns.is_arrow(value):
        return _arrow_loss(value, path)
    if columns.is_polars(value):
        return _polars_loss(value, path)
    if hasattr(kind, "dims") and hasattr(kind, "data"):  # xarray
        return _loss(value.data, f"{path}.data")
    if hasattr(kind, "__dask_graph__") and hasattr(value, "_meta"):
        return _loss(value._meta, f"{path}.compute()")  # noqa: SLF001 - it has the chunks' type
    is_subclass = isinstance(value, np.ndarray)
    if hasattr(kind, "mask") and (is_subclass or isinstance(value.mask, np.ndarray)):
        if _has_units(value):
            return (
                "mask and units",
                f"plain numbers: `np.where({path}.mask, 0, np.asarray({path}))`",
            )
        if hasattr(kind, "filled"):
            return "mask", f"it with a value for the masked elements: `{path}.filled(0)`"
        return "mask", f"it with a value for those: `np.where({path}.mask, 0, np.asarray({path}))`"
    if _has_units(value):
        advice = "its numbers in the unit that you mean"
        if hasattr(kind, "m_as"):
            return "units", f"{advice}: `{path}.m_as(unit)`"
        if hasattr(kind, "to_value"):
            return "units", f"{advice}: `{path}.to_value(unit)`"
        return "units", f"its bare numbers: `np.asarray({path})`"
    if is_subclass and kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        return "units or other state", f"its plain data: `np.asarray({path})`"
    return None


def _has_units(value: Any) -> bool:
    """A label that an instance merely forwards, as a file's variable does, is not counted."""
    declared = (name for name in ("unit", "units") if hasattr(type(value), name))
    return any(getattr(value, name, None) is not None for name in declared) or (
        isinstance(value, np.ndarray) and getattr(value, "units", None) is not None
    )


def _pandas_loss(value: Any, path: str) -> tuple[str, str] | None:
    for column in columns.of_pandas(value):
        dtype, part = column.dtype, path
        if isinstance(dtype, np.dtype) or type(dtype).__name__ == "NumpyEADtype":
            continue  # NaN and NaT are in the bytes
        if column is not value:
            part = f"{path}[{column.name!r}]"
        plain, arrow = columns.numpy_dtype(dtype), getattr(dtype, "pyarrow_dtype", None)
        if getattr(dtype if arrow is None else arrow, "tz", None) is not None:
            return "time zone", f"the times in UTC: `{part}.to_numpy('datetime64[ns]')`"
        if hasattr(dtype, "categories"):
            advice = f"`pd.Categorical({part}).codes`"
            return "categories", f"their numbers, in which -1 means missing: {advice}"
        if hasattr(dtype, "units"):
            return "units", f"its numbers in the unit that you mean: `{part}.pint.m_as(unit)`"
        if plain is None or plain.kind in "OU":
            return f"dtype {dtype}", f"numbers that stand for its values: `pd.factorize({part})[0]`"
        if type(dtype).__name__ != "SparseDtype" and np.any(column.isna()):
            filler = (
                f"np.{plain.type.__name__}('NaT')" if plain.kind in "mM" else plain.type().item()
            )
            advice = f"`{part}.to_numpy({str(plain)!r}, na_value={filler})`"
            return "missing values", f"it with a value for them: {advice}"
    return None


def _arrow_loss(value: Any, path: str) -> tuple[str, str] | None:
    if hasattr(value, "columns"):
        found = (_arrow_loss(each, f"{path}[{k}]") for k, each in enumerate(value.columns))
        return next(filter(None, found), None)
    if not hasattr(value, "null_count") or not getattr(value, "is_cpu", True):
        return None
    if getattr(value.type, "tz", None) is not None:
        return "time zone", f"the times in UTC: `{path}.cast('timestamp[{value.type.unit}]')`"
    if not columns.arrow_has_nulls(value):
        return None
    if not value.null_count:
        return "nulls", f"a new array, made from {path}.to_pylist() with a value for each None"
    filler = "False" if value.type == "bool" else "0"
    return "nulls", f"it with a value for them: `{path}.fill_null({filler})`"


def _polars_loss(value: Any, path: str) -> tuple[str, str] | None:
    if hasattr(value, "get_columns"):
        found = (_polars_loss(each, f"{path}[{each.name!r}]") for each in value.get_columns())
        return next(filter(None, found), None)
    if getattr(value.dtype, "time_zone", None) is not None:
        return "time zone", f"the times in UTC: `{path}.to_numpy()`"
    if not columns.polars_has_nulls(value):
        return None
    if not value.null_count():
        return "nulls", f"a new array, made from {path}.to_list() with a value for each None"
    filler = "False" if str(value.dtype) == "Boolean" else "0"
    return "nulls", f"it with a value for them: `{path}.fill_null({filler})`"


def holds_objects(dtype: np.dtype[Any], name: str) -> TypeError:
    return TypeError(
        f"{name} has dtype {dtype}, which holds references to Python objects or strings that a "
        "copy of its bytes would lose. Convert it to a fixed-size dtype, as with "
        "np.asarray(a).astype(dtype)."
    )


def not_an_array(value: Any, name: str) -> TypeError:
    return TypeError(f"{name} is {_a(value)}, which is not an array. {_advice(value)}.")


def _advice(value: Any) -> str:
    kind = type(value)
    if isinstance(value, type):
        return "Pass an array, or a value of that class"
    if hasattr(kind, "toarray") and hasattr(kind, "tocsr"):
        return "Pass `a.toarray()`, or the data, indices and indptr of a.tocsr() as three arrays"
    if hasattr(kind, "to_datetime64"):
        return "Pass `a.to_datetime64()`"
    if hasattr(kind, "to_timedelta64"):
        return "Pass `a.to_timedelta64()`"
    if isinstance(value, datetime.date):
        return "Pass `np.datetime64(a)`"
    if isinstance(value, datetime.timedelta):
        return "Pass `np.timedelta64(a)`"
    if isinstance(value, int | float | complex):
        return "Pass `np.array(a)`, or set every element of an array with queue.fill"
    if isinstance(value, Number):
        return "Pass the nearest float: `np.float64(a)`"
    if isinstance(value, str):
        return "Pass its bytes: `np.frombuffer(a.encode(), 'uint8')`"
    if isinstance(value, Mapping):
        return "Pass its values one by one, or as an array: `np.array(list(a.values()))`"
    if isinstance(value, Sequence):
        return "Pass `np.array(a)`, or np.concatenate(a) if its rows differ in length"
    if callable(value) and not hasattr(value, "__hetmem__"):
        return "For a kernel to call it, define it with def under @hm.function"
    if isinstance(value, Iterable):
        return "Pass `np.array(list(a))`"
    return "Pass an ndarray, a Buffer or an Allocation"


def _a(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"
