"""Running a launch or a graph in the way that its contest picks, and timing it for the contest.

The *work* is a `launches.Call`, or one run of a graph, which has the same methods.
"""

from __future__ import annotations

from functools import partial
from math import inf
from time import perf_counter
from typing import Any, Final, cast

from hetmem._errors import (
    AccessError,
    DeviceError,
    HetmemError,
    OutOfMemoryError,
    UnsupportedError,
    is_interrupt,
)
from hetmem._execute import tracing
from hetmem._execute.engine import Engine
from hetmem._fleet import forecast, stopwatch
from hetmem._fleet.tolls import STAYS, class_of, toll
from hetmem._memory import tasks, tracker
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.tasks import Backlog, Task
from hetmem._placement.contest import Contest, Way, rebalanced
from hetmem._placement.history import History
from hetmem._units import time_text

_TRACES: Final[list[Any]] = tracing.active
_TIMED_EVERY: Final = 2e-3
"""Once a way is known, a launch is timed after this many seconds of launches."""
_TIMED_EVERY_IF_QUEUED: Final = 0.1
_LAST_RESORT: Final = 1e5
"""The toll of a device that has failed."""
_rehearsals: Final[set[object]] = set()
"""The ways that helpers are compiling for. Each takes the GIL for milliseconds at a time."""


class Dispatcher:
    """One queue's use of a fleet."""

    def __init__(self, fleet: Any, backlog: Backlog) -> None:
        self.fleet = fleet
        self.backlog = backlog
        self.engines: list[Engine] = list(fleet.engines)
        self.gpu: Engine | None = fleet.gpu
        self.latest: Engine = fleet.host
        """Where its last work ran, and so where the next most likely will."""

    def key_of(self, operands: list[Operand], modes: list[int]) -> object:
        """With a signature, it names a contest."""
        classes = limits = 0
        for k, operand in enumerate(operands):
            classes = (4 * classes + class_of(operand, modes[k], self.gpu)) % 1000000007
        for engine in self.engines:
            limits += engine.pool.limit
        return self.fleet, classes, limits

    def run(
        self,
        contest: Contest,
        work: Any,
        operands: list[Operand],
        modes: list[int],
        items: float,
        blocking: bool,
        after: Any,
    ) -> Task:
        histories = self._set_tolls(contest, work, operands, modes, blocking)
        way = contest.pick(histories)
        if self.fleet.force is not None:
            way = self.fleet.force(contest) or way
        if contest.wanted is not None:
            _prepare(contest, work)
        if not way.ready and contest.latest is not None and self.fleet.force is None:
            _rehearse(contest, way, _steps(way, work))  # a late failure would cost the outputs
            way = way if way.ready else contest.pick(histories)
        try:
            return self._take(contest, way, work, operands, histories, items, blocking, after)
        except HetmemError as error:
            if not _is_refusal(error, way, work):
                raise
            for other in sorted(contest.singles, key=_cost):
                try:
                    if other is not way:
                        task = self._take(contest, other, work, [], histories, 0, blocking, after)
                        if not isinstance(error, AccessError):
                            contest.bar(way)
                        return task
                except HetmemError as second:
                    if not _is_refusal(second, other, work):
                        raise second from None
            raise

    def _set_tolls(
        self, contest: Contest, work: Any, operands: list[Operand], modes: list[int], blocking: bool
    ) -> list[History] | None:
        """Gives the histories of the buffers that stay, if there are any."""
        histories: list[History] | None = None
        cuts: Any = None
        for way in contest.singles:
            engine: Engine = way.engine
            shunned = engine.shunned_until > 0 and engine.shunned_until > perf_counter()
            if shunned != way.shunned:
                contest.shun(way, shunned)
            way.toll = _LAST_RESORT if shunned else 0.0
        for k, operand in enumerate(operands):
            storage = operand.storage
            if storage is not None and class_of(operand, modes[k], None) == STAYS:
                histories = histories or []
                histories.append(storage.history)
                cuts = cuts or storage.history.cuts
                for way in contest.singles:
                    way.toll += toll(operand, modes[k], way.engine)
        split = contest.split
        if split is not None:
            if cuts is not None and not (split.learning and split.times):
                contest.follow(cuts)  # so that the parts stay where they are
            split.toll = 0.0
            if (cuts is None and not contest.might_split()) or not _may_split(blocking):
                split.toll = inf
            elif histories is not None:
                split.toll = _split_toll(work.splits(split.cuts))
        return histories

    def _take(
        self,
        contest: Contest,
        way: Way,
        work: Any,
        operands: list[Operand],
        histories: list[History] | None,
        items: float,
        blocking: bool,
        after: Any,
    ) -> Task:
        """With no `items`, it is not timed."""
        if way.engine is None and not _may_split(blocking):
            raise UnsupportedError("this launch cannot be split now")
        contest.take(way)
        due = contest.is_due(way, _TIMED_EVERY if blocking else _TIMED_EVERY_IF_QUEUED)
        why = _why(contest, way) if _TRACES else ""
        if not due or not items or _is_disturbed():
            return self._start(contest, way, work, histories, why, after)
        ahead = _ahead(operands, self.backlog, after)
        sample = _Sample(contest, way, self.engines, contest.items / items)
        began = perf_counter()
        task = self._start(contest, way, work, histories, why, after)
        sample.note_start(work.started_splits if way.engine is None else None)
        if task.done and not ahead and task.failure is None:
            sample.end(perf_counter() - began)
        else:
            stopwatch.watch(ahead, task, began, sample.end)
        return task

    def _start(
        self,
        contest: Contest,
        way: Way,
        work: Any,
        histories: list[History] | None,
        why: str,
        after: Any,
    ) -> Task:
        cuts = way.cuts
        if way.engine is not None:
            self.latest = way.engine
            task = cast(Task, work.start(way.engine, self.backlog, after, why))
        else:
            task = cast(Task, work.start_split(cuts, self.backlog, after, why))
        if histories is not None:
            for past in histories:
                past.cuts = cuts
        return task


class _Sample:
    """One launch that is being timed."""

    _splits: Any = None

    def __init__(self, contest: Contest, way: Way, engines: list[Engine], scale: float) -> None:
        self._contest, self._way, self._engines, self._scale = contest, way, engines, scale
        self._toll, self._cuts = way.toll, way.cuts
        self._warmth = _warmth(engines) if way.tried else -1
        self._trials = -1 if _rehearsals else _trials(engines)

    def note_start(self, splits: Any) -> None:
        self._splits, way = splits, self._way
        way.watched, way.tried, way.untimed = True, True, 0.0

    def end(self, seconds: float | None) -> None:
        way = self._way
        way.watched = False
        if seconds is None:
            return
        if self._toll > 0.1 * seconds:
            self._contest.record_with_toll(way, seconds * self._scale)
            return
        cold = _warmth(self._engines) != self._warmth
        settled = _trials(self._engines) == self._trials
        self._contest.record(way, seconds, self._scale, cold, settled)
        if self._splits and not cold and way.cuts is self._cuts:
            earlier = 1 - 0.3 / (1 + way.samples) if way.learning else 0.98
            whole = [s.seconds(earlier) for s in self._splits if len(s.jobs) == len(way.cuts)]
            taken = [sum(each) for each in zip(*whole, strict=True)]
            if taken and min(taken) > 0:
                way.cuts = rebalanced(way.cuts, taken)


def _warmth(engines: list[Engine]) -> int:
    """A count that changes when a launch pays for something that later ones will not."""
    total = 0
    for engine in engines:
        compiled: int = engine.programs.compiled
        total += engine.pool.grown + compiled
    return total


def _trials(engines: list[Engine]) -> int:
    return sum([engine.trials for engine in engines])


def _ahead(operands: list[Operand], backlog: Backlog, after: Any) -> list[Task]:
    """What work on these arrays may have to wait for. It is empty if all of that ends at once."""
    found: list[Task] = list(after or ())
    if backlog.in_order and backlog.last is not None:
        found.append(backlog.last)
    with LOCK:
        for operand in operands:
            if operand.storage is not None:
                frontier = operand.storage.frontier
                found += [*(frontier.others or ()), *([frontier.last] if frontier.last else [])]
    return found if found and not stopwatch.end_soon(found) else []


def _is_disturbed() -> bool:
    """Whether work may be held up by an open accessor, or placed against the model's choice."""
    return bool(tracker.holders) or (bool(_TRACES) and tracing.Observer().forbids)


def _is_refusal(error: HetmemError, way: Way, work: Any) -> bool:
    """Whether another way may yet do the work. If a device has failed, that is noted."""
    if is_interrupt(error):
        return False
    if work.has_written() or isinstance(error, DeviceError):
        if way.engine is not None and work.has_failed_itself():
            way.engine.note_failure(type(error))
        return False
    if isinstance(error, AccessError):
        return bool(tracing.Observer().forbids)
    return isinstance(error, (UnsupportedError, OutOfMemoryError))


def _may_split(blocking: bool) -> bool:
    """A call that waits could find too late that its own open accessor holds up a share."""
    return not (blocking and tracker.holders) and not (_TRACES and tracing.Observer().forbids)


def _cost(way: Way) -> float:
    return way.doubt + way.toll


def _split_toll(splits: list[Any]) -> float:
    seen: set[object] = set()
    total = 0.0
    for split in splits:
        for job in split.jobs:
            for operand, mode in zip(job.operands, job.modes, strict=True):
                storage, key = operand.storage, (job.engine, operand.key)
                if storage is not None and not storage.is_temporary and key not in seen:
                    seen.add(key)
                    total += toll(operand, mode, job.engine)
    return total if any(split.jobs for split in splits) else inf


def _why(contest: Contest, chosen: Way) -> str:
    parts = []
    for way in sorted(contest.ways, key=_cost):
        if way is chosen or _cost(way) < _LAST_RESORT:
            name = "a split" if way.engine is None else way.engine.id
            moving = (
                f" and {time_text(way.toll)} to move buffers" if 0 < way.toll < _LAST_RESORT else ""
            )
            time = time_text(way.seconds) if way.seconds < inf else "unknown"
            parts.append(f"{name} {time}{' (timed)' if way.times else ''}{moving}")
    return f"accelerators: {', '.join(parts)}"


def _prepare(contest: Contest, work: Any) -> None:
    """Have a helper compile for the way that is wanted, while launches go on elsewhere."""
    way, contest.wanted = contest.wanted, None
    if way is not None and not way.preparing:
        steps, way.preparing = _steps(way, work), True
        tasks.issuers.submit(partial(_rehearse, contest, way, steps))


def _steps(way: Way, work: Any) -> list[Any]:
    """What gets a way ready. There is nothing if it cannot run the work."""
    try:
        if way.engine is not None:
            jobs = work.offer(way.engine, True)
        else:
            jobs = [job for split in work.splits(way.cuts, True) for job in split.jobs]
        return [forecast.rehearsal(job) for job in jobs]
    except (HetmemError, ValueError) as error:
        if is_interrupt(error):
            raise
        return []


def _rehearse(contest: Contest, way: Way, steps: list[Any]) -> None:
    """A way that fails here is left out, and so the program is spared the error."""
    try:
        _rehearsals.add(way)
        for step in steps:
            if not STATE.exiting:
                step()
        way.ready = bool(steps)
        if not steps:
            contest.bar(way)
    except Exception as error:
        if is_interrupt(error):
            raise
        contest.bar(way, not isinstance(error, OutOfMemoryError))
    finally:
        _rehearsals.discard(way)
        way.preparing = False
