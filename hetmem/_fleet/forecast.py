"""What a launch should take on an accelerator, and getting that ready without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from hetmem._cores import usable_cpus
from hetmem._errors import OutOfMemoryError
from hetmem._execute import calibration, placing
from hetmem._execute.engine import Engine
from hetmem._execute.launch import Launch
from hetmem._fleet.tolls import STAYS, class_of
from hetmem._kernel import ir
from hetmem._memory.process import call_driver
from hetmem._placement import facts, model
from hetmem._placement.contest import Rate, Way
from hetmem._placement.model import Problem
from hetmem._placement.profile import Profile
from hetmem._placement.tuning import DEPTH, FIRST_TRIAL
from hetmem._plan import plan as plans
from hetmem._plan.records import Plan
from hetmem.backend import Span

_CORE_RATE = 8e9
_INTERPRETER_RATE = 5e8
_CPU_LATENCY = 8e-6
_FILL_A_GPU, _FILL_A_CORE = 1 << 15, 16
"""A launch of fewer items is taken to last as long as one of this many."""
_UNKNOWN_WORK = 250
"""For each item, if the data decides how long its loops are."""
_COMPILING = 0.15
_STARTING = 0.6
_DOUBLES = (np.dtype(np.float64), np.dtype(np.complex128))

Rates = dict[object, Rate]
"""A kernel's, by the kind of device."""


def way_of(jobs: Sequence[Launch], engine: Engine, rates: Rates) -> Way:
    """For these launches in turn. Raises what placing them would."""
    calibration.load_profile(engine)
    info, profile = engine.info, replace(engine.profile, device_rate=1e30)
    guess, filling = engine.profile.device_rate, _FILL_A_GPU
    if info.dialect is None:
        guess, filling = _INTERPRETER_RATE, 1
    elif info.type == "cpu":
        guess, filling = _CORE_RATE * usable_cpus(), _FILL_A_CORE * usable_cpus()
        profile = replace(profile, launch_latency=_CPU_LATENCY, share_latency=0.0)
    fixed = work = unknown = staged = 0.0
    for job in jobs:
        plan = _plan(job, profile)
        problem, choice = plan.problem, plan.choices[0]
        fixed += choice.seconds
        for array, route in zip(problem.arrays, choice.routes, strict=True):
            if route == "staged" or not (array.direct or array.settled or route == "zero_copy"):
                staged += array.nbytes * (array.writes + (not array.overwrites))
        items = prod(job.frame.extent)
        work += _work(problem) * max(items, filling) / items
        unknown += _UNKNOWN_WORK * max(items, filling) * (problem.operations is None)
    kind = engine.backend, info.name
    is_new = kind not in rates or not rates[kind].used
    way = Way(engine, fixed, max(work, 1.0), rates.setdefault(kind, Rate(guess)))
    way.fills = all(prod(job.frame.extent) >= filling for job in jobs)
    way.unknown, way.staging = unknown, staged / _CORE_RATE
    way.setup = _COMPILING if is_new else FIRST_TRIAL
    way.setup += _STARTING * (info.type != "cpu" and not engine.started)
    if not any(job.recipe.blocking for job in jobs):
        way.hidden = 0.6 * profile.launch_latency
    return way


def _work(problem: Problem) -> float:
    """In bytes from memory. An operation, or a byte that a cache serves, counts for less."""
    work = (problem.operations or 0) / 8
    for array in problem.arrays:
        touched = array.nbytes if array.touches is None else array.touches * array.itemsize
        work += min(touched, array.nbytes) + touched / 16
    return work


def _plan(job: Launch, profile: Profile) -> Plan:
    """With the buffers that stay where the device works best on them, if they fit."""
    engine, recipe = job.engine, job.recipe
    apart, settled = [], []
    for slot, operand, mode in zip(recipe.slots, job.operands, job.modes, strict=True):
        where: Any = slot.fixed
        there = where
        if slot.movable:
            pinned = engine.pool.pinned(operand.start, operand.stop, False)
            where = there = placing.situation_of(job, engine, slot, operand, pinned, None, True)
            if class_of(operand, mode, None) != STAYS:
                where = there = replace(where, stays=False)
            elif engine.unified and slot.settles_in_place and not where.not_in_place:
                there = facts.IN_PLACE
            elif slot.settles_on_device:
                there = facts.ON_DEVICE
        apart.append(where)
        settled.append(there)

    def plan(situations: list[Any]) -> Plan:
        problem = plans.problem_of(recipe, job.frame, situations, engine.room)
        return Plan(problem, model.choose(problem, profile), tuple(situations), None)

    try:
        return plan(settled)
    except OutOfMemoryError:
        return plan(apart)


def has_doubles(job: Launch) -> bool:
    """For a launch that was typed for a device with doubles."""
    if any(operand.dtype.newbyteorder("=") in _DOUBLES for operand in job.operands):
        return True
    specs = (step.kernel.spec for step in job.recipe.steps if not step.kernel.is_native)
    dtypes = (getattr(node, "dtype", None) for spec in specs for node in ir.walk(*spec.body))
    return any(dtype is not None and dtype in _DOUBLES for dtype in dtypes)


class _Nowhere:
    """Stands for any site, or report, in a formula whose commands are thrown away."""

    origin = offset = 0
    alignment = 8
    span = locks = Span(None)  # type: ignore[arg-type]

    def __init__(self, reports: int) -> None:
        self.parts = [self] * reports


def rehearsal(job: Launch) -> Callable[[], None]:
    """What starts a launch's device and compiles its kernels. It touches no array."""
    plan, job.arrays = _plan(job, job.engine.profile), None
    return partial(_rehearse, job, plan)


def _ask_for(engine: Engine, nbytes: int) -> None:
    """Raise if the driver lacks so much memory, as when another process has taken it."""
    lacking = min(nbytes - engine.pool.held, engine.info.limits.max_allocation)
    if lacking > 0:
        call_driver(
            engine.device.free, call_driver(engine.device.allocate, lacking, "device", False)
        )


def _rehearse(job: Launch, plan: Plan) -> None:
    recipe, frame = job.recipe, job.frame
    extent, values, windows = frame.extent, frame.values, frame.windows
    job.engine.timelines.choose()
    _ask_for(job.engine, plan.choices[0].device_bytes)
    commands = plans.commands_of(recipe, plan, 0, values, {})
    sites, chunks = [_Nowhere(recipe.reports)] * (len(recipe.slots) + 1), commands.chunks
    if not commands.chunked:
        chunks.whole(extent, values, sites)
        return
    rows = plans.chunk_rows(recipe, plan, 0, extent)
    count = -(-extent[0] // rows)
    areas = chunks.scratch(extent, values, windows, rows, min(DEPTH, count))[1]
    for number in {0, min(1, count - 1), count - 1}:
        place = chunks.place(number, extent[0], rows)
        chunks.chunk(extent, values, sites, windows, areas, 1 << 30, rows, number % DEPTH, *place)
