"""The report's figures. Each function gives None if the results hold nothing for it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hetmem._bench.charts import COLOURS
from hetmem._bench.report.findings import CHANGE, Report, of, rows, workload_times
from hetmem._bench.report.frame import SERIES
from hetmem._bench.results import TIE
from hetmem._units import size_text, time_text

_OTHERS = "#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#56B4E9", "#555555"
_LONGEST_HISTORY = 40
_STYLE: Any = {
    "text.parse_math": False,  # A device's name is text, dollars and all.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "hetmem",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "lines.markersize": 4,
}


@contextmanager
def style() -> Iterator[None]:
    """Figures are both made and rendered inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _panels(count: int) -> tuple[Figure, list[Any]]:
    lines = -(-count // 2)
    figure = Figure(figsize=(10 if count > 1 else 6, 3 * lines + 0.4), layout="constrained")
    return figure, [figure.add_subplot(lines, min(count, 2), at + 1) for at in range(count)]


def _log_y(axes: Any, label: Any) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    span = high / low
    steps = (1,) if span > 300 else (1, 2, 5) if span > 6 else (1, 1.5, 2, 3, 4, 5, 7)
    if span < 2.5:
        axes.set_ylim(low / 1.4, high * 1.4)
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=30))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _log_x(axes: Any, ticks: Any, label: Any) -> None:
    ticks = sorted(set(map(float, ticks)))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(label, ticks))
    axes.set_xticks([], minor=True)


def _placements(axes: Any, frame: pd.DataFrame, x: str) -> None:
    for name, group in frame.groupby("placement", sort=False):
        line = group.sort_values(x).astype({x: float})
        if name == "auto":
            axes.plot(line[x], line["value"], "o:", c="#222222", mfc="none", ms=8, label=name)
        else:
            colour = COLOURS.get(str(name), "grey")
            axes.plot(line[x], line["value"], "o-", c=colour, lw=2, label=name)
            axes.fill_between(line[x], line["low"], line["high"], color=colour, alpha=0.15, lw=0)
    _log_y(axes, time_text)


def _legend(figure: Figure, panels: list[Any]) -> None:
    named = {line.get_label(): line for axes in panels for line in axes.get_lines()}
    named = {label: named[label] for label in sorted(named) if not label.startswith("_")}
    if named:
        figure.legend(named.values(), list(named), loc="outside lower center", ncols=len(named))


def _mark_crossing(axes: Any, frame: pd.DataFrame, x: str) -> str:
    """Draw where the lines of copy and zero_copy meet, and say what happens there."""
    times = {(row.placement, getattr(row, x)): row.value for row in rows(frame)}
    both = sorted(at for name, at in times if name == "copy" and ("zero_copy", at) in times)
    ratios = [(at, times["copy", at] / times["zero_copy", at]) for at in both]
    crossings = [(a, b) for a, b in pairwise(ratios) if (a[1] > 1) != (b[1] > 1)]
    if len(crossings) != 1 or any(1 / TIE < ratios[end][1] < TIE for end in (0, -1)):
        return ""  # The lines only wander across each other.
    (left, first), (right, last) = crossings[0]
    at = left * (right / left) ** (math.log(first) / math.log(first / last))
    axes.axvline(at, c="#888888", lw=1, ls="--")
    return ": copy overtakes zero_copy" if last < 1 else ": zero_copy overtakes copy"


def crossover(report: Report) -> Figure | None:
    """Time against reuse, and against size, for each kind of data."""
    timed = of(workload_times(report.results.current), status="ok")
    curves = []
    for data, group in timed.dropna(subset="nbytes").groupby("data", sort=False):
        passes = group[group["workload"].str.fullmatch(r"passes_\d+|touch_once")]
        passes = passes.sort_values("workload").drop_duplicates(["nbytes", "reuse", "placement"])
        points = passes.groupby("nbytes")["reuse"].nunique()
        if len(points) and points.max() > 1:
            size = max(points.index[points >= max(2, points.max() - 1)])
            curves.append((f"{size_text(size)}, {data}", of(passes, nbytes=size), "reuse"))
        sizes = group.groupby("workload", sort=False)["nbytes"].nunique()
        if sizes.max() > 1:
            name = "touch_once" if sizes.get("touch_once", 0) > 1 else sizes.idxmax()
            curves.append((f"{name}, {data}", of(group, workload=name), "nbytes"))
    if not curves:
        return None
    figure, panels = _panels(len(curves))
    for axes, (title, frame, x) in zip(panels, curves, strict=True):
        _log_x(axes, frame[x], "{:g}".format if x == "reuse" else size_text)
        _placements(axes, frame, x)
        title += _mark_crossing(axes, frame, x)
        axes.set(title=title, xlabel="times each byte is read" if x == "reuse" else "size")
    _legend(figure, panels)
    return figure


def limit_and_peers(report: Report) -> Figure | None:
    limits, peers = report.limits, report.peers
    if limits.empty and peers.empty:
        return None
    figure, panels = _panels((not limits.empty) + (not peers.empty))
    if not limits.empty:
        _bars(panels[0], limits, "data", "share", "{:.0%}", 0)
        panels[0].set_title("hetmem's share of the limit")
        panels[0].yaxis.set_major_formatter("{x:.0%}")
        panels[0].margins(y=0.12)
    if not peers.empty:
        _bars(panels[-1], peers, "peer", "speedup", "{:.2g}", 1)
        panels[-1].set_title("hetmem's speed over each peer's (above 1x, hetmem is faster)")
        panels[-1].set_ylim(min(peers["speedup"].min(), 1) / 1.6, max(*peers["speedup"], 1) * 1.6)
        _log_y(panels[-1], "{:g}x".format)
    return figure


def _bars(axes: Any, frame: pd.DataFrame, series: str, y: str, label: str, base: float) -> None:
    sizes = sorted(set(frame["nbytes"]))
    groups = list(frame.groupby(series, sort=False))
    width = 0.8 / len(groups)
    for at, (name, group) in enumerate(groups):
        x = [sizes.index(size) + (at + 0.5) * width - 0.4 for size in group["nbytes"]]
        colour = _OTHERS[at % len(_OTHERS)]
        bars = axes.bar(x, group[y] - base, 0.9 * width, base, color=colour, label=name)
        axes.bar_label(bars, list(map(label.format, group[y])), fontsize=7, padding=1)
    axes.axhline(1, c="#222222", lw=1)
    axes.set_xticks(range(len(sizes)), map(size_text, sizes))
    axes.set_xlim(-0.6, len(sizes) - 0.4)
    axes.grid(False, axis="x")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=5, columnspacing=1)


def history(report: Report) -> Figure | None:
    """One environment's runs: one case in full, and every time against its first."""
    frame = of(report.results.frame, status="ok")
    frame = frame[frame["unit"].str.startswith("seconds")]
    if frame.empty:
        return None
    lengths = frame.groupby("environment")["source"].nunique()
    frame = of(frame, environment=lengths.idxmax())
    runs = rows(frame.drop_duplicates("source"))[-_LONGEST_HISTORY:]
    if len(runs) < 2:
        return None
    frame = frame.assign(run=frame["source"].map({r.source: at for at, r in enumerate(runs)}))
    frame = frame.dropna(subset="run")
    timed = workload_times(frame)
    figure, panels = _panels(1 if timed.empty else 2)
    if not timed.empty:
        case = timed.groupby(["nbytes", "workload", "data"], sort=False)["run"].nunique()
        size, workload, data = max(case.index[case == case.max()], key=lambda key: key[0])
        _placements(panels[0], of(timed, nbytes=size, workload=workload, data=data), "run")
        panels[0].set_title(f"{workload}, {size_text(size)} of {data} data")
    for _, line in frame.groupby(SERIES, dropna=False):
        relative = line["value"] / line["value"].iloc[0]
        colour = "#C00000" if relative.iloc[-1] > CHANGE else "#999999"
        panels[-1].plot(line["run"], relative, c=colour, lw=0.8, alpha=0.5)
    panels[-1].set_title(f"Every time over its first (red: up by more than {CHANGE - 1:.0%})")
    _log_y(panels[-1], "{:g}x".format)
    ticks = range(len(runs) - 1, -1, -math.ceil(len(runs) / 8))
    labels = [runs[at].commit[:7] or f"{runs[at].date:%m-%d %H:%M}" for at in ticks]
    for axes in panels:
        axes.set_xticks(ticks, labels, rotation=30, ha="right")
    _legend(figure, panels)
    return figure
