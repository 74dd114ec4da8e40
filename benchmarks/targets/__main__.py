"""Runs the named targets, one after another, and carries on if one fails."""

import argparse
import json
import traceback
from pathlib import Path
from time import perf_counter

import hetmem as hm
from hetmem._bench.case import DATA, Arena
from hetmem._bench.internals import calibrate
from hetmem._bench.workloads import GRAIN, WORKLOADS

from . import (
    blocks,
    choice,
    compiler,
    copies,
    functions,
    graphs,
    placement,
    process,
    programs,
    rows,
    textbook,
)
from .sheet import Sheet

TARGETS = {
    target.__name__: target
    for target in (
        *(copies.roundtrip, programs.launch, copies.layouts, copies.limit, compiler.kernels),
        *(compiler.checks, rows.short_axes, programs.everyday, programs.cg, placement.learning),
        *(process.interrupt, copies.cpu_runtime, process.footprint, programs.flat),
        *(
            functions.ops,
            functions.vectorize,
            functions.pinned_arrays,
            blocks.normals,
            blocks.textures,
        ),
        *(graphs.graph_chain, graphs.graph_sweeps, graphs.graph_fusion, graphs.graph_launches),
        *(graphs.graph_map, process.first_use, textbook.textbook, placement.grid),
        *(choice.default_queue, choice.held_out, choice.split),
    )
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    from hetmem._cli._options import size

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.targets",
        description="Measure hetmem against its targets. The status is 1 if any is missed.",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(TARGETS)} (default: all)")
    add("--accelerator", action="append", metavar="A", help="may be repeated (default: the best)")
    add("--json", type=Path, metavar="FILE", help="also write every figure there")
    add("--sizes", nargs="+", type=size, metavar="S", help="in place of each target's own")
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="W", help="for grid")
    add("--data", nargs="+", choices=DATA, default=DATA, help="for grid")
    add("--effort", type=float, default=1.0, help="multiplies every time budget")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"there is no target {unknown[0]!r}; choose from {', '.join(TARGETS)}")
    if any(not nbytes or nbytes % GRAIN for nbytes in options.sizes or ()):
        parser.error("sizes must be multiples of 4KiB")
    if not options.effort > 0:
        parser.error("--effort must be above 0")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    sheets = []

    def save() -> None:
        if options.json:
            document = {"format": "hetmem-targets", "version": 1, "targets": sheets}
            options.json.write_text(json.dumps(document, default=vars))

    options.save = save  # A long target calls it as it goes, in case the run is cut short.
    for name in options.names or TARGETS:
        for selector in options.accelerator or ["sycl" if name == "cpu_runtime" else None]:
            sheet, start = Sheet(name), perf_counter()
            sheets.append(sheet)
            try:
                acc = hm.accelerator(selector)
                sheet.accelerator, sheet.device = acc.id, acc.name
                print(f"== {name} on {acc.id} ({acc.name})", flush=True)
                calibrate(acc)
                TARGETS[name](Arena(acc), options, sheet)
                acc.trim()
            except Exception:
                sheet.error = traceback.format_exc(limit=-6)
            sheet.seconds = perf_counter() - start
            sheet.show()
            save()
    return 0 if all(sheet.passed for sheet in sheets) else 1


if __name__ == "__main__":
    raise SystemExit(main())
