"""Composing launches into a chain, which runs as one launch does: whole, or a chunk at a time.

In a chunk, each kernel also runs the items that later ones need beyond the chunk's own. So chunks
are independent, and the halos are found by going backwards through the chain.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from math import lcm, prod
from typing import Any, NamedTuple

from hetmem._kernel.contract import Usage
from hetmem._memory.operand import Operand
from hetmem._memory.tracker import READS, WRITES
from hetmem._placement import facts
from hetmem._placement.profile import Profile
from hetmem._placement.tuning import HABIT
from hetmem._plan.areas import Area, Array, BreakError, Touch, arrays_of
from hetmem._plan.chunks import MOST_LAUNCHED
from hetmem._plan.flow import LONGEST, TOO_LONG, Flow, Use
from hetmem._plan.kernels import Target
from hetmem._plan.nodes import Node, is_temporary
from hetmem._plan.recipe import complete
from hetmem._plan.records import Recipe, Slot
from hetmem._plan.slots import why_whole
from hetmem._plan.steps import Step, Window


class Joined(NamedTuple):
    """What a chain's recipe has for a kernel."""

    name: str
    target: Target
    reductions: tuple[Any, ...]
    group: None = None
    is_native: bool = False


class Chain:
    """Raises `BreakError`. With `resident`, no buffer may be taken off the device to be cut."""

    def __init__(
        self, nodes: Sequence[Node], uses: Sequence[Use], flow: Flow, cut: bool, resident: bool
    ) -> None:
        self._nodes, self._cut, self._views = nodes, cut, flow.views
        if len(nodes) > LONGEST:
            raise BreakError(TOO_LONG)
        touches: dict[int, list[Touch]] = {}
        for step, (node, use) in enumerate(zip(nodes, uses, strict=True)):
            if (alone := node.alone()) is not None:
                raise BreakError(alone)
            if node.recipe.splits and not cut:
                raise BreakError(f"{node.name} has too many items for one launch")
            for slot, view, window in zip(
                node.recipe.slots, use.views, node.frame.windows, strict=True
            ):
                window = (window or slot.window) if cut and slot.movable else None
                touches.setdefault(view, []).append(Touch(step, node, slot, view, window))
        self._arrays = arrays_of(touches, flow)
        self._by_step: list[list[tuple[Array, Touch]]] = [[] for _ in nodes]
        for array in self._arrays:
            _check_placements(array)
            for touch in array.touches:
                self._by_step[touch.step].append((array, touch))
        self._items, self.is_cyclic = [Window()] * len(nodes), False
        self.extent: tuple[int, ...] = (1,)
        if cut:
            self._choose_cuts()
            self._find_rates()
            self._compose(resident)

    @property
    def areas(self) -> list[Area]:
        """For each slot."""
        return [array.area for array in self._arrays]

    @property
    def private_views(self) -> set[int]:
        return {touch.view for array in self._arrays if array.private for touch in array.touches}

    def _choose_cuts(self) -> None:
        for array in self._arrays:
            axes = {0 if touch.inset else touch.slot.usage.axis for touch in array.touches}
            whole = [touch for touch in array.touches if touch.window is None]
            forced = [t for t in array.touches if t.slot.placement in ("copy", "zero_copy")]
            array.cut, array.axis = not (whole or forced) and len(axes) == 1, min(axes)
            if array.cut or not array.writers or len({t.step for t in array.touches}) == 1:
                continue
            if whole:
                raise BreakError(_why_whole(whole[-1]))
            if forced:
                raise BreakError(f"{forced[0].name} has placement {forced[0].slot.placement!r}")
            first = array.touches[0]
            other = next(t for t in array.touches if t.slot.usage.axis != first.slot.usage.axis)
            raise BreakError(
                f"the index goes along axis {first.slot.usage.axis} of {first.name}, and along "
                f"axis {other.slot.usage.axis} of {other.name}"
            )
        for node, found in zip(self._nodes, self._by_step, strict=True):
            if not any(array.cut for array, _ in found):
                whole = [touch for _, touch in found if touch.window is None]
                whole.sort(key=lambda touch: touch.operand.nbytes)
                raise BreakError(_why_whole(whole[-1]) if whole else f"{node.name} cuts no array")
        written = [array for array in self._arrays if array.cut and array.writers]
        self.is_cyclic = any(array.wraps for array in written)

    def _find_rates(self) -> None:
        """How many items of each kernel, and rows of each array, go to one row of the chain."""
        nodes, rates, parts = self._nodes, dict[int, int](), []
        for seed in range(len(nodes)):
            if seed in rates:
                continue
            found, pending, seen = {seed: Fraction(1)}, [seed], set[Array]()
            for step in pending:
                for array, touch in self._by_step[step]:
                    others = array.touches if array.cut and array not in seen else ()
                    seen.add(array)
                    for other in others:
                        assert touch.window and other.window
                        rate = found[step] * touch.window.rate / other.window.rate
                        if other.step not in found:
                            pending.append(other.step)
                        if found.setdefault(other.step, rate) != rate:
                            raise BreakError(f"{touch.name} and {other.name} differ in their pace")
            groups = (
                rate / (nodes[step].recipe.kernel.group or (1,))[0] for step, rate in found.items()
            )
            whole = lcm(*(share.denominator for share in groups))
            rates |= {step: int(rate * whole) for step, rate in found.items()}
            parts.append((found, max(-(-nodes[k].frame.extent[0] // rates[k]) for k in found)))
        for found, rows in parts:  # so that parts which share no rows end together
            for step in found:
                rates[step] *= rows // min(rows for _, rows in parts)
        self._items = [Window(rates[step]) for step in range(len(nodes))]
        rows = max(-(-node.frame.extent[0] // rates[step]) for step, node in enumerate(nodes))
        for array in self._arrays:
            if array.cut and (window := array.touches[0].window) is not None:
                array.rate = rates[array.touches[0].step] * window.rate
                lows = {touch.window.low for touch in array.writers if touch.window}
                if len(lows) == 1 and not self.is_cyclic:
                    array.owned = Window(array.rate, *[lows.pop()] * 2)
                elif lows:
                    array.owned = Window(array.rate)
                    rows = max(rows, -(-array.length // array.rate))
        widest = max(rates[step] * prod(node.frame.extent[1:]) for step, node in enumerate(nodes))
        self.extent = rows, widest
        if self.is_cyclic:
            cut = [array for array in self._arrays if array.cut]
            even = all(
                node.frame.extent[0] == rows * rates[step] for step, node in enumerate(nodes)
            )
            if not even or not all(a.length == rows * a.rate and a.is_round for a in cut):
                touch = next(t for a in cut if a.writers for t in a.touches if t.slot.usage.wraps)
                raise BreakError(
                    f"a subscript of {touch.name} may go round the array's end, and the kernels "
                    "and views beside it do not all have the same rows"
                )

    def _compose(self, resident: bool) -> None:
        for array in self._arrays:
            array.held = array.needed = array.owned
        for step in reversed(range(len(self._nodes))):
            found = [
                (a, touch, touch.window)
                for a, touch in self._by_step[step]
                if a.cut and touch.window
            ]
            low = high = 0
            for array, touch, window in found:
                if touch.slot.writes and array.needed is not None:
                    low = min(low, (array.needed.low - window.high) // window.rate)
                    high = max(high, -((window.low - array.needed.high) // window.rate))
            size = (self._nodes[step].recipe.kernel.group or (1,))[0]
            items = Window(self._items[step].rate, low // size * size, -(-high // size) * size)
            self._items[step] = items
            for array, touch in self._by_step[step] if low or high else ():
                if touch.slot.writes and not array.cut:
                    raise BreakError(
                        f"{_why_whole(touch)}; so its items cannot run again for a later "
                        "kernel's halo"
                    )
            for array, touch, _ in found:
                array.needed = None if array.is_overwritten_by(touch) else array.needed
            for array, touch, window in found:
                rows = window.after(items)
                array.held = rows.hull(array.held)
                array.needed = rows.hull(array.needed) if touch.slot.usage.reads else array.needed
        for array in self._arrays:
            storage = None if is_temporary(array.operand) else array.operand.storage
            if array.private and storage and (resident or storage.residence != "follows"):
                raise BreakError(f"{array.writers[0].name} stays whole where it is")
            if (
                array.held
                and (array.held.high - array.held.low) * self.extent[1]
                > MOST_LAUNCHED * array.rate // 4
            ):
                raise BreakError(f"the halo of {array.touches[0].name} would be too deep")

    def form(self, local: Collection[int]) -> object:
        """Chains of one form can share a recipe. `local` are the views that need not outlive it."""
        arrays = [
            (
                (array.area.word, array.operand.kind, array.held, array.needed, array.owned),
                tuple((t.step, t.slot, t.inset, t.view in local) for t in array.touches),
            )
            for array in self._arrays
        ]
        return (
            self._cut,
            self.is_cyclic,
            *(node.recipe for node in self._nodes),
            *self._items,
            *arrays,
        )

    def operands(self, local: Collection[int]) -> list[Operand]:
        return [each.area.operand(self._views, each.is_local(local)) for each in self._arrays]

    def recipe(self, local: Collection[int], profile: Profile) -> Recipe:
        nodes, recipes = self._nodes, [node.recipe for node in self._nodes]
        slots = [self._slot(k, array, local) for k, array in enumerate(self._arrays)]
        modes = [READS * (not slot.usage.overwrites) + WRITES * slot.writes for slot in slots]
        names = ", ".join(dict.fromkeys(recipe.kernel.name for recipe in recipes))
        reductions = tuple(each for recipe in recipes for each in recipe.kernel.reductions)
        made = Recipe(Joined(names, recipes[0].kernel.target, reductions), slots, modes, [])
        numbers, made.steps = {array: k for k, array in enumerate(self._arrays)}, []
        for recipe, found, items in zip(recipes, self._by_step, self._items, strict=True):
            arrays = tuple(sorted((t.slot.first, numbers[a], t.inset) for a, t in found))
            place, report = len(slots) + len(made.steps), made.reports if recipe.reports else None
            window = items if self._cut else None
            made.steps.append(Step(recipe.kernel, arrays, window, self.is_cyclic, place, report))
            made.reports += recipe.reports
            made.rework += (items.high - items.low) / items.rate / len(nodes)
        windows = (None,) * len(slots)
        made.fits = lambda extent, values: windows
        made.blocking = any(recipe.blocking for recipe in recipes)
        made.foreign = any(recipe.foreign for recipe in recipes)
        made.splits = any(recipe.splits for recipe in recipes)
        made.items = prod(self.extent)
        if all(recipe.operations is not None for recipe in recipes):
            made.operations = sum(node.recipe.operations * _scale(node) for node in nodes)
        complete(made, self.operands(local), profile)
        made.ample *= not self._cut
        return made

    def _slot(self, number: int, array: Array, local: Collection[int]) -> Slot:
        parts = [touch.slot for touch in array.touches]
        usages: list[Usage] = [part.usage for part in parts]
        first = [touch for touch in array.touches if touch.step == array.touches[0].step]
        overwrites = len(first) == 1 and array.is_overwritten_by(first[0])
        counts: list[Any] = [usage.touches for usage in usages]
        scales = (_scale(touch.node) for touch in array.touches)
        named = min(array.touches, key=lambda touch: touch.node.transfer is not None)
        slot = Slot(number, number, named.slot.name, bool(array.writers), deque(maxlen=HABIT))
        slot.user = named.node.name
        slot.usage = Usage(
            reads=not overwrites and any(usage.reads for usage in usages),
            writes=slot.writes,
            atomic=any(usage.atomic for usage in usages),
            overwrites=overwrites,
            halo=None,
            touches=None if None in counts else sum(map(prod, zip(counts, scales, strict=True))),
            sequential=all(usage.sequential for usage in usages),
            wraps=self.is_cyclic or array.wraps,
            axis=array.axis,
        )
        slot.obstacle = next((part.obstacle for part in parts if part.obstacle), None)
        if array.cut:
            slot.window, slot.ways = array.held, (array.needed, array.owned)
        if array.is_local(local):
            slot.usage = replace(slot.usage, reads=False, writes=False, overwrites=True)
            slot.writes = slot.movable = False
            slot.note = "a temporary, which never leaves the device"
            slot.fixed = facts.PASSING if array.cut else facts.SCRATCH
            return slot
        packs, slot.private = array.operand.traits.packs, array.private
        slot.movable = parts[0].movable
        slot.placement = next((p.placement for p in parts if p.placement != "auto"), "auto")
        slot.note = parts[0].note
        slot.misfit = next((part.misfit for part in parts if part.misfit), None)
        if not slot.private:
            slot.keeps = packs and all(part.keeps for part in parts)
            slot.settles_on_device = packs and all(part.settles_on_device for part in parts)
            slot.settles_in_place = all(part.settles_in_place for part in parts)
        return slot


def _scale(node: Node) -> float:
    """How many times more items a call has than the one for which its recipe was made."""
    return float(prod(node.frame.extent) / node.recipe.items)


def _why_whole(touch: Touch) -> str:
    if touch.inset is not None and touch.slot.window is not None:
        return f"the index does not go along the slowest axis of {touch.name}, one of several views"
    return f"{touch.name} {why_whole(touch.slot) or 'is used whole'}"


def _check_placements(array: Array) -> None:
    asked = {touch.slot.placement: touch for touch in array.touches}
    asked.pop("auto", None)
    if len(asked) > 1:
        raise BreakError(" and ".join(t.name for t in asked.values()) + " differ in placement")
