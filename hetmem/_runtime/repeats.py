"""The hot paths: a launch that a queue has seen before costs a lookup and a driver call.

Each is a callable that takes the new arguments, and returns None if they, or the state of the
memory, need the general path after all.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

from hetmem._errors import OutOfMemoryError, UnsupportedError, typed
from hetmem._kernel.contract import Alias, ArrayLayout, Call
from hetmem._kernel.recipe import Launcher, Masks
from hetmem._memory import ordering, process, regions, validity
from hetmem._memory.lanes import Batch, abandoned
from hetmem._memory.ordering import Access
from hetmem._memory.pool import recognise
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.tasks import Task
from hetmem._memory.validity import HOST
from hetmem._runtime import chains, checking
from hetmem._runtime.chains import Armable, Chain
from hetmem._runtime.event import FINISHED, Event
from hetmem._runtime.job import Turn, is_claimed
from hetmem._runtime.launch import Launch
from hetmem._runtime.operands import alignment_of
from hetmem._runtime.storage import is_owned
from hetmem._transfer.host import address
from hetmem._transfer.mover import End
from hetmem.backend import Memory, MemoryKind

_MOST_ARMED = 64
_NO_MASKS: Masks = {}
_LONG_LAUNCH = 1 << 24


def repeat_of(launch: Launch, turn: Turn) -> Repeat | None:
    """The hot path for a launch that has just been issued, if it can have one."""
    plan, arguments = launch.plan, launch.arguments
    if plan is None or checking.ENABLED or len(launch.movable) < len(arguments):
        return None
    if all(argument.operand.storage is None for argument in arguments.values()) and arguments:
        untracked = not any(argument.operand.tracked for argument in arguments.values())
        return Rerun(launch, turn) if untracked and not launch.refusals else None
    pipeline = plan.pipeline(launch.choice)
    prepared = pipeline.prepared
    if pipeline.passes or prepared is None or prepared.placed is not launch.placed:
        return None
    if len(launch.tenants) < len(arguments) or any(t.rent and t.is_guess for t in launch.tenants):
        return None
    if len(prepared.bound) > 1:
        return None
    return Replay(launch, turn, prepared.launcher, prepared.bound[0])


def _with_scalars(call: Call, depends_on: frozenset[int], args: Sequence[Any]) -> Call | None:
    """The call with these arguments' scalars: the same object if none differs."""
    changed = False
    for position, old in call.scalars.items():
        new = args[position]
        # Equal numbers can differ in the sign of a zero.
        if new is not old and (new != old or repr(new) != repr(old)):
            if position in depends_on:
                return None
            changed = True
    if not changed:
        return call
    scalars = {position: args[position] for position in call.scalars}
    return Call(extent=call.extent, group=call.group, shapes=call.shapes, scalars=scalars)


class Replay(Armable):
    """A launch on buffers and allocations that lie where the kernel uses them."""

    def __init__(self, launch: Launch, turn: Turn, launcher: Launcher, bound: Any) -> None:
        arguments = launch.arguments
        accesses = [
            Access(a.operand.region, not a.usage.overwrites, a.usage.writes)
            for a in arguments.values()
        ]
        super().__init__(accesses, bound)
        self._engine = launch.engine
        self._turn = turn
        self._call = launch.call
        self._scalars = tuple(launch.call.scalars.items())
        self._depends_on = launch.recipe.depends_on
        self._launcher = launcher
        self.variant: object = launch.recipe
        self._tenants = [tenant for tenant in launch.tenants if tenant.rent]
        ends = sorted(launch.placed.items())
        self._layouts = {p: ArrayLayout(e.offset, e.strides, None, e.alignment) for p, e in ends}
        self._memories = [end.memory for _, end in ends if end.memory is not None]
        self._storages = [a.operand.storage for a in arguments.values() if a.operand.storage]
        self._replicas = [launch.replicas.get(position) for position in arguments]
        self._spans = [regions.hull(access.region) for access in accesses]
        operations = launch.recipe.operations
        # Behind a long launch a fence is free, and lets a wait end as soon as that launch does.
        long = operations is None or max(operations, prod(launch.call.extent) * 16) >= _LONG_LAUNCH
        self._weight = chains.LAUNCHES_A_FENCE if long else 1

    def __call__(self, args: Sequence[Any]) -> Event | None:
        with LOCK:
            for position, old in self._scalars:
                if args[position] is not old:
                    if not self._rebind(args):
                        return None
                    break
            chain = self.chain or self._arm()
            if chain is None or process.forked or chain.event._task.failure is not None:
                return None
            if self._tenants:
                if any(tenant.is_due(self._engine) for tenant in self._tenants):
                    return None
                for tenant in self._tenants:
                    tenant.charge(self._engine)
            lane = chain.lane
            with lane.lock:
                if lane.open is not chain.ticket or chain.ticket is None:
                    chain.renew()
                try:
                    chain.launch(self.bound)
                except Exception as error:
                    raise typed(error) from error.__cause__
            self.event = event = chain.event
            lane.left -= self._weight
            if lane.left > 0:
                return event
            lane.seal()
        lane.throttle()
        return event

    def _rebind(self, args: Sequence[Any]) -> bool:
        call = _with_scalars(self._call, self._depends_on, args)
        if call is not None and call is not self._call:
            if not (self.chain or self._arm()):  # the memory may be gone
                return False
            rows = call.extent[0]
            self.bound = self._launcher.bind(call, 0, rows, self._layouts, self._memories)
            self._call, self._scalars = call, tuple(call.scalars.items())
        return call is not None

    def _arm(self) -> Chain | None:
        turn, engine = self._turn, self._engine
        assert turn.backlog is not None
        if abandoned or process.forked or not self._is_resident():
            return None
        joined = {other.chain for other in chains.armed if self._must_follow(other)}
        chain = joined.pop() if len(joined) == 1 else None
        if (
            joined
            or len(chains.armed) >= _MOST_ARMED
            or (chain and chain.backlog is not turn.backlog)
        ):
            chains.settle()
            chain = None
        before = [turn.backlog.last] if turn.in_order and turn.backlog.last else []
        sources: list[Task] = []
        for access, replica in zip(self.accesses, self._replicas, strict=True):
            ordering.look_up(access)
            fills = replica.fills if replica else []
            before += access.before + fills
            sources += access.writers + fills if access.reads else ()
            access.before = access.writers = []
        tickets = [ticket for task in before for ticket in task.tickets if not ticket.retired]
        if (
            any(source.failure for source in sources)
            or not all(task.issued for task in before)
            or any(ticket.lane.device is not engine.device for ticket in tickets)
        ):
            return None
        chain = chain or Chain(engine.lanes.choose(tickets), turn.backlog)
        for ticket in tickets:
            chain.lane.after(ticket)
        if sources:
            chain.sources += sources
            chain.ticket = None
        self.keep = (
            [(s.owner, s.shares.get(engine)) for s in self._storages],
            [replica.block for replica in self._replicas if replica],
        )
        for replica in self._replicas:
            if replica and engine.replicas.pop(replica, True) is None:
                engine.replicas[replica] = None
        self.chain = chain
        chains.armed.append(self)
        return chain

    def _is_resident(self) -> bool:
        if is_claimed(self._spans):
            return False
        for access, storage, replica in zip(
            self.accesses, self._storages, self._replicas, strict=True
        ):
            if storage.closed or (replica and (replica.block is None or storage.live_views)):
                return False
            place = replica or HOST
            for places in validity.states(access.region):
                if place not in places or (access.writes and len(places) > 1):
                    return False
        return True

    def _must_follow(self, other: Armable) -> bool:
        if self._turn.in_order and other.chain and other.chain.backlog is self._turn.backlog:
            return True
        return any(
            (mine.writes or theirs.writes) and _may_meet(mine.region, theirs.region)
            for mine in self.accesses
            for theirs in other.accesses
        )


def _may_meet(first: Region, second: Region) -> bool:
    return first[0][0] < second[-1][1] and second[0][0] < first[-1][1]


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


class Rerun:
    """A launch on plain arrays that no buffer covers, so that there is nothing to order."""

    def __init__(self, launch: Launch, turn: Turn) -> None:
        assert launch.plan is not None
        self._plan = plan = launch.plan
        self._engine = engine = launch.engine
        self._backlog = turn.backlog if turn.in_order else None
        self._call = launch.call
        self._limits = (engine.pool.limit, engine.reserved)
        types = enumerate(launch.recipe.types)
        self._aliases = [(p, kind.position) for p, kind in types if isinstance(kind, Alias)]
        writes = {p: argument.usage.writes for p, argument in launch.arguments.items()}
        self._writes = [
            *writes.items(),
            *((alias, writes[first]) for alias, first in self._aliases),
        ]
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
        self._in_place = [
            [array for array in self._arrays if plan.routes(n)[array.position] == "zero_copy"]
            for n in range(len(plan.choices))
        ]
        self._watches = any(array.touches is None for array in plan.problem.arrays)

    def __call__(self, args: Sequence[Any]) -> Event | None:
        engine, plan, call = self._engine, self._plan, self._call
        pool, tuner = engine.pool, plan.tuner
        if (
            abandoned
            or process.forked
            or engine.profile is not plan.profile
            or (pool.limit, engine.reserved) != self._limits
            or (self._backlog is not None and self._backlog.tasks)
        ):
            return None
        if call.scalars:
            changed = _with_scalars(call, plan.recipe.depends_on, args)
            if changed is None:
                return None
            call = self._call = changed
        addresses = {}
        for position, writes in self._writes:
            array = args[position]
            if writes and not array.flags.writeable:
                return None
            addresses[position] = address(array)
        epoch, vetted, pooled = self._vetted
        if epoch != process.epoch or addresses != vetted:
            epoch, found = process.epoch, self._vet(addresses)
            if found is None:
                return None
            self._vetted = epoch, vetted, pooled = epoch, addresses.copy(), found

        number, timed = tuner.pick, tuner.learning or self._watches
        if timed:
            began, warmth = perf_counter(), plan.warmth()
        pipeline = plan.pipeline(number)
        lanes = engine.lanes.borrow(pipeline.schedule.depth)
        batch = Batch(lanes[0], args)
        shared = False
        try:
            placed = {}
            for plain in self._in_place[number]:
                end = pooled.get(plain.position)
                if end is None:
                    end, shared = self._share(batch, plain, args[plain.position]), True
                placed[plain.position] = end
            pipeline.carry(batch, lanes, call, addresses, placed, _NO_MASKS)
        except BaseException as error:
            abandoned.extend(ticket for ticket in batch.tickets if not ticket.retired)
            if batch.wrote or not isinstance(error, OutOfMemoryError | UnsupportedError):
                raise
            return None
        finally:
            engine.lanes.spare.append(lanes)
        if shared:
            del batch
            pool.collect()
        if timed:
            tuner.record(number, perf_counter() - began, plan.warmth() != warmth)
        return FINISHED

    def _vet(self, addresses: dict[int, int]) -> dict[int, End] | None:
        """The arrays that kernels can use where they lie; None if the plan does not hold."""
        pooled, engine = {}, self._engine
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
                pooled[position] = _end_in(known.memory, at, strides)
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
        return _end_in(block.memory, at, plain.strides)


def _end_in(memory: Memory, at: int, strides: tuple[int, ...]) -> End:
    start = memory.address or 0
    return End(memory, at - start, strides, alignment_of(start))


Repeat = Replay | Rerun
