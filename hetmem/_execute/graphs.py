"""Finding the plan of a graph, and submitting its stages."""

from __future__ import annotations

from typing import Any, Final

from hetmem._errors import AccessError, HetmemError, OutOfMemoryError, UnsupportedError
from hetmem._execute import copying, executor, lifetime
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, Operation, submit
from hetmem._execute.launch import Launch
from hetmem._execute.recording import Recording, node_of
from hetmem._execute.submit import Given, given, prepare, remember, start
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

_MOST_PLANS: Final = 128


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
    """The plan for a recording as it is now, and for so much room."""

    def __init__(self, recording: Recording, room: int) -> None:
        self.version, self.room = recording.version, room
        engine, calls = recording.engine, list(recording.calls)
        views = Views(calls)
        self.groups: list[Any] = engine.graphs.get(views.key) or _keep(
            engine, views.key, _fused(calls, views)
        )
        self.kernels = [_kernel(recording, group, calls) for group in self.groups]
        """The node of each group."""
        fused = [(n.recipe, n.frame.windows) for n in self.kernels if n.frame is not None]
        key = (views.key, room, engine.calibrated, *fused)
        stages = engine.graphs.get(key) or _keep(engine, key, self._stages(engine, calls, views))
        self.works: list[Work] = []
        for stage in stages:
            nodes = [self.kernels[k] for k in stage.members]
            node = nodes[0] if stage.recipe is None else _chained(stage, nodes, views)
            own = [calls[call] for k in stage.members for call in self.groups[k].members]
            self.works.append(Work(stage, node, own))
        if recording.temporaries:
            last = {o.storage: w for w in self.works for call in w.calls for o in call.operands}
            for named in recording.temporaries:
                if named in last:
                    last[named].frees.append(named)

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
        return planner.stages(cache)


def _keep(engine: Engine, key: object, plan: list[Any]) -> list[Any]:
    with LOCK:
        if len(engine.graphs) >= _MOST_PLANS:
            del engine.graphs[next(iter(engine.graphs))]
        engine.graphs[key] = plan
    return plan


def _uses(flow: Any, calls: list[Node], views: Views) -> list[Any]:
    return [flow.use(node, own) for node, own in zip(calls, views.of_calls, strict=True)]


def _fused(calls: list[Node], views: Views) -> list[Any]:
    if CHECKED:
        return [Group([k]) for k in range(len(calls))]
    flow = Flow(views.operands)
    return fuse(calls, _uses(flow, calls, views), flow)


def _kernel(recording: Recording, group: Any, calls: list[Node]) -> Node:
    first: Node = calls[group.members[0]]
    if group.form is None:
        return first
    args, extent, placement = given(group.values(calls)), first.frame.extent, first.placement
    job = prepare(
        recording.engine, extent, group.form, None, args, None, placement, recording.temporaries
    )
    assert job is not None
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


class _Spoil(Operation):
    """Marks the outputs of work that never ran as failed."""

    def __init__(self, operands: list[Operand], failure: Failure) -> None:
        super().__init__(operands, [WRITES] * len(operands))
        self._failure = failure

    def run(self) -> None:
        self.failure = self._failure


class _Run:
    """One run. It gives memory to the temporaries that outlive a stage, from their first use."""

    job: Launch | None = None
    """The latest launch."""

    def __init__(self, engine: Engine, backlog: Backlog, after: Any, progress: Any) -> None:
        self.engine, self.backlog, self.after, self.progress = engine, backlog, after, progress
        self.tasks: list[Task] = []
        self.made: dict[Storage, Storage] = {}
        self._lease: set[None] | None = None

    def submit(self, work: Work) -> None:
        self.job = None
        try:
            self._submit(work.node, work.has_temporaries, work.latest)
            work.latest = self.job if work.has_scratch else None
            return
        except (OutOfMemoryError, UnsupportedError, AccessError):
            if len(work.calls) == 1 or self.has_written():
                raise
        for node in work.calls:  # what cannot be placed together may yet be placed apart
            self._submit(node, _has_temporaries(node), None)

    def has_written(self) -> bool:
        job = self.job
        return job is not None and (job.wrote or job.recipe.fault is not None)

    def _submit(self, node: Node, has_temporaries: bool, latest: Launch | None) -> None:
        engine, backlog, after, frame = self.engine, self.backlog, self.after, node.frame
        if node.transfer is not None:
            source, target = given([self._real(value) for value in node.transfer])
            if isinstance(source, Given):
                self._add(copying.copy(engine, backlog, source, target, after))
            else:
                self._add(copying.fill(engine, backlog, target, source, after))
            return
        job: Launch | None
        if not has_temporaries:
            job = Launch(engine, node.recipe, frame, node.arrays)
        elif node.form is None:
            frame = node.recipe.frame(frame.extent, [self._real(value) for value in frame.values])
            job = Launch(engine, node.recipe, frame, node.arrays)
        else:
            args, group = given([self._real(v) for v in frame.values]), node.recipe.kernel.group
            job = prepare(engine, frame.extent, node.form, None, args, group, node.placement, None)
            assert job is not None
            job.arrays = node.arrays
        self.job = job
        if latest is not None and latest.issued and (sites := latest.sites) is not None:
            # Or a loop that never waits would take more memory at each run.
            scratch = zip(sites, node.recipe.slots, strict=True)
            job.inherited = [site if slot.fixed is SCRATCH else None for site, slot in scratch]
            after = [*(after or ()), latest]
        if self.progress is not None:
            job.progress, job.blocking = self.progress, True
        try:
            self._add(start(job, node.form, node.placement, backlog, after))
        finally:
            if node.log is not None:
                print(node.form.printed(len(frame.extent), *node.log), end="", flush=True)

    def _add(self, task: Task) -> None:
        self.tasks.append(task)
        if self.progress is not None:
            task.wait()

    def _real(self, value: Any) -> Any:
        if not isinstance(value, Operand) or value.storage is None or not is_temporary(value):
            return value
        named = value.storage
        if named not in self.made:
            self._lease = set() if self._lease is None else self._lease
            self.made[named] = lifetime.new_storage(named.shape, named.dtype, "follows")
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
                    _Spoil(list(outputs.values()), executor.failure_of(error, True)), self.backlog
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
            works = self.schedule().works
            run, number = _Run(self.engine, self._backlog, after, None), 0
            try:
                for work in works:
                    run.progress = show and _Share(show, number, len(works))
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
