"""Finding the plan of a graph, and submitting its stages."""

from __future__ import annotations

from typing import Any, Final

from hetmem._errors import AccessError, HetmemError, OutOfMemoryError, UnsupportedError
from hetmem._execute import copying, executor, lifetime
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, Operation, submit
from hetmem._execute.launch import Launch
from hetmem._execute.recording import Recording, node_of
from hetmem._execute.submit import Given, call_again, given, prepare, remember, start
from hetmem._locks import gate
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.storage import Storage
from hetmem._memory.tasks import Backlog, Task
from hetmem._memory.timeline import Failure
from hetmem._memory.tracker import WRITES
from hetmem._placement.facts import SCRATCH
from hetmem._plan.flow import Flow, Use, together
from hetmem._plan.fusing import Group, fuse
from hetmem._plan.nodes import Node, Views, is_temporary
from hetmem._plan.stages import Planner, Stage

_MOST_PLANS: Final = 64
_MOST_WAYS: Final = 4


class _Plan:
    """What the graphs of one form share."""

    def __init__(self, groups: list[Any]) -> None:
        self.groups = groups
        self.members: list[list[int]] = [list(group.members) for group in groups]
        self.stages: dict[object, list[Any]] = {}
        """By the room on the device, and the recipes of the fused kernels."""


class Work:
    """A stage, with one graph's arrays. `node` does what `calls` would do one by one."""

    latest: Launch | None = None
    """Its last run, if it is a chain with temporaries in scratch memory."""

    def __init__(self, stage: Any, node: Node, calls: list[Node]) -> None:
        self.stage = stage
        self.node = node
        self.calls = calls
        self.has_temporaries = _has_temporaries(node)
        self.frees: list[Storage] = []
        """The temporaries that no later stage uses."""
        chain = stage.recipe
        self.has_scratch = chain is not None and any(s.fixed is SCRATCH for s in chain.slots)


class Schedule:
    """The plan for a recording as it is now, and for so much room.

    One that is `divided` has stages that can be split by rows among several devices.
    """

    def __init__(self, recording: Recording, room: int, divided: bool = False) -> None:
        self.version, self.room, self._divided = recording.version, room, divided
        engine, calls = recording.engine, list(recording.calls)
        views = Views(calls)
        plan: _Plan | None = engine.graphs.get(views.key)
        if plan is None:
            _keep(engine.graphs, views.key, plan := _Plan(_fused(calls, views)), _MOST_PLANS)
        self.groups = plan.groups
        self.kernels: list[Node] = []
        """The node of each group."""
        key: list[object] = [room, engine.calibrated, divided]
        for members, group in zip(plan.members, plan.groups, strict=True):
            node = calls[members[0]] if len(members) == 1 else _kernel(recording, group, calls)
            self.kernels.append(node)
            if len(members) > 1:
                key.append((node.recipe, node.frame.windows))
        stages = plan.stages.get(tuple(key))
        if stages is None:
            _keep(plan.stages, tuple(key), stages := self._stages(engine, calls, views), _MOST_WAYS)
        self.works: list[Work] = []
        for stage in stages:
            nodes = [self.kernels[k] for k in stage.members]
            node = nodes[0] if stage.recipe is None else _chained(stage, nodes, views)
            own = [calls[n] for k in stage.members for n in plan.members[k]]
            self.works.append(Work(stage, node, own))
        with_lifetimes(self.works, recording)

    def _stages(self, engine: Engine, calls: list[Node], views: Views) -> list[Any]:
        if CHECKED:
            return [Stage([k], "checked mode runs each call alone") for k in range(len(calls))]
        flow = Flow(views.operands)
        single, uses = _uses(flow, calls, views), []
        for group, node in zip(self.groups, self.kernels, strict=True):
            # With its registers, since its calls may yet have to run one by one.
            every = together(group.members, single)
            uses.append(Use(group.views, node.modes, every.touched, every.changed))

        def cache(form: object, make: Any) -> Any:
            known = engine.chains.recipes.get(form)
            if not known:
                known = [make()]
                remember(engine, engine.chains, form, known[0])
            return known[0]

        planner = Planner(self.kernels, uses, flow, engine.target, engine.profile, self.room)
        return planner.stages(cache, self._divided)


def with_lifetimes(works: list[Work], recording: Recording) -> list[Work]:
    """Have each temporary freed by its last stage."""
    if recording.temporaries:
        last = {o.storage: work for work in works for node in work.calls for o in node.operands}
        for named in recording.temporaries:
            if named in last:
                last[named].frees.append(named)
    return works


def _keep(cache: dict[object, Any], key: object, value: object, most: int) -> None:
    with LOCK:
        if len(cache) >= most:
            del cache[next(iter(cache))]
        cache[key] = value


def _uses(flow: Any, calls: list[Node], views: Views) -> list[Any]:
    return [flow.use(node, own) for node, own in zip(calls, views.of_calls, strict=True)]


def _fused(calls: list[Node], views: Views) -> list[Any]:
    if CHECKED:
        return [Group([k]) for k in range(len(calls))]
    flow = Flow(views.operands)
    return fuse(calls, _uses(flow, calls, views), flow)


def _kernel(recording: Recording, group: Any, calls: list[Node]) -> Node:
    first: Node = calls[group.members[0]]
    args, extent, placement = given(group.values(calls)), first.frame.extent, first.placement
    own = recording.temporaries
    job = prepare(recording.engine, extent, group.form, args, None, placement, own)
    node = node_of(job, group.form, placement)
    node.arrays = _owners([calls[k] for k in group.members])
    return node


def _chained(stage: Any, nodes: list[Node], views: Views) -> Node:
    recipe = stage.recipe
    operands: list[Operand] = []
    for area, slot in zip(stage.areas, recipe.slots, strict=True):
        operands.append(area.operand(views.operands, slot.fixed is not None))
    node = Node(operands, recipe.modes)
    node.recipe, node.arrays = recipe, _owners(nodes)
    node.frame = recipe.frame(stage.extent, [*operands, *[each.frame for each in nodes]])
    return node


def _owners(nodes: list[Node]) -> list[Any] | None:
    return [owner for node in nodes for owner in node.arrays or ()] or None


def _has_temporaries(node: Node) -> bool:
    return any(is_temporary(operand) for operand in node.operands)


class _Join(Operation):
    """Ends once all the stages have, and with the failure of any."""

    def __init__(self, stages: list[Task]) -> None:
        super().__init__([], [])
        self.reads_spoilt, self.sources = True, stages


class Spoil(Operation):
    """Marks the outputs of work that never ran as failed."""

    def __init__(self, operands: list[Operand], failure: Failure) -> None:
        super().__init__(operands, [WRITES] * len(operands))
        self._failure = failure

    def run(self) -> None:
        self.failure = self._failure


class Run:
    """One run. It gives memory to the temporaries that outlive a stage, from their first use."""

    job: Launch | None = None
    """The latest launch."""
    wrote: bool = False
    """Whether work that others submitted for it may have begun."""

    def __init__(self, engine: Engine, backlog: Backlog, after: Any, progress: Any) -> None:
        self.engine, self.backlog, self.after, self.progress = engine, backlog, after, progress
        self.tasks: list[Task] = []
        self.made: dict[Storage, Storage] = {}
        self._lease: set[None] | None = None

    def submit(self, work: Work) -> None:
        self.job = None
        if work.has_scratch:
            self.engine.pool.collect()  # so that it gets the last run's blocks, and its bindings
        try:
            job = self._submit(work.node, work.has_temporaries, work.latest)
            work.latest = job if work.has_scratch else None
            return
        except (OutOfMemoryError, UnsupportedError, AccessError):
            if len(work.calls) == 1 or self.has_written():
                raise
        for node in work.calls:  # what cannot be placed together may yet be placed apart
            self._submit(node, _has_temporaries(node), None)

    def has_written(self) -> bool:
        job = self.job
        return self.wrote or (job is not None and (job.wrote or job.recipe.fault is not None))

    def _submit(self, node: Node, has_temporaries: bool, latest: Launch | None) -> Launch | None:
        try:
            if node.transfer is not None:
                self.add(self._transfer(node))
            elif node.recipe.stale:
                self.add(self._with_snapshots(node))
            else:
                job = self.job = self.launch_of(node, has_temporaries)
                self._start(job, latest)
                return job
        finally:
            if node.log is not None:
                print(node.form.printed(len(node.frame.extent), *node.log), end="", flush=True)
        return None

    def _transfer(self, node: Node) -> Task:
        source, target = given(self._all_real(node.transfer))
        if isinstance(source, Given):
            return copying.copy(self.engine, self.backlog, source, target, self.after)
        return copying.fill(self.engine, self.backlog, target, source, self.after)

    def _with_snapshots(self, node: Node) -> Task:
        values, group = self._all_real(node.frame.values), node.recipe.kernel.group
        described = (node.frame.extent, node.form, values, group, node.placement, node.arrays)
        return call_again(self.engine, self.backlog, described, self.after)

    def launch_of(self, node: Node, has_temporaries: bool) -> Launch:
        recipe, frame = node.recipe, node.frame
        if has_temporaries and node.form is None:
            frame = recipe.frame(frame.extent, self._all_real(frame.values))
        elif has_temporaries:
            args, group = given(self._all_real(frame.values)), recipe.kernel.group
            job = prepare(self.engine, frame.extent, node.form, args, group, node.placement, ())
            recipe, frame = job.recipe, job.frame
        return Launch(self.engine, recipe, frame, node.arrays)

    def _start(self, job: Launch, latest: Launch | None) -> None:
        after, recipe = self.after, job.recipe
        if latest is not None and latest.issued and (sites := latest.sites) is not None:
            # Or a loop that never waits would take more memory at each run.
            scratch = zip(sites, recipe.slots, strict=True)
            job.inherited = [site if slot.fixed is SCRATCH else None for site, slot in scratch]
            after = [*(after or ()), latest]
        job.progress, job.blocking = self.progress, self.progress is not None
        self.tasks.append(start(job, self.backlog, after))

    def _all_real(self, values: Any) -> list[Any]:
        return [self._real(value) for value in values]

    def add(self, task: Task) -> None:
        self.tasks.append(task)
        if self.progress is not None:
            task.wait()

    def _real(self, value: Any) -> Any:
        if not isinstance(value, Operand) or value.storage is None or not is_temporary(value):
            return value
        named = value.storage
        if named not in self.made:
            self._lease = set() if self._lease is None else self._lease
            self.made[named] = lifetime.new_output(self.engine, named.shape, named.dtype)
            lifetime.open_storage(self.made[named], self._lease)
        storage = self.made[named]
        address = value.address - named.address + storage.address
        return Operand(address, value.shape, value.strides, value.dtype, storage)

    def release(self, temporaries: list[Storage]) -> None:
        for named in temporaries:
            lifetime.close(self.made.pop(named, None))

    def abandon(self, works: list[Work], error: BaseException) -> None:
        """Earlier stages have changed their outputs, so those of these must not pass for right."""
        outputs: dict[object, Operand] = {}
        for node in [node for work in works for node in work.calls]:
            for operand, mode in zip(node.operands, node.modes, strict=True):
                if mode & WRITES and operand.storage is not None and not operand.storage.closed:
                    outputs[operand.key] = operand
        if outputs and not STATE.exiting and not STATE.forked:
            try:  # noqa: SIM105 - mypyc compiles this
                submit(
                    Spoil(list(outputs.values()), executor.failure_of(error, True)), self.backlog
                )
            except HetmemError:
                pass


class Runner:
    def __init__(self, engine: Engine, backlog: Backlog) -> None:
        self.engine, self._backlog = engine, backlog
        self.recording = Recording(engine)
        self._schedule: Schedule | None = None

    def schedule(self) -> Schedule:
        recording, known, room = self.recording, self._schedule, self.engine.room
        recording.refresh()
        if known is None or known.version != recording.version or known.room != room:
            known = self._schedule = Schedule(recording, room)
        return known

    def run(self, after: Any, show: Any) -> Task:
        """`show`, if given, is told what share of the stages is done."""
        with gate():
            return self.run_works(self.schedule().works, after, show, None)

    def run_works(self, works: list[Work], after: Any, show: Any, steer: Any) -> Task:
        """`steer(run, work)`, if given, comes before each stage. It may submit that itself."""
        run, number = Run(self.engine, self._backlog, after, None), 0
        try:
            for work in works:
                run.progress = show and _Share(show, number, len(works))
                if steer is None or not steer(run, work):
                    run.submit(work)
                number += 1
                if run.made:
                    run.release(work.frees)
                if show is not None:
                    show(number / len(works))
        except BaseException as error:
            if run.tasks or run.has_written():
                run.abandon(works[number:], error)
            run.release(list(run.made))
            raise
        if len(run.tasks) == 1:
            return run.tasks[0]
        job = _Join(run.tasks)
        submit(job, self._backlog, [*run.tasks, *(after or ())])
        return job


class _Share:
    """Turns the share of one stage that is done into that of all."""

    def __init__(self, show: Any, before: int, count: int) -> None:
        self._show, self._before, self._count = show, before, count

    def __call__(self, share: float) -> None:
        self._show((self._before + share) / self._count)
