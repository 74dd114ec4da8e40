"""Lining up the labels of pandas and xarray arguments, and giving them to the results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetmem._api.broadcasting import Shape, broadcast
from hetmem._execute import columns, refusals

Relabel = Callable[[Any], Any]


class Labelled(NamedTuple):
    values: list[Any]
    """The arguments, such that equal positions have equal labels."""
    shape: Shape
    relabel: Relabel


def library_of(value: Any) -> str | None:
    kind = type(value)
    if hasattr(kind, "iloc") and columns.is_pandas(value):
        return "pandas"
    if hasattr(kind, "iloc") and hasattr(kind, "__dask_graph__"):
        raise TypeError(
            f"the labels of a Dask {kind.__name__} would be lost. Pass a.to_dask_array(True), or "
            "call the function through a.map_partitions."
        )
    xarray = sys.modules.get("xarray")
    return "xarray" if xarray and isinstance(value, xarray.DataArray | xarray.Variable) else None


def align(values: Sequence[Any], names: Sequence[str], movable: int) -> Labelled | None:
    """None if no value has labels. Only the first `movable` may be copied into another order."""
    libraries = [library_of(value) for value in values]
    found = {k: values[k] for k, library in enumerate(libraries) if library}
    if not found:
        return None
    if len(set(libraries) - {None}) > 1:
        raise TypeError(
            "pandas' labels cannot be lined up with xarray's. Convert one with .to_xarray()."
        )
    for k, value in found.items():
        refusals.check_nothing_is_lost(value, names[k])
    if "pandas" in libraries:
        aligned, shape, relabel = _of_pandas(found, names, movable)
    else:
        aligned, shape, relabel = _of_xarray(found)
    return Labelled([aligned.get(k, value) for k, value in enumerate(values)], shape, relabel)


def check_shape(labelled: Shape, shapes: Sequence[Shape]) -> None:
    if any(n != n for shape in shapes for n in shape):  # Dask has NaN for a length yet unknown
        return
    if (shape := broadcast(shapes, ())) != labelled:
        raise ValueError(
            f"the result has shape {shape}, and the labels have {labelled}. Label the other "
            "arguments too, or pass plain arrays with .to_numpy()."
        )


def _of_pandas(
    found: dict[int, Any], names: Sequence[str], movable: int
) -> tuple[dict[int, Any], Shape, Relabel]:
    leader = max(found) if max(found) >= movable else min(found)
    first, aligned = found[leader], {}
    for k, value in found.items():
        if value.ndim != first.ndim:
            raise TypeError(
                "a Series cannot be lined up with a DataFrame. Pass the frame's columns one by one."
            )
        for axis, (ours, theirs) in enumerate(zip(first.axes, value.axes, strict=True)):
            if ours.equals(theirs):
                continue
            alike = len(ours) == len(theirs) and ours.is_unique and theirs.is_unique
            alike = alike and list(ours.names) == list(theirs.names) if ours.nlevels > 1 else alike
            places = theirs.get_indexer(ours) if alike and k < movable else None
            if places is None or (places < 0).any():
                raise ValueError(
                    f"{names[leader]} and {names[k]} have unlike labels. Line them up first, as "
                    "with `a, b = a.align(b)`, or pair them by position with .to_numpy()."
                )
            value = value.take(places, axis=axis)
        aligned[k] = value
    labels = dict(zip(("index", "columns"), first.axes, strict=False))
    if first.ndim == 1 and len({value.name for value in found.values()}) == 1:
        labels["name"] = first.name
    make = first._constructor  # noqa: SLF001 - pandas documents it for subclasses
    return aligned, first.shape, lambda result: make(result, **labels, copy=False)


def _of_xarray(found: dict[int, Any]) -> tuple[dict[int, Any], Shape, Relabel]:
    """xarray lines up the axes by name, and makes the labels for a stand-in result."""
    aligned: dict[int, Any] = {}

    def stand_in(*arrays: Any) -> Any:
        aligned.update(zip(found, arrays, strict=True))
        return np.broadcast_to(False, broadcast([np.shape(array) for array in arrays], ()))

    apply = sys.modules["xarray"].apply_ufunc
    model = apply(stand_in, *found.values(), join="exact", dask="allowed")
    return aligned, model.shape, lambda result: model.copy(deep=False, data=result)
