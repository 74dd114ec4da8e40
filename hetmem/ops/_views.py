"""Views that put an array's axes where a kernel wants them. None of them copies.

A *view* is an ndarray, or anything else that can be sliced, transposed and reshaped like one.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hetmem._api.broadcasting import Geometry, Shape, nest
from hetmem._execute.arrays import plain
from hetmem._memory.layout import dense_strides
from hetmem._plan import slots

DType = np.dtype[Any]


def geometry(view: Any) -> Geometry:
    inner = view if type(view) is np.ndarray else view.__hetmem__
    return inner.shape, inner.strides


def overlap(a: Any, b: Any) -> bool:
    return slots.overlap(*(plain(v) if type(v) is np.ndarray else v.__hetmem__ for v in (a, b)))


def strides_in(shape: Shape, order: Shape, itemsize: int = 1) -> Shape:
    """Those of a dense array of the axes in `order`, the slowest first. The others get 0."""
    strides = dict(zip(order, dense_strides(tuple(shape[k] for k in order), itemsize), strict=True))
    return tuple(strides.get(axis, 0) for axis in range(len(shape)))


@lru_cache(maxsize=256)
def is_one_run(geometry: Geometry, order: Shape) -> bool:
    """Whether the axes in `order`, which has all of them, can be viewed as one."""
    shape = geometry[0]
    return (
        0 in shape or len(nest(shape, ((shape, strides_in(shape, order)), geometry), 1).loops) < 2
    )


class Arrangement(NamedTuple):
    """A transposition, and then a new shape. None leaves that step out."""

    axes: Shape | None
    shape: Shape | None

    def of(self, view: Any) -> Any:
        axes, shape = self
        view = view if axes is None else view.transpose(axes)
        return view if shape is None else view.reshape(shape)


@lru_cache(maxsize=512)
def arrangement(shape: Shape, groups: tuple[Shape, ...]) -> Arrangement:
    """What makes one axis of each group of axes. Any that is in no group must have length 1."""
    axes = [axis for group in groups for axis in group]
    order = None if axes == sorted(axes) else (*axes, *sorted({*range(len(shape))} - {*axes}))
    before = shape if order is None else tuple(shape[axis] for axis in order)
    lengths = tuple(prod(shape[axis] for axis in group) for group in groups)
    return Arrangement(order, None if lengths == before else lengths)


def arranged(view: Any, groups: tuple[Shape, ...]) -> Any:
    return arrangement(view.shape, groups).of(view)


def blocks(width: int, *views: Any) -> list[tuple[slice, list[Any]]]:
    """Cuts the last axis into two, so that a kernel can stream the blocks as rows.

    The whole blocks come first, and then a shorter one if need be. Each part has its blocks'
    numbers, and its share of each view.
    """
    length = views[0].shape[-1]
    whole, rest = divmod(length, width)

    def part(view: Any, start: int, count: int, size: int) -> Any:
        view = view if count * size == length else view[..., start : start + count * size]
        return view.reshape(*view.shape[:-1], count, size)

    return [
        (slice(first, first + count), [part(v, first * width, count, size) for v in views])
        for first, count, size in ((0, whole, width), (whole, 1, rest))
        if count and size
    ]


def retyped(view: Any, dtype: str) -> Any:
    """The same bytes as another dtype of their size, in the same byte order."""
    return view.view(np.dtype(dtype).newbyteorder(view.dtype.byteorder))
