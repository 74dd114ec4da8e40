"""Scenarios as asv classes.

asv gives each figure a process. Timed there, every figure would pay for a driver's start, and
rivals would be timed seconds apart. So the first figure of a class on an accelerator has workers
measure them all, in turns, and leaves a table for the others to read.
"""

import itertools
import math
import os
import pickle
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar

from hetmem._bench import remote
from hetmem._bench.case import PLACEMENTS, placements
from hetmem._bench.cells import Forecast
from hetmem._bench.grid import Grid, Params, grid, listed, nbytes
from hetmem._bench.timing import Timing
from hetmem._bench.worker import Worker
from hetmem._bench.workloads import WORKLOADS, Workload
from hetmem._folders import cache_folder

Key = tuple[str, ...]
"""The values of a class's parameters, after the accelerator."""
Table = dict[Key, Timing]
Axes = dict[str, Sequence[str]]

_SECONDS_FOR_PASSES = 60


def _usable(timing: Timing) -> bool:
    """asv shows NaN as "n/a", and an exception as "failed"."""
    if timing.status == "skipped":
        print("skipped:", timing.reason, file=sys.stderr)
    elif timing.status != "ok":
        raise RuntimeError(f"{timing.status}: {timing.reason}")
    return timing.status == "ok"


@dataclass(frozen=True)
class Figure:
    """A `track_` method. This kind gives samples, of which asv takes the median and quartiles."""

    unit: str = "seconds"
    per: Callable[[str], float] = lambda _: 1
    """What to divide a time by, given the last parameter."""

    def axes(self, axes: Axes) -> Axes:
        return axes

    def read(self, table: Table, key: Key) -> object:
        samples = [sample / self.per(key[-1]) for sample in table[key].samples]
        return {"samples": samples, "number": 1} if _usable(table[key]) else math.nan


class _BytesMoved(Figure):
    def axes(self, axes: Axes) -> Axes:
        return axes | {"size": axes["size"][:1]}

    def read(self, table: Table, key: Key) -> object:
        return table[key].moved if _usable(table[key]) else math.nan


class _AutoLoss(Figure):
    """The time of `auto` over that of the fastest forced placement."""

    def axes(self, axes: Axes) -> Axes:
        return {name: values for name, values in axes.items() if name != "placement"}

    def read(self, table: Table, key: Key) -> object:
        times = {n: table[n, *key].seconds for n in PLACEMENTS if _usable(table[n, *key])}
        auto = times.pop("auto", None) or math.nan
        return auto / min(filter(None, times.values()), default=math.nan)


def worker_in(folder: str) -> Worker:
    return Worker({"HETMEM_CACHE_DIR": folder})


class Scenario:
    """An asv class. Its first parameter is the accelerator, and its second names the rivals."""

    version, timeout = "1", 7200
    _prepare: ClassVar[Any]
    """As for `timing.Contest`. It is given an arena, and the other parameters by name."""
    _axes: ClassVar[dict[str, Any]] = {}
    """Each parameter's values, or a function of the grid that gives them."""
    _figures: ClassVar[dict[str, Figure]] = {}
    _left_out: ClassVar[Any] = lambda accelerator: {}
    """Rivals not to run on an accelerator, with the reasons."""
    _gated, _traced = True, False

    def __init_subclass__(cls, topic: str = "") -> None:
        """With a `topic`, the benchmarks' names do not depend on the file that imports them."""

        def method(name: str, figure: Figure) -> Any:
            def track(self: Scenario, folder: str, accelerator: str, *key: str) -> object:
                return figure.read(self._table(folder, accelerator), key)

            params = Params(lambda found: list(figure.axes(cls._values(found)).values()))
            names = list(figure.axes(dict.fromkeys(["accelerator", *cls._axes], ())))
            vars(track).update(unit=figure.unit, params=params, param_names=names)
            if topic:
                vars(track)["benchmark_name"] = f"{topic}.{cls.__name__}.{name}"
            track.__name__ = name
            return track

        for name, figure in cls._figures.items():
            setattr(cls, name, method(name, figure))

    def __init__(self) -> None:
        # asv makes an instance before it reads the class's name.
        type(self).__name__ = remote.address_of(type(self)).name

    def setup_cache(self) -> str:
        """A folder that lasts for one commit's run. As the cache, it holds no other's kernels."""
        folder = Path(tempfile.mkdtemp(dir=os.getcwd()))
        with suppress(OSError):
            shutil.copytree(cache_folder() / "profiles", folder / "profiles")
        return str(folder)

    @classmethod
    def _values(cls, found: Grid) -> Axes:
        axes = {name: axis(found) if callable(axis) else axis for name, axis in cls._axes.items()}
        return {"accelerator": found.accelerators, **axes}

    @classmethod
    def _cells(cls, found: Grid) -> Iterator[tuple[Key, remote.Cell]]:
        axes, address = cls._values(found), remote.address_of(cls)
        _, rivals, *names = axes
        for accelerator, *values in itertools.product(*(axes[n] for n in axes if n != rivals)):
            cell = {n: nbytes(v) if n == "size" else v for n, v in zip(names, values, strict=True)}
            traced = cls._traced and cell["size"] == nbytes(found.sizes[0])
            yield tuple(values), remote.Cell(address, accelerator, cell, axes[rivals], traced)

    def _table(self, folder: str, accelerator: str) -> Table:
        address, at = remote.address_of(type(self)), grid().accelerators.index(accelerator)
        file = Path(folder, f"{address.module}.{address.name}-{at}.pickle")
        if not file.exists():
            start, passes = monotonic(), list[Table]()
            deadline = start + float(os.environ.get("HETMEM_BENCH_SECONDS", "inf"))
            while len(passes) < grid().passes and monotonic() < start + _SECONDS_FOR_PASSES:
                with worker_in(folder) as worker:
                    passes.append(dict(self._pass(worker, accelerator, deadline)))
            file.write_bytes(pickle.dumps(_pooled(passes)))
        table: Table = pickle.loads(file.read_bytes())
        return table

    def _pass(self, worker: Worker, acc: str, deadline: float) -> Iterator[tuple[Key, Timing]]:
        forecasts, patience = defaultdict[Key, Forecast](Forecast), grid().patience
        for values, cell in (pair for pair in self._cells(grid()) if pair[1].accelerator == acc):
            size = cell.arguments.get("size", 1)
            forecast = forecasts[tuple(v for k, v in cell.arguments.items() if k != "size")]
            skip = type(self)._left_out(acc) | forecast.hopeless(size, patience, 4 * patience)
            if monotonic() > deadline:
                skip = dict.fromkeys(cell.rivals, "HETMEM_BENCH_SECONDS ran out")
            timings = cell.race(worker, grid().budget, skip)
            forecast.learn(size, timings)
            yield from (((name, *values), timing) for name, timing in timings.items())


def _pooled(passes: Sequence[Table]) -> Table:
    """Each process has a speed of its own. With equal shares, the quartiles show that spread."""
    table = {}
    for key in passes[0]:
        found = [each[key] for each in passes if each[key].status != "skipped"] or [passes[0][key]]
        count = min(len(timing.samples) for timing in found)
        samples = [t.samples[at * len(t.samples) // count] for t in found for at in range(count)]
        table[key] = replace(min(found, key=lambda t: t.status == "ok"), samples=samples)
    if all(timing.status == "skipped" for timing in table.values()):
        cause = next(iter(table.values())).reason
        return dict.fromkeys(table, Timing("failed", f"no numbers at all: {cause}"))
    return table


class Placements(Scenario):
    """Workloads under each placement."""

    _axes = dict(placement=PLACEMENTS, size=attrgetter("sizes"))
    _axes |= dict(workload=attrgetter("workloads"), data=attrgetter("data"))
    _figures = dict(track_time=Figure(), track_bytes_moved=_BytesMoved("bytes"))
    _figures |= dict(track_auto_loss=_AutoLoss("ratio"))
    _traced = True
    _workload: ClassVar[Workload | None] = None

    @classmethod
    def _prepare(cls, stack: Any, arena: Any, size: int, workload: str, data: Any) -> Any:
        return placements(stack, arena, size, cls._workload or WORKLOADS[workload], data)


def asv_class(workload: Workload) -> type:
    """asv benchmarks of a workload: its time and bytes moved under each placement, and auto's loss.

    Assign it to a name in a file of your benchmark folder. That name is in the benchmarks' names,
    so it must stay the same for their history to go on. `hetmem gate` measures them too.
    """
    if not isinstance(workload, Workload):
        raise TypeError(f"asv_class takes a Workload(run, make), not {type(workload).__name__}")

    class Made(Placements):
        __module__, _workload = sys._getframe(2).f_globals["__name__"], workload

        @classmethod
        def _values(cls, found: Grid) -> Axes:
            data = found.data if listed("HETMEM_BENCH_DATA") else ["pageable"]
            return super()._values(found) | {"workload": [cls.__name__], "data": data}

    return Made
