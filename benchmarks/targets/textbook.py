"""Eight textbook kernels on the host's cores, beside Numba's `prange` of the same source."""

import math
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import numpy as np

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.scenarios.peers import import_peer
from hetmem._bench.timing import Rival

from .sheet import MiB, Sheet, ratio


@hm.kernel
def black_scholes(i, price, strike, years, out):
    rate, volatility = 0.1, 0.2
    spread = volatility * math.sqrt(years[i])
    d1 = (math.log(price[i] / strike[i]) + (rate + 0.5 * volatility**2) * years[i]) / spread
    d2 = d1 - spread
    discounted = strike[i] * math.exp(-rate * years[i])
    call = price[i] * (0.5 + 0.5 * math.erf(d1 / math.sqrt(2.0)))
    call -= discounted * (0.5 + 0.5 * math.erf(d2 / math.sqrt(2.0)))
    out[0, i] = call
    out[1, i] = call - price[i] + discounted


@hm.kernel
def pairwise_distance(i, a, b, out):
    r, c = i
    total = 0.0
    for k in range(a.shape[1]):
        d = a[r, k] - b[c, k]
        total += d * d
    out[r, c] = math.sqrt(total)


@hm.kernel
def row_norm(i, m, out):
    total = 0.0
    for k in range(m.shape[1]):
        total += m[i, k] * m[i, k]
    out[i] = math.sqrt(total)


@hm.kernel
def k_means(i, points, centres, out):
    best, nearest = math.inf, 0
    for c in range(centres.shape[0]):
        total = 0.0
        for k in range(points.shape[1]):
            d = points[i, k] - centres[c, k]
            total += d * d
        if total < best:
            best, nearest = total, c
    out[i] = nearest


@hm.kernel
def n_body(i, p, mass, out):
    ax = ay = az = 0.0
    for j in range(mass.shape[0]):
        if j != i:
            dx, dy, dz = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            r2 = dx * dx + dy * dy + dz * dz + 1e-4
            pull = mass[j] / (r2 * math.sqrt(r2))
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@hm.kernel
def stencil_3d(i, u, out):
    z, y, x = i
    around = u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1] + u[z + 1, y, x + 1]
    around += u[z + 1, y + 2, x + 1] + u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2]
    out[z, y, x] = 0.4 * u[z + 1, y + 1, x + 1] + 0.1 * around


@hm.kernel
def csr_product(i, starts, columns, values, x, out):
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * x[columns[k]]
    out[i] = total


@hm.kernel
def mandelbrot(i, out):
    r, c = i
    re, im = 3.0 * c / out.shape[1] - 2.0, 2.4 * r / out.shape[0] - 1.2
    x = y = 0.0
    steps = 0
    while steps < 200 and x * x + y * y <= 4.0:
        x, y = x * x - y * y + re, 2.0 * x * y + im
        steps += 1
    out[r, c] = steps


@hm.kernel
def affine(i, x, out):
    out[i] = np.float32(2) * x[i] + np.float32(1)


def cases(scale: float = 1.0) -> Iterator[tuple]:
    """Each kernel with its extent, its inputs and an output. `scale` multiplies the work."""
    rng = np.random.default_rng(0)

    def sized(length: int, rank: int = 1) -> int:
        return max(int(length * scale ** (1 / rank)), 20)

    n = sized(1_000_000)
    market = [rng.uniform(10, 50, n), rng.uniform(10, 50, n), rng.uniform(1, 2, n)]
    yield black_scholes, (n,), market, np.empty((2, n))
    n = sized(2000, 2)
    yield pairwise_distance, (n, n), list(rng.random((2, n, 3))), np.empty((n, n))
    n = sized(100_000)
    yield row_norm, (n,), [rng.random((n, 100))], np.empty(n)
    n = sized(300_000)
    yield k_means, (n,), [rng.random((n, 4)), rng.random((20, 4))], np.empty(n, np.int32)
    n = sized(3000, 2)
    yield n_body, (n,), [rng.random((n, 3)), rng.random(n)], np.empty((n, 3))
    n = sized(200, 3)
    yield stencil_3d, (n - 2,) * 3, [rng.random((n, n, n))], np.empty((n - 2,) * 3)
    n = sized(300_000)
    starts = np.append(0, rng.integers(5, 28, n).cumsum()).astype(np.int32)
    near = np.repeat(np.arange(n), np.diff(starts)) + rng.integers(-2000, 2000, starts[-1])
    matrix = [starts, (near % n).astype(np.int32), rng.random(starts[-1])]
    yield csr_product, (n,), [*matrix, rng.random(n)], np.empty(n)
    n = sized(600, 2)
    yield mandelbrot, (n, n), [], np.empty((n, n), np.int32)


def with_numba(kernel, extent, count):
    """The kernel's body, inlined into a nest of loops whose outermost is a `prange`."""
    numba = import_peer("numba")
    names, axes = ", ".join(f"a{k}" for k in range(count)), [f"i{k}" for k in range(len(extent))]
    lines = [f"def loops(extent, {names}):"]
    for k, axis in enumerate(axes):
        lines.append(f"{' ' * (k + 1)}for {axis} in {'range' if k else 'prange'}(extent[{k}]):")
    # A `prange` counts without a sign, and such an index plus 1 would be a float.
    index = ", ".join(f"np.int64({axis})" for axis in axes)
    lines.append(f"{' ' * (len(axes) + 1)}body(({index}), {names})")
    scope = {"prange": numba.prange, "np": np}
    scope["body"] = numba.njit(inline="always", error_model="numpy")(kernel.__wrapped__)
    exec("\n".join(lines), scope)
    return partial(numba.njit(parallel=True, error_model="numpy")(scope["loops"]), extent)


def rival(make_launch, inputs, out, expected, _=None) -> Rival:
    def check() -> str | None:
        return None if np.allclose(out, expected, 1e-9, 1e-9) else "the result differs"

    run = partial(make_launch(), *inputs, out)
    poison = partial(out.fill, -1)  # Some outputs are int32, which the usual marker does not fit.
    return Rival(
        run=run, poison=poison, check=check, warm_ups=3, starts_alone=True, spins_long=True
    )


def ours(acc, kernel, extent):
    return partial(acc.queue.parallel_for, extent, kernel)


def textbook(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """The reference's results are the check. `--sizes` scales the work: 64MiB is the usual."""
    on_cpu, reference, ratios = arena.acc.type == "cpu", hm.accelerator("cpu:0"), []
    x = np.random.default_rng(0).random(MiB // 4, np.float32)
    scale = options.sizes[0] / (64 * MiB) if options.sizes else 1.0
    for kernel, extent, inputs, out in (*cases(scale), (affine, x.shape, [x], np.empty_like(x))):
        name, expected = kernel.__name__, np.empty_like(out)
        ours(reference, kernel, extent)(*inputs, expected)
        launches = {
            "hetmem": partial(ours, arena.acc, kernel, extent),
            "Numba": partial(with_numba, kernel, extent, len(inputs) + 1),
        }
        makers = {
            who: partial(rival, make, inputs, out, expected) for who, make in launches.items()
        }
        times = sheet.contest(name, makers, options.effort)
        slower = ratio(times["hetmem"], times["Numba"])
        if kernel is affine:
            sheet.judge("hetmem / Numba, y = 2x + 1 at 1 MiB", slower, "<=", 2, applies=on_cpu)
        else:
            sheet.judge(f"hetmem / Numba, {name}", slower, "<=", 1.25, applies=on_cpu)
            ratios.append(slower)
    mean = None if None in ratios else geometric_mean(ratios)
    sheet.judge("hetmem / Numba, geometric mean of the eight", mean, "<=", 1, applies=on_cpu)
