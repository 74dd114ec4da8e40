"""Allocating from the pool, and from the driver."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench.arrays import difference
from hetmem._bench.timing import Rival


def prepare(stack: ExitStack, acc: hm.Accelerator, kind: Any, size: int) -> Callable[[str], Rival]:
    held: list[hm.Allocation] = []

    def allocate() -> None:
        held.append(acc.allocate(size, np.uint8, kind))

    def free() -> None:
        while held:
            held.pop().free()

    def fill_pool() -> None:
        free()
        allocate()
        free()

    def empty_pool() -> None:
        free()
        acc.trim()

    def check() -> str | None:
        sent, back = np.arange(size).astype(np.uint8), np.zeros(size, np.uint8)
        acc.queue.copy(sent, held[-1]).wait()
        acc.queue.copy(held[-1], back).wait()
        return difference(back, sent)

    def source(name: str) -> Rival:
        reset = fill_pool if name == "pool" else empty_pool
        return Rival(run=allocate, reset=reset, poison=reset, check=check)

    stack.callback(free)
    return source
