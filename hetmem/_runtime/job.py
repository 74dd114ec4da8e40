"""How all work is run: enter it in the ordering, wait for its turn, and issue it.

A job is issued by the thread that submits it where that does not have to wait, or where the
caller waits anyway; otherwise by a helper thread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import TypeVar

from hetmem._errors import DeviceError, HetmemError, OutOfMemoryError
from hetmem._memory import ordering, process, regions
from hetmem._memory.lanes import Batch, Failure, abandoned, finish_abandoned
from hetmem._memory.ordering import Access
from hetmem._memory.process import CHANGED, LOCK
from hetmem._memory.regions import Region
from hetmem._memory.tasks import Backlog, Task, accessors, current_holder, wait_issued
from hetmem._runtime import chains, checking, tracing
from hetmem._runtime.engine import Engine
from hetmem._runtime.event import Event
from hetmem._runtime.operands import Operand
from hetmem._runtime.storage import Replica, hand_back

issuers = process.Helpers("hetmem-issue", 32)
_claims: dict[object, tuple[int, list[Region]]] = {}
"""The address ranges whose validity each job is changing, and the thread that is issuing it."""
_alone: list[int] = []
"""The threads in line to be the only one that issues work."""
_MOST_UNISSUED = 2048
_PATIENCE = 0.01

T = TypeVar("T")


class _MustWaitError(Exception):
    """The job has to wait on the host, and its caller should not."""


class _SpoiltError(Exception):
    """The job's input is the output of failed work."""


@dataclass(frozen=True, slots=True)
class Turn:
    """Where a job stands in its queue."""

    backlog: Backlog | None = None
    in_order: bool = False
    after: Sequence[Task] = ()


ANY_TURN = Turn()


class Job:
    def __init__(self, turn: Turn = ANY_TURN, *, blocking: bool) -> None:
        self.task = Task()
        self.turn = turn
        self.blocking = self.may_wait = blocking
        self.observer = tracing.observer()
        self.line = checking.users_line() if checking.ENABLED else ""
        self.uses: dict[Operand, Access] = {}
        self.batch: Batch | None = None
        self.pins: list[Replica] = []
        self.entered = self.wrote = False
        """Whether it has its place, and whether the host has begun to change the job's outputs."""
        self.reads_spoilt = False
        """Whether it runs even on the output of failed work, and then fails."""
        self.on_entry: Callable[[], None] | None = None
        """Called under `LOCK`, as the job takes its place in the ordering."""
        self._operands: list[Operand] = []
        self._keep: list[object] = []
        self._before: list[Task] = []
        self._handed_on = False
        """Whether a helper thread is to end it."""

    def use(self, operand: Operand, reads: bool, writes: bool, drains: bool = False) -> None:
        self._operands.append(operand)
        if operand.tracked:
            self.uses[operand] = Access(operand.region, reads, writes, drains)

    def run(self, body: Callable[[Job], None]) -> Event:
        """Submit the job. A blocking one has ended on return."""
        try:
            if self._enter(lambda: self._defer(body)):
                self._issue(body)
            if self.turn.backlog is not None:
                self._let_helpers_catch_up(self.turn.backlog)
            if self.blocking:
                self.task.wait()
        except KeyboardInterrupt as interrupt:
            self.cut_short(interrupt)
            raise
        return Event(self.task)

    def cut_short(self, interrupt: KeyboardInterrupt) -> None:
        """Ctrl-C can come between any two steps, and later work must not wait for this for ever."""
        if self._handed_on:
            return
        self.unclaim()
        if self.task.issued:
            self._leave_behind()
            self.task.mark_issued()
        elif self.entered:
            self._abandon(interrupt, told=True)

    def _let_helpers_catch_up(self, backlog: Backlog) -> None:
        """A loop that never waits would stay ahead of them, piling up work off the hot paths."""
        count = backlog.handed_on = backlog.handed_on + 1 if self._handed_on else 0
        if not count or accessors:
            return
        if len(backlog.tasks) > _MOST_UNISSUED:
            wait_issued([self.task])
        elif count >= 4 and count.bit_count() == 1:  # ever more rarely, as they may be held up
            with LOCK:
                CHANGED.wait_for(lambda: self.task.issued, _PATIENCE)

    def hold(self, body: Callable[[Job], None]) -> None:
        """Run a blocking job, and keep later work waiting until `release`."""
        self.task.holder = current_holder()
        self._enter(None)
        self._issue(body, holds=True)
        if self.task.issued:
            self.task.wait()

    def release(self) -> None:
        self.unpin()
        plain = [operand.region for operand in self.uses if operand.storage is None]
        if plain:
            self.task.on_failure = lambda: _hand_back(plain)
        self.task.mark_issued()
        self._keep, self._before, self._operands, self.batch = [], [], [], None

    def wait_for(self, operand: Operand) -> None:
        """Wait on the host for the work that is ahead of this job on one operand."""
        access = self.uses.get(operand)
        if access is not None:
            self._settle(access.before)
            if access.reads and not self.reads_spoilt and any(t.failure for t in access.writers):
                raise _SpoiltError

    def wait_for_all(self) -> None:
        self._settle(self._before)

    def wait_for_sources(self) -> None:
        """Wait on the host until the job's inputs have arrived, uploads included."""
        self._settle(self.task.sources)
        if any(source.failure for source in self.task.sources):
            raise _SpoiltError

    def will_wait(self) -> None:
        """Say that the job is about to occupy its thread for long."""
        if not self.may_wait:
            raise _MustWaitError

    def start(self, engine: Engine) -> Batch:
        """The batch for the job's commands, which run after all that is ahead of the job."""
        if self.batch is None:
            self._settle([t for t in self._before if not _runs_on(t, engine)])
            with LOCK:
                ahead = [ticket for task in self._before for ticket in task.tickets]
            ahead = list({t.lane: t for t in sorted(ahead, key=lambda t: t.number)}.values())
            lane = engine.lanes.choose(ahead)
            for ticket in ahead:
                lane.after(ticket)
            self.batch = Batch(lane, self._keep)
            self.task.tickets = self.batch.tickets
        if not self.reads_spoilt and any(source.failure for source in self.task.sources):
            raise _SpoiltError
        return self.batch

    def pin(self, replica: Replica) -> None:
        """Keep a replica from eviction while the job is being issued."""
        with LOCK:
            replica.pins += 1
            self.pins.append(replica)
            replica.note_use()

    def draw_on(self, replica: Replica) -> None:
        """Pin a replica. Its uploads count as valid already, so the job shares their fate."""
        with LOCK:
            self.pin(replica)
            replica.fills = [fill for fill in replica.fills if not fill.done]
            self.task.sources += replica.fills

    def leave_behind(self, batch: Batch) -> None:
        """Keep the unfinished commands of a transfer that gave up from landing on later work."""
        with LOCK:
            abandoned.extend(ticket for ticket in batch.tickets if not ticket.retired)

    def try_claim(self, span: Region) -> bool:
        """Claim a range without waiting. Call under `LOCK`, and `unclaim` afterwards."""
        if is_claimed([span]):
            return False
        _claims[self] = (get_ident(), [span])
        return True

    def unclaim(self) -> None:
        unclaim(self)

    def _enter(self, on_ready: Callable[[], None] | None) -> bool:
        """Take a place in the ordering. Returns whether this thread is to issue the job."""
        process.check_not_forked()
        if abandoned:
            finish_abandoned()
        task, turn = self.task, self.turn
        # A caller that waits anyway does so first, so that a refusal leaves no mark.
        for waited in (not self.blocking, True):
            with LOCK:
                chains.settle()
                self._look_up()
                if self.blocking and not self.reads_spoilt:
                    for source in task.sources:
                        if source.failure is not None:
                            raise source.failure.report()
                if waited or not self._before:
                    self.entered = True
                    task.follow(self._before)
                    for access in sorted(self.uses.values(), key=lambda access: access.writes):
                        ordering.record(task, access)
                    if task.holder is not None:
                        accessors[task] = None
                    if turn.backlog is not None:
                        turn.backlog.add(task)
                    if self.on_entry is not None:
                        self.on_entry()
                    if task.blockers and not self.blocking:
                        task.on_ready, self._handed_on = on_ready, True
                        return False
                    return True
            wait_issued(self._before)
            self.wait_for_all()
        raise AssertionError

    def _look_up(self) -> None:
        turn = self.turn
        before = [*turn.after]
        if turn.in_order and turn.backlog is not None and turn.backlog.last is not None:
            before.append(turn.backlog.last)
        self._keep = []
        for operand in self._operands:
            if operand.storage is not None:
                operand.storage.check_open()
            self._keep.append(operand.storage.owner if operand.storage else operand.owner)
        sources: list[Task] = []
        for access in self.uses.values():
            ordering.look_up(access)
            before += access.before
            sources += access.writers if access.reads else ()
        self.task.sources = sources
        self._before = [task for task in dict.fromkeys(before) if not task.done]

    def _defer(self, body: Callable[[Job], None]) -> None:
        self.may_wait = True
        issuers.submit(lambda: self._issue(body, in_caller=False))
        self._handed_on = True

    def _issue(
        self, body: Callable[[Job], None], *, in_caller: bool = True, holds: bool = False
    ) -> None:
        try:
            try:
                wait_issued(self._before)
                self._claim_and_run(body)
            except _SpoiltError:
                self.wait_for_all()
                holds = False
        except _MustWaitError:
            self._defer(body)
            return
        except BaseException as error:
            self._abandon(error, in_caller)
            if in_caller:
                raise
            return
        if not holds:
            lane = self.batch.lane if self.batch is not None else None
            self.release()
            if lane is not None and not self.blocking:
                lane.throttle()

    def _claim_and_run(self, body: Callable[[Job], None]) -> None:
        if not self.reads_spoilt and any(source.failure for source in self.task.sources):
            raise _SpoiltError
        if checking.ENABLED:
            self.wait_for_all()
        try:
            self._run_claimed(body)
        except OutOfMemoryError:
            if self._has_written():
                raise
            if self.batch is not None:
                self.will_wait()
                self.batch.wait()
                del self.batch.keep[1:]
            alone(lambda: self._run_claimed(body))

    def _has_written(self) -> bool:
        return self.wrote or (self.batch is not None and self.batch.wrote)

    def _run_claimed(self, body: Callable[[Job], None]) -> None:
        spans = [regions.hull(access.region) for access in self.uses.values()]
        holds = False
        try:
            with LOCK:
                while is_claimed(spans) or (_alone and _alone[0] != get_ident()):
                    self.will_wait()
                    CHANGED.wait(0.25)
                chains.settle()
                _claims[self] = (get_ident(), spans)
            if abandoned:
                finish_abandoned()
            if checking.ENABLED:
                self._run_checked(body)
            else:
                body(self)
            if self.batch is None:
                self.wait_for_all()  # the task stands for all that it replaced in the ordering
            holds = self.task.holder is not None
            if self.batch is not None and not holds:
                self.batch.keep = []  # its commands hold theirs; another thread may need the room
        finally:
            if not holds:
                self.unpin()
            self.unclaim()

    def _run_checked(self, body: Callable[[Job], None]) -> None:
        for operand, access in self.uses.items():
            if access.reads or self.turn.backlog is not None:
                checking.verify(operand.region, self.line)
        body(self)
        for ticket in self.task.tickets:
            ticket.settle()
        for operand, access in self.uses.items():
            if access.writes:
                checking.accept(operand.region)

    def _abandon(self, error: BaseException, told: bool) -> None:
        """End a job that raised. One that has written nothing, and said so, leaves no mark."""
        task = self.task
        with LOCK:
            task.holder = None
            unsure = isinstance(error, KeyboardInterrupt) and bool(task.tickets)
            if not told or unsure or self._has_written():
                cause = error if isinstance(error, HetmemError) else DeviceError(_describe(error))
                task.failure = Failure(cause)
                task.failure.seen = told
            else:
                task.sources = [w for use in self.uses.values() if use.writes for w in use.writers]
            self._leave_behind()

            def finish() -> None:
                self.may_wait = True
                self.wait_for_all()
                self.release()

            self.unpin()
            if task.blockers:
                task.on_ready, self._handed_on = lambda: issuers.submit(finish), True
                return
        if all(before.done for before in self._before):
            self.release()
        else:
            issuers.submit(finish)
            self._handed_on = True

    def _leave_behind(self) -> None:
        if self.blocking:
            with LOCK:
                abandoned.extend(ticket for ticket in self.task.tickets if not ticket.retired)

    def _settle(self, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            if not task.poll():
                self.will_wait()
                task.settle()

    def unpin(self) -> None:
        if not self.pins:
            return
        with LOCK:
            for replica in self.pins:
                replica.unpin()
            self.pins = []


def alone(attempt: Callable[[], T]) -> T:
    """Try while no other thread issues work, and so pins memory that could be evicted."""
    me = get_ident()
    try:
        with LOCK:
            _alone.append(me)
            while _alone[0] != me or any(thread != me for thread, _ in _claims.values()):
                CHANGED.wait(0.25)
        return attempt()
    finally:
        with LOCK:
            _alone.remove(me)
            CHANGED.notify_all()


def claim_room(holder: object) -> bool:
    """Have `alone` wait for work that is no job but takes device memory. False if one waits."""
    with LOCK:
        if not _alone:
            _claims[holder] = (get_ident(), [])
        return not _alone


def unclaim(holder: object) -> None:
    with LOCK:
        _claims.pop(holder, None)
        CHANGED.notify_all()


def _hand_back(plain: list[Region]) -> None:
    for region in plain:
        hand_back(region)


def _describe(error: BaseException) -> str:
    return f"the work was cut short by {type(error).__name__}: {error}".rstrip(": ")


def _runs_on(task: Task, engine: Engine) -> bool:
    return all(ticket.lane.device is engine.device for ticket in task.tickets)


def is_claimed(spans: list[Region]) -> bool:
    """Whether another thread is changing the validity of these ranges. Call under `LOCK`."""
    if not _claims:
        return False
    me = get_ident()
    theirs = (span for thread, held in _claims.values() if thread != me for span in held)
    return any(regions.touches(span, *mine[0][:2]) for span in theirs for mine in spans)
