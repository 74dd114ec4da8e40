"""Measuring two builds side by side, until each figure has a verdict."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from ..harness.client import Worker, WorkerError
from ..harness.grid import identifier
from ..harness.table import Scenario
from . import verdict

_TURN_SECONDS = 0.008


@dataclass
class Figure:
    """One rival of one cell."""

    label: str
    scenario: Scenario
    accelerator: str
    cell: dict[str, Any]
    name: str
    ratios: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """What is worse, other than time."""
    absent: str | None = None
    """Why there is nothing to compare."""
    timing: verdict.Verdict = "open"

    @property
    def open(self) -> bool:
        return self.timing == "open" and not self.faults and self.absent is None


@dataclass(frozen=True)
class Side:
    build: Path
    cache: Path

    def worker(self) -> Worker:
        path = os.pathsep.join(filter(None, [str(self.build), os.environ.get("PYTHONPATH")]))
        return Worker({**os.environ, "PYTHONPATH": path, "HETMEM_CACHE_DIR": str(self.cache)})

    def verify(self, worker: Worker) -> None:
        """Two workers that imported the same hetmem would pass anything."""
        imported = Path(worker.call("origin"))
        if not imported.is_relative_to(self.build):
            raise ValueError(f"Python imports {imported}, and not the build in {self.build}.")


def settle(
    figures: Sequence[Figure],
    base: Side,
    head: Side,
    threshold: float,
    progress: Callable[[str], None],
) -> None:
    """Run trials on the figures of one accelerator. Only open ones are measured again."""
    trial = 0
    while pending := [figure for figure in figures if figure.open]:
        trial += 1
        progress(f"{identifier(pending[0].accelerator)}: trial {trial}, {len(pending)} figures")
        with base.worker() as old, head.worker() as new:
            if trial == 1:
                base.verify(old)
                head.verify(new)
                _share_profile(figures[0].accelerator, old, base, head)
            for _, cell in groupby(pending, lambda figure: (figure.scenario, figure.cell)):
                _compare(list(cell), old, new, trial, threshold)
        for figure in pending:
            figure.timing = verdict.judge(figure.ratios, threshold)


def _share_profile(accelerator: str, old: Worker, base: Side, head: Side) -> None:
    """Two calibrations would differ by chance, and bias every trial the same way."""
    with suppress(WorkerError):  # Its figures will say what is wrong.
        old.call("calibrate", accelerator=identifier(accelerator))
    if (base.cache / "profiles").is_dir():
        shutil.copytree(base.cache / "profiles", head.cache / "profiles", dirs_exist_ok=True)


def _compare(cell: list[Figure], old: Worker, new: Worker, trial: int, threshold: float) -> None:
    before, after = _set_up(cell, old), _set_up(cell, new)
    moved = {name: reply["moved"] for name, reply in before.items() if reply["status"] == "ok"}
    for figure in cell:
        was, now = before[figure.name], after[figure.name]
        if now["status"] != "ok" and (was["status"] == "ok" or now["status"] != "skipped"):
            figure.faults.append(f"{now['status']}: {now['reason']}")
        elif was["status"] != "ok":
            figure.absent = f"{was['status']} at the base: {was['reason']}"
        elif (
            trial == 1  # Later trials lack some placements.
            and figure.scenario.traced
            and verdict.moves_more(figure.name, moved, now["moved"])
        ):
            figure.faults.append(f"moves {now['moved']:,} bytes, up from {was['moved']:,}")
    for figure in cell:
        if figure.open and not _take_turns(figure, old, new, threshold):
            return  # A worker is gone, with its cell. The next trial takes the rest up.


def _set_up(cell: list[Figure], worker: Worker) -> Any:
    first, names = cell[0], [figure.name for figure in cell]
    try:
        return worker.call(
            "race",
            scenario=first.scenario.scenario,
            accelerator=identifier(first.accelerator),
            cell=first.cell,
            names=names,
            budget=0,
            traced=first.scenario.traced,
        )
    except WorkerError as error:
        return {name: {"status": "failed", "reason": str(error)} for name in names}


def _take_turns(figure: Figure, old: Worker, new: Worker, threshold: float) -> bool:
    """Turns that are neighbours in time meet the same machine, so they are compared in pairs.

    Noise only adds time, so a turn counts as its fastest sample.
    """
    pairs: list[float] = []
    while not verdict.enough(pairs, threshold):
        times = {}
        for worker in (old, new) if (len(pairs) + len(figure.ratios)) % 2 else (new, old):
            try:
                times[worker] = min(worker.call("turn", name=figure.name, seconds=_TURN_SECONDS))
            except WorkerError as error:
                if worker is new:
                    figure.faults.append(f"failed: {error}")
                else:
                    figure.absent = f"failed at the base: {error}"
                return False
        pairs.append(times[new] / times[old])
    figure.ratios.append(median(pairs))
    return True
