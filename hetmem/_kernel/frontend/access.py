"""Subscripts, fields and attributes: from an array to one number in memory."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import limits, promotion
from hetmem._kernel.frontend.builder import Builder, fits
from hetmem._kernel.frontend.values import Number, Reference, Static, Value, describe


def number(builder: Builder, value: Value) -> Number:
    """The value as a number. As in NumPy, a 0-d array is one."""
    if isinstance(value, Number):
        return value
    if isinstance(value, Reference) and value.ndim == 0 and value.dtype.names is None:
        place = element(builder, value)
        return Number(ir.Load(place, place.stored.newbyteorder("=")))
    advice = "Compute with numbers only."
    if isinstance(value, Reference):
        advice = "Name one element, as in x[i]." if value.ndim else _pick_a_field(value)
    elif isinstance(value, tuple):
        advice = "Unpack it first, as in `r, c = i`."
    raise builder.error(f"a number is needed here, not {describe(value)}. {advice}")


def integer(builder: Builder, value: Value, what: str) -> Number:
    """The value as an int64."""
    found = number(builder, value)
    if found.dtype.kind not in "iu":
        raise builder.error(
            f"{what} must be an integer, not {describe(found)}. Use int(v), or // for division."
        )
    return Number(builder.cast(found, ir.INT64))


def constant_integer(builder: Builder, value: Value, what: str, advice: str) -> int:
    found = value.constant if isinstance(value, Number) else None
    if not isinstance(found, int):
        raise builder.error(f"{what} must be an int that is known when compiling. {advice}")
    return int(found)


def _pick_a_field(record: Reference) -> str:
    return f"Name a field, one of {list(record.dtype.names or ())}."


def subscript(builder: Builder, base: Value, index: Value) -> Value:
    """`base[index]`. A number in memory is left as a `Reference`, so that it can be stored to."""
    if isinstance(base, tuple):
        advice = "For a table, pass hm.Constant(array) or fill an hm.private array."
        position = constant_integer(builder, index, "a tuple's subscript", advice)
        if not -len(base) <= position < len(base):
            raise builder.error(f"{describe(base)} has no item {position}. Count from 0.")
        return base[position]
    if not isinstance(base, Reference):
        raise builder.error(
            f"{describe(base)} has no subscripts. Pass an array, or use the value as it is."
        )
    if isinstance(index, Static) and index.kind == "text":
        return field(builder, base, str(index.value))
    parts = index if isinstance(index, tuple) else (index,)
    flat = [item for part in parts for item in (part if isinstance(part, tuple) else (part,))]
    # The axes of an array-valued field may come later: p[i]["v"][k] and p["v"][i][k].
    own = base.array.ndim - len(base.indices)
    if len(flat) != base.ndim and not (len(flat) == own > 0):
        example = ", ".join(f"i{axis}" for axis in range(base.ndim)) or "()"
        raise builder.error(
            f"{describe(base)} takes {base.ndim} subscript(s), not {len(flat)}. "
            f"Name one element, as in {base.array.label}[{example}]."
        )
    indices = tuple(integer(builder, item, "a subscript") for item in flat)
    return replace(base, indices=base.indices + indices)


def field(builder: Builder, base: Reference, name: str) -> Reference:
    fields = base.dtype.fields
    if fields is None or name not in fields:
        advice = _pick_a_field(base) if fields else "Subscript it with integers."
        raise builder.error(f"{describe(base)} has no field {name!r}. {advice}")
    dtype, offset = fields[name][:2]
    inner = base.inner
    while dtype.subdtype is not None:
        dtype, shape = dtype.subdtype
        strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        inner += tuple(zip(shape, strides, strict=True))
    return replace(base, dtype=dtype, offset=base.offset + offset, inner=inner)


def element(builder: Builder, place: Reference) -> ir.Element:
    array, native = place.array, place.dtype.newbyteorder("=")
    what = f"{'a field of ' if array.dtype.names else ''}`{array.label}`"
    if native not in ir.DTYPES:
        raise builder.error(
            f"{what} is {place.dtype}, which kernels cannot compute with. "
            "Pass a view of it as numbers, such as array.view('int64')."
        )
    builder.require(native, what)
    indices = [index.node for index in place.indices]
    inner = zip(indices[array.ndim :], place.inner, strict=True)
    return ir.Element(
        array,
        tuple(indices[: array.ndim]),
        place.dtype,
        builder.line,
        place.offset,
        tuple(ir.Subscript(index, *axis) for index, axis in inner),
    )


def writable(builder: Builder, place: Value) -> Reference:
    if not isinstance(place, Reference) or place.ndim:
        raise builder.error(
            f"only an array's element can be stored to, and this is {describe(place)}. "
            "Name one element, as in x[i]; for a small array use hm.private."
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


def store(builder: Builder, target: Value, value: Value) -> None:
    place = writable(builder, target)
    if place.dtype.names is None:
        stored = element(builder, place)
        node = as_stored(builder, number(builder, value), stored.stored.newbyteorder("="))
        builder.emit(ir.Store(stored, node))
        return
    targets = _leaves(builder, place)
    if isinstance(value, Reference) and value.ndim == 0 and value.dtype.names is not None:
        value = tuple(_leaves(builder, value))
    if not isinstance(value, tuple) or len(value) != len(targets):
        raise builder.error(
            f"{describe(place)} holds {len(targets)} number(s), and cannot take "
            f"{describe(value)}. Store a record like it, or one field at a time."
        )
    held = [builder.hold(number(builder, item)) for item in value]
    for leaf, item in zip(targets, held, strict=True):
        store(builder, leaf, item)


def _leaves(builder: Builder, place: Reference) -> list[Reference]:
    """Every number in a record, in order."""
    builder.count()
    place = replace(place, indices=tuple(map(builder.share, place.indices)))
    if place.ndim:
        lengths = [length for length, _ in place.inner[-place.ndim :]]
        if math.prod(lengths) > limits.TUPLE_ITEMS:
            raise builder.error("this record is too large to copy whole. Copy it in a loop.")
        parts = [
            replace(place, indices=place.indices + tuple(_int64(k) for k in index))
            for index in np.ndindex(*lengths)
        ]
    elif place.dtype.names is None:
        return [place]
    else:
        parts = [field(builder, place, name) for name in place.dtype.names]
    return [leaf for part in parts for leaf in _leaves(builder, part)]


def _int64(value: int) -> Number:
    return Number(ir.Constant(value, ir.INT64), "varying")


def shape(base: Reference) -> tuple[Number, ...]:
    array = base.array
    own = [
        Number(ir.Length(array, axis), "varying")
        if array.shape is None
        else _int64(array.shape[axis])
        for axis in range(array.ndim)
    ]
    return (*own, *(_int64(length) for length, _ in base.inner))[len(base.indices) :]


def attribute(builder: Builder, base: Value, name: str) -> Value:
    if isinstance(base, Reference):
        if name == "shape":
            return shape(base)
        if name == "ndim":
            return builder.literal(base.ndim)
        if name == "size":
            multiply = functools.partial(promotion.operate, builder, "multiply")
            return functools.reduce(multiply, shape(base) or (_int64(1),))
    if name == "dtype" and isinstance(base, Reference | Number):
        return Static("dtype", base.dtype.newbyteorder("="))
    if name == "type" and isinstance(base, Static) and base.kind == "dtype":
        return base
    if name in ("real", "imag"):
        return part(builder, number(builder, base), name)
    raise builder.error(
        f"{describe(base)} has no `.{name}` in a kernel. Arrays have .shape, .ndim, .size and "
        '.dtype, and numbers .real and .imag; write p[i]["name"] for a field, and a function '
        "such as np.conj(z) or a loop for a method."
    )


def part(builder: Builder, value: Number, name: str) -> Number:
    """`.real` or `.imag`."""
    if value.is_python and value.constant is not None:
        return builder.literal(getattr(value.constant, name))
    if value.dtype.kind == "c":
        return Number(builder.operation(name, builder.cast(value)), value.strength)
    return value if name == "real" else Number(builder.constant(0, value.dtype), value.strength)
