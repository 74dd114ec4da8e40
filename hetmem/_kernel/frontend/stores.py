"""Assignments to whole views, and to the items of a `Vector`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, choices, subscripts, vectors, views
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Number,
    Span,
    Value,
    Vector,
    View,
    describe,
)

Update = Callable[[Value, Value], Value]
"""Gives an element's new value from its old one and the right-hand side."""


def store(builder: Builder, target: Value, value: Value, update: Update | None = None) -> None:
    """`target[...] = value`, or with `update`, an augmented assignment."""
    if isinstance(target, Either):
        kept = choices.held(builder, access.load(builder, value), copy=False)
        choices.each(builder, target, lambda option: store(builder, option, kept, update) or NONE)  # type: ignore[func-returns-value]
        return
    view, value = access.writable(builder, target), access.operand(builder, value)
    if not view.ndim:
        access.store(builder, view, value if update is None else update(view, value))
        return
    view, value = choices.held(builder, (view, value))  # type: ignore[assignment,misc]
    if isinstance(value, View) and value.ndim == 1 and _span_of(value).intended == 1 and update:
        value = vectors.of(builder, value)  # it may be among the elements that it goes into
    if isinstance(value, Either):
        choices.each(builder, value, lambda option: store(builder, view, option, update) or NONE)  # type: ignore[func-returns-value]
    elif isinstance(value, View) and _can_go_by_element(view, value):
        _store_by_loops(builder, view, value, update)
    elif vectors.is_array(value) and view.dtype.names is None:
        _store_vector(builder, view, value, update)
    else:
        _store_by_loops(builder, view, value, update)


def _can_go_by_element(target: View, source: View) -> bool:
    """Whether some order reads each element of the source before it is overwritten."""
    if source.ndim > target.ndim:
        return False
    fields = [(view.offset, view.dtype.itemsize, view.inner) for view in (target, source)]
    if target.array is not source.array or not source.ndim:
        return True
    if target.axes != source.axes or (fields[0] != fields[1] and (target.inner or source.inner)):
        return False
    if all(target.places[place] == source.places[place] for place in target.axes):
        return True
    return target.ndim == 1 and _span_of(target).step == _span_of(source).step


def _span_of(view: View) -> Span:
    span = view.places[view.axes[0]]
    return span if isinstance(span, Span) else Span(int64(0), int64(1), views.shape(view)[0])


def _store_by_loops(builder: Builder, target: View, value: Value, update: Update | None) -> None:
    length = views.shape(target)[0]
    if not (isinstance(value, View) and value.ndim == target.ndim):
        with builder.loop(length) as counter:
            store(builder, views.at(builder, target, (counter,)), value, update)
        return
    n, given = Term.of(builder, length), Term.of(builder, views.shape(value)[0])
    single = given.equals(1)
    builder.fail_if(
        (given("not_equal", n) & single("invert")).node,
        "stores ",
        Number(given.node),
        f" items of `{value.array.label}` into ",
        Number(n.node),
        f" of `{target.array.label}`. Make the lengths match.",
        bounds=True,
    )
    backwards = None
    if target.array is value.array and _span_of(target) != _span_of(value):
        to, start, step = (
            Term.of(builder, number)
            for number in (_span_of(target).start, _span_of(value).start, _span_of(target).step)
        )
        backwards = (to - start) * step > 0
    if update is not None and backwards is not None:
        # One element that is broadcast over its own neighbours must be read only once.
        builder.fail_if(
            (single & (n > 1)).node,
            "updates an array from a slice of one item. Read that item into a variable first.",
        )
    with builder.loop(length) as counter:
        k = Term.of(builder, counter)
        k = k if backwards is None else backwards.choose(n - 1 - k, k)
        source = views.at(builder, value, (Number(single.choose(k.like(0), k).node),))
        store(builder, views.at(builder, target, (Number(k.node),)), source, update)


def _store_vector(builder: Builder, target: View, value: Value, update: Update | None) -> None:
    if isinstance(value, tuple) and target.ndim == 1 and not any(map(vectors.is_array, value)):
        rows: tuple[Value, ...] = value  # each is cast from its own type, as NumPy does
    else:
        vector = vectors.of(builder, value)
        while len(vector.shape) > target.ndim and vector.shape[0] == 1:
            vector = replace(vector, shape=vector.shape[1:])
        if len(vector.shape) > target.ndim:
            raise builder.error(f"{describe(target)} cannot take {describe(vector)}. Index it.")
        if len(vector.shape) < target.ndim:
            return _store_by_loops(builder, target, vector, update)
        rows = tuple(vectors.taken(vector, row) for row in vectors.positions(vector))
    if len(rows) == 1:
        return _store_by_loops(builder, target, rows[0], update)
    length = views.fixed_length(builder, target, 0, len(rows))
    if length != len(rows):
        raise builder.error(
            f"{describe(target)} has {length} items, and cannot take {len(rows)}. "
            "Make the lengths match."
        )
    for k, row in enumerate(rows):
        store(builder, views.at(builder, target, (int64(k),)), row, update)
    return None


def changed(builder: Builder, vector: Vector, index: Value, value: Value) -> Vector:
    """A vector as it is after `vector[index] = value`."""
    parts = subscripts.parts_of(builder, vector, index, len(vector.shape))
    ends: list[Term | slice] = [
        Term.of(builder, views.from_start(builder, part, int64(length), describe(vector)))
        if isinstance(part, Number)
        else subscripts.constant_slice(builder, part)
        for part, length in zip(parts, vector.shape, strict=False)
    ]
    varying = [axis for axis, end in enumerate(ends) if isinstance(end, Term)]
    value = access.operand(builder, value)
    if not vectors.is_array(value):
        value = Number(access.as_stored(builder, access.number(builder, value), vector.dtype))
    given = vectors.converted(builder, vectors.of(builder, value), vector.dtype)
    items, where = list(vector.items), vectors.positions(vector)
    for at in np.ndindex(*(vector.shape[axis] for axis in varying)):
        chosen = dict(zip(varying, at, strict=True))
        part = where[(*(chosen.get(axis, end) for axis, end in enumerate(ends)), ...)]
        hit = Term(builder, ir.Constant(True, ir.BOOL))
        for axis, k in chosen.items():
            hit = hit & ends[axis].equals(k)  # type: ignore[union-attr]
        for k, new in zip(part.flat, vectors.broadcast(builder, given, part.shape), strict=True):
            node = hit.choose(Term(builder, new.node), Term(builder, items[k].node)).node
            items[k] = Number(node, cast=True)
    return replace(vector, items=tuple(items))
