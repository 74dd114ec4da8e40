"""What `auto` pays to learn a new kernel, and whether it uses another library's pinned memory."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.arrays import Array
from hetmem._bench.case import PLACEMENTS, Placement
from hetmem._bench.peers import cupy_on, import_peer, torch_on
from hetmem._bench.timing import SETTLING_RUNS, Rival, Timing, recording_failure
from hetmem._units import size_text

from .sheet import MiB, Sheet, print_row, ratio, shown

SIZES = (MiB, 16 * MiB)
CALLS, TRIES = 32, 5

Allocator = Callable[[hm.Accelerator, int], Array]
"""Gives an uninitialised array of that many float32."""


def _pageable(acc: hm.Accelerator, count: int) -> Array:
    return np.empty(count, np.float32)


def _pinned(acc: hm.Accelerator, count: int) -> Array:
    return hm.empty(count, np.float32, on=acc)


def _pinned_by_cupy(acc: hm.Accelerator, count: int) -> Array:
    cupy_on(acc)
    return import_peer("cupyx").empty_pinned((count,), np.float32)


def _pinned_by_torch(acc: hm.Accelerator, count: int) -> Array:
    torch, _ = torch_on(acc)
    return torch.empty(count, dtype=torch.float32, pin_memory=True).numpy()


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    sizes = options.sizes or SIZES
    print(f"calls 2 to {CALLS} of a new kernel: in all, and the slowest one")
    print_row("", *PLACEMENTS, width=24)
    for size in sizes:
        for data, allocate in (("pinned", _pinned), ("pageable", _pageable)):
            case = f"{size_text(size)} {data}"
            try:
                learn(acc, case, *operands(acc, allocate, size), sheet)
            except Exception as error:
                sheet.fault(case, repr(error))
    sheet.note(f"Each figure of calls 2 to {CALLS} is the median of {TRIES} tries.")
    if acc.backend == "cuda":
        compare_pinned(acc, options, sheet)


def operands(acc: hm.Accelerator, allocate: Allocator, size: int) -> tuple[Array, Array, Array]:
    """The input, the output, and what the output should become."""
    values, x, y = arrays.seeded(size), allocate(acc, size // 4), allocate(acc, size // 4)
    arrays.copy(values, x)
    arrays.fill(y, arrays.POISON)
    return x, y, 2 * values + 1


def early_calls(acc: hm.Accelerator, placement: Placement, x: Array, y: Array) -> list[float]:
    """The times of the calls after the first, from a new kernel, a new queue and empty pools."""

    @hm.kernel
    def affine(i: Any, x: Any, y: Any) -> None:
        y[i] = 2 * x[i] + 1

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


def learn(
    acc: hm.Accelerator, case: str, x: Array, y: Array, expected: Array, sheet: Sheet
) -> None:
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
    print_row(case, *map(shown, totals.values()), width=24)
    print_row("  the slowest call", *map(shown, worst.values()), width=24)
    best = min((time for name, time in totals.items() if time and name != "auto"), default=None)
    sheet.judge(f"auto / best forced, {case}", ratio(totals["auto"], best), "<=", 1.3)
    if totals["auto"]:
        sheet.state(f"auto's slowest call of any try, {case}", 1e3 * max(slowest["auto"]), " ms")


def compare_pinned(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    def rival(allocate: Allocator, size: int) -> Rival:
        x, y, expected = operands(acc, allocate, size)
        return Rival(
            run=partial(acc.queue.parallel_for, len(x), kernels.affine, x, y),
            poison=partial(arrays.fill, y, arrays.POISON),
            check=partial(arrays.difference, y, expected),
            warm_ups=SETTLING_RUNS,
        )

    allocators = {"hm.empty": _pinned, "CuPy": _pinned_by_cupy, "PyTorch": _pinned_by_torch}
    print_row("one call, pinned by", *allocators, width=24)
    for size in options.sizes or SIZES:
        makers = {name: partial(rival, allocate, size) for name, allocate in allocators.items()}
        times = sheet.contest(f"pinned, {size_text(size)}", makers, 0.2 * options.effort)
        print_row(size_text(size), *(shown(times[name]) for name in allocators), width=24)
        for name in ("CuPy", "PyTorch"):
            label = f"pinned by {name} / hm.empty, {size_text(size)}"
            sheet.judge(label, ratio(times[name], times["hm.empty"]), "<=", 1.2)
