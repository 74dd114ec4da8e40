"""Running a launch as shares of its rows, each on another accelerator, side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hetmem._errors import AccessError, DeviceError, HetmemError, OutOfMemoryError, is_interrupt
from hetmem._execute import host, residency
from hetmem._execute.arrays import plain
from hetmem._execute.engine import Engine
from hetmem._execute.executor import PATIENCE, Operation, failure_of, submit
from hetmem._execute.graphs import Spoil
from hetmem._execute.launch import Launch
from hetmem._memory.layout import as_ndarray
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.tasks import Backlog, Task
from hetmem._memory.tracker import READS, WRITES
from hetmem._plan import shares

Cuts = Sequence[tuple[Engine, float]]
"""Each engine, with the share of the rows at which its part ends."""

_ALIGNED_ROWS = 1024
_AT_ONCE = 5e-5
_LAG = 0.04


class Share(Launch):
    ended: float = 0.0
    """When it was seen to have ended."""

    def finish(self) -> None:
        super().finish()
        self.ended = self.ended or perf_counter()
        if self.handed_on:
            host.set_aside(0)


class _Gather(Operation):
    """Ends once all the shares have, and combines their partial results on the host."""

    def __init__(self, split: Split) -> None:
        super().__init__([target for target, _, _ in split.totals], [])
        self.modes = [READS | WRITES] * len(self.operands)
        self.sources = list(split.jobs)
        self._totals = split.totals

    def enter(self) -> bool:
        self.waits_first = False  # the shares have begun, so their failure must leave its mark
        return super().enter()

    def run(self) -> None:
        if self._totals:
            self.wait_for_inputs()
            residency.untangle(self)
        for target, _, _ in self._totals:
            residency.fetch(self, target, "the shares' partial results are combined")
        for target, combiner, partials in self._totals:
            self.wrote, total = True, as_ndarray(target.layout)
            with np.errstate(all="ignore"):
                for each in partials:
                    combiner(total, each, out=total)
            residency.note_write(target, None)

    def finish(self) -> None:
        super().finish()
        self._totals = []


class Split:
    """One launch's shares. If there are fewer than two `jobs`, it cannot be split so."""

    def __init__(self, offer: Callable[[Engine], Launch], cuts: Cuts) -> None:
        """`offer` gives the whole launch as each engine would run it."""
        self.jobs: list[Share] = []
        self._began = 0.0
        self.totals: list[tuple[Operand, np.ufunc, list[Any]]] = []
        wholes = [offer(engine) for engine, _ in cuts]
        self._whole = whole = wholes[0]
        reduced = [shares.reduced_slots(each.recipe, each.frame) for each in wholes]
        alike = all(_layout(each) == _layout(whole) for each in wholes)
        if reduced[0] is None or reduced.count(reduced[0]) < len(reduced) or not alike:
            return
        totals = {k: (whole.operands[k], each, list[Any]()) for k, each in reduced[0].items()}
        total, step = whole.frame.extent[0], (whole.recipe.kernel.group or (1,))[0]
        step *= _ALIGNED_ROWS if total >= 64 * _ALIGNED_ROWS * step else 1
        first, jobs = 0, []
        for each, (_, end) in zip(wholes, cuts, strict=True):
            stop = total if end >= 1 else min(round(total * end / step) * step, total)
            if stop > first:
                jobs.append(_share(each, first, stop - first, totals))
                first = stop
        if len(jobs) > 1 and all(jobs):
            self.jobs, self.totals = [job for job in jobs if job], list(totals.values())

    def seconds(self, earlier: float) -> list[float]:
        """What each share took. One that was seen only once another had ended is taken to have
        ended `earlier`, as a ratio."""
        ends = [job.ended for job in self.jobs]
        lag = max(_AT_ONCE, _LAG * (max(ends) - self._began))
        hidden = [any(0 < end - other < lag for other in ends) for end in ends]
        return [
            (e - self._began) * (earlier if h else 1) for e, h in zip(ends, hidden, strict=True)
        ]

    def submit(self, backlog: Backlog, after: Any, why: str) -> Task:
        """The host's own share comes last, since it may keep this thread."""
        blocking, jobs = self._whole.recipe.blocking, sorted(self.jobs, key=_is_on_the_host)
        ahead = [*(after or ()), *([backlog.last] if backlog.in_order and backlog.last else [])]
        for job in jobs:
            job.exact, job.why = True, why
            job.vet()
        gather, own = _Gather(self), Backlog(False)
        gather.blocking, self._began = blocking, perf_counter()
        jobs[-1].blocking = blocking and _is_on_the_host(jobs[-1])
        try:
            for job in jobs:
                with LOCK:  # so that none ends before its core is set aside
                    host.set_aside(sum([each.handed_on and not each.done for each in jobs]))
                _submit(job, own, ahead or None)
                job.poll()
            for job in jobs:
                job.poll()
            submit(gather, backlog, list(jobs))
        except BaseException as error:
            self._abandon(gather, backlog, error)
            raise
        finally:
            for job in jobs:
                if job.shares and blocking:
                    job.engine.pool.collect()  # the driver is to let go of the user's arrays
        return gather

    def _abandon(self, gather: _Gather, backlog: Backlog, error: BaseException) -> None:
        """Rows that were written, beside rows that were not, must not pass for a result."""
        begun: list[Task] = [job for job in self.jobs if job.entered]
        if not begun or STATE.exiting or STATE.forked or (gather.entered and not gather.blocking):
            return
        for job in self.jobs:
            job.progress = None if job.done else _stop
        whole = self._whole
        pairs = zip(whole.operands, whole.modes, strict=True)
        written = [operand for operand, mode in pairs if mode & WRITES and operand.nbytes]
        kept = [each for each in written if each.storage is None or not each.storage.closed]
        spoil = Spoil(kept, failure_of(error, True))
        # The caller's plain arrays are free again only once no share can write them.
        spoil.blocking, spoil.reads_spoilt, spoil.patience = gather.blocking, True, PATIENCE
        try:
            submit(spoil, backlog, begun)
        except HetmemError:
            return


def _submit(job: Share, backlog: Backlog, after: Any) -> None:
    try:
        submit(job, backlog, after)
    except (DeviceError, OutOfMemoryError) as error:
        if job.entered and job.failed_source() is None and not is_interrupt(error):
            job.engine.note_failure(type(error))
        raise


def _is_on_the_host(job: Share) -> bool:
    return bool(job.engine.info.type == "cpu")


def _stop(_: float) -> None:
    """A share that streams is told this between its chunks."""
    raise AccessError("the launch was cut short, as another share of it failed or was interrupted")


def _layout(job: Launch) -> object:
    """Equal for two engines' launches if the same cuts divide both in the same way."""
    pairs = zip(job.recipe.slots, job.frame.windows, job.operands, strict=True)
    arrays = [(w or s.window, o.shape, s.fixed or o.address) for s, w, o in pairs]
    return job.frame.extent, arrays


def _share(
    whole: Launch, first: int, count: int, totals: Mapping[int, tuple[Operand, np.ufunc, list[Any]]]
) -> Share | None:
    arrays, partials = list(whole.arrays or ()), {}
    for k, (target, combiner, found) in totals.items():
        found.append(array := shares.partial_result(target, combiner))
        arrays.append(array)
        partials[k] = plain(array)
    engine = whole.engine
    made = shares.share_of(whole.recipe, whole.frame, first, count, partials, engine.profile)
    return None if made is None else Share(engine, made[0], made[1], arrays)
