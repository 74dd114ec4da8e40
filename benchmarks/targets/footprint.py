"""What hetmem adds: import time, memory when streaming, and growth with the data. For Linux."""

from __future__ import annotations

import mmap
import os
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena, Case
from hetmem._bench.cells import rival
from hetmem._bench.kernels import affine
from hetmem._bench.timing import Timing, race
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, MiB, Sheet, print_row, ratio, shown

IMPORT = (
    "import numpy, time; start = time.perf_counter(); import hetmem; "
    "print(time.perf_counter() - start)"
)
IMPORTS = 5
MOST_ADDED_MIB = 256


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    # An installed package has its bytecode, so let the first import write it.
    settings = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", IMPORT]
    _, *imports = (
        float(subprocess.check_output(command, env=settings)) for _ in range(IMPORTS + 1)
    )
    sheet.judge("import hetmem, beyond NumPy", 1e3 * median(imports), "<", 50, " ms")

    sizes = sorted(options.sizes or (100 * MiB, GiB))
    added, timings = afresh(growth, acc.id, sizes, options.effort)
    times = sheet.record("auto", timings)
    for size in sizes:
        print_row(f"auto, {size_text(size)}", shown(times[size_text(size)]), width=16)
        label = f"memory added by stream, {size_text(size)}"
        sheet.judge(label, added["stream", size] / MiB, "<", MOST_ADDED_MIB, " MiB")
    small, large = sizes[0], sizes[-1]
    span = f"{size_text(large)} / {size_text(small)}"
    slower = ratio(times[size_text(large)], times[size_text(small)])
    sheet.judge(f"auto's time per byte, {span}", ratio(slower, large / small), "<=", 1.1)
    held = [size * 2 + added["auto", size] for size in (large, small)]
    sheet.judge(f"auto's memory per byte, {span}", held[0] / held[1] * small / large, "<=", 1.1)
    sheet.note("Growth per byte is allowed 10% for noise. Memory is the host's plus the device's.")

    size = min(large, 512 * MiB)
    extra, peak = afresh(memory_map, acc.id, size)
    label = f"memory map of {size_text(size)}"
    sheet.judge(f"{label}, device peak", peak / MiB, "<=", size / 4 / MiB, " MiB")
    sheet.judge(f"{label}, memory added", extra / MiB, "<", MOST_ADDED_MIB, " MiB")


def afresh(function: Callable, *args: object):
    """Call it in a new process, whose pools hold nothing from earlier targets."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


class Gauge:
    """The most memory added since the driver and its compiler started."""

    def __init__(self, acc: hm.Accelerator) -> None:
        self._acc = acc
        tiny = np.zeros(1024, np.float32)
        acc.queue.parallel_for(tiny.shape, affine, tiny, tiny.copy(), placement="copy")
        self._start = self._peak = self._resident()

    @staticmethod
    def _resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def after(self, work: Callable[[], object]) -> int:
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(0.001):
                self._peak = max(self._peak, self._resident())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            work()
        finally:
            finished.set()
            watcher.join()
        self._peak = max(self._peak, self._resident())
        # Any other device's memory is the process's own, and is counted already.
        device = self._acc.memory_stats().peak if self._acc.type == "discrete_gpu" else 0
        return self._peak - self._start + device


def growth(selector: str, sizes: list[int], effort: float) -> tuple[dict, dict[str, Timing]]:
    acc = hm.accelerator(selector)
    values, arena = arrays.seeded(sizes[-1]), Arena(acc)
    problems = {size: WORKLOADS["touch_once"].pose(values[: size // 4]) for size in sizes}
    cases = {size: Case(arena, problems[size]) for size in reversed(sizes)}
    gauge, added = Gauge(acc), {}
    for placement in ("stream", "auto"):
        for size in sizes:
            entry = rival(cases[size], placement)
            entry.poison()
            added[placement, size] = gauge.after(entry.run)
            if wrong := entry.check():
                raise AssertionError(wrong)
    return added, race({size_text(size): rival(cases[size], "auto") for size in sizes}, effort)


def memory_map(selector: str, size: int) -> tuple[int, int]:
    acc = hm.accelerator(selector)
    acc.memory_limit = size // 4
    problem = WORKLOADS["touch_once"].pose(arrays.seeded(size))
    with tempfile.TemporaryDirectory() as folder:
        problem.inputs[0].tofile(Path(folder, "x"))
        x = np.memmap(Path(folder, "x"), np.float32, "r")
        y = np.memmap(Path(folder, "y"), np.float32, "w+", shape=x.shape)
        # The files' pages count as resident once touched, so touch them before the gauge starts.
        arrays.finite_range(x)
        arrays.fill(y, arrays.POISON)
        added = Gauge(acc).after(
            lambda: acc.queue.parallel_for(x.shape, affine, x, y, placement="stream")
        )
        if wrong := arrays.difference(y, problem.expected):
            raise AssertionError(wrong)
    return added, acc.memory_stats().peak
