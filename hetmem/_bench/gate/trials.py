"""Measuring two builds side by side, until each figure has a verdict."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import median

from hetmem._bench import remote
from hetmem._bench.gate import verdict
from hetmem._bench.gate.figures import Figure, stray
from hetmem._bench.grid import identifier
from hetmem._bench.worker import Worker, WorkerError

_TURN_SECONDS = 0.008


@dataclass(frozen=True)
class Side:
    build: Path
    cache: Path
    """Its own, so that it runs no kernel that another build compiled."""

    def worker(self) -> Worker:
        return Worker({"HETMEM_CACHE_DIR": str(self.cache)}, [self.build])

    def verify(self, worker: Worker, scenario: remote.Address) -> None:
        """Two workers that imported the same code would pass anything."""
        with suppress(WorkerError):  # Its figures will say what is wrong.
            if imported := worker.call(stray, self.build, scenario):
                raise ValueError(
                    f"Python imports {imported}, and not the build in {self.build}. Do the "
                    "benchmarks change sys.path?"
                )


def settle(
    figures: Sequence[Figure], base: Side, head: Side, threshold: float, tell: Callable[[str], None]
) -> None:
    """Run trials on the figures of one accelerator. Only open ones are measured again."""
    trial, accelerator = 0, figures[0].cell.accelerator
    while pending := [figure for figure in figures if figure.open]:
        trial += 1
        tell(f"{identifier(accelerator)}: trial {trial}, {len(pending)} figures")
        with base.worker() as old, head.worker() as new:
            if trial == 1:
                for scenario in {figure.cell.scenario for figure in figures}:
                    base.verify(old, scenario)
                    head.verify(new, scenario)
                # Two calibrations would differ by chance, and bias every trial the same way.
                with suppress(WorkerError, FileNotFoundError):
                    old.call(remote.calibrated, accelerator)
                    profiles = base.cache / "profiles", head.cache / "profiles"
                    shutil.copytree(*profiles, dirs_exist_ok=True)
            for _, some in groupby(pending, lambda figure: figure.cell):
                for figure in _set_up(list(some), old, new, trial):
                    if not _take_turns(figure, old, new, threshold):
                        break  # A worker is gone, with its cell. The next trial takes the rest up.
        for figure in pending:
            figure.timing = verdict.judge(figure.ratios, threshold)


def _set_up(figures: list[Figure], old: Worker, new: Worker, trial: int) -> Iterator[Figure]:
    """Run one cell on both sides, and give the figures whose times can be compared."""
    cell = replace(figures[0].cell, rivals=[figure.name for figure in figures])
    before, after = cell.race(old, 0, {}), cell.race(new, 0, {})
    moved = {name: timing.moved for name, timing in before.items() if timing.moved is not None}
    for figure in figures:
        was, now = before[figure.name], after[figure.name]
        if now.status != "ok" and (was.status == "ok" or now.status != "skipped"):
            figure.fault = f"{now.status}: {now.reason}"
        elif was.status != "ok":
            figure.absent = f"{was.status} at the base: {was.reason}"
        # Later trials lack some placements.
        elif trial == 1 and now.moved and verdict.moves_more(figure.name, moved, now.moved):
            figure.fault = f"moves {now.moved:,} bytes, up from {was.moved:,}"
    return (figure for figure in figures if figure.open)


def _take_turns(figure: Figure, old: Worker, new: Worker, threshold: float) -> bool:
    """Turns that are neighbours in time meet the same machine, so they are compared in pairs.

    Noise only adds time, so a turn counts as its fastest sample.
    """
    pairs: list[float] = []
    while not verdict.enough(pairs, threshold):
        times = {}
        for worker in (old, new) if (len(pairs) + len(figure.ratios)) % 2 else (new, old):
            try:
                times[worker] = min(worker.call(remote.turn, figure.name, _TURN_SECONDS))
            except WorkerError as error:
                if worker is new:
                    figure.fault = f"failed: {error}"
                else:
                    figure.absent = f"failed at the base: {error}"
                return False
        pairs.append(times[new] / times[old])
    figure.ratios.append(median(pairs))
    return True
