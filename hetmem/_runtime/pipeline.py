"""Running a launch whose arrays pass through temporary memory, whole or in overlapping chunks.

All that depends only on shapes is worked out once, so that a repeated launch just copies and
calls the driver.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel.contract import FAULT_BYTES, ArrayLayout, Call, Usage
from hetmem._kernel.recipe import Launcher, Masks, Recipe
from hetmem._memory.lanes import Batch, Ticket
from hetmem._memory.layout import Layout, Shape, dense_strides
from hetmem._placement.model import DEPTH, LARGEST_SLOT, Route
from hetmem._runtime import checking
from hetmem._runtime.engine import Engine
from hetmem._transfer import host
from hetmem._transfer.host import Pattern, simplify
from hetmem._transfer.mover import End
from hetmem.backend import Memory, Span

Addresses = Mapping[int, int]
Placed = Mapping[int, End]


class Passing(NamedTuple):
    """An array that passes through temporary memory."""

    layout: Layout
    usage: Usage
    route: Route
    direct: bool
    """Whether the driver copies its host memory with no staging."""


class _Copy(NamedTuple):
    """Between an array's host memory and the ring, by the host."""

    position: int
    pattern: Pattern


class _Move(NamedTuple):
    """Between an array's host memory and a device block, by the mover."""

    position: int
    block: int
    shape: Shape
    itemsize: int
    host_offset: int
    host_strides: Shape
    offset: int
    strides: Shape


class _Relay(NamedTuple):
    """Between the ring and a device block, by the driver."""

    ring_offset: int
    block: int
    nbytes: int


@dataclass
class _Transfers:
    copies: list[_Copy] = field(default_factory=list)
    relays: list[_Relay] = field(default_factory=list)
    moves: list[_Move] = field(default_factory=list)


@dataclass
class _Chunk:
    first: int
    rows: int
    inward: _Transfers = field(default_factory=_Transfers)
    outward: _Transfers = field(default_factory=_Transfers)
    layouts: dict[int, ArrayLayout] = field(default_factory=dict)
    blocks: dict[int, int | None] = field(default_factory=dict)
    """For each array, its device block, or None for the ring."""


_Key = tuple[Memory | None, list[Memory], Placed, int]


class _Prepared(NamedTuple):
    key: _Key
    call: Call
    """The key has its identity, because equal scalars can differ in the sign of a zero."""
    launcher: Launcher
    bound: list[Any]


def row_bytes(layout: Layout, usage: Usage, rows: int) -> int | None:
    """The size of a row, if chunks of `rows` first indices can each take their own rows."""
    if usage.halo is None or not layout.shape or layout.strides[0] == 0:
        return None
    low, high = usage.halo
    if usage.writes and (low != high or (usage.wraps and rows > layout.shape[0])):
        return None  # two chunks would write back the same row
    return prod(_stored_shape(layout)[1:]) * layout.dtype.itemsize


def stored_bytes(layout: Layout) -> int:
    return prod(_stored_shape(layout)) * layout.dtype.itemsize


def _stored_shape(layout: Layout) -> Shape:
    """An axis that is broadcast is stored once."""
    return tuple(n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True))


def _window(usage: Usage, length: int, first: int, rows: int) -> tuple[int, int]:
    """The first row that a chunk may touch, and how many."""
    assert usage.halo is not None
    start, stop = first + usage.halo[0], first + rows + usage.halo[1]
    if usage.wraps:
        return (start % length, stop - start) if stop - start < length else (0, length)
    start = min(max(start, 0), length - 1)
    inside = first + usage.halo[0] < length and stop > 0
    return start, min(stop, length) - start if inside else 0


class Pipeline:
    def __init__(
        self, engine: Engine, recipe: Recipe, passing: Mapping[int, Passing], chunk_rows: int
    ) -> None:
        self._engine = engine
        self._recipe = recipe
        total = recipe.call.extent[0]
        self._chunks = [
            _Chunk(first, min(chunk_rows, total - first)) for first in range(0, total, chunk_rows)
        ]
        self._depth = min(DEPTH, len(self._chunks))
        self._whole = _Chunk(0, total)
        self._ring_bytes = 0
        self._block_sizes: list[int] = []
        self.inbound = dict.fromkeys(passing, 0)
        self.outbound = dict.fromkeys(passing, 0)
        for position, array in passing.items():
            self._lay_out(position, array, chunk_rows)
        self._relays = any(array.route == "relayed" for array in passing.values())
        self._bypass_in = self._ring_bytes >= engine.copier.bypass_ring_from
        self._bypass_out = sum(self.outbound.values()) >= engine.copier.bypass_from
        self._interpreted = engine.info.dialect is None
        self._prepared: _Prepared | None = None

    def _lay_out(self, position: int, array: Passing, chunk_rows: int) -> None:
        layout, usage, route, direct = array
        itemsize, shape = layout.dtype.itemsize, _stored_shape(layout)
        cut = route != "copy"
        if self._recipe.needs_c_order:
            shape, strides = layout.shape, dense_strides(layout.shape, itemsize)
        else:
            if cut and usage.halo is not None:
                shape = (min(shape[0], chunk_rows + usage.halo[1] - usage.halo[0]), *shape[1:])
            dense = dense_strides(shape, itemsize, layout.strides)
            strides = tuple(d if s else 0 for d, s in zip(dense, layout.strides, strict=True))
        nbytes = prod(shape) * itemsize
        in_ring = route == "staged" or (
            cut and not direct and self._engine.staging is not None and nbytes <= 2 * LARGEST_SLOT
        )
        slots: list[tuple[int, int | None]] = []
        for _ in range(self._depth if cut else 1):
            slots.append((self._ring_bytes, None if route == "staged" else len(self._block_sizes)))
            self._ring_bytes += -(-nbytes // 256) * 256 if in_ring else 0
            self._block_sizes += [] if route == "staged" else [nbytes]

        for number, chunk in enumerate(self._chunks):
            ring_offset, block = slots[number % len(slots)]
            start, count = (
                _window(usage, layout.shape[0], chunk.first, chunk.rows) if cut else (0, 0)
            )
            origin = start if cut and (len(self._chunks) > 1 or start) else None
            chunk.layouts[position] = ArrayLayout(
                ring_offset if block is None else 0, strides, origin
            )
            chunk.blocks[position] = block
            if not cut and number:
                continue
            pieces = [(shape, 0, 0)]
            if cut:
                before_wrap = min(count, layout.shape[0] - start)
                pieces = [
                    ((rows, *shape[1:]), row * layout.strides[0], slot_row * strides[0])
                    for rows, row, slot_row in (
                        (before_wrap, start, 0),
                        (count - before_wrap, 0, before_wrap),
                    )
                    if rows
                ]
            for inward, wanted in ((True, not usage.overwrites), (False, usage.writes)):
                if not wanted or not pieces:
                    continue
                owner = chunk if cut else self._whole
                transfers = owner.inward if inward else owner.outward
                for piece, host_offset, offset in pieces:
                    (self.inbound if inward else self.outbound)[position] += prod(piece) * itemsize
                    if in_ring:
                        ends = [(strides, ring_offset + offset), (layout.strides, host_offset)]
                        pattern = _pattern(
                            piece, itemsize, *(ends if inward else ends[::-1]), inward
                        )
                        transfers.copies.append(_Copy(position, pattern))
                    elif block is not None:
                        move = (piece, itemsize, host_offset, layout.strides, offset, strides)
                        transfers.moves.append(_Move(position, block, *move))
                if in_ring and block is not None:
                    reach = nbytes - (shape[0] - count) * strides[0]
                    transfers.relays.append(_Relay(ring_offset, block, reach))

    def run(
        self, batch: Batch, call: Call, addresses: Addresses, placed: Placed, written: Masks
    ) -> None:
        """Queue the launch. What passes through is back on the host when the batch has ended."""
        engine, chunks, depth = self._engine, self._chunks, self._depth
        ring, base, blocks = None, 0, []
        if self._ring_bytes:
            assert engine.staging is not None
            block = engine.pool.allocate(self._ring_bytes, engine.staging)
            batch.keep.append(block)
            ring = block.memory
            base = ring.address or 0
        for nbytes in self._block_sizes:
            block = engine.pool.allocate(nbytes, "device")
            batch.keep.append(block)
            blocks.append(block.memory)
        key = (ring, blocks, placed, id(call))
        prepared = self._prepared
        if prepared is None or prepared.key != key or written:
            prepared = self._prepare(key, call, batch, written)
        launcher, bound = prepared.launcher, prepared.bound

        home = batch.lane
        lanes = [home]
        if self._relays and depth > 1:
            lanes += [lane for lane in engine.lanes.several(depth) if lane is not home]
        if self._whole.inward.moves:
            self._move(batch, self._whole.inward.moves, addresses, blocks, True)
        copy, threads, spin = host.copy, engine.copier.threads, engine.copier.spin
        flying: list[Ticket] = []
        launched = None
        try:
            for number in range(len(chunks) + depth - 1):
                if number < len(chunks):
                    chunk = chunks[number]
                    batch.lane = lane = lanes[number % depth % len(lanes)]
                    for position, (run, axes, to, at) in chunk.inward.copies:
                        at += addresses[position]
                        copy(base + to, at, run, axes, threads, self._bypass_in, spin)
                    for offset, index, nbytes in chunk.inward.relays:
                        batch.run(lane.stream.copy, base + offset, Span(blocks[index]), nbytes)
                    if chunk.inward.moves:
                        self._move(batch, chunk.inward.moves, addresses, blocks, True)
                    if launched is not None and launched.lane is not lane:
                        lane.after(launched)  # chunks may share an output, so they take turns
                    launched = batch.run(lane.stream.launch, bound[number])
                    batch.wrote = True
                    for offset, index, nbytes in chunk.outward.relays:
                        batch.run(lane.stream.copy, Span(blocks[index]), base + offset, nbytes)
                    if chunk.outward.moves:
                        self._move(batch, chunk.outward.moves, addresses, blocks, False)
                    flying.append(batch.tickets[-1])
                landing = number - depth + 1
                if landing >= 0 and (depth > 1 or chunks[0].outward.copies):
                    flying[landing].settle()
                    batch.check()
                    for position, (run, axes, to, at) in chunks[landing].outward.copies:
                        to += addresses[position]
                        copy(to, base + at, run, axes, threads, self._bypass_out, spin)
        finally:
            batch.lane = home
        if launcher.reports_faults:
            self._raise_fault(batch, launcher, bound[-1])
        if self._whole.outward.moves:
            self._move(batch, self._whole.outward.moves, addresses, blocks, False)

    def bound_alone(self, placed: Placed, call: Call) -> tuple[Launcher, Any] | None:
        """The driver's launch for these arguments, if running it is all that there is to do."""
        prepared = self._prepared
        if prepared is None or self.inbound or prepared.key != (None, [], placed, id(call)):
            return None
        return prepared.launcher, prepared.bound[0]

    def _move(
        self,
        batch: Batch,
        moves: list[_Move],
        addresses: Addresses,
        blocks: Sequence[Memory],
        inward: bool,
    ) -> None:
        if not inward and self._interpreted:
            batch.wait()  # a kernel that faults must not put unwritten memory in the user's array
        for position, block, shape, itemsize, host_offset, host_strides, offset, strides in moves:
            here = End(None, addresses[position] + host_offset, host_strides)
            there = End(blocks[block], offset, strides)
            self._engine.mover.move(
                batch, shape, itemsize, *((here, there) if inward else (there, here))
            )

    def _prepare(self, key: _Key, call: Call, batch: Batch, written: Masks) -> _Prepared:
        ring, blocks, placed, _ = key
        fixed = {p: ArrayLayout(e.offset, e.strides, None, e.alignment) for p, e in placed.items()}
        launcher, faults, bound = None, [], []
        for chunk in self._chunks:
            layouts = dict(sorted({**fixed, **chunk.layouts}.items()))
            if launcher is None:
                launcher = self._recipe.launcher(layouts, checking.ENABLED, written)
                faults = [self._fault_block(batch)] if launcher.reports_faults else []
            memories: list[Any] = [
                placed[p].memory
                if p in placed
                else ring
                if (n := chunk.blocks[p]) is None
                else blocks[n]
                for p in layouts
            ]
            bound.append(launcher.bind(call, chunk.first, chunk.rows, layouts, memories + faults))
        assert launcher is not None
        prepared = _Prepared(key, call, launcher, bound + faults)
        # An interpreter's blocks are ndarrays, which a kept launch would keep from being freed.
        self._prepared = None if self._interpreted or checking.ENABLED else prepared
        return prepared

    def _fault_block(self, batch: Batch) -> Memory:
        block, zeros = (
            self._engine.pool.allocate(FAULT_BYTES, "device"),
            np.zeros(FAULT_BYTES, "u1"),
        )
        batch.keep += (block, zeros)
        batch.run(batch.lane.stream.copy, host.address(zeros), Span(block.memory), FAULT_BYTES)
        return block.memory

    def _raise_fault(self, batch: Batch, launcher: Launcher, faults: Memory) -> None:
        report = np.zeros(FAULT_BYTES, np.uint8)
        batch.keep.append(report)
        batch.wait()
        batch.run(batch.lane.stream.copy, Span(faults), host.address(report), FAULT_BYTES).wait()
        fault = launcher.fault(report.tobytes())
        if fault is not None:
            raise fault


def _pattern(
    shape: Shape, itemsize: int, target: tuple[Shape, int], source: tuple[Shape, int], inward: bool
) -> Pattern:
    run, axes, to, at = simplify(shape, itemsize, target[0], source[0], not inward)
    return Pattern(run, axes, to + target[1], at + source[1])
