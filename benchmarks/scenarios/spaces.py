"""A filter on data in device memory, through global, constant and local memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.timing import Rival

TAPS, GROUP = 32, 128
WINDOW = GROUP + TAPS


@hm.kernel
def direct(i: Any, x: Any, taps: Any, y: Any) -> None:
    total = np.float32(0)
    for k in range(TAPS):
        total += taps[k] * x[i + k]
    y[i] = total


@hm.kernel
def tiled(i: Any, x: Any, taps: Any, y: Any) -> None:
    window = hm.local(WINDOW, np.float32)
    me = hm.local_id()
    window[me] = x[i]
    if me < TAPS:
        window[me + GROUP] = x[i + GROUP]
    hm.barrier()
    total = np.float32(0)
    for k in range(TAPS):
        total += taps[k] * window[me + k]
    y[i] = total


def prepare(stack: ExitStack, acc: hm.Accelerator, size: int) -> Callable[[str], Rival]:
    queue, count = acc.queue, size // 4
    signal, weights = arrays.seeded(size + 4 * TAPS), np.linspace(0, 1, TAPS, dtype=np.float32)
    expected = np.empty(count, np.float32)

    def correlate(part: slice) -> None:
        expected[part] = np.correlate(signal[part.start : part.stop + TAPS - 1], weights)

    arrays.in_blocks(expected, correlate)
    x, in_global = (stack.enter_context(hm.Buffer(array)) for array in (signal, weights))
    y = stack.enter_context(hm.Buffer(shape=count, dtype=np.float32))

    def space(name: str) -> Rival:
        kernel = tiled if name == "local" else direct
        taps = hm.Constant(weights) if name == "constant" else in_global

        def run() -> None:
            queue.parallel_for(count, kernel, x, taps, y, group=GROUP, placement="copy").wait()

        def poison() -> None:
            queue.parallel_for(count, kernels.assign, y, arrays.POISON, placement="copy").wait()

        return Rival(
            run=run,
            poison=poison,
            check=lambda: arrays.difference(np.asarray(y), expected, TAPS * TAPS * 2.0**-23),
            warm_ups=3,
        )

    return space
