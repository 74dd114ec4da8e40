"""Carrying a launch through scratch memory, a chunk at a time, on streams of its own."""

from __future__ import annotations

from typing import Any, Final

from hetmem._errors import HetmemError
from hetmem._execute import host
from hetmem._execute.engine import Engine
from hetmem._execute.executor import PATIENCE, Operation
from hetmem._execute.mover import bind, evaluate
from hetmem._execute.reports import Report
from hetmem._memory.pool import Site
from hetmem._memory.process import reraise
from hetmem._memory.tasks import Task
from hetmem._placement.tuning import DEPTH
from hetmem._plan.recipe import is_light
from hetmem._plan.records import Commands, Frame, Recipe, Steps

_BYPASS_RING_FROM: Final = 32 << 20
_MOST_KEPT: Final = 256
_copy: Final[Any] = host.copy


class _Turn(Task):
    """One of the chunks in flight: its stream, its scratch blocks, and what is to come out."""

    fence: Any = None
    outward: tuple[Any, ...] = ()
    report: Report | None = None

    def __init__(self, sites: list[Site | None]) -> None:
        self.sites = sites

    def mark(self) -> Any:
        """A bare fence costs less than a numbered one, and nothing else uses this stream."""
        assert self.timeline is not None
        try:
            return self.timeline.stream.fence()
        except Exception as error:
            reraise(error)

    def reach(self, fence: Any, brief: bool) -> None:
        assert self.timeline is not None
        if not brief:
            self.timeline.reach(fence, False)
        try:
            fence.wait()
        except Exception as error:
            reraise(error)


def carry(
    job: Operation,
    engine: Engine,
    recipe: Recipe,
    commands: Commands,
    frame: Frame,
    rows: int,
    reports: list[Report] | None,
) -> None:
    """Run to the end. `reports` is made as long as there are chunks in flight."""
    extent, values, windows = frame.extent, frame.values, frame.windows
    total: int = extent[0]
    chunks = commands.chunks
    count = -(-total // rows)
    depth, pool = min(DEPTH, count), engine.pool
    if recipe.foreign:
        job.start(engine)
        job.follow_others(job.arrays)
        job.sync()
    job.wait_for_inputs()
    job.timeline = None
    if count > 1:
        job.patience = PATIENCE

    steps = frame.steps
    if steps is not None and (steps.commands is not commands or steps.rows != rows):
        steps = None
    scratch = (
        steps.scratch if steps else evaluate(chunks.scratch, extent, values, windows, rows, depth)
    )
    ring_bytes: int = scratch[0]
    areas = scratch[1]
    ring = pool.allocate(ring_bytes, engine.staging) if ring_bytes and engine.staging else None
    turns: list[_Turn] = []
    for turn in range(depth):
        if reports is not None and len(reports) <= turn:
            reports.append(engine.reports.take(recipe.reports))
        report = None if reports is None else reports[turn]
        sites = [*(job.sites or ()), report]
        for k in commands.in_ring:
            sites[k] = ring
        for k in commands.relayed:
            own = not turn or not commands.passing[k].shared
            sites[k] = pool.allocate(areas[k][2], "device") if own else turns[0].sites[k]
        turns.append(_Turn(sites))
        turns[-1].report = report
    job.hold(ring)
    blocks = [ring]
    for task in turns:
        blocks += task.sites
    if steps is None or not steps.are_at(blocks):
        steps = Steps(commands, rows, scratch, blocks)
    for task in turns:
        job.part(task, engine.timelines.borrow())

    copier = engine.copier
    threads, spin = copier.threads, copier.spin
    address = 0 if ring is None else ring.origin
    if ring is None and ring_bytes:
        address = engine.mover.staging(job, ring_bytes)
        steps = Steps(commands, rows, scratch, blocks)  # its chunks have the last run's addresses
    # A copy engine reads from memory faster than from the cores' caches.
    bypass_from = 1 << 20 if commands.relayed else _BYPASS_RING_FROM
    bypass_in = not engine.unified and ring_bytes >= bypass_from
    written = 0
    for k, slot in enumerate(recipe.slots):
        written += job.operands[k].nbytes if slot.writes else 0
    bypass_out = written >= copier.bypass_from
    # An interpreter that faults must not be followed by the download of what it left unwritten.
    careful = not engine.mover.keeps_bound
    in_turn = count > 1 and chunks.in_turn
    brief = not careful and is_light(recipe, count)
    serial = count > 1 and bool(chunks.serial)
    launched: list[Any] = []

    for number in range(count + depth):
        task = turns[number % depth]
        if task.fence is not None:
            if in_turn and not careful:
                task.reach(launched.pop(0), brief)
            task.reach(task.fence, brief)
            if task.timeline is not None and not task.timeline.idle:
                task.sync()  # the mover's staging has fences of its own
            task.fence = task.keep = None
            if task.report is not None and not recipe.prints:  # or what it printed would be lost
                raise_fault(task.report)
            _copy_all(task.outward, threads, bypass_out, spin)
            if job.progress is not None:
                job.progress((number + 1 - depth) / count)
        if number >= count:
            continue
        step: tuple[tuple[Any, ...], Any, Any, Any, tuple[Any, ...]]
        if number < len(steps.launches):
            step, bound = steps.launches[number]
        else:
            place = (address, rows, number % depth, *chunks.place(number, total, rows))
            step = evaluate(chunks.chunk, extent, values, task.sites, windows, areas, *place)
            bound = bind(step[2])
            if not careful and count <= _MOST_KEPT:
                steps.launches.append((step, bound))
        inward, uploads, launch, downloads, task.outward = step
        _copy_all(inward, threads, bypass_in, spin)
        assert task.timeline is not None
        stream = task.timeline.stream
        if serial and number:
            task.call(stream.wait_for, turns[(number - 1) % depth].fence)
        if uploads:
            _transfer(task, engine, uploads)
        if launched and not careful:
            task.call(stream.wait_for, launched[-1])
        if task.report is not None:
            task.report.prepare(task, launch[0][1])
        wrote, before = job.wrote, task.commands
        try:
            job.wrote = True
            task.launch(bound)
        except HetmemError:
            job.wrote = wrote or task.commands > before
            raise
        if task.report is not None:
            task.report.follow(task)
        if careful:
            task.sync()
        elif in_turn:
            launched.append(task.mark())
        if downloads:
            _transfer(task, engine, downloads)
        task.fence = task.mark()

    frame.steps = steps if len(steps.launches) == count else None
    job.parts = job.keep = None
    for task in reversed(turns):
        assert task.timeline is not None
        engine.timelines.spare.append(task.timeline)
    if ring is not None and engine.staging:
        pool.park(ring, ring_bytes, engine.staging)


def _copy_all(copies: tuple[Any, ...], threads: object, bypass: bool, spin: object) -> None:
    for each in copies:
        parts: tuple[Any, ...] = each
        _copy(parts[0], parts[1], parts[2], parts[3], threads, bypass, spin)


def _transfer(task: Task, engine: Engine, transfers: Any) -> None:
    assert task.timeline is not None
    for transfer in transfers:
        if len(transfer) == 3:
            task.call(task.timeline.stream.copy, *transfer)
        else:
            engine.mover.move(task, *transfer)


def raise_fault(report: Report) -> None:
    error = report.fault()
    if error is not None:
        raise error
