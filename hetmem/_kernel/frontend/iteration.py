"""What a `for` loop can go through: ranges, tuples, arrays, `enumerate`, `zip` and `reversed`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, choices, limits, promotion, subscripts, vectors, views
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import Either, Number, Value, Vector, View, describe

_FALSE = ir.Constant(False, ir.BOOL)


class Range(NamedTuple):
    start: Number
    stop: Number
    step: Number


class Items(NamedTuple):
    length: Number
    at: Callable[[Number], Value]
    """The item at a position that is in range. Call it where the loop reaches that item."""
    most: int | None = None
    """If the loop is to be written out, since its items may differ in type: how many times."""


def range_of(builder: Builder, args: Sequence[Value]) -> Range:
    if not 1 <= len(args) <= 3:
        raise builder.error("range() takes 1 to 3 integers. Write `for k in range(n):`.")
    given = [*[builder.literal(0)] * (len(args) == 1), *args, builder.literal(1)][:3]
    found = Range(*(access.integer(builder, bound, "a range's bound") for bound in given))
    if found.step.constant == 0:
        raise builder.error("a range's step cannot be 0. Use `while` for an endless loop.")
    return found


def _terms(builder: Builder, bounds: Range) -> list[Term]:
    return [Term(builder, builder.hold(bound).node) for bound in bounds]


def within(builder: Builder, bounds: Range, item: Value) -> ir.Expression:
    """`item in range(...)`."""
    k = Term.of(builder, access.integer(builder, item, "what is looked for in a range"))
    start, stop, step = _terms(builder, bounds)
    inside = (step > 0).choose((k >= start) & (k < stop), (start >= k) & (k > stop) & (step < 0))
    return (inside if bounds.step.constant == 1 else inside & ((k - start) % step).equals(0)).node


def items_of(builder: Builder, source: Value | Range | Items) -> Items:
    if isinstance(source, Items):
        return source
    if isinstance(source, Range):
        start, stop, step = _terms(builder, source)
        length = Number(views.count(start, stop, step).node, "varying")
        return Items(length, lambda k: Number((start + Term.of(builder, k) * step).node, "varying"))
    value = choices.held(builder, choices.present(builder, source))
    if not vectors.is_array(value):
        raise builder.error(
            f"{describe(value)} cannot be looped over. Write `for k in range(n):`, or loop over "
            "a tuple or an array."
        )
    length = subscripts.shape(builder, value)[0]
    most = length.constant if isinstance(value, tuple | Vector) else None
    assert most is None or isinstance(most, int)
    return Items(length, lambda k: access.load(builder, _row(builder, value, k)), most)


def _row(builder: Builder, value: Value, k: Number) -> Value:
    if isinstance(value, Either):
        return choices.spread(builder, value, lambda option: _row(builder, option, k))
    if isinstance(value, View):
        return views.at(builder, value, (k,))
    return subscripts.place(builder, value, k)


def enumerated(builder: Builder, items: Items, start: Value | None = None) -> Items:
    first = builder.literal(0) if start is None else builder.hold(access.number(builder, start))
    access.integer(builder, first, "the start of enumerate()")
    return items._replace(at=lambda k: (_count(builder, first, k), items.at(k)))


def _count(builder: Builder, first: Number, k: Number) -> Number:
    if first.constant == 0 and k.constant is None:
        return k
    start = first if first.is_python else Number(builder.cast(first, ir.INT64), "varying")
    return promotion.operate(builder, "add", start, k)


def zipped(builder: Builder, parts: Sequence[Items], strict: ir.Expression = _FALSE) -> Items:
    if not parts:
        return Items(int64(0), lambda _: (), 0)
    lengths = [Term.of(builder, part.length, ir.INT64) for part in parts]
    for other in lengths[1:]:
        builder.fail_if(
            Term(builder, strict).choose(lengths[0]("not_equal", other), False).node,
            "zips ",
            Number(lengths[0].node),
            " items with ",
            Number(other.node),
            ", and strict=True. Make the lengths match.",
        )
    least = functools.reduce(lambda a, b: a("minimum", b), lengths)
    most = min((part.most for part in parts if part.most is not None), default=None)
    return Items(Number(least.node, "varying"), lambda k: tuple(p.at(k) for p in parts), most)


def backwards(builder: Builder, items: Items) -> Items:
    last = Term.of(builder, items.length, ir.INT64) - 1
    return items._replace(
        at=lambda k: items.at(Number((last - Term.of(builder, k)).node, "varying"))
    )


def written_out(builder: Builder, items: Items, what: str) -> Iterator[Value]:
    """Each item in turn, of something short whose length is then compiled in."""
    length = builder.known(items.length)
    if length is None or length > limits.VECTOR_ITEMS:
        raise builder.error(
            f"{what} takes at most {limits.VECTOR_ITEMS} items, and their number must be known "
            "when compiling. Write a `for` loop."
        )
    return (choices.held(builder, items.at(builder.literal(k))) for k in range(length))


def unpack(builder: Builder, value: Value, count: int) -> tuple[Value, ...]:
    """The right-hand side of `a, b, c = value`."""
    value = choices.present(builder, value)
    if isinstance(value, Either):
        found = choices.each(builder, value, lambda option: unpack(builder, option, count))
        assert isinstance(found, tuple)
        return found
    length = None
    if isinstance(value, View) and value.ndim:
        length = views.fixed_length(builder, value, 0, count)
    elif isinstance(value, View) and len(value.dtype.names or ()) == count:
        fields = [views.field(builder, value, name) for name in value.dtype.names or ()]
        return tuple(choices.held(builder, access.load(builder, field)) for field in fields)
    elif vectors.is_array(value):
        length = subscripts.shape(builder, value)[0].constant  # type: ignore[assignment]
    if length != count:
        hint = f"It has {length} items" if isinstance(value, View) and length else None
        raise builder.error(
            f"{describe(value)} cannot be unpacked into {count} name(s). "
            f"{hint or f'The extent has {builder.rank} dimension(s)'}; make the two sides match."
        )
    if isinstance(value, tuple):
        return value
    rows = (access.load(builder, _row(builder, value, int64(k))) for k in range(count))
    return tuple(choices.held(builder, row) for row in rows)
