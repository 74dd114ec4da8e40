"""Auto against the best forced placement, over workloads, sizes and where the data starts."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from time import perf_counter

import hetmem as hm
from hetmem._bench.arrays import seeded
from hetmem._bench.case import Arena
from hetmem._bench.cells import Forecast, measure
from hetmem._bench.results import Result, ranking
from hetmem._bench.timing import await_idle
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, KiB, MiB, Sheet, print_row, shown

SIZES = (4 * KiB, 64 * KiB, MiB, 16 * MiB, 256 * MiB, GiB)
LEFT_OUT = ("passes_1", "passes_4", "passes_16")  # Unless named. touch_once is the one pass.
ALWAYS_RUN = 256 * KiB  # Smaller cells are mostly latency, which a forecast would scale up.
TIE_SECONDS = 20e-6
CELL_SECONDS, SLOWEST_LOSER, SLOWEST_WINNER = 0.25, 0.15, 0.6


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    sizes = sorted(options.sizes or SIZES)
    values, arena, effort = seeded(sizes[-1]), Arena(acc), options.effort
    names = options.workloads or [name for name in WORKLOADS if name not in LEFT_OUT]
    print("auto / best forced, and which that is: c(opy), z(ero_copy) or s(tream)")
    print_row("", *map(size_text, sizes), width=20)
    cells = []
    for workload in (WORKLOADS[name] for name in names):
        start = perf_counter()
        forecasts = {data: Forecast() for data in options.data}
        rows = {data: [] for data in options.data}
        # A forecast needs a smaller size to go by, even where none was asked for.
        probes = [size for size in (64 * KiB, MiB) if size < sizes[0]]
        for size in probes + sizes:
            problem = workload.pose(values[: size // 4])
            await_idle(20)  # BLAS's threads go on spinning after working out the answer.
            for data, forecast in forecasts.items():
                skip = forecast.hopeless(size, SLOWEST_LOSER * effort, SLOWEST_WINNER * effort)
                cell = measure(
                    *(arena, workload, problem, size, data),
                    budget=0 if size in probes else CELL_SECONDS * effort,
                    traced=["auto"],
                    skip=skip if size > ALWAYS_RUN else None,
                )
                forecast.learn(cell)
                if size not in probes:
                    rows[data].append(cell)
                    sheet.measurements += map(asdict, cell)
            del problem
        for data, row in rows.items():
            spent = [f"({perf_counter() - start:.1f} s)"] if data == options.data[-1] else []
            print_row(f"{workload.name} {data}", *map(brief, row), *spent, width=20)
            cells += row
        options.save()
    summarise(cells, sheet)


def loss(cell: Sequence[Result]) -> float | None:
    """Auto's time over the best forced one: 1 for a tie, and infinite if only auto gave none."""
    ranked = ranking(cell)
    auto = next(result.seconds for result in cell if result.placement == "auto")
    if not ranked:
        return None
    if auto is None:
        return math.inf
    return 1.0 if abs(auto - ranked[0][0]) < TIE_SECONDS else auto / ranked[0][0]


def brief(cell: Sequence[Result]) -> str:
    lost = loss(cell)
    if lost is None:
        return "-"
    return f"{'*' if lost > 1.1 else ''}{lost:.2f} {ranking(cell)[0][1].placement[0]}"


def place(result: Result) -> str:
    return f"{result.workload} {size_text(result.nbytes)} {result.data}"


def summarise(cells: Sequence[Sequence[Result]], sheet: Sheet) -> None:
    judged = [(lost, cell) for cell in cells if (lost := loss(cell)) is not None]
    judged.sort(key=lambda entry: -entry[0])
    close = 100 * sum(lost <= 1.1 for lost, _ in judged) / len(judged) if judged else None
    sheet.judge(f"within 10% of the best, of {len(judged)} cells", close, ">=", 90, "%")
    sheet.judge("the worst cell", min(judged[0][0], 999) if judged else None, "<=", 1.5)
    results = [result for cell in cells for result in cell]
    faults = [result for result in results if result.status in ("wrong", "failed")]
    sheet.judge("wrong or failed results", len(faults), "==", 0, "")
    for result in faults[:5]:
        sheet.note(f"{place(result)} {result.placement} {result.status}: {result.reason[:300]}")
    capped = sum(result.reason.startswith("over the time budget") for result in results)
    sheet.note(
        f"{capped} of {len(results)} timings were foreseen to be over the time budget and not run "
        f"(see --effort); {len(cells) - len(judged)} cells have no figure."
    )
    for lost, cell in judged[:8]:
        if lost > 1.1:
            times = ", ".join(f"{result.placement} {shown(result.seconds)}" for result in cell)
            reasons = {}
            for decision in (d for result in cell for d in result.decisions):
                choice = f"{decision.argument} {decision.placement}"
                reasons.setdefault(decision.reason, {})[choice] = None
            why = [f"\n      {', '.join(who)}: {text[:200]}" for text, who in reasons.items()]
            sheet.note(f"{lost:.2f}x {place(cell[0])}: {times}{''.join(why[:2])}")
