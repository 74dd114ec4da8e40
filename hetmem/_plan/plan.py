"""Placing a recipe's arrays: the model's choices, the commands of each, and the reasons."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from hetmem._memory.layout import Shape
from hetmem._memory.operand import Operand
from hetmem._memory.timeline import Cost
from hetmem._placement import facts, model
from hetmem._placement.facts import Situation
from hetmem._placement.model import Array, Choice, Problem, Route
from hetmem._placement.profile import Profile
from hetmem._placement.tuner import Tuner
from hetmem._placement.tuning import DEPTH, FIRST_TRIAL, PINNING_RATE
from hetmem._plan.chunks import MOST_LAUNCHED, Chunks, Passing, reach, stored_shape, with_length
from hetmem._plan.records import Commands, Frame, Plan, Recipe, Slot
from hetmem._plan.slots import why_whole
from hetmem._plan.steps import Window
from hetmem._units import time_text

Situations = Sequence[Situation | None]
"""One for each slot: None if its array is empty or another library's."""


def facts_of(slot: Slot, operand: Operand, window: Window | None, scale: float, room: int) -> Array:
    """`scale` is how many times more items the launch has than the one that was traced."""
    usage, shape, strides, size = slot.usage, operand.shape, operand.strides, operand.dtype.itemsize
    stored, axis = stored_shape(shape, strides), usage.axis
    nbytes, row_bytes, halo_rows = prod(stored) * size, None, 0
    if window is not None and stored[axis] == shape[axis]:
        row_bytes = prod(with_length(stored, axis, window.rate)) * size
        halo_rows = max(0, -((window.low - window.high) // window.rate))
    if _spreads(operand):
        nbytes = operand.stop - operand.start
        if window and row_bytes and not usage.wraps:
            row_bytes = (abs(strides[axis]) or size) * window.rate
            halo_rows += reach(with_length(shape, axis, 1), strides, size)[1] // row_bytes
        elif 2 * nbytes <= room:  # rows that wrap cannot share bytes in a slot
            row_bytes = None
    steps = [abs(step) for count, step in zip(shape, strides, strict=True) if count > 1 and step]
    return Array(
        name=slot.name,
        nbytes=nbytes,
        itemsize=size,
        reads=usage.reads,
        writes=usage.writes,
        atomic=usage.atomic,
        overwrites=usage.overwrites,
        touches=usage.touches and usage.touches * scale,
        # Neighbours on the last axis must share cache lines, as they are or once packed.
        sequential=usage.sequential and (not steps or steps[-1] == min(steps)),
        placement=slot.placement,
        row_bytes=row_bytes,
        halo_rows=halo_rows,
        device_bytes=0 if slot.keeps and operand.traits.source == "device" else nbytes,
        obstacle=why_whole(slot),
        private=slot.private,
        lags=slot.private and slot.ways[0] is not None,
        local=slot.fixed is not None,
    )


def _spreads(operand: Operand) -> bool:
    """Whether packing would repeat more bytes than it leaves out, as with a sliding window."""
    stored = prod(stored_shape(operand.shape, operand.strides)) * operand.dtype.itemsize
    return bool(operand.stop - operand.start < stored)


def reprice(recipe: Recipe, profile: Profile) -> None:
    """Take up a profile."""
    recipe.plans, recipe.tuners, recipe.shares, recipe.share_frames = {}, {}, {}, {}
    for slot in recipe.slots:
        if slot.movable and slot.placement == "auto":
            array = facts.situated(slot.facts, facts.IN_PLACE)
            slot.rent = model.rent(array, recipe.kernel.target.unified, profile)
            slot.price = model.price(array, profile)


def problem_of(recipe: Recipe, frame: Frame, situations: Situations, room: int) -> Problem:
    extent, values = frame.extent, frame.values
    target, group, scale = recipe.kernel.target, recipe.kernel.group, prod(extent) / recipe.items
    arrays, debts = [], []
    for slot, window, where in zip(recipe.slots, frame.windows, situations, strict=True):
        if where is not None:
            array = facts_of(slot, values[slot.position], window or slot.window, scale, room)
            arrays.append(facts.situated(array, where))
            debts.append(where.owes)
    return Problem(
        kernel=recipe.kernel.name,
        where=target.id,
        arrays=facts.priced(arrays, debts, room),
        rows=extent[0],
        row_multiple=group[0] if group else 1,
        operations=recipe.operations and recipe.operations * scale,
        room=room,
        max_allocation=target.info.limits.max_allocation,
        unified=target.unified,
        stages_in_place=target.staging == "host",
        host_atomics=target.info.host_atomics,
        pins=target.info.type != "cpu",
        launches=len(recipe.steps),
        rework=recipe.rework,
    )


def make_plan(recipe: Recipe, problem: Problem, situations: Situations, profile: Profile) -> Plan:
    """All the plans of a recipe that have the same rivals share what their trials show."""
    choices = model.choose(problem, profile)
    if any(each.rounds for each in recipe.kernel.reductions):
        # Other chunks would add in another order, and a trial must not change the result.
        choices = [choice for choice in choices if choice.chunk_rows == choices[0].chunk_rows]
    plan = Plan(problem, choices, situations, None)
    if len(choices) > 1:
        known = all(array.touches is not None for array in problem.arrays)
        costs = [_first_cost(problem, choice, choices[0]) for choice in choices] if known else []
        key = (situations, *(choice.routes for choice in choices))
        plan.tuner = recipe.tuners.setdefault(key, Tuner(len(choices), costs))
    return plan


def _first_cost(problem: Problem, choice: Choice, best: Choice) -> float:
    pinned = sum(
        min(array.nbytes, DEPTH * choice.chunk_rows * (array.row_bytes or array.nbytes))
        for array, route in zip(problem.arrays, choice.routes, strict=True)
        if route == "staged" or (route != "zero_copy" and not array.direct)
    )
    return FIRST_TRIAL + pinned / PINNING_RATE + choice.seconds - best.seconds


def routes_of(plan: Plan, number: int) -> list[Route | None]:
    """For each slot."""
    routes = iter(plan.choices[number].routes)
    return [None if where is None else next(routes) for where in plan.situations]


def chunk_rows(recipe: Recipe, plan: Plan, number: int, extent: Shape) -> int:
    """A launch of another length than the plan's has as many chunks."""
    total = extent[0]
    rows: int = plan.choices[number].chunk_rows
    step: int = plan.problem.row_multiple
    if total != plan.problem.rows:
        step *= 1024 if rows >= step * 16384 else 1  # keeps every chunk's start aligned
        rows = -(-total // (step * -(-plan.problem.rows // rows))) * step
    if recipe.splits:
        rows = min(rows, max(1, MOST_LAUNCHED // (step * prod(extent[1:]))) * step)
    return min(rows, total)


def commands_of(
    recipe: Recipe, plan: Plan, number: int, values: Sequence[Any], written: Mapping[int, Any]
) -> Commands:
    """`written` is for checked mode's interpreter, whose commands then serve one call only."""
    routes, choice, passing = routes_of(plan, number), plan.choices[number], list[Any]()
    for slot, route, where in zip(recipe.slots, routes, plan.situations, strict=True):
        if route in (None, "zero_copy") or (route == "copy" and (where.keeps or slot.fixed)):
            passing.append(None)
            continue
        cut, lags = route != "copy", slot.facts.lags
        spread = _spreads(values[slot.position]) and not recipe.kernel.is_native
        spread = spread and not (cut and slot.usage.wraps)
        shared = not cut or choice.narrow or slot.fixed is not None
        passing.append(Passing(cut, route != "staged", where.direct, spread, shared, lags))
    key = (tuple(routes), tuple(passing), choice.pace)
    commands = None if written else recipe.commands.get(key)
    if commands is None:
        chunks = Chunks(recipe, *key, written)
        chunked, cost = recipe.splits or any(passing), Cost(recipe.operations is None)
        commands = Commands(recipe.slots, routes, passing, chunks, chunked, cost)
    if not written:
        plan.commands[number] = commands = recipe.commands.setdefault(key, commands)
    return commands


def reasons(plan: Plan, number: int, problem: Problem, profile: Profile) -> list[str]:
    """For each of the problem's arrays."""
    found, tuner = model.explain(problem, profile, plan.choices[number]), plan.tuner
    timings = [
        f"{_label(choice)} {time_text(seconds)}"
        for n, choice in enumerate(plan.choices)
        if tuner is not None and (seconds := tuner.time(n)) is not None
    ]
    if len(timings) > 1 and tuner is not None and not tuner.learning:
        return [f"{reason}; timed: {', '.join(timings)}" for reason in found]
    return [reason + "; a trial, as the estimates are close" * bool(number) for reason in found]


def _label(choice: Choice) -> str:
    names = {**model.PLACEMENTS, "relayed": "stream through the device"}
    return " + ".join(dict.fromkeys(names[route] for route in choice.routes))
