"""Conjugate gradient on a SciPy matrix. Its vectors and its scalars all stay on the device."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import hetmem as hm
from hetmem import ops

SIDE = 16
TOLERANCE = 1e-10
"""For the squared residual, as a share of the first."""


@hm.kernel
def multiply(row, values, columns, starts, x, y):
    total = 0
    for k in range(starts[row], starts[row + 1]):
        total += values[k] * x[columns[k]]
    y[row] = total


@hm.vectorize
def add_share(x, top, bottom, y, sign=1):
    return x + sign * top / bottom * y


def solve(matrix, b, queue):
    """For a symmetric, positive definite matrix in CSR form. Gives the solution and the steps."""
    csr = [hm.Buffer(part) for part in (matrix.data, matrix.indices, matrix.indptr)]
    x, q = (hm.Buffer(shape=b.shape, dtype=b.dtype, fill=0) for _ in range(2))
    r, p = hm.Buffer(b.copy()), hm.Buffer(b.copy())
    rr = ops.dot(r, r, queue=queue)  # A total is a 0-d buffer.

    steps, error, first = 0, np.inf, b @ b
    while error > TOLERANCE:
        queue.parallel_for(len(b), multiply, *csr, p, q)
        pq = ops.dot(p, q, queue=queue)
        add_share(x, rr, pq, p, out=x, queue=queue)
        add_share(r, rr, pq, q, -1, out=r, queue=queue)
        before, rr = rr, ops.dot(r, r, queue=queue)
        add_share(r, rr, before, p, out=p, queue=queue)
        steps, error = steps + 1, rr[()] / first  # The only place where the host waits.
    return np.array(x), steps


def main(acc):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    laplacian = scipy.sparse.kronsum(line, line, format="csr")
    b = np.random.default_rng(0).random(SIDE * SIDE, "float32")

    x, steps = solve(laplacian.astype("float32"), b, acc.queue)

    np.testing.assert_allclose(x, scipy.sparse.linalg.spsolve(laplacian, b), rtol=1e-4)
    print(f"{acc.id}: {len(b)} unknowns in {steps} steps")


if __name__ == "__main__":
    main(hm.accelerator())
