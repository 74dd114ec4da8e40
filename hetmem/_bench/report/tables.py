"""The findings as sentences and tables of plain text, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator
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


def headlines(report: Report, accelerator: str, device: str) -> Iterator[str]:
    where = {"accelerator": accelerator, "device": device}
    winners = of(report.winners, **where)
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
    if limits := _at_largest(of(report.limits, **where)):
        shares = " and ".join(f"{row.share:.0%} from {row.data} arrays" for row in limits)
        yield f"A round trip of {size_text(limits[0].nbytes)} reaches, of the limit, {shares}."
    if peers := _at_largest(of(report.peers, **where)):
        best = min(peers, key=lambda row: row.speedup)
        yield (
            f"At {size_text(best.nbytes)}, hetmem has {best.speedup:.2f}x the speed of the "
            f"fastest peer, {best.peer}."
        )


def _at_largest(frame: pd.DataFrame) -> list[Any]:
    return rows(of(frame, nbytes=frame["nbytes"].max())) if len(frame) else []


def _absent(status: str | None) -> Cell:
    return Cell("failed", tone="bad") if status == "failed" else Cell("-", tone="quiet")


def winner_maps(report: Report, accelerator: str, device: str) -> Iterator[Table]:
    where = {"accelerator": accelerator, "device": device}
    timed = of(workload_times(report.results.current), **where).dropna(subset="nbytes")
    for data, cells in timed.groupby("data", sort=False):
        found = {(r.workload, r.nbytes): r for r in rows(of(report.winners, data=data, **where))}
        failed = {(r.workload, r.nbytes): "failed" for r in rows(of(cells, status="failed"))}
        sizes = sorted(set(cells["nbytes"]))
        body = []
        for row in rows(cells.drop_duplicates("workload").sort_values("reuse", kind="stable")):
            keys = [(row.workload, size) for size in sizes]
            won = [_winner(found[k]) if k in found else _absent(failed.get(k)) for k in keys]
            reuse = "" if pd.isna(row.reuse) else f"{row.reuse:g}"
            body.append([Cell(row.workload), Cell(reuse, tone="quiet"), *won])
        yield Table(
            f"The fastest placement for {data} data",
            ["workload", "reuse", *map(size_text, sizes)],
            body,
            _MAP_KEY,
        )


def _winner(row: Any) -> Cell:
    lead = "alone" if pd.isna(row.lead) else "(tie)" if row.tie else f"{row.lead:.1f}x"
    notes = [] if pd.isna(row.auto_loss) else [f"auto {row.auto_loss:.2f}"]
    notes += ["one failed"] * row.failed
    return Cell(f"{row.winner} {lead}", ", ".join(notes), "tie" if row.tie else row.winner)


def round_trip(report: Report, accelerator: str, device: str) -> Iterator[Table]:
    where = {"accelerator": accelerator, "device": device}
    trips = of(report.results.current, benchmark=ROUND_TRIP, **where)
    trips = trips[trips["status"] != "skipped"]
    if trips.empty:
        return
    notes = {
        (row.peer, row.nbytes): (
            f"{row.speedup:#.3g}x our time",
            "good" if row.speedup >= 1 else "bad",
        )
        for row in rows(of(report.peers, **where))
    }
    for name, data in OURS.items():
        for row in rows(of(report.limits, data=data, **where)):
            notes[name, row.nbytes] = f"{row.share:.0%} of limit", ""
    cells = {
        (row.variant, row.nbytes): (
            Cell(time_text(row.value), *notes.get((row.variant, row.nbytes), ()))
            if row.status == "ok"
            else _absent(row.status)
        )
        for row in rows(trips)
    }
    sizes = sorted(set(trips["nbytes"]))
    yield Table(
        "The round trip of y = 2x + 1",
        ["library", *map(size_text, sizes)],
        [
            [Cell(name), *(cells.get((name, size), _absent(None)) for size in sizes)]
            for name in trips["variant"].unique()
        ],
        "Peers start from pageable arrays. The limit is a hand-written kernel on host memory.",
    )


def details(report: Report, accelerator: str, device: str) -> Iterator[Table]:
    """Every other benchmark, with its rivals side by side."""
    own = of(report.results.current, accelerator=accelerator, device=device)
    elsewhere = (own["benchmark"] == ROUND_TRIP) | (own["workload"] != "") & (
        own["unit"] != "bytes"
    )
    for name, group in own[~elsewhere].groupby("benchmark"):
        grid: dict[str, dict[str, Cell]] = {}
        for row in rows(group):
            rival, _, variant = row.variant.partition(" ")
            rest = row._replace(variant=variant) if rival else row._replace(placement="")
            shown = Cell(figure_text(row.value, row.unit)) if row.status == "ok" else None
            grid.setdefault(parameters(rest), {})[rival or row.placement] = shown or _absent(
                row.status
            )
        rivals = list(dict.fromkeys(rival for cells in grid.values() for rival in cells))
        yield Table(
            _TITLES.get(str(name), str(name)),
            ["", *rivals],
            [
                [Cell(label), *(cells.get(rival, _absent(None)) for rival in rivals)]
                for label, cells in grid.items()
            ],
        )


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
    body = [
        [
            Cell(".".join(row.benchmark.split(".")[1:]).replace("track_", "")),
            Cell(f"{row.accelerator} {parameters(row)}".strip()),
            Cell(figure_text(row.value_before, row.unit), row.commit_before[:8]),
            Cell(figure_text(row.value, row.unit)),
            Cell(
                "new" if pd.isna(row.ratio) else f"{row.ratio:.2f}x", "", "bad" if worse else "good"
            ),
        ]
        for row in rows(of(report.changes, worse=worse))
    ]
    if body:
        yield Table(
            "What got worse" if worse else "What got better",
            ["benchmark", "case", "before", "now", "cost"],
            body,
            f"Any change in bytes moved, and others whose quartiles lie {CHANGE - 1:.0%} apart. "
            "The runs were made at different times, so noise can show here: `hetmem gate` measures "
            "two commits side by side.",
            labels=(0, 1),
        )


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
    yield from (Line(f"  {p.kind}: {p.subject}: {p.detail}") for p in report.problems)


def for_terminal(report: Report) -> Iterator[Block]:
    yield Line(heading(report), style="bold")
    for acc in report.accelerators:
        yield Line("\n" + "  ".join(acc), style="bold")
        yield from (Line(line, 2) for line in headlines(report, *acc))
        yield from (*winner_maps(report, *acc), *round_trip(report, *acc))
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
    for acc in report.accelerators:
        yield Line("  ".join(acc), style="bold")
        yield from (Line(line, 2) for line in headlines(report, *acc))
