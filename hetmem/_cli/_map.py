"""Drawing where each placement wins, across size and reuse."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hetmem as hm
from hetmem._bench.results import Result, ranking, tied
from hetmem._cli._output import UsageError, printable
from hetmem._units import size_text

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"copy": "#E69F00", "zero_copy": "#56B4E9", "stream": "#009E73"}  # Colour-blind safe.
_UNTIMED = "#F0F0F0"


def check_target(path: Path) -> None:
    """Refuse before the measuring, and not after it."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--plot needs a name that ends in {', '.join(_FORMATS)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"{printable(path)} cannot be written. Name a file in a writable folder.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UsageError("--plot needs matplotlib. Run: pip install matplotlib") from None


def draw(accelerators: Sequence[hm.Accelerator], results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    sizes = sorted({r.nbytes for r in results})
    workloads = sorted({(r.reuse, r.workload) for r in results})
    columns = min(len(accelerators), 2)
    rows = -(-len(accelerators) // columns)
    width, height = max(1.6 + 0.75 * len(sizes), 6.5), 1.3 + 0.42 * len(workloads)
    figure = Figure(figsize=(width * columns, height * rows + 1), layout="constrained")
    for at, acc in enumerate(accelerators):
        axes = figure.add_subplot(rows, columns, at + 1)
        title = textwrap.fill(printable(f"{acc.id}: {acc.name}"), 60)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set(xlim=(-0.5, len(sizes) - 0.5), ylim=(-0.5, len(workloads) - 0.5))
        axes.set(facecolor=_UNTIMED, xlabel="size", ylabel="workload (touches per byte)")
        axes.set_xticks(range(len(sizes)), map(size_text, sizes), fontsize=8)
        labels = [f"{name} ({reuse:g})" for reuse, name in workloads]
        axes.set_yticks(range(len(workloads)), labels, fontsize=8)
        cells: dict[tuple[int, int], list[Result]] = {}
        for r in results:
            if r.accelerator == acc.id:
                place = sizes.index(r.nbytes), workloads.index((r.reuse, r.workload))
                cells.setdefault(place, []).append(r)
        for (x, y), cell in cells.items():
            _draw_cell(axes, x, y, cell)
    figure.suptitle(
        f"The fastest placement for {results[0].data} data, and its lead over the next\n"
        "(small print: auto's time over the fastest)",
        fontsize=11,
    )
    key = _COLOURS | {"not timed": _UNTIMED}
    handles = [Patch(color=colour, label=name) for name, colour in key.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(path, dpi=110)


def _draw_cell(axes: Any, x: int, y: int, cell: Sequence[Result]) -> None:
    ranked = ranking(cell)
    if not ranked:
        return
    best, winner = ranked[0]
    lead = f"{ranked[1][0] / best:.1f}x" if len(ranked) > 1 else "only"
    lead, alpha = ("tie", 0.35) if tied(ranked) else (lead, 0.85)
    axes.bar(x, 1, 1, y - 0.5, color=_COLOURS[winner.placement], alpha=alpha, edgecolor="white")
    axes.text(x, y + 0.14, lead, ha="center", va="center", size=9)
    for result in cell:
        if result.placement == "auto" and result.seconds:
            axes.text(x, y - 0.25, f"auto {result.seconds / best:.2f}", ha="center", size=6.5)
