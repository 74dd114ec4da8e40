"""`hetmem compare`: run workloads under each placement, and show which wins here."""

from __future__ import annotations

import argparse
import ctypes
import math
import os
import sys
from pathlib import Path
from typing import Any

import hetmem as hm
from hetmem._bench.arrays import seeded
from hetmem._bench.case import DATA, Arena
from hetmem._bench.comparison import Comparison
from hetmem._bench.results import Result, document
from hetmem._bench.timing import Timing, recording_failure
from hetmem._bench.workloads import GRAIN, WORKLOADS
from hetmem._cli import _map, _options, _verdicts
from hetmem._cli._npy import load_values
from hetmem._cli._output import UsageError, console, print_json, printable, progress
from hetmem._execute.calibration import ensure_profile
from hetmem._options import as_word
from hetmem._units import size_text

_DEFAULT_SIZE = 64 << 20
_COPIES = 6  # The input, NumPy's result and the output, with their pinned or device copies.
_TABLED = ("touch_once", "passes_8", "matmul", "gather")
_PLOTTED = ("gather", *(name for name in WORKLOADS if name.startswith("passes_")))


def add_parser(subparsers: Any) -> None:
    summary = "time each placement, check every result against NumPy, and show which wins and why"
    parser = subparsers.add_parser(
        "compare",
        help=summary,
        description=summary,
        epilog="workloads:\n" + "\n".join(f"  {w.name:12}{w.summary}" for w in WORKLOADS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE.npy", help="your data (default: generated)"
    )
    _options.add_accelerator(parser)
    parser.add_argument(
        "--workload",
        action="append",
        type=as_word,
        choices=[*WORKLOADS, "all"],
        metavar="W",
        help=f"one listed below, or all; may be repeated (default: {', '.join(_TABLED)})",
    )
    parser.add_argument(
        "--size",
        type=_options.size,
        help="of the main array (default: the file's, or 64MiB; less where that would be slow)",
    )
    parser.add_argument(
        "--data",
        type=as_word,
        choices=DATA,
        default="pageable",
        help="where the data starts (default: pageable)",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="sweep size and reuse, and draw where each wins"
    )
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        _map.check_target(args.plot)
    comparison = _comparison(args)
    names = args.workload or (_PLOTTED if args.plot else _TABLED)
    workloads = [WORKLOADS[name] for name in dict.fromkeys(WORKLOADS if "all" in names else names)]
    selected = _options.accelerators(args.accelerator)
    results: list[Result] = []
    for position, acc in enumerate(selected):
        arena, largest = Arena(acc), []
        with progress(len(selected) * len(workloads)) as show:
            for done, workload in enumerate(workloads, position * len(workloads)):
                show(done, f"{acc.id}: {workload.name}")
                _calibrate(acc)
                if args.plot:
                    cells = list(comparison.every(arena, workload))
                else:
                    cells = [comparison.largest(arena, workload)]
                results += [result for cell in cells for result in cell]
                largest.append(cells[-1])
        del arena
        acc.trim()
        if not args.json:
            _verdicts.show_accelerator(acc, largest)
    if args.json:
        print_json(document(selected, results, args.file and str(args.file)))
    else:
        _verdicts.show_summary(results, comparison.values.nbytes)
    if args.plot:
        _map.draw(selected, results, args.plot)
        console(stderr=args.json).print(f"The plot is in {printable(args.plot)}", soft_wrap=True)
    statuses = {result.status for result in results}
    return 1 if statuses & {"wrong", "failed"} or "ok" not in statuses else 0


def _calibrate(acc: hm.Accelerator) -> None:
    # A device too broken to calibrate fails in its cells too, where the user is told.
    with recording_failure(Timing()):
        ensure_profile(acc.__hetmem__)


def _comparison(args: argparse.Namespace) -> Comparison:
    if args.size is not None and args.size < GRAIN:
        raise UsageError(f"--size is {args.size} bytes; the least is 4KiB.")
    if args.size is not None and _COPIES * args.size > _host_memory():
        raise UsageError(
            f"--size {size_text(args.size)} needs about {size_text(_COPIES * args.size)} of "
            f"memory, and this machine has {size_text(_host_memory())}. Give a smaller size."
        )
    if args.file:
        values, patience = load_values(args.file, args.size, _host_memory() // _COPIES), 1.0
    else:
        values, patience = seeded((args.size or _DEFAULT_SIZE) // GRAIN * GRAIN), 0.25
    return Comparison(values, args.data, math.inf if args.size else patience)


def _host_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX: its own size, and then the total.
        return status[1] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
