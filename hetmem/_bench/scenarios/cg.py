"""Conjugate gradient on a 2-D Poisson problem in CSR form, from NumPy arrays to a NumPy array."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench.arrays import Array
from hetmem._bench.case import Arena
from hetmem._bench.scenarios.peers import cupy_on, import_peer
from hetmem._bench.timing import Rival

SIDE, GROUP = 128, 256
TOLERANCE, MOST_STEPS = 1e-8, 2000
"""A solver stops when the residual's norm is this fraction of the right-hand side's."""

OnStep = Callable[[Any], object] | None
Solver = Callable[["System", OnStep], Array]


@dataclass(frozen=True)
class System:
    values: Array
    columns: Array
    row_starts: Array
    rhs: Array

    def residual(self, x: Array) -> float:
        """Relative to the right-hand side. It avoids BLAS, whose threads would go on spinning."""
        error = np.add.reduceat(self.values * x[self.columns], self.row_starts[:-1]) - self.rhs
        return float(np.sqrt(np.square(error).sum() / np.square(self.rhs).sum()))


def poisson(side: int) -> System:
    """The five-point Laplacian on a square with zero boundaries, and a seeded right-hand side."""
    unknown = np.arange(side * side)
    r, c = np.divmod(unknown, side)
    present = np.stack([r > 0, c > 0, r >= 0, c < side - 1, r < side - 1], axis=1)
    columns = unknown[:, None] + np.array([-side, -1, 0, 1, side])
    return System(
        values=np.broadcast_to([-1.0, -1.0, 4.0, -1.0, -1.0], present.shape)[present],
        columns=columns[present].astype(np.int32),
        row_starts=np.append(0, present.sum(axis=1).cumsum()).astype(np.int32),
        rhs=np.random.default_rng(0).random(side * side),
    )


@hm.kernel
def product(i: Any, values: Any, columns: Any, row_starts: Any, p: Any, q: Any) -> None:
    total = 0.0
    for k in range(row_starts[i], row_starts[i + 1]):
        total += values[k] * p[columns[k]]
    q[i] = total


@hm.kernel
def dot(i: Any, u: Any, v: Any, result: Any) -> None:
    sums = hm.local(GROUP, np.float64)
    me = hm.local_id()
    sums[me] = u[i] * v[i]
    half = GROUP // 2
    while half > 0:
        hm.barrier()
        if me < half:
            sums[me] += sums[me + half]
        half //= 2
    if me == 0:
        hm.atomic_add(result, 0, sums[0])


@hm.kernel
def update_solution(i: Any, rr: Any, pq: Any, p: Any, q: Any, x: Any, r: Any) -> None:
    alpha = rr[0] / pq[0]
    x[i] += alpha * p[i]
    r[i] -= alpha * q[i]


@hm.kernel
def update_direction(i: Any, next_rr: Any, rr: Any, r: Any, p: Any) -> None:
    p[i] = r[i] + next_rr[0] / rr[0] * p[i]


def _with_hetmem(queue: hm.Queue, system: System, on_step: OnStep) -> Array:
    n, solution = len(system.rhs), np.zeros_like(system.rhs)
    enough = TOLERANCE**2 * np.square(system.rhs).sum()
    given = [system.values, system.columns, system.row_starts, solution]
    given += system.rhs.copy(), system.rhs.copy()
    with ExitStack() as stack:
        values, columns, row_starts, x, r, p = map(stack.enter_context, map(hm.Buffer, given))
        scratch = (hm.Buffer(shape=length, dtype="float64") for length in (n, 1, 1, 1))
        q, pq, rr, next_rr = map(stack.enter_context, scratch)
        queue.fill(rr, 0)
        queue.parallel_for(n, dot, r, r, rr, group=GROUP)
        for step in range(1, MOST_STEPS + 1):
            queue.parallel_for(n, product, values, columns, row_starts, p, q)
            queue.fill(pq, 0)
            queue.parallel_for(n, dot, p, q, pq, group=GROUP)
            queue.parallel_for(n, update_solution, rr, pq, p, q, x, r)
            queue.fill(next_rr, 0)
            queue.parallel_for(n, dot, r, r, next_rr, group=GROUP)
            queue.parallel_for(n, update_direction, next_rr, rr, r, p)
            rr, next_rr = next_rr, rr
            if on_step:
                on_step(x)
            if step % 10 == 0 and not rr[0] > enough:  # NaN ends the loop too.
                break
    return solution


def _with_library(package: str, upload: Any, download: Any) -> Solver:
    sparse, cg = import_peer(f"{package}.sparse"), import_peer(f"{package}.sparse.linalg").cg

    def solve(system: System, on_step: OnStep) -> Array:
        parts = upload(system.values), upload(system.columns), upload(system.row_starts)
        matrix = sparse.csr_matrix(parts, shape=(len(system.rhs),) * 2)
        x, _ = cg(matrix, upload(system.rhs), rtol=TOLERANCE, maxiter=MOST_STEPS, callback=on_step)
        return np.asarray(download(x))

    return solve


def _solver(acc: hm.Accelerator, library: str) -> Solver:
    if library == "hetmem":
        return partial(_with_hetmem, acc.queue)
    if library == "scipy":
        return _with_library("scipy", np.asarray, np.asarray)
    cp = cupy_on(acc)
    return _with_library("cupyx.scipy", cp.asarray, cp.asnumpy)


def count_steps(acc: hm.Accelerator, library: str) -> int:
    """By a solve of its own, so that the timed ones pay for no callback."""
    steps: list[None] = []
    _solver(acc, library)(poisson(SIDE), lambda _: steps.append(None))
    return len(steps)


def prepare(stack: ExitStack, arena: Arena) -> Callable[[str], Rival]:
    system = poisson(SIDE)

    def library(name: str) -> Rival:
        solve, latest = _solver(arena.acc, name), dict[str, Array]()

        def check() -> str | None:
            residual = system.residual(latest.get("x", np.zeros_like(system.rhs)))
            # Rounding sets the true residual a little apart from the one that a solver updates.
            return None if residual <= 1.1 * TOLERANCE else f"the residual is {residual:.3g}"

        alone: dict[str, Any] = {"starts_alone": True, "spins_long": name == "scipy"}
        return Rival(lambda: latest.update(x=solve(system, None)), latest.clear, check, **alone)

    return library
