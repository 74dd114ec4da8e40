"""A share of a launch: some of its rows, as a launch of its own on views of its arrays.

Its kernels still see the whole extent and the whole arrays, as they do in a chunk.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis.updates import identity
from hetmem._kernel.contract import SCRATCH_BYTES
from hetmem._memory.operand import Operand
from hetmem._memory.tracker import READS, WRITES
from hetmem._placement.facts import NO_HOST_ATOMICS
from hetmem._placement.profile import Profile
from hetmem._placement.tuning import HABIT
from hetmem._plan.chunks import with_length
from hetmem._plan.recipe import complete
from hetmem._plan.records import Frame, Recipe, Slot
from hetmem._plan.steps import Window

_COMBINED = {
    "add": "iufc",
    "multiply": "iuf",
    "minimum": "iuf",
    "maximum": "iuf",
    "bitwise_and": "iu",
    "bitwise_or": "iu",
    "bitwise_xor": "iu",
}
"""By the ufunc that combines partial results, the kinds of dtype for which it does."""
_MOST_RECIPES = _MOST_FRAMES = 16
_KEPT = (
    *("usage", "window", "obstacle", "user", "fixed", "placement", "note", "movable", "misfit"),
    *("alignment", "keeps", "settles_on_device", "settles_in_place"),
)


class Band(NamedTuple):
    """The last of a share's values: where it lies in the whole launch."""

    first: int
    origins: tuple[int, ...]
    """For each slot, the row of the whole array at which its view starts, or -1 if it is whole."""


def reduced_slots(recipe: Recipe, frame: Frame) -> dict[int, np.ufunc] | None:
    """By slot, what combines the shares' partial results. None if the launch cannot be split."""
    special = recipe.stale or recipe.prints or recipe.fault or recipe.foreign or recipe.empty
    if special or recipe.kernel.is_native or recipe.kernel.target.checked:
        return None
    if any(step.items is None or step.wraps for step in recipe.steps):
        return None
    found = {}
    for k, slot in enumerate(recipe.slots):
        operand = frame.values[slot.position]
        if slot.private or slot.placement == "zero_copy" or operand.home or not operand.nbytes:
            return None
        if slot.writes and (slot.window is None or not operand.strides[slot.usage.axis]):
            if (combiner := _combiner(recipe, k, operand)) is None:
                return None
            found[k] = combiner
    return found


def _combiner(recipe: Recipe, k: int, operand: Operand) -> np.ufunc | None:
    """The one operation of the reductions into a slot, if nothing else uses it."""
    dtype = operand.dtype
    users = [(s.kernel, *each) for s in recipe.steps for each in s.arrays if each[1] == k]
    if len(users) > 1 or operand.nbytes > SCRATCH_BYTES or not dtype.isnative or dtype.char == "e":
        return None
    kernel, position, _, inset = users[0]
    ours = [each for each in kernel.reductions if each.element.array.position == position]
    if inset is not None or len({each.operation for each in ours}) != 1:
        return None
    name, reduced = ours[0].operation, {id(e) for each in ours for e in each.elements}
    if dtype.kind not in _COMBINED.get(name, ""):
        return None
    if name != "add" and any(each.dtype != dtype for each in ours):
        return None
    for node in ir.walk(*kernel.spec.body):
        is_ours = isinstance(node, ir.Element) and node.array.position == position
        if is_ours and id(node) not in reduced:
            return None
    combiner: np.ufunc = getattr(np, name)
    return combiner


def partial_result(target: Operand, combiner: np.ufunc) -> np.ndarray[Any, Any]:
    return np.full(target.shape, identity(combiner.__name__, target.dtype), target.dtype)


def share_of(
    recipe: Recipe,
    frame: Frame,
    first: int,
    count: int,
    partials: Mapping[int, Operand],
    profile: Profile,
) -> tuple[Recipe, Frame] | None:
    """None if these rows cannot run apart. `partials` stand in for the reduced slots.

    A loop's frames are kept, since a frame holds the driver's launches and a new one has none.
    """
    key, known = (frame, first, count), recipe.share_frames
    found = known.get(key) or _share(recipe, frame, first, count, partials, profile)
    if found is not None and not partials and key not in known:
        recipe.share_frames = {**(known if len(known) < _MOST_FRAMES else {}), key: found}
    return found


def _share(
    recipe: Recipe,
    frame: Frame,
    first: int,
    count: int,
    partials: Mapping[int, Operand],
    profile: Profile,
) -> tuple[Recipe, Frame] | None:
    operands, windows, origins = list[Operand](), list[Window | None](), list[int]()
    for k, (slot, window) in enumerate(zip(recipe.slots, frame.windows, strict=True)):
        operand, origin = partials.get(k) or frame.values[slot.position], -1
        if (window := None if k in partials else window or slot.window) is not None:
            rate, low, high = window = Window(*window)
            rows = _rows(slot, operand, *window.of(first, count))
            if rows is None and slot.writes:
                return None
            if rows is not None:
                origin, operand = rows[0], _view(operand, slot.usage.axis, *rows)
            shift = rate * first - max(origin, 0)
            window = Window(rate, low + shift, high + shift)
        operands.append(operand)
        windows.append(window)
        origins.append(origin)
    extent = (count, *frame.extent[1:])
    key = (count.bit_length(), *(operand.kind for operand in operands))
    share = recipe.shares.get(key)
    if share is None:
        share = _recipe(recipe, operands, partials, prod(extent), profile)
        recipe.shares = {
            **(recipe.shares if len(recipe.shares) < _MOST_RECIPES else {}),
            key: share,
        }
    calls = [frame] if recipe.steps[0].place is None else frame.values[len(operands) :]
    return share, Frame(extent, [*operands, *calls, Band(first, tuple(origins))], tuple(windows))


def _rows(slot: Slot, operand: Operand, start: int, stop: int) -> tuple[int, int] | None:
    """The first row and the count that a share needs of an array, or None if it takes all."""
    length = operand.shape[slot.usage.axis]
    goes_round = slot.usage.wraps and (start < 0 or stop > length)
    if goes_round or not operand.strides[slot.usage.axis] or operand.traits.mode == "constant":
        return None
    start, stop = max(start, 0), min(stop, length)
    return (start, stop - start) if start < stop else None


def _view(whole: Operand, axis: int, first: int, count: int) -> Operand:
    traits, address = whole.traits, whole.address + first * whole.strides[axis]
    layout = address, with_length(whole.shape, axis, count), whole.strides, whole.dtype
    use = traits.source, traits.writable, traits.mode, traits.placement
    view = Operand(*layout, whole.storage, None, *use)
    view.borrowed = whole.borrowed
    return view


def _recipe(
    whole: Recipe,
    operands: list[Operand],
    partials: Mapping[int, Operand],
    items: int,
    profile: Profile,
) -> Recipe:
    slots, host_atomics = [], whole.kernel.target.info.host_atomics
    for k, (old, operand) in enumerate(zip(whole.slots, operands, strict=True)):
        slot, scale = (
            Slot(old.first, k, old.name, old.writes, deque(maxlen=HABIT)),
            items / whole.items,
        )
        for name in _KEPT:
            setattr(slot, name, getattr(old, name))
        slot.usage = replace(old.usage, touches=old.usage.touches and old.usage.touches * scale)
        if k in partials:
            slot.window, slot.placement, slot.note = None, "auto", "a share's partial result"
            slot.usage = replace(slot.usage, overwrites=False)
            slot.misfit = NO_HOST_ATOMICS if old.usage.atomic and not host_atomics else None
        if operand.storage is None or not operand.traits.packs:
            slot.keeps = slot.keeps and operand.storage is not None and not old.usage.atomic
            slot.settles_on_device = False
        slots.append(slot)
    modes = [READS | WRITES if k in partials else mode for k, mode in enumerate(whole.modes)]
    made = Recipe(whole.kernel, slots, modes, [])
    made.steps = [step._replace(place=len(slots) + n) for n, step in enumerate(whole.steps)]
    if whole.steps[0].place is None and whole.reports:
        made.steps = [made.steps[0]._replace(report=0)]
    made.is_share, made.reports, made.splits = True, whole.reports, whole.splits
    made.items, made.rework = items, whole.rework
    made.operations = whole.operations and whole.operations * items / whole.items
    complete(made, operands, profile)
    made.tuners = whole.tuners  # a share takes what the whole launch's trials have shown
    made.ample *= whole.steps[0].place is None
    return made
