"""With a memory limit of a quarter of the data, work stays right, under the limit, and fast."""

from __future__ import annotations

from argparse import Namespace

import hetmem as hm
from hetmem._bench.arrays import seeded
from hetmem._bench.case import Arena, Case
from hetmem._bench.cells import rival
from hetmem._bench.timing import race
from hetmem._bench.workloads import WORKLOADS
from hetmem._execute.calibration import ensure_profile
from hetmem._units import size_text

from .sheet import MiB, Sheet, print_row, ratio, shown


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    on_gpu = acc.type == "discrete_gpu"
    print_row("", "unlimited", "limited", width=20)
    for size in options.sizes or [256 * MiB if on_gpu else 64 * MiB]:
        values, arena = seeded(size), Arena(acc)
        # A twin over the same device has a pool and a peak of its own, so the two can take turns.
        twin = hm.Accelerator(acc.backend, int(acc.id.rpartition(":")[2]), acc.__hetmem__.device)
        twin.memory_limit = size // 4
        ensure_profile(twin.__hetmem__)
        twin_arena = Arena(twin)
        for name in ("stencil", "histogram"):
            problem, label = WORKLOADS[name].pose(values), f"{name}, {size_text(size)}"
            rivals = {
                "unlimited": rival(Case(arena, problem), "auto"),
                "limited": rival(Case(twin_arena, problem), "auto"),
            }
            timings = race(rivals, options.effort)
            times = sheet.record(label, timings)
            if timings["limited"].status == "skipped":
                sheet.fault(label, timings["limited"].reason)
            print_row(label, *map(shown, times.values()), width=20)
            slowdown = ratio(times["limited"], times["unlimited"])
            sheet.judge(f"limited / unlimited, {label}", slowdown, "<=", 1.25, applies=on_gpu)
            peak = twin.memory_stats().peak
            sheet.judge(f"peak, {label}", peak / MiB, "<=", size / 4 / MiB, " MiB")
        twin.trim()
