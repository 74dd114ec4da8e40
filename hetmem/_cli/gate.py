"""`hetmem gate`: fail if HEAD is slower than BASE, moves more bytes, or fails where BASE ran."""

import argparse
import re
import sys
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from hetmem._bench import display, git
from hetmem._bench.display import Cell, Line, Table
from hetmem._bench.gate.builds import Project
from hetmem._bench.gate.figures import Figure, every_figure
from hetmem._bench.gate.trials import Side, settle
from hetmem._bench.gate.verdict import THRESHOLD
from hetmem._bench.worker import WorkerError
from hetmem._cli._output import UsageError, check_target, printable


def add_parser(subparsers: Any) -> None:
    summary = "measure two commits of this repository side by side, and fail if HEAD is worse"
    add = subparsers.add_parser("gate", help=summary, description=summary).add_argument
    add("base", metavar="BASE", help="any git revision")
    add("head", metavar="HEAD", nargs="?", help="default: the working tree")
    add("-b", "--bench", default="", metavar="REGEX", help="only figures whose names match this")
    ratio = "the ratio of times that counts as slower (default: %(default)s)"
    add("--threshold", type=float, default=THRESHOLD, help=ratio)
    add("--markdown", type=Path, metavar="FILE", help="write a summary for a pull request")


def run(args: argparse.Namespace) -> int:
    if not 1 < args.threshold < 100:
        raise UsageError("--threshold is a ratio above 1, such as 1.15.")
    if args.markdown:
        check_target(args.markdown, "--markdown")
    try:
        pattern, project = re.compile(args.bench), Project.here()
        commits = _commit(args.base), None if args.head is None else _commit(args.head)
        old, new = (git.title(commit) if commit else "the working tree" for commit in commits)
        _say(f"Building {old} and {new}")
        with tempfile.TemporaryDirectory(prefix="hetmem-gate-") as scratch:
            base, head = (
                Side(project.build(commit, Path(scratch)), Path(scratch, f"cache-{at}"))
                for at, commit in enumerate(commits)
            )
            with head.worker() as worker:
                every = worker.call(every_figure, project.benchmarks, head.build)
            if not (figures := [figure for figure in every if pattern.search(figure.label)]):
                names = "".join(f" One is: {figure.label}" for figure in every[:1])
                raise ValueError(f"no figure's name matches {args.bench!r}.{names}")
            for _, some in groupby(figures, lambda figure: figure.cell.accelerator):
                settle(list(some), base, head, args.threshold, _say)
    except re.error as error:
        raise UsageError(f"--bench {args.bench!r} is not a regular expression: {error}.") from None
    except (git.CommandError, WorkerError, ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    return conclude(figures, f"Benchmarks of {new} against {old}", args.markdown)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _commit(revision: str) -> str:
    if not (commit := git.resolve(revision)):
        raise ValueError(f"{revision!r} is no commit of this repository. You may need to fetch it.")
    return commit


def conclude(figures: Sequence[Figure], title: str, markdown: Path | None) -> int:
    rows = []
    for f in figures:
        if f.fault or f.absent:
            rows.append(("WORSE" if f.fault else "not compared", f.label, f.fault or f.absent))
        elif f.timing != "same":
            spread = f"{min(f.ratios):.2f} to {max(f.ratios):.2f} in {len(f.ratios)} trials"
            detail = f"{median(f.ratios):.2f}x the time ({spread})"
            rows.append(("SLOWER" if f.timing == "slower" else "too noisy", f.label, detail))
    worse, compared = sum(row[0].isupper() for row in rows), sum(not f.absent for f in figures)
    total = f"{worse} of {compared} figures got worse."
    for outcome, label, detail in rows:
        print(printable(f"{outcome:14}{label}: {detail}"))
    print(total)
    if markdown:
        body = [[*map(Cell, row)] for row in sorted(rows, key=lambda row: not row[0].isupper())]
        table = [Table("", ["verdict", "figure", "why"], body, labels=(0, 1, 2))] * bool(rows)
        text = display.markdown([Line(title, style="bold"), Line(total), *table])
        markdown.write_text(text, encoding="utf-8")
    return 1 if worse else 0 if compared else 2
