"""How all work is run: enter it in the tracker, wait for its turn, issue it, and commit it.

An operation is issued by the thread that submits it where that does not have to wait, or where the
caller waits anyway; otherwise by a helper thread.

One that raises, for a fault or for an interrupt, is *stranded*. A helper thread, which no signal
can reach, then brings it to a sound end, and no new work enters until that is done.
"""

from __future__ import annotations

from _thread import start_new_thread
from collections.abc import Callable
from contextlib import suppress
from math import inf
from threading import get_ident
from time import perf_counter
from typing import Any, Final, TypeVar

from hetmem._errors import DeviceError, HetmemError, OutOfMemoryError, is_interrupt
from hetmem._execute import checking, tracing
from hetmem._execute.arrays import Foreign
from hetmem._locks import gate
from hetmem._memory import process, tasks, tracker
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.storage import Space
from hetmem._memory.tasks import Backlog, Task
from hetmem._memory.timeline import LONG, MOST_SECONDS, Failure, Timeline
from hetmem._memory.tracker import READS, WRITES, Job
from hetmem._threads import THREAD

T = TypeVar("T")

CHECKED: Final[bool] = checking.ENABLED
_TRACES: Final[list[Any]] = tracing.active
_MOST_HANDED_ON: Final = 8
PATIENCE: Final = 0.5
"""How long an interrupted call waits for the end of a few chunks, or of a write-back."""

stranded: Final[dict[Job, None]] = {}


class _MustWaitError(Exception):
    """The operation has to wait on the host, and its caller should not."""


class _SpoiltError(Exception):
    """The operation's input is the output of failed work."""


class Operation(Job):
    """A launch, a copy, a fill, or a use by the host."""

    blocking: bool = False
    may_wait: bool = False
    brief: bool = False
    """Whether its caller may wait in the driver, where no interrupt can reach it."""
    observer: Any = None
    """The traces that were open as it was submitted, if any were."""
    line: str = ""
    reads_spoilt: bool = False
    """Whether it runs even on the output of failed work, and then fails."""
    wrote: bool = False
    """Whether it may have begun to change its outputs."""
    atomic: bool = False
    """Whether `on_commit` is right whether or not its one command has reached the driver."""
    shares: bool = False
    """Whether it has given the driver host memory for itself alone."""
    concluding: bool = False
    retries: bool = True
    """Whether it is tried again, with no other thread issuing, if memory runs short."""
    arrays: list[Any] | None = None
    """The owners of the plain and foreign operands of a launch, whose frame does not hold them."""
    patience: float = inf
    """How long an interrupted call waits for commands that may write the caller's arrays."""
    parts: list[Task] | None = None
    """Its transfers and chunks that run on other timelines."""
    uploads: list[Task] | None = None
    progress: Any = None
    """Is told what share of its chunks are done."""

    def run(self) -> None:
        """Issue the commands. It has a claim, and may be called again if it has not `wrote`."""

    def vet(self) -> None:
        """Raise what is known to be wrong, before it is left to a helper."""

    def enter(self) -> bool:
        return tracker.enter(self)

    def will_wait(self) -> None:
        """Say that it is about to occupy its thread for long."""
        if not self.may_wait:
            raise _MustWaitError

    def wait_for(self, operand: Operand) -> None:
        """Wait on the host for the work that is ahead of it on one operand."""
        behind = self.behind
        if self.accesses is None and behind is not None and not behind.done:
            if behind.seconds < LONG or tracker.surely_follows(self, operand):
                self._settle([behind])
            else:
                with LOCK:
                    tracker.record_all()
        access = self.accesses.get(operand) if self.accesses else None
        if access is not None:
            self._settle(access.before)
            if access.reads and not self.reads_spoilt and any(t.failure for t in access.writers):
                raise _SpoiltError

    def wait_for_all(self) -> None:
        if self.accesses is None and self.behind is not None:
            self._settle([self.behind])
        elif self.before:
            self._settle(self.before)

    def wait_for_inputs(self) -> None:
        """Wait on the host for all that is ahead of it, uploads included."""
        self.wait_for_all()
        if self.uploads is not None:
            self._settle(self.uploads)
        self.check_sources()

    def _settle(self, ahead: list[Task]) -> None:
        for task in reversed(ahead):
            if not task.done and (self.may_wait or not task.poll()):
                self.will_wait()
                task.settle()

    def check_sources(self) -> None:
        if self.sources is not None and not self.reads_spoilt and self.failed_source():
            raise _SpoiltError

    def draw_on(self, site: Site) -> None:
        """Share the fate of an upload into a site. Call before asking what is valid there."""
        upload = site.upload
        if upload is not None and not upload.done:
            with LOCK:
                self.uploads = [*(self.uploads or ()), upload]
                self.sources = [*(self.sources or ()), upload]

    def start(self, space: Space) -> Timeline:
        """Choose the timeline for its commands, which then run after all that is ahead of it."""
        timeline, behind, backlog = self.timeline, self.behind, self.backlog
        if timeline is None:
            if behind is not None and not behind.done:
                timeline = behind.timeline
                if timeline is None or timeline.device is not space.timelines.device:
                    timeline = self._join(space, [behind])
            elif behind is None and self.before:
                timeline = self._join(space, self.before)
            else:
                timeline = self._choose(space)
            if self.seconds >= LONG or self.accesses is not None:
                timeline.flush()  # so that earlier work neither waits for it nor shares its faults
            if backlog is not None:
                backlog.timeline = timeline
            self.begin(timeline)
        if self.uploads is not None:
            for upload in self.uploads:
                if upload.timeline is not None and upload.timeline.device is timeline.device:
                    timeline.follow(upload.timeline, upload.number)
        if self.sources is not None:
            self.check_sources()
        return timeline

    def _choose(self, space: Space) -> Timeline:
        usual = None if self.backlog is None else self.backlog.timeline
        if usual is not None and usual.device is space.timelines.device:
            free = usual.busy_until <= usual.reached if self.seconds < LONG else usual.idle
            if free:
                return usual
        return space.timelines.choose()

    def _join(self, space: Space, ahead: list[Task]) -> Timeline:
        """Work on another device is waited for on the host, and work on this one by its stream."""
        latest: dict[Timeline, int] = {}
        for task in ahead:
            if task.timeline is None or task.timeline.device is not space.timelines.device:
                self._settle([task])
            elif not task.done:
                latest[task.timeline] = max(task.number, latest.get(task.timeline, 0))
        clear = [each for each, number in latest.items() if each.busy_until <= number]
        usual = None if self.backlog is None else self.backlog.timeline
        timeline = clear[0] if clear else self._choose(space)
        timeline = usual if usual is not None and usual in clear else timeline
        for other, number in latest.items():
            timeline.follow(other, number)
        return timeline

    def follow_others(self, owner: object) -> bool:
        """Hold its commands until other libraries' work on an owner's arrays has ended.

        Says whether the stream has waited for all their work, on any array.
        """
        assert self.timeline is not None
        if isinstance(owner, Foreign):
            return self.call(self.timeline.stream.follow, owner.value) is True
        return isinstance(owner, list) and any(self.follow_others(each) for each in owner)

    def part(self, task: Task, timeline: Timeline) -> Task:
        task.begin(timeline)
        self.parts = [task] if self.parts is None else [*self.parts, task]
        return task

    def write(self, task: Task, function: Callable[..., object], *arguments: object) -> None:
        """Issue commands that change its outputs. One that the driver refuses changes nothing."""
        wrote, commands, self.wrote = self.wrote, task.commands, True
        try:
            function(*arguments)
        except HetmemError:
            self.wrote = wrote or task.commands > commands
            raise

    def drain(self) -> None:
        """Wait for the commands that it has issued, and let go of their memory."""
        for task in [self, *(self.parts or ())]:
            if task.timeline is not None and task.commands and not task.done:
                task.timeline.drain()
        self.parts = self.sites = self.keep = None

    def finish(self) -> None:
        super().finish()
        self.parts = self.uploads = self.observer = self.progress = None

    def resume(self) -> None:
        began, backlog = perf_counter(), self.backlog
        self.may_wait = True
        try:
            _issue(self, False)
        except BaseException as error:
            _recover(self, failure_of(error, False), False)
        if backlog is not None:
            backlog.issue_seconds = perf_counter() - began


class HostOperation(Operation):
    """A use by the host, or by another library, which `body` makes."""

    def __init__(
        self, operands: list[Operand], modes: list[int], body: Callable[[Operation], object]
    ) -> None:
        super().__init__(operands, modes)
        self._body: Callable[[Operation], object] = body
        self.blocking = True

    def run(self) -> None:
        self._body(self)

    def finish(self) -> None:
        super().finish()
        self._body = id


def submit(job: Operation, backlog: Backlog | None = None, after: Any = None) -> None:
    """Run an operation in its turn. A blocking one has ended on return. Hold the thread's gate."""
    if STATE.forked or STATE.exiting:
        process.check()
    if stranded:
        _await_recovery(None)
    job.backlog, job.after = backlog, after
    job.may_wait = job.waits_first = job.blocking
    if _TRACES:
        job.observer = tracing.Observer()
    if CHECKED:
        job.line, job.exact = checking.users_line(), True
    _attend(job)


def conclude(job: Operation) -> None:
    """Run an open accessor's operation once more, to close it, and end its turn."""
    if stranded:
        _await_recovery(None)
    if job in tracker.holders and not job.concluding and not STATE.forked:
        _attend(job, True)


def _attend(job: Operation, concludes: bool = False) -> None:
    try:
        if concludes:
            job.holder, job.concluding = None, True
            _issue(job, False)
        else:
            with LOCK:
                claimed = job.enter()
            if claimed or _enter_exactly(job):
                _issue(job, claimed)
        if job.handed_on:
            _let_helpers_catch_up(job.backlog, job)
        elif job.holder is None and job.blocking:
            job.wait(job.brief)
    except BaseException as error:
        # Nothing before the new thread is started can be interrupted.
        if job.entered:
            stranded[job] = None
            try:
                start_new_thread(_recover_stranded, (job, error))
            except RuntimeError:  # Python refuses new threads at exit
                _recover_stranded(job, error)
            if not is_interrupt(error):
                _await_recovery(job)
            elif any(operand.storage is None for operand in job.operands):
                _await_recovery(job, perf_counter() + job.patience)
        raise


def _enter_exactly(job: Operation) -> bool:
    """Says whether this thread is to issue the job."""
    if not job.entered:
        if not job.reads_spoilt and (failure := job.failed_source()) is not None:
            raise failure.report()
        tasks.wait_issued(job.before or [])
        job.wait_for_all()
        job.waits_first, job.accesses, job.before, job.sources = False, None, None, None
        job.exact = True
        with LOCK:
            job.enter()
    if job.blocking or not job.blockers:
        return True
    _hand_on(job)
    return False


def _issue(job: Operation, claimed: bool) -> None:
    try:
        try:
            if not claimed:
                _claim(job)
            if CHECKED and not job.cancelled:
                _run_checked(job)
            elif not job.cancelled:
                _run(job)
        except _SpoiltError:
            _cancel(job)
        if job.timeline is None:
            job.wait_for_all()  # it stands for all that it replaced in the ordering
    except _MustWaitError:
        _hand_on(job)
        return
    if job.holder is None:
        commit(job)
        return
    with LOCK:
        tracker.holders[job] = None
        tracker.unclaim(job)


def _claim(job: Operation) -> None:
    tasks.wait_issued(job.before or [])
    if job.cancelled:
        return
    job.check_sources()

    def claim() -> bool:
        if tracker.can_claim(job):
            tracker.claim(job)
        return job in tracker.issuing

    with LOCK:
        if claim():
            return
    job.will_wait()
    process.wait_until(claim)


def _run(job: Operation) -> None:
    try:
        job.run()
        return
    except OutOfMemoryError:
        if job.wrote or not job.retries:
            raise
    _run_alone(job)


def _run_alone(job: Operation) -> None:
    job.drain()
    tracker.unclaim(job)

    def retry() -> None:
        _claim(job)
        job.run()

    alone(retry)


def _run_checked(job: Operation) -> None:
    job.wait_for_all()
    uses = [
        (o, mode)
        for o, mode in zip(job.operands, job.modes, strict=True)
        if o in (job.accesses or ())
    ]
    for operand, mode in uses:
        if (mode & READS or job.backlog is not None) and not job.concluding:
            checking.verify(operand.region, job.line)
    _run(job)
    if job.timeline is not None:
        job.timeline.drain()
    for operand, mode in uses:
        if mode & WRITES:
            checking.accept(operand.region)


def commit(job: Operation) -> None:
    """End an operation's turn."""
    timeline, lingering = job.timeline, None
    with LOCK:
        if job.accesses is not None:
            lingering = [operand.storage for operand in job.operands]
        tracker.commit(job)
    if tasks.ready:
        tasks.dispatch()
    if lingering is not None:
        for task in tracker.lingering(lingering):
            task.poll()
    if timeline is not None and not job.blocking:
        timeline.throttle()


def _hand_on(job: Operation) -> None:
    if not job.cancelled:
        job.vet()
    with LOCK:
        tracker.unclaim(job)
        job.sites = None
        job.hand_on()
    tasks.dispatch()


def _let_helpers_catch_up(backlog: Backlog | None, job: Operation) -> None:
    """A loop that never waits would stay ahead of them, and pile up work without end."""
    if backlog is None or tracker.holders:
        return
    with LOCK:
        backlog.handed_on = [*(task for task in backlog.handed_on if not task.issued), job]
        count = len(backlog.handed_on)
    if count >= _MOST_HANDED_ON or (count - 2) * backlog.issue_seconds > MOST_SECONDS:
        tasks.wait_issued([job])


def alone(attempt: Callable[[], T]) -> T:
    """Try while no other thread issues work, and so keeps memory from being evicted."""
    me = get_ident()

    def is_alone() -> bool:
        return tracker.alone[0] == me and all(job.thread == me for job in tracker.issuing)

    if me in tracker.alone:
        return attempt()
    try:
        tracker.alone.append(me)
        process.wait_until(is_alone)
        return attempt()
    finally:
        tracker.alone.remove(me)
        with LOCK:
            process.wake()


# Failure and interrupts.


def _await_recovery(job: Job | None, deadline: float = inf) -> None:
    """Wait until one job, or with None every job, is stranded no longer."""
    process.wait_until(
        lambda: (not stranded if job is None else job not in stranded) or perf_counter() > deadline
    )


def failure_of(error: BaseException, seen: bool) -> Failure:
    if isinstance(error, HetmemError):
        return Failure(error, seen)
    text = f"the work was cut short by {type(error).__name__}: {error}".rstrip(": ")
    return Failure(DeviceError(text), seen)


def _recover_stranded(job: Operation, error: BaseException) -> None:
    THREAD.serves = True
    try:
        with gate():
            interrupted, failure = is_interrupt(error), failure_of(error, True)
            if job.handed_on:
                tasks.dispatch()
            else:
                _recover(job, failure, interrupted)
            if job.blocking and job.issued:
                job.settle()  # its arrays are back in the user's hands
            if interrupted:
                _clear_frames(error)
    finally:
        with LOCK:
            del stranded[job]
            process.wake()


def _clear_frames(error: BaseException) -> None:
    """A notebook keeps its last exception, whose frames would keep device memory in use."""
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        if frame.f_globals.get("__name__", "").startswith("hetmem."):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018 - this empties the copy that an earlier look made


def _recover(job: Operation, failure: Failure, interrupted: bool) -> None:
    """End an operation that raised. One that wrote nothing, and told its caller, leaves no mark."""
    with LOCK:
        tracker.record_all()
        job.holder = None
    if not (job.committed or (job.atomic and interrupted)):
        if job.wrote or not failure.seen:
            job.failure = failure
        elif not job.cancelled:
            accesses = (job.accesses or {}).values()
            job.sources = [task for access in accesses if access.writes for task in access.writers]
        _cancel(job)
        with LOCK:
            tracker.unclaim(job)
            if not all(task.done for task in job.before or ()):
                job.hand_on()
                tasks.dispatch()
                return
    with LOCK:
        tracker.commit(job)
    tasks.dispatch()


def _cancel(job: Operation) -> None:
    """It is to do nothing more, and to end once all that is ahead of it has."""
    job.drain()
    job.cancelled, job.timeline, job.holder = True, None, None
