"""Reading asv's result files, and those of `hetmem compare --json`, into rows of one shape."""

import ast
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hetmem._bench import results
from hetmem._bench.grid import nbytes
from hetmem._bench.workloads import WORKLOADS

TIME = "placement.Placement.track_time"
MOVED = "placement.Placement.track_bytes_moved"
ROUND_TRIP = "peers.RoundTrip.track_time"
COMPARE = "hetmem compare"

_ASV_VERSION = 2
_INDEX, _MACHINE = "benchmarks.json", "machine.json"
_SHARED_PARAMETERS = ("accelerator", "placement", "workload", "size", "data")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError)


@dataclass(frozen=True)
class Problem:
    kind: Literal["damaged", "failed", "missing", "foreign", "outdated"]
    subject: str
    detail: str

    @property
    def is_fault(self) -> bool:
        return self.kind in ("failed", "damaged", "missing") and not isinstance(self, Unselected)


class Unselected(Problem):
    """What is missing because the run was narrowed, as by asv's `-b`."""


@dataclass(frozen=True)
class Row:
    benchmark: str
    accelerator: str = ""
    device: str = ""
    placement: str = ""
    workload: str = ""
    reuse: float | None = None
    nbytes: int | None = None
    data: str = ""
    variant: str = ""
    """The values of a benchmark's own parameters, such as a peer's name."""
    status: str = "ok"
    value: float | None = None
    low: float | None = None
    high: float | None = None
    """The quartiles of the samples."""
    unit: str = "seconds"
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One file."""

    source: str
    machine: str
    hardware: dict[str, str]
    environment: str
    commit: str
    date: datetime
    """The commit's, or when `hetmem compare` ran."""
    measured: datetime
    rows: tuple[Row, ...]
    problems: tuple[Problem, ...] = ()


def text(value: object) -> str:
    """A string from a file, with its control characters spelt out."""
    if not isinstance(value, str):
        raise TypeError(f"{value!r:.40} is where text should be")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)


def files(paths: Sequence[Path]) -> list[Path]:
    found = [f for p in paths for f in (sorted(p.rglob("*.json")) if p.is_dir() else [p])]
    unique = {file.resolve(): file for file in found if file.name not in (_INDEX, _MACHINE)}
    return list(unique.values())


def read(paths: Sequence[Path]) -> tuple[list[Run], list[Problem]]:
    """A file is taken whole or, with a problem that names it, not at all."""
    runs, problems = [], []
    index = cache(_index)
    for file in files(paths):
        source = text(str(file))
        try:
            document = json.loads(file.read_bytes())
            if not isinstance(document, dict):
                raise ValueError("it holds no JSON object")
            if document.get("format") == results.FORMAT:
                runs.append(_compare_run(source, document))
            elif "result_columns" in document:
                runs.append(_asv_run(source, document, index(file.resolve().parent)))
            else:
                raise ValueError("it is from neither asv nor `hetmem compare --json`")
        except (*_MALFORMED, OSError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            problems.append(Problem("damaged", source, text(cause[:300])))
    return runs, problems


def _index(folder: Path) -> dict[str, Any]:
    """asv keeps the names of parameters, and the units, apart from the results."""
    for file in (folder.parent / _INDEX, folder / _INDEX):
        if file.is_file():
            try:
                return {k: v for k, v in json.loads(file.read_bytes()).items() if k != "version"}
            except _MALFORMED as error:
                raise ValueError(f"{file}, which describes it, is damaged: {error}") from None
    raise ValueError(f"asv's {_INDEX}, which describes it, is not in its folder or the one above")


def _check_version(document: dict[str, Any], known: int) -> None:
    if document["version"] != known:
        raise ValueError(f"its format is version {document['version']!r}; hetmem reads {known}")


def _number(value: object, unit: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{value!r:.40} is where a number should be")
    if not (0 if unit == "bytes" else 1e-15) <= value < 1e18:
        raise ValueError(f"{value!r:.40} is no possible figure in {unit}")
    return float(value)


def _asv_run(source: str, document: dict[str, Any], index: dict[str, Any]) -> Run:
    _check_version(document, _ASV_VERSION)
    commit, machine = text(document["commit_hash"]), document["params"]
    rows: list[Row] = []
    problems, started = [], []
    for name, values in document["results"].items():
        entry = dict(zip(document["result_columns"], values, strict=False))
        described = index.get(name)
        if described is None or entry.get("version") != described["version"]:
            detail = f"in {source}, it is from another version of the benchmark"
            problems.append(Problem("outdated", text(name), detail))
        else:
            rows += _asv_rows(text(name), entry, described)
            started.append(entry["started_at"])
    problems += [
        Unselected("missing", text(name), f"not run at {commit[:8]}")
        for name in index
        if name not in document["results"]
    ]
    return Run(
        source=source,
        machine=text(machine["machine"]),
        hardware={k: text(str(machine[k])) for k in ("arch", "cpu", "num_cpu") if machine.get(k)},
        environment=text(document["env_name"]),
        commit=commit,
        date=_date(document["date"]),
        measured=_date(max(started, default=document["date"])),
        rows=tuple(rows),
        problems=tuple(problems),
    )


def _date(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds // 1000, UTC)


def _asv_rows(name: str, entry: dict[str, Any], described: dict[str, Any]) -> Iterator[Row]:
    unit, count = text(described["unit"]), math.prod(map(len, entry["params"]))
    columns = [entry.get(key) for key in ("result", "stats_q_25", "stats_q_75")]
    if count > 1_000_000 or any(c is not None and len(c) != count for c in columns):
        raise ValueError(f"{name} does not have one result for each of its {count} combinations")
    # A repository's other benchmarks may have any parameters, and track any value.
    names = described["param_names"]
    ours = "accelerator" in names
    axes = [[text(str(ast.literal_eval(p)) if ours else p) for p in a] for a in entry["params"]]
    for at, values in enumerate(itertools.product(*axes)):
        value, low, high = (column and column[at] for column in columns)
        named = dict(zip(names, values, strict=True)) if ours else {"": " ".join(values)}
        row = _described(name, unit, named)
        if value is None:
            yield replace(row, status="failed", reason="`asv run -e` shows why")
        elif value != value or not (ours or (isinstance(value, int | float) and value > 0)):
            yield replace(row, status="skipped")
        else:
            low, high = (_number(value if end is None else end, unit) for end in (low, high))
            yield replace(row, value=_number(value, unit), low=low, high=high)


def _described(name: str, unit: str, named: dict[str, str]) -> Row:
    accelerator, placement, workload, size, data = (named.pop(k, "") for k in _SHARED_PARAMETERS)
    identifier, _, device = accelerator.partition(" ")
    reuse = WORKLOADS[workload].reuse if workload in WORKLOADS else None
    case = placement, workload, reuse, nbytes(size) if size else None, data
    return Row(name, identifier, device[1:-1], *case, " ".join(named.values()), "ok", unit=unit)


def _compare_run(source: str, document: dict[str, Any]) -> Run:
    _check_version(document, results.VERSION)
    devices = {acc["id"]: text(acc["name"]) for acc in document["accelerators"]}
    machine, date = document["machine"], datetime.fromisoformat(document["date"]).astimezone(UTC)
    rows = [row for result in document["results"] for row in _compare_rows(result, devices)]
    return Run(
        source=source,
        machine=text(machine["name"]),
        hardware={"arch": text(machine["arch"]), "num_cpu": text(str(machine["cpus"]))},
        # Timings on a user's own data are a series apart.
        environment=f"{COMPARE} {text(document['file'] or '')}".strip(),
        commit="",
        date=date,
        measured=date,
        rows=tuple(rows),
    )


def _compare_rows(result: dict[str, Any], devices: dict[str, str]) -> Iterator[Row]:
    status = result["status"]
    if status not in ("ok", "skipped", "wrong", "failed"):
        raise ValueError(f"{status!r:.40} is not a status")
    keys = "accelerator", "placement", "workload", "data", "reason"
    accelerator, placement, workload, data, reason = (text(result[key]) for key in keys)
    reuse = None if result["reuse"] is None else _number(result["reuse"], "touches")
    case = placement, workload, reuse, int(_number(result["nbytes"], "bytes")), data
    if status == "wrong":
        status, reason = "failed", f"wrong result: {reason}"
    row = Row(TIME, accelerator, devices[result["accelerator"]], *case, "", status, reason=reason)
    if status != "ok":
        yield row
        return
    value = _number(result["seconds"], "seconds")
    samples = [_number(sample, "seconds") for sample in result["samples"]] or [value]
    low, high = map(float, np.quantile(samples, [0.25, 0.75]))
    yield replace(row, value=value, low=low, high=high)
    if result["bytes_to_device"] is not None:
        moved = sum(_number(result[key], "bytes") for key in ("bytes_to_device", "bytes_to_host"))
        yield replace(row, benchmark=MOVED, unit="bytes", value=moved, low=moved, high=moved)
