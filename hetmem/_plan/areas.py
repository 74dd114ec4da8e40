"""The arrays of a chain. Views that share bytes become one, which is a row of words."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from hetmem._memory import regions
from hetmem._memory.layout import Layout
from hetmem._memory.operand import Operand
from hetmem._plan.chunks import reach, with_length
from hetmem._plan.flow import Flow
from hetmem._plan.nodes import Node, is_temporary
from hetmem._plan.records import Slot
from hetmem._plan.steps import Inset, Window


class BreakError(Exception):
    """The calls make no chain. Its text says why."""


class Area(NamedTuple):
    """What a slot holds: one of the graph's views, or some words from an offset in that."""

    view: int
    offset: int = 0
    words: int = 0
    word: np.dtype[Any] | None = None
    writable: bool = True

    def operand(self, views: Sequence[Operand], local: bool = False) -> Operand:
        """A `local` one has no storage, since it is in the chain's scratch memory."""
        view = views[self.view]
        if self.word is None and not local:
            return view
        layout = view.layout
        if self.word is not None:
            layout = Layout(
                view.address + self.offset, (self.words,), (self.word.itemsize,), self.word
            )
        made = Operand(*layout, None if local else view.storage, writable=self.writable)
        made.borrowed = view.borrowed
        if local:
            made.offset = made.address - made.start
        return made


class Touch(NamedTuple):
    """One kernel's use of one view."""

    step: int
    node: Node
    slot: Slot
    view: int
    window: Window | None
    """The rows that a range of its items touches: of the view, and then of the slot."""
    inset: Inset | None = None

    @property
    def name(self) -> str:
        return f"`{self.slot.name}` of {self.node.name}"

    @property
    def operand(self) -> Operand:
        operand: Operand = self.node.frame.values[self.slot.position]
        return operand


class Array:
    """What becomes a slot: one view, or several in a row of words."""

    axis = 0
    cut = False
    rate = 0
    held: Window | None = None
    needed: Window | None = None
    """The rows whose values matter, at the point that the backward pass has reached."""
    owned: Window | None = None
    """The rows that a chunk writes back."""

    def __init__(self, area: Area, operand: Operand, touches: list[Touch]) -> None:
        self.area, self.operand, self.touches = area, operand, touches
        self.writers = [touch for touch in touches if touch.slot.writes]
        self.wraps = any(touch.slot.usage.wraps for touch in touches)

    @property
    def length(self) -> int:
        return int(self.operand.shape[self.axis])

    @property
    def private(self) -> bool:
        """Whether each chunk needs a copy of its own, since it changes rows that others use."""
        return bool(self.writers) and self.cut and self.held != self.owned

    @property
    def is_round(self) -> bool:
        """Whether going round the end of any of its views is going round its own."""
        spans = (
            t.inset.strides[t.inset.axis] * t.operand.shape[t.inset.axis]
            for t in self.touches
            if t.inset
        )
        return all(span == self.operand.nbytes for span in spans)

    def is_local(self, local: Collection[int]) -> bool:
        return all(touch.view in local for touch in self.touches)

    def is_overwritten_by(self, touch: Touch) -> bool:
        whole = touch.operand.nbytes == self.operand.nbytes
        return bool(touch.slot.usage.overwrites and whole)


def arrays_of(touches: dict[int, list[Touch]], flow: Flow) -> list[Array]:
    """`touches` are by view."""
    return [array for views in _meeting(touches, flow) for array in _arrays(views, touches, flow)]


def _meeting(views: Collection[int], flow: Flow) -> list[list[int]]:
    """The views, in sets that share no byte with one another."""
    parts: list[list[int]] = []
    for view in views:
        met = [part for part in parts if any(flow.meets(view, other) for other in part)]
        parts = [part for part in parts if part not in met]
        parts.append([*(other for part in met for other in part), view])
    return parts


def _arrays(views: list[int], touches: dict[int, list[Touch]], flow: Flow) -> list[Array]:
    """One array for views that meet, or if they are only read, perhaps one for each."""
    operands = [flow.views[view] for view in views]
    found = sorted((touch for view in views for touch in touches[view]), key=lambda t: t.step)
    written = any(touch.slot.writes for touch in found)
    if len(views) > 1 and (area := _cover(views, operands, found)) is not None:
        operand = area.operand(flow.views)
        insets = [_inset(touch, flow.views[touch.view], operand) for touch in found]
        if written or _go_together(found, insets, operand):
            return [Array(area, operand, insets)]
    elif len(views) > 1 and written:
        other = next(touch for touch in found if touch.view != found[0].view)
        raise BreakError(f"{found[0].name} and {other.name} are views that overlap in part")
    return [Array(Area(view), flow.views[view], touches[view]) for view in views]


def _cover(views: list[int], operands: list[Operand], found: list[Touch]) -> Area | None:
    """The words from the views' first byte to their last, if all of them are the chain's to use."""
    first = operands[0]
    start, stop = min(each.start for each in operands), max(each.stop for each in operands)
    if any(
        each.storage is not first.storage or each.site is not None or each.traits.mode == "constant"
        for each in operands
    ):
        return None
    written = any(touch.slot.writes for touch in found)
    gaps = list(regions.span(start, stop))
    for each in operands:
        if each.dense and (each.writable or not written):
            regions.paint(gaps, each.region, lambda _: None)
    if gaps and not is_temporary(first):
        return None
    steps = (
        step for each in operands for n, step in zip(each.shape, each.strides, strict=True) if n > 1
    )
    places = (each.address - start for each in operands)
    word = gcd(8, *(each.dtype.itemsize for each in operands), *steps, *places)
    for touch in found:
        if touch.slot.usage.atomic and word < touch.operand.dtype.itemsize:
            return None
    writable = all(each.writable for each in operands) or written
    return Area(
        views[0], start - first.address, (stop - start) // word, np.dtype(f"u{word}"), writable
    )


def _inset(touch: Touch, view: Operand, words: Operand) -> Touch:
    axis, window, word = touch.slot.usage.axis, touch.window, words.dtype.itemsize
    strides = tuple(step * (n > 1) for n, step in zip(view.shape, view.strides, strict=True))
    inset = Inset(view.address - words.address, strides, axis, None)
    if window is None or strides[axis] <= 0:
        return touch._replace(window=None, inset=inset)
    step, row = strides[axis], with_length(view.shape, axis, 1)
    below, span = reach(row, strides, view.dtype.itemsize)
    if span > step and (touch.slot.writes or span > 64 * step):
        return touch._replace(window=None, inset=inset)
    low = inset.offset - below + window.low * step
    high = max(low, inset.offset - below + (window.high - 1) * step + span)
    rows = Window(window.rate * step // word, low // word, high // word)
    return touch._replace(window=rows, inset=inset._replace(window=window))


def _go_together(found: list[Touch], insets: list[Touch], words: Operand) -> bool:
    """Whether views that are only read move fewer bytes as one."""
    if all(touch.window is None for touch in found):
        return True
    windows = [touch.window for touch in insets if touch.window and not touch.slot.usage.wraps]
    lows = [window.low for window in windows]
    return len(windows) == len(found) and 64 * (max(lows) - min(lows)) <= words.shape[0]
