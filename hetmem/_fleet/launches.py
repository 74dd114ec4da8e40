"""The launches, copies and fills of a queue over several accelerators."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from hetmem._errors import UnsupportedError, is_interrupt
from hetmem._execute.arrays import operand_of
from hetmem._execute.engine import Engine
from hetmem._execute.host_arrays import is_on_a_device
from hetmem._execute.launch import Launch
from hetmem._execute.submit import call, call_again, given, prepare, start
from hetmem._fleet.dispatch import Dispatcher
from hetmem._fleet.splitting import Split
from hetmem._memory.operand import Operand
from hetmem._memory.tasks import Backlog, Task
from hetmem._memory.timeline import Failure
from hetmem._placement.contest import Contest
from hetmem._plan.shares import reduced_slots


class Call:
    """A checked call, which any engine can be asked for."""

    started_splits: Any = None
    _jobs: dict[Engine, Launch] | None = None
    _started: list[Launch] | None = None
    _split: Any = None
    _cuts: Any = None

    def __init__(self, job: Launch, form: Any, args: Any, group: object, placement: object) -> None:
        self._job, self._frame, self._arrays = job, job.frame, job.arrays
        self._form, self._args, self._group, self._placement = form, args, group, placement

    def on(self, engine: Engine) -> Launch:
        if engine is self._job.engine and self._started is None:
            return self._job
        self._jobs = self._jobs or {}
        if engine not in self._jobs:
            self._jobs[engine] = self._anew(engine)
        return self._jobs[engine]

    def _anew(self, engine: Engine) -> Launch:
        """Another library's array is described for one engine. Nothing else is converted twice."""
        foreign, frame = self._job.recipe.foreign, self._frame
        args = self._args if foreign else given(frame.values)
        job = prepare(engine, frame.extent, self._form, args, self._group, self._placement, ())
        job.arrays = job.arrays if foreign else self._arrays
        return job

    def offer(self, engine: Engine, to_keep: bool = False) -> list[Launch]:
        return [self._anew(engine) if to_keep else self.on(engine)]

    def start(self, engine: Engine, backlog: Backlog, after: Any, why: str) -> Task:
        job = self.on(engine)
        self._started, self._jobs, job.why = [job], None, why
        if not job.recipe.stale and not job.recipe.empty:
            return start(job, backlog, after)
        frame, options = job.frame, (self._group, self._placement)
        described = (frame.extent, self._form, frame.values, *options, job.arrays)
        return call_again(engine, backlog, described, after)

    def splits(self, cuts: Any, to_keep: bool = False) -> list[Any]:
        if to_keep:
            return [Split(self.on, cuts)]
        if cuts is not self._cuts:
            self._split, self._cuts = Split(self.on, cuts), cuts
        return [self._split]

    def start_split(self, cuts: Any, backlog: Backlog, after: Any, why: str) -> Task:
        split = self.splits(cuts)[0]
        if not split.jobs:
            raise UnsupportedError("this launch cannot be split")
        self._started, self._jobs, self.started_splits = split.jobs, None, [split]
        task: Task = split.submit(backlog, after, why)
        return task

    def has_failed_itself(self) -> bool:
        """Not if it only passed on the error of the work whose output it reads."""
        return any(job.entered for job in self._started or [])

    def has_written(self) -> bool:
        jobs = self._started or []
        return any(job.wrote or (job.entered and len(jobs) > 1) for job in jobs)


class Launcher(Dispatcher):
    def __init__(self, fleet: Any, backlog: Backlog) -> None:
        super().__init__(fleet, backlog)
        self._all: list[Engine] = list(fleet.all)

    def call(
        self, lengths: Any, form: Any, guessed: Any, args: Any, group: Any, place: Any, after: Any
    ) -> Task | None:
        """As `submit.call`."""
        try:
            job = call(self.latest, None, lengths, form, guessed, args, group, place, None)
        except (UnsupportedError, ValueError) as error:
            check = partial(_check, lengths, form, guessed, args, group, place)
            job = self.elsewhere(check, args, self.latest, error)
        if not isinstance(job, Launch):
            return None
        work, recipe = Call(job, form, args, group, place), job.recipe
        if recipe.empty:
            return work.start(job.engine, self.backlog, after, "")
        operands, modes, items = job.operands, job.modes, 1.0
        for length in lengths:
            items *= length
        key = self.key_of(operands, modes)
        contest: Contest | None = recipe.contests.get(key)
        if contest is None:
            rates = self.fleet.rates.setdefault(form, {})
            splits = reduced_slots(recipe, job.frame) is not None
            contest = self.fleet.contest(work.offer, rates, items, splits)
            assert contest is not None
            for each in [job, *[work.on(way.engine) for way in contest.singles]]:
                each.recipe.remember_contest(key, contest)
        if len(contest.ways) == 1:
            self.latest = contest.ways[0].engine
            return work.start(self.latest, self.backlog, after, "")
        return self.run(contest, work, operands, modes, items, recipe.blocking, after)

    def elsewhere(self, attempt: Any, args: Any, tried: Engine, error: Exception) -> Any:
        """What `attempt` gives for the first engine that takes the arguments, after one has not."""
        if is_interrupt(error):
            raise error
        homes = [each.home for each in _operands(args) if each.home in self._all]
        # To hold an exception here would keep the caller's buffers from closing.
        refusal, mendable = Failure(error), not isinstance(error, UnsupportedError)
        for engine in homes[:1] or self._all:
            try:
                if engine is not tried:
                    return attempt(engine)
            except (UnsupportedError, ValueError) as other:
                if homes or is_interrupt(other):
                    raise other from None
                if not mendable and not isinstance(other, UnsupportedError):
                    refusal, mendable = Failure(other), True
        raise refusal.report() from None

    def engine_for(self, *arrays: Any) -> Engine:
        """For a copy or a fill: the engine that has the first of these that any has."""
        for value in arrays:
            ours = type(value) is np.ndarray or hasattr(value, "__hetmem__")
            if not ours and is_on_a_device(value):
                return self._importer(value)
        return self.holder_of(arrays) or self.latest

    def holder_of(self, arrays: Any) -> Engine | None:
        for operand in _operands(arrays):
            storage = operand.storage
            site = operand.site if storage is None else storage.resident
            for engine in self._all:
                if engine is operand.home or (site is not None and site.pool is engine.pool):
                    return engine
            if storage is not None and storage.wraps and not storage.sites:
                host: Engine = self.fleet.host
                return host
        return None

    def _importer(self, value: Any) -> Engine:
        for engine in self._all:
            try:
                operand_of(value, engine, "")
            except UnsupportedError:
                continue
            return engine
        return self.latest


def _check(
    lengths: Any, form: Any, guessed: Any, args: Any, group: Any, placement: Any, engine: Engine
) -> Task | None:
    return call(engine, None, lengths, form, guessed, args, group, placement, None)


def _operands(args: Any) -> list[Operand]:
    found = [getattr(each, "__hetmem__", None) for each in args]
    return [each for each in found if isinstance(each, Operand)]
