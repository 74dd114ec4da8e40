"""Python's operators, for every sort of value."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, choices, limits, promotion, reductions, times, vectors
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Number,
    Static,
    Time,
    Value,
    describe,
    is_sequence,
)
from hetmem._kernel.interrupts import raise_if_interrupt

_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")


def flag(node: ir.Expression) -> Number:
    """A Python bool."""
    return Number(node, "weak" if isinstance(node, ir.Constant) else "varying")


def on_scalars(
    rule: Callable[..., Number], builder: Builder, name: str, *operands: Value
) -> Number | Time:
    """A rule for numbers, unless a date or a duration is among the operands."""
    given = [v if isinstance(v, Time) else access.number(builder, v) for v in operands]
    numbers = [each for each in given if isinstance(each, Number)]
    if len(numbers) < len(given):
        return times.operate(builder, name, *given)
    return promotion.keeping_casts(rule(builder, name, *numbers), numbers)


def operate(builder: Builder, name: str, *operands: Value) -> Value:
    if name == "matmul":
        return reductions.dot(builder, *operands)
    if len(operands) == 2 and (found := _as_python_does(builder, name, *operands)) is not None:
        return found
    scalar = functools.partial(on_scalars, promotion.operate, builder, name)
    return vectors.elementwise(builder, scalar, operands)


def checked_tuple(builder: Builder, items: tuple[Value, ...]) -> tuple[Value, ...]:
    if _size(items) > limits.TUPLE_ITEMS:
        raise builder.error(f"a tuple holds at most {limits.TUPLE_ITEMS} items. Pass an array.")
    return items


def _size(value: Value) -> int:
    return sum(1 + _size(item) for item in value) if isinstance(value, tuple) else 0


def _as_python_does(builder: Builder, name: str, a: Value, b: Value) -> Value | None:
    """Where Python gives an operator on tuples, strings or None a meaning, that is the meaning."""
    if name in ("equal", "not_equal") and (isinstance(a, Static) or isinstance(b, Static)):
        same = choices.is_none(builder, b if a == NONE else a) if NONE in (a, b) else None
        same = same or ir.Constant(_are_equal(builder, a, b), ir.BOOL)
        return flag(same if name == "equal" else builder.operation("invert", same))
    if isinstance(a, tuple) and isinstance(b, tuple) and is_sequence(a) and is_sequence(b):
        if name == "add":
            return checked_tuple(builder, (*a, *b))
        if name in ("equal", "not_equal", *_ORDERINGS):
            a, b = choices.held(builder, (a, b), copy=False)  # type: ignore[misc]
            return flag(_compare_tuples(builder, name, a, b))  # type: ignore[arg-type]
    items, count = (a, b) if isinstance(a, tuple) else (b, a)
    repeats = isinstance(count, Number) and count.dtype.kind in "biu"
    if name == "multiply" and isinstance(items, tuple) and repeats:
        advice = "As in Python, it repeats the tuple; to scale one, write np.array(t) * n."
        times = access.constant_integer(builder, count, "an int that multiplies a tuple", advice)
        return checked_tuple(builder, tuple(items) * min(times, limits.TUPLE_ITEMS + 1))
    return None


def _are_equal(builder: Builder, a: Value, b: Value) -> bool:
    if not (isinstance(a, Static) and isinstance(b, Static)):
        raise builder.error(
            f"{describe(a)} cannot be compared with {describe(b)}. Compare values of one sort."
        )
    if "dtype" not in (a.kind, b.kind):
        return a == b
    try:
        return bool(np.dtype(a.value) == np.dtype(b.value))  # type: ignore[arg-type]
    except (TypeError, ValueError, SyntaxError, Warning) as error:
        raise_if_interrupt(error)
        return False


def _compare_tuples(
    builder: Builder, name: str, a: tuple[Value, ...], b: tuple[Value, ...]
) -> ir.Expression:
    """The first items that differ decide, or else the lengths."""
    result: ir.Expression = ir.Constant(bool(getattr(np, name)(len(a), len(b))), ir.BOOL)
    for x, y in reversed(list(zip(a, b, strict=False))):
        same = access.truth(builder, operate(builder, "equal", x, y))
        decided: ir.Expression = ir.Constant(name == "not_equal", ir.BOOL)
        if name in _ORDERINGS:
            decided = access.truth(builder, operate(builder, name, x, y))
        if isinstance(same, ir.Constant):
            result = result if same.value else decided
        else:
            result = builder.share(Number(ir.Select(same, result, decided, ir.BOOL))).node
    return result


def identical(builder: Builder, a: Value, b: Value) -> ir.Expression:
    """`a is b`."""
    if NONE in (a, b):
        return choices.is_none(builder, b if a == NONE else a)
    if isinstance(a, Static) and isinstance(b, Static):
        return ir.Constant(a == b, ir.BOOL)
    raise builder.error("`is` takes None, as in `x is None`. Compare other values with ==.")


def contains(builder: Builder, container: Value, item: Value) -> ir.Expression:
    """`item in container`."""
    container = choices.present(builder, container)
    item = choices.held(builder, access.load(builder, item), copy=False)
    if isinstance(container, Either):
        found = choices.each(builder, container, lambda c: flag(contains(builder, c, item)))
        return access.truth(builder, found)
    if not vectors.is_array(container):
        raise builder.error(f"`in` takes a tuple, an array or a range, not {describe(container)}.")

    def matches(other: Value) -> Number:
        return Number(access.truth(builder, operate(builder, "equal", item, other)))

    either = functools.partial(promotion.ufunc, builder, "bitwise_or")
    result = Number(ir.Constant(False, ir.BOOL))
    if not isinstance(container, tuple):
        return reductions.fold(builder, [container], matches, either, result).node
    for count, other in enumerate(container, 1):
        result = either(result, matches(other)) if count > 1 else matches(other)
        result = result if count % 8 else builder.share(result)
    return result.node
