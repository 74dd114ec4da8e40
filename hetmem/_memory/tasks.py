"""Units of work, and waiting for them.

A task is *issued* once its commands are with the driver, and *done* once they have ended. It is
issued only after all its predecessors are, so issued work always ends without the host's help.
An open accessor is a task that stays unissued until it closes.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from itertools import count

from hetmem._errors import AccessError
from hetmem._memory import process
from hetmem._memory.lanes import Failure, Ticket
from hetmem._memory.process import CHANGED, LOCK

_awaited: dict[int, list[Task]] = {}
"""What each blocked thread is waiting to see issued."""
_serials = count()
accessors: dict[Task, None] = {}
"""The tasks that have a `holder`."""


class Backlog:
    """The unfinished tasks of one queue, and the failures that nobody has been told of."""

    def __init__(self) -> None:
        self.tasks: dict[Task, None] = {}
        self.failures: dict[Failure, None] = {}
        self.last: Task | None = None
        self.handed_on = 0
        """How many tasks in a row have been left to helper threads."""

    def add(self, task: Task) -> None:
        self.tasks[task] = None
        self.last = task
        task.backlog = self

    def wait(self) -> None:
        if not self.tasks and not self.failures:  # a task leaves only after its failure is listed
            return
        with LOCK:
            tasks = list(self.tasks)
        wait_issued(tasks)
        for task in reversed(tasks):
            task.settle()
        with LOCK:
            failures, self.failures = self.failures, {}
        for failure in failures:
            if not failure.seen:
                raise failure.report()


class Task:
    """All fields are guarded by `LOCK`."""

    __slots__ = (
        "backlog",
        "blockers",
        "dependents",
        "done",
        "failure",
        "holder",
        "issued",
        "on_failure",
        "on_ready",
        "serial",
        "sources",
        "tickets",
    )

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.issued = self.done = False
        self.blockers: dict[Task, None] = {}
        """The predecessors that are not issued yet."""
        self.dependents: list[Task] = []
        self.sources: list[Task] = []
        """The tasks whose failure is this one's too."""
        self.tickets: list[Ticket] = []
        self.failure: Failure | None = None
        self.holder: tuple[int, object] | None = None
        """For an accessor: the thread, and the asyncio task if any, that will close it."""
        self.backlog: Backlog | None = None
        self.on_ready: Callable[[], None] | None = None
        self.on_failure: Callable[[], None] | None = None

    def follow(self, others: Iterable[Task]) -> None:
        for other in others:
            if not other.issued and other not in self.blockers:
                self.blockers[other] = None
                other.dependents.append(self)

    def mark_issued(self) -> None:
        ready = []
        with LOCK:
            self.issued = True
            self.holder = self.on_ready = None
            accessors.pop(self, None)
            for ticket in self.tickets:
                if not ticket.retired:
                    ticket.then += (self._finish,)
            self._finish()
            dependents, self.dependents = self.dependents, []
            for other in dependents:
                del other.blockers[self]
                if not other.blockers and other.on_ready is not None:
                    ready.append(other.on_ready)
            CHANGED.notify_all()
        for call in ready:
            call()

    def _finish(self) -> None:
        if self.done or not all(ticket.retired for ticket in self.tickets):
            return
        for source in self.sources:
            # It ran before this task did, though its lane may not have been asked yet.
            for ticket in source.tickets:
                ticket.lane.poll(ticket.number)
            source._finish()
        if self.done:
            return
        parts: list[Task | Ticket] = [*self.sources, *self.tickets, self]
        causes = [part.failure for part in parts if part.failure]
        self.failure = causes[0] if causes else None
        self.done = True
        self.sources, self.tickets = [], []
        backlog, on_failure = self.backlog, self.on_failure
        self.backlog = self.on_failure = None
        if backlog is not None:
            if self.failure is not None and not self.failure.seen:
                backlog.failures[self.failure] = None
            del backlog.tasks[self]
        if self.failure is not None and on_failure is not None:
            on_failure()

    def poll(self) -> bool:
        if self.issued and not self.done:
            for ticket in self.tickets:
                ticket.done()
            with LOCK:
                self._finish()
        return self.done

    def settle(self) -> None:
        """Wait, whatever the outcome."""
        if self.done:
            return
        if not self.issued:
            wait_issued([self])
        for ticket in reversed(self.tickets):
            ticket.settle()
        with LOCK:
            self._finish()

    def wait(self) -> None:
        self.settle()
        if self.failure is not None:
            raise self.failure.report()


def current_holder() -> tuple[int, object]:
    asyncio = sys.modules.get("asyncio")
    running = asyncio is not None and asyncio._get_running_loop() is not None
    return threading.get_ident(), asyncio.current_task() if asyncio and running else None


def wait_issued(tasks: list[Task]) -> None:
    """Block until these tasks are issued. Refuses a wait that could never end."""
    process.check_not_forked()
    thread = threading.get_ident()
    with LOCK:
        tasks = [task for task in tasks if not task.issued]
        if not tasks:
            return
        refuse_endless_wait(tasks, lambda holder: holder[0] == thread or process.exiting)
        _awaited[thread] = tasks
        try:
            for task in reversed(tasks):
                while not task.issued:
                    CHANGED.wait(0.25)
        finally:
            del _awaited[thread]


def refuse_endless_wait(tasks: list[Task], is_mine: Callable[[tuple[int, object]], bool]) -> None:
    """Raise if the tasks wait for the caller's own accessor, directly or through other threads."""
    with LOCK:
        seen, stack = set(tasks), list(tasks)
        while stack:
            task = stack.pop()
            behind = list(task.blockers)
            if task.holder is not None:
                if is_mine(task.holder):
                    raise AccessError(
                        "this wait could never end: the work conflicts with an accessor that the "
                        "waiting thread holds open. Leave that accessor's `with` block first."
                    )
                behind += _awaited.get(task.holder[0], ())
            stack += [other for other in behind if other not in seen]
            seen.update(behind)
