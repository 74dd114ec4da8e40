"""Copies between an ndarray and an allocation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.timing import Rival

from .placement import arena, values


def prepare(
    stack: ExitStack, acc: hm.Accelerator, kind: Any, data: str, size: int
) -> Callable[[str], Rival]:
    queue, expected = acc.queue, values(size)

    def direction(name: str) -> Rival:
        here = arena(acc).like(expected, name, pinned=data == "pinned")
        there = stack.enter_context(acc.allocate(expected.shape, expected.dtype, kind))
        arrays.copy(expected, here)
        queue.copy(here, there).wait()
        source, target = (here, there) if name == "upload" else (there, here)

        def reset() -> None:
            """Shared memory lives where it was last used, so the device uses it last."""
            queue.parallel_for(there.shape, kernels.rewrite, there).wait()

        def poison() -> None:
            queue.fill(target, arrays.POISON).wait()
            reset()

        def check() -> str | None:
            arrived = np.empty_like(expected)
            queue.copy(target, arrived).wait()
            return arrays.difference(arrived, expected)

        return Rival(
            run=lambda: queue.copy(source, target).wait(), reset=reset, poison=poison, check=check
        )

    return direction
