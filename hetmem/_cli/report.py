"""`hetmem report`: benchmark results as a summary, CSV, JSON, a page and a plot."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.padding import Padding
from rich.text import Text

from hetmem._cli import _options
from hetmem._cli._output import UsageError, console, indented, print_json, printable, table

if TYPE_CHECKING:
    from hetmem._bench.report.findings import Report
    from hetmem._bench.report.runs import Problem
    from hetmem._bench.report.tables import Table

_RESULTS = Path(".asv", "results")
_IMAGES = (".png", ".svg", ".pdf")
_MOST_CHANGES = 15
_STYLES = {"copy": "yellow", "zero_copy": "cyan", "stream": "green", "bad": "red", "quiet": "dim"}


def add_parser(subparsers: Any) -> None:
    summary = "say what benchmark results mean: who wins, how near the limit, what got slower"
    parser = subparsers.add_parser("report", help=summary, description=summary)
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help=f"results of asv or of `compare --json`: files or folders (default: {_RESULTS})",
    )
    add("--html", type=Path, metavar="FILE", help="write a self-contained page, with plots")
    add("--csv", type=Path, metavar="FILE", help="write every figure of every run, one to a row")
    add("--plot", type=Path, metavar="FILE", help="draw the first accelerator's crossover curves")
    add(
        "--accelerator",
        action="append",
        type=_options.selectors,
        metavar="A",
        help="only these ids or backends, as in cuda:0,opencl; may be repeated",
    )
    add("--machine", metavar="NAME", help="default: this one, or else the last one measured")
    add("--commit", metavar="HASH", help="the commit to report on (default: the newest)")
    add("--baseline", metavar="HASH", help="the commit to compare with (default: the one before)")
    add("--expect", default="", metavar="A,B", help="fail unless these backends gave times")
    add("--strict", action="store_true", help="fail on failed, damaged or missing results")
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from hetmem._bench.report import findings, frame, runs

    paths = args.paths or [_RESULTS]
    for path in paths:
        if not path.exists():
            raise UsageError(
                f"{printable(path)} does not exist. Run `asv run` first, or name a file that "
                "`hetmem compare --json` wrote."
            )
    _check_outputs(args, runs.files(paths))
    found, damaged = runs.read(paths)
    if not found:
        causes = "".join(f"\n  {problem.subject}: {problem.detail}" for problem in damaged)
        raise UsageError(f"no usable results are in {', '.join(map(str, paths))}.{causes}")
    try:
        results = frame.gather(found, args.machine, args.commit)
        unmet = findings.unmet(results, args.expect.replace(",", " ").split())
        results = frame.narrowed(results, ",".join(args.accelerator or ["all"]))
        report = findings.analyse(results, [*unmet, *damaged], args.baseline)
    except frame.SelectionError as error:
        raise UsageError(str(error)) from None
    outputs = _outputs(args, report)
    for path, content in outputs.items():
        path.write_bytes(content)
    if args.json:
        print_json(findings.document(report))
    else:
        _show(report)
    for path in outputs:
        console(stderr=args.json).print(f"Wrote {printable(path)}", soft_wrap=True)
    faults = [p for p in report.problems if p.kind in ("failed", "damaged", "missing")]
    return 1 if unmet or (args.strict and faults) else 0


def _check_outputs(args: argparse.Namespace, inputs: Sequence[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in filter(None, (args.html, args.csv, args.plot)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"{printable(path)} cannot be written. Name a file in a folder.")
        if path.resolve() in taken:
            raise UsageError(f"{printable(path)} is an input, or another output. Name a new file.")
        taken.add(path.resolve())
    if args.plot and args.plot.suffix.lower() not in _IMAGES:
        raise UsageError(f"--plot needs a name that ends in {', '.join(_IMAGES)}.")
    if (args.html or args.plot) and find_spec("matplotlib") is None:
        raise UsageError("--html and --plot need matplotlib. Run: pip install matplotlib")


def _outputs(args: argparse.Namespace, report: Report) -> dict[Path, bytes]:
    from hetmem._bench.report.frame import to_csv

    outputs = {}
    if args.csv:
        outputs[args.csv] = to_csv(report.results.frame).encode()
    if args.plot:
        outputs[args.plot] = _plot(report, args.plot.suffix[1:].lower())
    if args.html:
        from hetmem._bench.report.page import page

        outputs[args.html] = page(report).encode()
    return outputs


def _plot(report: Report, form: str) -> bytes:
    from hetmem._bench.report import plots

    with plots.style():
        for accelerator, device in report.accelerators:
            if figure := plots.crossover(report, accelerator, device):
                figure.suptitle(f"Time under each placement on {device:.60} ({accelerator})")
                return plots.render(figure, form)
    raise UsageError("--plot needs results at two sizes, or of two `passes` workloads.")


def _show(report: Report) -> None:
    from hetmem._bench.report import tables

    out = console()
    out.print(printable(tables.heading(report)), style="bold")
    for acc in report.accelerators:
        out.print("\n" + printable("  ".join(acc)), style="bold")
        for line in tables.headlines(report, *acc):
            out.print(indented(line))
        for found in (*tables.winner_maps(report, *acc), *tables.round_trip(report, *acc)):
            _show_table(found)
    if len(report.winners):
        out.print(f"\n{tables.MAP_KEY}", style="dim")
    out.print(f"\n{tables.change_summary(report)}", style="bold")
    for found in tables.changes(report, worse=True):
        _show_table(found, _MOST_CHANGES)
        out.print(indented(found.note, style="dim"))
    _show_problems(report.problems)


def _show_table(found: Table, most: int | None = None) -> None:
    out, grid = console(), table()
    for at, name in enumerate(found.header):
        justify: Any = "left" if at < found.labels else "right"
        grid.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for cells in found.body[:most]:
        grid.add_row(
            *(
                Text.assemble(
                    (printable(cell.text), _STYLES.get(cell.tone, "")),
                    (cell.note and f"\n{printable(cell.note)}", "dim"),
                )
                for cell in cells
            )
        )
    out.print()
    out.print(indented(found.title, style="italic"))
    out.print(Padding(grid, (0, 0, 0, 2), expand=False))
    if most and len(found.body) > most:
        out.print(indented(f"and {len(found.body) - most} more, which --html and --json list."))


def _show_problems(problems: Sequence[Problem]) -> None:
    out = console()
    if problems:
        out.print("\nLeft out", style="bold")
    for problem in problems:
        line = f"  {problem.kind}: {problem.subject}: {problem.detail}"
        out.print(printable(line), soft_wrap=True)
