"""Subscripts, slices and fields: from an array to a part of it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import Number, Span, View, describe

Bounds = tuple[Number | None, Number | None, Number | None]
"""A slice's start, stop and step, each an int64 if it is given."""


def _number(term: Term) -> Number:
    return Number(term.node, "varying")


def _whole_length(view: View, place: int) -> Number:
    array = view.array
    if place >= array.ndim:
        return int64(view.inner[place - array.ndim][0])
    if array.shape is not None:
        return int64(array.shape[place])
    return Number(ir.Length(array, place), "varying")


def shape(view: View) -> tuple[Number, ...]:
    return tuple(
        span.length if isinstance(span := view.places[place], Span) else _whole_length(view, place)
        for place in view.axes
    )


def from_start(builder: Builder, index: Number, length: Number, what: str) -> Number:
    """A subscript that is checked against a length, and is no longer negative."""
    k, n = Term.of(builder, index), Term.of(builder, length)
    if index.constant is not None and length.constant is not None:
        if not -length.constant.real <= index.constant.real < length.constant.real:
            raise builder.error(f"{what} has no item {index.constant}. Count from 0.")
    else:
        # One test for each end, so that analysis can prove either alone.
        for outside in (k >= n, k + n < 0):
            builder.fail_if(
                outside.node,
                "uses index ",
                _number(k),
                f", which is out of bounds for {what}, of length ",
                _number(n),
                ". Guard the access with `if`.",
                bounds=True,
            )
    return _number((k < 0).choose(k + n, k))


def at(builder: Builder, view: View, indices: tuple[Number, ...]) -> View:
    """The part at these positions of the first axes. Each is in range, and not negative."""
    places = list(view.places)
    for place, index in zip(view.axes, indices, strict=False):
        places[place] = _position(builder, places[place], index)
    return replace(view, places=tuple(places), axes=view.axes[len(indices) :])


def _position(builder: Builder, place: Number | Span | None, index: Number) -> Number:
    if not isinstance(place, Span):
        return index
    start, step = Term.of(builder, place.start), Term.of(builder, place.step)
    return _number(start + Term.of(builder, index) * step)


def select(builder: Builder, view: View, parts: list[Number | Bounds]) -> View:
    """`view[parts]`, with at most one part for each axis."""
    places, kept, lengths = list(view.places), [], shape(view)
    for place, length, part in zip(view.axes, lengths, parts, strict=False):
        old = places[place]
        if isinstance(part, Number):
            if isinstance(old, Span):
                part = from_start(builder, part, length, f"a slice of `{view.array.label}`")
            places[place] = _position(builder, old, part)
            continue
        kept.append(place)
        if part != (None, None, None):
            new = _span(builder, part, length)
            places[place] = _within(builder, old, new) if isinstance(old, Span) else new
    return replace(view, places=tuple(places), axes=(*kept, *view.axes[len(parts) :]))


def _within(builder: Builder, old: Span, new: Span) -> Span:
    """A slice of a slice. It makes no new constants, so that `v = v[1:]` in a loop has a type."""
    step = old.step
    if new.step != int64(1):
        step = builder.copy(_number(Term.of(builder, step) * Term.of(builder, new.step)))
    return Span(_position(builder, old, new.start), step, builder.copy(new.length), new.intended)


def count(start: Term, stop: Term, step: Term) -> Term:
    """`len(range(start, stop, step))`, for a step that is not 0."""
    if isinstance(step.node, ir.Constant):
        distance = stop - start if step.node.value.real > 0 else start - stop
    else:
        distance = (step < 0).choose(start - stop, stop - start)
    size = abs(step)
    trips = distance if size.node == int64(1).node else (distance - 1) // size + 1
    return trips("maximum", 0)


def _span(builder: Builder, bounds: Bounds, length: Number) -> Span:
    n, step = Term.of(builder, length), Term.of(builder, bounds[2] or int64(1))
    if step.node == int64(0).node:
        raise builder.error("a slice's step cannot be 0. Leave it out for a step of 1.")
    builder.fail_if(step.equals(0).node, "uses a slice whose step is 0.")
    backwards = step < 0
    low = backwards.choose(n.like(-1), 0)
    high = n + low

    def clamped(bound: Number | None, forwards: Term, otherwise: Term) -> Term:
        if bound is None:
            return backwards.choose(otherwise, forwards)
        k = Term.of(builder, bound)
        return (k < 0).choose((k + n)("maximum", low), k("minimum", high))

    start, stop = clamped(bounds[0], low, high), clamped(bounds[1], high, low)
    found = _number(count(start, stop, step))
    known: Any = tuple(None if end is None else end.constant for end in bounds)
    ends = known if known.count(None) == bounds.count(None) else None
    return Span(_number(start), _number(step), found, _intended(builder, bounds), ends)


def _intended(builder: Builder, bounds: Bounds) -> int | None:
    start, stop, step = bounds
    size = 1 if step is None else step.constant
    if not isinstance(size, int) or size < 1:
        return None
    ends = [None if end is None else end.constant for end in (start, stop)]
    from_end = [isinstance(end, int) and end < 0 for end in ends]
    if (stop is None and not from_end[0]) or (stop is not None and from_end[0] != from_end[1]):
        return None
    terms: dict[object, int] = {}
    for sign, end in ((1, stop), (-1, start)):
        if end is not None:
            _add_terms(builder, end.node, sign, terms, 8)
    distance = terms.pop(None, 0)
    return None if any(terms.values()) or distance < 1 else -(-distance // size)


def _add_terms(
    builder: Builder, node: ir.Expression, factor: int, terms: dict[object, int], depth: int
) -> None:
    """Add a multiple of an integer to a sum, whose constant has the key None."""
    if isinstance(node, ir.Variable) and depth and node in builder.definitions:
        definition = builder.definitions[node]
        # A load, or a variable that is assigned again, may since have changed.
        if all(
            not isinstance(part, ir.Load | ir.Variable) or part in builder.definitions
            for part in ir.walk(definition)
        ):
            return _add_terms(builder, definition, factor, terms, depth - 1)
    if isinstance(node, ir.Operation) and node.name in ("add", "subtract", "multiply"):
        a, b = node.operands
        if node.name != "multiply":
            _add_terms(builder, a, factor, terms, depth)
            return _add_terms(builder, b, factor if node.name == "add" else -factor, terms, depth)
        a, b = (b, a) if isinstance(a, ir.Constant) else (a, b)
        if isinstance(b, ir.Constant):
            return _add_terms(builder, a, factor * int(b.value.real), terms, depth)
    key, size = (None, int(node.value.real)) if isinstance(node, ir.Constant) else (node, 1)
    terms[key] = terms.get(key, 0) + factor * size
    return None


def has_unknown_slice(view: View) -> bool:
    spans = (view.places[place] for place in view.axes)
    return any(isinstance(s, Span) and not (s.intended or s.length.constant) for s in spans)


def fixed_length(builder: Builder, view: View, axis: int, expected: int | None) -> int | None:
    """An axis's length as a constant. A slice that turns out to have another one is a fault."""
    span, length = view.places[view.axes[axis]], shape(view)[axis]
    if not isinstance(span, Span) or length.constant is not None:
        return builder.known(length)
    guess = span.intended or expected
    if guess is None:
        if span.ends is None:
            return builder.known(length)
        whole = builder.known(_whole_length(view, view.axes[axis]))
        return len(range(whole or 0)[slice(*span.ends)])
    builder.fail_if(
        builder.operation("not_equal", length.node, int64(guess).node),
        f"needs {guess} items from a slice of `{view.array.label}`, which has ",
        length,
        ". Guard it with `if`, or loop over the slice.",
        bounds=True,
    )
    return guess


def pick_a_field(record: View) -> str:
    return f"Name a field, one of {list(record.dtype.names or ())}."


def field(builder: Builder, base: View, name: str) -> View:
    fields = base.dtype.fields
    if fields is None or name not in fields:
        advice = pick_a_field(base) if fields else "Subscript it with integers."
        raise builder.error(f"{describe(base)} has no field {name!r}. {advice}")
    dtype, offset = fields[name][:2]
    added: list[tuple[int, int]] = []
    while dtype.subdtype is not None:
        dtype, lengths = dtype.subdtype
        strides = (dtype.itemsize * math.prod(lengths[k + 1 :]) for k in range(len(lengths)))
        added += zip(lengths, strides, strict=True)
    first = len(base.places)
    return replace(
        base,
        dtype=dtype,
        places=base.places + (None,) * len(added),
        axes=base.axes + tuple(range(first, first + len(added))),
        offset=base.offset + offset,
        inner=base.inner + tuple(added),
    )


def complex_part(view: View, name: str) -> View:
    """`.real` or `.imag` of a complex array."""
    part = ir.part_of(view.dtype.newbyteorder("=")).newbyteorder(view.dtype.byteorder)
    return replace(view, dtype=part, offset=view.offset + part.itemsize * (name == "imag"))


def as_numbers(dtype: ir.DType) -> ir.DType:
    """The dtype that the IR sees in memory: dates and durations are int64."""
    return np.dtype(dtype.str[0] + "i8") if dtype.kind in "mM" else dtype
