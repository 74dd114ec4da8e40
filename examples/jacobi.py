"""A 2-D Jacobi solver on buffers. While it runs, only its residual comes back to the host."""

import numpy as np

import hetmem as hm

SIZE, SWEEPS, TOLERANCE = 32, 20, 1e-3


@hm.kernel
def sweep(i, old, new):
    r, c = i[0] + 1, i[1] + 1
    new[r, c] = 0.25 * (old[r - 1, c] + old[r + 1, c] + old[r, c - 1] + old[r, c + 1])


@hm.kernel
def largest_change(i, old, new, residual):
    residual[0] = max(residual[0], abs(new[i] - old[i]))


def main(acc):
    queue, inner = acc.queue, (SIZE - 2, SIZE - 2)
    grid = np.zeros((SIZE, SIZE), "float32")
    grid[0] = 1  # One hot edge.
    expected = grid.copy()

    with (
        hm.Buffer(grid) as a,
        hm.Buffer(shape=grid.shape, dtype=grid.dtype) as b,
        hm.Buffer(shape=1, dtype="float32") as residual,
    ):
        queue.copy(a, b)
        checks, change = 0, np.inf
        with hm.trace() as trace:
            while change > TOLERANCE:
                for _ in range(SWEEPS // 2):
                    queue.parallel_for(inner, sweep, a, b)
                    queue.parallel_for(inner, sweep, b, a)
                queue.fill(residual, 0)
                queue.parallel_for(grid.shape, largest_change, b, a, residual)
                checks, change = checks + 1, residual[0]
        assert trace.bytes_to_host <= checks * residual.nbytes

    for _ in range(checks * SWEEPS):
        e = expected
        e[1:-1, 1:-1] = 0.25 * (e[:-2, 1:-1] + e[2:, 1:-1] + e[1:-1, :-2] + e[1:-1, 2:])
    np.testing.assert_array_equal(grid, expected)
    print(f"{acc.id}: {checks * SWEEPS} sweeps, {trace.bytes_to_host} bytes read back meanwhile")


if __name__ == "__main__":
    main(hm.accelerator())
