"""Sum, min and max in one pass, and a sum for each column, written as the plain loops would be."""

import numpy as np

import hetmem as hm


@hm.kernel
def summarise(i, x, out):
    out[0] += x[i]
    out[1] = min(out[1], x[i])
    out[2] = max(out[2], x[i])


@hm.kernel
def add_rows(i, m, sums):
    row, column = i
    sums[column] += m[row, column]


def main(acc):
    x = np.random.default_rng(0).uniform(1, 2, 50_000).astype("float32")
    out = np.float32([0, np.inf, -np.inf])  # A reduction starts from the element's value.
    acc.queue.parallel_for(len(x), summarise, x, out)

    total, low, high = out
    np.testing.assert_allclose(total, x.sum(dtype="float64"), rtol=1e-6)
    assert (low, high) == (x.min(), x.max())

    m, sums = x.reshape(-1, 50), np.zeros(50, "float32")
    acc.queue.parallel_for(m.shape, add_rows, m, sums)
    np.testing.assert_allclose(sums, m.sum(axis=0, dtype="float64"), rtol=1e-6)
    print(f"{acc.id}: sum {total:.1f}, min {low:.5f}, max {high:.5f}")


if __name__ == "__main__":
    main(hm.accelerator())
