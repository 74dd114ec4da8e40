"""A placed launch: the model's choices, the pipeline of each, and their timings."""

from __future__ import annotations

from collections.abc import Mapping
from time import perf_counter

from hetmem._kernel.contract import Call, Usage
from hetmem._kernel.recipe import Masks, Recipe
from hetmem._memory.lanes import Batch
from hetmem._memory.layout import Layout
from hetmem._placement import model
from hetmem._placement.model import Choice, Problem
from hetmem._placement.tuner import Tuner
from hetmem._runtime.engine import Engine
from hetmem._runtime.pipeline import Addresses, Passing, Pipeline, Placed
from hetmem._runtime.tracing import Observer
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

    def pipeline(self, number: int) -> Pipeline:
        found = self._pipelines.get(number)
        if found is None:
            choice = self.choices[number]
            passing = {
                p: Passing(self._layouts[p], self._usages[p], route, array.direct)
                for p, route, array in zip(
                    self.positions, choice.routes, self.problem.arrays, strict=True
                )
                if route != "zero_copy" and not (route == "copy" and p in self._replicated)
            }
            found = Pipeline(self.engine, self.recipe, passing, choice.chunk_rows)
            self._pipelines[number] = found
        return found

    def warmth(self) -> int:
        """A count that changes when a launch pays for something that later ones will not."""
        return self.engine.pool.grown + self.engine.programs.compiled

    def run_observed(
        self,
        number: int,
        batch: Batch,
        call: Call,
        addresses: Addresses,
        placed: Placed,
        written: Masks,
        observer: Observer,
    ) -> None:
        pipeline, began, device = self.pipeline(number), perf_counter(), self.engine.id
        choice = self.choices[number]
        routes = dict(zip(self.positions, choice.routes, strict=True))
        transfers = [
            (*ends, nbytes, f"`{self.recipe.parameters[p]}` of `{self.recipe.name}` is {verb}")
            for ends, sizes in (
                (("host", device), pipeline.inbound),
                ((device, "host"), pipeline.outbound),
            )
            for p, nbytes in sizes.items()
            if nbytes and observer.traces
            for verb in ["copied" if routes[p] == "copy" else "streamed"]
        ]
        for transfer in transfers:
            observer.permit(*transfer)
        pipeline.run(batch, call, addresses, placed, written)
        for transfer in transfers:
            observer.moved(*transfer, began)

    def reasons(self, number: int, problem: Problem) -> list[str]:
        reasons = model.explain(problem, self.profile, self.choices[number])
        timings = [
            f"{_label(choice)} {time_text(seconds)}"
            for n, choice in enumerate(self.choices)
            if (seconds := self.tuner.best_time(n)) is not None
        ]
        if len(timings) > 1 and not self.tuner.learning:
            return [f"{reason}; timed: {', '.join(timings)}" for reason in reasons]
        trial = "; a trial, as the estimates are close" if number else ""
        return [reason + trial for reason in reasons]


def _label(choice: Choice) -> str:
    names = {**model.PLACEMENTS, "relayed": "stream through the device"}
    return " + ".join(dict.fromkeys(names[route] for route in choice.routes))
