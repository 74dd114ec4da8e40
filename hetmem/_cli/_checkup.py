"""The file of `hetmem doctor --report`: the JSON of several commands, with nothing personal.

Each command has a process of its own, since the report matters most where a driver crashes or
hangs. The file is written again after each, so that Ctrl-C keeps what has been found.
"""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from hetmem._cli._output import UsageError, printable, progress
from hetmem._cli._redaction import redacted

FORMAT, VERSION = "hetmem-doctor-report", 1
_CHECKS = {
    "conform": ["conform"],
    "compare": [
        "compare",
        "--size=1MiB",
        "--workload=touch_once",
        "--workload=gather",
        "--accelerator",
    ],
}
"""The arguments that come before an accelerator's id."""
_MOST_SECONDS = 900
_ERROR_LINES = 30


def write(path: Path) -> dict[str, Any]:
    """Check this machine. The result, unlike the file, still has its paths."""
    report: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": False,
        "passed": False,
        "system": {"os": f"{platform.system()} {platform.release()}", "arch": platform.machine()},
        "packages": _packages(),
        "doctor": None,
        "devices": None,
        "checks": [],
    }
    _save(report, path)
    with progress(2) as show:
        for done, command in enumerate(("doctor", "devices")):
            show(done, command)
            report[command] = _run(command)
            _save(report, path)
    ids = [acc["id"] for acc in report["devices"].get("accelerators", ())]
    steps = [(acc, command) for acc in ids for command in _CHECKS]
    with progress(len(steps)) as show:
        for done, (acc, command) in enumerate(steps):
            show(done, f"{acc}: {command}")
            result = _run(*_CHECKS[command], acc)
            result.pop("machine", None)  # It has the host's name, and `system` has the rest.
            report["checks"].append({"accelerator": acc, "command": command, "result": result})
            _save(report, path)
    results = [report["doctor"], report["devices"], *(c["result"] for c in report["checks"])]
    report |= {"complete": True, "passed": all(result["exit_status"] == 0 for result in results)}
    _save(report, path)
    return report


def summary(report: dict[str, Any]) -> Iterator[str]:
    """A line for each check, and for each command that gave no answer."""
    for command in ("doctor", "devices"):
        if "error" in report[command]:
            yield f"{command}: {report[command]['error']}"
    for check in report["checks"]:
        result = check["result"]
        if "error" in result:
            outcome = result["error"]
        else:
            rows = result["results"] if "results" in result else result["accelerators"][0]["rules"]
            counts = Counter(row["status"] for row in rows)
            outcome = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        yield f"{check['accelerator']} {check['command']}: {outcome}"


def _run(*arguments: str) -> dict[str, Any]:
    """A command's JSON, or else `error`; and its `exit_status`, which is None if it hung."""
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", "hetmem", *arguments, "--json"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired as hang:
        return _failure(f"It was stopped after {_MOST_SECONDS} s.", None, hang.stderr)
    # A driver may print before the document, or after it.
    printed = ended.stdout.decode(errors="replace")
    if start := re.search(r'\{\s+"(format|version)":', printed):
        with suppress(ValueError):
            document, _ = json.JSONDecoder().raw_decode(printed, start.start())
            return {"exit_status": ended.returncode, **document}
    status = ended.returncode
    return _failure(f"It ended with status {status}, and gave no result.", status, ended.stderr)


def _failure(what: str, status: int | None, errors: bytes | None) -> dict[str, Any]:
    lines = (errors or b"").decode(errors="replace").splitlines()[-_ERROR_LINES:]
    return {"exit_status": status, "error": "\n".join([what, *lines])}


def _packages() -> dict[str, str]:
    """The versions of hetmem, of its plugins' packages, and of all that these may require."""
    names = {"hetmem"}
    for point in metadata.entry_points(group="hetmem"):
        if point.dist is not None:
            names.add(point.dist.name)
            names.update(re.split(r"[^\w.-]", line)[0] for line in point.dist.requires or ())
    versions = {}
    for name in sorted(names):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _save(report: dict[str, Any], path: Path) -> None:
    try:
        path.write_text(json.dumps(redacted(report), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"{printable(path)} cannot be written: {error.strerror}. Name another file."
        ) from None
