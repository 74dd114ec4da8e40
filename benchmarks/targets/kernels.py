"""Times four kernels on resident buffers beside the same algorithms in hand-written CUDA C.

Run `python benchmarks/targets/kernels.py` on an NVIDIA GPU, with CuPy installed. The status is
not zero if a result is wrong, or if a kernel reaches less than 95% of its peer's speed.
"""

import statistics
import sys
import time

import numpy as np

import hetmem as hm

TARGET = 0.95
ROUNDS = 9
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


def cases(side=8192, matrix=2048):
    """Each kernel with its extent, group, inputs and result; and its peer's block and sizes."""
    # Small whole numbers make every sum exact, whatever its order.
    x = np.random.default_rng(0).integers(0, 8, (side, side), dtype=np.uint8).astype(np.float32)
    flat, n = x.reshape(-1), x.size
    a, b = x[:matrix, :matrix].copy(), x[-matrix:, -matrix:].copy()
    sums = flat.reshape(-1, GROUP * PER_ITEM).sum(axis=1)
    tiles = (side // TILE * TILE_ROWS, side)
    yield elementwise, (n,), None, [flat], 2 * flat + 1, (GROUP,), [n]
    yield reduction, (n // PER_ITEM,), (GROUP,), [flat], sums, (GROUP,), [n]
    yield transpose, tiles, (TILE_ROWS, TILE), [x], x.T, (TILE, TILE_ROWS), [side, side]
    yield matmul, a.shape, (TILE, TILE), [a, b], a @ b, (TILE, TILE), [matrix, matrix]


def seconds_each(launch, wait, count):
    start = time.perf_counter()
    for _ in range(count):
        launch()
    wait()
    return (time.perf_counter() - start) / count


def measure(queue, kernel, extent, group, inputs, expected, block, sizes):
    """The median seconds of a launch by hetmem, and of one by hand."""
    import cupy

    buffers = [*map(hm.Buffer, inputs), hm.Buffer(shape=expected.shape, dtype=np.float32)]
    arrays = [*map(cupy.asarray, inputs), cupy.empty(expected.shape, np.float32)]
    peer, arguments = cupy.RawKernel(CUDA, kernel.__name__), (*arrays, *map(np.int32, sizes))
    grid = tuple(length // size for length, size in zip(extent[::-1], block, strict=True))

    def ours():
        queue.parallel_for(extent, kernel, *buffers, group=group, placement="copy")

    def theirs():
        peer(grid, block, arguments)

    sides = (ours, queue.wait), (theirs, cupy.cuda.Device().synchronize)
    for side in sides:
        seconds_each(*side, 3)
    # Batches of 30 ms hide the cost of a wait, and taking turns shares out any drift of the clocks.
    count = max(round(0.03 / seconds_each(*sides[1], 3)), 3)
    rounds = [[seconds_each(*side, count) for side in sides] for _ in range(ROUNDS)]
    for name, result in (("hetmem", np.array(buffers[-1])), ("CUDA C", arrays[-1].get())):
        if not np.array_equal(result, expected):
            sys.exit(f"{kernel.__name__}: the result of {name} is wrong")
    for buffer in buffers:
        buffer.close()
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    accelerator = hm.accelerator("cuda")
    print(f"{accelerator.name}\n{'kernel':12} {'hetmem':>11} {'CUDA C':>11} {'speed':>7}")
    shares = []
    for case in cases():
        ours, theirs = measure(accelerator.queue, *case)
        shares.append(theirs / ours)
        print(
            f"{case[0].__name__:12} {ours * 1e6:8.1f} us {theirs * 1e6:8.1f} us {shares[-1]:7.1%}"
        )
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
