"""A cell of an asv class, which a worker finds by its address, sets up and times."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.grid import identifier
from hetmem._bench.internals import calibrate
from hetmem._bench.overlay import import_from
from hetmem._bench.timing import Contest, Timing, recording_failure
from hetmem._bench.worker import Worker, WorkerError

_open: list[Contest] = []
"""In a worker: the last cell, which stays set up for `turn`."""


@dataclass(frozen=True)
class Address:
    folder: Path
    """The one that holds the module's top-level package."""
    module: str
    name: str

    def load(self) -> Any:
        if (package := self.module.partition(".")[0]) not in sys.modules:
            import_from(self.folder, package)
        return getattr(import_module(self.module), self.name)


def address_of(kind: type) -> Address:
    package = kind.__module__.partition(".")[0]
    for module in (kind.__module__, *(m for m in sys.modules if m.startswith(f"{package}."))):
        members = vars(sys.modules[module]) if module in sys.modules else {}
        for name in (name for name, value in members.items() if value is kind):
            depth = module.count(".") + ("__path__" in members)
            return Address(Path(members["__file__"]).absolute().parents[depth], module, name)
    raise ValueError("asv_class(...) must be given a name, at the top level of a benchmark file.")


@dataclass(frozen=True)
class Cell:
    scenario: Address
    accelerator: str
    arguments: dict[str, Any]
    rivals: Sequence[str]
    traced: bool

    def race(self, worker: Worker, budget: float, skip: Mapping[str, str]) -> dict[str, Timing]:
        """Time and check the rivals. If the worker dies, they have all failed."""
        try:
            return worker.call(_race, self, budget, skip)
        except WorkerError as error:
            return {name: Timing("failed", str(error)) for name in self.rivals}


@cache
def _arena(accelerator: str) -> Arena:
    acc = hm.accelerator(identifier(accelerator))
    calibrate(acc)
    return Arena(acc)


def calibrated(accelerator: str) -> None:
    _arena(accelerator)


def _race(cell: Cell, budget: float, skip: Mapping[str, str]) -> dict[str, Timing]:
    while _open:
        _open.pop().stack.close()
    prepare = partial(cell.scenario.load()._prepare, **cell.arguments)  # noqa: SLF001
    _open.append(Contest(prepare, _arena(cell.accelerator)))
    timings = _open[0].run(cell.rivals, budget, cell.rivals if cell.traced else (), skip)
    for name, timing in timings.items():
        # One sample of a rival that fell far behind may be noise, and a forecast rests on it.
        if len(timing.samples) == 1 and timing.samples[0] < budget:
            with recording_failure(timing):
                timing.samples += turn(name, 0)
    return timings


def turn(name: str, seconds: float) -> list[float]:
    return _open[0].turn(name, seconds)
