"""Values that depend on the path taken: conditionals, tables, and `Either`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import promotion, times
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Number,
    Time,
    Value,
    Vector,
    View,
    form,
    kind_of,
    like,
    numbers_in,
    rebuild,
    with_numbers,
)


def held(builder: Builder, value: Value, label: str = "", copy: bool = True) -> Value:
    """The value with every number in it computed now. With `copy`, variables are copied too."""
    keep = builder.hold if copy else builder.share

    def each(number: Number) -> Number:
        builder.count()
        return keep(number, label)

    kept: Value = rebuild(value, each)
    return kept


def are_alike(a: Value, b: Value) -> bool:
    """Whether one value, with no `Either` at its top, can stand for both."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and kind_of(a) == kind_of(b)
    if isinstance(a, Time) and isinstance(b, Time):
        return a.dtype.kind == b.dtype.kind and common_unit(a, b) is not None
    return not isinstance(a, Either) and form(a) == form(b)


def common_unit(a: Time, b: Time) -> ir.DType | None:
    exact = (each for each in (a.dtype, b.dtype) if np.can_cast(a.dtype, each))
    return next((each for each in exact if np.can_cast(b.dtype, each)), None)


def branch(
    builder: Builder,
    condition: ir.Expression,
    then: Callable[[], Value],
    otherwise: Callable[[], Value],
) -> Value:
    """One of two values, of which only the chosen one is evaluated."""
    if isinstance(condition, ir.Constant):
        return then() if condition.value else otherwise()
    with builder.collect() as first:
        a = then()
    with builder.collect() as second:
        b = otherwise()
    pairs: list[tuple[ir.Variable, ir.Expression, ir.Expression]] = []

    def on_each_side(x: Value, y: Value, make: Callable[[Value], Value]) -> tuple[Value, Value]:
        with builder.collect(first):
            x = make(x)
        with builder.collect(second):
            return x, make(y)

    def merge_numbers(x: Number, y: Number) -> Number:
        dtype, strength = promotion.meet(builder, [x, y])
        with builder.collect(first):
            chosen = builder.cast(x, dtype)
        with builder.collect(second):
            pairs.append((builder.variable(dtype), chosen, builder.cast(y, dtype)))
        merged = Number(pairs[-1][0], "strong" if strength == "strong" else "varying")
        return promotion.keeping_casts(merged, (x, y))

    def merge(x: Value, y: Value) -> Value:
        if not are_alike(x, y):
            options = on_each_side(x, y, lambda side: held(builder, side, copy=False))
            return Either(merge_numbers(int64(0), int64(1)), options)
        if isinstance(x, tuple) and isinstance(y, tuple):
            return like(x, map(merge, x, y))
        if isinstance(x, Time) and isinstance(y, Time) and (unit := common_unit(x, y)):
            x, y = on_each_side(x, y, lambda side: times.convert(builder, side, unit))  # type: ignore[arg-type]
        merged: Value = with_numbers(x, map(merge_numbers, numbers_in(x), numbers_in(y)))
        if isinstance(merged, Vector) and isinstance(y, Vector):
            return Vector(merged.items, merged.shape, merged.owners | y.owners)
        return merged

    result = merge(a, b)
    if isinstance(result, Number) and not first and not second:
        _, x, y = pairs[0]
        return Number(ir.Select(condition, x, y, result.dtype), result.strength, result.cast)
    for variable, x, y in pairs:
        first.append(ir.Assign(variable, x))
        second.append(ir.Assign(variable, y))
        builder.sources[variable] = [x, y]
    if first or second:
        builder.emit(ir.If(condition, tuple(first), tuple(second)))
    return result


def pick(builder: Builder, position: Number, options: Sequence[Value]) -> Value:
    """`options[position]`, for an int64 position that is in range and not negative."""
    return _search(builder, builder.share(position), 0, len(options), options.__getitem__)


def _search(
    builder: Builder, position: Number, start: int, stop: int, option: Callable[[int], Value]
) -> Value:
    if stop - start == 1:
        return option(start)
    middle = (start + stop) // 2
    return branch(
        builder,
        builder.operation("less", position.node, int64(middle).node),
        lambda: _search(builder, position, start, middle, option),
        lambda: _search(builder, position, middle, stop, option),
    )


def is_option(builder: Builder, either: Either, position: int) -> ir.Expression:
    return builder.operation("equal", either.selector.node, int64(position).node)


def each(builder: Builder, value: Value, use: Callable[[Value], Value]) -> Value:
    """`use(value)`. For an `Either`, that is done to whichever it is. None is then a fault."""
    if not isinstance(value, Either):
        return use(value)
    options = [option for option in value.options if option != NONE] or [NONE]
    if NONE in value.options:
        builder.fail_if(is_none(builder, value), "uses a value that is None. Test it with `is`.")

    def option(position: int) -> Value:
        return options[0] if value.options[position] == NONE else value.options[position]

    if len(options) == 1:
        return each(builder, options[0], use)
    return _search(
        builder, value.selector, 0, len(value.options), lambda k: each(builder, option(k), use)
    )


def spread(builder: Builder, either: Either, use: Callable[[Value], Value]) -> Value:
    """As `each`, for a use that gives a part of an array. Each option keeps its own subscripts."""
    if NONE in either.options:
        return each(builder, either, use)
    results = []
    for position, option in enumerate(either.options):
        with builder.collect() as statements:
            results.append(use(option))
        if statements:
            builder.emit(ir.If(is_option(builder, either, position), tuple(statements), ()))
    if any(isinstance(result, View) for result in results):
        return Either(either.selector, tuple(results))
    return pick(builder, either.selector, results)


def alternatives(value: Value) -> list[Value]:
    """All that a value can be, with no `Either` at the top."""
    if not isinstance(value, Either):
        return [value]
    return [inner for option in value.options for inner in alternatives(option)]


def present(builder: Builder, value: Value) -> Value:
    """The value, where it must not be None."""
    if isinstance(value, Either) and NONE in alternatives(value):
        return each(builder, value, lambda option: option)
    return value


def is_none(builder: Builder, value: Value) -> ir.Expression:
    if not isinstance(value, Either):
        return ir.Constant(value == NONE, ir.BOOL)
    tests = [Number(is_none(builder, option)) for option in value.options]
    found = pick(builder, value.selector, tests)
    assert isinstance(found, Number)
    return found.node
