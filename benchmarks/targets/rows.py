"""Kernels over rows of three: beside Numba's `prange`, and with vectors beside components."""

import math
from argparse import Namespace
from functools import partial

import numpy as np

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.scenarios.peers import import_peer
from hetmem._bench.timing import Rival, writing

from .sheet import Sheet, ratio


@hm.kernel
def row_norm(i, p, out):
    total = np.float32(0)
    for k in range(p.shape[1]):
        total += p[i, k] * p[i, k]
    out[i] = math.sqrt(total)


@hm.kernel
def nearest(i, p, q, out):
    best = np.float32(np.inf)
    for j in range(q.shape[0]):
        total = np.float32(0)
        for k in range(p.shape[1]):
            d = p[i, k] - q[j, k]
            total += d * d
        best = min(best, total)
    out[i] = best


@hm.kernel
def transposed(i, x, out):
    r, c = i
    out[c, r] = x[r, c]


@hm.kernel
def by_components(i, p, out):
    ax = ay = az = np.float32(0)
    for j in range(len(p)):
        dx, dy, dz = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
        r2 = dx * dx + dy * dy + dz * dz + 0.01
        scale = 1 / (r2 * math.sqrt(r2))
        ax, ay, az = ax + dx * scale, ay + dy * scale, az + dz * scale
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@hm.kernel
def by_vectors(i, p, out):
    a = np.zeros(3, np.float32)
    for j in range(len(p)):
        d = p[j] - p[i]
        r2 = np.dot(d, d) + 0.01
        a += d * (1 / (r2 * math.sqrt(r2)))
    out[i] = a


def rival(launch, inputs, expected, _=None) -> Rival:
    out = np.empty_like(expected)

    def check() -> str | None:
        return None if np.allclose(out, expected, 1e-4, 1e-4) else "the result differs"

    run = partial(launch, *inputs, out)
    return writing(run, out, expected, check=check, starts_alone=True, spins_long=True)


def with_numba(kernel, count, inputs, expected, _) -> Rival:
    numba = import_peer("numba")
    body = numba.njit(inline="always")(kernel.__wrapped__)

    def of_one(a, out):
        for i in numba.prange(count):
            body(i, a, out)

    def of_two(a, b, out):
        for i in numba.prange(count):
            body(i, a, b, out)

    return rival(numba.njit(parallel=True)((of_one, of_two)[len(inputs) - 1]), inputs, expected)


def short_axes(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    acc, rng, on_cpu = arena.acc, np.random.default_rng(0), arena.acc.type == "cpu"
    p = rng.random((2_000_000, 3), dtype=np.float32)
    few, bodies = p[-256:].copy(), p[:4096].copy()
    distances = ((p[:32768, None] - few) ** 2).sum(axis=2).min(axis=1)

    def ours(kernel, extent, inputs, expected):
        return partial(rival, partial(acc.queue.parallel_for, extent, kernel), inputs, expected)

    for kernel, inputs, expected in (
        (row_norm, [p], np.sqrt((p * p).sum(axis=1))),
        (nearest, [p[:32768], few], distances),
    ):
        name, case = kernel.__name__, (kernel, len(expected), inputs, expected)
        makers = {"hetmem": ours(*case), "Numba": partial(with_numba, *case)}
        times = sheet.contest(name, makers, 2 * options.effort)
        slower = ratio(times["hetmem"], times["Numba"])
        sheet.judge(f"hetmem / Numba, {name}", slower, "<=", 1, applies=on_cpu)

    expected = np.empty_like(bodies)
    acc.queue.parallel_for(len(bodies), by_components, bodies, expected)
    makers = {k.__name__: ours(k, 4096, [bodies], expected) for k in (by_vectors, by_components)}
    times = sheet.contest("N-body", makers, 2 * options.effort)
    sheet.judge("N-body, by vectors / by components", ratio(*map(times.get, makers)), "<=", 1.05)

    x = rng.random((2048, 2048), dtype=np.float32)
    launch = partial(acc.queue.parallel_for, x.shape, transposed)
    makers = {
        name: partial(rival, partial(launch, group=group), [x], x.T.copy())
        for name, group in (("default", None), ("16 x 16", (16, 16)))
    }
    times = sheet.contest("transposed", makers, options.effort)
    sheet.state("transposed, default group / 16 x 16", ratio(*map(times.get, makers)))
