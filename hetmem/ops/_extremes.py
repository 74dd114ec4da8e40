"""The least and the greatest elements, and where they are."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hetmem._api.broadcasting import Shape
from hetmem._kernel.analysis.updates import identity
from hetmem._kernel.language import function, kernel
from hetmem.ops._call import INDEX, NUMBERS, TIMES, Call, axes_of, native, one_axis
from hetmem.ops._fold import Term, fold, start
from hetmem.ops._repeats import again, reduce
from hetmem.ops._sums import Axis
from hetmem.ops._views import DType, blocks, geometry, is_one_run, retyped

New = Callable[[DType, Any], Any]
"""Makes an array of totals, given its dtype and what it starts as."""

_identity = cache(identity)
_INT64 = np.dtype(np.int64)
_NOWHERE = np.iinfo(np.int64).max
_LOW_HALF = (1 << 32) - 1
_FIRST = -(1 << 31)
_BLOCK, _LANES = 1 << 14, 64
_MANY = 1 << 19
"""With fewer elements, the launches that blocks need would cost more than they save."""


@function
def _rank(v: Any, sign: int) -> Any:
    """An int64 in the range of an int32, which is least for the best value of 32 bits or fewer.

    `sign` is 1 if the least is the best, and else -1. NaN is better than any number.
    """
    if v.dtype == np.float32 or v.dtype == np.float16:
        bits = np.float32(v).view(np.int32)
        size = bits & 0x7FFFFFFF
        return np.int64(_FIRST if size > 0x7F800000 else sign * (-size if bits < 0 else size))
    else:
        number = np.int64(v) + (_FIRST if v.dtype == np.uint32 else 0)
        return number if sign > 0 else ~number


@function
def _least_first(v: Any, position: Any, known: Any) -> Any:
    return _rank(v, 1) << 32 | position


@function
def _greatest_first(v: Any, position: Any, known: Any) -> Any:
    return _rank(v, -1) << 32 | position


@function
def _low_half(packed: Any, _: Any) -> Any:
    return packed & _LOW_HALF


@function
def _position_if_best(v: Any, position: Any, best: Any) -> Any:
    return position if (v == best) | (v != v) else _NOWHERE


@function
def _real_part(v: Any, position: Any, known: Any) -> Any:
    return v.imag if v.imag != v.imag else v.real


@function
def _imaginary_for_least(v: Any, position: Any, real: Any) -> Any:
    return v.imag if v.real == real else np.inf


@function
def _imaginary_for_greatest(v: Any, position: Any, real: Any) -> Any:
    return v.imag if v.real == real else -np.inf


@function
def _complex(real: Any, imaginary: Any) -> Any:
    return complex(real, imaginary)


@function
def _nat_last(v: Any, position: Any, known: Any) -> Any:
    """NaT is the least int64. It wraps round, to be the greatest."""
    return v - 1


@function
def _plus(v: Any, other: Any) -> Any:
    return v + other


@kernel
def _look_in_block(i: Any, x: Any, first: Any, winner: Any, best: Any, found: Any) -> None:
    row, lane = i
    if first + row == winner[()]:
        for k in range(lane, x.shape[1], _LANES):
            position = _position_if_best(x[row, k], (first + row) * _BLOCK + k, best[()])
            found[()] = np.minimum(found[()], position)


class _Side(NamedTuple):
    combine: np.ufunc
    packed: Term
    imaginary: Term


_LEAST = _Side(np.minimum, _least_first, _imaginary_for_least)
_GREATEST = _Side(np.maximum, _greatest_first, _imaginary_for_greatest)


def min(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """The least element, or the least along some axes. It is NaN if any of them is."""
    return _value("min", _LEAST, a, axis, out, queue)


def max(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """The greatest element, or the greatest along some axes. It is NaN if any of them is."""
    return _value("max", _GREATEST, a, axis, out, queue)


def argmin(a: Any, axis: int | None = None, *, out: Any = None, queue: Any = None) -> Any:
    """The index of the first least element, or of the first NaN: flat, or along an axis."""
    return _position("argmin", _LEAST, a, axis, out, queue)


def argmax(a: Any, axis: int | None = None, *, out: Any = None, queue: Any = None) -> Any:
    """The index of the first greatest element, or of the first NaN: flat, or along an axis."""
    return _position("argmax", _GREATEST, a, axis, out, queue)


def _value(name: str, side: _Side, a: Any, axis: Axis, out: Any, queue: Any) -> Any:
    if (result := again(name, a, axis, out, queue)) is not None:
        return result
    call = Call(name, queue)
    x = call.array(a, "`a`", NUMBERS + TIMES)
    axes, dtype, ufunc = axes_of(axis, x.ndim), native(x.dtype), side.combine.__name__
    call.common(dtype, out)
    if not start(call, x, axes, dtype):
        raise ValueError(f"zero-size array to reduction operation {ufunc} which has no identity")
    if dtype.kind in "biuf":
        return reduce(call, (a, axis, out), x, axes, (dtype, _identity(ufunc, dtype)), side.combine)
    return call.finish(_best(call, side, x, axes, call.totals, call.target))


def _best(call: Call, side: _Side, x: Any, axes: Shape, new: New, last: New) -> Any:
    """`last` makes room for the values themselves, and `new` for what they are made from."""
    dtype = native(x.dtype)

    worst = partial(_identity, side.combine.__name__)
    if dtype.kind == "c":  # ordered by their real parts, and then by their imaginary parts
        part = np.finfo(dtype).dtype
        real, imaginary = new(part, worst(part)), new(part, worst(part))
        fold(call, x, axes, real, side.combine, _real_part)
        fold(call, x, axes, imaginary, side.combine, side.imaginary, known=real)
        return call.apply(_complex, real, imaginary, last(dtype, None))
    if dtype.kind in TIMES:
        ticks, totals = retyped(x, "int64"), new(_INT64, worst(_INT64))
        if side is _LEAST:
            return fold(call, ticks, axes, totals, np.minimum).view(dtype)
        fold(call, ticks, axes, totals, np.maximum, _nat_last)
        return call.apply(_plus, totals, 1, totals).view(dtype)
    return fold(call, x, axes, last(dtype, worst(dtype)), side.combine)


def _position(name: str, side: _Side, a: Any, axis: int | None, out: Any, queue: Any) -> Any:
    if (result := again(name, a, axis, out, queue)) is not None:
        return result
    call = Call(name, queue)
    x = call.array(a, "`a`", NUMBERS + TIMES)
    axes = axes_of(axis if axis is None else one_axis(axis, x.ndim or 1), x.ndim)
    if (wanted := call.take_out(out)) is not None and not np.can_cast(wanted, INDEX):
        raise call.refuse_out(INDEX, "safe")
    count = start(call, x, axes, INDEX)
    if not count:
        raise ValueError(f"attempt to get {call.name} of an empty sequence")
    packs = x.dtype.itemsize <= 4 and count <= _LOW_HALF
    # A GPU packs as fast as it reads. A CPU is quicker at plain comparisons.
    by_blocks = count == x.size >= _MANY and (call.info.type == "cpu" or not packs)
    if by_blocks and is_one_run(geometry(x), tuple(range(x.ndim))):
        return call.finish(_search_by_blocks(call, side, call.flat(x)))
    if packs:  # one int64 holds a value and its position
        packing = (_INT64, _NOWHERE), np.minimum, side.packed
        return reduce(call, (a, axis, out), x, axes, *packing, positions=True, step=_low_half)
    return call.finish(_search(call, side, x, axes, call.totals, call.target)[1])


def _search(call: Call, side: _Side, x: Any, axes: Shape, new: New, last: New) -> tuple[Any, Any]:
    """The best values, and in a second pass their first positions, which `last` makes room for."""
    best, found = _best(call, side, x, axes, new, new), last(_INT64, _NOWHERE)
    fold(call, x, axes, found, np.minimum, _position_if_best, positions=True, known=best)
    return best, found


def _search_by_blocks(call: Call, side: _Side, x: Any) -> Any:
    """For a vector. The second pass need only look in the first block that has the best value."""
    parts = blocks(_BLOCK, x)
    tops = call.scratch((parts[-1][0].stop,), native(x.dtype))
    for numbers, (rows,) in parts:
        new = partial(_new, call, (len(rows),))
        call.queue.copy(_best(call, side, rows, (1,), new, new), tops[numbers])
    new = partial(_new, call, ())
    best, winner = _search(call, side, tops, (0,), new, new)
    found = call.target(_INT64, _NOWHERE)
    if type(x) is np.ndarray and not call.is_graph:  # the call waits anyway, and it would all move
        block = int(winner[()])
        parts = [(slice(block, block + 1), [x[block * _BLOCK :][None, :_BLOCK]])]
    for numbers, (rows,) in parts:
        given = rows, numbers.start, winner, best, found.reshape(())
        call.queue.parallel_for((len(rows), _LANES), _look_in_block, *given)
    return found


def _new(call: Call, shape: Shape, dtype: DType, fill: Any) -> Any:
    return call.scratch(shape, dtype, None, fill)
