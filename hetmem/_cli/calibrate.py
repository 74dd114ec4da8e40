"""`hetmem calibrate`: measure this machine's routes, and store the profiles."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from rich.text import Text

import hetmem as hm
from hetmem._cli import _options
from hetmem._cli._output import console, indented, print_json, printable, progress, table
from hetmem._execute.calibration import calibrate, profile_path


def add_parser(subparsers: Any) -> None:
    summary = "measure what each route to each accelerator costs, for automatic placement"
    parser = subparsers.add_parser("calibrate", help=summary, description=summary)
    _options.add_accelerator(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    selected = _options.accelerators(args.accelerator)
    with progress(len(selected)) as show:
        outcomes = [_calibrate(acc, partial(show, done)) for done, acc in enumerate(selected)]
    entries = [entry for entry, _ in outcomes]
    if args.json:
        print_json({"format": "hetmem-calibrate", "version": 1, "accelerators": entries})
    else:
        for entry, description in outcomes:
            _show(entry, description)
    return 1 if any(entry["problem"] for entry in entries) else 0


def _calibrate(
    acc: hm.Accelerator, show: Callable[[str], None]
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    path = profile_path(acc.__hetmem__)
    entry: dict[str, Any] = {"id": acc.id, "name": acc.name, "path": str(path), "profile": None}
    start = time.time()
    try:
        profile = calibrate(
            acc.__hetmem__, thorough=True, progress=lambda step: show(f"{acc.id}: {step}")
        )
    except hm.HetmemError as error:
        return entry | {"problem": f"Calibration failed: {error}"}, []
    try:
        stored = path.stat().st_mtime > start - 2  # Some file systems round times to 2 seconds.
    except OSError:
        stored = False
    unstored = f"{path} cannot be written. Set HETMEM_CACHE_DIR to a folder that can."
    # JSON has no infinity, which is the cost of a route that does not exist.
    figures = json.loads(json.dumps(asdict(profile)), parse_constant=lambda _: None)
    return entry | {"profile": figures, "problem": None if stored else unstored}, profile.describe()


def _show(entry: dict[str, Any], description: list[tuple[str, str]]) -> None:
    out = console()
    out.print(Text(printable(f"{entry['id']}  {entry['name']}"), "bold"))
    rows = table()
    rows.show_header = False
    for label, text in description:
        rows.add_row(f"  {label}", text)
    out.print(rows)
    if entry["problem"]:
        out.print(indented(entry["problem"], style="red"))
    else:
        out.print(f"  Stored in {printable(entry['path'])}", soft_wrap=True)
