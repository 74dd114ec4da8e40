"""Drawing a comparison: its times as bars, or where each placement wins across size and reuse."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from typing import Any

import hetmem as hm
from hetmem._bench.results import Result, ranking, tied
from hetmem._terminal import printable
from hetmem._units import size_text, time_text

COLOURS = {"copy": "#E69F00", "zero_copy": "#56B4E9", "stream": "#009E73"}  # Colour-blind safe.
_UNTIMED = "#F0F0F0"


def render(figure: Any, form: str, dpi: int = 150) -> bytes:
    image = BytesIO()
    figure.savefig(image, format=form, dpi=dpi)
    return image.getvalue()


def _title(axes: Any, acc: hm.Accelerator) -> None:
    title = textwrap.fill(printable(f"{acc.id}: {acc.name}"), 60)
    axes.set_title(title, fontsize=10, parse_math=False)


def bars(cells: Mapping[hm.Accelerator, Sequence[Result]], new_figure: Callable[..., Any]) -> Any:
    """Each accelerator has a scale of its own, since their speeds lie far apart."""
    figure = new_figure(figsize=(6.5, 1.5 * len(cells)), layout="constrained")
    for at, (acc, cell) in enumerate(cells.items()):
        axes = figure.add_subplot(len(cells), 1, at + 1, frame_on=False, xticks=[], xmargin=0.2)
        _title(axes, acc)
        names, times = [r.placement for r in cell], [r.seconds or 0 for r in cell]
        drawn = axes.barh(names, times, color=[COLOURS.get(name, "#777777") for name in names])
        labels = [time_text(r.seconds) if r.seconds else r.status for r in cell]
        axes.bar_label(drawn, labels, padding=4)
        axes.invert_yaxis()
    return figure


def wins(accelerators: Sequence[hm.Accelerator], results: Sequence[Result]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    sizes = sorted({r.nbytes for r in results})
    workloads = sorted({(r.reuse or 0, r.workload) for r in results})
    columns = min(len(accelerators), 2)
    rows = -(-len(accelerators) // columns)
    width, height = max(1.6 + 0.75 * len(sizes), 6.5), 1.3 + 0.42 * len(workloads)
    figure = Figure(figsize=(width * columns, height * rows + 1), layout="constrained")
    for at, acc in enumerate(accelerators):
        axes = figure.add_subplot(rows, columns, at + 1)
        _title(axes, acc)
        axes.set(xlim=(-0.5, len(sizes) - 0.5), ylim=(-0.5, len(workloads) - 0.5))
        axes.set(facecolor=_UNTIMED, xlabel="size", ylabel="workload (touches per byte)")
        axes.set_xticks(range(len(sizes)), map(size_text, sizes), fontsize=8)
        labels = [name + f" ({reuse:g})" * bool(reuse) for reuse, name in workloads]
        axes.set_yticks(range(len(workloads)), labels, fontsize=8, parse_math=False)
        cells: dict[tuple[int, int], list[Result]] = {}
        for r in results:
            if r.accelerator == acc.id:
                place = sizes.index(r.nbytes), workloads.index((r.reuse or 0, r.workload))
                cells.setdefault(place, []).append(r)
        for (x, y), cell in cells.items():
            _draw_cell(axes, x, y, cell)
    figure.suptitle(
        f"The fastest placement for {results[0].data} data, and its lead over the next\n"
        "(small print: auto's time over the fastest)",
        fontsize=11,
    )
    key = COLOURS | {"not timed": _UNTIMED}
    handles = [Patch(color=colour, label=name) for name, colour in key.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(key), frameon=False)
    return figure


def _draw_cell(axes: Any, x: int, y: int, cell: Sequence[Result]) -> None:
    ranked = ranking(cell)
    if not ranked:
        return
    best, winner = ranked[0]
    lead = f"{ranked[1][0] / best:.1f}x" if len(ranked) > 1 else "only"
    lead, alpha = ("tie", 0.35) if tied(ranked) else (lead, 0.85)
    axes.bar(x, 1, 1, y - 0.5, color=COLOURS[winner.placement], alpha=alpha, edgecolor="white")
    axes.text(x, y + 0.14, lead, ha="center", va="center", size=9)
    for result in cell:
        if result.placement == "auto" and result.seconds:
            axes.text(x, y - 0.25, f"auto {result.seconds / best:.2f}", ha="center", size=6.5)
