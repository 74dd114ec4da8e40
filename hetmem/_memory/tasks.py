"""Units of work, and waiting for them.

A task is *issued* once its commands are with the driver, and *done* once they have ended. It is
issued only after all its predecessors are, so issued work always ends without the host's help.
An open accessor is a task that stays unissued until it closes.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Final, NoReturn

from hetmem._errors import AccessError, is_interrupt
from hetmem._locks import gate
from hetmem._memory import process
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.series import Series
from hetmem._memory.timeline import Failure, Timeline, Work
from hetmem._threads import Helpers

Holder = tuple[int, object]
"""The thread, and the asyncio task if any, that will close an accessor."""

_awaited: Final[dict[int, list[Any]]] = {}
"""The tasks that each blocked thread is waiting to see issued."""
ready: Final[deque[Any]] = deque()
"""The tasks that were handed to the helpers, and that nothing holds back now."""
issuers: Final = Helpers(32)


class Backlog:
    """The unfinished tasks of one queue, and the failures that nobody has been told of."""

    def __init__(self, in_order: bool) -> None:
        self.in_order = in_order
        self.tasks: dict[Task, None] = {}
        self.failures: dict[Failure, None] = {}
        self.last: Task | None = None
        self.timeline: Timeline | None = None
        """Where its brief work goes, so that chains which join are already in order."""
        self.handed_on: list[Task] = []
        self.issue_seconds = 0.0
        """How long the last of those kept its helper."""

    def wait(self) -> None:
        if not self.tasks and not self.failures:  # a task leaves only after its failure is listed
            return
        with LOCK:
            tasks = list(self.tasks)
        with gate():
            wait_issued(tasks)
            for task in reversed(tasks):
                task.settle()
        with LOCK:
            failures, self.failures = self.failures, {}
        for failure in failures:
            if not failure.seen:
                raise failure.report()


class Task(Work):
    """Its state is guarded by `LOCK`. Only the thread that issues it adds commands."""

    issued: bool = False
    done: bool = False
    failure: Failure | None = None
    backlog: Backlog | None = None
    timeline: Timeline | None = None
    commands: int = 0
    """How many may have reached the driver."""
    sources: list[Task] | None = None
    """The tasks whose failure is this one's too."""
    blockers: dict[Task, None] | None = None
    """The predecessors that are not issued yet."""
    dependents: list[Task] | None = None
    holder: Holder | None = None
    handed_on: bool = False
    """Whether a helper thread is to issue it."""

    def begin(self, timeline: Timeline) -> None:
        self.first = timeline.fences
        self.timeline = timeline

    def launch(self, bound: object) -> None:
        """Queue what a driver has bound, or a `Series`."""
        timeline = self.timeline
        assert timeline is not None
        launches = bound.next_run(timeline) if isinstance(bound, Series) else None
        with timeline.lock:
            for k in range(1 if launches is None else len(launches)):
                self.commands += 1
                try:
                    timeline.launch(bound if launches is None else launches[k])
                except Exception as error:
                    self._refused(error)

    def _refused(self, error: Exception) -> NoReturn:
        self.commands -= not is_interrupt(error)
        process.reraise(error)

    def call(self, command: Any, *arguments: object) -> object:
        """Queue any other command of the timeline's stream."""
        assert self.timeline is not None
        with self.timeline.lock:
            self.commands += 1
            try:
                return command(*arguments)
            except Exception as error:
                self._refused(error)

    def hold(self, thing: object) -> None:
        self.keep = (self.keep, thing)

    def sync(self, number: int = 0, brief: bool = False) -> None:
        """Wait for a fence, or for all the commands so far, and raise if any has failed."""
        timeline = self.timeline
        assert timeline is not None
        timeline.wait(number or timeline.seal(), brief)
        if timeline.failure is not None and timeline.failed_at > self.first:
            raise timeline.failure.report()

    def follow(self, other: Task) -> None:
        if not other.issued:
            other.dependents = other.dependents or []
            other.dependents.append(self)
            self.blockers = self.blockers or {}
            self.blockers[other] = None

    def hand_on(self) -> None:
        """Leave it to a helper, once nothing holds it back. Call under `LOCK`, then `dispatch`."""
        self.handed_on = True
        if not self.blockers:
            ready.append(self)

    def resume(self) -> None:
        """Issue it, on a helper."""

    def mark_issued(self) -> None:
        """Call under `LOCK`, then `dispatch`. One with no timeline has waited for all before it."""
        if self.timeline is None:
            self.finish()
        elif not self.number:
            self.timeline.add(self)
        self.issued = True
        self.holder = None
        if self.dependents is not None:
            for other in self.dependents:
                if other.blockers and self in other.blockers:
                    del other.blockers[self]
                    if other.handed_on and not other.blockers:
                        ready.append(other)
            self.dependents = None
        if process.sleepers:
            process.wake()

    def finish(self) -> None:
        timeline, backlog = self.timeline, self.backlog
        if timeline is not None and timeline.failed_at > self.first:
            self.failure = self.failure or timeline.failure
        if self.sources is not None:
            self.failure = self.failed_source() or self.failure
        if self.failure is not None:
            self.on_failure()
            if backlog is not None and not self.failure.seen:
                backlog.failures[self.failure] = None
        self.issued = self.done = True
        self.keep = self.sources = self.backlog = None
        if backlog is not None:
            del backlog.tasks[self]

    def failed_source(self) -> Failure | None:
        if self.sources is not None:
            for source in self.sources:
                if source.failure is not None:
                    return source.failure
        return None

    def on_failure(self) -> None:
        """Called under `LOCK` as it finishes with a failure."""

    def poll(self) -> bool:
        timeline = self.timeline
        if self.issued and not self.done and timeline is not None and not STATE.forked:
            timeline.fence(self.number)
            timeline.poll()
        return self.done

    def settle(self, brief: bool = False) -> None:
        """Wait, whatever the outcome."""
        if not self.issued:
            wait_issued([self])
        if not self.done and self.timeline is not None:
            self.timeline.wait(self.number, brief)

    def wait(self, brief: bool = False) -> None:
        self.settle(brief)
        if self.failure is not None:
            raise self.failure.report()

    def join(self) -> None:
        """The user's wait."""
        if self.done and self.failure is None:
            return
        with gate():
            self.wait()


def dispatch() -> None:
    """Have a helper take up the tasks that are ready."""
    if ready:
        issuers.submit(_resume_one)


def _resume_one() -> None:
    with LOCK:
        task = ready.popleft() if ready else None
    if task is not None:
        dispatch()
        task.resume()


def current_holder() -> Holder:
    asyncio = sys.modules.get("asyncio")
    running = asyncio is not None and asyncio._get_running_loop() is not None  # noqa: SLF001
    return threading.get_ident(), asyncio.current_task() if asyncio and running else None


def wait_issued(tasks: list[Task]) -> None:
    """Block until these tasks are issued. Refuses a wait that could never end."""
    process.check()
    unissued = [task for task in tasks if not task.issued]
    if unissued:
        _sleep_until_issued(unissued, threading.get_ident())


def _sleep_until_issued(tasks: list[Task], thread: int) -> None:
    left = list(tasks)

    def all_issued() -> bool:
        while left and left[-1].issued:
            left.pop()
        return not left

    try:
        with LOCK:
            _awaited[thread] = tasks
            refuse_endless_wait(tasks, lambda holder: holder[0] == thread or STATE.exiting)
        process.wait_until(all_issued)
    finally:
        _awaited.pop(thread, None)


def refuse_endless_wait(tasks: list[Task], is_mine: Callable[[Holder], bool]) -> None:
    """Raise if the tasks wait for the caller's own accessor, directly or through other threads."""
    with LOCK:
        seen, stack = set(tasks), list(tasks)
        while stack:
            task = stack.pop()
            behind = list(task.blockers or ())
            if task.holder is not None:
                if is_mine(task.holder):
                    raise AccessError(
                        "this wait could never end: the work conflicts with an accessor that the "
                        "waiting thread holds open. Leave that accessor's `with` block first."
                    )
                behind += _awaited.get(task.holder[0], ())
            stack += [other for other in behind if other not in seen]
            seen.update(behind)
