"""Strided copies to, from and on one device, staged through a ring of pinned chunks."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from itertools import product
from math import gcd, isqrt, prod
from typing import Any, Final

import numpy as np

from hetmem._errors import OutOfMemoryError
from hetmem._execute import host
from hetmem._memory import process
from hetmem._memory.layout import Shape
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Pool, Site
from hetmem._memory.series import Series
from hetmem._memory.tasks import Task
from hetmem._placement.tuning import DEPTH, LARGEST_SLOT
from hetmem._plan import builtin
from hetmem._plan.patterns import End, Pattern, Steps, simplify
from hetmem.backend import Span

_WIDE_RUN: Final = 128
_FEW_RECTANGLES: Final = 64


def bind(launch: Any) -> Any:
    """The driver's launch for what a formula gave."""
    if len(launch) != 4:
        if len(launch) == 3:
            return Series(launch[1], launch[2])
        return Series([*launch[5], launch[:4], *launch[6]], launch[4])
    try:
        return launch[0][0].bind(launch[1], launch[2], launch[3])
    except Exception as error:
        process.reraise(error)


def evaluate(formula: Any, *arguments: object) -> Any:
    """Call a `Formula`. Trying its newest trace here spares a call of Python."""
    compiled = formula.compiled
    return (compiled and compiled[0](*arguments)) or formula(*arguments)


def _launch(task: Task, kernel: Any, unit: int, extent: Any, ends: Any, value: object) -> None:
    task.launch(bind(evaluate(kernel, unit, extent, ends, value)))


def _stream(task: Task) -> Any:
    assert task.timeline is not None
    return task.timeline.stream


class Mover:
    """Its commands go on the timeline of the task that it is given."""

    def __init__(self, target: Any, pool: Pool, copier: Any) -> None:
        self._info = target.info
        self._pool = pool
        self._copier = copier
        self._staging = target.staging if target.info.type == "discrete_gpu" else None
        self.copies_any = self._staging is None
        """Whether the driver copies any host memory as fast as staging would."""
        self._copy = builtin.launcher(builtin.copy_elements, target._replace(checked=False))
        self._fill = builtin.launcher(builtin.fill_elements, target._replace(checked=False))
        self.keeps_bound = target.info.dialect is not None
        """An interpreter's blocks are ndarrays, which a kept launch would keep from being freed."""

    def fill(
        self, task: Task, site: Site, target: Operand, strides: Any, offset: int, value: bytes
    ) -> None:
        """Queue the writing of one element's bytes to all of an array at this offset in a site."""
        size = len(value)
        unit: int = gcd(site.alignment, size, offset, *strides)
        if unit < size and value != value[:unit] * (size // unit):
            element = self._pool.allocate(size, "device")
            task.hold((element, value))
            task.call(_stream(task).copy, host.address(value), element.span, size)
            source = End(element.span.memory, 0, (0,) * len(strides))
            self.move(
                task,
                target.shape,
                size,
                source,
                End(site.span.memory, offset, strides, site.alignment),
            )
            return
        word = int.from_bytes(value[:unit], sys.byteorder)
        if target.order == "C" and strides is target.strides:
            end: Any = (site.span, offset, (unit,), site.alignment)
            _launch(task, self._fill, unit, (target.nbytes // unit,), (end,), word)
            return
        run, axes, shift, _ = simplify(target.shape, size, strides, strides)
        axes += ((run // unit, unit, unit),) if run > unit or not axes else ()
        extent, steps, _ = zip(*axes[-3:], strict=True)
        for corner, _ in _corners(axes[:-3], offset + shift, 0):
            end = (site.span, corner, steps, site.alignment)
            _launch(task, self._fill, unit, extent, (end,), word)

    def whole_fill(self, site: Site, nbytes: int, word: bytes) -> Any:
        """The launch, not yet bound, that fills the start of a replica with 1, 2, 4 or 8 bytes."""
        unit, value = len(word), int.from_bytes(word, sys.byteorder)
        end = (site.span, 0, (unit,), site.alignment)
        return evaluate(self._fill, unit, (nbytes // unit,), (end,), value)

    def move(self, task: Task, shape: Shape, itemsize: int, source: End, target: End) -> None:
        """Queue a copy. The host's part in it, if it has one, is done on return."""
        to_host = target.memory is None
        pattern = simplify(shape, itemsize, target.strides, source.strides, to_host)
        if to_host and source.memory is None:
            bypass = pattern.nbytes >= self._copier.bypass_from
            self._copier.run(target.offset, source.offset, pattern, bypass)
        elif not to_host and source.memory is not None:
            self._by_driver(task, source, target, pattern)
        else:
            start = target.offset + pattern.target_shift if to_host else source.offset
            start += 0 if to_host else pattern.source_shift
            simple = not pattern.axes or (
                pattern.run >= _WIDE_RUN and self._fits_rectangles(pattern)
            )
            stop = start + _reach(pattern, to_host)
            if simple and (self.copies_any or self._pool.pinned(start, stop) is not None):
                self._by_runs(task, source, target, pattern)
            else:
                self._by_staging(task, source, target, pattern)

    def _by_staging(self, task: Task, source: End, target: End, pattern: Pattern) -> None:
        to_host, total = target.memory is None, pattern.nbytes
        # Fewer chunks cost less to queue, and smaller ones leave less that overlaps with nothing.
        chunk = min(total, LARGEST_SLOT, max(1 << 19, isqrt(total << 18)))
        parts = list(_split(pattern, chunk))
        ring = self.staging(task, chunk * min(DEPTH, len(parts)))
        spare = None
        if any(self._needs_kernel(_halves(part, to_host)[1]) for part in parts):
            spare = self._spare(task, chunk)
        bypass = to_host and total >= self._copier.bypass_from
        flying: deque[tuple[int, int, Pattern]] = deque()

        def land() -> None:
            fence, slot, host_half = flying.popleft()
            task.sync(fence)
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
                self._by_runs(task, start, finish, device_half)
            elif to_host:
                self._by_kernel(task, start, spare, device_half)
                self._by_runs(task, spare, finish, Pattern(part.nbytes, ()))
            else:
                self._by_runs(task, start, spare, Pattern(part.nbytes, ()))
                self._by_kernel(task, spare, finish, device_half)
            assert task.timeline is not None
            flying.append((task.timeline.seal(), slot.offset, host_half))
        while to_host and flying:
            land()

    def staging(self, task: Task, nbytes: int) -> int:
        """The address of host memory that the driver copies at full speed, for a task to use."""
        if self._staging is None:
            task.hold(array := np.empty(nbytes, np.uint8))
            return host.address(array)
        task.hold(site := self._pool.allocate(nbytes, self._staging))
        return site.origin

    def _spare(self, task: Task, nbytes: int) -> End | None:
        """Device memory to pack in. A full device must still be able to write its data back."""
        try:
            # An eviction could bring a buffer's old contents home on top of landed chunks.
            site = self._pool.allocate(nbytes, "device", evicts=False)
        except OutOfMemoryError:
            return None
        task.hold(site)
        return End(site.span.memory, 0, ())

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

    def _by_driver(self, task: Task, source: End, target: End, pattern: Pattern) -> None:
        by = self._by_kernel if self._needs_kernel(pattern) else self._by_runs
        by(task, source, target, pattern)

    def _by_runs(self, task: Task, source: End, target: End, pattern: Pattern) -> None:
        stream = _stream(task)
        run, axes, target_shift, source_shift = pattern
        if not axes:
            task.call(stream.copy, source.at(source_shift), target.at(target_shift), run)
        elif self._has_pitches(pattern):
            rows, target_pitch, source_pitch = axes[-1]
            for to, at in _corners(axes[:-1], target_shift, source_shift):
                rectangle = (source.at(at), source_pitch, target.at(to), target_pitch, run, rows)
                task.call(stream.copy_rectangle, *rectangle)
        else:
            for to, at in _corners(axes, target_shift, source_shift):
                task.call(stream.copy, source.at(at), target.at(to), run)

    def _by_kernel(self, task: Task, source: End, target: End, pattern: Pattern) -> None:
        assert source.memory is not None and target.memory is not None
        to, at = target.offset + pattern.target_shift, source.offset + pattern.source_shift
        steps = (step for axis in pattern.axes for step in axis[1:])
        unit = gcd(8, source.alignment, target.alignment, pattern.run, to, at, *steps)
        axes = pattern.axes + (((pattern.run // unit, unit, unit),) if pattern.run > unit else ())
        extent, target_steps, source_steps = zip(*axes[-3:], strict=True)
        spans = Span(source.memory), Span(target.memory)
        for target_offset, source_offset in _corners(axes[:-3], to, at):
            ends = (
                (spans[0], source_offset, source_steps, source.alignment),
                (spans[1], target_offset, target_steps, target.alignment),
            )
            _launch(task, self._copy, unit, extent, ends, None)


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
