"""Rules for reductions, whose launches pass partial results on through a stream's own memory."""

from __future__ import annotations

from typing import Any

import numpy as np

import hetmem as hm
from hetmem.testing import _kernels
from hetmem.testing._rule import equal, rule
from hetmem.testing._subject import Subject, in_threads, noise

_ITEMS = 100_003
"""Enough for several tiles on any device, of which the last is short."""


def _totals(queue: hm.Queue, x: Any, placement: Any, where: str) -> Any:
    whole, real = np.array([5, 6], "i8"), np.array([1000, -1], "f4")
    queue.parallel_for(len(x), _kernels.totals, x, whole, real, placement=placement)
    flipped = np.bitwise_xor.reduce(np.arange(len(x)))
    equal(f"an int64 sum and xor {where}", whole, [5 + (int(x.sum(dtype="i8")) << 32), 6 ^ flipped])
    model = [1000 + x.sum(dtype="f8") / 7, x.max()]
    equal(f"a float32 sum and maximum {where}", real, model, tolerance=2e-6)
    return real


@rule("reduction.totals")
def totals(s: Subject) -> None:
    """Elements that all work-items update start from their values and lose no update, under any
    placement and with no atomics. A repeat gives the same bits."""
    x = noise(_ITEMS, "f4")
    for placement in s.placements:
        where = f"under placement={placement!r}"
        first, second = (_totals(s.queue, x, placement, where) for _ in range(2))
        if placement != "auto":
            equal(f"the bits of a repeated sum {where}", second.view("u4"), first.view("u4"))


@rule("reduction.axes")
def axes(s: Subject) -> None:
    """A subscript that leaves out a part of the index reduces along that axis."""
    m = noise(301 * 333, "i4").reshape(301, 333) + np.arange(333, dtype="i4")
    rows, columns = np.ones(301, "i4"), np.full(333, 200, "i4")
    s.run(m.shape, _kernels.margins, m, rows, columns)
    equal("1 + the sum of each row", rows, 1 + m.sum(1))
    equal("the least of 200 and each column", columns, m.min(0).clip(max=200))


@rule("reduction.queues")
def queues(s: Subject) -> None:
    """Reductions that several threads run at once keep their partial results apart."""

    def work(seed: int) -> None:
        queue, x = hm.Queue(s.acc), noise(_ITEMS, "f4", seed)
        for _ in range(4):
            _totals(queue, x, "copy", "on one of three queues")

    in_threads(3, work)
