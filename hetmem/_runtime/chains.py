"""Runs of replayed launches, whose bookkeeping is put off until something else needs it.

While a launch is *armed*, its data is valid where it runs, and all that it must wait for is
ahead of it on its lane. Running it again changes neither fact, so it needs only the driver call.
Any other work first calls `settle`, which enters the armed launches into the ordering and
disarms them. Everything here is guarded by `LOCK`.
"""

from __future__ import annotations

from typing import Any

from hetmem._memory import ordering, process
from hetmem._memory.lanes import Lane, Ticket
from hetmem._memory.ordering import Access
from hetmem._memory.tasks import Backlog, Task
from hetmem._runtime.event import FINISHED, Event

LAUNCHES_A_FENCE = 64


class Chain:
    """Armed launches of one queue that share a lane, and so may share data."""

    __slots__ = ("backlog", "event", "lane", "launch", "sources", "ticket")

    def __init__(self, lane: Lane, backlog: Backlog) -> None:
        self.lane = lane
        self.launch = lane.stream.launch
        self.backlog = backlog
        self.sources: list[Task] = []
        self.ticket: Ticket | None = None
        self.event = FINISHED

    def renew(self) -> None:
        """Start the task that stands for the next launches. Call with the lane's lock too."""
        process.check_not_forked()
        lane = self.lane
        if lane.open is None:
            lane.open, lane.left = Ticket(lane, None, None), LAUNCHES_A_FENCE
        task = Task()
        task.sources, self.sources = [*self.sources, self.event._task], []
        task.tickets = [lane.open]
        self.backlog.add(task)
        task.mark_issued()
        self.ticket, self.event = lane.open, Event(task)


class Armable:
    """A launch's part in a chain."""

    __slots__ = ("accesses", "bound", "chain", "event", "keep")

    def __init__(self, accesses: list[Access], bound: Any) -> None:
        self.accesses = accesses
        self.bound = bound
        self.chain: Chain | None = None
        self.event = FINISHED
        """That of its latest run since it was armed."""
        self.keep: object = None


armed: list[Armable] = []


def settle() -> None:
    if not armed:
        return
    for launch in sorted(armed, key=lambda launch: launch.event._task.serial):
        task = launch.event._task
        if launch.event is not FINISHED:
            for access in launch.accesses:
                ordering.record(task, access)
            for ticket in task.tickets:
                if not ticket.retired:
                    ticket.keep = (ticket.keep, launch.keep)
        launch.chain = launch.keep = None
        launch.event = FINISHED
    armed.clear()
