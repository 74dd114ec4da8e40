"""A kernel with much arithmetic for each byte, whose time shows how well it was compiled."""

import numpy as np

import hetmem as hm
from hetmem.bench import Workload, asv_class

DEGREE = 16


@hm.kernel
def horner(i, x, y):
    total = np.float32(0)
    for k in range(DEGREE):
        total = total * x[i] + np.float32(k)
    y[i] = total


def make(nbytes):
    x = np.linspace(0, 1, nbytes // 4, dtype=np.float32)
    return x, np.zeros_like(x)


def run(queue, x, y):
    queue.parallel_for(len(x), horner, x, y)


def expected(x, y):
    y[:] = np.polyval(np.arange(DEGREE), x)


polynomial = Workload(run, make, expected)
Polynomial = asv_class(polynomial)
