"""Strided copies in their simplest form."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from hetmem._memory.layout import Shape
from hetmem.backend import Location, Memory, Span

Steps = tuple[tuple[int, int, int], ...]


class End(NamedTuple):
    """One end of a copy: an offset in a block, or with no block a host address."""

    memory: Memory | None
    offset: int
    strides: Shape
    alignment: int = 8

    def at(self, shift: int) -> Location:
        offset = self.offset + shift
        return offset if self.memory is None else Span(self.memory, offset)


class Pattern(NamedTuple):
    """A copy in its simplest form: runs along (count, target step, source step) axes.

    The axes go from slowest to fastest in the leading end, whose steps are positive. The shifts
    lead from each end's first element to its first run.
    """

    run: int
    axes: Steps
    target_shift: int = 0
    source_shift: int = 0

    @property
    def nbytes(self) -> int:
        return self.run * prod(axis[0] for axis in self.axes)


def pattern_of(
    shape: Shape, itemsize: int, target: Shape, source: Shape, source_leads: bool = False
) -> Pattern:
    lead = 2 if source_leads else 1
    target_shift = source_shift = 0
    axes = []
    for axis in zip(shape, target, source, strict=True):
        count, target_step, source_step = axis
        if axis[lead] < 0:
            target_shift += (count - 1) * target_step
            source_shift += (count - 1) * source_step
            axis = (count, -target_step, -source_step)
        if count != 1:
            axes.append(axis)
    merged = [(itemsize, 1, 1)]
    for count, target_step, source_step in sorted(axes, key=lambda axis: axis[lead]):
        inner, inner_target, inner_source = merged[-1]
        if (target_step, source_step) == (inner * inner_target, inner * inner_source):
            merged[-1] = (inner * count, inner_target, inner_source)
        else:
            merged.append((count, target_step, source_step))
    return Pattern(merged[0][0], tuple(merged[:0:-1]), target_shift, source_shift)


simplify = lru_cache(maxsize=4096)(pattern_of)
"""The same, for numbers that are not traced."""
