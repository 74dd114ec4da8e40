"""The hot path of a launch on buffers and allocations: a lookup and a driver call."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from hetmem._errors import typed
from hetmem._kernel.contract import ArrayLayout
from hetmem._kernel.recipe import Launcher
from hetmem._memory import ordering, process, regions, validity
from hetmem._memory.lanes import abandoned
from hetmem._memory.ordering import Access
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.tasks import Task
from hetmem._memory.validity import HOST
from hetmem._runtime import chains
from hetmem._runtime.chains import Armable, Chain
from hetmem._runtime.event import Event
from hetmem._runtime.job import Turn, is_claimed
from hetmem._runtime.launch import Launch

_MOST_ARMED = 64
_LONG_LAUNCH = 1 << 24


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
        for tenant in self._tenants:
            tenant.note_replay(launch.engine)
        self._rent_free = [tenant.history for tenant in launch.tenants if not tenant.rent]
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
            for history in self._rent_free:
                history.uses += 1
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
        call = self._call.with_scalars(args, self._depends_on)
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
            if replica:
                replica.note_use()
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
