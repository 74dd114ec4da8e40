"""`image.sample`: the pixels round a point, and their weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, calls, choices, views
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import (
    Either,
    Number,
    Static,
    Value,
    View,
    describe,
    kind_of,
    like,
)

_INT32: ir.DType = np.dtype("int32")


class _Tap(NamedTuple):
    """One row or column that goes into a sample."""

    position: Term
    """An int64 within the axis, whatever the coordinate."""
    inside: Term
    """A bool. If it is false, the pixel counts as 0."""


class _Axis(NamedTuple):
    taps: tuple[_Tap, ...]
    fraction: Term
    """How far the point is from the first of its two neighbours, or NaN if it is nowhere."""


def _axis(x: Term, length: Term, linear: bool, address: str) -> _Axis:
    """An image's sides are short enough that a float32 holds them, and twice them, exactly."""
    builder, n = x.builder, length.to(_INT32)
    period = n * 2 if address == "mirror" else n
    if address == "clamp":
        x = x("maximum", 0)("minimum", (n - 1).to(x.node.dtype))
    elif address == "zero":
        x = x("maximum", -1)("minimum", n.to(x.node.dtype))
    whole = x("floor")
    fraction = x - whole
    if address in ("wrap", "mirror"):
        # The remainder is exact for any float, but slow, so points near the image go without.
        size = period.to(x.node.dtype)
        far = builder.operation("fmod", whole.node, size.node)
        whole = (abs(whole) < size).choose(whole, Term(builder, far))
    first = whole.to(_INT32)
    if address in ("wrap", "mirror"):
        first = (first < 0).choose(first + period, first)

    def tap(k: Term) -> _Tap:
        inside = Term(builder, ir.Constant(True, ir.BOOL))
        if address == "zero":
            inside = (k >= 0) & (k < n)
        elif address != "clamp":
            k = (k < period).choose(k, 0)
            k = k("minimum", period - 1 - k) if address == "mirror" else k
        # The analysis sees from this that the subscript needs no check.
        return _Tap(k.to(ir.INT64)("minimum", length - 1)("maximum", 0), inside)

    if linear:
        return _Axis((tap(first), tap(first + 1)), fraction.to(ir.FLOAT32))
    later = fraction >= 0.5
    if address == "mirror":  # as in SciPy, a tie goes to the higher index of the image itself
        later = (first < n).choose(later, fraction > 0.5)
    return _Axis((tap(first + later.to(_INT32)),), fraction.to(ir.FLOAT32))


def _blend(axis: _Axis, values: list[Term]) -> Term:
    t = axis.fraction
    if len(values) == 1:
        return t("isnan").choose(t, values[0])
    return values[0] * (t.like(1) - t) + values[1] * t


def _coordinate(builder: Builder, value: Value) -> Term:
    """It keeps its own precision, since a float32 is coarse far from 0."""
    number = calls.as_real(builder, value)
    return Term.of(builder, number, builder.available(np.result_type(number.dtype, ir.FLOAT32)))


def _sample(builder: Builder, image: Value, row: Term, column: Term) -> Value:
    if not (isinstance(image, tuple) and kind_of(image)[0] == "image"):
        raise builder.error(
            f"{describe(image)} has no .sample(). Pass hm.Image(array) as the argument."
        )
    for k, part in enumerate(image):
        if isinstance(part, Either):  # it is one of several images

            def with_part(option: Value, k: int = k) -> Value:
                one = like(image, (*image[:k], option, *image[k + 1 :]))
                return _sample(builder, one, row, column)

            return choices.each(builder, part, with_part)
    data, *settings = image
    assert isinstance(data, View)
    filter, address, precision = (str(s.value) for s in settings if isinstance(s, Static))
    if data.dtype.kind not in "biuf":
        raise builder.error(f"an image holds real numbers, and this one is {data.dtype}.")
    builder.sampled.setdefault(data.array, builder.line)
    if precision == "exact" or filter == "nearest":
        channels = _channels(data, row, column, filter == "linear", address)
    else:
        with builder.collect() as body:
            exact = _channels(data, row, column, True, address)
            results = tuple(builder.variable(ir.FLOAT32, "sample") for _ in exact)
            for result, value in zip(results, exact, strict=True):
                builder.emit(ir.Assign(result, value.node))
        name = builder.name("sample")
        builder.emit(ir.Sample(name, tuple(body), data.array, row.node, column.node, results))
        channels = tuple(map(Number, results))
    return channels[0] if data.ndim == 2 else channels


def _channels(
    data: View, row: Term, column: Term, linear: bool, address: str
) -> tuple[Number, ...]:
    builder, shape = row.builder, views.shape(data)
    rows, columns = (
        _axis(x, Term.of(builder, length), linear, address)
        for x, length in zip((row, column), shape, strict=False)
    )

    def pixel(r: _Tap, c: _Tap, *channel: Number) -> Term:
        at = Number(r.position.node), Number(c.position.node), *channel
        value = Term.of(builder, access.number(builder, views.at(builder, data, at)), ir.FLOAT32)
        return (r.inside & c.inside).choose(value, 0)

    def blended(*channel: Number) -> Number:
        lines = [_blend(columns, [pixel(r, c, *channel) for c in columns.taps]) for r in rows.taps]
        return Number(_blend(rows, lines).node)

    if data.ndim == 2:
        return (blended(),)
    return tuple(blended(int64(k)) for k in range(builder.known(shape[2]) or 0))


def sample(builder: Builder, image: Value, /, row: Value, column: Value) -> Value:
    y, x = _coordinate(builder, row), _coordinate(builder, column)
    return choices.each(builder, image, lambda each: _sample(builder, each, y, x))


def refuse_writes(builder: Builder) -> None:
    """Call at the end. An image's own array can be written only as another argument."""
    for node in ir.walk(*builder.statements) if builder.sampled else ():
        if isinstance(node, ir.Store | ir.Atomic) and node.element.array in builder.sampled:
            builder.line = node.element.line
            raise builder.error(
                "this writes the array of an image, which other work-items sample at line "
                f"{builder.sampled[node.element.array].number}. Write to another array, or make "
                "the image from a copy."
            )
