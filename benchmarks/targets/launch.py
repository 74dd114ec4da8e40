"""What a repeated launch on resident buffers costs, beside a CuPy RawKernel launch."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

import hetmem as hm
from hetmem._bench.arrays import difference
from hetmem._bench.kernels import assign
from hetmem._bench.peers import cupy_on
from hetmem._bench.timing import Rival, race

from .sheet import Sheet, print_row, ratio, shown

ITEMS, LAUNCHES = 1024, 1000
PATTERNS = {"same": "x -> y again and again", "ping-pong": "x -> y, y -> x"}

CUDA = """
extern "C" __global__ void advance(const float *x, float *y, float a) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] + a;
}
"""


@hm.kernel
def advance(i, x, y, a):
    y[i] = x[i] + a


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    try:
        cp = cupy_on(acc)
    except hm.UnsupportedError as error:
        cp = None
        sheet.note(f"CuPy skipped: {error}")
    print_row("", "hetmem", "CuPy")
    for pattern, meaning in PATTERNS.items():
        swap = pattern == "ping-pong"
        expected = np.full(ITEMS, LAUNCHES - 1 if swap else 1, np.float32)
        rivals = {"hetmem": with_hetmem(acc, swap, expected)}
        if cp:
            rivals["CuPy"] = with_cupy(cp, swap, expected)
        times = sheet.record(f"{LAUNCHES} launches, {pattern}", race(rivals, options.effort))
        ours, theirs = times["hetmem"], times.get("CuPy")
        print_row(pattern, shown(ratio(ours, LAUNCHES)), shown(ratio(theirs, LAUNCHES)))
        sheet.judge(f"hetmem / CuPy, {meaning}", ratio(ours, theirs), "<=", 2)
    sheet.note(f"Each time is that of {LAUNCHES} launches and one wait, divided by {LAUNCHES}.")


def with_hetmem(acc: hm.Accelerator, swap: bool, expected: np.ndarray) -> Rival:
    queue, extent = acc.queue, (ITEMS,)
    x, y = (hm.Buffer(shape=extent, dtype=np.float32) for _ in range(2))
    u, v = (y, x) if swap else (x, y)

    def launches() -> None:
        for _ in range(LAUNCHES // 2):
            queue.parallel_for(extent, advance, x, y, 1.0)
            queue.parallel_for(extent, advance, u, v, 1.0)
        queue.wait()

    def reset() -> None:
        for buffer in (x, y):
            queue.parallel_for(extent, assign, buffer, 0.0, placement="copy")
        queue.wait()

    return Rival(
        run=launches, reset=reset, poison=reset, check=lambda: difference(np.array(y), expected)
    )


def with_cupy(cp, swap: bool, expected: np.ndarray) -> Rival:
    kernel, wait = cp.RawKernel(CUDA, "advance"), cp.cuda.get_current_stream().synchronize
    x, y = (cp.empty(ITEMS, np.float32) for _ in range(2))
    u, v = (y, x) if swap else (x, y)
    grid, block, one = (ITEMS // 256,), (256,), np.float32(1)

    def launches() -> None:
        for _ in range(LAUNCHES // 2):
            kernel(grid, block, (x, y, one))
            kernel(grid, block, (u, v, one))
        wait()

    def reset() -> None:
        x.fill(0)
        y.fill(0)
        wait()

    return Rival(
        run=launches, reset=reset, poison=reset, check=lambda: difference(y.get(), expected)
    )
