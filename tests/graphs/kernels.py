"""Kernels that the tests of graphs share, and their meaning in NumPy."""

import numpy as np

import hetmem as hm


@hm.kernel
def scale(i, x, y, k):
    y[i] = k * x[i]


@hm.kernel
def smooth(i, x, y):
    y[i] = x[max(i - 1, 0)] + x[i] + x[min(i + 1, len(x) - 1)]


@hm.kernel
def root(i, x, y):
    y[i] = np.sqrt(x[i])


@hm.kernel
def sweep(i, old, new):
    r, c = i[0] + 1, i[1] + 1
    new[r, c] = 0.25 * (old[r - 1, c] + old[r + 1, c] + old[r, c - 1] + old[r, c + 1])


@hm.kernel
def add_up(i, x, total):
    total[0] += x[i]


@hm.kernel
def gather(i, x, where, y):
    y[i] = x[where[i]]


def smoothed(x):
    padded = np.pad(x, 1, "edge")
    return padded[:-2] + padded[1:-1] + padded[2:]


def swept(grid, count):
    e = grid.copy()
    for _ in range(count):
        e[1:-1, 1:-1] = 0.25 * (e[:-2, 1:-1] + e[2:, 1:-1] + e[1:-1, :-2] + e[1:-1, 2:])
    return e


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def three_kernels(graph, x, y):
    """y = sqrt(smoothed(2 * x))"""
    t, u = (graph.temporary(x.shape, x.dtype) for _ in "tu")
    graph.parallel_for(x.shape, scale, x, t, 2)
    graph.parallel_for(x.shape, smooth, t, u)
    graph.parallel_for(x.shape, root, u, y)
    return graph


def sweeps(target, a, b, count):
    for _ in range(count):
        target.parallel_for((len(a) - 2, a.shape[1] - 2), sweep, a, b)
        a, b = b, a
    return target
