"""The commands of a placed launch: whole, or for each chunk of rows that passes through scratch.

An array that is not cut goes in with the first chunk, and comes out with the last.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from operator import index
from typing import Any, NamedTuple

from hetmem._kernel.contract import ArrayLayout, Options
from hetmem._kernel.symbolic import Formula, Opaque, Trace
from hetmem._memory.layout import Layout, Shape, dense_strides, runs_of
from hetmem._placement.model import Route
from hetmem._placement.tuning import LARGEST_RING
from hetmem._plan.frame import read_all, read_call, read_host, read_packed, read_shape
from hetmem._plan.patterns import End, pattern_of
from hetmem._plan.records import Recipe
from hetmem._plan.steps import Inset, Step, Window, runs_within
from hetmem.backend import Span

MOST_LAUNCHED = 1 << 29
"""Items in one driver launch. Some runtimes count them, padding included, in a signed int."""
_SMALL = 1 << 20

Windows = Sequence[Window | None]


class Passing(NamedTuple):
    """How an array passes through scratch memory."""

    cut: bool
    to_device: bool
    """If not, the kernel uses it in the ring."""
    direct: bool
    """Whether the driver copies its host memory with no staging."""
    spread: bool
    """Whether its elements share bytes, and go on doing so in the scratch memory."""
    shared: bool
    """Whether all chunks use one block on the device."""
    lags: bool
    """Whether it must go through the ring, which a chunk leaves after the next two have entered."""


class _Piece(NamedTuple):
    """Elements of an array, and where they lie in its scratch memory."""

    shape: Shape
    itemsize: int
    address: int
    host_strides: Shape
    offset: int
    strides: Shape


class _Way(NamedTuple):
    """What goes into an array's scratch memory, or comes out. It lies in `range(start, stop)`."""

    pieces: list[_Piece]
    start: int
    stop: int


def stored_shape(shape: Shape, strides: Shape) -> Shape:
    """An axis that is broadcast is stored once."""
    return tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """How far below its first element an array starts, and the bytes that it spans."""
    steps = list(zip(shape, strides, strict=True))
    below = sum((n - 1) * -stride for n, stride in steps if stride < 0)
    return below, below + sum((n - 1) * stride for n, stride in steps if stride > 0) + itemsize


class Chunks:
    """`scratch` gives the ring's size, and for each slot where it lies there and its block's size.

    `chunk` gives the host's copies into the ring, the uploads, the launch, the downloads and the
    host's copies out of the ring. A transfer is the arguments of `Stream.copy`, or of `Mover.move`.
    A chain's launch is its kernels' codes, all their driver launches, and their scratch bytes.
    """

    def __init__(
        self,
        recipe: Recipe,
        routes: Sequence[Route | None],
        passing: Sequence[Passing | None],
        pace: int,
        written: Mapping[int, Any],
    ) -> None:
        self._kernel, self._slots, self._routes = recipe.kernel, recipe.slots, routes
        self._steps: Sequence[Step] = recipe.steps
        self._reports, self._pace, self._written = recipe.reports, pace, written
        self._is_share = recipe.is_share
        self.passing = passing
        pairs = list(zip(recipe.slots, passing, strict=True))
        self.in_turn = any(
            bool(slot.writes or slot.fixed) if each is None else each.shared for slot, each in pairs
        )
        """Whether chunks share an output, an upload or a block, and so cannot run side by side."""
        self.serial = any(
            each and each.cut and each.shared and each.to_device and not slot.fixed
            for slot, each in pairs
        )
        """Whether a chunk's uploads must also wait until the last one's downloads have ended."""
        self._from_both_ends = any(each and each.lags and slot.usage.wraps for slot, each in pairs)
        self.whole = Formula("extent, values, sites", self._whole)
        self.scratch = Formula("extent, values, windows, rows, depth", self._scratch)
        self.chunk = Formula(
            "extent, values, sites, windows, areas, ring, rows, turn, first, count, before, after",
            self._chunk,
        )

    def place(self, number: int, total: int, rows: int) -> tuple[int, int, int, int]:
        """The nth chunk to run: its first row, its count, and how many run before and after it."""
        after = -(-total // rows) - 1 - number
        first = number * rows
        if self._from_both_ends:  # the first and the last are neighbours too
            first = (number // 2 if number % 2 else after + number // 2) * rows
        return first, min(rows, total - first), number, after

    def _whole(self, trace: Trace, extent: Shape, values: Sequence[Any], sites: Any) -> Any:
        total = trace.read_length("extent[0]", extent[0])
        return self._launch(trace, extent, values, sites, {}, 0, total)

    def _launch(
        self,
        trace: Trace,
        extent: Shape,
        values: Sequence[Any],
        sites: Any,
        passing: Mapping[int, ArrayLayout],
        first: int,
        count: int,
    ) -> Any:
        layouts = [
            passing.get(k) or self._whole_layout(trace, k, values, sites)
            for k in range(len(self._slots))
        ]
        if self._is_share:
            first += trace.read("values[-1].first", values[-1].first, (0, 1 << 48))
            layouts = [self._in_whole(trace, k, each, values) for k, each in enumerate(layouts)]
        codes: list[Any] = [None] * self._reports
        commands, scratch = [], 0
        for step in self._steps:
            for launch in self._step(trace, step, extent, values, layouts, first, count):
                if step.place is None:
                    return launch
                commands += [*launch[5], launch[:4], *launch[6]] if len(launch) > 4 else [launch]
                scratch = max(scratch, launch[4]) if len(launch) > 4 else scratch
                if step.report is not None:
                    codes[step.report] = launch[0].code
        return (None, codes[0] if len(codes) == 1 else tuple(codes)), commands, scratch

    def _in_whole(
        self, trace: Trace, k: int, layout: ArrayLayout, values: Sequence[Any]
    ) -> ArrayLayout:
        """A share's view of an array, as some rows of that array."""
        skipped = trace.read(f"values[-1].origins[{k}]", values[-1].origins[k], (-1, 1 << 62))
        if skipped < 0:
            return layout
        if layout.origin is not None:
            return layout._replace(origin=layout.origin + skipped)
        axis = self._slots[k].usage.axis
        offset = layout.offset - skipped * layout.strides[axis]
        # Where the block has room for the first rows, the whole launch's program serves.
        if self._kernel.target.info.dialect and layout.strides[axis] > 0 and offset >= 0:
            return layout._replace(offset=offset)
        return layout._replace(origin=skipped, axis=axis, wraps=False)

    def _whole_layout(self, trace: Trace, k: int, values: Sequence[Any], sites: Any) -> ArrayLayout:
        position, route = self._slots[k].position, self._routes[k]
        operand = values[position]
        if not operand.nbytes:
            return ArrayLayout(0, (0,) * len(operand.shape))
        read = read_host if route == "zero_copy" else read_packed
        offset, _, strides, _ = read(trace, position, operand, ())
        if route == "zero_copy":
            offset -= trace.read(f"sites[{k}].origin", sites[k].origin)
        aligned = 64 if route == "copy" else trace.read(f"sites[{k}].alignment", sites[k].alignment)
        return ArrayLayout(offset, strides, None, index(aligned))

    def _step(
        self,
        trace: Trace,
        step: Step,
        extent: Shape,
        values: Sequence[Any],
        layouts: Sequence[ArrayLayout],
        first: int,
        count: int,
    ) -> list[Any]:
        """One kernel's launches in a chunk: two if its items go round the end of its extent."""
        kernel, report = step.kernel, f"sites[{len(layouts)}]"
        if step.place is None:
            call = read_call(trace, extent, kernel.group, kernel.types, values)
            start, runs = first, [(first, count)]
        else:
            own, name = values[step.place], f"values[{step.place}]."
            call = read_call(trace, own.extent, kernel.group, kernel.types, own.values, name)
            start, stop = step.items.of(first, count) if step.items else (0, call.extent[0])
            runs = runs_within(start, stop, call.extent[0], step.wraps)
            report += f".parts[{step.report}]" if self._reports > 1 else ""
        placed = {}
        for position, k, inset in step.arrays:
            placed[position] = layouts[k]
            if inset is not None:
                words = trace.read_length(f"values[{k}].shape[0]", values[k].shape[0])
                row = inset.window.of(start, 0)[0] if inset.window else 0
                placed[position] = _within(
                    layouts[k], words, inset, call.shapes[position], row, step.wraps
                )
        options = Options(
            layouts=placed,
            spilled=frozenset(kernel.spilled),
            checked=kernel.target.checked,
            written=self._written,
            pace=self._pace if step.place is None else 0,
        )
        spans = [Opaque(f"sites[{k}].span") for _, k, _ in step.arrays]
        spans += [Opaque(f"{report}.span"), Opaque(f"{report}.locks")]
        call = replace(call, report=Opaque(f"{report}.offset"))
        return [kernel.launch(call, row, rows, options, spans) for row, rows in runs if rows]

    def _read(
        self, trace: Trace, values: Sequence[Any], windows: Windows
    ) -> list[tuple[int, Passing, Layout, Any]]:
        """The slot, host layout and window of each array that passes."""
        arrays = []
        for k, (slot, passing, window) in enumerate(
            zip(self._slots, self.passing, windows, strict=True)
        ):
            if passing is not None:
                operand = values[slot.position]
                shape = read_shape(trace, f"values[{slot.position}]", operand)
                layout = read_host(trace, slot.position, operand, shape)
                traced = window and Window(*read_all(trace, f"windows[{k}]", window))
                arrays.append((k, passing, layout, traced or slot.window))
        return arrays

    def _room(self, k: int, layout: Layout, window: Any, rows: int) -> tuple[Layout, int]:
        """How an array, or a chunk of it, lies in its scratch memory; and the size of that."""
        (_, shape, strides, dtype), passing = layout, self.passing[k]
        assert passing is not None
        if self._kernel.is_native:
            return Layout(0, shape, dense_strides(shape, dtype.itemsize), dtype), layout.nbytes
        shape, axis = stored_shape(shape, strides), self._slots[k].usage.axis
        if passing.cut:
            start, stop = window.of(0, rows)
            shape = with_length(shape, axis, min(shape[axis], stop - start))
        if passing.spread:
            below, nbytes = reach(shape, strides, dtype.itemsize)
            return Layout(below, shape, strides, dtype), nbytes
        dense = dense_strides(shape, dtype.itemsize, strides)  # in the array's own axis order
        strides = tuple(step if old else 0 for step, old in zip(dense, strides, strict=True))
        return Layout(0, shape, strides, dtype), prod(shape) * dtype.itemsize

    def _scratch(
        self,
        trace: Trace,
        extent: Shape,
        values: Sequence[Any],
        windows: Windows,
        rows: int,
        depth: int,
    ) -> Any:
        rows, depth = trace.read("rows", rows, (1, 1 << 48)), index(trace.read("depth", depth))
        ring, areas = 0, [(-1, 0, 0)] * len(self._slots)
        for k, passing, layout, window in self._read(trace, values, windows):
            nbytes = self._room(k, layout, window, rows)[1]
            staged = self._kernel.target.staging is not None and not passing.direct
            staged = (
                staged
                and ring + depth * nbytes <= LARGEST_RING
                and (passing.cut or nbytes <= _SMALL)
            )
            staged = staged or not passing.to_device or (passing.lags and depth > 1)
            step = -(-nbytes // 256) * 256 if staged else 0
            areas[k] = (ring if step else -1, step * passing.cut, nbytes * passing.to_device)
            ring += step * (depth if passing.cut else 1)
        return ring, tuple(areas)

    def _pieces(
        self, k: int, layout: Layout, window: Any, rows: int, total: int, place: Sequence[int]
    ) -> tuple[ArrayLayout, _Way, _Way]:
        """A chunk's layout in the scratch memory, what goes in, and what comes out."""
        slot, passing, size = self._slots[k], self.passing[k], layout.dtype.itemsize
        assert passing is not None
        (offset, shape, strides, _), nbytes = self._room(k, layout, window, rows)
        usage, axis, (first, count, before, after) = slot.usage, slot.usage.axis, place
        start = length = 0
        if passing.cut:
            length = layout.shape[axis]
            start, stop = window.of(first, count)
            held = runs_within(start, stop, length, usage.wraps)
            start = held[0][0]

        def way(part: Window | None, fields: list[tuple[int, int]]) -> _Way:
            runs, low, high = [(shape, 0, 0)], 0, nbytes
            if passing.cut:
                found = held if part is window else []
                if part is not None and part is not window:
                    found = runs_within(*part.of(first, count), length, usage.wraps)
                placed = [(row, n, row - start + length * (row < start)) for row, n in found if n]
                runs = [
                    (with_length(shape, axis, n), row * layout.strides[axis], at * strides[axis])
                    for row, n, at in placed
                ]
                if placed and not passing.spread:
                    low = min(at for _, _, at in placed) * strides[axis]
                    high -= (shape[axis] - max(at + n for _, n, at in placed)) * strides[axis]
            pieces = []
            for (box, at, to), (skip, itemsize) in product(runs, fields):
                at, to = layout.address + at + skip, offset + to + skip
                if passing.spread:
                    below, span = reach(box, strides, size)
                    pieces.append(_Piece((), span, at - below, (), to - below, ()))
                else:
                    pieces.append(_Piece(box, itemsize, at, layout.strides, to, strides))
            return _Way(pieces, low, high)

        enters = not usage.overwrites and (passing.cut or before == 0)
        leaves = usage.writes and (passing.cut or after == 0)
        inward, outward = slot.ways or (window, window)
        rotated = passing.cut and (shape[axis] < length or rows < total or start)
        return (
            ArrayLayout(offset, strides, start if rotated else None, axis=axis, wraps=usage.wraps),
            way(inward, [(0, size)] * enters),
            # The gaps in a record may be other fields, which are not ours to write back.
            way(outward, runs_of(layout.dtype) * leaves),
        )

    def _chunk(
        self,
        trace: Trace,
        extent: Shape,
        values: Sequence[Any],
        sites: Any,
        windows: Windows,
        areas: Sequence[tuple[int, int, int]],
        ring: int,
        rows: int,
        turn: int,
        first: int,
        count: int,
        before: int,
        after: int,
    ) -> Any:
        total = trace.read_length("extent[0]", extent[0])
        arrays = self._read(trace, values, windows)
        ring, turn = trace.read("ring", ring), trace.read("turn", turn)
        rows, count = (
            trace.read(*number, (1, 1 << 48)) for number in (("rows", rows), ("count", count))
        )
        first = trace.read("first", first, (0, 1 << 48))
        place = first, count, trace.read("before", before), trace.read("after", after)
        copies: tuple[list[Any], list[Any]] = ([], [])
        transfers: tuple[list[Any], list[Any]] = ([], [])
        layouts = {}
        for k, passing, layout, window in arrays:
            placed, *ways = self._pieces(k, layout, window, rows, total, place)
            start, step, _ = read_all(trace, f"areas[{k}]", areas[k])
            staged, start = start >= 0, start + turn * step
            layouts[k] = placed._replace(offset=placed.offset + (0 if passing.to_device else start))
            memory: Any = Opaque(f"sites[{k}].span.memory")
            for leaving, (pieces, low, high) in enumerate(ways):
                way = -1 if leaving else 1
                for shape, size, address, host_strides, offset, strides in pieces:
                    run, axes, there, here = pattern_of(shape, size, strides, host_strides)
                    there, here = there + offset, here + address
                    if staged:
                        axes = tuple((n, at, to) for n, to, at in axes) if leaving else axes
                        copies[leaving].append((*(ring + start + there, here)[::way], run, axes))
                    elif passing.direct and not axes:
                        transfers[leaving].append((*(here, Span(memory, there))[::way], run))
                    else:
                        ends = End(None, address, host_strides), End(memory, offset, strides)
                        transfers[leaving].append((shape, size, *ends[::way]))
                if pieces and staged and passing.to_device:
                    span = Span(memory, low) if low else Opaque(f"sites[{k}].span")
                    transfers[leaving].append((*(ring + start + low, span)[::way], high - low))
        launch = self._launch(trace, extent, values, sites, layouts, first, count)
        return tuple(copies[0]), tuple(transfers[0]), launch, tuple(transfers[1]), tuple(copies[1])

    def traffic(
        self, extent: Shape, values: Sequence[Any], windows: Windows, rows: int
    ) -> dict[int, list[int]]:
        """By slot, the bytes that go in and that come out."""
        totals = {k: [0, 0] for k, passing in enumerate(self.passing) if passing is not None}
        for k, number in product(totals, range(-(-extent[0] // rows))):
            slot, place = self._slots[k], self.place(number, extent[0], rows)
            layout, window = values[slot.position].layout, windows[k] or slot.window
            _, *ways = self._pieces(k, layout, window, rows, extent[0], place)
            for leaving, way in enumerate(ways):
                totals[k][leaving] += sum(prod(each.shape) * each.itemsize for each in way.pieces)
        return totals


def _within(
    slot: ArrayLayout, words: int, inset: Inset, shape: Shape, row: int, wraps: bool
) -> ArrayLayout:
    """The layout of a view in a slot of so many words, of which `row` is the first to be used."""
    view = slot._replace(strides=inset.strides, axis=inset.axis)
    if not slot.origin:
        return view._replace(offset=slot.offset + inset.offset)
    word, length = slot.strides[0], shape[inset.axis]
    row = row % length if wraps else min(max(row, 0), length - 1)
    offset = inset.offset + row * inset.strides[inset.axis] - slot.origin * word
    offset += words * word if wraps and offset < 0 else 0
    return view._replace(offset=slot.offset + offset, origin=row)
