"""Choosing the sizes at which to compare placements, so that a slow device ends in good time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hetmem._bench.arrays import Array
from hetmem._bench.case import PLACEMENTS, Arena, Data
from hetmem._bench.cells import Forecast, measure
from hetmem._bench.results import Result
from hetmem._bench.workloads import Workload

_FIRST_SIZE = 16 << 10
_FORCED = [placement for placement in PLACEMENTS if placement != "auto"]
_SLOWEST_LOSER, _SLOWEST_WINNER = 2.0, 10.0


@dataclass(frozen=True)
class Comparison:
    """Climbs from a small size to that of `values`, foreseeing each step's time from the last."""

    values: Array
    data: Data
    patience: float
    """Stop short of a size at which one run of each forced placement takes more seconds."""

    def largest(self, arena: Arena, workload: Workload) -> list[Result]:
        """The cell at the largest size within reach."""
        forecast = Forecast()
        size = min(_FIRST_SIZE, self.values.nbytes)
        while size < self.values.nbytes:
            probe = self._cell(arena, workload, forecast, size, 0)
            following = self._next(forecast, size, 16)
            if following is None or not any(result.samples for result in probe):
                size = self.values.nbytes if following else size
                break
            size = following
        return self._cell(arena, workload, forecast, size, 0.3)

    def every(self, arena: Arena, workload: Workload) -> Iterator[list[Result]]:
        """The cells at all sizes within reach, smallest first."""
        forecast = Forecast()
        size: int | None = min(_FIRST_SIZE, self.values.nbytes)
        while size is not None:
            yield self._cell(arena, workload, forecast, size, 0.05)
            size = self._next(forecast, size, 4)

    def _next(self, forecast: Forecast, size: int, leap: int) -> int | None:
        for following in (min(size * step, self.values.nbytes) for step in (leap, 4)):
            skipped = forecast.hopeless(following, self.patience, float("inf"))
            times = forecast.seconds(following)
            total = sum(times.get(name, 0) for name in _FORCED if name not in skipped)
            if following > size and total <= self.patience:
                return following
        return None

    def _cell(
        self, arena: Arena, workload: Workload, forecast: Forecast, size: int, budget: float
    ) -> list[Result]:
        cell = measure(
            arena,
            workload,
            workload.pose(self.values[: size // 4]),
            size,
            self.data,
            budget=budget,
            placements=PLACEMENTS if budget else _FORCED,
            traced=PLACEMENTS if budget else (),
            skip=forecast.hopeless(size, min(2 * self.patience, _SLOWEST_LOSER), _SLOWEST_WINNER),
        )
        forecast.learn(cell)
        return cell
