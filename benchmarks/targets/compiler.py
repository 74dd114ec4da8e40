"""Targets for generated code: beside hand-written CUDA C, and beside itself with no checks."""

from argparse import Namespace
from functools import partial

import numpy as np

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.kernels import gather
from hetmem._bench.scenarios.everyday import Loop
from hetmem._bench.scenarios.peers import cupy_on
from hetmem._bench.timing import Rival

from .sheet import Sheet, ratio

LAUNCHES = 40
SIDES = {True: (8192, 2048), False: (512, 128)}
"""Of the square array and of the matrices: beside a peer on a GPU, and with none."""
GROUP, PER_ITEM = 256, 16
TILE, TILE_ROWS = 32, 8
PER_ROW = 16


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


def rival(acc, kernel, extent, group, inputs, expected, stack, block=None, sizes=()) -> Rival:
    """With a `block`, it is the CUDA C kernel of the same name."""
    loop, queue = Loop(stack, acc, "cupy" if block else "hetmem", LAUNCHES, tolerance=0), acc.queue
    data = [*map(loop.resident, inputs), loop.resident(np.full_like(expected, -1), expected)]
    if not block:
        launch = partial(queue.parallel_for, extent, kernel, *data, group=group, placement="copy")
        return loop.rival(lambda _: launch())
    raw, arguments = loop.cupy.RawKernel(CUDA, kernel.__name__), (*data, *map(np.int32, sizes))
    grid = tuple(length // size for length, size in zip(extent[::-1], block, strict=True))
    return loop.rival(lambda _: raw(grid, block, arguments))


def kernels(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Four kernels on resident buffers, beside the same algorithms in hand-written CUDA C."""
    try:
        sides = SIDES[bool(cupy_on(arena.acc))]
    except hm.UnsupportedError:
        sides = SIDES[False]
        sheet.note("With no CuPy, the arrays are small.")
    for kernel, *launch, block, sizes in cases(*sides):
        name, make = kernel.__name__, partial(rival, arena.acc, kernel, *launch)
        makers = {"hetmem": make, "CUDA C": partial(make, block=block, sizes=sizes)}
        times = sheet.contest(f"{LAUNCHES} launches, {name}", makers, options.effort, LAUNCHES)
        speed = ratio(times["CUDA C"], ratio(times["hetmem"], 100))
        sheet.judge(f"speed beside CUDA C, {name}", speed, ">=", 95, "%")
    sheet.note(f"Each time is that of {LAUNCHES} launches and one wait, divided by {LAUNCHES}.")


@hm.kernel
def stencil(i, x, y):
    r, c = i
    inside = 0 < r < x.shape[0] - 1 and 0 < c < x.shape[1] - 1
    y[r, c] = x[r - 1, c] + x[r + 1, c] + x[r, c - 1] + x[r, c + 1] if inside else 0


@hm.kernel
def csr_product(i, starts, columns, values, x, y):
    total = np.float32(0)
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * x[columns[k]]
    y[i] = total


def checked_cases(side, matrix):
    """Each kernel with its extent, group, inputs and result, and the most that checks may cost."""
    for kernel, extent, group, inputs, expected, *_ in cases(side, matrix):
        if kernel is not reduction:
            yield kernel, extent, group, inputs, expected, 3
    rng = np.random.default_rng(0)
    x = rng.integers(0, 8, (side, side), dtype=np.uint8).astype(np.float32)
    smooth, flat, rows = np.zeros_like(x), x.reshape(-1), x.size // PER_ROW
    smooth[1:-1, 1:-1] = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    yield stencil, x.shape, None, [x], smooth, 3
    where = rng.integers(0, x.size, x.size, dtype=np.int32)
    yield gather, flat.shape, None, [flat, where], flat[where], 10
    # A banded matrix, as from a mesh.
    columns = (np.arange(x.size, dtype=np.int32) // PER_ROW + where % 64) % rows
    starts, vector = np.arange(rows + 1, dtype=np.int32) * PER_ROW, flat[:rows].copy()
    product = (flat * vector[columns]).reshape(rows, PER_ROW).sum(axis=1)
    yield csr_product, (rows,), None, [starts, columns, flat, vector], product, 10


def checks(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """What bounds checks cost: each kernel beside itself with `check_bounds=False`."""
    on_gpu = arena.acc.type != "cpu"
    for kernel, *launch, most in checked_cases(*(SIDES[True] if on_gpu else (1024, 128))):
        name, trusting = kernel.__name__, hm.kernel(kernel.__wrapped__, check_bounds=False)
        sides = {"checked": kernel, "unchecked": trusting}
        makers = {side: partial(rival, arena.acc, each, *launch) for side, each in sides.items()}
        times = sheet.contest(f"{LAUNCHES} launches, {name}", makers, options.effort, LAUNCHES)
        cost = (slower := ratio(*times.values())) and 100 * (slower - 1)
        sheet.judge(f"cost of checks, {name}", cost, "<=", most, "%", applies=on_gpu)
