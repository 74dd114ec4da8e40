"""A batch of work-items that run together, and the values that they hold.

A batch is a box of the index space, and its lanes are the work-items in C order. A value is a
NumPy scalar that all lanes share, an `Affine`, or a 1-d array with an entry for each active lane.
Arrays are never changed once they are values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel import ir

Value = Any
Lanes = np.ndarray[Any, Any] | None
"""The active lanes, ascending, or None for all."""
NOBODY: np.ndarray[Any, Any] = np.empty(0, np.intp)
"""The only empty set of lanes, so that `is` finds it."""


class Affine(NamedTuple):
    """An int64 that is `base` plus `steps` times the lane's place in the box.

    Subscripts that stay in this form become strided views, not gathers.
    """

    base: int
    steps: tuple[int, ...]
    low: int
    high: int


def extremes(base: int, steps: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest that an affine value is in a box."""
    low = high = base
    for step, length in zip(steps, shape, strict=True):
        if step < 0:
            low += step * (length - 1)
        else:
            high += step * (length - 1)
    return low, high


def as_affine(box: Box, value: Value) -> Affine:
    """An `Affine` or an int64 scalar, as an `Affine`."""
    if type(value) is Affine:
        return value
    number = int(value)
    return Affine(number, (0,) * len(box.shape), number, number)


class Region(NamedTuple):
    """A box inside the batch's."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]


class Box:
    """The shape of a batch."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self._patterns: dict[tuple[int, ...], np.ndarray[Any, Any]] = {}
        self._whole = Region((0,) * len(shape), shape)
        self._latest: tuple[Lanes, Region | None] = (None, self._whole)

    def affine(self, base: int, steps: Sequence[int]) -> Value | None:
        """The value, or None if it might wrap."""
        low, high = extremes(base, steps, self.shape)
        if low < -(2**62) or high >= 2**62:
            return None
        if low == high:
            return np.int64(base)
        moving = tuple(step if n > 1 else 0 for step, n in zip(steps, self.shape, strict=True))
        return Affine(base, moving, low, high)

    def numbered(self, axes: int) -> Value:
        """Each lane's number in C order, counting only the first `axes` axes."""
        steps = [math.prod(self.shape[k + 1 : axes]) * (k < axes) for k in range(len(self.shape))]
        return self.affine(0, steps)

    def dense(self, value: Value, lanes: Lanes) -> Value:
        """The value as NumPy can take it."""
        if type(value) is not Affine:
            return value
        pattern = self._patterns.get(value.steps)
        if pattern is None:
            if len(self._patterns) >= 16:
                self._patterns.clear()
            axes = np.indices(self.shape, np.int64, sparse=True)
            terms = (axis * step for axis, step in zip(axes, value.steps, strict=True))
            pattern = self._patterns[value.steps] = np.ravel(sum(terms))
        return (pattern if lanes is None else pattern[lanes]) + value.base

    def region(self, lanes: Lanes) -> Region | None:
        """The box that these lanes fill, if they do, as they will under a guard at the edges."""
        if lanes is None:
            return self._whole
        if lanes is not self._latest[0]:
            ends = np.unravel_index(lanes[[0, -1]], self.shape)
            corner = tuple(int(first) for first, _ in ends)
            shape = tuple(int(last - first) + 1 for first, last in ends)
            fills = min(shape) > 0 and math.prod(shape) == len(lanes)
            if fills:
                inside = tuple(slice(first, last + 1) for first, last in ends)
                fills = np.array_equal(self._numbers[inside], lanes.reshape(shape))
            self._latest = (lanes, Region(corner, shape) if fills else None)
        return self._latest[1]

    @functools.cached_property
    def _numbers(self) -> np.ndarray[Any, Any]:
        return np.arange(self.size).reshape(self.shape)

    def count(self, lanes: Lanes) -> int:
        return self.size if lanes is None else len(lanes)

    def spread(self, value: Value, lanes: Lanes) -> np.ndarray[Any, Any]:
        """The value with an entry for each active lane, even if they all share it."""
        return np.broadcast_to(self.dense(value, lanes), self.count(lanes))

    def split(self, lanes: Lanes, condition: Value) -> tuple[Lanes, Lanes]:
        """The lanes where a condition holds, and the rest."""
        if not condition.ndim:
            return (lanes, NOBODY) if condition else (NOBODY, lanes)
        hits = np.count_nonzero(condition)
        if hits in (0, len(condition)):
            return (lanes, NOBODY) if hits else (NOBODY, lanes)
        if lanes is None:
            return np.flatnonzero(condition), np.flatnonzero(~condition)
        return lanes[condition], lanes[~condition]

    def merge(self, parts: Sequence[Lanes], whole: Lanes) -> Lanes:
        """The union of disjoint parts of `whole`: that very object, if nothing is missing."""
        if sum(map(self.count, parts)) == self.count(whole):
            return whole
        found = [part for part in parts if part is not None and part is not NOBODY]
        if len(found) < 2:
            return found[0] if found else NOBODY
        return np.sort(np.concatenate(found), kind="stable")


class Slot:
    """One variable. Its value for the latest lanes is kept apart, and merged only on demand."""

    __slots__ = ("_box", "_dirty", "_dtype", "_lanes", "_owned", "_part", "_whole")

    def __init__(self, box: Box, dtype: ir.DType) -> None:
        self._box = box
        self._dtype = dtype
        self._lanes: Lanes = None
        self._whole = self._part = dtype.type(0)
        self._dirty = False  # whether _part is newer than _whole
        self._owned = False  # whether no value shares _whole's memory

    def get(self, lanes: Lanes) -> Value:
        if lanes is not self._lanes:
            self._merge()
            whole = self._whole
            self._owned &= lanes is not None
            self._part = whole[lanes] if lanes is not None and type(whole) is np.ndarray else whole
            self._lanes = lanes
        return self._part

    def set(self, lanes: Lanes, value: Value) -> None:
        if lanes is None:
            self._whole, self._owned = value, False
        elif lanes is not self._lanes:
            self._merge()
        self._lanes, self._part, self._dirty = lanes, value, lanes is not None

    def replace(self, lanes: Lanes, value: Value) -> None:
        """As `set`, when no other lane will read the variable before it is set again."""
        self._dirty = False
        self.set(lanes if type(value) is np.ndarray else None, value)

    def _merge(self) -> None:
        if self._dirty:
            if not self._owned:
                self._whole = self._box.spread(self._whole, None).astype(self._dtype)
            self._whole[self._lanes] = self._box.dense(self._part, self._lanes)
            self._dirty, self._owned = False, True
