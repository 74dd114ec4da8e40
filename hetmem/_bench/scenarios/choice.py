"""A workload on the default queue, beside one accelerator's own queue and plain NumPy."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import Arena, Data, placements
from hetmem._bench.formulas import in_numpy
from hetmem._bench.timing import Rival, await_idle
from hetmem._bench.workloads import WORKLOADS, BuiltIn, Workload

_SETTLING = 0.3
"""The seconds in which the default queue compiles for its other accelerators, and tries them."""
_ON_THE_HOST: dict[str, Any] = {"may_drop": True, "spins_long": True}
"""A formula may call BLAS, whose spinning threads would slow the next rival several times."""


def prepare(
    stack: ExitStack,
    arena: Arena,
    size: int,
    workload: Workload | str,
    data: Data = "pageable",
    queue: hm.Queue | None = None,
) -> Callable[[str], Rival]:
    """The rivals are "default", "accelerator" and "numpy". `queue` stands in for the default."""
    work = WORKLOADS[workload] if isinstance(workload, str) else workload

    def rival(name: str) -> Rival:
        if name == "numpy":
            return _with_numpy(arena, size, work)
        if name == "default" and not hasattr(hm, "default_queue"):
            raise hm.UnsupportedError("this hetmem has no default queue")
        chosen = (queue or hm.default_queue()) if name == "default" else None
        made = placements(stack, arena, size, work, data, chosen)("auto")
        await_idle(20)  # BLAS's threads go on spinning after working out the answer.
        deadline = perf_counter() + _SETTLING
        while name == "default" and perf_counter() < deadline:
            made.reset()
            made.run()
        return replace(made, starts_alone=True)

    return rival


def _with_numpy(arena: Arena, size: int, workload: Workload) -> Rival:
    if not isinstance(workload, BuiltIn):
        return _as_expected(size, workload)
    problem, results = arena.problem(workload, size), list[Any]()
    formula = in_numpy(problem)

    def run() -> None:
        with np.errstate(all="ignore"):  # A user's data may hold infinities.
            results.append(formula())

    def check() -> str | None:
        return arrays.difference(results[-1], problem.expected, problem.tolerance)

    return Rival(run, results.clear, check, results.clear, starts_alone=True, **_ON_THE_HOST)


def _as_expected(size: int, workload: Workload) -> Rival:
    """A user's `expected` is what the others are checked against, so nothing checks it."""
    if (expected := workload.expected) is None:
        raise hm.UnsupportedError("the workload has no `expected`")
    made, args = workload.make(size), list[Any]()
    given = made if isinstance(made, tuple | list) else [made]
    if any(isinstance(each, hm.Buffer | hm.Allocation | hm.Constant) for each in given):
        raise hm.UnsupportedError("the workload's arguments are not NumPy's")

    def reset() -> None:
        args[:] = deepcopy(given)

    return Rival(lambda: expected(*args), reset, lambda: None, reset, **_ON_THE_HOST)
