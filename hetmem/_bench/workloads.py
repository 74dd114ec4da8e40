"""What a workload is, and the built-in ones, which run on an array of float32 values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from math import gcd
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import kernels
from hetmem._bench.arrays import Array, finite_range, in_blocks, seeded

GRAIN = 4096
"""A workload's size, the bytes of its main array, is a multiple of this."""

Function = Callable[..., object]
Launch = tuple[Any, ...]
"""The positional arguments of `Queue.parallel_for`."""

_ROUNDING = 2.0**-23
SWEEPS = 6
_BINS = 4096
REACH = 8
STEPS = 12
_PRIME = 1_000_003


@dataclass(frozen=True)
class Problem:
    """A workload on particular values."""

    inputs: Sequence[Array]
    expected: Array
    launches: Callable[..., Sequence[Launch]]
    """Given the inputs, the output and, if `iterates`, a scratch array like the output."""
    tolerance: float = 0.0
    """The most that adding in another order can change an element."""
    accumulates: bool = False
    """Whether the output must start as zeros."""
    iterates: bool = False
    """Whether it makes several launches, and so wraps its arrays in buffers."""


@dataclass(frozen=True)
class Workload:
    """Work of any size, for `hetmem compare --workload` and `asv_class`.

    `make(nbytes)` gives a tuple of arguments, whose largest array has about that many bytes.
    `run(queue, *args)` and `expected(*args)` are as for `compare`.
    """

    run: Function
    make: Callable[[int], Any]
    expected: Function | None = None

    def __post_init__(self) -> None:
        for name, value in ("run", self.run), ("make", self.make), ("expected", self.expected):
            if not callable(value) and (value is not None or name != "expected"):
                raise TypeError(f"a Workload's {name} is a function, not {type(value).__name__}")


@dataclass(frozen=True, kw_only=True)
class Named(Workload):
    """A workload as tables and results know it."""

    name: str
    reuse: float | None = None
    """How often a byte of the main array is touched."""


@dataclass(frozen=True, kw_only=True)
class BuiltIn(Named):
    """It can also run on given values. It knows its output, so no input need be put back."""

    summary: str
    pose: Callable[[Array], Problem]


def _built_in(name: str, summary: str, reuse: float, pose: Callable[[Array], Problem]) -> BuiltIn:
    def make(nbytes: int) -> tuple[Any, ...]:
        problem = pose(seeded(nbytes))
        return problem, *problem.inputs, np.zeros_like(problem.expected)

    def expected(problem: Problem, *arrays: Array) -> None:
        arrays[-1][...] = problem.expected

    return BuiltIn(_solve, make, expected, name=name, reuse=reuse, summary=summary, pose=pose)


def _solve(queue: hm.Queue, problem: Problem, *arrays: Any) -> None:
    scratch = [hm.Buffer(shape=arrays[-1].shape, dtype=np.float32)] if problem.iterates else []
    for launch in problem.launches(*arrays, *scratch):
        queue.parallel_for(*launch)


def _over_output(kernel: Any, *scalars: Any) -> Callable[..., list[Launch]]:
    """One launch, with an item for each element of the output."""
    return lambda *arrays: [(arrays[-1].shape, kernel, *arrays, *scalars)]


def _magnitude(values: Array) -> float:
    return max(map(abs, finite_range(values)))


def _as_matrix(values: Array, most_columns: int) -> Array:
    return values.reshape(-1, min(most_columns, 1 << (values.size.bit_length() - 1) // 2))


def _blockwise(like: Array, compute: Callable[[slice], Array]) -> Array:
    result = np.empty_like(like)
    in_blocks(result, lambda part: np.copyto(result[part], compute(part)))
    return result


def _touch_once(values: Array) -> Problem:
    expected = _blockwise(values, lambda part: 2 * values[part] + 1)
    return Problem([values], expected, _over_output(kernels.affine))


def _write_only(values: Array) -> Problem:
    def ramp(part: slice) -> Array:
        return np.float32(0.5) * np.arange(part.start, part.stop).astype(np.float32)

    return Problem([], _blockwise(values, ramp), _over_output(kernels.ramp))


def _reduction(values: Array) -> Problem:
    columns = 256
    depth = min(64, values.size // columns)
    rows = values.size // (depth * columns)
    cube = values[: rows * depth * columns].reshape(rows, depth, columns)
    sums = in_blocks(cube, lambda part: cube[part].sum(axis=1).sum(axis=0, dtype=np.float64))
    with np.errstate(all="ignore"):
        expected = np.sum(sums, axis=0).astype(np.float32)
    return Problem(
        [cube],
        expected,
        lambda x, totals: [((rows, columns), kernels.column_sums, x, totals)],
        tolerance=(rows + depth) * _ROUNDING * rows * depth * _magnitude(values),
        accumulates=True,
    )


def neighbours(grid: Array) -> Array:
    padded = np.pad(grid, 1, "edge")
    total: Array = padded[:-2, 1:-1] + padded[2:, 1:-1]
    total += padded[1:-1, :-2] + padded[1:-1, 2:]
    return total


def _swept(grid: Array, weight: float, sweeps: int) -> Array:
    def sweep_rows(part: slice) -> Array:
        first = max(part.start - sweeps, 0)
        state = source = grid[first : part.stop + sweeps]
        for _ in range(sweeps):
            state = neighbours(state)
            state += source
            state *= weight
        return state[part.start - first : part.stop - first]

    return _blockwise(grid, sweep_rows)


def _stencil(values: Array) -> Problem:
    grid = _as_matrix(values, 1024)
    return Problem([grid], _swept(grid, 0.2, 1), _over_output(kernels.blur))


def _solver(values: Array) -> Problem:
    def launches(source: Any, result: Any, scratch: Any) -> list[Launch]:
        states = [source, *[scratch, result] * (SWEEPS // 2)]
        return [(source.shape, kernels.relax, source, *states[k : k + 2]) for k in range(SWEEPS)]

    grid = _as_matrix(values, 1024)
    return Problem([grid], _swept(grid, 0.25, SWEEPS), launches, iterates=True)


def _matmul(values: Array) -> Problem:
    tall = _as_matrix(values, 128)
    width = tall.shape[1]
    square = np.random.default_rng(1).uniform(0.5, 1, (width, width)).astype(np.float32) / width
    with np.errstate(all="ignore"):
        expected = tall @ square
    tolerance = width * _ROUNDING * _magnitude(values)
    return Problem([tall, square], expected, _over_output(kernels.multiply), tolerance)


def _passes(count: int, values: Array) -> Problem:
    step = values.size // count
    rows = values.reshape(count, step)
    expected = np.empty_like(rows)
    in_blocks(rows[0], lambda part: np.copyto(expected[:, part], rows[:, part].sum(axis=0)))
    tolerance = (count - 1) * _ROUNDING * count * _magnitude(values)
    launches = _over_output(kernels.revisit, count, step)
    return Problem([values], expected.reshape(-1), launches, tolerance)


def _gather(values: Array) -> Problem:
    places = np.random.default_rng(2).integers(values.size, size=values.size // 1000)
    return Problem([values, places], values[places], _over_output(kernels.gather))


def _histogram(values: Array) -> Problem:
    least, most = finite_range(values)
    low, scale = np.float32(least), np.float32((_BINS - 1) / max(most - least, 1e-30))

    def count(part: slice) -> Array:
        position = (values[part] - low) * scale
        inside = position[(position >= 0) & (position < _BINS)]
        return np.bincount(inside.astype(np.intp), minlength=_BINS)

    return Problem(
        [values],
        np.sum(in_blocks(values, count), axis=0).astype(np.int32),
        lambda x, counts: [(x.shape, kernels.tally, x, counts, low, scale)],
        accumulates=True,
    )


def _transpose(values: Array) -> Problem:
    matrix = _as_matrix(values, 1024)
    expected = _blockwise(np.empty(matrix.shape[::-1], np.float32), lambda part: matrix.T[part])
    return Problem([matrix], expected, _over_output(kernels.flip))


def _earlier(values: Array, part: slice, reach: int) -> list[Array]:
    """For each distance below `reach`, the elements that far before a part, wrapping round."""
    stop = min(part.stop, values.size)
    start = part.start - reach
    window = values[start:stop] if start >= 0 else values[np.arange(start, stop)]
    return [window[reach - k : window.size - k] for k in range(reach)]


def _filter(values: Array) -> Problem:
    taps = np.linspace(0.2, 0.05, REACH, dtype=np.float32)

    def filtered(part: slice) -> Array:
        terms = zip(taps, _earlier(values, part, REACH), strict=True)
        return np.asarray(reduce(np.add, (tap * term for tap, term in terms)))

    return Problem([values, taps], _blockwise(values, filtered), _over_output(kernels.smooth))


def _runs(values: Array) -> Problem:
    least, most = finite_range(values)
    level = np.float32(least / 2 + most / 2)

    def lengths(part: slice) -> Array:
        above = (term > level for term in _earlier(values, part, REACH))
        return np.asarray(np.sum(list(accumulate(above, np.logical_and)), axis=0, dtype=np.float32))

    expected = _blockwise(values, lengths)
    return Problem([values], expected, _over_output(kernels.run_length, level, REACH))


def _matvec(values: Array) -> Problem:
    matrix = _as_matrix(values, 64)
    width = matrix.shape[1]
    weights = np.linspace(0.5, 1, width, dtype=np.float32) / width
    tolerance = width * _ROUNDING * _magnitude(values)
    expected = _blockwise(matrix[:, 0], lambda part: matrix[part] @ weights)
    return Problem([matrix, weights], expected, _over_output(kernels.weigh_rows), tolerance)


def _scatter(values: Array) -> Problem:
    step = next(step for step in range(_PRIME, 2 * _PRIME) if gcd(step, values.size) == 1)
    back = pow(step, -1, values.size)
    expected = _blockwise(values, lambda p: values[np.arange(p.start, p.stop) * back % values.size])
    return Problem([values], expected, _over_output(kernels.deal, step))


def _springs(values: Array) -> Problem:
    def swung(part: slice) -> Array:
        position, velocity = values[part].copy(), np.zeros_like(values[part])
        for _ in range(STEPS):
            velocity -= 0.125 * position
            position += 0.125 * velocity
        return position

    def launches(x: Any, *state: Any) -> list[Launch]:
        return [(x.shape, kernels.release, x, *state), *[(x.shape, kernels.swing, *state)] * STEPS]

    return Problem([values], _blockwise(values, swung), launches, iterates=True)


WORKLOADS = {
    workload.name: workload
    for workload in (
        _built_in("touch_once", "y = 2x + 1", 1, _touch_once),
        _built_in("write_only", "fill an array, reading none", 1, _write_only),
        _built_in("reduction", "sum the columns of a matrix", 1, _reduction),
        _built_in("stencil", "five-point blur", 5, _stencil),
        _built_in("matmul", "a tall matrix times a square one, up to 128 wide", 128, _matmul),
        *(
            _built_in(f"passes_{n}", f"read the whole array {n}x", n, partial(_passes, n))
            for n in (1, 2, 4, 8, 16, 32)
        ),
        _built_in("gather", "read 0.1% of the array, at random", 0.001, _gather),
        _built_in("solver", f"{SWEEPS} Jacobi sweeps on buffers", 5 * SWEEPS, _solver),
        _built_in("histogram", f"count into {_BINS} bins with atomics", 1, _histogram),
        _built_in("transpose", "transpose a matrix, reading down its columns", 1, _transpose),
        _built_in("filter", f"a circular filter of {REACH} taps", REACH, _filter),
        _built_in("runs", "run lengths, in a loop that the data ends", 2, _runs),
        _built_in("matvec", "a matrix, up to 64 wide, times a vector", 1, _matvec),
        _built_in("scatter", "write each element far from its neighbours", 1, _scatter),
        _built_in("springs", f"{STEPS} time steps in place, on buffers", 3 * STEPS, _springs),
    )
}
