"""The elements for which a condition holds, and their indices.

One pass counts them in each block, which says where each block's share of the result starts. A
second pass writes the shares. Where they go depends on the data, so that pass cannot stream its
output: it takes one slab of blocks at a time, whose shares together fit the device.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from hetmem._api import whole
from hetmem._api.broadcasting import nest
from hetmem._kernel.language import kernel, local
from hetmem.ops._call import INDEX, NUMBERS, TIMES, Call, one_axis, same
from hetmem.ops._fold import fold, is_nonzero
from hetmem.ops._scan import (
    LANES,
    ROOM,
    RUN,
    TILE,
    place,
    running_sum,
    scan,
    scan_tile,
    uses_tiles,
    walk,
)
from hetmem.ops._views import arranged, blocks, geometry, retyped


@kernel
def _select_by_groups(
    i: Any, flags: Any, starts: Any, skipped: Any, first: Any, y: Any, x: Any = None
) -> None:
    """Writes `x`'s elements, or with none their indices. `y` lacks the `skipped` first of all."""
    block, lane = i
    length, tile = flags.shape[1], local(ROOM, np.int32)
    for step in range(RUN):
        k = step * LANES + lane
        tile[place(k)] = k < length and flags[block, k] != 0
    scan_tile(tile, lane)
    before = starts[block] - skipped - 1
    for step in range(RUN):
        k = step * LANES + lane
        if k < length and flags[block, k] != 0:
            y[before + running_sum(tile, k)] = (
                first + block * flags.shape[1] + k if x is None else x[block, k]
            )


@kernel
def _select_by_items(
    block: Any, flags: Any, starts: Any, skipped: Any, first: Any, y: Any, x: Any = None
) -> None:
    """Each element is written, and the next overwrites one that is not wanted.

    That spares a branch that no CPU could predict.
    """
    at, stop = starts[block] - skipped, starts[block + 1] - skipped
    for k in range(flags.shape[1]):
        if at == stop:
            break
        y[at] = first + block * flags.shape[1] + k if x is None else x[block, k]
        at += flags[block, k] != 0


@kernel
def _take_rows(i: Any, rows: Any, x: Any, y: Any) -> None:
    y[i] = x[rows[i[0]], i[1:]]


class _Selection:
    """The true elements of a vector. Making one counts them, and waits.

    `nbytes` is what each element stands for in the result.
    """

    def __init__(self, call: Call, flags: Any, nbytes: int = 1) -> None:
        self._call = call
        self._flags = retyped(flags, "int64") if flags.dtype.kind in TIMES else flags
        most = max(4 * whole.room(call.queue) // max(nbytes, 1), 1)
        self._width = width = min(TILE if uses_tiles(call.info) else walk(call.info), most)
        self._slab = most - most % width
        self._starts = call.scratch((-(-len(flags) // width) + 1,), INDEX, None, 0)
        for numbers, (rows,) in blocks(width, self._flags):
            fold(call, rows, (1,), self._starts[1:][numbers], np.add, is_nonzero)
        scan(call, self._starts, self._starts)
        self.count = int(self._starts[-1])

    def slabs(self) -> Iterator[tuple[slice, slice]]:
        """Parts of the vector that have true elements, each with its part of the result."""
        length, width, done = len(self._flags), self._width, 0
        whole_blocks = length - length % width
        firsts = sorted({*range(0, whole_blocks, self._slab), whole_blocks, length})
        for first, stop in pairwise(firsts):
            end = self.count if stop == length else int(self._starts[stop // width])
            if end > done:
                yield slice(first, stop), slice(done, end)
            done = end

    def write(self, slab: slice, skipped: int, y: Any, x: Any = None, first: int = 0) -> None:
        """Put in `y` a slab's elements of `x`, or their indices, which start from `first`."""
        views = [each[slab] for each in (self._flags, x) if each is not None]
        ((_, (flags, *values)),) = blocks(self._width, *views)
        starts = self._starts[slab.start // self._width :][: len(flags) + 1]
        given = flags, starts, skipped, first, whole.discarding(y), *values
        if uses_tiles(self._call.info):
            extent, group = (len(flags), LANES), (1, LANES)
            self._call.queue.parallel_for(extent, _select_by_groups, *given, group=group)
        else:
            self._call.queue.parallel_for(len(flags), _select_by_items, *given)


def flatnonzero(a: Any, *, out: Any = None, queue: Any = None) -> Any:
    """The indices of the true elements in the flattened array. It waits to know how many."""
    call = Call("flatnonzero", queue)
    call.refuse_graph()
    flags = call.array(a, "`a`", NUMBERS + TIMES)
    if (wanted := call.take_out(out)) is not None and not np.can_cast(INDEX, wanted, "same_kind"):
        raise call.refuse_out(INDEX, "same_kind")
    selection = _Selection(call, call.flat(flags), INDEX.itemsize)
    call.expect((selection.count,), INDEX)
    y = call.target(INDEX)
    for slab, share in selection.slabs():
        selection.write(slab, share.start, y[share], first=slab.start)
    return call.finish(y)


def compress(
    condition: Any, a: Any, axis: int | None = None, *, out: Any = None, queue: Any = None
) -> Any:
    """The slices along an axis, or the elements, for which a vector of conditions is true.

    It waits to know how many there are.
    """
    call = Call("compress", queue)
    call.refuse_graph()
    flags = call.array(condition, "`condition`", NUMBERS + TIMES)
    x = call.array(a, "`a`", NUMBERS + TIMES + "V")
    if flags.ndim != 1:
        raise ValueError(f"condition must be a 1-d array, and has shape {flags.shape}")
    along = 0 if axis is None else one_axis(axis, x.ndim or 1)
    if (wanted := call.take_out(out)) is not None and not np.can_cast(wanted, x.dtype):
        raise call.refuse_out(x.dtype, "safe")
    x = call.flat(x) if axis is None or not x.ndim else x
    length = x.shape[along]
    if len(flags) > length and _Selection(call, flags[length:]).count:
        raise IndexError(
            f"`condition` is true at an index that is out of bounds for axis {along} with size "
            f"{length}"
        )
    selection = _Selection(call, flags[:length], x.nbytes // max(length, 1))
    call.expect((*x.shape[:along], selection.count, *x.shape[along + 1 :]), x.dtype)
    y = call.target(x.dtype)
    if x.ndim == 1:
        for slab, share in selection.slabs():
            selection.write(slab, share.start, y[share], x)
    elif y.size:
        _take_slices(call, selection, x, y, along)
    return call.finish(y)


def _take_slices(call: Call, selection: _Selection, x: Any, y: Any, axis: int) -> None:
    shape = tuple(1 if k == axis else n for k, n in enumerate(x.shape))
    loops = nest(shape, tuple((shape, geometry(each)[1]) for each in (y, x)), 1).loops
    if len(loops) > 2:
        return _take_slices(call, selection, call.dense(x, tuple(range(x.ndim))), y, axis)
    x, y = (arranged(each, ((axis,), *loops)) for each in (x, y))
    for slab, share in selection.slabs():
        if slab.stop - slab.start == 1:  # it may be too large by itself, and a copy can stream
            call.apply(same, x[slab], 0, y[share])
            continue
        rows = call.scratch((share.stop - share.start,), INDEX)
        selection.write(slab, share.start, rows)
        call.queue.parallel_for(y[share].shape, _take_rows, rows, x[slab], y[share])
