"""`hetmem report`: benchmark results as a summary, CSV, JSON, a page and a plot."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetmem._bench import charts, display
from hetmem._cli import _options
from hetmem._cli._output import UsageError, check_target, console, print_json, printable

if TYPE_CHECKING:
    from hetmem._bench.report.findings import Report

_RESULTS = Path(".asv", "results")


def add_parser(subparsers: Any) -> None:
    summary = "say what benchmark results mean: who wins, how near the limit, what got slower"
    parser = subparsers.add_parser("report", help=summary, description=summary)
    add = parser.add_argument
    inputs = f"results of asv or of `compare --json`: files or folders (default: {_RESULTS})"
    add("paths", nargs="*", type=Path, metavar="PATH", help=inputs)
    add("--html", type=Path, metavar="FILE", help="write a self-contained page, with plots")
    add("--csv", type=Path, metavar="FILE", help="write every figure of every run, one to a row")
    add("--markdown", type=Path, metavar="FILE", help="write a summary for a pull request")
    add("--plot", type=Path, metavar="FILE", help="draw the first accelerator's crossover curves")
    only = "only these ids or backends, as in cuda:0,opencl; may be repeated"
    add("--accelerator", action="append", type=_options.selectors, metavar="A", help=only)
    add("--machine", metavar="NAME", help="default: this one, or else the last one measured")
    add("--commit", metavar="REV", help="the commit to report on (default: the newest)")
    add("--baseline", metavar="REV", help="the commit to compare with (default: the one before)")
    add("--expect", default="", metavar="A,B", help="fail unless these backends gave times")
    add("--strict", action="store_true", help="fail on failed, damaged or missing results")
    add("--fail-on-regression", action="store_true", help="fail if a figure got worse, or broke")
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from hetmem._bench.report import findings, frame, runs, tables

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
        display.show(tables.for_terminal(report))
    for path in outputs:
        console(stderr=args.json).print(f"Wrote {printable(path)}", soft_wrap=True)
    faults = args.strict and any(problem.is_fault for problem in report.problems)
    regressed = args.fail_on_regression and (report.broken or report.changes["worse"].any())
    return 1 if unmet or faults or regressed else 0


def _check_outputs(args: argparse.Namespace, inputs: Sequence[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for option in ("html", "csv", "markdown", "plot"):
        if path := getattr(args, option):
            check_target(path, f"--{option}")
            if path.resolve() in taken:
                raise UsageError(f"{printable(path)} is an input, or another output. Rename it.")
            taken.add(path.resolve())


def _outputs(args: argparse.Namespace, report: Report) -> dict[Path, bytes]:
    from hetmem._bench.report.frame import to_csv
    from hetmem._bench.report.tables import for_pull_request

    outputs = {}
    if args.csv:
        outputs[args.csv] = to_csv(report.results.frame).encode()
    if args.markdown:
        outputs[args.markdown] = display.markdown(for_pull_request(report)).encode()
    if args.plot:
        outputs[args.plot] = _plot(report, args.plot.suffix[1:].lower())
    if args.html:
        from hetmem._bench.report.page import page

        outputs[args.html] = page(report).encode()
    return outputs


def _plot(report: Report, form: str) -> bytes:
    from hetmem._bench.report import plots

    with plots.style():
        for accelerator, device, part in report.parts():
            if figure := plots.crossover(part):
                figure.suptitle(f"Time under each placement on {device:.60} ({accelerator})")
                return charts.render(figure, form)
    raise UsageError("--plot needs results at two sizes, or of two `passes` workloads.")
