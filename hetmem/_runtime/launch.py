"""Issuing one launch: choose a placement, make the data valid there, run, record the writes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from time import perf_counter

from hetmem._errors import OutOfMemoryError, UnsupportedError
from hetmem._kernel.contract import Call, Usage
from hetmem._kernel.recipe import Masks, Recipe
from hetmem._memory import regions, validity
from hetmem._memory.lanes import Batch
from hetmem._memory.layout import dense_strides, footprint, locate
from hetmem._memory.pool import recognise
from hetmem._memory.process import LOCK, driver_call
from hetmem._memory.validity import HOST
from hetmem._options import Placement
from hetmem._placement import model
from hetmem._placement.model import Array, Problem, Route
from hetmem._ring import LARGEST_RING
from hetmem._runtime import calibration, checking, residency
from hetmem._runtime.engine import Engine
from hetmem._runtime.job import Job
from hetmem._runtime.operands import Operand
from hetmem._runtime.pipeline import Pipeline
from hetmem._runtime.plan import Plan
from hetmem._runtime.storage import Replica
from hetmem._transfer.mover import End
from hetmem._transfer.schedule import row_bytes, stored_bytes

_WORTH_CALIBRATING = 1 << 20


@dataclass(slots=True)
class Argument:
    """An array of a launch."""

    name: str
    operand: Operand
    usage: Usage
    placement: Placement
    note: str = ""


class _RefusedError(Exception):
    """The driver will not use an argument's host memory in place after all."""


class Launch:
    def __init__(
        self, engine: Engine, recipe: Recipe, call: Call, arguments: dict[int, Argument]
    ) -> None:
        self.engine = engine
        self.recipe = recipe
        self.call = call
        self.arguments = arguments
        self.movable = {
            p: a for p, a in arguments.items() if a.operand.region and a.operand.foreign is None
        }
        self.refusals: dict[int, str] = {}
        self.plan: Plan | None = None
        self.choice = 0
        self.placed: dict[int, End] = {}
        self.replicas: dict[int, Replica] = {}

    def check(self, job: Job) -> None:
        """Raise what can be known before the launch is queued."""
        if any(a.placement != "auto" for a in self.movable.values()):
            with LOCK:
                problem = self._problem(self.engine.room, job.observer.forbids, lazily=True)
            self._plan_for(problem)

    def __call__(self, job: Job) -> None:
        residency.untangle(job)
        room, shortage = self.engine.room, None
        while True:
            try:
                return self._attempt(job, room)
            except _RefusedError:
                pass
            except OutOfMemoryError as error:
                if job.batch is not None and job.batch.wrote:
                    raise
                if self.plan is None or not room:
                    raise shortage or error from None
                shortage = shortage or error
                room = min(room, self.plan.choices[self.choice].device_bytes) // 2
                room *= room >= 4096
            if job.batch is not None:
                job.batch.wait()
                del job.batch.keep[1:]
            job.unpin()

    def _attempt(self, job: Job, room: int) -> None:
        engine, self.plan = self.engine, None
        with LOCK:
            problem = self._problem(room, job.observer.forbids)
        if not engine.calibrated and _is_weighty(problem):
            job.will_wait()
            calibration.ensure_profile(engine)
        self.plan = plan = self._plan_for(problem)
        unknown = any(a.touches is None and a.off_device for a in problem.arrays)
        timed = job.blocking or (unknown and len(plan.choices) > 1 and plan.tuner.learning)
        self.choice = number = plan.tuner.pick if job.blocking or unknown else 0
        routes, warmth = plan.routes(number), plan.warmth()
        pipeline = plan.pipeline(number)
        if timed or pipeline.passes:
            job.will_wait()
            job.wait_for_all()
        transfers = list(plan.transfers(number)) if job.observer.traces else []
        for transfer in transfers:
            job.observer.permit(*transfer)
        began = perf_counter()

        keep = self._place(job, routes, room)
        batch = job.start(engine)
        batch.keep += keep
        for replica in self.replicas.values():
            residency.join_fills(job, replica, batch)
        for argument in self.arguments.values():
            if argument.operand.foreign is not None:
                with driver_call, batch.lane.lock:
                    batch.lane.stream.follow(argument.operand.owner)
        written = {}
        if checking.ENABLED and engine.info.dialect is None:
            masks = {
                p: checking.written_mask(a.operand.storage, a.operand.layout)
                for p, a in self.movable.items()
            }
            written = {p: mask for p, mask in masks.items() if mask is not None}
        if pipeline.passes:
            self._carry(pipeline, batch, written)
        else:
            pipeline.queue(batch, self.call, self.placed, written)
        for transfer in transfers:
            job.observer.moved(*transfer, began)

        for position, argument in self.movable.items():
            if argument.usage.writes and argument.operand in job.uses:
                marks = position not in written
                residency.commit(argument.operand, self.replicas.get(position), marks=marks)
        if job.observer.traces:
            self._report(job, plan, problem, routes)
        seconds = None
        if timed:
            batch.wait()
            seconds = perf_counter() - began
            plan.tuner.record(number, seconds, plan.warmth() != warmth)
        self._remember(problem, routes, seconds)

    def _carry(self, pipeline: Pipeline, batch: Batch, written: Masks) -> None:
        if len(self.movable) < len(self.arguments) or self.replicas:
            batch.mark().settle()  # uploads and other libraries' work were ordered on this lane
        addresses = {p: a.operand.layout.address for p, a in self.movable.items()}
        home, lanes = batch.lane, self.engine.lanes.borrow(pipeline.schedule.depth)
        batch.lane = lanes[0]
        try:
            pipeline.carry(batch, lanes, self.call, addresses, self.placed, written)
        finally:
            batch.lane = home
            self.engine.lanes.spare.append(lanes)

    def _place(self, job: Job, routes: dict[int, Route], room: int) -> list[object]:
        """Make each array valid where the kernel, or the pipeline, will look for it."""
        engine, keep = self.engine, list[object]()
        self.placed, self.replicas = {}, {}
        resident = [p for p, a in self.movable.items() if routes[p] == "copy" and self._keeps(a)]
        storages = {self.movable[p].operand.storage for p in resident}
        whole = sum(storage.box.nbytes for storage in storages if storage) <= room
        # Those already there go first, so that none is evicted to make room for another.
        for position in sorted(resident, key=lambda p: self._replica(self.movable[p]) is None):
            operand = self.movable[position].operand
            self.replicas[position] = residency.replica_for(job, operand, engine, whole=whole)
        for position, argument in self.arguments.items():
            operand, reason = argument.operand, f"`{self.recipe.name}` uses `{argument.name}`"
            if position in self.replicas:
                if not argument.usage.overwrites:
                    residency.supply(job, operand, self.replicas[position], reason)
                self.placed[position] = residency.on_replica(
                    operand.layout, self.replicas[position]
                )
            elif not operand.region:
                keep.append(nothing := engine.pool.allocate(1, "device"))
                self.placed[position] = End(nothing.memory, 0, (0,) * len(operand.layout.shape))
            elif operand.foreign is not None:
                self.placed[position] = operand.on_device()
            elif routes[position] != "zero_copy":
                job.wait_for(operand)
                if not argument.usage.overwrites:
                    residency.fetch(job, operand, reason)
            else:
                try:
                    self.placed[position], block = residency.in_place(operand, engine)
                except UnsupportedError as error:
                    self.refusals[position] = str(error)
                    raise _RefusedError from None
                keep.append(block)
                if (
                    self.recipe.needs_c_order
                    and self.placed[position].offset % engine.info.alignment
                ):
                    self.refusals[position] = f"it is not aligned to {engine.info.alignment} bytes"
                    raise _RefusedError
                with LOCK:
                    stale = operand in job.uses and validity.missing(operand.region, HOST)
                if stale and not argument.usage.overwrites:
                    residency.fetch(job, operand, reason)
        return keep

    def _misfit(self, argument: Argument, offset: int, strides: tuple[int, ...]) -> str | None:
        """Why the kernel cannot use an array that lies so."""
        _, shape, _, dtype = argument.operand.layout
        if self.recipe.needs_c_order:
            steps = zip(shape, strides, dense_strides(shape, dtype.itemsize), strict=True)
            if any(count > 1 and step != dense for count, step, dense in steps):
                return "native code needs it C-contiguous"
        elif not argument.usage.atomic:
            return None
        if any(step % dtype.alignment for step in (offset, *strides)):
            return "it is not aligned for its dtype"
        return None

    def _keeps(self, argument: Argument) -> bool:
        """Whether a copy of the array is a replica, rather than temporary."""
        storage, layout = argument.operand.storage, argument.operand.layout
        if storage is None or storage.residence == "in_place" or storage.live_views:
            return False
        if not (self.recipe.needs_c_order or argument.usage.atomic):
            return True
        alignment = self.engine.info.alignment if self.recipe.needs_c_order else 1
        found = locate(layout, storage.box)
        return found is not None and not found[0] % alignment and not self._misfit(argument, *found)

    def _replica(self, argument: Argument) -> Replica | None:
        storage = argument.operand.storage
        assert storage is not None
        return residency.existing_replica(storage, self.engine, argument.operand.layout)

    def _problem(self, room: int, forbids: bool, lazily: bool = False) -> Problem:
        engine, call = self.engine, self.call
        arrays = tuple(self._facts(p, forbids, lazily) for p in self.movable)
        return Problem(
            kernel=self.recipe.name,
            where=engine.id,
            arrays=arrays,
            rows=call.extent[0],
            row_multiple=call.group[0] if call.group else 1,
            operations=self.recipe.operations,
            room=room,
            max_allocation=engine.info.limits.max_allocation,
            unified=engine.unified,
            stages_in_place=engine.staging == "host",
        )

    def _facts(self, position: int, forbids: bool, lazily: bool) -> Array:
        """`lazily` leaves out where the data is now, which is not known until the launch's turn."""
        engine, argument = self.engine, self.movable[position]
        operand, usage, placement = argument.operand, argument.usage, argument.placement
        layout, storage, region = operand.layout, operand.storage, operand.region
        start, stop, nbytes = region[0][0], region[-1][1], stored_bytes(layout)
        refusal = self.refusals.get(position) or self._misfit(
            argument, layout.address, layout.strides
        )
        to_share = 0
        if not engine.uses_in_place(recognise(start, stop)):
            if not engine.info.shares_host_memory:
                way_out = "; hm.empty() gives some that it can" if engine.reaches_host else ""
                refusal = f"it cannot use this host memory without a copy{way_out}"
            elif storage is None:
                to_share = stop - start
            elif engine not in storage.shares:
                to_share = storage.box.stop - storage.box.start

        keeps = self._keeps(argument)
        replica = self._replica(argument) if keeps else None
        off_device, off_host, rent, stays = nbytes, 0, 0.0, keeps
        if operand.tracked and not lazily:
            off_host = regions.size(validity.missing(region, HOST))
            off_device = regions.size(validity.missing(region, replica)) if keeps else nbytes
        if storage is not None and storage.residence != "follows":
            placement = "zero_copy" if storage.residence == "in_place" and not refusal else "copy"
        elif storage is not None and not lazily:
            past = storage.history
            stays &= not (past.launched and (past.host_wrote or (past.host_read and usage.writes)))
            rent = past.rent.get(engine, 0.0) if stays and off_device else 0.0
        if forbids and placement == "auto":
            resident = keeps and (usage.overwrites or not off_device)
            placement = "copy" if refusal or (resident and (off_host or replica)) else "zero_copy"
        fixed = storage is not None and storage.residence == "device" and keeps
        return Array(
            name=argument.name,
            nbytes=nbytes,
            itemsize=layout.dtype.itemsize,
            reads=usage.reads,
            writes=usage.writes,
            atomic=usage.atomic,
            overwrites=usage.overwrites,
            touches=usage.touches,
            sequential=usage.sequential and _runs_along_last_axis(operand),
            placement=placement,
            row_bytes=row_bytes(layout, usage, self.call.extent[0]),
            halo_rows=usage.halo[1] - usage.halo[0] if usage.halo else 0,
            direct=engine.mover.is_direct(start, stop) and not footprint(layout).axes,
            not_in_place=refusal,
            to_share=to_share,
            stays=stays,
            off_device=off_device,
            off_host=off_host,
            device_bytes=0 if fixed else nbytes,
            rent=rent,
        )

    def _plan_for(self, problem: Problem) -> Plan:
        movable, engine = self.movable, self.engine
        layouts = {p: a.operand.layout._replace(address=0) for p, a in movable.items()}
        usages = {p: a.usage for p, a in movable.items()}
        replicated = frozenset(p for p, a in movable.items() if self._keeps(a))
        # Rent counts only once it has paid for the move, so that plans need not be made for each.
        arrays = tuple(
            replace(a, rent=a.rent and _paid(a, engine)) if a.rent else a for a in problem.arrays
        )
        need = sum(array.device_bytes for array in arrays)
        room = problem.room if problem.room < 2 * need + LARGEST_RING else 1 << 62
        problem = replace(problem, arrays=arrays, room=room)
        shelf = engine.plans(self.recipe, problem, engine.profile, replicated, *layouts.values())
        if not shelf:
            shelf.append(Plan(engine, self.recipe, problem, layouts, usages, replicated))
        plan: Plan = shelf[0]
        return plan

    def _remember(self, problem: Problem, routes: dict[int, Route], seconds: float | None) -> None:
        for (position, argument), array in zip(self.movable.items(), problem.arrays, strict=True):
            if argument.operand.storage is None:
                continue
            past, rent = argument.operand.storage.history, 0.0
            if (
                routes[position] == "zero_copy"
                and array.placement == "auto"
                and not problem.unified
            ):
                rent = model.rent(array, problem, self.engine.profile)
                rent = array.rent + (seconds if array.touches is None and seconds else rent)
            past.rent[self.engine] = rent
            past.launched, past.host_read, past.host_wrote = True, False, False

    def _report(self, job: Job, plan: Plan, problem: Problem, routes: dict[int, Route]) -> None:
        reasons = dict(zip(plan.positions, plan.reasons(self.choice, problem), strict=True))
        for position, argument in self.arguments.items():
            storage = argument.operand.storage
            if argument.operand.foreign is not None:
                job.observer.decided(argument.name, "zero_copy", "another library's device array")
            elif position in reasons:
                reason = reasons[position]
                if storage is not None and storage.residence != "follows":
                    reason = "an allocation stays where its kind puts it"
                placement = model.PLACEMENTS[routes[position]]
                job.observer.decided(argument.name, placement, argument.note or reason)


def _paid(array: Array, engine: Engine) -> float:
    cost = model.moving_cost(array, engine.profile)
    return cost if array.rent >= 0.9 * cost else 0.0


def _runs_along_last_axis(operand: Operand) -> bool:
    """Whether neighbours on the last axis share cache lines, as they are or once packed."""
    _, shape, strides, _ = operand.layout
    steps = [
        abs(stride) for count, stride in zip(shape, strides, strict=True) if count > 1 and stride
    ]
    return not steps or steps[-1] == min(steps)


def _is_weighty(problem: Problem) -> bool:
    """Whether a measured profile could change the choice by more than it costs to get."""
    open_choices = [a for a in problem.arrays if a.placement in ("auto", "stream")]
    if problem.unified and all(a.placement == "auto" and not a.not_in_place for a in open_choices):
        return False
    return (
        sum(a.off_device for a in open_choices if a.row_bytes or not a.not_in_place)
        >= _WORTH_CALIBRATING
    )
