"""Short arrays as values: making a `Vector`, and NumPy's elementwise rules for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, choices, limits, promotion, views
from hetmem._kernel.frontend.builder import Builder, Shape, int64
from hetmem._kernel.frontend.values import (
    Either,
    Number,
    Value,
    Vector,
    View,
    describe,
    is_sequence,
)
from hetmem._kernel.interrupts import raise_if_interrupt


def is_array(value: Value) -> bool:
    """Whether NumPy would take it for an array with at least one axis."""
    if isinstance(value, Either):
        return any(map(is_array, value.options))
    if isinstance(value, View):
        return value.ndim > 0
    return isinstance(value, Vector) or is_sequence(value)


def check_size(builder: Builder, shape: Sequence[int], what: str) -> None:
    if not 0 < math.prod(shape) <= limits.VECTOR_ITEMS or min(shape, default=0) < 0:
        raise builder.error(
            f"{what} has {math.prod(shape):,} items, and arithmetic on whole arrays takes 1 to "
            f"{limits.VECTOR_ITEMS}. Name one element, as in x[i], or write a loop; for scratch "
            "space use hm.private."
        )


def make(builder: Builder, items: Sequence[Number], shape: Shape) -> Vector:
    """The items, computed now, in their common dtype."""
    dtype = promotion.common(builder, [Number(builder.cast(item)) for item in items]).dtype
    kept = (builder.hold(Number(builder.cast(item, dtype), cast=True)) for item in items)
    return Vector(tuple(kept), shape)


def of(builder: Builder, value: Value, expected: Shape = ()) -> Vector:
    """`np.array(value)`. `expected` is the shape to assume where a slice's is not known."""
    found = choices.each(builder, value, lambda option: _of(builder, option, expected))
    if not isinstance(found, Vector):
        raise builder.error(
            f"{describe(found)} has no one shape. Choose between like arrays, and start a sum "
            "from np.zeros(3)."
        )
    return found


def _of(builder: Builder, value: Value, expected: Shape) -> Vector:
    if isinstance(value, Vector):
        return value
    if isinstance(value, View) and value.ndim:
        guesses = [*(None,) * value.ndim, *expected][-value.ndim :]
        lengths = [views.fixed_length(builder, value, *guess) for guess in enumerate(guesses)]
        shape = tuple(length for length in lengths if length is not None)
        if len(shape) < value.ndim:
            raise builder.error(
                f"the length of this slice of `{value.array.label}` varies, so it takes no "
                "arithmetic as a whole. Write x[k : k + 3] with a constant, or a loop."
            )
        check_size(builder, shape, describe(value))
        places = (views.at(builder, value, tuple(map(int64, at))) for at in np.ndindex(shape))
        return make(builder, [access.number(builder, place) for place in places], shape)
    if not (isinstance(value, tuple) and is_sequence(value)):
        return make(builder, [access.number(builder, value)], ())
    check_size(builder, [len(value)], describe(value))
    rows = [of(builder, item) for item in value]
    if len({row.shape for row in rows}) > 1:
        raise builder.error("the items of this tuple have different shapes. Make them alike.")
    shape = (len(rows), *rows[0].shape)
    check_size(builder, shape, describe(value))
    return make(builder, [item for row in rows for item in row.items], shape)


def all_of(builder: Builder, values: Sequence[Value]) -> list[Vector]:
    """A slice of unknown length is taken to be as long as the other arrays."""

    def unknown(k: int) -> bool:
        value = values[k]
        return isinstance(value, View) and views.has_unknown_slice(value)

    made: dict[int, Vector] = {}
    for k in sorted(range(len(values)), key=unknown):
        expected = max((vector.shape for vector in made.values()), key=math.prod, default=())
        made[k] = of(builder, values[k], expected if math.prod(expected) > 1 else ())
    return [made[k] for k in range(len(values))]


def positions(vector: Vector) -> np.ndarray[Any, Any]:
    """An array of its shape that says where each item is, for NumPy to index and broadcast."""
    return np.arange(len(vector.items)).reshape(vector.shape)


def taken(vector: Vector, where: Any) -> Vector | Number:
    items = tuple(vector.items[k] for k in np.ravel(where))
    return Vector(items, np.shape(where), vector.owners) if np.ndim(where) else items[0]


def broadcast(builder: Builder, vector: Vector, shape: Shape) -> tuple[Number, ...]:
    extra = max(len(vector.shape) - len(shape), 0)
    try:
        where = np.broadcast_to(positions(vector), (1,) * extra + shape)
    except ValueError as error:
        raise_if_interrupt(error)
        raise builder.error(
            f"the shape {vector.shape} cannot be broadcast to {shape}. Make the lengths match."
        ) from None
    return tuple(vector.items[k] for k in where.flat)


def elementwise(builder: Builder, function: Callable[..., Value], args: Sequence[Value]) -> Value:
    """A function of numbers, applied as a ufunc is to any arrays among its arguments."""
    args = [access.operand(builder, arg) for arg in args]
    for k, arg in enumerate(args):
        if isinstance(arg, Either) and not all(map(is_array, choices.alternatives(arg))):
            return _for_each_option(builder, function, args, k)
    arrays = [k for k, arg in enumerate(args) if is_array(arg)]
    if not arrays:
        return function(*args)
    args = [arg if is_array(arg) else choices.held(builder, arg, copy=False) for arg in args]
    made = all_of(builder, [args[k] for k in arrays])
    rank = max(len(vector.shape) for vector in made)
    padded = ((1,) * (rank - len(vector.shape)) + vector.shape for vector in made)
    shape = tuple(map(max, zip(*padded, strict=True)))
    check_size(builder, shape, "the result")
    columns = {k: broadcast(builder, v, shape) for k, v in zip(arrays, made, strict=True)}
    results = []
    for at in range(math.prod(shape)):
        builder.count()
        results.append(
            function(*(columns[k][at] if k in columns else a for k, a in enumerate(args)))
        )

    def gathered(items: Sequence[Value]) -> Vector:
        return make(builder, [access.number(builder, item) for item in items], shape)

    if isinstance(results[0], tuple):
        return tuple(map(gathered, zip(*results, strict=True)))
    return gathered(results)


def _for_each_option(
    builder: Builder, function: Callable[..., Value], args: Sequence[Value], k: int
) -> Value:
    """For a sum that starts as 0, and is then an array or a duration."""
    kept = [choices.held(builder, arg, copy=False) for arg in args]
    return choices.each(
        builder,
        args[k],
        lambda one: elementwise(builder, function, [*kept[:k], one, *kept[k + 1 :]]),
    )


def converted(builder: Builder, vector: Vector, dtype: ir.DType) -> Vector:
    items = [Number(builder.cast(item, dtype)) for item in vector.items]
    return make(builder, items, vector.shape)
