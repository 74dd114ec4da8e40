"""The table with which `hetmem compare` ends: where each workload is best run."""

from collections.abc import Iterator, Sequence
from functools import partial

import hetmem as hm
from hetmem._api.hardware import queue_among
from hetmem._bench.arrays import Array
from hetmem._bench.case import Arena, Data
from hetmem._bench.display import Block, Cell, Line, Table
from hetmem._bench.results import Result
from hetmem._bench.scenarios import choice
from hetmem._bench.timing import Contest, Timing
from hetmem._bench.workloads import Named
from hetmem._units import size_text, time_text

_HEADER = ("workload", "size", "best accelerator", "", "default queue", "", "NumPy")


class Closing:
    def __init__(self, selected: Sequence[hm.Accelerator], values: Array, data: Data) -> None:
        self._selected = {acc.id: acc for acc in selected}
        self._queue, self._values, self._data = queue_among(selected), values, data
        self._rows: list[list[Cell]] = []
        self.faults: list[Line] = []

    def add(self, workload: Named, results: Sequence[Result]) -> None:
        """The best is among the accelerators that reached the workload's largest size."""
        timed = [r for r in results if r.workload == workload.name and r.seconds is not None]
        if not timed:
            return
        best = min(timed, key=lambda r: (-r.nbytes, r.seconds))
        arena = Arena(self._selected[best.accelerator], self._values)
        prepare = partial(choice.prepare, workload=workload, data=self._data, queue=self._queue)
        timings = Contest(prepare, arena, best.nbytes).once(("default", "numpy"), 0.2, ["default"])
        default = timings["default"]
        if default.status in ("wrong", "failed"):
            where = f"the default queue, {workload.name}, {size_text(best.nbytes)}"
            self.faults.append(
                Line(f"{default.status.upper()}: {where}: {default.reason}", 0, "red")
            )
        names = [workload.name, size_text(best.nbytes), best.accelerator]
        row = [*map(Cell, names), Cell(time_text(best.seconds or 0))]
        row += [Cell(" + ".join(default.accelerators) or "-"), *map(_time, timings.values())]
        self._rows.append(row)

    def blocks(self) -> Iterator[Block]:
        if self._rows:
            yield Line()
            yield Line("Where to run each", style="bold")
            yield Table("", _HEADER, self._rows, labels=(0, 2, 4))
        yield from self.faults


def _time(timing: Timing) -> Cell:
    return Cell("-" if timing.seconds is None else time_text(timing.seconds))
