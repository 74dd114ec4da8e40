"""Four kernels on resident buffers, beside the same algorithms in hand-written CUDA C."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack

import numpy as np

import hetmem as hm
from hetmem._bench.arrays import difference
from hetmem._bench.kernels import assign
from hetmem._bench.peers import cupy_on
from hetmem._bench.timing import Rival, race

from .sheet import Sheet, print_row, ratio, shown

LAUNCHES = 40
SIDES = {True: (8192, 2048), False: (512, 128)}
"""Of the square array and of the matrices: beside a peer on a GPU, and with none."""
GROUP, PER_ITEM = 256, 16
TILE, TILE_ROWS = 32, 8


@hm.kernel
def elementwise(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def reduction(i, x, sums):
    partial = hm.local(GROUP, np.float32)
    me = hm.local_id()
    start = hm.group_id() * (GROUP * PER_ITEM) + me
    total = np.float32(0)
    for k in range(PER_ITEM):
        at = start + k * GROUP
        if at < len(x):
            total += x[at]
    partial[me] = total
    hm.barrier()
    step = GROUP // 2
    while step > 0:
        if me < step:
            partial[me] += partial[me + step]
        hm.barrier()
        step //= 2
    if me == 0:
        sums[hm.group_id()] = partial[0]


@hm.kernel
def transpose(i, x, y):
    tile = hm.local((TILE, TILE + 1), np.float32)
    r, c = hm.local_id(0), hm.local_id(1)
    top, left = hm.group_id(0) * TILE, hm.group_id(1) * TILE
    for k in range(0, TILE, TILE_ROWS):
        if top + r + k < x.shape[0] and left + c < x.shape[1]:
            tile[r + k, c] = x[top + r + k, left + c]
    hm.barrier()
    for k in range(0, TILE, TILE_ROWS):
        if left + r + k < x.shape[1] and top + c < x.shape[0]:
            y[left + r + k, top + c] = tile[c, r + k]


@hm.kernel
def matmul(i, a, b, out):
    left = hm.local((TILE, TILE), np.float32)
    right = hm.local((TILE, TILE), np.float32)
    row, column = i
    r, c = hm.local_id(0), hm.local_id(1)
    total = np.float32(0)
    for start in range(0, a.shape[1], TILE):
        left[r, c] = a[row, start + c]
        right[r, c] = b[start + r, column]
        hm.barrier()
        for k in range(TILE):
            total += left[r, k] * right[k, c]
        hm.barrier()
    out[row, column] = total


CUDA = f"""
constexpr int GROUP = {GROUP}, PER_ITEM = {PER_ITEM}, TILE = {TILE}, TILE_ROWS = {TILE_ROWS};
"""
CUDA += """
extern "C" __global__ void elementwise(const float *__restrict__ x, float *__restrict__ y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i] + 1;
}

extern "C" __global__ void reduction(const float *__restrict__ x, float *__restrict__ sums, int n) {
    __shared__ float partial[GROUP];
    int me = threadIdx.x, start = blockIdx.x * (GROUP * PER_ITEM) + me;
    float total = 0;
    for (int k = 0; k < PER_ITEM; k++) {
        int at = start + k * GROUP;
        if (at < n) total += x[at];
    }
    partial[me] = total;
    __syncthreads();
    for (int step = GROUP / 2; step > 0; step /= 2) {
        if (me < step) partial[me] += partial[me + step];
        __syncthreads();
    }
    if (me == 0) sums[blockIdx.x] = partial[0];
}

extern "C" __global__ void transpose(
    const float *__restrict__ x, float *__restrict__ y, int rows, int columns
) {
    __shared__ float tile[TILE][TILE + 1];
    int r = threadIdx.y, c = threadIdx.x, top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    for (int k = 0; k < TILE; k += TILE_ROWS)
        if (top + r + k < rows && left + c < columns)
            tile[r + k][c] = x[(top + r + k) * columns + left + c];
    __syncthreads();
    for (int k = 0; k < TILE; k += TILE_ROWS)
        if (left + r + k < columns && top + c < rows)
            y[(left + r + k) * rows + top + c] = tile[c][r + k];
}

extern "C" __global__ void matmul(
    const float *__restrict__ a, const float *__restrict__ b, float *__restrict__ out,
    int inner, int columns
) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int r = threadIdx.y, c = threadIdx.x;
    int row = blockIdx.y * TILE + r, column = blockIdx.x * TILE + c;
    float total = 0;
    for (int start = 0; start < inner; start += TILE) {
        left[r][c] = a[row * inner + start + c];
        right[r][c] = b[(start + r) * columns + column];
        __syncthreads();
        for (int k = 0; k < TILE; k++) total += left[r][k] * right[k][c];
        __syncthreads();
    }
    out[row * columns + column] = total;
}
"""


def cases(side, matrix):
    """Each kernel with its extent, group, inputs and result; and its peer's block and sizes."""
    # Small whole numbers make every sum exact, whatever its order.
    x = np.random.default_rng(0).integers(0, 8, (side, side), dtype=np.uint8).astype(np.float32)
    flat, n = x.reshape(-1), x.size
    a, b = x[:matrix, :matrix].copy(), x[-matrix:, -matrix:].copy()
    sums = flat.reshape(-1, GROUP * PER_ITEM).sum(axis=1)
    tiles = (side // TILE * TILE_ROWS, side)
    yield elementwise, (n,), None, [flat], 2 * flat + 1, (GROUP,), [n]
    yield reduction, (n // PER_ITEM,), (GROUP,), [flat], sums, (GROUP,), [n]
    yield transpose, tiles, (TILE_ROWS, TILE), [x], x.T.copy(), (TILE, TILE_ROWS), [side, side]
    yield matmul, a.shape, (TILE, TILE), [a, b], a @ b, (TILE, TILE), [matrix, matrix]


def with_hetmem(acc, kernel, extent, group, inputs, expected, stack) -> Rival:
    buffers = [*map(hm.Buffer, inputs), hm.Buffer(shape=expected.shape, dtype=np.float32)]
    *_, out = map(stack.enter_context, buffers)

    def launches() -> None:
        for _ in range(LAUNCHES):
            acc.queue.parallel_for(extent, kernel, *buffers, group=group, placement="copy")
        acc.queue.wait()

    def poison() -> None:
        acc.queue.parallel_for(out.shape, assign, out, -1.0, placement="copy").wait()

    return Rival(run=launches, poison=poison, check=lambda: wrong(np.array(out), expected))


def with_cupy(cp, name, extent, block, inputs, expected, sizes) -> Rival:
    out, wait = cp.empty(expected.shape, np.float32), cp.cuda.get_current_stream().synchronize
    kernel = cp.RawKernel(CUDA, name)
    arguments = (*map(cp.asarray, inputs), out, *map(np.int32, sizes))
    grid = tuple(length // size for length, size in zip(extent[::-1], block, strict=True))

    def launches() -> None:
        for _ in range(LAUNCHES):
            kernel(grid, block, arguments)
        wait()

    def poison() -> None:
        out.fill(-1)
        wait()

    return Rival(run=launches, poison=poison, check=lambda: wrong(out.get(), expected))


def wrong(result, expected) -> str | None:
    return None if np.array_equal(result, expected) else difference(result, expected) or "inexact"


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    try:
        cp = cupy_on(acc)
    except hm.UnsupportedError as error:
        cp = None
        sheet.note(f"CuPy skipped, and the arrays are small: {error}")
    print_row("", "hetmem", "CUDA C", width=12)
    for kernel, extent, group, inputs, expected, block, sizes in cases(*SIDES[cp is not None]):
        name = kernel.__name__
        with ExitStack() as stack:
            rivals = {"hetmem": with_hetmem(acc, kernel, extent, group, inputs, expected, stack)}
            if cp:
                rivals["CUDA C"] = with_cupy(cp, name, extent, block, inputs, expected, sizes)
            times = sheet.record(f"{LAUNCHES} launches, {name}", race(rivals, options.effort))
        ours, theirs = (ratio(times.get(rival), LAUNCHES) for rival in ("hetmem", "CUDA C"))
        print_row(name, shown(ours), shown(theirs), width=12)
        sheet.judge(
            f"speed beside CUDA C, {name}", ratio(theirs, ours and ours / 100), ">=", 95, "%"
        )
    sheet.note(f"Each time is that of {LAUNCHES} launches and one wait, divided by {LAUNCHES}.")
