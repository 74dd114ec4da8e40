"""Launches too small for their work to matter."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench.arrays import difference
from hetmem._bench.kernels import assign
from hetmem._bench.timing import Rival

from ..harness.grid import LAUNCHES

_ITEMS = 1024


@hm.kernel
def count(i: Any, x: Any) -> None:
    x[i] += 1


def prepare(stack: ExitStack, acc: hm.Accelerator) -> Callable[[str], Rival]:
    queue, expected = acc.queue, np.full(_ITEMS, LAUNCHES, np.int32)

    def pattern(name: str) -> Rival:
        array = np.zeros(_ITEMS, np.int32)
        x = array if name == "ndarrays" else stack.enter_context(hm.Buffer(array))
        placement: Any = "auto" if name == "ndarrays" else "copy"

        def run() -> None:
            for _ in range(LAUNCHES):
                event = queue.parallel_for(_ITEMS, count, x, placement=placement)
                if name == "waited":
                    event.wait()
            queue.wait()

        def reset() -> None:
            queue.parallel_for(_ITEMS, assign, x, 0, placement=placement).wait()

        return Rival(
            run=run, reset=reset, poison=reset, check=lambda: difference(np.array(x), expected)
        )

    return pattern
