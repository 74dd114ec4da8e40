"""Issuing one launch: choose a placement, make the data valid there, run, record the writes."""

from __future__ import annotations

from time import perf_counter

from hetmem._errors import OutOfMemoryError, UnsupportedError
from hetmem._kernel.contract import Call
from hetmem._kernel.recipe import Masks, Recipe
from hetmem._memory import validity
from hetmem._memory.lanes import Batch
from hetmem._memory.process import LOCK, driver_call
from hetmem._memory.validity import HOST
from hetmem._placement import model
from hetmem._placement.model import Problem, Route
from hetmem._runtime import calibration, checking, residency
from hetmem._runtime.engine import Engine
from hetmem._runtime.facts import Argument, Facts, is_weighty
from hetmem._runtime.history import Tenant
from hetmem._runtime.job import Job
from hetmem._runtime.pipeline import Pipeline
from hetmem._runtime.plan import Plan
from hetmem._runtime.storage import Replica
from hetmem._transfer.mover import End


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
        self._facts = Facts(engine, recipe, call, self.movable)
        self.refusals = self._facts.refusals
        self.plan: Plan | None = None
        self.choice = 0
        self.placed: dict[int, End] = {}
        self.replicas: dict[int, Replica] = {}
        self.tenants: list[Tenant] = []

    def check(self, job: Job) -> None:
        """Raise what can be known before the launch is queued."""
        asked = {argument.placement for argument in self.movable.values()} - {"auto"}
        room = min(self.engine.room, self.engine.info.limits.max_allocation)
        if asked - {"copy"} or sum(a.operand.layout.nbytes for a in self.movable.values()) > room:
            with LOCK:
                problem = self._facts.problem(self.engine.room, job.observer.forbids, lazily=True)
            self._facts.plan_for(problem)

    def __call__(self, job: Job) -> None:
        residency.untangle(job)
        room, shortage = self.engine.room, ""
        while True:
            try:
                return self._attempt(job, room)
            except _RefusedError:
                pass
            except OutOfMemoryError as error:
                if job.batch is not None and job.batch.wrote:
                    raise
                shortage = shortage or str(error)  # the error itself would hold on to blocks
                if self.plan is None or not room:
                    raise OutOfMemoryError(shortage) from None
                room = min(room, self.plan.choices[self.choice].device_bytes) // 2
                room *= room >= 4096
            if job.batch is not None:
                job.batch.wait()
                del job.batch.keep[1:]
            job.unpin()

    def _attempt(self, job: Job, room: int) -> None:
        engine, self.plan = self.engine, None
        with LOCK:
            problem = self._facts.problem(room, job.observer.forbids)
        if not engine.calibrated and is_weighty(problem):
            job.will_wait()
            calibration.ensure_profile(engine)
        self.plan = plan = self._facts.plan_for(problem)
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
        with LOCK:
            self.tenants = self._facts.charge(problem, routes, seconds)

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
        resident = [
            p for p, a in self.movable.items() if routes[p] == "copy" and self._facts.keeps(a)
        ]
        storages = {self.movable[p].operand.storage for p in resident}
        whole = sum(storage.box.nbytes for storage in storages if storage) <= room
        # Those already there go first, so that none is evicted to make room for another.
        for position in sorted(
            resident, key=lambda p: self._facts.replica(self.movable[p]) is None
        ):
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
