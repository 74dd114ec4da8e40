"""A graph on a queue over several accelerators. It runs on one, or its stages are split."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from hetmem._errors import UnsupportedError
from hetmem._execute.engine import Engine
from hetmem._execute.graphs import Run, Runner, Schedule, Work, with_lifetimes
from hetmem._execute.launch import Launch
from hetmem._execute.recording import Recording
from hetmem._fleet.launches import Launcher
from hetmem._fleet.splitting import Cuts, Split
from hetmem._locks import gate
from hetmem._memory.operand import Operand
from hetmem._memory.tasks import Backlog, Task
from hetmem._memory.tracker import READS, WRITES
from hetmem._placement.contest import Contest
from hetmem._plan.nodes import Node, Views, is_temporary
from hetmem._plan.stages import Stage

_MOST_FORMS = 64


class _Recorder:
    """A `Recording` whose calls are each checked on the first engine that takes them."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.own = own = Recording(launcher.latest)
        self.temporary, self.follow, self.calls = own.temporary, own.follow, own.calls

    def launch(self, extent: Any, kernel: Any, args: Any, named: Any, *options: Any) -> None:
        record = partial(self.own.launch, extent, kernel, args, named, *options)
        self._record(record, [*args, *named.values()])

    def copy(self, src: Any, dst: Any) -> None:
        self._record(partial(self.own.copy, src, dst), [src, dst])

    def fill(self, dst: Any, value: Any) -> None:
        self._record(partial(self.own.fill, dst, value), [dst])

    def _record(self, record: Callable[[], None], args: list[Any]) -> None:
        def attempt(engine: Engine) -> None:
            self.own.engine = engine
            record()

        first = self.own.engine
        try:
            record()
        except (UnsupportedError, ValueError) as error:
            self._launcher.elsewhere(attempt, args, first, error)


class FleetRunner:
    """It has what a `Graph` asks of a `Runner`."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.recording = _Recorder(launcher)
        self._version = -1

    def _refresh(self) -> None:
        own = self.recording.own
        own.refresh()
        if self._version != own.version:
            self._runners: dict[Engine, Runner] = {}
            self._divided: dict[Engine, Schedule] = {}
            views = Views(own.calls)
            self.operands, self.modes = _uses(own.calls, views)
            self._form, self._version = views.key, own.version
            self.blocking = any(operand.storage is None for operand in self.operands)

    def runner(self, engine: Engine) -> Runner:
        """With all the calls as one engine has them. Raises if it cannot run one."""
        if engine not in self._runners:
            runner, own = Runner(engine, self.launcher.backlog), self.recording.own
            runner.recording.temporaries = own.temporaries
            for node in own.calls:
                runner.recording.adopt(node)
            self._runners[engine] = runner
        return self._runners[engine]

    def divided(self, engine: Engine) -> list[Work]:
        """Its stages if each is to be cut by rows, whether or not its data would fit whole."""
        known = self._divided.get(engine)
        if known is None or known.room != engine.room:
            known = self._divided[engine] = Schedule(
                self.runner(engine).recording, engine.room, True
            )
        return known.works

    def _contest(self, work: _GraphRun) -> Contest | None:
        """None if no one engine can run all the calls."""
        fleet, key = self.launcher.fleet, self.launcher.key_of(self.operands, self.modes)
        contest: Contest | None = fleet.graphs.get((self._form, key))
        if contest is None:
            try:
                contest = fleet.contest(work.offer, {}, 1.0, True)
            except (UnsupportedError, ValueError):
                if len({node.engine for node in self.recording.calls}) > 1:
                    return None
                raise
            known = fleet.graphs if len(fleet.graphs) < _MOST_FORMS else {}
            calls = [self.runner(way.engine).recording.calls for way in contest.singles]
            forms = [self._form, *(Views(each).key for each in calls)]
            fleet.graphs = known | {(form, key): contest for form in forms}
        return contest

    def run(self, after: Any, show: Any) -> Task:
        with gate():
            self._refresh()
            work = _GraphRun(self, show)
            contest = self._contest(work)
            if contest is not None:
                uses = self.operands, self.modes
                return self.launcher.run(contest, work, *uses, 1.0, self.blocking, after)
            own = self.recording.own
            works = [Work(Stage([k], None), node, [node]) for k, node in enumerate(own.calls)]
            runner = Runner(own.engine, self.launcher.backlog)
            return runner.run_works(with_lifetimes(works, own), after, show, _at_its_engine)

    def explain(self, explain: Callable[[Schedule, str], str]) -> str:
        with gate():
            self._refresh()
            contest = self._contest(_GraphRun(self, None))
        if contest is None:
            return "no one accelerator can run all of this graph's calls, so each runs alone"
        ways = sorted(contest.singles, key=lambda way: (way is not contest.latest, way.doubt))
        plans = [explain(self.runner(way.engine).schedule(), way.engine.id) for way in ways]
        return "\n\nOr else: ".join(plans)


class _GraphRun:
    """One run of a graph, as a `Dispatcher`'s work."""

    def __init__(self, graph: FleetRunner, show: Any) -> None:
        self._graph, self._show = graph, show
        self._run: Run | None = None
        self.started_splits: list[Split] = []

    def offer(self, engine: Engine, to_keep: bool = False) -> list[Launch]:
        nodes = [work.node for work in self._graph.runner(engine).schedule().works]
        return [_job(engine, node) for node in nodes if node.recipe and not node.transfer]

    def start(self, engine: Engine, backlog: Backlog, after: Any, why: str) -> Task:
        runner = self._graph.runner(engine)
        return runner.run_works(runner.schedule().works, after, self._show, self._note)

    def _note(self, run: Run, _: Work) -> bool:
        self._run = run
        return False

    def _stages(self, cuts: Cuts) -> dict[Work, dict[Engine, Work]]:
        """The first engine's stages that may be split, with each engine's like."""
        plans = {engine: self._graph.divided(engine) for engine, _ in cuts}
        members = [[work.stage.members for work in works] for works in plans.values()]
        if members.count(members[0]) < len(members):
            return {}
        stages = (dict(zip(plans, each, strict=True)) for each in zip(*plans.values(), strict=True))
        return {
            next(iter(stage.values())): stage
            for stage in stages
            if all(work.node.recipe and not work.node.transfer for work in stage.values())
        }

    def splits(self, cuts: Cuts, to_keep: bool = False) -> list[Split]:
        return [
            Split(lambda engine, stage=stage: _job(engine, stage[engine].node), cuts)  # type: ignore[misc]
            for stage in self._stages(cuts).values()
        ]

    def start_split(self, cuts: Cuts, backlog: Backlog, after: Any, why: str) -> Task:
        stages, (lead, _) = self._stages(cuts), cuts[0]

        def divide(run: Run, work: Work) -> bool:
            self._run = run
            if work not in stages:
                return False
            try:
                split = Split(partial(_real_job, run, stages[work]), cuts)
            finally:
                run.engine = lead
            if split.jobs:
                run.wrote = True
                run.add(split.submit(backlog, after, why))
                self.started_splits.append(split)
            return bool(split.jobs)

        if not stages:
            raise UnsupportedError("this graph cannot be split")
        works = self._graph.divided(lead)
        return self._graph.runner(lead).run_works(works, after, self._show, divide)

    def has_written(self) -> bool:
        return self._run is not None and (bool(self._run.tasks) or self._run.has_written())


def _job(engine: Engine, node: Node) -> Launch:
    return Launch(engine, node.recipe, node.frame, node.arrays)


def _real_job(run: Run, stage: dict[Engine, Work], engine: Engine) -> Launch:
    run.engine = engine
    return run.launch_of(stage[engine].node, stage[engine].has_temporaries)


def _at_its_engine(run: Run, work: Work) -> bool:
    run.engine = work.node.engine
    return False


def _uses(calls: list[Node], views: Views) -> tuple[list[Operand], list[int]]:
    """The graph's arrays but for its temporaries, and how the whole graph uses each."""
    modes: dict[int, int] = {}
    for node, numbers in zip(calls, views.of_calls, strict=True):
        for number, mode in zip(numbers, node.modes, strict=True):
            if not is_temporary(views.operands[number]):
                modes[number] = modes.get(number, mode & READS) | mode & WRITES
    return [views.operands[number] for number in modes], list(modes.values())
