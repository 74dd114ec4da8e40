"""Exit with status 1 if HEAD is slower than BASE, moves more bytes, or fails where BASE ran."""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median

from ..harness.client import WorkerError
from . import builds, verdict
from .trials import Figure, Side, settle


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gate", description=__doc__)
    parser.add_argument("base", metavar="BASE", help="a commit")
    parser.add_argument("head", metavar="HEAD", nargs="?", help="default: the working tree")
    parser.add_argument("-b", "--bench", default="", help="only figures whose names match this")
    parser.add_argument(
        "--threshold",
        type=float,
        default=verdict.THRESHOLD,
        help="the ratio of times that counts as slower (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 1 < args.threshold < 100:
        parser.error("--threshold is a ratio above 1, such as 1.15")
    try:
        with tempfile.TemporaryDirectory(prefix="hetmem-gate-") as scratch:
            return conclude(_measure(args, Path(scratch)))
    except (builds.BuildError, WorkerError, ValueError, OSError, re.error) as error:
        print(f"gate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _measure(args: argparse.Namespace, scratch: Path) -> list[Figure]:
    pattern = re.compile(args.bench)
    old, new = builds.resolve(args.base), args.head and builds.resolve(args.head)
    os.environ.setdefault("HETMEM_BENCH_GRID", "gate")
    figures = [figure for figure in every_figure() if pattern.search(figure.label)]
    if not figures:
        raise ValueError(f"no name matches {args.bench!r}. One is: {next(every_figure()).label}")
    _say(f"Building {old[:8]} and {new[:8] if new else 'the working tree'}")
    base = Side(builds.of_commit(old), scratch / "base")
    head = Side(builds.of_commit(new) if new else builds.of_working_tree(scratch), scratch / "head")
    for _, some in groupby(figures, lambda figure: figure.accelerator):
        settle(list(some), base, head, args.threshold, _say)
    return figures


def every_figure() -> Iterator[Figure]:
    """Those of the asv suite that time hetmem itself. Importing the suite asks the drivers."""
    from .. import memory, overhead, placement

    scenarios = [
        placement.Placement(),
        overhead.Launch(),
        memory.Transfer(),
        memory.Allocation(),
        memory.Alignment(),
        memory.Space(),
    ]
    for accelerator in scenarios[0].params[0]:
        for scenario in scenarios:
            for values, cell in scenario.cells():
                for name in scenario.params[1]:
                    words = " ".join((accelerator.partition(" ")[0], name, *values))
                    label = f"{type(scenario).__name__} {words}"
                    yield Figure(label, scenario, accelerator, cell, name)


def conclude(figures: Sequence[Figure]) -> int:
    worse = compared = 0
    for figure in figures:
        if figure.faults:
            print(f"WORSE         {figure.label}: {'; '.join(figure.faults)}")
        elif figure.absent:
            print(f"not compared  {figure.label}: {figure.absent}")
        elif figure.timing != "same":
            print(
                f"{'SLOWER' if figure.timing == 'slower' else 'too noisy':14}{figure.label}: "
                f"{median(figure.ratios):.2f}x the time ({min(figure.ratios):.2f} to "
                f"{max(figure.ratios):.2f} in {len(figure.ratios)} trials)"
            )
        worse += bool(figure.faults) or figure.timing == "slower"
        compared += figure.absent is None
    print(f"{worse} of {compared} figures got worse.")
    return 1 if worse else 0 if compared else 2


if __name__ == "__main__":
    sys.exit(main())
