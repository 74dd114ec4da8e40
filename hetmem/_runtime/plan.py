"""A placed launch: the model's choices, the pipeline of each, and their timings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from hetmem._kernel.contract import Usage
from hetmem._kernel.recipe import Recipe
from hetmem._memory.layout import Layout
from hetmem._placement import model
from hetmem._placement.model import Choice, Problem, Route
from hetmem._placement.tuner import Tuner
from hetmem._runtime.engine import Engine
from hetmem._runtime.pipeline import Pipeline
from hetmem._transfer.schedule import Passing
from hetmem._units import time_text


class Plan:
    """`layouts` are those of the problem's arrays, by position. Their addresses are not used."""

    def __init__(
        self,
        engine: Engine,
        recipe: Recipe,
        problem: Problem,
        layouts: Mapping[int, Layout],
        usages: Mapping[int, Usage],
        replicated: frozenset[int],
    ) -> None:
        self.engine = engine
        self.recipe = recipe
        self.problem = problem
        self.profile = engine.profile
        self.positions = tuple(layouts)
        self.choices = model.choose(problem, self.profile)
        self.tuner = Tuner(len(self.choices))
        self._layouts = layouts
        self._usages = usages
        self._replicated = replicated
        self._pipelines: dict[int, Pipeline] = {}

    def routes(self, number: int) -> dict[int, Route]:
        return dict(zip(self.positions, self.choices[number].routes, strict=True))

    def pipeline(self, number: int) -> Pipeline:
        found = self._pipelines.get(number)
        if found is None:
            passing = {
                p: Passing(
                    self._layouts[p], self._usages[p], route != "copy", route != "staged", a.direct
                )
                for (p, route), a in zip(
                    self.routes(number).items(), self.problem.arrays, strict=True
                )
                if route != "zero_copy" and not (route == "copy" and p in self._replicated)
            }
            choice = self.choices[number]
            found = Pipeline(self.engine, self.recipe, passing, choice.chunk_rows, choice.pace)
            self._pipelines[number] = found
        return found

    def warmth(self) -> int:
        """A count that changes when a launch pays for something that later ones will not."""
        return self.engine.pool.grown + self.engine.programs.compiled + len(self._pipelines)

    def transfers(self, number: int) -> Iterator[tuple[str, str, int, str]]:
        """The source, target, size and reason of what passes through temporary memory."""
        schedule, device = self.pipeline(number).schedule, self.engine.id
        for source, target, sizes in (
            ("host", device, schedule.inbound),
            (device, "host", schedule.outbound),
        ):
            for position, nbytes in sizes.items():
                verb = "copied" if self.routes(number)[position] == "copy" else "streamed"
                name = self.recipe.parameters[position]
                if nbytes:
                    yield source, target, nbytes, f"`{name}` of `{self.recipe.name}` is {verb}"

    def reasons(self, number: int, problem: Problem) -> list[str]:
        reasons = model.explain(problem, self.profile, self.choices[number])
        timings = [
            f"{_label(choice)} {time_text(seconds)}"
            for n, choice in enumerate(self.choices)
            if (seconds := self.tuner.time(n)) is not None
        ]
        if len(timings) > 1 and not self.tuner.learning:
            return [f"{reason}; timed: {', '.join(timings)}" for reason in reasons]
        trial = "; a trial, as the estimates are close" if number else ""
        return [reason + trial for reason in reasons]


def _label(choice: Choice) -> str:
    names = {**model.PLACEMENTS, "relayed": "stream through the device"}
    return " + ".join(dict.fromkeys(names[route] for route in choice.routes))
