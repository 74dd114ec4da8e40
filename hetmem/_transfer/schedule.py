"""Cutting a launch into chunks, and listing the transfers of each. It depends only on shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import NamedTuple

from hetmem._kernel.contract import ArrayLayout, Usage
from hetmem._memory.layout import Layout, Shape, dense_strides, runs_of
from hetmem._ring import DEPTH, LARGEST_RING
from hetmem._transfer.host import Steps, simplify

RING = -1
"""Stands for the ring where an argument's position, or a device block's number, would be."""

_SMALL = 1 << 20


class Passing(NamedTuple):
    """An array that passes through temporary memory."""

    layout: Layout
    usage: Usage
    cut: bool
    to_device: bool
    """If not, the kernel uses it in the ring."""
    direct: bool
    """Whether the driver copies its host memory with no staging."""


class Copy(NamedTuple):
    """Between an array and the ring, by the host."""

    position: int
    array_offset: int
    ring_offset: int
    run: int
    axes: Steps


class Relay(NamedTuple):
    """Between an array, or the ring, and a device block, in one command."""

    position: int
    host_offset: int
    block: int
    offset: int
    nbytes: int


class Move(NamedTuple):
    """Between an array and a device block, however the mover sees fit."""

    position: int
    host_offset: int
    host_strides: Shape
    block: int
    offset: int
    strides: Shape
    shape: Shape
    itemsize: int


@dataclass(slots=True)
class Transfers:
    copies: list[Copy] = field(default_factory=list)
    relays: list[Relay] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)


@dataclass(slots=True)
class Chunk:
    first: int
    rows: int
    inward: Transfers = field(default_factory=Transfers)
    outward: Transfers = field(default_factory=Transfers)
    layouts: dict[int, ArrayLayout] = field(default_factory=dict)
    blocks: dict[int, int] = field(default_factory=dict)


def row_bytes(layout: Layout, usage: Usage, rows: int) -> int | None:
    """The size of a row, if chunks of `rows` first indices can each take their own rows."""
    if usage.halo is None or not layout.shape or (layout.strides[0] == 0 and layout.shape[0] > 1):
        return None
    low, high = usage.halo
    if usage.writes and (low != high or (usage.wraps and rows > layout.shape[0])):
        return None  # two chunks would write back the same row
    return prod(_stored_shape(layout.shape, layout.strides)[1:]) * layout.dtype.itemsize


def stored_bytes(layout: Layout) -> int:
    return prod(_stored_shape(layout.shape, layout.strides)) * layout.dtype.itemsize


def _stored_shape(shape: Shape, strides: Shape) -> Shape:
    """An axis that is broadcast is stored once."""
    if 0 not in strides:
        return shape
    return tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))


def _window(usage: Usage, length: int, chunk: Chunk) -> tuple[int, int]:
    """The first row that a chunk may touch, and how many."""
    assert usage.halo is not None
    start, stop = chunk.first + usage.halo[0], chunk.first + chunk.rows + usage.halo[1]
    if usage.wraps:
        return (start % length, stop - start) if stop - start < length else (0, length)
    return min(max(start, 0), length - 1), max(0, min(stop, length) - max(start, 0))


class Schedule:
    """A whole array goes in with the first chunk, and comes out with the last."""

    def __init__(
        self,
        passing: Mapping[int, Passing],
        rows: int,
        chunk_rows: int,
        *,
        has_ring: bool,
        c_order: bool,
    ) -> None:
        starts = range(0, rows, chunk_rows)
        self.chunks = [Chunk(first, min(chunk_rows, rows - first)) for first in starts]
        self.depth = min(DEPTH, len(self.chunks))
        self.ring_bytes = 0
        self.block_sizes: list[int] = []
        self.inbound = dict.fromkeys(passing, 0)
        self.outbound = dict.fromkeys(passing, 0)
        for position, array in passing.items():
            shape, strides = _slot(array, chunk_rows, c_order)
            nbytes = prod(shape) * array.layout.dtype.itemsize
            fits = self.ring_bytes + self.depth * nbytes <= LARGEST_RING
            fits &= array.cut or nbytes <= _SMALL
            in_ring = not array.to_device or (has_ring and fits and not array.direct)
            slots = []
            for _ in range(self.depth if array.cut else 1):
                block = len(self.block_sizes) if array.to_device else RING
                slots.append((self.ring_bytes if in_ring else None, block))
                self.ring_bytes += -(-nbytes // 256) * 256 if in_ring else 0
                self.block_sizes += [nbytes] if array.to_device else []
            for number, chunk in enumerate(self.chunks):
                self._add(position, array, chunk, shape, strides, *slots[number % len(slots)])

    def steps(self) -> list[tuple[int, int, Transfers, Transfers, list[list[Copy]]]]:
        """Each chunk's number, slot and transfers, and the outputs that must then come home.

        The next chunk needs the oldest slot; after the last, all that are left come home.
        """
        steps = []
        for number, chunk in enumerate(self.chunks):
            oldest = number + 1 - self.depth
            stop = number + 1 if chunk is self.chunks[-1] else oldest + 1
            landing = [done.outward.copies for done in self.chunks[max(oldest, 0) : max(stop, 0)]]
            steps.append((number, number % self.depth, chunk.inward, chunk.outward, landing))
        return steps

    def _add(
        self,
        position: int,
        array: Passing,
        chunk: Chunk,
        shape: Shape,
        strides: Shape,
        ring_offset: int | None,
        block: int,
    ) -> None:
        layout, usage, itemsize = array.layout, array.usage, array.layout.dtype.itemsize
        pieces, origin, reach = [(shape, 0, 0)], None, prod(shape) * itemsize
        if array.cut:
            start, count = _window(usage, layout.shape[0], chunk)
            origin = start if start or len(self.chunks) > 1 else None
            reach -= (shape[0] - count) * strides[0]
            unwrapped = min(count, layout.shape[0] - start)
            pieces = [
                ((rows, *shape[1:]), row * layout.strides[0], slot_row * strides[0])
                for rows, row, slot_row in (
                    (unwrapped, start, 0),
                    (count - unwrapped, 0, unwrapped),
                )
                if rows
            ]
        chunk.blocks[position] = block
        chunk.layouts[position] = ArrayLayout((block == RING) * (ring_offset or 0), strides, origin)
        for transfers, totals, wanted, edge in (
            (chunk.inward, self.inbound, not usage.overwrites, self.chunks[0]),
            (chunk.outward, self.outbound, usage.writes, self.chunks[-1]),
        ):
            if not (wanted and pieces and (array.cut or chunk is edge)):
                continue
            # The gaps in a record may be other fields, which are not ours to write back.
            parts = runs_of(layout.dtype) if transfers is chunk.outward else [(0, itemsize)]
            for (piece, host_offset, offset), (skip, size) in product(pieces, parts):
                host_offset, offset = host_offset + skip, offset + skip
                totals[position] += prod(piece) * size
                run, axes, there, here = simplify(piece, size, strides, layout.strides)
                here, there = here + host_offset, there + offset
                if ring_offset is not None:
                    if transfers is chunk.outward:
                        axes = tuple((count, at, to) for count, to, at in axes)
                    transfers.copies.append(Copy(position, here, ring_offset + there, run, axes))
                elif array.direct and not axes:
                    transfers.relays.append(Relay(position, here, block, there, run))
                else:
                    ends = (host_offset, layout.strides, block, offset, strides)
                    transfers.moves.append(Move(position, *ends, piece, size))
            if ring_offset is not None and block != RING:
                transfers.relays.append(Relay(RING, ring_offset, block, 0, reach))


def _slot(array: Passing, chunk_rows: int, c_order: bool) -> tuple[Shape, Shape]:
    """The shape and strides of the temporary memory: packed, in the array's own axis order."""
    layout, halo = array.layout, array.usage.halo
    if c_order:
        return layout.shape, dense_strides(layout.shape, layout.dtype.itemsize)
    shape = _stored_shape(layout.shape, layout.strides)
    if array.cut and halo is not None:
        shape = (min(shape[0], chunk_rows + halo[1] - halo[0]), *shape[1:])
    dense = dense_strides(shape, layout.dtype.itemsize, layout.strides)
    return shape, tuple(d if s else 0 for d, s in zip(dense, layout.strides, strict=True))
