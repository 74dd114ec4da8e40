"""Tracing a call into the recipe that serves all calls like it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from hetmem._kernel.binding import PythonForm
from hetmem._kernel.contract import Alias, ArgumentType, Call
from hetmem._kernel.forms import Form
from hetmem._kernel.fusion import FusedForm
from hetmem._kernel.native import NativeForm
from hetmem._kernel.symbolic import Int, Trace, estimate, value_of
from hetmem._memory.layout import Shape
from hetmem._memory.operand import Operand
from hetmem._memory.tracker import READS, WRITES
from hetmem._options import AUTO, Placement, check_option
from hetmem._placement.profile import Profile
from hetmem._plan.chunks import MOST_LAUNCHED
from hetmem._plan.frame import read_call, type_of
from hetmem._plan.kernels import Generated, Native, Target, Typed
from hetmem._plan.plan import facts_of, reprice
from hetmem._plan.records import Recipe
from hetmem._plan.slots import check_use, find_aliases, guard_overlaps, make_slot
from hetmem._plan.steps import Step, Window

_MOST_ITEMS = 1 << 48
_BRIEF_OPERATIONS = 1e8
_PLANNED_EXACTLY = 128 << 20
"""Beside a launch on more bytes than this, planning it for its exact sizes costs little."""


def make_recipe(
    target: Target,
    profile: Profile,
    form: Form,
    extent: Shape,
    group: Shape | None,
    placement: Placement,
    values: Sequence[Any],
) -> Recipe:
    check_option("placement", placement, Placement)

    def typed(types: tuple[ArgumentType, ...], call: Call) -> Typed:
        if isinstance(form, NativeForm):
            return Native(form.code, target, types, call)
        assert isinstance(form, PythonForm | FusedForm)
        return Generated(form, target, types, call)

    trace, types = Trace("extent, values"), tuple(map(type_of, values))
    call = read_call(trace, extent, group, types, values)
    _check_extent(call.extent, group)
    code = typed(types, call)
    analysis = code.analyse(call)
    for position, usage in analysis.usages.items():
        check_use(trace, code, position, values[position], usage)
    names = find_aliases(values)
    aliases = {other: Alias(first) for first, (_, *others) in names.items() for other in others}
    if aliases:
        types = tuple(aliases.get(position, kind) for position, kind in enumerate(types))
        code = typed(types, call := read_call(trace, extent, group, types, values))
        analysis = code.analyse(call)
    if isinstance(form, PythonForm):
        form.warn(code.name, analysis.warnings)
    # The user's choice of placement is for the arrays that the user passed.
    placements = [placement] * (len(values) - form.hidden) + [AUTO] * form.hidden
    slots = [
        make_slot(trace, code, call, values, positions, analysis.usages[first], placements[first])
        for first, positions in names.items()
    ]
    stale = [(slot.name, names[slot.first]) for slot in guard_overlaps(trace, slots, names, values)]
    modes = [READS * (not slot.usage.overwrites) + WRITES * slot.writes for slot in slots]

    recipe, traits = Recipe(code, slots, modes, stale), [values[s.position].traits for s in slots]
    recipe.blocking = any(each.source in ("plain", "foreign") for each in traits)
    recipe.foreign = any(each.source == "foreign" for each in traits)
    recipe.fault = analysis.fault
    checks = bool(analysis.checks) or target.checked
    recipe.reports = int(checks and target.info.dialect is not None and not code.is_native)
    recipe.steps = [Step(code, tuple((slot.first, k, None) for k, slot in enumerate(slots)))]
    recipe.prints = form.prints
    recipe.empty = not all(call.extent)
    recipe.splits = not code.is_native and prod(call.extent) > MOST_LAUNCHED
    recipe.items, recipe.operations = estimate(prod(call.extent)) or 1, analysis.operations
    varying = (s.window if any(isinstance(n, Int) for n in s.window or ()) else None for s in slots)
    recipe.fits = trace.compile(tuple(varying))
    for slot in slots:
        slot.window = slot.window and Window(*map(value_of, slot.window))
        slot.obstacle = analysis.obstacles.get(slot.first)
    complete(recipe, [values[slot.position] for slot in slots], profile)
    return recipe


def is_light(recipe: Recipe, chunks: int = 1) -> bool:
    """Whether each of so many chunks is known to do so little that an interrupt can wait for it."""
    return recipe.operations is not None and recipe.operations < _BRIEF_OPERATIONS * chunks


def complete(recipe: Recipe, operands: Sequence[Operand], profile: Profile) -> None:
    """Work out what follows from a recipe's slots, and from their operands in the traced call."""
    target, traits = recipe.kernel.target, [operand.traits for operand in operands]
    compiled = target.info.dialect is not None and not target.checked
    recipe.brief = compiled and (recipe.operations or _BRIEF_OPERATIONS) < _BRIEF_OPERATIONS
    most = sum(1 << each.size_class for each in traits)
    exactly = most > _PLANNED_EXACTLY and not recipe.is_share
    if not exactly and most <= target.info.limits.max_allocation:
        recipe.ample = 0 if any(t.order == "overlapping" for t in traits) else 4 * most + (1 << 16)
    for slot, operand in zip(recipe.slots, operands, strict=True):
        slot.facts = facts_of(slot, operand, slot.window, 1.0, 1 << 62)
    reprice(recipe, profile)


def _check_extent(extent: Shape, group: Shape | None) -> None:
    shown = tuple(map(value_of, extent))
    if not 1 <= len(extent) <= 3:
        raise ValueError(
            f"an extent has 1 to 3 parts, not {len(extent)}. Reshape the arrays, or loop over the "
            "other axes in the kernel."
        )
    if prod(extent) > _MOST_ITEMS:
        raise ValueError(f"extent {shown} has more than 2**48 items. Split the launch.")
    if group is None:
        return
    if len(group) != len(extent) or 0 in group:
        raise ValueError(f"group {group} needs a positive size for each part of extent {shown}")
    if any(length % size for length, size in zip(extent, group, strict=True)):
        rounded = tuple(-(-n // size) * size for n, size in zip(shown, group, strict=True))
        raise ValueError(
            f"group {group} does not divide extent {shown}. Round the extent up to {rounded} and "
            "guard the accesses, with barriers outside the guard."
        )
