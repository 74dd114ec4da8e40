"""`hetmem doctor`: why a backend or a device is missing or broken, and the fix."""

from __future__ import annotations

import argparse
import platform
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

import hetmem as hm
from hetmem._api.discovery import survey
from hetmem._bench.arrays import seeded
from hetmem._bench.case import Arena, Case
from hetmem._bench.workloads import GRAIN, WORKLOADS
from hetmem._cli import _checkup, _options
from hetmem._cli._output import console, indented, print_json, printable, progress
from hetmem._cli._redaction import redacted
from hetmem._execute import host
from hetmem._folders import cache_folder
from hetmem._locks import is_compiled


def add_parser(subparsers: Any) -> None:
    summary = "say why a backend or device is missing, and try a kernel on each that is there"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also check and time each accelerator, and write it all to a JSON file for sharing",
    )
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.report is not None:
        return _report(args.report, args.json)
    findings = survey()
    found = [acc for finding in findings for acc in finding.accelerators]
    faults = {}
    with progress(len(found)) as show:
        for done, acc in enumerate(found):
            show(done, f"trying {acc.id}")
            faults[acc.id] = _fault(acc)
    backends = [
        {
            "name": finding.name,
            "problem": finding.problem,
            "notes": list(finding.notes),
            "accelerators": [
                {"id": acc.id, "name": acc.name, "problem": faults[acc.id]}
                for acc in finding.accelerators
            ],
        }
        for finding in findings
    ]
    system = _system()
    if args.json:
        print_json({"format": "hetmem-doctor", "version": 1, "backends": backends, "host": system})
    else:
        _show(backends, system)
    return 0 if found and not any(faults.values()) else 1


def _report(path: Path, as_json: bool) -> int:
    report = _checkup.write(path)
    if as_json:
        print_json(redacted(report))
    else:
        if "error" not in (diagnosis := report["doctor"]):
            _show(diagnosis["backends"], diagnosis["host"])
        console().print(Text("checks", "bold"))
        for line in _checkup.summary(report):
            console().print(indented(line))
    console(stderr=as_json).print(f"The report is in {printable(path)}", soft_wrap=True)
    return 0 if report["passed"] else 1


def _fault(acc: hm.Accelerator) -> str | None:
    """A driver can list a device and still be unable to compile for it."""
    try:
        with Case(Arena(acc), WORKLOADS["touch_once"].pose(seeded(GRAIN))) as case:
            case.poison()
            case.run("copy")
            wrong = case.check()
    except hm.HetmemError as error:
        return f"A test kernel fails: {error}"
    return wrong and f"A test kernel goes wrong: {wrong}. Update the driver."


def _system() -> dict[str, Any]:
    folder, notes = cache_folder(), []
    if not host.COMPILED:
        notes.append(
            "The C helper for host copies is not built, so streaming is slower. "
            "Install a C compiler and Python's headers, then reinstall hetmem."
        )
    elif not is_compiled():
        notes.append(
            "The launch path is not compiled, so small launches are several times slower. "
            "Install hetmem without --editable, and with pip's build isolation."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        notes.append(
            f"The cache folder cannot be written ({error.strerror}), so every process compiles "
            "and calibrates afresh. Set HETMEM_CACHE_DIR to a folder that can."
        )
    return {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "usable_cpus": host.usable_cpus(),
        "compiled_copy": host.COMPILED,
        "compiled_launch_path": is_compiled(),
        "cache_folder": str(folder),
        "notes": notes,
    }


def _show(backends: list[dict[str, Any]], system: dict[str, Any]) -> None:
    out = console()
    if not backends:
        out.print("No backend is installed, not even the reference. Reinstall hetmem.")
    for backend in backends:
        state = ("not available", "yellow") if backend["problem"] else ("available", "green")
        out.print(Text.assemble((printable(backend["name"]), "bold"), ": ", state))
        for acc in backend["accelerators"]:
            works = "is broken" if acc["problem"] else "works"
            out.print(indented(printable(f"{acc['id']} {works}: {acc['name']}")))
            if acc["problem"]:
                out.print(indented(acc["problem"], 4, "red"))
        for remark in filter(None, [backend["problem"], *backend["notes"]]):
            out.print(indented(remark))
    out.print(Text("this machine", "bold"))
    copier = "C" if system["compiled_copy"] else "NumPy"
    for line in (
        f"Python {system['python']}, NumPy {system['numpy']}, {system['usable_cpus']} usable CPUs",
        f"Host copies are made by {copier} threads",
        f"Kernels and profiles are cached in {printable(system['cache_folder'])}",
        *system["notes"],
    ):
        out.print(indented(line))
