"""Targets for a whole process: its import, its memory, its first launch, and Ctrl-C."""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena, Case
from hetmem._bench.internals import calibrate
from hetmem._bench.kernels import affine
from hetmem._bench.timing import Timing, race
from hetmem._bench.worker import Worker
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, MiB, Sheet, ratio

IMPORT = (
    "import numpy, time; start = time.perf_counter(); import hetmem; "
    "print(time.perf_counter() - start)"
)
IMPORTS = 5
MOST_ADDED_MIB = 256
LOOP_SECONDS, PATIENCE = 2.0, 15.0
ITEMS = 64
EARLY = threading.Event()  # In a worker: Ctrl-C came before the loop had started.


def afresh(function: Callable, *args: object, **variables: str):
    """Call it in a new process, whose pools hold nothing from earlier targets."""
    with Worker(variables) as worker:
        return worker.call(function, *args)


def first_use(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """What the first launch that needs a profile waits for, in a process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = afresh(calibration, arena.acc.id, HETMEM_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")
    sheet.judge("calibration at first use", seconds, "<=", 0.5, " s")


def calibration(selector: str) -> float:
    acc = hm.accelerator(selector)
    acc.allocate(1).free()  # Any launch has to start the driver's context.
    start = time.perf_counter()
    calibrate(acc)
    return time.perf_counter() - start


def footprint(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Import time, memory when streaming, and growth with the data. For Linux."""
    # An installed package has its bytecode, so let the first import write it.
    settings = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", IMPORT]
    imports = [float(subprocess.check_output(command, env=settings)) for _ in range(IMPORTS + 1)]
    sheet.judge("import hetmem, beyond NumPy", 1e3 * median(imports[1:]), "<", 50, " ms")

    sizes = sorted(options.sizes or (100 * MiB, GiB))
    added, timings = afresh(growth, arena.acc.id, sizes, options.effort)
    times = sheet.record("auto", timings)
    for size in sizes:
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
    extra, peak = afresh(memory_map, arena.acc.id, size)
    label = f"memory map of {size_text(size)}"
    sheet.judge(f"{label}, device peak", peak / MiB, "<=", size / 4 / MiB, " MiB")
    sheet.judge(f"{label}, memory added", extra / MiB, "<", MOST_ADDED_MIB, " MiB")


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
    arena, trip = Arena(acc), WORKLOADS["touch_once"]
    cases = {size: Case(arena, arena.problem(trip, size)) for size in reversed(sizes)}
    gauge, added = Gauge(acc), {}
    for placement in ("stream", "auto"):
        for size in sizes:
            entry = cases[size].rival(placement)
            entry.poison()
            added[placement, size] = gauge.after(entry.run)
            if wrong := entry.check():
                raise AssertionError(wrong)
    return added, race({size_text(size): cases[size].rival("auto") for size in sizes}, effort)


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
        run = partial(acc.queue.parallel_for, x.shape, affine, x, y, placement="stream")
        added = Gauge(acc).after(run)
        if wrong := arrays.difference(y, problem.expected):
            raise AssertionError(wrong)
    return added, acc.memory_stats().peak


@hm.kernel
def count_slowly(i, counts, rounds):
    """A xorshift never reaches 0, but no compiler knows that."""
    state = np.uint32(counts[i]) | np.uint32(1)
    for _ in range(rounds):
        state ^= state << np.uint32(13)
        state ^= state >> np.uint32(17)
        state ^= state << np.uint32(5)
    if state != 0:
        counts[i] += 1


def rounds_in_a_millisecond(selector: str) -> int:
    signal.signal(signal.SIGINT, lambda *_: EARLY.set())
    queue = hm.accelerator(selector).queue
    with hm.Buffer(np.zeros(ITEMS, np.int32)) as counts:
        run = partial(queue.parallel_for, ITEMS, count_slowly, counts, placement="copy")
        rounds, took = 4, 0.0
        while took < 0.01:
            rounds *= 4
            took = min(timeit.timeit(lambda n=rounds: run(n).wait(), number=1) for _ in range(3))
    return max(1, int(rounds * 0.001 / took))


def loop_until_interrupted(selector: str, rounds: int) -> tuple[float, str | None]:
    """In a worker: when the loop ended, and what is wrong with its result, if anything is."""
    queue, launches = hm.accelerator(selector).queue, 0
    counts = hm.Buffer(np.zeros(ITEMS, np.int32))
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while not EARLY.is_set():
            queue.parallel_for(ITEMS, count_slowly, counts, rounds, placement="copy")
            launches += 1
    ended = time.monotonic()
    with suppress(hm.DeviceError):  # The output of a launch that was cut short may be unreadable.
        if (found := np.unique(np.array(counts)).tolist()) not in ([launches], [launches + 1]):
            return ended, f"{launches} launches counted to {found}"
    return ended, None


def interrupt(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """How soon Ctrl-C ends a loop of millisecond launches that never waits, and its process."""
    if sys.platform == "win32":
        return sheet.note("Skipped: Windows cannot send Ctrl-C to one process.")
    with Worker() as worker, ThreadPoolExecutor() as pool:
        rounds = worker.call(rounds_in_a_millisecond, arena.acc.id)
        child, worker.patience = worker.process, LOOP_SECONDS + PATIENCE
        loop = pool.submit(worker.call, loop_until_interrupted, arena.acc.id, rounds)
        time.sleep(LOOP_SECONDS)
        start = time.monotonic()
        child.send_signal(signal.SIGINT)
        ended, wrong = loop.result()
    sheet.judge("from Ctrl-C to the end of the loop", ended - start, "<=", 1, " s")
    sheet.judge("from Ctrl-C to the end of the process", time.monotonic() - start, "<=", 1, " s")
    if wrong or child.returncode:
        sheet.fault("the interrupted loop", wrong or f"exit status {child.returncode}")
