"""Loads, stores and atomics for many lanes at once, on any layout, with bounds checked."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.interpreter.lanes import Affine, Box, Lanes, Value, as_affine, extremes

Array = np.ndarray[Any, Any]


class Storage(NamedTuple):
    """Where one array lies. A local or private one has a first axis for its group or item."""

    block: Array
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    origin: int | None = None
    axis: int = 0


class Field:
    """The numbers that one `ir.Element` can name: an array, or one field of its records."""

    def __init__(self, storage: Storage, element: ir.Element) -> None:
        self.shape = storage.shape + tuple(each.length for each in element.inner)
        self._strides = storage.strides + tuple(each.stride for each in element.inner)
        self._block = storage.block
        self._offset = storage.offset + element.offset
        self._origin = storage.origin if self.shape else None
        self._axis = storage.axis
        self._native = element.stored.newbyteorder("=")
        # NumPy misbehaves on a bool whose byte is not 0 or 1.
        self._stored = np.dtype("u1") if element.stored == ir.BOOL else element.stored
        held = list(self.shape)
        if self._origin is not None:
            held[self._axis] = self._rows_held()
        self.view = (
            self._strided(held, 0, self._strides) if all(held) else np.empty(held, self._stored)
        )

    def _rows_held(self) -> int:
        """How many rows from the origin lie wholly in the block."""
        spans = [(n - 1) * s for n, s in zip(self.shape, self._strides, strict=True)]
        del spans[self._axis]
        before = self._offset + sum(span for span in spans if span < 0)
        end = self._offset + sum(span for span in spans if span > 0) + self._stored.itemsize
        after, step = len(self._block) - end, self._strides[self._axis]
        if before < 0 or after < 0:
            return 0
        length = self.shape[self._axis]
        further = (after if step > 0 else before) // abs(step) if step else length
        return min(length, further + 1)

    def _strided(self, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Array:
        return np.ndarray(shape, self._stored, self._block, self._offset + offset, strides)

    def _window(self, box: Box, lanes: Lanes, indices: Sequence[Value]) -> Array | None:
        """The elements as a view in the shape of the lanes' region, if they form one."""
        kinds = set(map(type, indices))
        if Affine not in kinds or np.ndarray in kinds or (region := box.region(lanes)) is None:
            return None
        offset, strides = 0, [0] * len(box.shape)
        for axis, (index, stride) in enumerate(zip(indices, self._strides, strict=True)):
            base, steps, low, high = as_affine(box, index)
            if lanes is not None:
                base += sum(map(operator.mul, steps, region.corner))
                low, high = extremes(base, steps, region.shape)
            length = self.shape[axis]
            if low < -length or high >= length:
                return None
            origin = (self._origin or 0) if axis == self._axis else 0
            shift = (low - origin) % length - low
            if high + shift >= self.view.shape[axis]:
                return None
            offset += (base + shift) * stride
            for k, count in enumerate(region.shape):
                strides[k] += steps[k] * stride if count > 1 else 0
        return self._strided(region.shape, offset, strides)

    def where(self, box: Box, lanes: Lanes, indices: Sequence[Value]) -> tuple[Value, ...]:
        """Subscripts for `view`, which itself refuses those that are out of bounds."""
        dense = [box.dense(index, lanes) for index in indices]
        if self._origin is not None:
            length, rows = self.shape[self._axis], dense[self._axis]
            if rows.min() < -length or rows.max() >= length:
                raise IndexError
            dense[self._axis] = (rows - self._origin) % length
        return tuple(dense)

    def load(self, box: Box, lanes: Lanes, indices: Sequence[Value]) -> Value:
        """The numbers, perhaps as a view of the memory."""
        window = self._window(box, lanes, indices)
        found = self.view[self.where(box, lanes, indices)] if window is None else window.reshape(-1)
        return found if found.dtype == self._native else found.astype(self._native)

    def store(self, box: Box, lanes: Lanes, indices: Sequence[Value], value: Value) -> None:
        if (window := self._window(box, lanes, indices)) is not None:
            window[...] = value.reshape(window.shape) if value.ndim else value
            return
        where = self.where(box, lanes, indices)
        if value.ndim and np.ndarray not in map(type, where):
            value = value[-1]
        self.view[where] = value

    def atomic(
        self, box: Box, lanes: Lanes, indices: Sequence[Value], atomic: ir.Atomic, *given: Value
    ) -> Value:
        """Apply the lanes' updates in order. Gives the old values if the kernel wants them."""
        values, *expected = (box.spread(value, lanes) for value in given)
        view = self.view if indices else self.view[np.newaxis]
        subscripts = self.where(box, lanes, indices) or (np.int64(0),)
        where = tuple(box.spread(index, lanes) for index in subscripts)
        if expected:
            return _compare_and_swap(view, where, values, *expected)
        if atomic.operation == "exchange":
            return _exchange(view, where, values)
        function = getattr(np, ir.UPDATES[atomic.operation])
        if atomic.result is None:
            function.at(view, where, values)
            return None
        old = view[where]
        keys = np.ravel_multi_index(where, view.shape, mode="wrap")
        _scan(function, keys, old, values)
        function.at(view, where, values)
        return old


def _exchange(view: Array, where: tuple[Array, ...], values: Array) -> Array:
    """Each lane gets the value of the lane before it at its element, and the last one's stays."""
    old: Array = view[where]
    keys = np.ravel_multi_index(where, view.shape, mode="wrap")
    order = np.argsort(keys, kind="stable")
    followed = np.diff(keys[order], append=-1) == 0
    old[order[1:][followed[:-1]]] = values[order[followed]]
    last = order[~followed]
    view[tuple(index[last] for index in where)] = values[last]
    return old


def _compare_and_swap(
    view: Array, where: tuple[Array, ...], values: Array, expected: Array
) -> Array:
    """Each round makes one swap at each element. Only the lanes after that one look again."""
    word = ir.unsigned(view.itemsize)
    bits, new, wanted = view.view(word), values.view(word), expected.view(word)
    old: Array = bits[where]
    keys = np.ravel_multi_index(where, view.shape, mode="wrap")
    waiting = np.arange(len(old))
    while len(swaps := waiting[((old == wanted) & (old != new))[waiting]]):
        changed, firsts = np.unique(keys[swaps], return_index=True)
        winners = swaps[firsts]
        bits[tuple(index[winners] for index in where)] = new[winners]
        winner = winners[np.searchsorted(changed, keys[waiting]) % len(changed)]
        behind = (keys[winner] == keys[waiting]) & (winner < waiting)
        waiting = waiting[behind]
        old[waiting] = new[winner[behind]]
    return old.view(view.dtype)


def _scan(function: np.ufunc, keys: Array, old: Array, values: Array) -> None:
    """Turn `old`, each lane's element before any update, into that element before its own."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    lengths = np.diff(starts, append=len(keys))
    # Few elements can have long queues, and short queues can all advance together.
    long = lengths > math.isqrt(len(keys))
    for start, length in zip(starts[long], lengths[long], strict=True):
        queue = order[start : start + length]
        updates = np.concatenate([old[queue[:1]], values[queue[:-1]]])
        old[queue] = function.accumulate(updates, dtype=old.dtype)
    starts, left = starts[~long], lengths[~long] - 1
    while (waiting := left > 0).any():
        starts, left = starts[waiting] + 1, left[waiting] - 1
        ahead = order[starts - 1]
        old[order[starts]] = function(old[ahead], values[ahead])
