"""On a CPU runtime, zero-copy moves nothing, beats copying, and matches hand-written PyOpenCL."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

import hetmem as hm
from hetmem._bench.arrays import seeded
from hetmem._bench.case import Arena, Case
from hetmem._bench.cells import rival
from hetmem._bench.peers import peer
from hetmem._bench.timing import race
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import MiB, Sheet, print_row, ratio, shown


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    if acc.type != "cpu" or not acc.supports_cpu_shared_memory:
        sheet.note("This target is for CPU runtimes.")
        return
    print_row("size", "zero_copy", "copy", "by hand")
    for size in options.sizes or [64 * MiB]:
        problem, arena = WORKLOADS["touch_once"].pose(seeded(size)), Arena(acc)
        case, name = Case(arena, problem), size_text(size)
        rivals = {p: replace(rival(case, p), may_drop=False) for p in ("zero_copy", "copy")}
        output = arena.like(problem.expected, "output", pinned=False)
        try:
            rivals["by hand"] = peer("limit", acc, problem.inputs[0], output, problem.expected)
        except hm.UnsupportedError as error:
            sheet.note(f"PyOpenCL skipped: {error}")
        times = sheet.record(name, race(rivals, 3 * options.effort))
        ours, copied, by_hand = times["zero_copy"], times["copy"], times.get("by hand")
        print_row(name, shown(ours), shown(copied), shown(by_hand))
        with hm.trace() as trace:
            case.run("zero_copy")
        moved = trace.bytes_to_device + trace.bytes_to_host
        sheet.judge(f"moved by zero_copy, {name}", moved, "==", 0, " B")
        sheet.judge(f"copy / zero_copy, {name}", ratio(copied, ours), ">=", 2)
        sheet.judge(f"zero_copy / by hand, {name}", ratio(ours, by_hand), "<=", 1.1)
