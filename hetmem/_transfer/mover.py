"""Strided copies to, from and on one device, staged through a ring of pinned chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import product
from math import gcd, isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from hetmem._errors import OutOfMemoryError
from hetmem._kernel.contract import ArrayLayout, ArrayType, Call
from hetmem._kernel.language import kernel
from hetmem._kernel.recipe import Cookbook
from hetmem._memory.lanes import Batch, Ticket
from hetmem._memory.layout import Shape
from hetmem._memory.pool import Known, Pool, recognise
from hetmem._ring import DEPTH, LARGEST_SLOT
from hetmem._transfer import host
from hetmem._transfer.host import Copier, Pattern, Steps, simplify
from hetmem.backend import DeviceInfo, Location, Memory, MemoryKind, Span

_WIDE_RUN = 128
_FEW_RECTANGLES = 64


class End(NamedTuple):
    """One end of a copy: an offset in a block, or with no block a host address."""

    memory: Memory | None
    offset: int
    strides: Shape
    alignment: int = 64

    def at(self, shift: int) -> Location:
        return (
            self.offset + shift if self.memory is None else Span(self.memory, self.offset + shift)
        )


@kernel
def copy_elements(i: Any, source: Any, target: Any) -> None:
    target[i] = source[i]


def staging_kind(info: DeviceInfo) -> MemoryKind | None:
    return "host" if "host" in info.kinds else "pinned" if "pinned" in info.kinds else None


class Mover:
    def __init__(self, info: DeviceInfo, pool: Pool, cookbook: Cookbook, copier: Copier) -> None:
        self._info = info
        self._pool = pool
        self._cookbook = cookbook
        self._copier = copier
        self._staging = staging_kind(info) if info.type == "discrete_gpu" else None

    def is_direct(self, known: Known | None) -> bool:
        """Whether the driver copies this host memory as fast as staging would."""
        return self._staging is None or (known is not None and known.pool is self._pool)

    def move(self, batch: Batch, shape: Shape, itemsize: int, source: End, target: End) -> None:
        """Queue a copy. The host's part in it, if it has one, is done on return."""
        to_host = target.memory is None
        pattern = simplify(shape, itemsize, target.strides, source.strides, to_host)
        if to_host and source.memory is None:
            bypass = pattern.nbytes >= self._copier.bypass_from
            self._copier.run(target.offset, source.offset, pattern, bypass)
        elif not to_host and source.memory is not None:
            self._by_driver(batch, source, target, pattern)
        else:
            start = target.offset + pattern.target_shift if to_host else source.offset
            start += 0 if to_host else pattern.source_shift
            simple = not pattern.axes or (
                pattern.run >= _WIDE_RUN and self._fits_rectangles(pattern)
            )
            if simple and self.is_direct(recognise(start, start + _reach(pattern, to_host))):
                self._by_runs(batch, source, target, pattern)
            else:
                self._by_staging(batch, source, target, pattern)

    def _by_staging(self, batch: Batch, source: End, target: End, pattern: Pattern) -> None:
        to_host, total = target.memory is None, pattern.nbytes
        # Fewer chunks cost less to queue, and smaller ones leave less that overlaps with nothing.
        chunk = min(total, LARGEST_SLOT, max(1 << 19, isqrt(total << 18)))
        parts = list(_split(pattern, chunk))
        ring = self._ring(batch, chunk * min(DEPTH, len(parts)))
        spare = None
        if any(self._needs_kernel(_halves(part, to_host)[1]) for part in parts):
            spare = self._spare(batch, chunk)
        bypass = to_host and total >= self._copier.bypass_from
        flying: deque[tuple[Ticket, int, Pattern]] = deque()

        def land() -> None:
            ticket, slot, host_half = flying.popleft()
            ticket.settle()
            batch.check()
            if to_host:
                self._copier.run(target.offset, slot, host_half, bypass)

        for number, part in enumerate(parts):
            if len(flying) == DEPTH:
                land()
            slot = End(None, ring + number % DEPTH * chunk, ())
            host_half, device_half = _halves(part, to_host)
            if not to_host:
                self._copier.run(slot.offset, source.offset, host_half)
            start, finish = (source, slot) if to_host else (slot, target)
            if spare is None or not self._needs_kernel(device_half):
                self._by_runs(batch, start, finish, device_half)
            elif to_host:
                self._by_kernel(batch, start, spare, device_half)
                self._by_runs(batch, spare, finish, Pattern(part.nbytes, ()))
            else:
                self._by_runs(batch, start, spare, Pattern(part.nbytes, ()))
                self._by_kernel(batch, spare, finish, device_half)
            flying.append((batch.tickets[-1], slot.offset, host_half))
        while to_host and flying:
            land()

    def _ring(self, batch: Batch, nbytes: int) -> int:
        if self._staging is None:
            array = np.empty(nbytes, np.uint8)
            batch.keep.append(array)
            return host.address(array)
        block = self._pool.allocate(nbytes, self._staging)
        batch.keep.append(block)
        assert block.memory.address is not None
        return block.memory.address

    def _spare(self, batch: Batch, nbytes: int) -> End | None:
        """Device memory to pack in. A full device must still be able to write its data back."""
        try:
            # An eviction could bring a buffer's old contents home on top of landed chunks.
            block = self._pool.allocate(nbytes, "device", evicts=False)
        except OutOfMemoryError:
            return None
        batch.keep.append(block)
        return End(block.memory, 0, ())

    def _fits_rectangles(self, pattern: Pattern) -> bool:
        return self._has_pitches(pattern) and (
            prod(axis[0] for axis in pattern.axes[:-1]) <= _FEW_RECTANGLES
        )

    def _has_pitches(self, pattern: Pattern) -> bool:
        return self._info.copies_rectangles and all(
            pattern.run <= step < 1 << 31 for step in pattern.axes[-1][1:]
        )

    def _needs_kernel(self, pattern: Pattern) -> bool:
        if prod(axis[0] for axis in pattern.axes) <= 4:
            return False
        narrow = pattern.run < _WIDE_RUN and pattern.axes[-1][0] > 1024
        return narrow or not self._fits_rectangles(pattern)

    def _by_driver(self, batch: Batch, source: End, target: End, pattern: Pattern) -> None:
        by = self._by_kernel if self._needs_kernel(pattern) else self._by_runs
        by(batch, source, target, pattern)

    def _by_runs(self, batch: Batch, source: End, target: End, pattern: Pattern) -> None:
        stream = batch.lane.stream
        run, axes, target_shift, source_shift = pattern
        if not axes:
            batch.run(stream.copy, source.at(source_shift), target.at(target_shift), run)
        elif self._has_pitches(pattern):
            rows, target_pitch, source_pitch = axes[-1]
            for to, at in _corners(axes[:-1], target_shift, source_shift):
                rectangle = (source.at(at), source_pitch, target.at(to), target_pitch, run, rows)
                batch.run(stream.copy_rectangle, *rectangle)
        else:
            for to, at in _corners(axes, target_shift, source_shift):
                batch.run(stream.copy, source.at(at), target.at(to), run)

    def _by_kernel(self, batch: Batch, source: End, target: End, pattern: Pattern) -> None:
        assert source.memory is not None and target.memory is not None
        to, at = target.offset + pattern.target_shift, source.offset + pattern.source_shift
        steps = (step for axis in pattern.axes for step in axis[1:])
        unit = gcd(8, source.alignment, target.alignment, pattern.run, to, at, *steps)
        axes = pattern.axes + (((pattern.run // unit, unit, unit),) if pattern.run > unit else ())
        extent, target_steps, source_steps = zip(*axes[-3:], strict=True)
        call = Call(extent=extent, group=None, shapes={0: extent, 1: extent}, scalars={})
        kind = ArrayType(np.dtype(f"u{unit}"), len(extent))
        recipe = self._cookbook.prepare(copy_elements, (kind, kind), call)
        for target_offset, source_offset in _corners(axes[:-3], to, at):
            layouts = {
                0: ArrayLayout(source_offset, source_steps, None, source.alignment),
                1: ArrayLayout(target_offset, target_steps, None, target.alignment),
            }
            launcher = recipe.launcher(layouts, False, {})
            bound = launcher.bind(call, 0, extent[0], layouts, (source.memory, target.memory))
            batch.run(batch.lane.stream.launch, bound)


def _reach(pattern: Pattern, in_target: bool) -> int:
    return pattern.run + sum((axis[0] - 1) * axis[1 if in_target else 2] for axis in pattern.axes)


def _corners(axes: Steps, target: int, source: int) -> Iterator[tuple[int, int]]:
    for index in product(*(range(axis[0]) for axis in axes)):
        steps = list(zip(index, axes, strict=True))
        yield target + sum(n * a[1] for n, a in steps), source + sum(n * a[2] for n, a in steps)


def _split(pattern: Pattern, most: int) -> Iterator[Pattern]:
    run, axes, to, at = pattern
    if pattern.nbytes <= most:
        yield pattern
    elif not axes:
        for start in range(0, run, most):
            yield Pattern(min(most, run - start), (), to + start, at + start)
    else:
        count, target_step, source_step = axes[0]
        rows = max(1, most // (pattern.nbytes // count))
        for row in range(0, count, rows):
            taken = min(rows, count - row)
            outer = ((taken, target_step, source_step),) if taken > 1 else ()
            part = Pattern(run, outer + axes[1:], to + row * target_step, at + row * source_step)
            yield from _split(part, most)


def _halves(part: Pattern, to_host: bool) -> tuple[Pattern, Pattern]:
    """A copy as two that meet in packed staging: the host's, and the device's."""
    counts = tuple(axis[0] for axis in part.axes)
    packed = tuple(part.run * prod(counts[axis + 1 :]) for axis in range(len(counts)))
    pack = simplify(counts, part.run, packed, tuple(axis[2] for axis in part.axes))
    unpack = simplify(counts, part.run, tuple(axis[1] for axis in part.axes), packed, True)
    pack = pack._replace(source_shift=part.source_shift)
    unpack = unpack._replace(target_shift=part.target_shift)
    return (unpack, pack) if to_host else (pack, unpack)
