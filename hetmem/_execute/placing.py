"""Finding where a launch's data is, and the plan for data that lies so."""

from __future__ import annotations

from typing import Any, Final

from hetmem._execute import calibration, residency
from hetmem._execute.engine import Engine
from hetmem._execute.executor import Operation
from hetmem._memory import regions, validity
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.validity import HOST
from hetmem._placement import facts
from hetmem._placement.history import expected_uses
from hetmem._placement.model import PLACEMENTS
from hetmem._placement.tuning import HABIT
from hetmem._plan import plan as plans
from hetmem._plan.records import Frame, Plan, Recipe, Slot

_MOST_PLANS: Final = 256
_situation: Final[Any] = facts.situation


def size_class(nbytes: int, whole: int) -> int | None:
    """The power of two by which a size exceeds an array's, or None for nothing."""
    return nbytes.bit_length() - whole.bit_length() if nbytes else None


def situation_of(
    job: Operation,
    engine: Engine,
    slot: Slot,
    operand: Operand,
    pinned: Site | None,
    refusal: str | None,
    lazily: bool,
) -> object:
    """`lazily` leaves out where the data is now, which is not known until the launch's turn."""
    if operand.storage is not None or refusal or job.accesses or job.observer or not operand.dense:
        return _situation_of(job, engine, slot, operand, pinned, refusal, lazily)
    k = 0 if pinned is None else 2 if pinned.mapped else 1
    if slot.plain[k] is None:
        slot.plain[k] = _situation_of(job, engine, slot, operand, pinned, None, lazily)
    return slot.plain[k]


def _situation_of(
    job: Operation,
    engine: Engine,
    slot: Slot,
    operand: Operand,
    pinned: Site | None,
    refusal: str | None,
    lazily: bool,
) -> object:
    storage, nbytes, placement = operand.storage, operand.nbytes, slot.placement
    refusal, to_share = refusal or slot.misfit, 0
    if pinned is None or not pinned.mapped:
        if not engine.shares and refusal != facts.NO_HOST_ATOMICS:
            way_out = "; hm.empty() gives some that it can" if engine.reaches_host else ""
            refusal = f"the device cannot use this host memory without a copy{way_out}"
        elif storage is None:
            to_share = operand.stop - operand.start
        elif not any(site.pool is engine.pool and not site.on_device for site in storage.sites):
            to_share = storage.stop - storage.start
    direct = operand.order != "gaps" and (pinned is not None or engine.mover.copies_any)

    keeps = stays = slot.keeps and storage is not None and not storage.live_views
    off_device, off_host, owes = nbytes, 0, 0
    replica = residency.existing_replica(operand, engine) if keeps else None
    if not lazily and (storage is not None or job.accesses):
        off_device = 0 if keeps else nbytes
        if residency.has_contents(operand):
            with LOCK:
                # A fill counts as off the host, so that a device with its own memory makes it.
                lacks = validity.to_transfer if engine.unified else validity.missing
                off_host = regions.size(lacks(operand.region, HOST))
                if keeps:
                    off_device = regions.size(validity.to_transfer(operand.region, replica))
    if storage is not None and storage.residence != "follows":
        # Of the allocations that are used in place, only `shared` ones reserve device memory.
        if refusal and storage.reserved and storage.home is engine:
            refusal = None if refusal == facts.NO_HOST_ATOMICS else refusal
        placement = "zero_copy" if storage.residence == "in_place" and not refusal else "copy"
    elif storage is not None and not lazily:
        past = storage.history
        streak = past.next_streak(slot.writes)
        stays = keeps and streak < HABIT
        if (
            keeps
            and off_device
            and not (streak or refusal or engine.unified)
            and placement == "auto"
        ):
            expected = 0 if past.uses or replica else expected_uses(slot.earlier)
            array = slot.facts._replace(
                nbytes=nbytes, stays=True, direct=direct, off_device=off_device, to_share=to_share
            )
            owes = (
                0 if expected == 1 else facts.debt(array, past.rent, expected or 1, engine.profile)
            )
    if placement == "auto" and job.observer is not None and job.observer.forbids:
        there = keeps and (slot.usage.overwrites or not off_device)
        placement = "copy" if refusal or (there and (off_host or replica)) else "zero_copy"
        owes = 0
    return _situation(
        placement,
        None,
        keeps,
        stays,
        direct,
        refusal,
        size_class(to_share, nbytes),
        size_class(off_device, nbytes),
        size_class(off_host, nbytes),
        owes,
    )


def plan_for(
    job: Operation,
    engine: Engine,
    recipe: Recipe,
    frame: Frame,
    situations: Any,
    room: int,
) -> Plan:
    """A `room` below 0 does not matter."""
    key = situations
    if room >= 0 and not 0 < recipe.ample <= room:
        geometry = [(operand.shape, operand.strides) for operand in job.operands]
        key = (situations, room, frame.extent, frame.windows, *geometry)
    plan = recipe.plans.get(key)
    if plan is None:
        problem = plans.problem_of(recipe, frame, situations, room if room >= 0 else 1 << 62)
        if not engine.calibrated and job.thread and facts.is_weighty(problem):
            job.will_wait()
            calibration.ensure_profile(engine)
        plan = plans.make_plan(recipe, problem, situations, engine.profile)
        if len(recipe.plans) >= _MOST_PLANS:
            recipe.plans = {}
        if engine.calibrated or not facts.is_weighty(problem):
            recipe.plans[key] = plan
    return plan


def report(
    job: Operation, engine: Engine, recipe: Recipe, frame: Frame, plan: Plan, number: int, why: str
) -> None:
    """Tell the traces where each array is placed, and why."""
    problem = plans.problem_of(recipe, frame, plan.situations, plan.problem.room)
    arrays, routes = list(problem.arrays), plans.routes_of(plan, number)
    placed = [k for k, route in enumerate(routes) if route is not None]
    for n, k in enumerate(placed):
        storage, pays = job.operands[k].storage, plan.situations[k].owes or routes[k] == "zero_copy"
        if storage is not None and pays and not engine.unified:
            expected = 0 if storage.history.uses else expected_uses(recipe.slots[k].earlier)
            arrays[n] = arrays[n]._replace(rent=storage.history.rent, expected=expected)
    found = plans.reasons(plan, number, problem._replace(arrays=tuple(arrays)), engine.profile)
    reasons = dict(zip(placed, found, strict=True))
    for k, slot in enumerate(recipe.slots):
        if k in reasons or job.operands[k].site is not None:
            placement = PLACEMENTS[routes[k] or "zero_copy"]
            reason = "; ".join(filter(None, [slot.note or reasons[k], why]))
            job.observer.decided(slot.name, placement, reason, engine.id)
