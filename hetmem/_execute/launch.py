"""Issuing one launch: find its plan, make the data valid there, run, and record the writes."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Final

from hetmem._errors import HetmemError, KernelError, OutOfMemoryError, UnsupportedError
from hetmem._execute import checking, pipeline, placing, residency
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, Operation
from hetmem._execute.mover import bind, evaluate
from hetmem._execute.reports import Report
from hetmem._memory import tracker, validity
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.series import Series
from hetmem._memory.storage import CURRENT, EXCLUSIVE, Replica
from hetmem._memory.timeline import Failure
from hetmem._memory.tracker import READS
from hetmem._memory.validity import HOST
from hetmem._placement import facts
from hetmem._placement.tuner import Tuner
from hetmem._placement.tuning import MOVING
from hetmem._plan import plan as plans
from hetmem._plan.records import Commands, Frame, Plan, Recipe, Slot, Steps

_ON_DEVICE: Final[object] = facts.ON_DEVICE
_IN_PLACE: Final[object] = facts.IN_PLACE
_SCRATCH: Final[object] = facts.SCRATCH
_SETTLED: Final[list[object]] = [_ON_DEVICE, _IN_PLACE, None]
_NO_FRAME: Final = Frame((), [], ())
_NO_MASKS: Final[dict[int, Any]] = {}


class _StartAgainError(Exception):
    """The facts have changed: data has moved, or the driver will not use an array in place."""


class Launch(Operation):
    """Its operands are those of the recipe's slots.

    An operand is *settled* if earlier launches left it where this one can use it, and nothing has
    moved it since. It then needs no look at the maps, no placing, and often no record.
    """

    plan: Plan | None = None
    choice: int = 0
    refusals: dict[int, str] | None = None
    """Why the driver would not use a slot's array in place, where it has been asked."""
    pinned: dict[int, Site] | None = None
    """By slot, the pinned blocks that hold plain arrays."""
    changes: bool = False
    """Whether it changes where any data is valid."""
    measured: float = 0.0
    why: str = ""
    """For traces: why it runs on this accelerator, if its queue has others."""
    inherited: list[Site | None] | None = None
    """The sites of an earlier run of its chain, which it follows, and whose scratch it may use."""
    reports: list[Report] | None = None
    """One for each stream that it uses, if its kernel makes checks."""

    def __init__(
        self, engine: Engine, recipe: Recipe, frame: Frame, arrays: list[Any] | None
    ) -> None:
        super().__init__([frame.values[slot.position] for slot in recipe.slots], recipe.modes)
        self.engine = engine
        self.recipe = recipe
        self.frame = frame
        self.arrays = arrays
        self.seconds = recipe.cost.seconds

    def finish(self) -> None:
        timeline = self.timeline
        while self.reports:
            error = self.reports[-1].fault()
            if error is not None and self.failure is None:
                self.failure = Failure(error)
            if self.failure is not None or (timeline and timeline.failed_at > self.first):
                self.reports[-1].used = True  # the copy that clears it or reads it may have failed
            self.engine.reports.give_back(self.reports.pop())
        super().finish()
        self.frame, self.arrays, self.pinned = _NO_FRAME, None, None  # the event may outlive them
        self.inherited = None

    def on_failure(self) -> None:
        super().on_failure()
        failure = self.failure
        if failure is not None and not failure.seen and failure is not self.failed_source():
            self.engine.note_failure(failure.kind)

    def vet(self) -> None:
        engine, slots, operands = self.engine, self.recipe.slots, self.operands
        forced = any(slot.placement in ("zero_copy", "stream") for slot in slots)
        if forced or not 0 < self.recipe.ample <= engine.room:
            situations = tuple(
                placing.situation_of(
                    self, engine, slot, operand, self._pinned(k, operand), None, True
                )
                if slot.movable
                else slot.fixed
                for k, (slot, operand) in enumerate(zip(slots, operands, strict=True))
            )
            self.thread = None
            placing.plan_for(self, engine, self.recipe, self.frame, situations, engine.room)

    def run(self) -> None:
        if self.recipe.fault is not None:
            self.failure = Failure(KernelError(self.recipe.fault))
            return
        room, settles, shortage = -1, not CHECKED, ""
        while True:
            try:
                self._attempt(room, settles)
                return
            except _StartAgainError:
                pass
            except OutOfMemoryError as error:
                if self.wrote:
                    raise
                shortage = shortage or str(error)  # the error itself would hold on to blocks
                if not room or (self.plan is None and not settles):
                    raise OutOfMemoryError(shortage) from None
                if self.plan is not None:
                    needed: int = self.plan.choices[self.choice].device_bytes
                    room = min(self.engine.room if room < 0 else room, needed) // 2
                    room = room if room >= 256 else 0
                settles = False
            self.drain()

    def _settled(self, slot: Slot, operand: Operand) -> Site | None:
        storage = operand.storage
        site = None if storage is None else storage.resident
        if storage is None or site is None or site.pool is not self.engine.pool:
            return None
        if site.upload is not None:
            self.draw_on(site)
        standing = operand.standing()
        if not standing or storage.resident is not site:
            return None
        if site.on_device:
            if not slot.settles_on_device:
                return None
        elif not slot.settles_in_place or (operand.address - site.origin) % slot.alignment:
            return None
        elif slot.rent and storage.residence == "follows":
            past, waived = storage.history, _any_on_device(self.operands)
            if past.rent + slot.rent >= max(slot.price + (0 if waived else MOVING), past.retry_at):
                return None
            self.changes = True
        if standing != EXCLUSIVE and slot.writes:
            self.changes = True
        return site

    def _pinned(self, k: int, operand: Operand) -> Site | None:
        storage = operand.storage
        if storage is not None:
            return (
                self.engine.pool.pinned(storage.start, storage.stop, storage.wraps)
                if storage.mapped
                else None
            )
        site = self.engine.everywhere or self.engine.pool.pinned(
            operand.start, operand.stop, operand.borrowed
        )
        if site is not None:
            self.pinned = self.pinned or {}
            self.pinned[k] = site
        return site

    def _attempt(self, room: int, settles: bool) -> None:
        """A `room` below 0 stands for all that the device has."""
        engine, recipe, operands = self.engine, self.recipe, self.operands
        sites: list[Site | None] = []
        found: list[object] = []
        self.sites, self.plan, settled = sites, None, True
        for slot in recipe.slots:
            operand = operands[len(sites)]
            site = self._settled(slot, operand) if settles and slot.movable else operand.site
            if site is not None and slot.movable:
                found.append(_ON_DEVICE if site.on_device else _IN_PLACE)
            elif slot.movable:
                if settled and residency.untangle(self):
                    raise _StartAgainError
                refusal = self.refusals.get(len(sites)) if self.refusals else None
                pinned = self._pinned(len(sites), operand)
                found.append(
                    placing.situation_of(self, engine, slot, operand, pinned, refusal, False)
                )
            else:
                found.append(slot.fixed)
            sites.append(site)
            settled = settled and site is not None
        situations: object = tuple(found)
        room = room if settled or room >= 0 else engine.room
        plan = recipe.plans.get(situations) if room < 0 or 0 < recipe.ample <= room else None
        if plan is None:
            plan = placing.plan_for(self, engine, recipe, self.frame, situations, room)
        self.plan, tuner = plan, plan.tuner
        if tuner is None or recipe.is_share or not (self.blocking or plan.guesses):
            self._carry_out(plan, 0 if tuner is None else tuner.fastest, settled, room)
        elif self.blocking or tuner.learning:
            self._time(plan, tuner, room)
        else:
            self._carry_out(plan, tuner.pick, settled, room)

    def _time(self, plan: Plan, tuner: Tuner, room: int) -> None:
        self.will_wait()
        self.wait_for_all()
        began, items = perf_counter(), 1
        warmth = self._warmth() if tuner.learning else -1
        self.engine.trials += tuner.trying
        self._carry_out(plan, tuner.pick, False, room)
        if self.timeline is not None:
            self.sync(0, self.recipe.brief)
            self.timeline = None
        self.measured = perf_counter() - began
        extent: tuple[int, ...] = self.frame.extent
        for length in extent:
            items *= length
        # Launches of other lengths in its size class count as if they had the traced one.
        seconds = self.measured * self.recipe.items / items
        tuner.record(self.choice, seconds, tuner.learning and self._warmth() != warmth)

    def _carry_out(self, plan: Plan, choice: int, settled: bool, room: int) -> None:
        recipe, self.choice = self.recipe, choice
        masks = self._masks() if CHECKED else _NO_MASKS
        commands = None if masks else plan.commands[choice]
        if commands is None:
            commands = plans.commands_of(recipe, plan, choice, self.frame.values, masks)
        self.cost = recipe.cost = commands.cost
        self.seconds, rows = commands.cost.seconds, 0
        if commands.chunked:
            self.will_wait()
            self.wait_for_all()
            rows = plan.chunk_rows[choice]
            if self.frame.extent[0] != plan.rows or recipe.splits:
                rows = plans.chunk_rows(recipe, plan, choice, self.frame.extent)
        began, traffic = 0.0, None
        if self.observer is not None:
            began, traffic = perf_counter(), self._traffic(commands, rows)

        frame = self.frame if settled else self._place(commands, room)
        if recipe.reports and not self.reports:
            self.reports = [self.engine.reports.take(recipe.reports)]
        if commands.chunked:
            pipeline.carry(self, self.engine, recipe, commands, frame, rows, self.reports)
        else:
            self._queue(commands, frame, self.reports[0] if self.reports else None)

        if traffic is not None:
            for transfer in traffic:
                self.observer.moved(*transfer, began)
            placing.report(self, self.engine, recipe, self.frame, plan, choice, self.why)
        if CHECKED:
            for slot, operand in zip(recipe.slots, self.operands, strict=True):
                if slot.writes and slot.first not in masks:
                    checking.mark(operand.region, True)

    def _warmth(self) -> int:
        """A count that changes when a launch pays for something that later ones will not."""
        compiled: int = self.engine.programs.compiled
        return self.engine.pool.grown + compiled + len(self.recipe.commands)

    def _queue(self, commands: Commands, frame: Frame, report: Report | None) -> None:
        """Launch with nothing passing through, and do not wait."""
        recipe, steps, sites = self.recipe, frame.steps, self.sites or []
        if steps is None or steps.commands is not commands or not steps.are_at(sites):
            steps = Steps(commands, 0, None, sites)
            frame.steps = steps if self.engine.mover.keeps_bound else None
        bound = steps.bound_for(report)
        if bound is None:
            launch = evaluate(commands.whole, frame.extent, frame.values, [*sites, report])
            steps.code = launch[0][1]
            steps.keep(report, bound := bind(launch))
        self.start(self.engine)
        if recipe.foreign:
            self.follow_others(self.arrays)
        if report is not None:
            report.prepare(self, steps.code)
        # Without the copy that follows it, a launch's fault would go unseen.
        alone = (report is None or not report.on_device) and not isinstance(bound, Series)
        self.atomic = alone and (not self.changes or self._is_current())
        self.brief, self.wrote, before = recipe.brief, True, self.commands
        try:
            self.launch(bound)
        except HetmemError:
            self.atomic, self.wrote = False, self.commands > before
            raise
        if report is not None:
            report.follow(self)
            if CHECKED:
                self.sync()
                pipeline.raise_fault(report)

    def _is_current(self) -> bool:
        """Whether its outputs' old contents are where it writes, so that it may as well not run."""
        assert self.plan is not None
        for k, slot in enumerate(self.recipe.slots):
            if (
                slot.writes
                and not self.modes[k] & READS
                and self.plan.situations[k] not in _SETTLED
            ):
                return False
        return True

    def _place(self, commands: Commands, room: int) -> Frame:
        """Make each array valid where the kernel, or the pipeline, will look for it."""
        engine, slots, operands, sites = self.engine, self.recipe.slots, self.operands, self.sites
        assert sites is not None
        routes, frame = commands.routes, self.frame
        moving = [k for k in commands.kept if sites[k] is None]
        if moving:
            storages = {operands[k].storage for k in range(len(slots)) if routes[k] == "copy"}
            needed = sum(storage.packed_bytes for storage in storages if storage)
            if commands.chunked and self.plan is not None:  # its chunks need room too
                needed += self.plan.choices[self.choice].device_bytes
                needed -= sum(operands[k].nbytes for k in commands.kept)
            whole = needed <= room
            with LOCK:  # so that none is evicted to make room for another
                for k in moving:
                    sites[k] = residency.existing_replica(operands[k], engine)
            for k in moving:
                residency.replica_for(self, k, engine, whole)
        for k, slot in enumerate(slots):
            operand, site = operands[k], sites[k]
            tracked = operand.storage is not None or bool(self.accesses)
            self.changes |= tracked and (site is None or k in moving)
            if isinstance(site, Replica) and k in moving:
                if not slot.usage.overwrites:
                    residency.supply(self, operand, site, self._reason(slot))
                if site.part is not None:
                    frame = Frame(frame.extent, [*frame.values], frame.windows)
                    frame.values[slot.position] = residency.within(operand, site)
            elif site is not None:
                continue
            elif not operand.nbytes:
                sites[k] = engine.pool.allocate(1, "device")
            elif slot.fixed is _SCRATCH:
                earlier = self.inherited[k] if self.inherited else None
                sites[k] = earlier or engine.pool.allocate(operand.stop - operand.start, "device")
            elif k in commands.in_place:
                sites[k] = self._share(k, slot, operand)
                if tracked and not slot.usage.overwrites and _is_stale_on_host(operand):
                    residency.fetch(self, operand, self._reason(slot))
            elif tracked and not slot.usage.overwrites:
                residency.fetch(self, operand, self._reason(slot))
        return frame

    def _share(self, k: int, slot: Slot, operand: Operand) -> Site:
        try:
            pinned = self.pinned.get(k) if self.pinned else None
            site = (
                pinned
                if pinned is not None and pinned.mapped
                else residency.in_place(operand, self.engine, self.arrays)
            )
            self.shares |= operand.storage is None and site.keep is not None
            if not (operand.address - site.origin) % slot.alignment:
                return site
            refusal = f"it is not aligned to {slot.alignment} bytes"
        except UnsupportedError as error:
            refusal = str(error)
        self.refusals = {**(self.refusals or {}), k: refusal}
        raise _StartAgainError

    def _reason(self, slot: Slot) -> str:
        return f"`{self.recipe.kernel.name}` uses `{slot.name}`"

    def on_commit(self) -> None:
        sites, plan = self.sites, self.plan
        if sites is None or plan is None:
            return
        if self.changes:
            for k, slot in enumerate(self.recipe.slots):
                if slot.movable:
                    self._note(slot, self.operands[k], sites[k], plan.situations[k])
            return
        for operand in self.operands:
            if operand.storage is not None:
                operand.storage.history.uses += 1

    def _note(self, slot: Slot, operand: Operand, site: Site | None, where: Any) -> None:
        """Enter a launch in a buffer's history, and record where its data now is."""
        storage, settles = operand.storage, False
        if storage is not None:
            past, follows = storage.history, storage.residence == "follows"
            rent = slot.rent if follows and site is not None and not site.on_device else 0.0
            guessed = bool(rent) and slot.usage.touches is None
            if not past.uses:
                slot.earlier.append(past)
            if where.settled:
                past.uses, past.rent = past.uses + 1, past.rent + rent
            else:
                past.charge(slot.writes, self.measured or rent if guessed else rent)
                past.retry_at = 2 * past.rent if where.owes != facts.OWES_LITTLE else 0.0
            settles = site is not None and not (guessed or storage.live_views)
            settles = settles and (not past.streak or not follows or self.engine.unified)
            settles = settles and not (isinstance(site, Replica) and site.part is not None)
        tracker.note_use(operand, site, slot.writes, settles)

    def _traffic(self, commands: Commands, rows: int) -> list[Any]:
        """Ask the traces' leave for what will pass through scratch memory, and list it."""
        chunks, device, found = commands.chunks, self.engine.id, []
        totals = (
            {}
            if not commands.chunked
            else chunks.traffic(self.frame.extent, self.frame.values, self.frame.windows, rows)
        )
        for way, ends in enumerate((("host", device), (device, "host"))):
            for k, sizes in totals.items():
                verb = "streamed" if chunks.passing[k].cut else "copied"
                reason = f"`{self.recipe.slots[k].name}` of `{self.recipe.kernel.name}` is {verb}"
                if sizes[way]:
                    found.append((*ends, sizes[way], reason))
                    self.observer.permit(*found[-1])
        return found

    def _masks(self) -> dict[int, Any]:
        """For checked mode's interpreter: which elements have been written, where some have not."""
        masks: dict[int, Any] = {}
        for slot, operand in zip(self.recipe.slots, self.operands, strict=True):
            if slot.movable and self.engine.info.dialect is None:
                mask: Any = checking.written_mask(operand.storage, operand.layout)
                masks |= {} if mask is None else {slot.first: mask}
        return masks


def _any_on_device(operands: list[Operand]) -> bool:
    for operand in operands:
        site = None if operand.storage is None else operand.storage.resident
        if site is not None and site.on_device and operand.standing() >= CURRENT:
            return True
    return False


def _is_stale_on_host(operand: Operand) -> bool:
    with LOCK:
        return residency.has_contents(operand) and bool(validity.missing(operand.region, HOST))
