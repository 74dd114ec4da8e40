"""The findings as sentences and tables of plain text, for the terminal and for the page."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from hetmem._bench import git
from hetmem._bench.display import Block, Cell, Line, Table
from hetmem._bench.report.findings import CHANGE, OURS, Report, of, parameters, rows, workload_times
from hetmem._bench.report.runs import MOVED, ROUND_TRIP
from hetmem._units import size_text, time_text

_MAP_KEY = (
    "A winner is shown with its lead over the next, and auto's time over the winner's. Reuse is "
    "how often a byte is touched."
)
_CHANGE_KEY = (
    f"Any change in bytes moved, and others whose quartiles lie {CHANGE - 1:.0%} apart. Noise can "
    "show between runs at different times: `hetmem gate` measures two commits side by side."
)
_ABSENT, _FAILED = Cell("-", tone="quiet"), Cell("failed", tone="bad")
_TITLES = {
    "memory.Transfer.track_time_per_gb": "Copies to and from an allocation",
    "memory.Allocation.track_time": "Allocation",
    "memory.Alignment.track_time": "Aligned and unaligned arrays",
    "memory.Space.track_time": "Global, constant and local memory",
    "overhead.Launch.track_latency": "Launch latency",
    "overhead.Footprint.peakmem_round_trip": "Peak memory of a process",
    "overhead.Import.timeraw_import": "Import, after NumPy",
    MOVED: "Bytes moved",
}


def figure_text(value: float, unit: str) -> str:
    if unit == "seconds/GB":
        return f"{1 / value:.3g} GB/s"
    if unit == "seconds":
        return time_text(value)
    return size_text(value) if unit == "bytes" else f"{value:.3g} {unit}"


def heading(report: Report) -> str:
    results = report.results
    cores = results.hardware.get("num_cpu")
    hardware = ", ".join(filter(None, (results.hardware.get("cpu"), cores and f"{cores} cores")))
    hardware = hardware or "hardware not recorded"
    commit = f", commit {results.commit[:8]}" if results.commit else ""
    runs = results.frame["source"].nunique()
    return f"{results.machine} ({hardware}){commit}; {runs} run{'s' * (runs != 1)} read"


def headlines(report: Report) -> Iterator[str]:
    winners = report.winners
    if winners.empty:
        yield "No workload was timed."
    else:
        wins = winners.loc[~winners["tie"], "winner"].value_counts()
        counts = [f"{name} wins {count}" for name, count in wins.items()]
        ties = int(winners["tie"].sum())
        tied = [f"{ties} {'is a tie' if ties == 1 else 'are ties'}"] if ties else []
        yield f"Of {len(winners)} case{'s' * (len(winners) != 1)}, {', '.join(counts + tied)}."
    if losses := rows(winners.dropna(subset="auto_loss").sort_values("auto_loss")):
        worst = losses[-1]
        yield (
            f"auto takes {winners['auto_loss'].median():.2f}x the winner's time at the median, and "
            f"{worst.auto_loss:.2f}x at worst ({worst.workload}, {size_text(worst.nbytes)}, "
            f"{worst.data})."
        )
    if limits := _at_largest(report.limits):
        shares = " and ".join(f"{row.share:.0%} from {row.data} arrays" for row in limits)
        yield f"A round trip of {size_text(limits[0].nbytes)} reaches, of the limit, {shares}."
    if peers := _at_largest(report.peers):
        best = min(peers, key=lambda row: row.speedup)
        yield (
            f"At {size_text(best.nbytes)}, hetmem has {best.speedup:.2f}x the speed of the "
            f"fastest peer, {best.peer}."
        )


def _at_largest(frame: pd.DataFrame) -> list[Any]:
    return rows(of(frame, nbytes=frame["nbytes"].max())) if len(frame) else []


def _crossed(
    cells: Mapping[tuple[Any, Any], Cell], line: Any, columns: Iterable[Any]
) -> list[Cell]:
    return [cells.get((line, column), _ABSENT) for column in columns]


def _figure(row: Any, note: str = "", tone: str = "") -> Cell:
    if row.status == "ok":
        return Cell(figure_text(row.value, row.unit), note, tone)
    return _FAILED if row.status == "failed" else _ABSENT


def winner_maps(report: Report) -> Iterator[Table]:
    timed = workload_times(report.results.current).dropna(subset="nbytes")
    for data, group in timed.groupby("data", sort=False):
        cells = {(r.workload, r.nbytes): _FAILED for r in rows(of(group, status="failed"))}
        cells |= {(r.workload, r.nbytes): _winner(r) for r in rows(of(report.winners, data=data))}
        sizes, body = sorted(set(group["nbytes"])), []
        for row in rows(group.drop_duplicates("workload").sort_values("reuse", kind="stable")):
            reuse = Cell("" if pd.isna(row.reuse) else f"{row.reuse:g}", tone="quiet")
            body.append([Cell(row.workload), reuse, *_crossed(cells, row.workload, sizes)])
        header = ["workload", "reuse", *map(size_text, sizes)]
        yield Table(f"The fastest placement for {data} data", header, body, _MAP_KEY)


def _winner(row: Any) -> Cell:
    lead = "alone" if pd.isna(row.lead) else "(tie)" if row.tie else f"{row.lead:.1f}x"
    notes = [] if pd.isna(row.auto_loss) else [f"auto {row.auto_loss:.2f}"]
    notes += ["one failed"] * row.failed
    return Cell(f"{row.winner} {lead}", ", ".join(notes), "tie" if row.tie else row.winner)


def round_trip(report: Report) -> Iterator[Table]:
    trips = of(report.results.current, benchmark=ROUND_TRIP)
    trips, notes = trips[trips["status"] != "skipped"], dict[Any, tuple[str, str]]()
    for row in rows(report.peers):
        tone = "good" if row.speedup >= 1 else "bad"
        notes[row.peer, row.nbytes] = f"{row.speedup:#.3g}x our time", tone
    for name, data in OURS.items():
        for row in rows(of(report.limits, data=data)):
            notes[name, row.nbytes] = f"{row.share:.0%} of limit", ""
    found = {(row.variant, row.nbytes): row for row in rows(trips)}
    cells = {key: _figure(row, *notes.get(key, ())) for key, row in found.items()}
    if sizes := sorted(set(trips["nbytes"])):
        body = [[Cell(name), *_crossed(cells, name, sizes)] for name in trips["variant"].unique()]
        note = "Peers start from pageable arrays. The limit is a native kernel on host memory."
        yield Table("The round trip of y = 2x + 1", ["library", *map(size_text, sizes)], body, note)


def details(report: Report) -> Iterator[Table]:
    """Every other benchmark, with its rivals side by side."""
    own = report.results.current
    own = own[(own["workload"] == "") | (own["unit"] == "bytes")]
    for name, group in own[own["benchmark"] != ROUND_TRIP].groupby("benchmark"):
        cells = {}
        for row in rows(group):
            rival, _, variant = row.variant.partition(" ")
            rest = row._replace(variant=variant) if rival else row._replace(placement="")
            cells[parameters(rest), rival or row.placement] = _figure(row)
        labels, rivals = map(dict.fromkeys, zip(*cells, strict=True))
        body = [[Cell(label), *_crossed(cells, label, rivals)] for label in labels]
        yield Table(_TITLES.get(str(name), str(name)), ["", *rivals], body)


def change_summary(report: Report) -> str:
    if not report.compared and not report.broken:
        return "There is no earlier run to compare with."
    worse = int(report.changes["worse"].sum())
    broken = f" {report.broken} now fail." * bool(report.broken)
    return (
        f"Of {report.compared} figures with an earlier run, {worse} got worse and "
        f"{len(report.changes) - worse} got better.{broken}"
    )


def changes(report: Report, worse: bool) -> Iterator[Table]:
    body = []
    for row in rows(of(report.changes, worse=worse)):
        name = Cell(".".join(row.benchmark.split(".")[-2:]).replace("track_", ""))
        case = Cell(f"{row.accelerator} {parameters(row)}".strip())
        before = Cell(figure_text(row.value_before, row.unit), row.commit_before[:8])
        cost = "new" if pd.isna(row.ratio) else f"{row.ratio:.2f}x", "", "bad" if worse else "good"
        body.append([name, case, before, Cell(figure_text(row.value, row.unit)), Cell(*cost)])
    if body:
        header = ["benchmark", "case", "before", "now", "cost"]
        yield Table(f"What got {'worse' if worse else 'better'}", header, body, _CHANGE_KEY, (0, 1))


def _shortened(report: Report, worse: bool, most: int) -> Iterator[Block]:
    for table in changes(report, worse):
        yield replace(table, body=table.body[:most])
        if len(table.body) > most:
            yield Line(f"and {len(table.body) - most} more, which --html and --json list.", 2)
        if worse:
            yield Line(table.note, 2, "dim")


def _left_out(report: Report) -> Iterator[Block]:
    if report.problems:
        yield Line("\nLeft out", style="bold")
    subjects: dict[tuple[str, str], list[str]] = {}
    for problem in report.problems:
        subjects.setdefault((problem.kind, problem.detail), []).append(problem.subject)
    yield from (Line(f"  {kind}: {', '.join(s)}: {why}") for (kind, why), s in subjects.items())


def for_terminal(report: Report) -> Iterator[Block]:
    yield Line(heading(report), style="bold")
    for *acc, part in report.parts():
        yield Line("\n" + "  ".join(acc), style="bold")
        yield from (Line(line, 2) for line in headlines(part))
        yield from (*winner_maps(part), *round_trip(part))
    if len(report.winners):
        yield Line(f"\n{_MAP_KEY}", style="dim")
    yield Line(f"\n{change_summary(report)}", style="bold")
    yield from (*_shortened(report, True, 15), *_left_out(report))


def for_pull_request(report: Report) -> Iterator[Block]:
    """What changed comes first. The tables are cut to fit in a comment."""
    now, before = report.results.commit, " and ".join(map(git.title, report.baselines))
    against = f" against {before}" * bool(before)
    yield Line(f"Benchmarks{f' of {git.title(now)}' * bool(now)}{against}", style="bold")
    yield from (Line(change_summary(report)), Line(f"On {heading(report)}."))
    yield from (*_shortened(report, True, 50), *_shortened(report, False, 15), *_left_out(report))
    for *acc, part in report.parts():
        yield Line("  ".join(acc), style="bold")
        yield from (Line(line, 2) for line in headlines(part))
