"""Targets for `auto`: against the best forced placement, and while it learns a new kernel."""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.case import PLACEMENTS, Arena
from hetmem._bench.cells import Series
from hetmem._bench.results import Result, ranking
from hetmem._bench.scenarios.peers import cupy_on, import_peer, torch_on
from hetmem._bench.timing import SETTLING_RUNS, Timing, await_idle, recording_failure, writing
from hetmem._bench.verdicts import choices
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, KiB, MiB, Sheet, print_row, ratio, shown

SIZES = (4 * KiB, 64 * KiB, MiB, 16 * MiB, 256 * MiB, GiB)
LEFT_OUT = ("passes_1", "passes_4", "passes_16")  # Unless named. touch_once is the one pass.
ALWAYS_RUN = 256 * KiB  # Smaller cells are mostly latency, which a forecast would scale up.
TIE_SECONDS = 20e-6
CELL_SECONDS, SLOWEST_LOSER, SLOWEST_WINNER = 0.25, 0.15, 0.6
CALLS, TRIES = 32, 5


def grid(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Over workloads, sizes and where the data starts."""
    sizes, effort, cells = sorted(options.sizes or SIZES), options.effort, []
    slowest = SLOWEST_LOSER * effort, SLOWEST_WINNER * effort
    # A forecast needs a smaller size to go by, even where none was asked for.
    probes = [size for size in (64 * KiB, MiB) if size < sizes[0]]
    print("auto / best forced, and which that is: c(opy), z(ero_copy) or s(tream)")
    print_row("", *map(size_text, sizes))
    for name in options.workloads or [name for name in WORKLOADS if name not in LEFT_OUT]:
        rows = [(Series(arena, WORKLOADS[name], data), []) for data in options.data]
        for size in probes + sizes:
            arena.problem(WORKLOADS[name], size)
            await_idle(20)  # BLAS's threads go on spinning after working out the answer.
            for series, row in rows:
                skip = series.forecast.hopeless(size, *slowest) if size > ALWAYS_RUN else {}
                budget = 0 if size in probes else CELL_SECONDS * effort
                cell = series.measure(size, budget, skip, traced=["auto"])
                if size not in probes:
                    row.append(cell)
                    sheet.measurements += map(asdict, cell)
        for series, row in rows:
            print_row(f"{name} {series.data}", *map(brief, row))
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
            why = "".join(f"\n      {choice[:300]}" for choice in choices(cell))
            sheet.note(f"{lost:.2f}x {place(cell[0])}: {times}{why}")


def learning(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """What `auto` pays to learn a new kernel, and whether it uses others' pinned memory."""
    acc, sizes = arena.acc, options.sizes or (MiB, 16 * MiB)
    pinned = {
        "hm.empty": lambda n: hm.empty(n, np.float32, on=acc),
        "CuPy": lambda n: cupy_on(acc) and import_peer("cupyx").empty_pinned((n,), np.float32),
        "PyTorch": lambda n: (
            (t := torch_on(acc)[0]).empty(n, dtype=t.float32, pin_memory=True).numpy()
        ),
    }

    def operands(allocate, size: int) -> tuple:
        """The input, the output, and what the output should become."""
        values, x, y = arena.values(size), allocate(size // 4), allocate(size // 4)
        arrays.copy(values, x)
        arrays.fill(y, arrays.POISON)
        return x, y, 2 * values + 1

    def rival(allocate, size: int, _):
        x, y, expected = operands(allocate, size)
        run = partial(acc.queue.parallel_for, len(x), kernels.affine, x, y)
        return writing(run, y, expected, warm_ups=SETTLING_RUNS)

    for size in sizes:
        learn(acc, f"{size_text(size)} pinned", *operands(pinned["hm.empty"], size), sheet)
        pageable = operands(partial(np.empty, dtype=np.float32), size)
        learn(acc, f"{size_text(size)} pageable", *pageable, sheet)
    sheet.note(f"A time of a placement is that of calls 2 to {CALLS}: the median of {TRIES} tries.")
    for size in sizes if acc.backend == "cuda" else ():
        makers = {name: partial(rival, allocate, size) for name, allocate in pinned.items()}
        times = sheet.contest(f"pinned, {size_text(size)}", makers, 0.2 * options.effort)
        for name in ("CuPy", "PyTorch"):
            label = f"pinned by {name} / hm.empty, {size_text(size)}"
            sheet.judge(label, ratio(times[name], times["hm.empty"]), "<=", 1.2)


def early_calls(acc: hm.Accelerator, placement: str, x, y) -> list[float]:
    """The times of the calls after the first, from a new kernel, a new queue and empty pools."""
    affine = hm.kernel(kernels.affine.__wrapped__)
    acc.trim()
    call = partial(hm.Queue(acc).parallel_for, len(x), affine, x, y, placement=placement)
    call()
    y.fill(arrays.POISON)
    times = []
    for _ in range(CALLS - 1):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times


def learn(acc: hm.Accelerator, case: str, x, y, expected, sheet: Sheet) -> None:
    timings = {placement: Timing() for placement in PLACEMENTS}
    slowest: dict[str, list[float]] = {placement: [] for placement in PLACEMENTS}
    for attempt in range(TRIES):
        first = attempt % len(PLACEMENTS)
        for placement in PLACEMENTS[first:] + PLACEMENTS[:first]:
            if (timing := timings[placement]).status != "ok":
                continue
            with recording_failure(timing):
                calls = early_calls(acc, placement, x, y)
                timing.samples.append(sum(calls))
                slowest[placement].append(max(calls))
                if wrong := arrays.difference(y, expected):
                    timings[placement] = Timing("wrong", wrong)
    totals = sheet.record(case, timings)
    worst = {name: median(slowest[name]) if totals[name] else None for name in totals}
    print_row("  the slowest call", *map(shown, worst.values()))
    best = min((time for name, time in totals.items() if time and name != "auto"), default=None)
    sheet.judge(f"auto / best forced, {case}", ratio(totals["auto"], best), "<=", 1.3)
    if totals["auto"]:
        sheet.state(f"auto's slowest call of any try, {case}", 1e3 * max(slowest["auto"]), " ms")
