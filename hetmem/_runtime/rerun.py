"""The hot path of a launch on plain arrays: its pipeline, with no planning or ordering."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from time import perf_counter
from typing import Any, NamedTuple

from hetmem._errors import OutOfMemoryError, UnsupportedError
from hetmem._kernel.contract import Alias
from hetmem._kernel.recipe import Masks
from hetmem._memory import process
from hetmem._memory.lanes import Batch, abandoned
from hetmem._memory.pool import recognise
from hetmem._runtime.event import FINISHED, Event
from hetmem._runtime.job import Turn, claim_room, unclaim
from hetmem._runtime.launch import Launch
from hetmem._runtime.pipeline import Pipeline
from hetmem._runtime.residency import on_host_memory
from hetmem._runtime.storage import is_owned
from hetmem._transfer.host import address, addresses_of
from hetmem._transfer.mover import End
from hetmem.backend import MemoryKind

_NO_MASKS: Masks = {}


class _Plain(NamedTuple):
    """A plain array of a launch. Its bytes lie from `low` to `high`, counted from its address."""

    position: int
    low: int
    high: int
    strides: tuple[int, ...]
    pooled: MemoryKind | None
    """The kind of this device's memory that it lies in."""
    residue: int | None
    """Its address modulo the alignment, if the placement depends on that."""


_Way = tuple[Pipeline, int, bool, list[_Plain]]
"""A choice's pipeline, its lanes, whether it takes device memory, and its arrays in place."""


class Rerun:
    """A launch on plain arrays that no buffer covers, so that there is nothing to order."""

    def __init__(self, launch: Launch, turn: Turn) -> None:
        assert launch.plan is not None
        self._plan = plan = launch.plan
        self._engine = engine = launch.engine
        self._tuner = plan.tuner
        self._ahead = turn.backlog.tasks if turn.in_order and turn.backlog else {}
        self._call = launch.call
        self._limits = (engine.pool.limit, engine.reserved)
        types = enumerate(launch.recipe.types)
        self._aliases = [(p, kind.position) for p, kind in types if isinstance(kind, Alias)]
        writes = {p: argument.usage.writes for p, argument in launch.arguments.items()}
        self._writes = writes | {alias: writes[first] for alias, first in self._aliases}
        self._vetted: tuple[int, dict[int, int], dict[int, End]] = (-1, {}, {})
        self._arrays = []
        self._alignment = alignment = max(
            16, engine.info.alignment if launch.recipe.needs_c_order else 1
        )
        for position, argument in launch.arguments.items():
            at, region = argument.operand.layout.address, argument.operand.region
            known = recognise(region[0][0], region[-1][1])
            exact = launch.recipe.needs_c_order or argument.usage.atomic
            self._arrays.append(
                _Plain(
                    position,
                    region[0][0] - at,
                    region[-1][1] - at,
                    argument.operand.layout.strides,
                    known.kind if known and known.pool is engine.pool else None,
                    at % alignment if exact else None,
                )
            )
        self.variant: object = (launch.recipe, self._arrays)
        # Two arrays may overlap when the distance between their addresses is within these bounds.
        self._pairs = [
            (a.position, b.position, a.low - b.high, a.high - b.low)
            for a, b in combinations(self._arrays, 2)
            if writes[a.position] or writes[b.position]
        ]
        self._ways: list[_Way | None] = [None] * len(plan.choices)

    def __call__(self, args: Sequence[Any]) -> Event | None:
        call, addresses = self._call, addresses_of(args, self._writes)
        if addresses is None or abandoned or self._ahead:
            return None
        epoch, vetted, pooled = self._vetted
        if epoch != process.epoch or addresses != vetted:
            epoch, found = process.epoch, self._vet(addresses)
            if found is None:
                return None
            self._vetted = epoch, vetted, pooled = epoch, addresses.copy(), found
        if call.scalars:
            changed = call.with_scalars(args, self._plan.recipe.depends_on)
            if changed is None:
                return None
            call = self._call = changed

        tuner, all_lanes = self._tuner, self._engine.lanes
        number, warmth = tuner.pick, tuner.learning and self._plan.warmth()
        began = perf_counter()
        pipeline, depth, takes_room, in_place = self._ways[number] or self._way(number)
        lanes = all_lanes.borrow(depth)
        batch, placed, shared = Batch(lanes[0], args), {}, False
        try:
            if takes_room and not claim_room(batch):
                return None
            for plain in in_place:
                end = pooled.get(plain.position)
                if end is None:
                    end, shared = self._share(batch, plain, args[plain.position]), True
                placed[plain.position] = end
            pipeline.carry(batch, lanes, call, addresses, placed, _NO_MASKS)
            if takes_room:  # not under `finally`, where Ctrl-C could leave the claim for good
                _give_room_back(batch)
        except BaseException as error:
            abandoned.extend(ticket for ticket in batch.tickets if not ticket.retired)
            _give_room_back(batch)
            if batch.wrote or not isinstance(error, OutOfMemoryError | UnsupportedError):
                raise
            return None
        finally:
            all_lanes.spare.append(lanes)
        if shared:
            del batch
            self._engine.pool.collect()
        cold = tuner.learning and self._plan.warmth() != warmth
        tuner.record(number, perf_counter() - began, cold)
        return FINISHED

    def _way(self, number: int) -> _Way:
        pipeline, routes = self._plan.pipeline(number), self._plan.routes(number)
        in_place = [array for array in self._arrays if routes[array.position] == "zero_copy"]
        way = (pipeline, pipeline.schedule.depth, bool(pipeline.schedule.block_sizes), in_place)
        self._ways[number] = way
        return way

    def _vet(self, addresses: dict[int, int]) -> dict[int, End] | None:
        """The arrays that kernels can use where they lie; None if the plan does not hold."""
        pooled, engine = {}, self._engine
        if (
            process.forked
            or engine.profile is not self._plan.profile
            or (engine.pool.limit, engine.reserved) != self._limits
        ):
            return None
        for position, low, high, strides, kind, residue in self._arrays:
            at = addresses[position]
            known = recognise(at + low, at + high)
            if (
                kind != (known.kind if known and known.pool is engine.pool else None)
                or (residue is not None and at % self._alignment != residue)
                or is_owned(at + low, at + high)
            ):
                return None
            if known and engine.uses_in_place(known):
                pooled[position] = on_host_memory(known.memory, at, strides)
        for first, second, nearest, farthest in self._pairs:
            if nearest < addresses[second] - addresses[first] < farthest:
                return None
        if any(addresses[alias] != addresses[first] for alias, first in self._aliases):
            return None
        return pooled

    def _share(self, batch: Batch, plain: _Plain, array: Any) -> End:
        at = address(array)
        block = self._engine.pool.share(
            at + plain.low, at + plain.high, array.flags.writeable, array
        )
        batch.keep.append(block)
        return on_host_memory(block.memory, at, plain.strides)


def _give_room_back(batch: Batch) -> None:
    batch.keep = []  # any commands still in flight hold their own
    unclaim(batch)
