"""Targets for moving data: the round trip, CPU runtimes, a memory limit, and layouts."""

from argparse import Namespace
from functools import partial

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena, placements
from hetmem._bench.internals import calibrate
from hetmem._bench.kernels import affine
from hetmem._bench.scenarios.peers import PEERS, round_trip
from hetmem._bench.timing import SETTLING_RUNS, Contest, Rival, writing
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, KiB, MiB, Sheet, Times, ratio

SIZES = (4 * KiB, 64 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB, 256 * MiB, GiB)
CUDA_PEERS = ("cupy", "torch", "torch_pinned")
UNPIPELINED = (*CUDA_PEERS, "pyopencl", "dpnp")
GPU_PEERS = (*UNPIPELINED, "torch_streams")


def roundtrip(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """y = 2x + 1 from a NumPy array to a NumPy array, beside the peers and the bus limit."""
    # A GPU's OpenCL is held to PyOpenCL alone; the other peers are timed with its own backend.
    through_opencl = arena.acc.type == "discrete_gpu" and arena.acc.backend == "opencl"
    names = ["stream", "auto", "hm.empty", *(["numpy", "pyopencl"] if through_opencl else PEERS)]
    for size in sorted(options.sizes or SIZES):
        trip = partial(round_trip, arena=arena, size=size, may_drop=["numpy"])
        times = sheet.race(size_text(size), trip, names, 0.4 * options.effort)
        judge(arena.acc, sheet, size, times, through_opencl)
    sheet.lines.sort(key=lambda line: line.label.split(",")[0])
    sheet.note("The best peer is the fastest library on the accelerator, pipelined or not.")
    sheet.note("NumPy and Numba run on the host. Below 1x, Numba is faster than hetmem.")


def best(times: Times, *names: str) -> float | None:
    return min((seconds for name in names if (seconds := times.get(name))), default=None)


def judge(acc: hm.Accelerator, sheet: Sheet, size: int, times: Times, through_opencl: bool) -> None:
    def line(label: str, figure: float | None, relation: str, target: float) -> None:
        applies = acc.type == "discrete_gpu"
        sheet.judge(f"{label}, {size_text(size)}", figure, relation, target, applies=applies)

    auto = times["auto"]
    if through_opencl:
        if size == 256 * MiB:
            for name in ("stream", "auto"):
                line(f"PyOpenCL / {name}", ratio(times["pyopencl"], times[name]), ">=", 3)
        return
    if size in (MiB, 16 * MiB, 256 * MiB, GiB):
        lead = ratio(best(times, *CUDA_PEERS), times["stream"])
        line("unpipelined CuPy or PyTorch / stream", lead, ">=", 2 if size > MiB else 1)
    lead = ratio(best(times, *UNPIPELINED), auto)
    line("unpipelined peers' best / auto", lead, ">=", 2 if size >= MiB else 1)
    line("best peer / auto", ratio(best(times, *GPU_PEERS), auto), ">=", 1)
    sheet.state(f"Numba on the host / auto, {size_text(size)}", ratio(times["numba"], auto))
    if size >= 16 * MiB:
        line("hm.empty / limit", ratio(times["hm.empty"], times["limit"]), "<=", 1.1)


def cpu_runtime(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Zero-copy moves nothing, beats copying, and matches hand-written PyOpenCL."""
    if arena.acc.type != "cpu" or not arena.acc.supports_cpu_shared_memory:
        return sheet.note("This target is for CPU runtimes.")
    for size in options.sizes or [64 * MiB]:
        trip, name = Contest(partial(round_trip, alone=False), arena, size), size_text(size)
        timings = trip.once(["zero_copy", "copy", "limit"], 3 * options.effort, ["zero_copy"])
        ours, copied, by_hand = sheet.record(name, timings).values()
        if ours is None:
            sheet.fault(f"zero_copy, {name}", timings["zero_copy"].reason)
        sheet.judge(f"moved by zero_copy, {name}", timings["zero_copy"].moved, "==", 0, " B")
        sheet.judge(f"copy / zero_copy, {name}", ratio(copied, ours), ">=", 2)
        sheet.judge(f"zero_copy / by hand, {name}", ratio(ours, by_hand), "<=", 1.1)


def limit(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """With a memory limit of a quarter of the data, work stays right, under it, and fast."""
    acc, on_gpu = arena.acc, arena.acc.type == "discrete_gpu"

    def auto(arena: Arena, size: int, name: str, stack) -> Rival:
        return placements(stack, arena, size, WORKLOADS[name])("auto")

    for size in options.sizes or [256 * MiB if on_gpu else 64 * MiB]:
        # A twin over the same device has a pool and a peak of its own, so the two can take turns.
        twin = hm.Accelerator(acc.backend, int(acc.id.rpartition(":")[2]), acc.__hetmem__.device)
        twin.memory_limit = size // 4
        calibrate(twin)
        arenas = {"unlimited": arena, "limited": Arena(twin, arena.values(size))}
        for name in ("stencil", "histogram"):
            label = f"{name}, {size_text(size)}"
            makers = {side: partial(auto, each, size, name) for side, each in arenas.items()}
            free, limited = sheet.contest(label, makers, options.effort).values()
            if limited is None:
                sheet.fault(label, "it did not run within the limit")
            slower, peak = ratio(limited, free), twin.memory_stats().peak
            sheet.judge(f"limited / unlimited, {label}", slower, "<=", 1.25, applies=on_gpu)
            sheet.judge(f"peak, {label}", peak / MiB, "<=", size / 4 / MiB, " MiB")
        twin.trim()


def layouts(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Strided and Fortran-ordered arrays against contiguous ones of the same size."""
    on_gpu = arena.acc.type == "discrete_gpu"
    for size in options.sizes or [256 * MiB if on_gpu else 64 * MiB]:
        times = sheet.contest(size_text(size), laid_out(arena, size), options.effort)
        for name in list(times)[1:]:
            slower = ratio(times[name], times["contiguous"])
            sheet.judge(f"{name}, {size_text(size)}", slower, "<=", 2, applies=on_gpu)


def laid_out(arena: Arena, size: int) -> dict:
    values = arena.values(size)
    columns = min(1 << values.size.bit_length() // 2, values.size & -values.size)
    x = values.reshape(-1, columns)
    expected = arena.problem(WORKLOADS["touch_once"], size).expected.reshape(x.shape)
    y, transposed = np.empty_like(x), np.empty(x.shape[::-1], x.dtype)
    wide_x, wide_y = (np.zeros((len(x), 2 * columns), x.dtype) for _ in range(2))
    arrays.copy(x, wide_x[:, ::2])
    arrays.copy(expected.T, transposed)
    gaps = wide_y[:, 1::2]

    def entry(source, target, written, right):
        def check() -> str | None:
            if target is sparse_y and any(arrays.in_blocks(gaps, lambda p: gaps[p].any())):
                return "the columns between those of the view were written"
            return arrays.difference(written, right)

        run = partial(arena.acc.queue.parallel_for, source.shape, affine, source, target)
        return lambda _: writing(run, written, right, check=check, warm_ups=SETTLING_RUNS)

    sparse_x, sparse_y, turned = wide_x[:, ::2], wide_y[:, ::2], y.reshape(transposed.shape)
    return {
        "contiguous": entry(x, y, y, expected),
        "every second column in": entry(sparse_x, y, y, expected),
        "every second column in and out": entry(sparse_x, sparse_y, sparse_y, expected),
        "Fortran order in": entry(x.T, turned, turned, transposed),
        "Fortran order in and out": entry(x.T, y.T, y, expected),
    }
