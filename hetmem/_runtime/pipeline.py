"""Running a placed launch: queued as it is, or carried through its schedule of chunks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from hetmem._errors import HetmemError, typed
from hetmem._kernel.contract import FAULT_BYTES, ArrayLayout, Call
from hetmem._kernel.recipe import Launcher, Masks, Recipe
from hetmem._memory.lanes import Batch, Lane, reach
from hetmem._memory.pool import Needs
from hetmem._runtime import checking
from hetmem._runtime.engine import Engine
from hetmem._transfer import host
from hetmem._transfer.mover import End
from hetmem._transfer.schedule import RING, Passing, Schedule, Transfers
from hetmem.backend import Fence, Memory, Span

Placed = Mapping[int, End]

_MOST_ITEMS = 1 << 29
"""In one driver launch. Some runtimes count its items, padding included, in a signed int."""
_BRIEF_OPERATIONS = 1e8
"""A chunk of fewer ends so soon that Ctrl-C can wait for it, which saves handing the wait over."""
_BYPASS_RING_FROM = 32 << 20


@dataclass(slots=True)
class Prepared:
    """The driver's launch of each chunk, and what it was bound to."""

    memories: list[Memory]
    placed: Placed
    fixed: dict[int, ArrayLayout]
    call: Call
    launcher: Launcher
    bound: list[Any]
    faults: Memory | None
    ring: int


def _most_rows(call: Call) -> int:
    step = call.group[0] if call.group else 1
    return max(1, _MOST_ITEMS // (step * prod(call.extent[1:]))) * step


class Pipeline:
    def __init__(
        self,
        engine: Engine,
        recipe: Recipe,
        passing: Mapping[int, Passing],
        chunk_rows: int,
        pace: int,
    ) -> None:
        self._engine = engine
        self._recipe = recipe
        self._pace = pace
        if not recipe.needs_c_order:  # native code cannot start at a later row
            chunk_rows = min(chunk_rows, _most_rows(recipe.call))
        self.schedule = schedule = Schedule(
            passing,
            recipe.call.extent[0],
            chunk_rows,
            has_ring=engine.staging is not None,
            c_order=recipe.needs_c_order,
        )
        self._steps = schedule.steps()
        self.passes = bool(passing)
        self.prepared: Prepared | None = None
        self._needs: Needs = tuple((nbytes, "device") for nbytes in schedule.block_sizes)
        if schedule.ring_bytes and engine.staging is not None:
            self._needs += ((schedule.ring_bytes, engine.staging),)
        # Chunks run side by side, unless they share an output or an upload.
        cut = {position for position, array in passing.items() if array.cut}
        self._in_turn = len(schedule.chunks) > 1 and any(
            position not in cut and (usage.writes or position in passing)
            for position, usage in recipe.usages.items()
        )
        # A copy engine reads from memory faster than from the cores' caches.
        self._bypass_in = not engine.unified and (
            schedule.ring_bytes >= (1 << 20 if schedule.block_sizes else _BYPASS_RING_FROM)
        )
        self._bypass_out = sum(schedule.outbound.values()) >= engine.copier.bypass_from
        # A kernel that faults must not be followed by the download of what it left unwritten.
        self._careful = engine.info.dialect is None or checking.ENABLED
        each = (recipe.operations or float("inf")) / len(schedule.chunks)
        self._brief = not self._careful and each < _BRIEF_OPERATIONS

    def queue(self, batch: Batch, call: Call, placed: Placed, written: Masks) -> None:
        """Launch with nothing passing through, and do not wait unless a fault must be read."""
        prepared = self._prepare(batch, call, [], placed, written)
        for bound in prepared.bound:
            batch.run(batch.lane.stream.launch, bound)
            batch.wrote = True
        self._raise_fault(batch, prepared)

    def carry(
        self,
        batch: Batch,
        lanes: Sequence[Lane],
        call: Call,
        addresses: dict[int, int],
        placed: Placed,
        written: Masks,
    ) -> None:
        """Run to the end on lanes that nothing else uses, and so with no tickets or locks."""
        engine, prepared = self._engine, self.prepared
        loan = engine.pool.lend(self._needs)
        batch.keep.append(loan)
        memories = loan.memories
        if (
            prepared is None
            or prepared.call is not call  # equal scalars can differ in the sign of a zero
            or prepared.memories != memories
            or prepared.placed != placed
        ):
            prepared = self._prepare(batch, call, memories, placed, written)
        ring = addresses[RING] = prepared.ring
        copy, threads, spin = host.copy, engine.copier.threads, engine.copier.spin
        flying: list[Fence] = []
        launched: Fence | None = None
        try:
            for number, slot, inward, outward, landing in self._steps:
                batch.lane = lane = lanes[slot]
                stream = lane.stream
                for position, at, to, run, axes in inward.copies:
                    at += addresses[position]
                    copy(ring + to, at, run, axes, threads, self._bypass_in, spin)
                if inward.relays or inward.moves:
                    self._relay(batch, inward, addresses, memories, inward=True)
                if launched is not None:
                    stream.wait_for(launched)
                stream.launch(prepared.bound[number])
                batch.wrote = True
                if self._in_turn or self._careful:
                    launched = stream.fence()
                    flying.append(launched)
                    if self._careful:
                        self._await(launched, lane)
                        self._raise_fault(batch, prepared)
                if outward.relays or outward.moves:
                    self._relay(batch, outward, addresses, memories, inward=False)
                flying.append(stream.fence())
                for copies in landing:
                    if launched is not None:
                        self._await(flying.pop(0), lane)
                    self._await(flying.pop(0), lane)
                    if batch.tickets:
                        self._check(batch, lanes)
                    for position, to, at, run, axes in copies:
                        to += addresses[position]
                        copy(to, ring + at, run, axes, threads, self._bypass_out, spin)
        except BaseException as error:
            self._cover(batch, lanes[: self.schedule.depth], wait=isinstance(error, Exception))
            if isinstance(error, Exception):
                raise typed(error) from error.__cause__
            raise
        engine.pool.parked.append(loan)

    def _await(self, fence: Fence, lane: Lane) -> None:
        if not self._brief:
            reach(fence, lane.spin, lane.shares_cpu)
        fence.wait()

    def _check(self, batch: Batch, lanes: Sequence[Lane]) -> None:
        for lane in lanes:
            lane.poll()
        batch.check()

    def _cover(self, batch: Batch, lanes: Sequence[Lane], wait: bool) -> None:
        """Give the commands in flight the tickets that keep their memory alive."""
        for batch.lane in lanes:
            with suppress(HetmemError):
                batch.mark()
        for ticket in batch.tickets if wait else ():
            ticket.settle()

    def _relay(
        self,
        batch: Batch,
        transfers: Transfers,
        addresses: dict[int, int],
        memories: list[Memory],
        *,
        inward: bool,
    ) -> None:
        """Queue a chunk's copies to or from device memory."""
        for position, at, index, offset, nbytes in transfers.relays:
            on_host, on_device = addresses[position] + at, Span(memories[index], offset)
            if inward:
                batch.lane.stream.copy(on_host, on_device, nbytes)
            else:
                batch.lane.stream.copy(on_device, on_host, nbytes)
        for move in transfers.moves:
            here = End(None, addresses[move.position] + move.host_offset, move.host_strides)
            there = End(memories[move.block], move.offset, move.strides)
            ends = (here, there) if inward else (there, here)
            part = Batch(batch.lane, batch.keep)  # so that its staging goes when it has ended
            try:
                self._engine.mover.move(part, move.shape, move.itemsize, *ends)
            finally:
                batch.tickets += part.tickets

    def _prepare(
        self, batch: Batch, call: Call, memories: list[Memory], placed: Placed, written: Masks
    ) -> Prepared:
        fixed = {p: ArrayLayout(e.offset, e.strides, None, e.alignment) for p, e in placed.items()}
        known = self.prepared
        launcher = known.launcher if known is not None and known.fixed == fixed else None
        faults, bound = None, []
        for chunk in self.schedule.chunks:
            layouts = dict(sorted({**fixed, **chunk.layouts}.items()))
            if launcher is None:
                launcher = self._recipe.launcher(layouts, checking.ENABLED, written, self._pace)
                faults = self._fault_block(batch) if launcher.reports_faults else None
            blocks: list[Any] = [
                placed[p].memory if p in placed else memories[chunk.blocks[p]] for p in layouts
            ]
            blocks += [faults] if faults else []
            bound.append(launcher.bind(call, chunk.first, chunk.rows, layouts, blocks))
        assert launcher is not None
        ring = memories[-1].address or 0 if memories else 0
        prepared = Prepared(memories, placed, fixed, call, launcher, bound, faults, ring)
        # An interpreter's blocks are ndarrays, which a kept launch would keep from being freed.
        self.prepared = None if self._careful else prepared
        return prepared

    def _fault_block(self, batch: Batch) -> Memory:
        zeros = np.zeros(FAULT_BYTES, np.uint8)
        block = self._engine.pool.allocate(FAULT_BYTES, "device")
        batch.keep += (block, zeros)
        batch.run(batch.lane.stream.copy, host.address(zeros), Span(block.memory), FAULT_BYTES)
        return block.memory

    def _raise_fault(self, batch: Batch, prepared: Prepared) -> None:
        if prepared.faults is not None:
            report = np.zeros(FAULT_BYTES, np.uint8)
            batch.keep.append(report)
            source = Span(prepared.faults)
            batch.run(batch.lane.stream.copy, source, host.address(report), FAULT_BYTES)
            batch.wait()
            fault = prepared.launcher.fault(report.tobytes())
            if fault is not None:
                raise fault
