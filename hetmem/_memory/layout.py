"""The geometry of strided arrays: the bytes that they cover, and where those lie when packed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hetmem._memory import regions
from hetmem._memory.regions import Region, Repeat, Segment

Shape = tuple[int, ...]
Axes = tuple[tuple[int, int], ...]

_BYTE = np.dtype(np.uint8)


class Layout(NamedTuple):
    """An array in the address space. `address` is that of the element whose indices are zero."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Box(NamedTuple):
    """Runs of `run` bytes, repeated along `(count, stride)` axes, the slowest first."""

    start: int
    run: int
    axes: Axes = ()

    @property
    def nbytes(self) -> int:
        nbytes = self.run
        for count, _ in self.axes:
            nbytes *= count
        return nbytes

    @property
    def stop(self) -> int:
        stop = self.start + self.run
        for count, stride in self.axes:
            stop += (count - 1) * stride
        return stop

    def as_bytes(self) -> Layout:
        counts, strides = zip(*self.axes, (self.run, 1), strict=True)
        return Layout(self.start, counts, strides, _BYTE)


@lru_cache(maxsize=4096)
def _relative(shape: Shape, strides: Shape, itemsize: int) -> tuple[Box, Axes]:
    """A box at address 0, and the axes that interleave with it and so cannot nest in it."""
    start = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True) if stride < 0)
    steps = sorted((abs(s), n) for n, s in zip(shape, strides, strict=True) if n > 1 and s)
    nested, tangled, reach = [(itemsize, 1)], [], itemsize
    for stride, count in steps:
        inner_count, inner_stride = nested[-1]
        if stride % inner_stride == 0 and stride <= inner_count * inner_stride:
            nested[-1] = (inner_count + (count - 1) * stride // inner_stride, inner_stride)
        elif stride >= reach:
            nested.append((count, stride))
        else:
            tangled.append((count, stride))
            continue
        reach += (count - 1) * stride
    return Box(start, nested[0][0], tuple(nested[:0:-1])), tuple(tangled)


def footprint(layout: Layout) -> Box:
    """A box that holds the array: exactly its bytes, unless its axes interleave."""
    box, tangled = _relative(layout.shape, layout.strides, layout.dtype.itemsize)
    if tangled:
        reach = Box(0, box.run, box.axes + tangled).stop
        return Box(layout.address + box.start, reach)
    return Box(layout.address + box.start, box.run, box.axes)


def runs_of(dtype: np.dtype[Any]) -> list[tuple[int, int]]:
    """The (offset, size) parts of an element that belong to its array.

    The gaps in a view of some of a record's fields are the other fields. An aligned record's
    padding is its own.
    """
    if not dtype.names or dtype.fields is None:
        return [(0, dtype.itemsize)]
    fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
    if dtype.isalignedstruct and dtype == np.dtype([field[:2] for field in fields], align=True):
        return [(0, dtype.itemsize)]
    union: list[Segment] = []
    for _, kind, offset in fields:
        regions.paint(union, regions.span(offset, offset + kind.itemsize), lambda _: True)
    return [(start, stop - start) for start, stop, _ in union] or [(0, dtype.itemsize)]


def region_of(layout: Layout) -> Region:
    """Exactly the bytes of the array."""
    if not layout.dtype.names:
        return _elements(layout)
    union: list[Segment] = []
    for offset, size in runs_of(layout.dtype):
        run = layout._replace(address=layout.address + offset, dtype=np.dtype(f"V{size}"))
        regions.paint(union, _elements(run), lambda _: True)
    return union


def _elements(layout: Layout) -> Region:
    if 0 in layout.shape:
        return ()
    box, tangled = _relative(layout.shape, layout.strides, layout.dtype.itemsize)
    start = layout.address + box.start
    if not tangled:
        return (_segment(start, box.run, box.axes),)
    union: list[Segment] = []
    for steps in product(*(range(0, count * stride, stride) for count, stride in tangled)):
        regions.paint(union, (_segment(start + sum(steps), box.run, box.axes),), lambda _: True)
    return union


def overlaps_itself(layout: Layout) -> bool:
    box, tangled = _relative(layout.shape, layout.strides, layout.dtype.itemsize)
    return (regions.size(_elements(layout)) if tangled else box.nbytes) < layout.nbytes


def _segment(start: int, run: int, axes: Axes) -> Segment:
    if not axes:
        return (start, start + run, True)
    (count, stride), inner = axes[0], _segment(0, run, axes[1:])
    return (
        start,
        start + (count - 1) * stride + inner[1],
        Repeat(stride, start % stride, (inner,)),
    )


def boxes(region: Region) -> Iterator[Box]:
    """Disjoint boxes that cover exactly the region."""
    for low, high, value in region:
        if value is True:
            yield Box(low, high - low)
            continue
        whole, rest = divmod(high - low, value.period)
        tail = dict.fromkeys(boxes(regions.unroll(value, high - rest, high, -whole * value.period)))
        for box in boxes(regions.unroll(value, low, low + value.period)) if whole else ():
            count = whole
            if box in tail:
                del tail[box]
                count += 1
            yield box._replace(axes=((count, value.period), *box.axes)) if count > 1 else box
        yield from (box._replace(start=box.start + whole * value.period) for box in tail)


def locate(layout: Layout, within: Box) -> tuple[int, Shape] | None:
    """The offset and strides of an array in the packed copy of a box, if it has any there."""
    if not within.axes:
        box = footprint(layout)
        inside = within.start <= box.start and box.stop <= within.stop
        return (layout.address - within.start, layout.strides) if inside else None
    axes = (*within.axes, (within.run, 1))

    def digits(address: int) -> list[int]:
        rest, out = address - within.start, []
        for _, stride in axes:
            digit, rest = divmod(rest, stride)
            out.append(digit)
        return out

    def packed(index: list[int]) -> int:
        total = 0
        for digit, (count, _) in zip(index, axes, strict=True):
            total = total * count + digit
        return total

    origin = digits(layout.address)
    lowest, highest, strides = list(origin), list(origin), []
    highest[-1] += layout.dtype.itemsize - 1
    for count, stride in zip(layout.shape, layout.strides, strict=True):
        step = digits(layout.address + stride) if count > 1 else origin
        step = [after - before for after, before in zip(step, origin, strict=True)]
        for axis, digit in enumerate(step):
            (highest if digit > 0 else lowest)[axis] += digit * (count - 1)
        strides.append(packed(step))
    if min(lowest) < 0 or any(top >= axis[0] for top, axis in zip(highest, axes, strict=True)):
        return None
    return packed(origin), tuple(strides)


def locate_pieces(piece: Layout, within: Box) -> Iterator[tuple[Layout, int, Shape]]:
    """Halve bytes that lie in a box until each part has an offset and strides in its copy."""
    found = locate(piece, within)
    if found is not None:
        yield piece, *found
        return
    axis = next(axis for axis, count in enumerate(piece.shape) if count > 1)
    half = piece.shape[axis] // 2
    for first, count in ((0, half), (half, piece.shape[axis] - half)):
        shape = (*piece.shape[:axis], count, *piece.shape[axis + 1 :])
        address = piece.address + first * piece.strides[axis]
        yield from locate_pieces(piece._replace(address=address, shape=shape), within)


def dense_strides(shape: Shape, itemsize: int, like: Shape | None = None) -> Shape:
    """Gapless strides: in C order, or with the axes in the order that they have in `like`."""
    order = list(range(len(shape)))
    if like is not None:
        order.sort(key=lambda axis: -abs(like[axis]) if like[axis] else -np.inf)
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def is_c_contiguous(shape: Shape, strides: Shape, itemsize: int) -> bool:
    steps = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return all(count <= 1 or step == dense for count, step, dense in steps)


class Anchor:
    """The base of an ndarray over raw memory. It keeps `owner` alive."""

    def __init__(self, layout: Layout, owner: object, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (layout.address, not writable),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": f"|V{layout.dtype.itemsize}",
        }


def as_ndarray(layout: Layout, owner: object = None, writable: bool = True) -> np.ndarray[Any, Any]:
    return np.asarray(Anchor(layout, owner, writable)).view(layout.dtype)
