"""Loads and stores of single elements, and the uses of a value that need one number."""

from __future__ import annotations

import math

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import choices, limits, times, views
from hetmem._kernel.frontend.builder import Builder, fits, int64
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Number,
    Static,
    Time,
    Value,
    Vector,
    View,
    describe,
    is_sequence,
)


def _is_element(value: Value) -> bool:
    if isinstance(value, Either):
        return any(map(_is_element, value.options))
    return isinstance(value, View) and value.ndim == 0 and value.dtype.names is None


def load(builder: Builder, value: Value) -> Value:
    """The number or time in a view of one element. Anything else stays as it is."""
    if not _is_element(value):
        return value
    if not isinstance(value, View):
        return choices.each(builder, value, lambda option: load(builder, option))
    place = element(builder, value)
    found = Number(ir.Load(place, place.stored.newbyteorder("=")))
    return Time(found, value.dtype.newbyteorder("=")) if value.dtype.kind in "mM" else found


def operand(builder: Builder, value: Value) -> Value:
    """A value that is about to be computed with. As in NumPy, a 0-d array is a number."""
    return load(builder, choices.present(builder, value))


def number(builder: Builder, value: Value) -> Number:
    value = operand(builder, value)
    if isinstance(value, Number):
        return value
    advice = "Compute with numbers only."
    if isinstance(value, View | Vector):
        whole = isinstance(value, Vector) or value.ndim
        advice = "Name one element, as in x[i]." if whole else views.pick_a_field(value)  # type: ignore[arg-type]
    elif isinstance(value, tuple):
        advice = "Unpack it first, as in `r, c = i`."
    elif isinstance(value, Time):
        advice = (
            "Loop over an array of them, one at a time. For a number, divide a duration by "
            "np.timedelta64(1, 's'), or use v.view(np.int64)."
        )
    elif isinstance(value, Either):
        advice = "Give it a number on every path, or use another name."
    elif value == NONE:
        advice = "Guard the use with `is not None`."
    raise builder.error(f"a number is needed here, not {describe(value)}. {advice}")


def integer(builder: Builder, value: Value, what: str) -> Number:
    """The value as an int64."""
    found = number(builder, value)
    if found.dtype.kind not in "iu":
        raise builder.error(
            f"{what} must be an integer, not {describe(found)}. Use int(v), or // for division."
        )
    if found.dtype == ir.UINT64:  # or a large one would count from the end
        most = ir.Constant(ir.LIMITS[ir.INT64][1], ir.UINT64)
        found = Number(builder.operation("minimum", found.node, most))
    return Number(builder.cast(found, ir.INT64), "varying")


def constant_integer(builder: Builder, value: Value, what: str, advice: str) -> int:
    found = builder.known(value) if isinstance(value, Number) else None
    if found is None:
        raise builder.error(f"{what} must be an int that is known when compiling. {advice}")
    return found


def truth(builder: Builder, value: Value) -> ir.Expression:
    value = load(builder, value)
    if isinstance(value, Either):
        tests = [Number(truth(builder, option)) for option in value.options]
        return number(builder, choices.pick(builder, value.selector, tests)).node
    if is_sequence(value):
        return ir.Constant(bool(value), ir.BOOL)
    if isinstance(value, Static) and value.kind != "dtype":
        return ir.Constant(value.kind != "none" and value.value != "", ir.BOOL)
    if isinstance(value, Time) and value.dtype.kind == "m":
        value = value.ticks
    return builder.truth(number(builder, value))


def element(builder: Builder, place: View) -> ir.Element:
    array, stored = place.array, views.as_numbers(place.dtype)
    what = f"{'a field of ' if array.dtype.names else ''}`{array.label}`"
    if stored.newbyteorder("=") not in ir.DTYPES:
        raise builder.error(
            f"{what} is {place.dtype}, which kernels cannot compute with. "
            "Pass a view of it as numbers, such as array.view('uint8')."
        )
    builder.require(stored.newbyteorder("="), what)
    indices = [index.node for index in place.places if isinstance(index, Number)]
    inner = zip(indices[array.ndim :], place.inner, strict=True)
    return ir.Element(
        array,
        tuple(indices[: array.ndim]),
        stored,
        builder.line,
        place.offset,
        tuple(ir.Subscript(index, *axis) for index, axis in inner),
    )


def writable(builder: Builder, place: Value) -> View:
    if not isinstance(place, View):
        raise builder.error(
            f"only an array can be stored to, and this is {describe(place)}. "
            "For a small array of your own, start from np.zeros(3) or use hm.private."
        )
    if place.outside:
        raise builder.error(
            f"`{place.array.label}` comes from outside the kernel, and is read-only. "
            "Pass it as an argument to write to it."
        )
    if place.array.space == "constant":
        raise builder.error(
            f"`{place.array.label}` is an hm.Constant, which is read-only. "
            "Pass the array itself to write to it."
        )
    return place


def as_stored(builder: Builder, value: Number, dtype: ir.DType) -> ir.Expression:
    """The cast of a store: as `astype`, so even a Python int wraps."""
    if value.is_python and value.dtype.kind == "i" and dtype.kind in "iu":
        if isinstance(value.constant, int):
            wide = ir.INT64 if fits(value.constant, ir.INT64) else ir.UINT64
        else:
            wide = ir.UINT64 if dtype == ir.UINT64 else ir.INT64
        value = Number(builder.cast(value, wide))
    return builder.cast(value, dtype)


def store(builder: Builder, place: View, value: Value) -> None:
    """Store to one element, which may be a record."""
    if place.dtype.names is not None:
        return _store_record(builder, place, choices.present(builder, value))
    stored, value = element(builder, place), operand(builder, value)
    if place.dtype.kind in "mM":
        if isinstance(value, Static) and value.kind == "text":
            value = times.parse(builder, place.dtype.type, value.value)
        given = value if isinstance(value, Time) else number(builder, value)
        value = times.convert(builder, given, place.dtype.newbyteorder("=")).ticks
    node = as_stored(builder, number(builder, value), stored.stored.newbyteorder("="))
    return builder.emit(ir.Store(stored, node))


def _store_record(builder: Builder, place: View, value: Value) -> None:
    targets = _leaves(builder, place)
    if isinstance(value, Either):
        choices.each(builder, value, lambda option: _store_record(builder, place, option) or NONE)  # type: ignore[func-returns-value]
        return
    if isinstance(value, View) and value.ndim == 0 and value.dtype.names is not None:
        value = tuple(_leaves(builder, value))
    value = _flattened(value) if isinstance(value, tuple) else value
    if not isinstance(value, tuple) or len(value) != len(targets):
        raise builder.error(
            f"{describe(place)} holds {len(targets)} number(s), and cannot take "
            f"{describe(value)}. Store a record like it, or one field at a time."
        )
    items = [choices.held(builder, operand(builder, item)) for item in value]
    for leaf, item in zip(targets, items, strict=True):
        store(builder, leaf, item)


def _flattened(items: tuple[Value, ...]) -> tuple[Value, ...]:
    parts = (item.items if isinstance(item, Vector) else item for item in items)
    return tuple(leaf for p in parts for leaf in (_flattened(p) if isinstance(p, tuple) else (p,)))


def _leaves(builder: Builder, place: View) -> list[View]:
    """Every number in a record, in order."""
    shared = choices.held(builder, place, copy=False)
    assert isinstance(shared, View)
    builder.count()
    if shared.ndim:
        lengths = [length for length, _ in shared.inner[-shared.ndim :]]
        if math.prod(lengths) > limits.TUPLE_ITEMS:
            raise builder.error("this record is too large to copy whole. Copy it field by field.")
        parts = [views.at(builder, shared, tuple(map(int64, at))) for at in np.ndindex(*lengths)]
    elif shared.dtype.names is None:
        return [shared]
    else:
        parts = [views.field(builder, shared, name) for name in shared.dtype.names]
    return [leaf for part in parts for leaf in _leaves(builder, part)]


def part(builder: Builder, value: Number, name: str) -> Number:
    """`.real` or `.imag`."""
    if value.is_python and value.constant is not None:
        return builder.literal(getattr(value.constant, name))
    if value.dtype.kind == "c":
        return Number(builder.operation(name, builder.cast(value)), value.strength)
    return value if name == "real" else Number(builder.constant(0, value.dtype), value.strength)
