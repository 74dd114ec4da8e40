"""A round trip on arrays that do and do not start on a page."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.case import Placement
from hetmem._bench.timing import Rival

from .placement import problem

_PAGE = 4096
_OFFSETS = {"aligned": 0, "unaligned": 4}


def _copy_at(offset: int, source: arrays.Array) -> arrays.Array:
    block = np.empty(source.nbytes + 2 * _PAGE, np.uint8)
    start = -block.ctypes.data % _PAGE + offset
    array = block[start : start + source.nbytes].view(source.dtype)
    arrays.copy(source, array)
    return array


def prepare(
    stack: ExitStack, acc: hm.Accelerator, placement: Placement, size: int
) -> Callable[[str], Rival]:
    trip = problem("touch_once", size)

    def pointer(name: str) -> Rival:
        x, y = (_copy_at(_OFFSETS[name], trip.inputs[0]) for _ in range(2))
        return Rival(
            run=lambda: acc.queue.parallel_for(x.shape, kernels.affine, x, y, placement=placement),
            poison=lambda: arrays.fill(y, arrays.POISON),
            check=lambda: arrays.difference(y, trip.expected),
        )

    return pointer
