"""y = 2x + 1 from a NumPy array to a NumPy array, beside the peers and the bus limit."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

import hetmem as hm
from hetmem._bench.arrays import seeded
from hetmem._bench.case import Arena, Case
from hetmem._bench.cells import rival
from hetmem._bench.peers import PEERS, peer
from hetmem._bench.timing import Timing, race
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, KiB, MiB, Sheet, print_row, ratio, shown, times_text

SIZES = (4 * KiB, 64 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB, 256 * MiB, GiB)
CUDA_PEERS = ("cupy", "torch", "torch_pinned")
UNPIPELINED = (*CUDA_PEERS, "pyopencl", "dpnp")
GPU_PEERS = (*UNPIPELINED, "torch_streams")
HEADINGS = {"torch_pinned": "torch_pin", "torch_streams": "torch_3s"}


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    sizes = sorted(options.sizes or SIZES)
    values, arena = seeded(sizes[-1]), Arena(acc)
    # A GPU's OpenCL is held to PyOpenCL alone; the other peers are timed with its own backend.
    through_opencl = acc.type == "discrete_gpu" and acc.backend == "opencl"
    peers = ["numpy", "pyopencl"] if through_opencl else list(PEERS)
    columns = ["stream", "auto", "hm.empty", *peers]
    print_row("size", *(HEADINGS.get(name, name) for name in columns), "peer/auto")
    absent = {}
    for size in sizes:
        problem = WORKLOADS["touch_once"].pose(values[: size // 4])
        pageable, pinned = Case(arena, problem), Case(arena, problem, "pinned")
        rivals = {
            "stream": replace(rival(pageable, "stream"), may_drop=False),
            "auto": rival(pageable, "auto"),
            "hm.empty": rival(pinned, "auto"),
        }
        output = arena.like(problem.expected, "output", pinned=False)
        for name in [name for name in peers if name not in absent]:
            try:
                entry = peer(name, acc, problem.inputs[0], output, problem.expected)
                if size == sizes[0]:
                    entry.run()
                rivals[name] = replace(entry, may_drop=name == "numpy")
            except hm.UnsupportedError as error:
                absent[name] = Timing("skipped", str(error))
            except Exception as error:  # A broken peer must not cost the others' figures.
                absent[name] = Timing("failed", repr(error))
        rivals = {name: replace(entry, starts_alone=True) for name, entry in rivals.items()}
        times = sheet.record(size_text(size), race(rivals, 0.4 * options.effort) | absent)
        lead = ratio(best(times, *GPU_PEERS), times["auto"])
        print_row(size_text(size), *(shown(times[name]) for name in columns), times_text(lead))
        judge(acc, sheet, size, times, through_opencl)
    sheet.lines.sort(key=lambda line: line.label.split(",")[0])
    sheet.note("The best peer is the fastest library on the accelerator, pipelined or not.")
    sheet.note("NumPy and Numba run on the host. Below 1x, Numba is faster than hetmem.")


def best(times: dict[str, float | None], *names: str) -> float | None:
    return min((seconds for name in names if (seconds := times.get(name))), default=None)


def judge(
    acc: hm.Accelerator,
    sheet: Sheet,
    size: int,
    times: dict[str, float | None],
    through_opencl: bool,
) -> None:
    def line(label: str, figure: float | None, relation: str, target: float) -> None:
        applies = acc.type == "discrete_gpu"
        sheet.judge(f"{label}, {size_text(size)}", figure, relation, target, applies=applies)

    if through_opencl:
        if size == 256 * MiB:
            for name in ("stream", "auto"):
                line(f"PyOpenCL / {name}", ratio(times["pyopencl"], times[name]), ">=", 3)
        return
    if size in (MiB, 16 * MiB, 256 * MiB, GiB):
        lead = ratio(best(times, *CUDA_PEERS), times["stream"])
        line("unpipelined CuPy or PyTorch / stream", lead, ">=", 2 if size > MiB else 1)
    lead = ratio(best(times, *UNPIPELINED), times["auto"])
    line("unpipelined peers' best / auto", lead, ">=", 2 if size >= MiB else 1)
    line("best peer / auto", ratio(best(times, *GPU_PEERS), times["auto"]), ">=", 1)
    sheet.state(
        f"Numba on the host / auto, {size_text(size)}", ratio(times["numba"], times["auto"])
    )
    if size >= 16 * MiB:
        line("hm.empty / limit", ratio(times["hm.empty"], times["limit"]), "<=", 1.1)
