"""One machine's runs as a tidy frame: a row for each figure of each run."""

import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import pandas as pd

from hetmem._bench import git
from hetmem._bench.report.runs import Problem, Row, Run
from hetmem._options import as_list, as_word

_OF_RUN = ["machine", "environment", "commit", "date", "source"]
COLUMNS = [*_OF_RUN, *(field.name for field in fields(Row))]
CELL = ["accelerator", "device", "workload", "nbytes", "data"]
"""What rivals have in common."""
SERIES = ["environment", "benchmark", *CELL, "placement", "variant"]
"""What stays the same along a history."""

_FORMULA = ("=", "+", "-", "@")


class SelectionError(Exception):
    """The results do not hold what was asked for."""


@dataclass(frozen=True)
class Results:
    machine: str
    hardware: dict[str, str]
    frame: pd.DataFrame
    """Oldest run first."""
    current: pd.DataFrame
    """The rows to report on: each cell comes whole from one run."""
    commit: str
    problems: tuple[Problem, ...]


def gather(runs: Sequence[Run], machine: str | None = None, commit: str | None = None) -> Results:
    """By default, the newest commit of this machine, or of the one that was measured last."""
    own, foreign = _split(runs, machine)
    # Commits of one second, as after a rebase, go in the order of their ancestry.
    dates = Counter(date for date, commit in {(run.date, run.commit) for run in own} if commit)
    depths = {run.commit: git.depth(run.commit) for run in own if dates[run.date] > 1}
    own.sort(key=lambda run: (run.date, depths.get(run.commit, 0), run.measured))
    chosen = find_commit([run.commit for run in own], commit or "") if commit else ""
    chosen = chosen or next((run.commit for run in reversed(own) if run.commit), "")
    now = sorted((run for run in own if run.commit in ("", chosen)), key=lambda run: run.measured)
    frame = _frame(own)
    order = frame["source"].map({run.source: at for at, run in enumerate(now)})
    newest = order.groupby([frame[key] for key in ("benchmark", *CELL)], dropna=False)
    outdated = [p for run in own if run not in now for p in run.problems if p.kind == "outdated"]
    problems = *(p for run in now for p in run.problems), *outdated, *foreign
    hardware = {key: value for run in own for key, value in run.hardware.items()}
    current = frame[order == newest.transform("max")]
    return Results(own[0].machine, hardware, frame, current, chosen, problems)


def narrowed(results: Results, selectors: str) -> Results:
    """Only the accelerators that a list of ids and backends names. Their types are not stored."""
    known = [name for name in results.frame["accelerator"].unique() if name]
    wanted, kept = as_list(as_word(selectors)), []
    if "all" in wanted:
        return results
    for selector in wanted:
        found = [name for name in known if selector in (name.lower(), name.lower().split(":")[0])]
        if not found:
            raise SelectionError(f"no results are for {selector!r}. There are: {', '.join(known)}.")
        kept += found
    frame, current = (f[f["accelerator"].isin(kept)] for f in (results.frame, results.current))
    return replace(results, frame=frame, current=current)


def find_commit(commits: Sequence[str], revision: str) -> str:
    """The measured commit that is this revision of the repository here, or starts with it."""
    known, resolved = list(dict.fromkeys(filter(None, commits))), git.resolve(revision)
    start = resolved if resolved in known else as_word(revision)
    found = [commit for commit in known if commit.startswith(start)]
    if len(found) != 1:
        newest = ", ".join(commit[:8] for commit in known[-8:]) or "none"
        cause = f"{revision!r} is no revision here, and starts {len(found)} measured commits"
        cause = f"{revision!r} is {resolved[:8]}, which has no results" if resolved else cause
        raise SelectionError(f"{cause}. The newest that were measured are: {newest}.")
    return found[0]


def _split(runs: Sequence[Run], machine: str | None) -> tuple[list[Run], list[Problem]]:
    latest = {run.machine: run for run in sorted(runs, key=lambda run: run.measured)}
    if machine is None:
        here = platform.node()
        machine = here if here in latest else max(runs, key=lambda run: run.measured).machine
    if machine not in latest:
        raise SelectionError(f"no results are from {machine!r}. Choose from: {', '.join(latest)}.")
    hardware: dict[str, str] = {}
    own, foreign = [], []
    for run in sorted(runs, key=lambda run: run.measured, reverse=True):
        if run.machine != machine:
            detail = f"it is from the machine {run.machine}; --machine selects that"
        elif other := [v for k, v in run.hardware.items() if hardware.get(k, v) != v]:
            detail = f"it has this machine's name, but other hardware ({', '.join(other)})"
        else:
            hardware |= run.hardware
            own.append(run)
            continue
        foreign.append(Problem("foreign", run.source, detail))
    return own, foreign


def _frame(runs: Sequence[Run]) -> pd.DataFrame:
    records = [
        {key: getattr(run, key) for key in _OF_RUN} | vars(row) for run in runs for row in run.rows
    ]
    numbers = dict.fromkeys(("reuse", "value", "low", "high"), "float64")
    frame = pd.DataFrame(records, columns=COLUMNS).astype(numbers | {"nbytes": "Int64"})
    return frame.drop_duplicates(["source", *SERIES], keep="last")


def to_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    safe = frame.copy()
    for name in frame.columns:
        if pd.api.types.is_string_dtype(frame[name]):
            safe[name] = ["'" * text.lstrip().startswith(_FORMULA) + text for text in frame[name]]
    return safe.to_csv(index=False, lineterminator="\n")
