"""A workload under each placement."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, lru_cache, partial

import hetmem as hm
from hetmem._bench.arrays import seeded
from hetmem._bench.case import Arena, Case, Data
from hetmem._bench.cells import rival
from hetmem._bench.timing import Rival
from hetmem._bench.workloads import WORKLOADS, Problem

arena = cache(Arena)
values = lru_cache(1)(seeded)


@lru_cache(1)
def problem(workload: str, size: int) -> Problem:
    return WORKLOADS[workload].pose(values(size))


def prepare(
    stack: ExitStack, acc: hm.Accelerator, size: int, workload: str, data: Data
) -> Callable[..., Rival]:
    return partial(rival, stack.enter_context(Case(arena(acc), problem(workload, size), data)))
