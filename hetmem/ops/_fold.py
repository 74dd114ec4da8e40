"""The kernel that reduces an array over any of its axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

from hetmem._api import whole
from hetmem._api.broadcasting import Geometry, Nest, Shape, nest
from hetmem._kernel.language import Kernel, function, kernel
from hetmem.ops import _views
from hetmem.ops._call import Call
from hetmem.ops._views import DType

Term = Callable[[Any, Any, Any], Any]
"""A helper that gives what an element adds to its total.

It takes the element; its position among those with that total, in C order; and what an earlier
pass found for that total, if anything.
"""


@function
def itself(v: Any, position: Any, known: Any) -> Any:
    return v


@function
def is_nonzero(v: Any, position: Any, known: Any) -> Any:
    return v != 0


@cache
def _kernel(combine: Any, term: Term, rank: int, kept: Shape) -> Kernel:
    """`kept` has the parts of the index that say which total an element goes to."""
    first, stop = (kept[0], kept[-1] + 1) if kept else (0, 0)
    step = 2 if kept == (0, 2) else 1

    @kernel
    def reduce(
        i: Any, x: Any, totals: Any, s0: int = 0, s1: int = 0, s2: int = 0, known: Any = None
    ) -> None:
        if rank == 1:
            index = (i, 0, 0)
        else:
            index = (*i, 0)
        k = index[first:stop:step]
        position = index[0] * s0 + index[1] * s1 + index[2] * s2
        value = term(x[i], position, None if known is None else known[k])
        totals[k] = combine(totals[k], totals.dtype.type(value))

    return reduce


class _Loops(NamedTuple):
    nest: Nest
    kept: Shape
    """The loops that move through the totals."""
    of_totals: tuple[Shape, ...]
    """For each of those, the totals' axes."""
    steps: Shape
    """How far each loop moves an element's position."""


@lru_cache(maxsize=256)
def layout_of(geometry: Geometry, axes: Shape) -> tuple[Shape, Shape]:
    """The totals' shape, and the order of their axes, which follows the array's as in NumPy."""
    shape = geometry[0]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = nest(shape, (geometry,)).order
    return tuple(shape[k] for k in kept), tuple(kept.index(k) for k in order if k in kept)


@lru_cache(maxsize=256)
def _loops(
    geometry: Geometry, axes: Shape, totals: Shape, positions: bool, longest_first: bool
) -> _Loops:
    """`totals` has their strides."""
    shape = geometry[0]
    others = [axis for axis in range(len(shape)) if axis not in axes]
    to_totals = tuple(totals[others.index(k)] if k in others else 0 for k in range(len(shape)))
    to_position = _views.strides_in(shape, axes if positions else ())
    found = nest(shape, (geometry, (shape, to_totals), (shape, to_position)), 1)
    found = found.longest_first() if longest_first else found
    kept = tuple(k for k, loop in enumerate(found.loops) if not set(loop) & set(axes))
    of_totals = tuple(tuple(map(others.index, found.loops[k])) for k in kept)
    steps = [to_position[loop[-1]] if loop else 0 for loop in found.loops]
    return _Loops(found, kept, of_totals, (*steps, 0, 0)[:3] if positions else ())


def fold(
    call: Call,
    x: Any,
    axes: Shape,
    totals: Any,
    combine: Any,
    term: Term = itself,
    *,
    positions: bool = False,
    known: Any = None,
) -> Any:
    """Combine the term of each element into `totals`, which lacks `axes`, and return that.

    `combine` is a ufunc. `positions` says that the term uses them. `known` lies as `totals` does.
    """
    if 0 in x.shape:
        return totals
    question = _views.geometry(x), axes, _views.geometry(totals)[1], positions
    loops = _loops(*question, False)
    if len(loops.nest.loops) > 3:  # more than a launch has
        others = [axis for axis in range(x.ndim) if axis not in axes]
        order = nest(totals.shape, (_views.geometry(totals),)).order
        x = call.dense(x, (*(others[k] for k in order), *axes))
        return fold(call, x, axes, totals, combine, term, positions=positions, known=known)
    if whole.streamable(loops.nest, x.dtype.itemsize, call.queue) is not loops.nest:
        loops = _loops(*question, True)
    extent, steps = loops.nest.lengths, loops.steps
    further = (
        steps if known is None else (*(steps or (0, 0, 0)), _views.arranged(known, loops.of_totals))
    )
    views = _views.arranged(x, loops.nest.loops), _views.arranged(totals, loops.of_totals)
    call.queue.parallel_for(
        extent, _kernel(combine, term, len(extent), loops.kept), *views, *further
    )
    return totals


def start(call: Call, x: Any, axes: Shape, dtype: DType) -> int:
    """Expect a result of `dtype` for a reduction over `axes`. Gives the elements in each total."""
    shape, order = layout_of(_views.geometry(x), axes)
    call.expect(shape, dtype, order)
    return prod([x.shape[axis] for axis in axes])
