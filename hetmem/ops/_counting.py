"""Histograms of small integers.

Items that share bins would wait for one another's atomics. So, unless there are many bins, each
block of the input gets bins of its own, and a reduction adds those up.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from hetmem._api import whole
from hetmem._api.arguments import Local
from hetmem._kernel.language import atomic_add, barrier, function, kernel
from hetmem.ops._call import INDEX, Call
from hetmem.ops._fold import fold
from hetmem.ops._scan import LANES, uses_tiles
from hetmem.ops._views import DType, blocks

_COUNT, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_MOST_LOCAL_BYTES = 16 << 10
"""With more, too few groups would run at once."""
_PER_BIN, _LEAST_BLOCK = 16, 1 << 13
"""A block has many more elements than there are bins, so that its own bins cost little."""


@function
def _unsigned(v: Any, position: Any, known: Any) -> Any:
    """A negative number is greater than all the others."""
    return np.int64(v).view(np.uint64)


@kernel
def _count_by_items(block: Any, x: Any, bins: Any, weights: Any = None) -> None:
    for k in range(bins.shape[1]):
        bins[block, k] = 0
    for k in range(x.shape[1]):
        bins[block, np.int64(x[block, k])] += 1 if weights is None else weights[block, k]


@kernel
def _count_by_groups(i: Any, x: Any, bins: Any, own: Any, weights: Any = None) -> None:
    block, lane = i
    for k in range(lane, len(own), LANES):
        own[k] = 0
    barrier()
    for k in range(lane, x.shape[1], LANES):
        atomic_add(own, np.int64(x[block, k]), 1 if weights is None else weights[block, k])
    barrier()
    for k in range(lane, bins.shape[1], LANES):
        bins[block, k] = own[k]


@kernel
def _count_together(i: Any, x: Any, bins: Any, weights: Any = None) -> None:
    atomic_add(bins, np.int64(x[i]), 1 if weights is None else weights[i])


def bincount(
    x: Any, weights: Any = None, minlength: int = 0, *, out: Any = None, queue: Any = None
) -> Any:
    """How often each integer from 0 up occurs, or the sum of its weights.

    It waits to know the greatest.
    """
    call = Call("bincount", queue)
    call.refuse_graph()
    is_empty_list = isinstance(x, list | tuple) and not x
    given = [call.array(np.empty(0, INDEX) if is_empty_list else x, "`x`")]
    given += [] if weights is None else [call.array(weights, "`weights`")]
    dtype = INDEX if weights is None else call.widest_float()
    for array, wanted, kinds in zip(given, (INDEX, dtype), ("biu", "biuf"), strict=False):
        if array.ndim != 1:
            depth = "too deep" if array.ndim else "of too small depth"
            raise ValueError(f"object {depth} for desired array: `bincount` takes vectors")
        if array.dtype.kind not in kinds:
            raise TypeError(
                f"Cannot cast array data from {array.dtype!r} to {wanted!r} according to the rule "
                "'safe'"
            )
    if given[0].shape != given[-1].shape:
        raise ValueError("The weights and list don't have the same length.")
    if (minlength := operator.index(minlength)) < 0:
        raise ValueError("'minlength' must not be negative")
    if (own := call.take_out(out)) is not None and not np.can_cast(dtype, own, "same_kind"):
        raise call.refuse_out(dtype, "same_kind")

    used = _bins_used(call, given[0])
    call.expect((max(used, minlength),), dtype)
    return call.finish(_count(call, used, dtype, *given))


def _bins_used(call: Call, x: Any) -> int:
    if not len(x):
        return 0
    greatest = int(
        fold(call, x, (0,), call.scratch((), _UINT64, None, 0), np.maximum, _unsigned)[()]
    )
    if greatest >> 63:
        raise ValueError("`x` must have no negative elements")
    return greatest + 1


def _count(call: Call, used: int, dtype: DType, x: Any, *weights: Any) -> Any:
    info, queue = call.info, call.queue
    partial = dtype if weights else _COUNT
    width = max(_PER_BIN * used, _LEAST_BLOCK)
    if uses_tiles(info):
        private = used * partial.itemsize <= min(_MOST_LOCAL_BYTES, info.limits.local_memory)
    else:  # an interpreter is slow over a long loop, and quick at atomics
        private = info.type == "cpu" and info.dialect is not None
    private = private and used <= len(x) and width * 8 <= whole.room(queue)
    if not private or not used:
        totals = call.target(dtype if len(x) >> 32 else partial, 0)  # some lack 64-bit atomics
        queue.parallel_for(len(x), _count_together, x, totals, *weights)
        return totals
    totals = call.target(dtype, 0)
    bins = call.scratch((-(-len(x) // width), used), partial)
    for numbers, (rows, *rest) in blocks(width, x, *weights):
        if uses_tiles(info):
            given = rows, bins[numbers], Local(used, partial), *rest
            queue.parallel_for((len(rows), LANES), _count_by_groups, *given, group=(1, LANES))
        else:
            queue.parallel_for(len(rows), _count_by_items, rows, bins[numbers], *rest)
    fold(call, bins, (0,), totals[:used], np.add)
    return totals
