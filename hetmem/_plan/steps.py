"""What a chunk is made of: the kernels of a chain, and the rows that each array has in it.

A chain is cut along one axis of *rows*. A single launch is a chain of one, whose rows are the first
part of its index.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from hetmem._memory.layout import Shape


class Window(NamedTuple):
    """For the chunk `range(first, stop)`: `range(rate * first + low, rate * stop + high)`."""

    rate: int = 1
    low: int = 0
    high: int = 0

    def of(self, first: int, count: int) -> tuple[int, int]:
        return self.rate * first + self.low, self.rate * (first + count) + self.high

    def after(self, items: Window) -> Window:
        """The rows that a window of items touches, if this gives those of a range of items."""
        rate = self.rate
        return Window(rate * items.rate, rate * items.low + self.low, rate * items.high + self.high)

    def hull(self, other: Window | None) -> Window:
        if other is None:
            return self
        return Window(self.rate, min(self.low, other.low), max(self.high, other.high))


class Inset(NamedTuple):
    """Where one view lies in a slot that holds several, as a row of words."""

    offset: int
    strides: Shape
    axis: int
    window: Window | None
    """The rows on that axis that a range of items touches."""


class Step(NamedTuple):
    """One kernel of a chain."""

    kernel: Any
    arrays: tuple[tuple[int, int, Inset | None], ...]
    """For each array: its position, ascending, and its slot."""
    items: Window | None = Window()
    """None if they all run in the only chunk."""
    wraps: bool = False
    """Whether the items beyond one end of its extent are those at the other."""
    place: int | None = None
    """Where the chain's frame holds the frame of its call. None for a single launch."""
    report: int | None = None
    """Which of the chain's reports is its own."""


def runs_within(start: int, stop: int, length: int, wraps: bool) -> list[tuple[int, int]]:
    """The first row and the count of each part of `range(start, stop)` on an axis of this length.

    There is always a first part, which may be empty.
    """
    if not wraps:
        return [(min(max(start, 0), length - 1), max(0, min(stop, length) - max(start, 0)))]
    if stop - start >= length:
        return [(0, length)]
    first, count = start % length, stop - start
    if count <= length - first:
        return [(first, count)]
    return [(first, length - first), (0, count - (length - first))]
