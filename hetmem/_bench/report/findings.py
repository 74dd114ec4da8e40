"""What the results say: who wins, how far the limit and the peers are, and what changed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import pandas as pd

from hetmem._bench.report.frame import CELL, SERIES, Results, find_commit
from hetmem._bench.report.runs import ROUND_TRIP, Problem, Unselected
from hetmem._bench.results import TIE
from hetmem._units import size_text

FORMAT, VERSION = "hetmem-report", 1
CHANGE = 1.2
"""The least ratio between the facing quartiles of two runs that counts as a change."""
OURS = {"hetmem": "pageable", "hetmem_pinned": "pinned"}

_NAMED = 3  # How many figures a problem spells out.


@dataclass(frozen=True)
class Report:
    results: Results
    winners: pd.DataFrame
    limits: pd.DataFrame
    peers: pd.DataFrame
    changes: pd.DataFrame
    compared: int
    """How many figures had an earlier one to be compared with."""
    broken: int
    """How many that had one have now failed."""
    baselines: list[str]
    problems: tuple[Problem, ...]

    def on(self, accelerator: str, device: str) -> Report:
        """The same, with only that accelerator's figures."""

        def own(whole: Any, *frames: str) -> Any:
            where = {"accelerator": accelerator, "device": device}
            return replace(whole, **{name: of(getattr(whole, name), **where) for name in frames})

        results = own(self.results, "frame", "current")
        return replace(cast(Report, own(self, "winners", "limits", "peers")), results=results)

    def parts(self) -> list[tuple[str, str, Report]]:
        """Each accelerator's id, name and part, best first. Those that asv measured lead."""
        current = self.results.current.sort_values("commit", ascending=False, kind="stable")
        pairs = dict.fromkeys(zip(current["accelerator"], current["device"], strict=True))
        return [(*pair, self.on(*pair)) for pair in pairs if pair[0]]


def analyse(
    results: Results, problems: Sequence[Problem] = (), baseline: str | None = None
) -> Report:
    good = results.current[results.current["status"] == "ok"]
    earlier = _earlier(results, baseline)
    pairs = good.merge(earlier, on=SERIES, suffixes=("", "_before"))
    limits, peers = _beside_peers(good)
    return Report(
        results=results,
        winners=_winners(results.current),
        limits=limits,
        peers=peers,
        changes=_changes(pairs),
        compared=len(pairs),
        broken=len(of(results.current, status="failed").merge(earlier, on=SERIES)),
        baselines=list(filter(None, pairs["commit_before"].unique())),
        problems=(*problems, *_failed(results), *_lost(results, earlier), *results.problems),
    )


def rows(frame: pd.DataFrame) -> list[Any]:
    return list(frame.itertuples(index=False))


def of(frame: pd.DataFrame, **values: object) -> pd.DataFrame:
    for key, value in values.items():
        frame = frame.loc[frame[key].isin([value])]
    return frame


def workload_times(frame: pd.DataFrame) -> pd.DataFrame:
    """The times of workloads under placements, be they built in or the user's."""
    return of(frame[(frame["workload"] != "") & (frame["placement"] != "")], unit="seconds")


def parameters(row: Any) -> str:
    size = "" if pd.isna(row.nbytes) else size_text(row.nbytes)
    return " ".join(filter(None, (row.workload, row.variant, row.placement, size, row.data)))


def _winners(current: pd.DataFrame) -> pd.DataFrame:
    found = []
    for _, cell in workload_times(current).groupby(CELL, sort=False, dropna=False):
        timed = rows(of(cell, status="ok").sort_values("value"))
        forced = [row for row in timed if row.placement != "auto"]
        if not forced:
            continue
        best, second = forced[0], forced[1] if len(forced) > 1 else None
        auto = next((row.value for row in timed if row.placement == "auto"), None)
        # A lead is no finding if it is slight, or if the middle samples overlap.
        tie = bool(second and (second.value < TIE * best.value or second.low < best.high))
        lead = (second.placement, second.value / best.value) if second else (None, None)
        won = *(getattr(best, key) for key in CELL), best.reuse, best.placement, best.value
        failed = "failed" in set(cell["status"])
        found.append((*won, *lead, tie, auto and auto / best.value, failed))
    columns = "reuse", "winner", "seconds", "runner_up", "lead", "tie", "auto_loss", "failed"
    frame = pd.DataFrame(found, columns=[*CELL, *columns])
    return frame.astype({"lead": "float64", "auto_loss": "float64"})


def _beside_peers(good: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each of hetmem's round trips beside the limit, and beside each peer, of the same run."""
    keys = ["accelerator", "device", "nbytes"]
    trips = of(good, benchmark=ROUND_TRIP)[[*keys, "variant", "value"]]
    ours = trips[trips["variant"].isin(OURS)].rename(columns={"value": "seconds"})
    ours = ours.assign(data=ours["variant"].map(OURS)).drop(columns="variant")
    theirs = trips[~trips["variant"].isin(OURS)]
    both = ours.merge(theirs.rename(columns={"variant": "peer", "value": "peer_seconds"}), on=keys)
    both["speedup"] = both["peer_seconds"] / both["seconds"]
    limits = of(both, peer="limit").drop(columns="peer")
    limits = limits.rename(columns={"peer_seconds": "limit_seconds", "speedup": "share"})
    # The peers start from pageable arrays, so only hetmem's pageable trip is their match.
    return limits, of(both[both["peer"] != "limit"], data="pageable").drop(columns="data")


def _earlier(results: Results, baseline: str | None) -> pd.DataFrame:
    """For each series, the last good figure before the current one."""
    frame, current = results.frame, results.current
    good = of(frame, status="ok")
    if baseline:
        return of(good, commit=find_commit(list(frame["commit"]), baseline))
    at_commit = of(frame, commit=results.commit).index
    before = good.index < (at_commit.min() if len(at_commit) else 0)
    superseded = (good["commit"] == "") & ~good.index.isin(current.index)
    earlier = good[(before & (good["commit"] != "")) | superseded]
    return earlier.drop_duplicates(SERIES, keep="last")


def _changes(pairs: pd.DataFrame) -> pd.DataFrame:
    value, before = pairs["value"], pairs["value_before"]
    counted = pairs["benchmark"].str.endswith(".track_bytes_moved")
    rose = pairs["low"] > CHANGE * pairs["high_before"]
    fell = pairs["high"] < pairs["low_before"] / CHANGE
    # What `auto` moves, and what it loses, follow from choices that differ from run to run.
    chosen = (counted & (pairs["placement"] == "auto")) | (pairs["unit"] == "ratio")
    theirs = (pairs["benchmark"] == ROUND_TRIP) & ~pairs["variant"].isin(OURS)
    changed = ((counted & (value != before)) | (~counted & (rose | fell))) & ~chosen & ~theirs
    pairs = pairs.assign(worse=value > before, ratio=(value / before).where(before > 0))
    order = ["worse", "counted", "ratio"]
    changes = pairs.assign(counted=counted)[changed]
    changes = changes.sort_values(order, ascending=False, na_position="first")
    return changes[[*SERIES, "unit", "commit_before", "value_before", "value", "ratio", "worse"]]


def _grouped(frame: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """A subject for each benchmark on each accelerator, with its first few figures."""
    for _, group in frame.groupby(["benchmark", "accelerator"], sort=False):
        found = rows(group)
        names = "; ".join(filter(None, map(parameters, found[:_NAMED]))) or "its figure"
        more = f" and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
        yield " on ".join(filter(None, (found[0].benchmark, found[0].accelerator))), names + more


def _failed(results: Results) -> Iterator[Problem]:
    for (source, reason), group in of(results.frame, status="failed").groupby(["source", "reason"]):
        for subject, names in _grouped(group):
            yield Problem("failed", subject, f"{names}, in {source} ({reason})")


def _lost(results: Results, earlier: pd.DataFrame) -> Iterator[Problem]:
    """Figures that the last commit before had, of benchmarks that were run again."""
    now = of(results.frame, commit=results.commit)
    earlier = earlier[earlier["commit"] != ""]
    if earlier.empty:
        return
    previous = earlier["commit"].iloc[-1]
    keys = ["environment", "benchmark"]
    expected = of(earlier, commit=previous).merge(now[keys].drop_duplicates(), on=keys)
    ran = now[now["status"] != "skipped"]
    lost = of(expected.merge(ran[SERIES], how="left", indicator=True), _merge="left_only")
    # asv stores what `-b` passed over as skipped. It shows as a parameter's value with no figure.
    unselected = pd.Series(False, lost.index)
    for key in ("accelerator", "placement", "workload", "nbytes", "data", "variant"):
        listed, used, own = (f.benchmark + f[key].astype("string") for f in (now, ran, lost))
        unselected |= own.notna() & own.isin(listed) & ~own.isin(used)
    for kind, some in (Problem, lost[~unselected]), (Unselected, lost[unselected]):
        for subject, names in _grouped(some):
            yield kind("missing", subject, f"{names}: measured at {previous[:8]}, and not now")


def unmet(results: Results, expected: Sequence[str]) -> list[Problem]:
    """A problem for each backend or accelerator that timed no workload."""
    timed = set(map(str.lower, of(workload_times(results.current), status="ok")["accelerator"]))
    timed |= {accelerator.partition(":")[0] for accelerator in timed}
    detail = "it was expected, and gave no times"
    return [Problem("missing", name, detail) for name in expected if name.lower() not in timed]


def document(report: Report) -> dict[str, Any]:
    """What `hetmem report --json` prints."""
    frames = {name: getattr(report, name) for name in ("winners", "limits", "peers", "changes")}
    frames["results"] = report.results.frame
    return {
        "format": FORMAT,
        "version": VERSION,
        "machine": {"name": report.results.machine, **report.results.hardware},
        "commit": report.results.commit,
        "problems": [asdict(problem) for problem in report.problems],
    } | {
        name: json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
        for name, frame in frames.items()
    }
