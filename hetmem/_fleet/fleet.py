"""The accelerators of a queue, and what has been learnt of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from hetmem._errors import HetmemError, is_interrupt
from hetmem._execute.engine import Engine
from hetmem._execute.launch import Launch
from hetmem._fleet import forecast
from hetmem._fleet.forecast import Rates
from hetmem._memory.timeline import Failure
from hetmem._placement.contest import Contest, Way


class Fleet:
    """All queues over the same accelerators share one.

    Its `reserves` get only what no other can run: other backends for the same devices, say.
    """

    def __init__(self, engines: tuple[Engine, ...], reserves: tuple[Engine, ...]) -> None:
        self.engines, self.reserves = engines, reserves
        self.all = (*engines, *reserves)
        self.hardware = hardware_of(self.all)
        self.gpu = next((engine for engine in engines if engine.info.type != "cpu"), None)
        self.host = next((engine for engine in engines if engine.unified), engines[0])
        self.rates: WeakKeyDictionary[Any, Rates] = WeakKeyDictionary()
        """By form."""
        self.graphs: dict[object, Contest] = {}
        """The contests of the latest graphs, by their form."""
        self.force: Callable[[Contest], Way | None] | None = None
        """For tests: overrides the choice."""

    def contest(
        self, offer: Callable[[Engine], list[Launch]], rates: Rates, items: float, splits: bool
    ) -> Contest:
        """Among the engines for which `offer` gives the launches, and does not raise."""
        found: dict[Engine, tuple[list[Launch], Way]] = {}
        refused: list[Failure] = []  # an exception would keep the caller's buffers from closing
        for engine in self.all:
            if found and engine in self.reserves and self._suffice(found):
                break
            try:
                found[engine] = (jobs := offer(engine)), forecast.way_of(jobs, engine, rates)
            except (HetmemError, ValueError) as error:
                if is_interrupt(error):
                    raise
                refused.append(Failure(error))
        if not found:
            raise refused[0].report()
        exact = [engine for engine in found if engine.info.doubles]
        if 0 < len(exact) < len(found) and any(map(forecast.has_doubles, found[exact[0]][0])):
            found = {engine: found[engine] for engine in exact}
        if any(engine not in self.reserves for engine in found):
            found = {engine: found[engine] for engine in found if engine not in self.reserves}
        for engine, (_, way) in found.items():
            way.hardware = self.hardware[engine]
        return Contest([way for _, way in found.values()], items, splits)

    def _suffice(self, found: dict[Engine, Any]) -> bool:
        """A reserve with doubles is asked too, if none so far has them."""
        return any(e.info.doubles for e in found) or not any(e.info.doubles for e in self.all)


fleet_of = cache(Fleet)


def hardware_of(engines: Sequence[Engine]) -> dict[Engine, object]:
    """Equal for engines that are one device. A backend lists each of its devices once."""
    seen, found = Counter[object](), dict[Engine, object]()
    for engine in engines:
        info = engine.info
        if info.type in ("cpu", "integrated_gpu"):
            found[engine] = info.type
        else:
            listing = engine.backend, info.driver, info.name
            found[engine] = info.name, seen[listing]
            seen[listing] += 1
    return found
