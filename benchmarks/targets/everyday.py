"""Loops in which something changes at each step, beside CuPy and beside an exact repeat."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean

import hetmem as hm
from hetmem._bench.timing import Rival

from ..harness.grid import LOOPS
from ..scenarios.everyday import prepare
from .sheet import Sheet, print_row, ratio, shown, times_text

LABELS = {
    "step_subscript": "the step number as a subscript",
    "temporary": "a temporary and two launches",
    "element_read": "a launch, then an element read",
    "new_length_16KiB": "a new length, 16 KiB",
    "new_length_1MiB": "a new length, 1 MiB",
    "fill": "a fill, then a launch",
    "cupy_arrays": "CuPy's arrays, waited for",
    "row_view": "a row view",
    "new_float": "a float that changes",
    "resident_table": "a resident table, plain 1 MiB",
    "step_condition": "the step number in an if",
    "new_extent": "a new extent on buffers",
    "exact_repeat": "an exact repeat",
}
BOUND_BY_TRANSFER = ("new_length_1MiB", "resident_table")
WITHOUT_TARGET = ("step_condition", "new_extent", "exact_repeat")
BOUND_BY_OVERHEAD = [loop for loop in LABELS if loop not in BOUND_BY_TRANSFER + WITHOUT_TARGET]
NEAR_REPEATS = ("row_view", "new_extent", "step_subscript", "step_condition")


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    def per_step(case: str, entries: Mapping[str, tuple[str, str]]) -> dict[str, float | None]:
        """Race the entries, each a loop and a library."""
        times: dict[str, float | None] = {}
        try:
            with ExitStack() as stack:
                makers: dict[str, Callable[[], Rival]] = {
                    name: partial(prepare(stack, acc, loop), library)
                    for name, (loop, library) in entries.items()
                }
                times = sheet.contest(case, makers, 0.4 * options.effort)
        except hm.HetmemError as error:  # Closing a buffer raises what its launches left behind.
            sheet.fault(case, repr(error))
        return {name: ratio(times.get(name), LOOPS[loop]) for name, (loop, _) in entries.items()}

    beside_cupy = acc.backend == "cuda"
    libraries = ("hetmem", "cupy") if beside_cupy else ("hetmem",)
    print_row("one step with", "hetmem", *["CuPy", "ratio"] * beside_cupy, width=32)
    ratios = {}
    for loop, label in LABELS.items():
        times = per_step(label, {library: (loop, library) for library in libraries})
        ratios[loop] = ratio(times["hetmem"], times.get("cupy"))
        cells = [*map(shown, times.values()), *[times_text(ratios[loop])] * beside_cupy]
        print_row(label, *cells, width=32)
    if beside_cupy:
        judge_beside_cupy(ratios, sheet)

    loops = ("exact_repeat", *NEAR_REPEATS)
    times = per_step("beside an exact repeat", {loop: (loop, "hetmem") for loop in loops})
    for loop in NEAR_REPEATS:
        cost = ratio(times[loop], times["exact_repeat"])
        label = f"{LABELS[loop]} / an exact repeat"
        sheet.judge(label, cost, "<=", 3, applies=acc.backend == "sycl")


def judge_beside_cupy(ratios: Mapping[str, float | None], sheet: Sheet) -> None:
    """`ratios` has hetmem's time over CuPy's, for each loop."""
    for loop in BOUND_BY_TRANSFER:
        sheet.judge(f"CuPy / hetmem, {LABELS[loop]}", ratio(1, ratios[loop]), ">=", 2)
    for loop in BOUND_BY_OVERHEAD:
        sheet.judge(f"hetmem / CuPy, {LABELS[loop]}", ratios[loop], "<=", 2)
    found = [figure for loop in BOUND_BY_OVERHEAD if (figure := ratios[loop])]
    mean = geometric_mean(found) if len(found) == len(BOUND_BY_OVERHEAD) else None
    sheet.judge(
        f"hetmem / CuPy, geometric mean of those {len(BOUND_BY_OVERHEAD)}", mean, "<=", 1.35
    )
    for loop in WITHOUT_TARGET:
        sheet.state(f"hetmem / CuPy, {LABELS[loop]}", ratios[loop])
