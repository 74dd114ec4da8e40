"""Reductions of a buffer that come to one launch. A repeat of one goes straight to that launch."""

from __future__ import annotations

from typing import Any, NamedTuple

from hetmem._api import whole
from hetmem._api.broadcasting import Shape
from hetmem._api.buffer import Buffer, new_result
from hetmem._api.hardware import default_queue
from hetmem._api.queue import Queue
from hetmem._execute import spares
from hetmem._execute.copying import element_bytes
from hetmem.ops._call import Call, Step, same, stepping
from hetmem.ops._fold import Launch, Term, fold, itself, launch_for
from hetmem.ops._views import DType

_MOST_KNOWN = 256


class _Known(NamedTuple):
    launch: Launch
    totals: tuple[Shape, DType, Any, bytes]
    """Their shape, their dtype, and what they start as."""
    last: tuple[Any, Any, DType] | None
    """If the totals are not the result: the function that makes it, its argument, and its dtype."""


_known: dict[object, _Known] = {}


def _key(name: str, a: Buffer, axis: int | None, queue: Queue) -> object:
    operand = a.__hetmem__
    return name, operand.kind, operand.shape, operand.strides, axis, queue.__hetmem__.engines


def again(name: str, a: Any, axis: Any, out: Any, queue: Any) -> Any:
    """The result of a call like one that `reduce` has seen, or else None."""
    if type(a) is not Buffer or out is not None or not (axis is None or type(axis) is int):
        return None
    queue = default_queue() if queue is None else queue
    known = _known.get(_key(name, a, axis, queue)) if isinstance(queue, Queue) else None
    if known is None:
        return None
    (nest, kernel, of_x, of_totals, _), (shape, dtype, fill, element), last = known
    if len(nest.loops) > 1 and whole.streamable(nest, a.dtype.itemsize, queue) is not nest:
        return None
    totals = new_result(queue, shape, dtype)
    if not spares.refill(totals.__hetmem__, element):
        queue.fill(totals, fill)
    queue.parallel_for(nest.lengths, kernel, of_x.of(a), of_totals.of(totals))
    if last is None:
        return totals
    function, other, dtype = last
    return function(totals, other, out=whole.new_buffer(queue, shape, dtype, None), queue=queue)


def reduce(
    call: Call,
    given: tuple[Any, Any, Any],
    x: Any,
    axes: Shape,
    start: tuple[DType, Any],
    combine: Any,
    term: Term = itself,
    *,
    positions: bool = False,
    step: Step = same,
    other: Any = 0,
) -> Any:
    """`fold` into totals that `start` with a dtype and a value, and `finish` with those.

    `given` has the call's own array, axis and out.
    """
    totals = call.target(*start) if step is same else call.totals(*start)
    fold(call, x, axes, totals, combine, term, positions=positions)
    result = call.finish(totals, step, other)
    a, axis, out = given
    simple = type(a) is Buffer and out is None and (axis is None or type(axis) is int)
    if simple and not call.is_graph and a.size and totals.__hetmem__.order == "C":
        launch = launch_for(x, axes, totals, combine, term, positions, False)
        if launch.reduce is not None and not launch.steps:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            last = None if result is totals else (stepping(step, result.dtype), other, result.dtype)
            first = totals.shape, *start, element_bytes(*start)
            _known[_key(call.name, a, axis, call.queue)] = _Known(launch, first, last)
    return result
