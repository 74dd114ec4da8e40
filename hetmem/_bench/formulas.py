"""The built-in workloads as plain NumPy. Each takes the arguments of its first launch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetmem._bench import kernels
from hetmem._bench.arrays import Array
from hetmem._bench.workloads import REACH, STEPS, SWEEPS, Problem, neighbours


def _relaxed(source: Array, *_: Any) -> Array:
    state = source
    for _sweep in range(SWEEPS):
        state = 0.25 * (neighbours(state) + source)
    return state


def _tallied(x: Array, counts: Array, low: float, scale: float) -> Array:
    position = (x - low) * scale
    inside = position[(position >= 0) & (position < len(counts))]
    return np.bincount(inside.astype(np.intp), minlength=len(counts))


def _run_lengths(x: Array, _: Array, level: float, most: int) -> Array:
    above = x > level
    running, lengths = above.copy(), np.zeros_like(x)
    for k in range(1, most + 1):
        lengths += running
        running &= np.roll(above, k)
    return lengths


def _dealt(x: Array, _: Array, step: int) -> Array:
    y = np.empty_like(x)
    y[np.arange(len(x)) * step % len(x)] = x
    return y


def _swung(x: Array, *_: Any) -> Array:
    position, velocity = x.copy(), np.zeros_like(x)
    for _step in range(STEPS):
        velocity -= 0.125 * position
        position += 0.125 * velocity
    return position


_BY_KERNEL: dict[Any, Callable[..., Any]] = {
    kernels.affine: lambda x, _: 2 * x + 1,
    kernels.ramp: lambda y: 0.5 * np.arange(len(y)).astype(np.float32),
    kernels.column_sums: lambda x, _: x.sum(axis=1).sum(axis=0),
    kernels.blur: lambda x, _: 0.2 * (neighbours(x) + x),
    kernels.relax: _relaxed,
    kernels.multiply: lambda a, b, _: a @ b,
    kernels.revisit: lambda x, _, count, step: np.tile(x.reshape(count, step).sum(axis=0), count),
    kernels.gather: lambda x, where, _: x[where],
    kernels.tally: _tallied,
    kernels.flip: lambda x, _: x.T.copy(),
    kernels.smooth: lambda x, taps, _: sum(taps[k] * np.roll(x, k) for k in range(REACH)),
    kernels.run_length: _run_lengths,
    kernels.weigh_rows: lambda matrix, weights, _: matrix @ weights,
    kernels.deal: _dealt,
    kernels.release: _swung,
}


def in_numpy(problem: Problem) -> Callable[[], Array]:
    """What gives the problem's result as a new array."""
    outputs = [problem.expected] * (1 + problem.iterates)  # Only their shapes are used.
    _, kernel, *args = problem.launches(*problem.inputs, *outputs)[0]
    return lambda: np.asarray(_BY_KERNEL[kernel](*args))
