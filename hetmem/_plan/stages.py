"""Dividing a graph's kernels into stages, each of which is one chain or one call on its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from hetmem._memory.operand import Operand
from hetmem._placement import facts, model
from hetmem._placement.profile import Profile, first_guess
from hetmem._placement.tuning import LARGEST_SLOT, WORTH_CALIBRATING
from hetmem._plan.areas import Area, BreakError
from hetmem._plan.chain import Chain
from hetmem._plan.flow import Flow, Use, gather, together
from hetmem._plan.kernels import Target
from hetmem._plan.nodes import Node, is_temporary
from hetmem._plan.plan import problem_of
from hetmem._plan.recipe import is_light
from hetmem._plan.records import Frame, Recipe

_LARGE_TEMPORARIES = 2 * LARGEST_SLOT
"""On a device with no memory of its own, smaller ones are not worth cutting into chunks."""

Cache = Callable[[object, Callable[[], Recipe]], Recipe]
"""Gives the recipe that it has for a chain's form, or else makes one and keeps it."""


class Stage(NamedTuple):
    """It holds no address, so it serves every graph of its form."""

    members: Sequence[int]
    ended: str | None
    """Why the next kernel that has to follow it is not in it."""
    recipe: Recipe | None = None
    """None for a call on its own."""
    extent: tuple[int, ...] = ()
    areas: Sequence[Area] = ()


class _Run(NamedTuple):
    members: list[int]
    ended: str | None
    cut: bool


class Planner:
    def __init__(
        self,
        nodes: Sequence[Node],
        uses: Sequence[Use],
        flow: Flow,
        target: Target,
        profile: Profile,
        room: int,
    ) -> None:
        self._nodes, self._uses, self._flow = nodes, uses, flow
        self._target, self._profile, self._room = target, profile, room
        self._in_place = target.unified and target.info.shares_host_memory

    def stages(self, cache: Cache, divided: bool) -> list[Stage]:
        runs = self._divided_runs() if divided else self._runs()
        order, stop, stages = [self._uses[k] for run in runs for k in run.members], 0, []
        for members, ended, cut in runs:
            start, stop = stop, stop + len(members)
            if len(members) == 1:
                stages.append(Stage(members, ended))
                continue
            chain = self._chain(members, cut, False)
            local = {v for v in self._views(members) if self._flow.is_local(v, order, start, stop)}
            recipe = cache(chain.form(local), partial(chain.recipe, local, self._profile))
            stages.append(Stage(members, ended, recipe, chain.extent, chain.areas))
        return stages

    def _runs(self) -> list[_Run]:
        calls = range(len(self._nodes))
        if not self._must_stream(calls):
            whole = gather(calls, self._uses, self._why_not_whole, strangers=True)
            return [run for members, ended in whole for run in self._overlapped(members, ended)]
        runs = []
        for members, ended in gather(calls, self._uses, partial(self._why_not_cut, False)):
            if (
                self._in_place
                and not self._asks_to_stream(members)
                and not self._temporaries(members)
            ):
                runs += [_Run([call], None, False) for call in members]  # chunks would save nothing
            else:
                runs.append(_Run(members, ended, True))
        return runs

    def _divided_runs(self) -> list[_Run]:
        """They are the same for every device."""
        found = gather(range(len(self._nodes)), self._uses, self._why_not_divided)
        return [_Run(members, ended, True) for members, ended in found]

    def _why_not_divided(self, members: list[int]) -> str | None:
        try:
            chain = self._chain(members, True, False)
        except BreakError as error:
            return str(error)
        if chain.is_cyclic or chain.private_views - self._temporaries(members):
            return "one device would change rows that another reads"
        return None

    def _must_stream(self, calls: Sequence[int]) -> bool:
        operands = [self._flow.views[view] for view in self._views(calls)]
        most = self._room * 7 // 8  # the pool rounds sizes up
        if self._in_place:
            operands, most = list(filter(is_temporary, operands)), min(most, _LARGE_TEMPORARIES)
        sizes = _sizes(operands)
        too_large = max(sizes, default=0) > self._target.info.limits.max_allocation
        return too_large or sum(sizes) > most or self._asks_to_stream(calls)

    def _overlapped(self, members: list[int], ended: str | None) -> list[_Run]:
        """Calls that fit are still streamed if their plain arrays then cross only once."""
        plain = self._plain_bytes(self._views(members))
        if not self._in_place and plain >= WORTH_CALIBRATING and len(members) > 1:
            parts = list(gather(members, self._uses, partial(self._why_not_cut, True)))
            seen = Counter(view for part, _ in parts for view in self._with_neighbours(part))
            again = [view for view in self._views(members) if seen[view] > 1]
            if 32 * self._plain_bytes(again) <= plain and not any(
                self._spills(p) for p, _ in parts
            ):
                parts[-1] = parts[-1][0], parts[-1][1] or ended
                return [_Run(part, why, True) for part, why in parts]
        return [_Run(members, ended, False)]

    def _spills(self, members: list[int]) -> bool:
        """Whether streaming these calls would take a temporary off the device."""
        if len(members) == 1:
            return False
        others = together([k for k in range(len(self._nodes)) if k not in members], self._uses)
        private = self._chain(members, True, True).private_views & self._temporaries(members)
        return any(self._flow.is_met(view, others) for view in private)

    def _why_not_whole(self, members: list[int]) -> str | None:
        try:
            self._chain(members, False, True)
        except BreakError as error:
            return str(error)
        if self._in_place or not self._plain_bytes(self._views(members)):
            for node in (self._nodes[call] for call in members):
                if not is_light(node.recipe):
                    return f"{node.name} may run for long, and its data needs no moving"
        return None

    def _why_not_cut(self, resident: bool, members: list[int]) -> str | None:
        try:
            chain = self._chain(members, True, resident)
        except BreakError as error:
            return str(error)
        local, shares = self._temporaries(members), self._target.info.shares_host_memory
        recipe = chain.recipe(local, self._profile)
        frame = Frame(chain.extent, [*chain.operands(local)], (None,) * len(recipe.slots))
        situations: list[Any] = [
            facts.situation(slot.placement, not_in_place=slot.misfit if shares else "it is apart")
            if slot.movable
            else slot.fixed
            for slot in recipe.slots
        ]
        problem = problem_of(recipe, frame, situations, self._room)
        # An interpreter stands in for a device, so its own speed should not shape the plan.
        usual = first_guess(self._target.info.type, self._target.unified)
        return model.why_not_chained(problem, self._profile if self._target.info.dialect else usual)

    def _chain(self, members: Sequence[int], cut: bool, resident: bool) -> Chain:
        nodes, uses = [self._nodes[k] for k in members], [self._uses[k] for k in members]
        return Chain(nodes, uses, self._flow, cut, resident)

    def _views(self, calls: Iterable[int]) -> set[int]:
        return {view for call in calls for view in self._uses[call].views}

    def _with_neighbours(self, calls: Sequence[int]) -> list[int]:
        used = together(calls, self._uses)
        return [view for view in range(len(self._flow.views)) if self._flow.is_met(view, used)]

    def _temporaries(self, calls: Iterable[int]) -> set[int]:
        return {view for view in self._views(calls) if is_temporary(self._flow.views[view])}

    def _plain_bytes(self, views: Collection[int]) -> int:
        operands = (self._flow.views[view] for view in views)
        return sum(_sizes(each for each in operands if each.storage is None))

    def _asks_to_stream(self, calls: Iterable[int]) -> bool:
        recipes = (self._nodes[call].recipe for call in calls)
        return any(s.placement == "stream" for recipe in recipes if recipe for s in recipe.slots)


def _sizes(operands: Iterable[Operand]) -> list[int]:
    """What each distinct array would take of a device's room."""
    sizes: dict[object, int] = {}
    for operand in operands:
        storage = operand.storage
        if storage is None and operand.site is None:
            sizes[operand.start, operand.stop] = min(operand.nbytes, operand.stop - operand.start)
        elif storage is not None and storage.residence == "follows":
            sizes[storage] = storage.packed_bytes
    return list(sizes.values())
