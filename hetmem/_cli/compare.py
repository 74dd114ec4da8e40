"""`hetmem compare`: run workloads under each placement, and show which wins here."""

import argparse
import ctypes
import math
import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from hetmem._bench import charts, display, verdicts
from hetmem._bench.arrays import seeded
from hetmem._bench.case import DATA, Arena
from hetmem._bench.cells import Series
from hetmem._bench.closing import Closing
from hetmem._bench.internals import calibrate
from hetmem._bench.results import Result, document
from hetmem._bench.workloads import GRAIN, WORKLOADS, BuiltIn, Named
from hetmem._cli import _options, _own
from hetmem._cli._npy import load_values
from hetmem._cli._output import UsageError, check_target, console, print_json, printable, progress
from hetmem._options import as_word
from hetmem._units import size_text

_DEFAULT_SIZE = 64 << 20
_COPIES = 6  # The input, NumPy's result and the output, with their pinned or device copies.
_TABLED = ("touch_once", "passes_8", "matmul", "gather")
_PLOTTED = ("gather", *(name for name in WORKLOADS if name.startswith("passes_")))


class _Choices(list[str]):
    def __contains__(self, text: object) -> bool:
        return super().__contains__(text) or _own.is_own(str(text))


def add_parser(subparsers: Any) -> None:
    summary = "time each placement, check every result against NumPy, and show which wins and why"
    parser = subparsers.add_parser(
        "compare",
        help=summary,
        description=summary,
        epilog="workloads:\n" + "\n".join(f"  {w.name:12}{w.summary}" for w in WORKLOADS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="your data, as .npy, .npz or .npz:NAME")
    _options.add_accelerator(parser)
    add(
        "--workload",
        action="append",
        type=lambda text: text.strip() if _own.is_own(text.strip()) else as_word(text),
        choices=_Choices([*WORKLOADS, "all"]),
        metavar="W",
        help="one listed below, all, or your Workload as FILE.py:NAME or module:NAME; may be "
        f"repeated (default: {', '.join(_TABLED)})",
    )
    size = "of the main array (default: the file's, or 64MiB; less where that would be slow)"
    add("--size", type=_options.size, help=size)
    add("--data", type=as_word, choices=DATA, default="pageable", help="where the data starts")
    add("--plot", type=Path, metavar="FILE", help="sweep size and reuse, and draw where each wins")
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_target(args.plot, "--plot")
    _check_size(args.size)
    with redirect_stdout(sys.stderr):  # What the user's code prints is no part of the results.
        workloads = _workloads(args)
    if args.file:
        values, patience = load_values(args.file, args.size, _host_memory() // _COPIES), 1.0
    else:
        values, patience = seeded((args.size or _DEFAULT_SIZE) // GRAIN * GRAIN), 0.25
    goal, patience = values.nbytes, math.inf if args.size else patience
    selected = _options.accelerators(args.accelerator)
    results: list[Result] = []
    closing = Closing(selected, values, args.data)
    for position, acc in enumerate(selected):
        arena, largest = Arena(acc, values), []
        with redirect_stdout(sys.stderr), progress(len(selected) * len(workloads)) as show:
            for done, workload in enumerate(workloads, position * len(workloads)):
                tell = partial(show, done, f"{acc.id}: {workload.name}")
                tell()
                calibrate(acc)
                series, reach = Series(arena, workload, args.data, tell), (goal, patience)
                cells = [*series.every(*reach)] if args.plot else [series.largest(*reach)]
                results += [result for cell in cells for result in cell]
                largest.append(cells[-1])
        del arena, series
        acc.trim()
        if not args.json:
            display.show(verdicts.accelerator(acc, largest))
    if args.json:
        print_json(document(selected, results, args.file and str(args.file)))
    else:
        bases = dict.fromkeys(verdicts.basis(w.expected, isinstance(w, BuiltIn)) for w in workloads)
        display.show(verdicts.summary(results, " or ".join(bases)))
        if sum(result.nbytes == goal for result in results) < 4 * len(selected) * len(workloads):
            print(f"Slow rows stop short of {size_text(goal)}; --size makes them go on.")
        with redirect_stdout(sys.stderr), progress(len(workloads)) as show:
            for done, workload in enumerate(workloads):
                show(done, f"the default queue: {workload.name}")
                closing.add(workload, results)
        display.show(closing.blocks())
    if args.plot:
        charts.wins(selected, results).savefig(args.plot, dpi=110)
        console(stderr=args.json).print(f"The plot is in {printable(args.plot)}", soft_wrap=True)
    statuses = {result.status for result in results}
    return 1 if statuses & {"wrong", "failed"} or "ok" not in statuses or closing.faults else 0


def _workloads(args: argparse.Namespace) -> list[Named]:
    chosen: dict[str, Named] = {}
    for text in dict.fromkeys(args.workload or (_PLOTTED if args.plot else _TABLED)):
        names = WORKLOADS if text == "all" else [text]
        for workload in (_own.load(n) if _own.is_own(n) else WORKLOADS[n] for n in names):
            if chosen.setdefault(workload.name, workload) != workload:
                raise UsageError(f"two workloads are named {workload.name}. Rename one.")
            if args.file and not isinstance(workload, BuiltIn):
                raise UsageError(f"{workload.name} makes its own data. Load FILE in its `make`.")
    return list(chosen.values())


def _check_size(size: int | None) -> None:
    if size is not None and size < GRAIN:
        raise UsageError(f"--size is {size} bytes; the least is 4KiB.")
    if size is not None and _COPIES * size > _host_memory():
        raise UsageError(
            f"--size {size_text(size)} needs about {size_text(_COPIES * size)} of "
            f"memory, and this machine has {size_text(_host_memory())}. Give a smaller size."
        )


def _host_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX: its own size, and then the total.
        return status[1] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
