"""Measuring all the cells of an asv class at once, and handing asv one at a time.

asv gives each combination of parameters a process. Timed there, every figure would pay for a
driver's start, and rivals would be timed seconds apart. So a class's `setup_cache` times them in
turns, in one worker for each accelerator, and its `track_` methods only read the table.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from time import monotonic
from typing import Any, ClassVar, TypeVar

from .client import Worker, WorkerError
from .grid import grid, identifier, nbytes

_Method = TypeVar("_Method")


@dataclass(frozen=True)
class Reading:
    status: str
    reason: str = ""
    samples: list[float] = field(default_factory=list)
    moved: int | None = None

    def seconds(self, per: float = 1) -> Any:
        """The samples, in the form from which asv works out a median and its interval."""
        if not self._usable():
            return math.nan
        return {"samples": [sample / per for sample in self.samples], "number": 1}

    def median(self) -> float:
        return median(self.samples) if self._usable() else math.nan

    def bytes_moved(self) -> float:
        return self.moved if self._usable() and self.moved is not None else math.nan

    def _usable(self) -> bool:
        """asv shows NaN as "n/a", and an exception as "failed"."""
        if self.status == "skipped":
            print("skipped:", self.reason, file=sys.stderr)
        elif self.status != "ok":
            raise RuntimeError(f"{self.status}: {self.reason}")
        return self.status == "ok"


Table = dict[tuple[str, ...], Reading]
"""By the values of a class's parameters."""


class Scenario:
    """An asv class. Its first parameter is the accelerator, and its second names the rivals.

    asv tells one `setup_cache` from another by its line, so each class must define its own.
    """

    scenario: ClassVar[str]
    """The module of `benchmarks.scenarios` that does the work."""
    params: ClassVar[Sequence[Sequence[str]]]
    param_names: ClassVar[Sequence[str]]
    traced: ClassVar[bool] = False
    """Whether to count the bytes moved, at the smallest size."""
    timeout = 7200

    def measure(self) -> Table:
        table: Table = {}
        for accelerator in self.params[0]:
            with Worker() as worker:
                readings = dict(self._readings(worker, accelerator))
            if all(reading.status == "skipped" for reading in readings.values()):
                cause = next(iter(readings.values())).reason
                readings = dict.fromkeys(readings, Reading("failed", f"no numbers at all: {cause}"))
            table |= readings
        return table

    def cells(self) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
        """The values of the other parameters, and the same as arguments of `prepare`."""
        for values in itertools.product(*self.params[2:]):
            named = zip(self.param_names[2:], values, strict=True)
            yield values, {name: nbytes(v) if name == "size" else v for name, v in named}

    def left_out(self, accelerator: str) -> dict[str, str]:
        """Rivals not to run on this accelerator, with the reasons."""
        return {}

    def _readings(
        self, worker: Worker, accelerator: str
    ) -> Iterator[tuple[tuple[str, ...], Reading]]:
        deadline = monotonic() + float(os.environ.get("HETMEM_BENCH_SECONDS", "inf"))
        names = self.params[1]
        rates: dict[tuple[str, ...], dict[str, float]] = {}  # seconds a byte, at the last size
        for values, cell in self.cells():
            known = rates.setdefault(tuple(v for k, v in cell.items() if k != "size"), {})
            size = cell.get("size", 1)
            skipped = self.left_out(accelerator) | too_slow(known, size, grid().patience)
            if monotonic() > deadline:
                skipped = dict.fromkeys(names, "HETMEM_BENCH_SECONDS ran out")
            readings = {name: Reading("skipped", reason) for name, reason in skipped.items()}
            if wanted := [name for name in names if name not in skipped]:
                readings |= self._race(worker, accelerator, cell, wanted)
            for name in names:
                if readings[name].samples:
                    known[name] = min(readings[name].samples) / size
                yield (accelerator, name, *values), readings[name]

    def _race(
        self, worker: Worker, accelerator: str, cell: dict[str, Any], names: list[str]
    ) -> dict[str, Reading]:
        try:
            replies = worker.call(
                "race",
                scenario=self.scenario,
                accelerator=identifier(accelerator),
                cell=cell,
                names=names,
                budget=grid().budget,
                traced=self.traced and cell["size"] == nbytes(grid().sizes[0]),
            )
        except WorkerError as error:
            return dict.fromkeys(names, Reading("failed", str(error)))
        return {name: Reading(**reply) for name, reply in replies.items()}


def too_slow(rates: dict[str, float], size: int, patience: float) -> dict[str, str]:
    """Rivals that a smaller size shows to be slow and far behind, or very slow.

    A launch cannot be stopped, and atomics into host memory across a bus take minutes.
    """
    best = min(rates.values(), default=0.0)
    return {
        name: f"going by a smaller size, one run takes {rate * size:.2g} s"
        for name, rate in rates.items()
        if rate * size > (patience if name != "auto" and rate > 3 * best else 4 * patience)
    }


def tracks(unit: str, **attributes: object) -> Callable[[_Method], _Method]:
    """Give a `track_` method its unit, and any other attribute that asv reads."""

    def decorate(method: _Method) -> _Method:
        vars(method).update(attributes, unit=unit)
        return method

    return decorate
