"""Measuring cells, each the rivals of one size, and foreseeing which are too slow to run."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from hetmem._bench.case import PLACEMENTS, Arena, Data, placements
from hetmem._bench.results import Result, results_of
from hetmem._bench.timing import Contest, Timing
from hetmem._bench.workloads import Named
from hetmem._units import size_text, time_text

_FIRST_SIZE = 16 << 10
_FORCED = [placement for placement in PLACEMENTS if placement != "auto"]
_SLOWEST_LOSER, _SLOWEST_WINNER = 2.0, 10.0


class Forecast:
    """Foresees from a smaller cell which runs of a larger one are not worth their time.

    A launch cannot be stopped once it has begun, and some take minutes: atomics into host memory
    across a bus, say. Keep one forecast for each series of cells that differ only in size.
    """

    def __init__(self) -> None:
        self._rates: dict[str, float] = {}

    def learn(self, nbytes: int, timings: Mapping[str, Timing]) -> None:
        self._rates |= {name: min(t.samples) / nbytes for name, t in timings.items() if t.samples}

    def seconds(self, nbytes: int) -> dict[str, float]:
        """Each rival's time for one run, taking the work to be linear in its size."""
        return {name: rate * nbytes for name, rate in self._rates.items()}

    def hopeless(self, nbytes: int, loser: float, winner: float) -> dict[str, str]:
        """Reasons to skip: a rival that is over `loser` seconds and thrice the best; `auto` only
        if it is far over `winner`; and all if even the best is over `winner`."""
        times = self.seconds(nbytes)
        best = min((time for name, time in times.items() if name != "auto"), default=0.0)
        return {
            name: f"over the time budget: going by a smaller size, a run takes {time_text(time)}"
            for name, time in ({"auto": best} | times).items()
            if best > winner or time > (4 * winner if name == "auto" else max(loser, 3 * best))
        }


@dataclass
class Series:
    """The placements of one workload on one kind of data, at growing sizes."""

    arena: Arena
    workload: Named
    data: Data = "pageable"
    tell: Callable[..., object] = lambda *_: None
    forecast: Forecast = field(default_factory=Forecast)

    def measure(
        self,
        nbytes: int,
        budget: float,
        skip: Mapping[str, str] = {},
        names: Sequence[str] = PLACEMENTS,
        traced: Collection[str] = PLACEMENTS,
    ) -> list[Result]:
        prepare = partial(placements, size=nbytes, workload=self.workload, data=self.data)
        tell = partial(self.tell, size_text(nbytes))
        timings = Contest(prepare, self.arena).once(names, budget, traced, skip, tell)
        self.forecast.learn(nbytes, timings)
        case = self.arena.acc.id, self.workload.name, self.workload.reuse, nbytes, self.data
        return results_of(case, timings)

    def largest(self, goal: int, patience: float) -> list[Result]:
        """The cell of `goal` bytes, or the last in which a run of each placement takes under
        `patience` seconds in all. Probes of smaller sizes tell which that is."""
        size = min(_FIRST_SIZE, goal)
        while size < goal:
            probe = self.measure(size, 0, self._skip(size, patience), _FORCED, ())
            following = self._next(size, 16, goal, patience)
            if following is None or not any(result.samples for result in probe):
                size = goal if following else size
                break
            size = following
        return self.measure(size, 0.3, self._skip(size, patience))

    def every(self, goal: int, patience: float) -> Iterator[list[Result]]:
        """The cells at all sizes within reach, smallest first."""
        size: int | None = min(_FIRST_SIZE, goal)
        while size is not None:
            yield self.measure(size, 0.05, self._skip(size, patience))
            size = self._next(size, 4, goal, patience)

    def _skip(self, size: int, patience: float) -> dict[str, str]:
        return self.forecast.hopeless(size, min(2 * patience, _SLOWEST_LOSER), _SLOWEST_WINNER)

    def _next(self, size: int, leap: int, goal: int, patience: float) -> int | None:
        for following in (min(size * step, goal) for step in (leap, 4)):
            skipped = self.forecast.hopeless(following, patience, float("inf"))
            times = self.forecast.seconds(following)
            total = sum(times.get(name, 0) for name in _FORCED if name not in skipped)
            if following > size and total <= patience:
                return following
        return None
