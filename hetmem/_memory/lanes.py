"""A device's streams, and the tickets that say when their commands have ended."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from hetmem._errors import HetmemError, typed
from hetmem._memory import process
from hetmem._memory.process import LOCK, driver_call
from hetmem.backend import Device, Fence

_LANES = 4
_MOST_IN_FLIGHT = 1024
_waiters = process.Helpers("hetmem-wait", 64)
_yield: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


class Failure:
    """An error, shared by all the work that it spoilt."""

    def __init__(self, error: HetmemError) -> None:
        # A traceback would keep frames alive, and with them the user's buffers.
        self._kind, self._text = type(error), str(error)
        self.seen = False

    def report(self) -> HetmemError:
        self.seen = True
        return self._kind(self._text)


class Ticket:
    """One or more commands on a lane. It holds `keep` until they have ended."""

    __slots__ = ("failure", "fence", "keep", "lane", "number", "retired", "then")

    def __init__(self, lane: Lane, fence: Fence | None, keep: object) -> None:
        self.lane = lane
        self.fence = fence
        self.keep = keep
        self.number = lane.count = lane.count + 1
        self.retired = False
        self.failure: Failure | None = None
        self.then: tuple[Callable[[], None], ...] = ()

    def done(self) -> bool:
        if not self.retired:
            if self is self.lane.open:
                self.lane.seal()
            self.lane.poll()
        return self.retired

    def settle(self) -> None:
        """Wait, whatever the outcome."""
        if self.retired:
            return
        process.check_not_forked()
        lane = self.lane
        if self is lane.open:
            lane.seal()
        fence = self.fence
        if fence is not None:
            reach(fence, lane.spin, lane.shares_cpu)
        lane.poll(self.number)

    def wait(self) -> None:
        self.settle()
        if self.failure is not None:
            raise self.failure.report()


abandoned: list[Ticket] = []
"""Commands of an interrupted call, which may yet touch arrays that are back in the user's hands."""


def finish_abandoned() -> None:
    for ticket in list(abandoned):
        ticket.settle()
    with LOCK:
        abandoned[:] = [ticket for ticket in abandoned if not ticket.retired]


def reach(fence: Fence, spin: float, shares_cpu: bool) -> None:
    """Poll briefly, then block in a way that Ctrl-C can interrupt."""
    done = fence.done
    deadline = perf_counter() + spin
    while not done():
        if shares_cpu:
            _yield()
        if perf_counter() > deadline:
            break
    else:
        return
    reached = threading.Lock()
    reached.acquire()

    def block() -> None:
        with suppress(Exception):  # retiring the ticket collects the error
            fence.wait()
        reached.release()

    if threading.current_thread() is threading.main_thread() and not process.exiting:
        _waiters.submit(block)
    else:
        block()
    while not reached.acquire(timeout=0.25):  # a driver's thread may be the one that gets a signal
        pass


class Lane:
    """A stream. Its tickets retire in order."""

    def __init__(self, device: Device) -> None:
        with driver_call:
            self.stream = device.create_stream()
        self.device = device
        self.shares_cpu = device.info.type != "discrete_gpu"
        self.spin = 1e-4 if self.shares_cpu else 1e-2
        self.lock = threading.RLock()  # guards the stream, `count` and `open`
        self.count = 0
        self.open: Ticket | None = None
        """The ticket of replayed launches that no fence follows yet."""
        self.left = 0
        """How many more launches that ticket may take."""
        self.tickets: deque[Ticket] = deque()

    def run(self, batch: Batch, command: Callable[..., None], *arguments: Any) -> Ticket:
        """Queue a method of the stream, with a fence of its own."""
        with driver_call, self.lock:
            if self.open is not None:
                self.seal()
            try:
                command(*arguments)
            finally:  # an interrupt may come when the command is already queued
                batch.tickets.append(ticket := Ticket(self, None, batch.keep))
                self._fence(ticket)
        return ticket

    def seal(self) -> None:
        with self.lock:
            ticket = self.open
            if ticket is not None:
                self._fence(ticket)
                self.open = None

    def _fence(self, ticket: Ticket) -> None:
        try:
            ticket.fence = self.stream.fence()
        except Exception as error:
            ticket.failure = Failure(typed(error))
        finally:
            self.tickets.append(ticket)

    def after(self, ticket: Ticket) -> None:
        """Hold later commands until a ticket of this device has ended."""
        if ticket.lane is self:
            return
        if ticket is ticket.lane.open:
            ticket.lane.seal()
        fence = ticket.fence
        if fence is not None:
            with driver_call, self.lock:
                self.stream.wait_for(fence)

    def poll(self, reached: int = 0) -> None:
        """Retire what has ended. Tickets numbered up to `reached` are known to have."""
        tickets = self.tickets
        with LOCK:
            while tickets and not process.forked:
                ticket = tickets[0]
                if ticket.fence is not None:
                    if ticket.number > reached and not ticket.fence.done():
                        return
                    try:
                        ticket.fence.wait()
                    except Exception as error:
                        ticket.failure = Failure(typed(error))
                ticket.retired = True
                tickets.popleft()
                then, ticket.then = ticket.then, ()
                ticket.fence = ticket.keep = None
                for call in then:
                    call()

    def throttle(self) -> None:
        """Keep a program that never waits from piling up work without end."""
        self.poll()
        with LOCK:
            oldest = self.tickets[0] if len(self.tickets) > _MOST_IN_FLIGHT else None
        if oldest is not None:
            oldest.settle()

    def last(self) -> Ticket | None:
        with LOCK:
            return self.open or (self.tickets[-1] if self.tickets else None)


class Lanes:
    """The few lanes of one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lanes: list[Lane] = []
        self._turn = 0
        self._every: list[Lane] = []
        self.spare: list[list[Lane]] = []
        """Sets of lanes that one piece of work can have to itself, and then put back here."""

    def choose(self, after: list[Ticket] | tuple[()] = ()) -> Lane:
        """The lane that ends with one of these tickets, else an idle one, else the next."""
        for ticket in after:
            if ticket.number == ticket.lane.count and ticket.lane.device is self._device:
                return ticket.lane
        for lane in self._lanes:
            if lane.tickets:
                lane.poll()
            if not lane.tickets and lane.open is None:
                return lane
        if len(self._lanes) < _LANES:
            self._lanes.append(lane := self._new())
            return lane
        self._turn += 1
        return self._lanes[self._turn % _LANES]

    def borrow(self, count: int) -> list[Lane]:
        try:
            lanes = self.spare.pop()
        except IndexError:
            lanes = []
        while len(lanes) < count:
            lanes.append(self._new())
        return lanes

    def _new(self) -> Lane:
        self._every.append(lane := Lane(self._device))
        return lane

    def poll(self) -> None:
        for lane in self._every:
            lane.poll()

    def drain(self) -> None:
        """Wait for all that has been issued."""
        for ticket in [lane.last() for lane in self._every]:
            if ticket is not None:
                ticket.settle()


class Batch:
    """The commands of one piece of work, and what must outlive them."""

    __slots__ = ("_checked", "keep", "lane", "tickets", "wrote")

    def __init__(self, lane: Lane, *keep: object) -> None:
        self.lane = lane
        self.keep = list(keep)
        self.tickets: list[Ticket] = []
        self._checked = 0
        self.wrote = False
        """Whether the work has begun to change its outputs."""

    def run(self, command: Callable[..., None], *arguments: Any) -> Ticket:
        return self.lane.run(self, command, *arguments)

    def mark(self) -> Ticket:
        """A ticket for all that is on the lane so far."""
        return self.run(lambda: None)

    def wait(self) -> None:
        for ticket in reversed(self.tickets):
            ticket.settle()
        self.check()

    def check(self) -> None:
        """Raise the first failure among the commands that have ended."""
        ended = True
        for ticket in self.tickets[self._checked :]:
            if ticket.failure is not None:
                raise ticket.failure.report()
            ended = ended and ticket.retired
            self._checked += ended
