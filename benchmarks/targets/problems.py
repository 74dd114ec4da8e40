"""The textbook kernels at any size, each also as NumPy and as CUDA C would have it."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hetmem._bench import arrays

from . import textbook

SOURCES = 1024
"""The most bodies that pull on the others. With all pairs, a gibibyte would take hours."""


class Problem(NamedTuple):
    kernel: Any
    pose: Callable[[int], tuple]
    """Given about how many bytes all its arrays have: the extent, the inputs and an output."""
    numpy: Callable[..., object]
    cuda: str
    """The body of an `ElementwiseKernel` over the extent, with the kernel's arrays as raw ones."""


_seeds = itertools.count()


def uniform(low: float, high: float, *shape: int) -> np.ndarray:
    values, seed = np.empty(math.prod(shape)), next(_seeds)

    def draw(part: slice) -> None:
        generator = np.random.default_rng([seed, part.start])
        values[part] = generator.uniform(low, high, part.stop - part.start)

    arrays.in_blocks(values, draw)
    return values.reshape(shape)


def _market(nbytes):
    n = nbytes // 40
    return (n,), [uniform(10, 50, n), uniform(10, 50, n), uniform(1, 2, n)], np.empty((2, n))


def _black_scholes(price, strike, years, out):
    from scipy.special import ndtr

    spread = 0.2 * np.sqrt(years)
    d1 = (np.log(price / strike) + 0.12 * years) / spread
    discounted = strike * np.exp(-0.1 * years)
    np.subtract(price * ndtr(d1), discounted * ndtr(d1 - spread), out=out[0])
    np.add(out[0] - price, discounted, out=out[1])


def _pairs(nbytes):
    n = math.isqrt(nbytes // 8)
    return (n, n), [uniform(0, 1, n, 3), uniform(0, 1, n, 3)], np.empty((n, n))


def _pairwise_distance(a, b, out):
    d = a[:, None] - b
    np.sqrt(np.einsum("rck,rck->rc", d, d), out=out)


def _rows(nbytes):
    n = nbytes // 808
    return (n,), [uniform(0, 1, n, 100)], np.empty(n)


def _points(nbytes):
    n = nbytes // 36
    return (n,), [uniform(0, 1, n, 4), uniform(0, 1, 20, 4)], np.empty(n, np.int32)


def _k_means(points, centres, out):
    out[:] = ((centres * centres).sum(1) - 2 * points @ centres.T).argmin(1)


def _bodies(nbytes):
    n = nbytes // 48
    return (n,), [uniform(0, 1, n, 3), uniform(0, 1, min(n, SOURCES))], np.empty((n, 3))


def _n_body(p, mass, out):
    d = p[: len(mass)] - p[:, None]
    r2 = np.einsum("ijk,ijk->ij", d, d) + 1e-4
    np.einsum("ijk,ij->ik", d, mass / (r2 * np.sqrt(r2)), out=out)


def _cube(nbytes):
    n = max(round((nbytes / 16) ** (1 / 3)), 4)
    return (n,) * 3, [uniform(0, 1, *(n + 2,) * 3)], np.empty((n,) * 3)


def _stencil_3d(u, out):
    s = slice(1, -1)
    around = u[:-2, s, s] + u[2:, s, s] + u[s, :-2, s] + u[s, 2:, s] + u[s, s, :-2] + u[s, s, 2:]
    np.add(0.4 * u[s, s, s], 0.1 * around, out=out)


def _sparse(nbytes):
    n = nbytes // 212
    starts = np.append(0, uniform(5, 28, n).astype(np.int32).cumsum()).astype(np.int32)
    near, columns = uniform(-2000, 2000, int(starts[-1])), np.empty(starts[-1], np.int32)

    def place(part: slice) -> None:
        columns[part] = (np.arange(part.start, part.stop) // 16 + near[part].astype(int)) % n

    arrays.in_blocks(columns, place)
    return (n,), [starts, columns, uniform(0, 1, len(columns)), uniform(0, 1, n)], np.empty(n)


def _picture(nbytes):
    n = math.isqrt(nbytes // 4)
    return (n, n), [], np.empty((n, n), np.int32)


def _mandelbrot(out):
    r, c = np.indices(out.shape).reshape(2, -1)
    re, im, left = 3.0 * c / out.shape[1] - 2.0, 2.4 * r / out.shape[0] - 1.2, np.arange(out.size)
    x, y, steps = np.zeros(out.size), np.zeros(out.size), out.reshape(-1)
    for step in range(1, 201):
        x, y = x * x - y * y + re, 2.0 * x * y + im
        steps[left] = step
        inside = x * x + y * y <= 4.0
        x, y, re, im, left = (each[inside] for each in (x, y, re, im, left))


def _values(nbytes):
    return (nbytes // 8,), [arrays.seeded(nbytes // 2)], np.empty(nbytes // 8, np.float32)


PROBLEMS = [
    Problem(
        textbook.black_scholes,
        _market,
        _black_scholes,
        """double spread = 0.2 * sqrt(years[i]), discounted = strike[i] * exp(-0.1 * years[i]);
        double d1 = (log(price[i] / strike[i]) + 0.12 * years[i]) / spread;
        double call = price[i] * normcdf(d1) - discounted * normcdf(d1 - spread);
        out[i] = call; out[_ind.size() + i] = call - price[i] + discounted;""",
    ),
    Problem(
        textbook.pairwise_distance,
        _pairs,
        _pairwise_distance,
        """int n = b.size() / 3, r = (int)i / n, c = (int)i % n; double total = 0;
        for (int k = 0; k < 3; k++) { double d = a[3 * r + k] - b[3 * c + k]; total += d * d; }
        out[i] = sqrt(total);""",
    ),
    Problem(
        textbook.row_norm,
        _rows,
        lambda m, out: np.sqrt(np.einsum("ik,ik->i", m, m), out=out),
        """double total = 0;
        for (int k = 0; k < 100; k++) total += m[100 * i + k] * m[100 * i + k];
        out[i] = sqrt(total);""",
    ),
    Problem(
        textbook.k_means,
        _points,
        _k_means,
        """double best = 1e300; int nearest = 0;
        for (int c = 0; c < 20; c++) {
            double total = 0;
            for (int k = 0; k < 4; k++) {
                double d = points[4 * i + k] - centres[4 * c + k]; total += d * d;
            }
            if (total < best) { best = total; nearest = c; }
        }
        out[i] = nearest;""",
    ),
    Problem(
        textbook.n_body,
        _bodies,
        _n_body,
        """double ax = 0, ay = 0, az = 0, x = p[3 * i], y = p[3 * i + 1], z = p[3 * i + 2];
        for (int j = 0; j < mass.size(); j++) {
            double dx = p[3 * j] - x, dy = p[3 * j + 1] - y, dz = p[3 * j + 2] - z;
            double r2 = dx * dx + dy * dy + dz * dz + 1e-4, pull = mass[j] / (r2 * sqrt(r2));
            ax += dx * pull; ay += dy * pull; az += dz * pull;
        }
        out[3 * i] = ax; out[3 * i + 1] = ay; out[3 * i + 2] = az;""",
    ),
    Problem(
        textbook.stencil_3d,
        _cube,
        _stencil_3d,
        """int n = lround(cbrt((double)out.size())), w = n + 2, k = i;
        int at = ((k / n / n + 1) * w + k / n % n + 1) * w + k % n + 1;
        out[i] = 0.4 * u[at] + 0.1 * (u[at - w * w] + u[at + w * w] + u[at - w] + u[at + w]
                                      + u[at - 1] + u[at + 1]);""",
    ),
    Problem(
        textbook.csr_product,
        _sparse,
        lambda starts, columns, values, x, out: np.add.reduceat(
            values * x[columns], starts[:-1], out=out
        ),
        """double total = 0;
        for (int k = starts[i]; k < starts[i + 1]; k++) total += values[k] * x[columns[k]];
        out[i] = total;""",
    ),
    Problem(
        textbook.mandelbrot,
        _picture,
        _mandelbrot,
        """int n = lround(sqrt((double)out.size())), steps = 0;
        double re = 3.0 * ((int)i % n) / n - 2.0, im = 2.4 * ((int)i / n) / n - 1.2, x = 0, y = 0;
        for (; steps < 200 && x * x + y * y <= 4.0; steps++) {
            double t = x * x - y * y + re; y = 2.0 * x * y + im; x = t;
        }
        out[i] = steps;""",
    ),
    Problem(
        textbook.affine,
        _values,
        lambda x, out: np.add(np.multiply(x, 2, out=out), 1, out=out),
        "out[i] = 2 * x[i] + 1;",
    ),
]
