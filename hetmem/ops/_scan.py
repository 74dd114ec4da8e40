"""Running sums.

Each line is cut into blocks. One pass adds up each block, the running sums of those totals give
each block's offset, and a second pass goes through the blocks. Blocks are rows, so both stream.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from hetmem._api import whole
from hetmem._api.broadcasting import nest
from hetmem._kernel.language import barrier, function, group_cumsum, kernel, local
from hetmem.backend import DeviceInfo
from hetmem.ops._call import INDEX, NUMBERS, Call, accumulator, dtype_of_sum, one_axis
from hetmem.ops._fold import fold
from hetmem.ops._sums import NAT
from hetmem.ops._views import arranged, blocks, geometry, retyped

LANES, RUN = 128, 8
TILE = LANES * RUN
"""What a GPU's work-group takes: a run of neighbours for each of its items."""
ROOM = TILE + LANES
"""Local memory for a tile. Runs lie one element apart, so that they start in different banks."""
_LONG, _SHORT = 1024, 32
_ENOUGH_LINES = 64
"""With so many, a CPU's cores are busy without blocks, which spares the first pass."""


def uses_tiles(info: DeviceInfo) -> bool:
    return info.type.endswith("gpu") and info.limits.group_size >= LANES


def walk(info: DeviceInfo, neighbours: bool = True) -> int:
    """The length of a block that one work-item goes through.

    It is short if its elements lie apart in memory, or for an interpreter, whose loops are slow.
    """
    return _LONG if neighbours and info.dialect is not None else _SHORT


@function
def _over_the_group(v: Any) -> Any:
    if v.dtype == np.complex64 or v.dtype == np.complex128:
        return complex(group_cumsum(v.real), group_cumsum(v.imag))
    else:
        return group_cumsum(v)


@function
def scan_tile(tile: Any, lane: Any) -> None:
    """Ready a tile for `running_sum`. The gap before each run gets the total of those before it."""
    barrier()
    start, total = lane * (RUN + 1) + 1, tile.dtype.type(0)
    for k in range(RUN):
        total += tile[start + k]
        tile[start + k] = total
    total = _over_the_group(total)
    if lane < LANES - 1:
        tile[start + RUN] = total
    else:
        tile[0] = 0
    barrier()


@function
def place(k: Any) -> Any:
    return k + k // RUN + 1


@function
def running_sum(tile: Any, k: Any) -> Any:
    return tile[k // RUN * (RUN + 1)] + tile[place(k)]


@kernel
def _cumsum_by_groups(i: Any, x: Any, y: Any, offsets: Any = None) -> None:
    """Neighbouring items read and write neighbouring elements, through local memory."""
    block, lane, length = i[:-1], i[-1], x.shape[-1]
    tile = local(ROOM, y.dtype)
    for step in range(RUN):
        k = step * LANES + lane
        tile[place(k)] = y.dtype.type(x[block, k]) if k < length else 0
    scan_tile(tile, lane)
    offset = y.dtype.type(0) if offsets is None else offsets[block]
    for step in range(RUN):
        k = step * LANES + lane
        if k < length:
            y[block, k] = offset + running_sum(tile, k)


@kernel
def _cumsum_by_items(i: Any, x: Any, y: Any, offsets: Any = None) -> None:
    total = y.dtype.type(0)
    offset = total if offsets is None else offsets[i]
    for k in range(y.shape[-1]):
        total += y.dtype.type(x[i, k])
        y[i, k] = offset + total


@function
def _is_nat(ticks: Any, _: Any) -> Any:
    return ticks == NAT


@function
def _nat_after_any(total: Any, nats: Any) -> Any:
    return NAT if nats else total


def cumsum(a: Any, axis: int | None = None, *, out: Any = None, queue: Any = None) -> Any:
    """The running sums along an axis, or of the flattened array."""
    call = Call("cumsum", queue)
    x = call.array(a, "`a`", NUMBERS + "m")
    along = 0 if axis is None else one_axis(axis, x.ndim or 1)
    dtype = call.common(dtype_of_sum(x.dtype), out)
    if axis is None or not x.ndim:
        call.expect((x.size,), dtype)
        x = call.flat(x)
    else:
        call.expect(x.shape, dtype, nest(x.shape, (geometry(x),)).order)
    if dtype.kind != "m":
        return call.finish(_along(call, x, call.target(accumulator(dtype)), along))
    ticks = retyped(x, "int64")
    nats = call.apply(_is_nat, ticks, 0, call.totals(INDEX, None))
    totals = _along(call, ticks, call.totals(INDEX, None), along)
    call.apply(_nat_after_any, totals, _along(call, nats, nats, along), totals)
    return call.finish(totals.view(dtype))


def _along(call: Call, x: Any, y: Any, axis: int) -> Any:
    """Put the running sums in `y`, which is dense, and return it."""
    if 0 in x.shape:
        return y
    if x.ndim == 1:
        scan(call, x, y)
        return y
    shape = tuple(1 if k == axis else n for k, n in enumerate(x.shape))
    lines = nest(shape, tuple((shape, geometry(each)[1]) for each in (y, x)), 1).loops
    if len(lines) > 2:
        return _along(call, call.dense(x, nest(y.shape, (geometry(y),)).order), y, axis)
    groups = (*filter(None, lines), (axis,))
    scan(call, arranged(x, groups), arranged(y, groups))
    return y


def scan(call: Call, x: Any, y: Any) -> None:
    """The running sums along the last axis, of at most three. `y` may be `x`."""
    (*lines, length), (*between, step) = geometry(x)
    neighbours = all(abs(step) <= abs(stride) for stride in between)
    tiled = uses_tiles(call.info) and neighbours and len(lines) < 2 and length >= LANES
    width = TILE if tiled else walk(call.info, neighbours)
    busy = call.info.type == "cpu" and width == _LONG and prod(lines) >= _ENOUGH_LINES
    if busy and length * y.dtype.itemsize <= whole.room(call.queue):
        width = length
    if length <= width:
        ((_, views),) = blocks(length, x, y)
        return _launch(call, tiled, *views)
    order = nest(x.shape, (geometry(x),)).order
    before_last = (length - 1) // width
    offsets = call.scratch((*lines, before_last + 1), y.dtype, order, 0)
    parts = blocks(width, x, y)
    rows = parts[0][1][0]
    rows = rows if len(parts) > 1 else rows[..., :before_last, :]
    fold(call, rows, (x.ndim,), offsets[..., 1:], np.add)
    scan(call, offsets, offsets)
    for numbers, views in parts:
        _launch(call, tiled, *views, offsets if len(parts) == 1 else offsets[..., numbers])


def _launch(call: Call, tiled: bool, x: Any, y: Any, *offsets: Any) -> None:
    """A work-item or a group for each block, in the order of their memory."""
    views = [x, y, *offsets]
    if x.ndim == 2:
        lengths = x.shape[:1]
    else:
        shape, last = x.shape[:-1], x.ndim - 1
        found = nest(shape, tuple([(shape, geometry(each)[1][:last]) for each in views]), 1)
        _, loops, lengths = whole.streamable(found, x.shape[-1] * y.dtype.itemsize, call.queue)
        views = [arranged(each, loops + ((last,),) * (each.ndim > last)) for each in views]
    if tiled:
        group = (*(1,) * len(lengths), LANES)
        call.queue.parallel_for((*lengths, LANES), _cumsum_by_groups, *views, group=group)
    else:
        call.queue.parallel_for(lengths, _cumsum_by_items, *views)
