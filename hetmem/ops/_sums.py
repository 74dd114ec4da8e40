"""Sums and products, and what is made from them."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from hetmem._api.broadcasting import Shape
from hetmem._kernel.language import function, kernel
from hetmem.ops._call import NUMBERS, TIMES, Call, accumulator, axes_of, dtype_of_sum, native
from hetmem.ops._fold import fold, is_nonzero, start
from hetmem.ops._repeats import again, reduce
from hetmem.ops._views import retyped

Axis = int | tuple[int, ...] | None
NAT = np.iinfo(np.int64).min
_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


@function
def _divided(total: Any, count: Any) -> Any:
    return total / count


@function
def _least_or_total(total: Any, least: Any) -> Any:
    return least if least == NAT else total


@kernel
def _share_out(i: Any, totals: Any, count: Any) -> None:
    """A duration's quotient is rounded toward zero."""
    total = totals[i]
    share = NAT if count == 0 else abs(total) // count
    totals[i] = total if total == NAT else share if total >= 0 else -share


@kernel
def _dot(i: Any, a: Any, b: Any, total: Any) -> None:
    total[()] += total.dtype.type(a[i]) * total.dtype.type(b[i])


def sum(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """The sum of the elements, or of those along some axes. Floats are added as a tree."""
    if (result := again("sum", a, axis, out, queue)) is not None:
        return result
    call = Call("sum", queue)
    x = call.array(a, "`a`", NUMBERS + "m")
    axes, dtype = axes_of(axis, x.ndim), call.common(dtype_of_sum(x.dtype), out)
    start(call, x, axes, dtype)
    if dtype.kind == "m":
        return call.finish(_total_duration(call, x, axes).view(dtype))
    return reduce(call, (a, axis, out), x, axes, (accumulator(dtype), 0), np.add)


def prod(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """The product of the elements, or of those along some axes."""
    if (result := again("prod", a, axis, out, queue)) is not None:
        return result
    call = Call("prod", queue)
    x = call.array(a, "`a`")
    axes, dtype = axes_of(axis, x.ndim), call.common(dtype_of_sum(x.dtype), out)
    start(call, x, axes, dtype)
    return reduce(call, (a, axis, out), x, axes, (accumulator(dtype), 1), np.multiply)


def mean(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """The mean of the elements, or of those along some axes."""
    if (result := again("mean", a, axis, out, queue)) is not None:
        return result
    call = Call("mean", queue)
    x = call.array(a, "`a`", NUMBERS + "m")
    axes = axes_of(axis if axis is None or isinstance(axis, tuple) else (axis,), x.ndim)
    dtype = call.common(call.widest_float() if x.dtype.kind in "biu" else native(x.dtype), out)
    count = start(call, x, axes, dtype)
    if not count:
        warnings.warn("Mean of empty slice.", RuntimeWarning, stacklevel=2)
    if dtype.kind == "m":
        totals = _total_duration(call, x, axes)
        call.queue.parallel_for(totals.size, _share_out, totals.ravel("K"), count)
        return call.finish(totals.view(dtype))
    # A sum of small integers is exact, and needs no doubles.
    wide = _INT64 if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else accumulator(dtype)
    return reduce(call, (a, axis, out), x, axes, (wide, 0), np.add, step=_divided, other=count)


def _total_duration(call: Call, x: Any, axes: Shape) -> Any:
    """In ticks. NaT is the least int64, so a second pass finds it."""
    ticks = retyped(x, "int64")
    totals = fold(call, ticks, axes, call.totals(_INT64, 0), np.add)
    least = fold(call, ticks, axes, call.totals(_INT64, 0), np.minimum)
    return call.apply(_least_or_total, totals, least, totals)


def any(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """Whether any element is true, over the whole array or along some axes."""
    return _truth(Call("any", queue), a, axis, out, np.bitwise_or, False)


def all(a: Any, axis: Axis = None, *, out: Any = None, queue: Any = None) -> Any:
    """Whether every element is true, over the whole array or along some axes."""
    return _truth(Call("all", queue), a, axis, out, np.bitwise_and, True)


def _truth(call: Call, a: Any, axis: Axis, out: Any, combine: Any, identity: bool) -> Any:
    x = call.array(a, "`a`", NUMBERS + TIMES)
    x = retyped(x, "int64") if x.dtype.kind in TIMES else x
    axes = axes_of(axis, x.ndim)
    call.common(_BOOL, out)
    start(call, x, axes, _BOOL)
    totals = call.target(_BOOL, identity)
    fold(call, x, axes, totals.view(np.uint8), combine, is_nonzero)  # C would hold a bool as an int
    return call.finish(totals)


def dot(a: Any, b: Any, *, out: Any = None, queue: Any = None) -> Any:
    """The inner product of two vectors. As in NumPy, neither is conjugated."""
    call = Call("dot", queue)
    x, y = call.array(a, "`a`"), call.array(b, "`b`")
    if x.ndim != 1 or y.ndim != 1:
        raise ValueError(
            f"`dot` takes two vectors, not shapes {x.shape} and {y.shape}. For a product of "
            "matrices, write a kernel."
        )
    if x.shape != y.shape:
        raise ValueError(
            f"shapes {x.shape} and {y.shape} not aligned: {len(x)} (dim 0) != {len(y)} (dim 0)"
        )
    dtype = np.promote_types(x.dtype, y.dtype)
    if (wanted := call.take_out(out)) is not None and wanted != dtype:
        raise ValueError(f"output array is not acceptable: `dot` gives {dtype}, not {wanted}.")
    call.expect((), dtype)
    total = call.target(accumulator(dtype), 0)
    call.queue.parallel_for(x.shape, _dot, x, y, total)
    return call.finish(total)
