"""Targets for graphs: a chain, repeated sweeps, fusion, small launches, and memory maps."""

import re
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena
from hetmem._bench.internals import calibrate
from hetmem._bench.scenarios.everyday import Loop
from hetmem._bench.timing import SETTLING_RUNS, Rival, Timing, race, writing
from hetmem._units import size_text

from .process import Gauge, afresh
from .sheet import GiB, MiB, Sheet, ratio

SWEEPS, ITEMS, RUNS = 16, 1024, 100
CUDA = f"""
extern "C" __global__ void smooth(const float *x, float *y) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = 0.25f * (x[max(i - 1, 0)] + x[min(i + 1, {ITEMS - 1})]) + 0.5f * x[i];
}}
extern "C" __global__ void shift(const float *x, float *y, float k) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] + k;
}}"""


@hm.kernel
def scale(i, x, y, k):
    y[i] = k * x[i]


@hm.kernel
def shift(i, x, y, k):
    y[i] = x[i] + k


@hm.kernel
def smooth(i, x, y):
    y[i] = 0.25 * (x[max(i - 1, 0)] + x[min(i + 1, len(x) - 1)]) + 0.5 * x[i]


@hm.kernel
def root(i, x, y):
    y[i] = np.sqrt(abs(x[i]))


@hm.kernel
def three_in_one(i, x, y):
    left, right = 2 * x[max(i - 1, 0)], 2 * x[min(i + 1, len(x) - 1)]
    y[i] = np.sqrt(abs(0.25 * (left + right) + 0.5 * (2 * x[i])))


@hm.kernel
def four_in_one(i, x, y, a, b, c):
    y[i] = c * np.sqrt(abs(a * x[i] + b))


@hm.kernel
def sweep(i, old, new):
    r, c = i[0] + 1, i[1] + 1
    new[r, c] = 0.25 * (old[r - 1, c] + old[r + 1, c] + old[r, c - 1] + old[r, c + 1])


@hm.kernel
def add_up(i, x, total):
    total[0] += x[i]


def smoothed(x: np.ndarray) -> np.ndarray:
    padded = np.pad(x, 1, "edge")
    return 0.25 * (padded[:-2] + padded[2:]) + 0.5 * x


def copy_of(x: np.ndarray) -> np.ndarray:
    arrays.copy(x, made := np.empty_like(x))
    return made


def sweep_rows(old: np.ndarray, new: np.ndarray, interior: slice) -> None:
    x = old[interior.start : interior.stop + 2]
    new[1:-1, 1:-1][interior] = 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def limited(acc: hm.Accelerator, nbytes: int) -> hm.Accelerator:
    """A twin over the same device, which has a pool and a limit of its own."""
    twin = hm.Accelerator(acc.backend, int(acc.id.rpartition(":")[2]), acc.__hetmem__.device)
    twin.memory_limit = nbytes
    calibrate(twin)
    return twin


def traffic(run) -> tuple[int, int]:
    with hm.trace() as trace:
        run()
    return trace.bytes_to_device, trace.bytes_to_host


def graph_chain(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Scale, a stencil and a square root on ordinary arrays, beside one streamed pass."""
    acc, on_gpu = arena.acc, arena.acc.type == "discrete_gpu"
    for size in options.sizes or [256 * MiB if on_gpu else 64 * MiB]:
        x, twin = arena.values(size), limited(acc, size // 4)
        y, expected = np.empty_like(x), np.sqrt(abs(smoothed(2 * x)))
        one_pass = partial(acc.queue.parallel_for, x.shape, three_in_one, x, y, placement="stream")
        runs = {"one pass": one_pass}
        for name, each in (("no limit", acc), ("a quarter", twin)):
            graph = hm.Graph(each.queue)
            t, u = (graph.temporary(x.shape, x.dtype) for _ in range(2))
            graph.parallel_for(x.shape, scale, x, t, 2)
            graph.parallel_for(x.shape, smooth, t, u)
            graph.parallel_for(x.shape, root, u, y)
            runs[name] = graph.run
        rivals = {n: writing(run, y, expected, warm_ups=SETTLING_RUNS) for n, run in runs.items()}
        times = sheet.record(size_text(size), race(rivals, 2 * options.effort))
        for name in list(runs)[1:]:
            label, slower = f"{name}, {size_text(size)}", ratio(times[name], times["one pass"])
            sheet.judge(f"graph / one pass, {label}", slower, "<=", 1.15, applies=on_gpu)
            sheet.judge(f"moved / least, {label}", sum(traffic(runs[name])) / size / 2, "<=", 1.05)
        twin.trim()


def graph_sweeps(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Sixteen Jacobi sweeps over two grids that together are four times the limit."""
    on_gpu = arena.acc.type == "discrete_gpu"
    for size in options.sizes or [512 * MiB if on_gpu else 32 * MiB]:
        values, twin = arena.values(size // 2), limited(arena.acc, size // 4)
        start = values.reshape(-1, min(1 << values.size.bit_length() // 2 - 1, 1024))
        a, b, e = copy_of(start), copy_of(start), copy_of(start)
        for old, new in [(e, b), (b, e)] * (SWEEPS // 2):
            arrays.in_blocks(new[1:-1], partial(sweep_rows, old, new), 1 << 15)
        arrays.copy(start, b)

        def submit(target, a=a, b=b) -> None:
            for old, new in [(a, b), (b, a)] * (SWEEPS // 2):
                target.parallel_for((len(a) - 2, a.shape[1] - 2), sweep, old, new)

        submit(graph := hm.Graph(twin.queue))
        reset, check = partial(arrays.copy, start, a), partial(arrays.difference, a, e)
        runs = {"graph": graph.run, "launches": partial(submit, twin.queue)}
        rivals = {name: Rival(run, reset, check, reset, warm_ups=4) for name, run in runs.items()}
        times, name = sheet.record(size_text(size), race(rivals, options.effort)), size_text(size)
        faster = ratio(times["launches"], times["graph"])
        sheet.judge(f"launch by launch / graph, {name}", faster, ">=", 5, applies=on_gpu)
        for way, nbytes in zip(("in", "out"), traffic(graph.run), strict=True):
            sheet.judge(f"crossings {way}, {name}", nbytes / size, "<=", 2)
        twin.trim()


def graph_fusion(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Four elementwise kernels on resident buffers, beside the one kernel written by hand."""

    def rival(values: np.ndarray, name: str, stack) -> Rival:
        loop, graph = Loop(stack, arena.acc, "hetmem", 4), hm.Graph(arena.acc.queue)
        x = loop.resident(values)
        y = loop.resident(np.zeros_like(values), 3 * np.sqrt(abs(2 * values + 1)))
        t, u, v = (graph.temporary(x.shape, x.dtype) for _ in range(3))
        graph.parallel_for(x.shape, scale, x, t, 2)
        graph.parallel_for(x.shape, shift, t, u, 1)
        graph.parallel_for(x.shape, root, u, v)
        graph.parallel_for(x.shape, scale, v, y, 3)
        by_hand = partial(loop.queue.parallel_for, x.shape, four_in_one, x, y, 2, 1, 3)
        run = graph.run if name == "graph" else by_hand
        return loop.rival(lambda _: run())

    for size in options.sizes or [64 * MiB]:
        makers = {name: partial(rival, arena.values(size), name) for name in ("graph", "by hand")}
        times = sheet.contest(size_text(size), makers, 2 * options.effort, per=4)
        sheet.judge(f"fused / by hand, {size_text(size)}", ratio(*times.values()), "<=", 1.1)


def graph_launches(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Ten small launches on resident buffers: on a queue, as a kept graph, as a new one, and as a
    CUDA graph through CuPy."""
    start = np.linspace(0, 1, ITEMS, dtype=np.float32)

    def rival(kernel, more: tuple, end: np.ndarray, name: str, stack) -> Rival:
        loop = Loop(stack, arena.acc, "cupy" if name == "CUDA graph" else "hetmem", RUNS)
        x, y, z, queue = (
            loop.resident(start),
            loop.resident(start),
            loop.resident(start, end),
            loop.queue,
        )
        pairs = [(x, y), *[(y, z), (z, y)] * 4, (y, z)]
        if cp := loop.cupy:
            raw, stream = cp.RawKernel(CUDA, kernel.__name__), cp.cuda.Stream(non_blocking=True)
            raw.compile()
            with stream:
                stream.begin_capture()
                for pair in pairs:
                    raw((ITEMS // 256,), (256,), (*pair, *map(np.float32, more)))
                captured = stream.end_capture()
            return loop.rival(lambda _: captured.launch(stream))

        def submit(target):
            for source, result in pairs:
                target.parallel_for(ITEMS, kernel, source, result, *more)
            return target

        kept = submit(hm.Graph(queue))
        steps = {
            "queue": lambda _: submit(queue),
            "kept graph": lambda _: kept.run(),
            "new graph": lambda _: submit(hm.Graph(queue)).run(),
        }
        return loop.rival(steps[name])

    smoothest = start
    for _ in range(10):
        smoothest = smoothed(smoothest)
    for case, *work in (("stencils", smooth, (), smoothest), ("fusible", shift, (1,), start + 10)):
        names = "queue", "kept graph", "new graph", "CUDA graph"
        makers = {name: partial(rival, *work, name) for name in names}
        launched, kept, new, theirs = sheet.contest(case, makers, options.effort, RUNS).values()
        replayed, on_cuda = ratio(kept, theirs), arena.acc.backend == "cuda"
        sheet.judge(f"kept graph / CUDA graph, {case}", replayed, "<=", 1.3, applies=on_cuda)
        sheet.state(f"kept graph / ten launches, {case}", ratio(kept, launched))
        sheet.judge(f"new graph / ten launches, {case}", ratio(new, launched), "<=", 1)


def graph_map(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """A memory map through three stencils and a sum, with little device memory. For Linux."""
    sizes = sorted(options.sizes or (400 * MiB, 4 * GiB))
    added, timings = afresh(through_maps, arena.acc.id, sizes, options.effort)
    times, (small, large) = sheet.record("graph", timings), (sizes[0], sizes[-1])
    span = f"{size_text(large)} / {size_text(small)}"
    slower = ratio(times[size_text(large)], times[size_text(small)])
    sheet.judge(f"time per byte, {span}", ratio(slower, large / small), "<=", 1.1)
    sheet.state(f"memory added, {size_text(small)}", added[small] / MiB, " MiB")
    more = (added[large] - added[small]) / MiB
    sheet.judge(f"further memory added, {size_text(large)}", more, "<=", 64, " MiB")
    sheet.note("The file is in the page cache, whose pages do not count as added.")


class OwnGauge(Gauge):
    """It leaves out the pages of files, which the system takes back and reads again as it likes."""

    @staticmethod
    def _resident() -> int:
        status = Path("/proc/self/status").read_text()
        return sum(int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))


def through_maps(selector: str, sizes: list[int], effort: float) -> tuple[dict, dict[str, Timing]]:
    acc, total = hm.accelerator(selector), np.zeros(1, np.float32)
    acc.memory_limit = sizes[0] // 4
    calibrate(acc)
    with tempfile.TemporaryDirectory() as folder:
        whole = np.memmap(Path(folder, "x"), np.float32, "w+", shape=sizes[-1] // 4)
        arrays.fill(whole, 1)
        whole.flush()
        gauge, added, rivals = OwnGauge(acc), {}, {}
        for size in sizes:
            x, graph = whole[: size // 4], hm.Graph(acc.queue)
            for _ in range(3):
                graph.parallel_for(x.shape, smooth, x, x := graph.temporary(x.shape, x.dtype))
            graph.fill(total, 0)
            graph.parallel_for(x.shape, add_up, x, total)
            acc.trim()
            added[size] = gauge.after(graph.run)
            check = partial(arrays.difference, total, np.float32([len(x)]), 1e-3)
            rivals[size_text(size)] = writing(graph.run, total, None, check=check)
        return added, race(rivals, effort)
