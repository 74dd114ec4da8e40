"""`hetmem conform`: hold a backend's accelerators to the conformance rules."""

from __future__ import annotations

import argparse
import json
import math
import sys
import textwrap
from collections import Counter
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from hetmem._cli import _options
from hetmem._errors import AcceleratorNotFoundError
from hetmem._options import as_word

if TYPE_CHECKING:
    from hetmem.testing._rule import Rule
    from hetmem.testing._runner import Outcome, Runner

_FORMAT_VERSION = 1


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")
    return seconds


def add_parser(subparsers: Any) -> Any:
    parser = subparsers.add_parser(
        "conform",
        help="check a backend against the conformance suite",
        description="Check each accelerator of a backend: its device's methods, the abilities "
        "that it claims, the memory model and the kernel language. Exits with 1 if a rule is "
        "broken.",
    )
    parser.add_argument(
        "backend",
        type=_options.selectors,
        metavar="BACKEND",
        help="a backend, one accelerator such as opencl:1 or gpu, a list of those, or all",
    )
    parser.add_argument(
        "--rule",
        action="append",
        type=as_word,
        metavar="PATTERN",
        help="run only the rules that match, as in copy.offset or 'fence.*'; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long a rule may take before it counts as a hang (default: 60)",
    )
    parser.add_argument("--verbose", action="store_true", help="list every rule, with its time")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _select(patterns: list[str]) -> list[Rule]:
    from hetmem.testing._rules import RULES

    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in RULES):
            raise ValueError(f"no rule matches {pattern!r}. The rules are: {', '.join(RULES)}")
    return [rule for name, rule in RULES.items() if any(fnmatchcase(name, p) for p in patterns)]


def _show(outcome: Outcome, verbose: bool) -> None:
    if outcome.status == "failed":
        print(f"  FAILED  {outcome.rule}")
        text = f"{textwrap.fill(outcome.statement, 90)}\n{outcome.detail}"
        print(textwrap.indent(text, " " * 10), flush=True)
    elif outcome.status == "skipped":
        print(f"  skipped {outcome.rule}: {outcome.detail}", flush=True)
    elif verbose:
        print(f"  passed  {outcome.rule} ({outcome.seconds:.2f} s)", flush=True)


def _check(
    runner: Runner, accelerator: str, rules: list[Rule], args: argparse.Namespace
) -> dict[str, Any]:
    from rich.console import Console

    outcomes, console = [], Console(stderr=True, markup=False)
    for number, rule in enumerate(rules, 1):
        with console.status(f"rule {number} of {len(rules)}: {rule.name}"):
            outcomes.append(runner.run(accelerator, rule))
        if not args.json:
            _show(outcomes[-1], args.verbose)
    counts = Counter(outcome.status for outcome in outcomes)
    seconds = round(sum(outcome.seconds for outcome in outcomes), 3)
    if not args.json:
        print(
            f"  {counts['passed']} passed, {counts['failed']} failed, "
            f"{counts['skipped']} skipped in {seconds:.1f} s"
        )
    return {"passed": not counts["failed"], "seconds": seconds, "rules": [*map(asdict, outcomes)]}


def run(args: argparse.Namespace) -> int:
    from hetmem.testing._runner import Runner

    results = []
    with Runner(args.timeout) as runner:
        try:
            rules = _select(args.rule or ["*"])
            accelerators = runner.accelerators(args.backend)
        except (AcceleratorNotFoundError, ValueError) as error:
            print(f"hetmem conform: {error}", file=sys.stderr)
            return 2
        for accelerator, name in accelerators.items():
            if not args.json:
                print(f"{accelerator}  {name}", flush=True)
            result = _check(runner, accelerator, rules, args)
            results.append({"id": accelerator, "name": name, **result})
    passed = all(result["passed"] for result in results)
    if args.json:
        report = {"version": _FORMAT_VERSION, "passed": passed, "accelerators": results}
        print(json.dumps(report, indent=2))
    return 0 if passed else 1
