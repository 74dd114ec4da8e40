"""Draws the transfers of three stencils and a sum from their traces: `timeline.py FILE [ACC]`."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import hetmem as hm
from benchmarks.targets.graphs import add_up, smooth

MIB = 1 << 20
COLOURS = {"to the device": "#2a78d6", "to the host": "#eb6834"}


def submit(target, new, x: np.ndarray, total: np.ndarray):
    for _ in range(3):
        target.parallel_for(x.shape, smooth, x, x := new(x.shape, x.dtype))
    target.parallel_for(x.shape, add_up, x, total)
    return target


def transfers(run) -> list[dict]:
    """Those of a run that has warmed up, as `Trace.save` gives them."""
    run()
    with hm.trace() as trace, tempfile.TemporaryDirectory() as folder:
        run()
        trace.save(path := Path(folder, "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
    return [e for e in events if e["cat"] == "transfer" and e["args"]["nbytes"] >= MIB]


def main(file: str, selector: str = "cpu:1") -> None:
    import matplotlib.pyplot as plt  # asv imports this module too, and may not have it

    acc, x, total = hm.accelerator(selector), np.ones(16 * MIB, "f4"), np.zeros(1, "f4")
    acc.memory_limit, graph = x.nbytes // 4, hm.Graph(acc.queue)
    runs = {
        "Launch by launch": lambda: submit(acc.queue, np.empty, x, total),
        "As a graph": submit(graph, graph.temporary, x, total).run,
    }
    figure, panels = plt.subplots(2, sharex=True, figsize=(8, 3.4), layout="constrained")
    for panel, (title, run) in zip(panels, runs.items(), strict=True):
        events = transfers(run)
        for event in events:
            row, nbytes = int(event["args"]["target"] == "host"), event["args"]["nbytes"]
            colour, left = list(COLOURS.values())[row], event["ts"] / 1e3
            bar = panel.barh(row, event["dur"] / 1e3, 0.7, left=left, color=colour, ec="white")
            panel.bar_label(bar, [f"{nbytes / MIB:.0f} MiB"], label_type="center", color="white")
        moved = sum(event["args"]["nbytes"] for event in events) / MIB
        panel.set_title(f"{title}: {moved:.0f} MiB moved", loc="left", fontsize=11)
        panel.set(yticks=[0, 1], yticklabels=COLOURS, ylim=(1.6, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    panels[1].set_xlabel(f"Milliseconds on {acc.id}. A bar spans the stage that streams its bytes.")
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
