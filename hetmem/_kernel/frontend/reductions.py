"""The functions that take a whole array: sums, extremes, and products of vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, choices, limits, promotion, subscripts, vectors, views
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.values import Either, Number, Value, Vector, View, describe

Combine = Callable[[Number, Number], Number]


def _needs_loops(value: Value) -> bool:
    if not isinstance(value, View):
        return False
    lengths = [length.constant for length in views.shape(value)]
    return None in lengths or not 0 < np.prod(lengths) <= limits.VECTOR_ITEMS  # type: ignore[arg-type]


def fold(
    builder: Builder,
    arrays: Sequence[Value],
    term: Callable[..., Number],
    combine: Combine,
    start: Number | None,
) -> Number:
    """Combine a term for each element of like arrays, in C order, from `start` or the first."""
    arrays = [access.operand(builder, array) for array in arrays]
    for k, array in enumerate(arrays):
        if isinstance(array, Either):
            rest = choices.held(builder, tuple(arrays), copy=False)
            assert isinstance(rest, tuple)

            def with_option(option: Value, k: int = k, rest: tuple[Value, ...] = rest) -> Value:
                return fold(builder, [*rest[:k], option, *rest[k + 1 :]], term, combine, start)

            return access.number(builder, choices.each(builder, array, with_option))
    if all(map(_needs_loops, arrays)):
        return _fold_by_loops(builder, arrays, term, combine, start)  # type: ignore[arg-type]
    made = vectors.all_of(builder, arrays)
    if len({vector.shape for vector in made}) > 1:
        shapes = " and ".join(str(vector.shape) for vector in made)
        raise builder.error(f"the shapes {shapes} do not match. Make the lengths the same.")
    total = start
    for items in zip(*(vector.items for vector in made), strict=True):
        value = builder.share(term(*items))
        total = value if total is None else builder.share(combine(total, value))
    assert total is not None
    return total


def _fold_by_loops(
    builder: Builder,
    arrays: Sequence[View],
    term: Callable[..., Number],
    combine: Combine,
    start: Number | None,
) -> Number:
    arrays, label = choices.held(builder, tuple(arrays)), arrays[0].array.label  # type: ignore[assignment]
    lengths = views.shape(arrays[0])
    for other in arrays[1:]:
        differ = builder.operation("not_equal", lengths[0].node, views.shape(other)[0].node)
        message = f" items of `{label}` with ", views.shape(other)[0], ". Make the lengths match."
        builder.fail_if(differ, "pairs ", lengths[0], *message, bounds=True)

    def term_at(at: tuple[Number, ...]) -> Number:
        return term(*(access.number(builder, views.at(builder, array, at)) for array in arrays))

    origin = (int64(0),) * len(lengths)
    if start is None:
        for length in lengths:
            empty = builder.operation("equal", length.node, int64(0).node)
            builder.fail_if(empty, f"takes the least or greatest of no items of `{label}`.")
        start = term_at(origin)
    with builder.collect():
        dtype = combine(start, term_at(origin)).dtype
    total = builder.variable(dtype, "total")
    builder.emit(ir.Assign(total, builder.cast(start, dtype)))

    def visit(at: tuple[Number, ...]) -> None:
        if len(at) == len(lengths):
            builder.emit(ir.Assign(total, builder.cast(combine(Number(total), term_at(at)), dtype)))
            return
        with builder.loop(lengths[len(at)]) as k:
            visit((*at, k))

    visit(())
    return Number(total)


def _by(builder: Builder, name: str) -> Combine:
    return functools.partial(promotion.ufunc, builder, name)


def _same(item: Number) -> Number:
    return item


def _as(builder: Builder, item: Number, dtype: ir.DType) -> Number:
    return Number(builder.cast(item, builder.available(dtype)))


def _accumulate(
    builder: Builder,
    name: str,
    arrays: Sequence[Value],
    widen: Callable[[ir.DType], ir.DType],
    term: Callable[..., Number] = _same,
) -> Number:
    """A sum or a product. As in NumPy, float16 is accumulated in float32."""
    dtypes = []

    def wide(*items: Number) -> Number:
        dtypes.append(widen(np.result_type(*(item.dtype for item in items))))
        dtype = ir.FLOAT32 if dtypes[0] == ir.FLOAT16 else dtypes[0]
        return term(*(_as(builder, item, dtype) for item in items))

    total = fold(builder, arrays, wide, _by(builder, name), builder.literal(name == "multiply"))
    return _as(builder, total, ir.FLOAT16) if dtypes[0] == ir.FLOAT16 else total


def _at_least_64(dtype: ir.DType) -> ir.DType:
    return {"b": ir.INT64, "i": ir.INT64, "u": ir.UINT64}.get(dtype.kind, dtype)


def _inexact(dtype: ir.DType) -> ir.DType:
    return dtype if dtype.kind in "fc" else ir.FLOAT64


def total(name: str, builder: Builder, a: Value, /) -> Number:
    """`np.sum` and `np.prod`."""
    return _accumulate(builder, name, [a], _at_least_64)


def mean(builder: Builder, a: Value, /) -> Number:
    a = choices.held(builder, a, copy=False)
    size = subscripts.attribute(
        builder, vectors.of(builder, a) if isinstance(a, tuple) else a, "size"
    )
    summed = _accumulate(builder, "add", [a], _inexact)
    return promotion.ufunc(builder, "divide", summed, access.number(builder, size))


def extreme(name: str, builder: Builder, a: Value, /) -> Number:
    """`np.min` and `np.max`."""
    return fold(builder, [a], _same, _by(builder, name), None)


def holds_for(name: str, builder: Builder, a: Value, /) -> Number:
    """`any` and `all`."""
    combine = _by(builder, "bitwise_and" if name == "all" else "bitwise_or")
    start = Number(ir.Constant(name == "all", ir.BOOL))
    return fold(builder, [a], lambda item: Number(builder.truth(item)), combine, start)


def along(builder: Builder, a: Value, combine: Combine, start: Number | None) -> Number:
    """Python's own `sum`, `min` and `max`, which go through the items of one axis."""
    a = access.operand(builder, a)
    if isinstance(a, tuple) and (a or start is not None):
        items = [access.number(builder, item) for item in a]
        return functools.reduce(
            lambda x, y: builder.share(combine(x, y)), items if start is None else [start, *items]
        )
    if len(subscripts.shape(builder, a)) != 1 or a == ():
        raise builder.error(
            f"sum(), min() and max() take numbers or a 1-d array, not {describe(a)}. "
            "For more axes, use NumPy's function."
        )
    return fold(builder, [a], _same, combine, start)


def dot(builder: Builder, a: Value, b: Value, /) -> Value:
    """Of vectors and small matrices."""
    ranks = [_rank(builder, side) for side in (a, b)]
    if ranks == [1, 1]:
        return _accumulate(builder, "add", [a, b], lambda dtype: dtype, _by(builder, "multiply"))
    if not set(ranks) <= {1, 2}:
        raise builder.error(
            f"a product takes 1-d and 2-d arrays, not {describe(a)} and {describe(b)}. "
            "Use * for numbers."
        )
    left, right = vectors.of(builder, a), vectors.of(builder, b)
    rows = np.atleast_2d(vectors.positions(left))
    columns = np.atleast_2d(vectors.positions(right).T)
    shape = left.shape[:-1] + right.shape[1:]
    vectors.check_size(builder, shape, "this product")
    items = (
        dot(builder, vectors.taken(left, row), vectors.taken(right, column))
        for row in rows
        for column in columns
    )
    return vectors.make(builder, [access.number(builder, item) for item in items], shape)


def _rank(builder: Builder, value: Value) -> int:
    if isinstance(value, tuple) and value:
        return 1 + _rank(builder, value[0])
    return len(subscripts.shape(builder, value))


def norm(builder: Builder, x: Value, /) -> Number:
    def square(item: Number) -> Number:
        item = builder.share(item)
        parts = [access.part(builder, item, name) for name in ("real", "imag")]
        squares = [promotion.ufunc(builder, "square", part) for part in parts]
        return promotion.ufunc(builder, "add", *squares) if item.dtype.kind == "c" else squares[0]

    return promotion.ufunc(builder, "sqrt", _accumulate(builder, "add", [x], _inexact, square))


def cross(builder: Builder, a: Value, b: Value, /) -> Vector:
    u, v = (vectors.of(builder, side, (3,)) for side in (a, b))
    if u.shape != (3,) or v.shape != (3,):
        raise builder.error(
            f"np.cross takes two vectors of 3, not the shapes {u.shape} and {v.shape}. "
            "For the plane, write a[0] * b[1] - a[1] * b[0]."
        )
    times, minus = _by(builder, "multiply"), _by(builder, "subtract")
    items = [
        minus(times(u.items[j], v.items[k]), times(u.items[k], v.items[j]))
        for j, k in ((1, 2), (2, 0), (0, 1))
    ]
    return vectors.make(builder, items, (3,))
