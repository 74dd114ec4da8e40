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

from hetmem._kernel.contract import ArrayLayout, Call, Options
from hetmem._kernel.symbolic import Formula, Opaque, Trace
from hetmem._memory.layout import Layout, Shape, dense_strides, runs_of
from hetmem._placement.model import Route
from hetmem._placement.tuning import LARGEST_RING
from hetmem._plan.frame import read_all, read_call, read_host, read_packed
from hetmem._plan.kernels import Typed
from hetmem._plan.patterns import End, pattern_of
from hetmem._plan.records import Slot
from hetmem.backend import Span

MOST_LAUNCHED = 1 << 29
"""Items in one driver launch. Some runtimes count them, padding included, in a signed int."""
_SMALL = 1 << 20

Halos = Sequence[tuple[int, int] | None]


class Passing(NamedTuple):
    """How an array passes through scratch memory."""

    cut: bool
    to_device: bool
    """If not, the kernel uses it in the ring."""
    direct: bool
    """Whether the driver copies its host memory with no staging."""
    spread: bool
    """Whether its elements share bytes, and go on doing so in the scratch memory."""


class _Piece(NamedTuple):
    """Elements of an array, and where they lie in its scratch memory."""

    shape: Shape
    itemsize: int
    address: int
    host_strides: Shape
    offset: int
    strides: Shape


def stored_shape(shape: Shape, strides: Shape) -> Shape:
    """An axis that is broadcast is stored once."""
    return tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))


def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """How far below its first element an array starts, and the bytes that it spans."""
    steps = list(zip(shape, strides, strict=True))
    below = sum((n - 1) * -stride for n, stride in steps if stride < 0)
    return below, below + sum((n - 1) * stride for n, stride in steps if stride > 0) + itemsize


class Chunks:
    """`scratch` gives the ring's size, and for each slot where it lies there and its block's size.

    `chunk` gives the host's copies into the ring, the uploads, the launch, the downloads and the
    host's copies out of the ring. A transfer is the arguments of `Stream.copy`, or of `Mover.move`.
    """

    def __init__(
        self,
        kernel: Typed,
        slots: Sequence[Slot],
        routes: Sequence[Route | None],
        passing: Sequence[Passing | None],
        pace: int,
        written: Mapping[int, Any],
    ) -> None:
        self._kernel, self._slots, self._routes = kernel, slots, routes
        self._pace, self._written = pace, written
        self.passing = passing
        self.in_turn = any(
            (each is None and slot.writes) or (each is not None and not each.cut)
            for slot, each in zip(slots, passing, strict=True)
        )
        """Whether chunks share an output or an upload, and so cannot run side by side."""
        self.whole = Formula("extent, values, sites", self._whole)
        self.scratch = Formula("extent, values, halos, rows, depth", self._scratch)
        self.chunk = Formula(
            "extent, values, sites, halos, areas, ring, rows, turn, first, count", self._chunk
        )

    def _whole(self, trace: Trace, extent: Shape, values: Sequence[Any], sites: Any) -> Any:
        call = read_call(trace, extent, self._kernel.group, self._kernel.types, values)
        return self._launch(trace, call, values, sites, {}, 0, call.extent[0])

    def _launch(
        self,
        trace: Trace,
        call: Call,
        values: Sequence[Any],
        sites: Any,
        passing: Mapping[int, ArrayLayout],
        first: int,
        count: int,
    ) -> Any:
        layouts = {}
        for k, (slot, route) in enumerate(zip(self._slots, self._routes, strict=True)):
            operand, shape = values[slot.position], call.shapes[slot.first]
            if k in passing or not operand.nbytes:
                layouts[slot.first] = passing.get(k) or ArrayLayout(0, (0,) * len(shape))
                continue
            read = read_host if route == "zero_copy" else read_packed
            offset, _, strides, _ = read(trace, slot.position, operand, shape)
            if route == "zero_copy":
                offset -= trace.read(f"sites[{k}].origin", sites[k].origin)
            aligned = (
                64 if route == "copy" else trace.read(f"sites[{k}].alignment", sites[k].alignment)
            )
            layouts[slot.first] = ArrayLayout(offset, strides, None, index(aligned))
        options = Options(
            layouts=layouts,
            spilled=frozenset(self._kernel.spilled),
            checked=self._kernel.target.checked,
            written=self._written,
            pace=self._pace,
        )
        report = f"sites[{len(layouts)}]"
        spans = [Opaque(f"sites[{k}].span") for k in range(len(layouts))]
        spans += [Opaque(f"{report}.span"), Opaque(f"{report}.locks")]
        call = replace(call, report=Opaque(f"{report}.offset"))
        return self._kernel.launch(call, first, count, options, spans)

    def _read(
        self, trace: Trace, extent: Shape, values: Sequence[Any], halos: Halos
    ) -> tuple[Call, list[tuple[int, Passing, Layout, Any]]]:
        """The call; and the slot, host layout and halo of each array that passes."""
        call, arrays = read_call(trace, extent, self._kernel.group, self._kernel.types, values), []
        for k, (slot, passing, halo) in enumerate(
            zip(self._slots, self.passing, halos, strict=True)
        ):
            if passing is not None:
                layout = read_host(
                    trace, slot.position, values[slot.position], call.shapes[slot.first]
                )
                traced = read_all(trace, f"halos[{k}]", halo) if halo else slot.usage.halo
                arrays.append((k, passing, layout, traced))
        return call, arrays

    def _room(self, passing: Passing, layout: Layout, halo: Any, rows: int) -> tuple[Layout, int]:
        """How an array, or a chunk of it, lies in its scratch memory; and the size of that."""
        _, shape, strides, dtype = layout
        if self._kernel.is_native:
            return Layout(0, shape, dense_strides(shape, dtype.itemsize), dtype), layout.nbytes
        shape = stored_shape(shape, strides)
        if passing.cut:
            shape = (min(shape[0], rows + halo[1] - halo[0]), *shape[1:])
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
        halos: Halos,
        rows: int,
        depth: int,
    ) -> Any:
        rows, depth = trace.read("rows", rows, (1, 1 << 48)), index(trace.read("depth", depth))
        ring, areas = 0, [(-1, 0, 0)] * len(self._slots)
        for k, passing, layout, halo in self._read(trace, extent, values, halos)[1]:
            nbytes = self._room(passing, layout, halo, rows)[1]
            staged = self._kernel.target.staging is not None and not passing.direct
            staged = (
                staged
                and ring + depth * nbytes <= LARGEST_RING
                and (passing.cut or nbytes <= _SMALL)
            )
            step = -(-nbytes // 256) * 256 if staged or not passing.to_device else 0
            areas[k] = (ring if step else -1, step * passing.cut, nbytes * passing.to_device)
            ring += step * (depth if passing.cut else 1)
        return ring, tuple(areas)

    def _pieces(
        self, k: int, layout: Layout, halo: Any, rows: int, first: int, count: int, total: int
    ) -> tuple[ArrayLayout, int, list[_Piece], list[_Piece]]:
        """A chunk's layout and size in the scratch memory, what goes in, and what comes out."""
        passing, usage, size = self.passing[k], self._slots[k].usage, layout.dtype.itemsize
        assert passing is not None
        (offset, shape, strides, _), nbytes = self._room(passing, layout, halo, rows)
        runs, origin = [(shape, 0, 0)], None
        if passing.cut:
            length, start, stop = layout.shape[0], first + halo[0], first + count + halo[1]
            if not usage.wraps:
                start, taken = (
                    min(max(start, 0), length - 1),
                    max(0, min(stop, length) - max(start, 0)),
                )
            else:
                start, taken = (
                    (start % length, stop - start) if stop - start < length else (0, length)
                )
            origin = start if shape[0] < length or rows < total or start else None
            nbytes -= 0 if passing.spread else (shape[0] - taken) * strides[0]
            unwrapped = min(taken, length - start)
            runs = [
                ((n, *shape[1:]), row * layout.strides[0], place * strides[0])
                for n, row, place in ((unwrapped, start, 0), (taken - unwrapped, 0, unwrapped))
                if n
            ]

        def pieces(parts: list[tuple[int, int]]) -> list[_Piece]:
            found = []
            for (part, at, to), (skip, itemsize) in product(runs, parts):
                at, to = layout.address + at + skip, offset + to + skip
                if passing.spread:
                    below, span = reach(part, strides, size)
                    found.append(_Piece((), span, at - below, (), to - below, ()))
                else:
                    found.append(_Piece(part, itemsize, at, layout.strides, to, strides))
            return found

        enters = not usage.overwrites and (passing.cut or first == 0)
        leaves = usage.writes and (passing.cut or first + count == total)
        # The gaps in a record may be other fields, which are not ours to write back.
        inward, outward = pieces([(0, size)] * enters), pieces(runs_of(layout.dtype) * leaves)
        return ArrayLayout(offset, strides, origin), nbytes, inward, outward

    def _chunk(
        self,
        trace: Trace,
        extent: Shape,
        values: Sequence[Any],
        sites: Any,
        halos: Halos,
        areas: Sequence[tuple[int, int, int]],
        ring: int,
        rows: int,
        turn: int,
        first: int,
        count: int,
    ) -> Any:
        call, arrays = self._read(trace, extent, values, halos)
        ring, turn = trace.read("ring", ring), trace.read("turn", turn)
        rows, count = (
            trace.read(*number, (1, 1 << 48)) for number in (("rows", rows), ("count", count))
        )
        first = trace.read("first", first, (0, 1 << 48))
        copies: tuple[list[Any], list[Any]] = ([], [])
        transfers: tuple[list[Any], list[Any]] = ([], [])
        layouts = {}
        for k, passing, layout, halo in arrays:
            placed, nbytes, *ways = self._pieces(
                k, layout, halo, rows, first, count, call.extent[0]
            )
            start, step, _ = read_all(trace, f"areas[{k}]", areas[k])
            staged, start = start >= 0, start + turn * step
            layouts[k] = placed._replace(offset=placed.offset + (0 if passing.to_device else start))
            span: Any = Opaque(f"sites[{k}].span")
            memory: Any = Opaque(f"sites[{k}].span.memory")
            for leaving, pieces in enumerate(ways):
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
                    transfers[leaving].append((*(ring + start, span)[::way], nbytes))
        launch = self._launch(trace, call, values, sites, layouts, first, count)
        return tuple(copies[0]), tuple(transfers[0]), launch, tuple(transfers[1]), tuple(copies[1])

    def traffic(
        self, extent: Shape, values: Sequence[Any], halos: Halos, rows: int
    ) -> dict[int, list[int]]:
        """By slot, the bytes that go in and that come out."""
        totals = {k: [0, 0] for k, passing in enumerate(self.passing) if passing is not None}
        for k, first in product(totals, range(0, extent[0], rows)):
            layout, halo = (
                values[self._slots[k].position].layout,
                halos[k] or self._slots[k].usage.halo,
            )
            count = min(rows, extent[0] - first)
            for way, pieces in enumerate(
                self._pieces(k, layout, halo, rows, first, count, extent[0])[2:]
            ):
                totals[k][way] += sum(prod(piece.shape) * piece.itemsize for piece in pieces)
        return totals
