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
from hetmem.ops._views import Arrangement, DType, arrangement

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
    others = [axis for axis in range(rank) if axis not in kept]
    only = others[0] if len(others) == 1 else None

    @kernel
    def reduce(
        i: Any, x: Any, totals: Any, known: Any = None, s0: int = 0, s1: int = 0, s2: int = 0
    ) -> None:
        index = (i, 0, 0) if rank == 1 else (*i, 0)
        k = index[first:stop:step]
        position = index[0] * s0 + index[1] * s1 + index[2] * s2 if only is None else index[only]
        value = term(x[i], position, None if known is None else known[k])
        totals[k] = combine(totals[k], totals.dtype.type(value))

    return reduce


class Launch(NamedTuple):
    nest: Nest
    reduce: Kernel | None
    """None if there are more loops than a launch has axes."""
    of_x: Arrangement
    of_totals: Arrangement
    steps: dict[str, int]
    """The kernel's keywords that say how far each loop moves a position, if several do."""


@lru_cache(maxsize=256)
def _totals_of(geometry: Geometry, axes: Shape) -> tuple[Shape, Shape, int]:
    """Their shape; their axes' order, which follows the array's; and the elements in each."""
    shape = geometry[0]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = tuple(kept.index(k) for k in nest(shape, (geometry,)).order if k in kept)
    return tuple(shape[k] for k in kept), order, prod(shape[k] for k in axes)


@lru_cache(maxsize=256)
def _plan(
    x: Geometry,
    axes: Shape,
    totals: Geometry,
    combine: Any,
    term: Term,
    positions: bool,
    turn: bool,
) -> Launch:
    """With `turn`, the longest loop comes first."""
    shape = x[0]
    others = [axis for axis in range(len(shape)) if axis not in axes]
    to_totals = tuple(totals[1][others.index(k)] if k in others else 0 for k in range(len(shape)))
    to_position = _views.strides_in(shape, axes if positions else ())
    found = nest(shape, (x, (shape, to_totals), (shape, to_position)), 1)
    found = found.longest_first() if turn else found
    loops = found.loops
    kept = tuple(k for k, loop in enumerate(loops) if not set(loop) & set(axes))
    steps = {f"s{k}": to_position[loop[-1]] for k, loop in enumerate(loops) if k not in kept}
    return Launch(
        found,
        _kernel(combine, term, len(loops), kept) if len(loops) <= 3 else None,
        arrangement(shape, loops),
        arrangement(totals[0], tuple(tuple(map(others.index, loops[k])) for k in kept)),
        steps if positions and len(steps) > 1 else {},
    )


def launch_for(
    x: Any, axes: Shape, totals: Any, combine: Any, term: Term, positions: bool, turn: bool
) -> Launch:
    return _plan(_views.geometry(x), axes, _views.geometry(totals), combine, term, positions, turn)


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
    question = x, axes, totals, combine, term, positions
    launch = launch_for(*question, False)
    if whole.streamable(launch.nest, x.dtype.itemsize, call.queue) is not launch.nest:
        launch = launch_for(*question, True)
    if launch.reduce is None:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        order = nest(totals.shape, (_views.geometry(totals),)).order
        x = call.dense(x, (*(others[k] for k in order), *axes))
        return fold(call, x, axes, totals, combine, term, positions=positions, known=known)
    views = launch.of_x.of(x), launch.of_totals.of(totals)
    further = () if known is None else (launch.of_totals.of(known),)
    call.queue.parallel_for(launch.nest.lengths, launch.reduce, *views, *further, **launch.steps)
    return totals


def start(call: Call, x: Any, axes: Shape, dtype: DType) -> int:
    """Expect a result of `dtype` for a reduction over `axes`. Gives the elements in each total."""
    shape, order, count = _totals_of(_views.geometry(x), axes)
    call.expect(shape, dtype, order)
    return count
