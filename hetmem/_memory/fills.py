"""Bytes that still have the value that their buffer started with, and how to write them out."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import NamedTuple

from hetmem._memory.layout import Layout, Shape


class Run(NamedTuple):
    """`value` is to be written at each element of an array that lies so in some memory."""

    offset: int
    shape: Shape
    strides: Shape
    value: bytes


class Fill:
    """A place for `validity` that takes no memory: one element, repeated from `origin` on."""

    def __init__(self, origin: int, element: bytes) -> None:
        self._origin = origin
        self._element = element

    def runs(self, piece: Layout, offset: int, strides: Shape) -> Iterator[Run]:
        """The writes that fill some host bytes, whose copy has this offset and these strides.

        The piece's last axis is contiguous. A view of another dtype may cut through elements, so
        its rows are grouped by the byte of the element at which they start.
        """
        size = len(self._element)
        *counts, length = piece.shape
        periods = [size // gcd(size, stride) for stride in piece.strides[:-1]]
        steps = tuple(period * stride for period, stride in zip(periods, strides, strict=False))
        whole, rest = divmod(length, size)
        for first in product(*map(range, map(min, counts, periods))):
            rows = tuple(len(range(*each)) for each in zip(first, counts, periods, strict=True))
            phase = (piece.address + _dot(first, piece.strides) - self._origin) % size
            value = self._element[phase:] + self._element[:phase]
            start = offset + _dot(first, strides)
            if whole:
                yield Run(start, (*rows, whole), (*steps, size), value)
            if rest:
                yield Run(start + whole * size, rows, steps, value[:rest])


def _dot(index: Shape, strides: Shape) -> int:
    return sum(n * stride for n, stride in zip(index, strides, strict=False))
