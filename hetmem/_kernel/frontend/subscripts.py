"""`base[index]` and `base.name`, for every sort of value."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, choices, promotion, vectors, views
from hetmem._kernel.frontend.builder import Builder, int64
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
    kind_of,
)

_ALL: views.Bounds = (None, None, None)

_ONLY_CALLS = {
    "image": ".sample(row, column), and pass its shape as another argument",
    "random generator": ".random(), .standard_normal() or .integers(low, high)",
}


def _is_slice(value: Value) -> bool:
    return isinstance(value, tuple) and kind_of(value)[0] == "slice"


def _bounds(builder: Builder, part: Any) -> views.Bounds:
    start, stop, step = (
        None if end == NONE else access.integer(builder, end, "a slice's bound") for end in part
    )
    return start, stop, step


def parts_of(builder: Builder, base: Value, index: Value, ndim: int) -> list[Number | views.Bounds]:
    """An index as one part for each of the first axes. A tuple in it stands for its items."""
    given = index if isinstance(index, tuple) and is_sequence(index) else (index,)
    flat: list[Value] = []
    for part in given:
        flat += part if isinstance(part, tuple) and is_sequence(part) else (part,)
    if any(part == NONE or vectors.is_array(part) for part in flat):
        raise builder.error(
            "a subscript is an integer or a slice, and not an array, a mask or None. Loop over "
            "the positions, or use np.where; for a point, write m[p[0], p[1]] or m[*p]."
        )
    dots = flat.count(Static("ellipsis"))
    if len(flat) - dots > ndim or dots > 1:
        if isinstance(base, View) and not ndim and base.dtype.names:
            raise builder.error(f"{describe(base)} has no positions. {views.pick_a_field(base)}")
        example = ", ".join(f"i{axis}" for axis in range(ndim)) or "()"
        name = base.array.label if isinstance(base, View) else "v"
        raise builder.error(
            f"{describe(base)} takes {ndim} subscript(s), not {len(flat)}. "
            f"Name one element, as in {name}[{example}]."
        )
    parts: list[Number | views.Bounds] = []
    for part in flat:
        if part == Static("ellipsis"):
            parts += [_ALL] * (ndim - len(flat) + 1)
        elif _is_slice(part):
            parts.append(_bounds(builder, part))
        else:
            parts.append(access.integer(builder, part, "a subscript"))
    return parts


def place(builder: Builder, base: Value, index: Value) -> Value:
    """`base[index]`. A number in memory is left as a `View`, so that it can be stored to."""
    base = choices.present(builder, base)
    if isinstance(base, Either):
        index = choices.held(builder, index, copy=False)
        return choices.spread(builder, base, lambda option: place(builder, option, index))
    if isinstance(base, Vector):
        return _of_vector(builder, base, parts_of(builder, base, index, len(base.shape)))
    if isinstance(base, tuple) and is_sequence(base):
        return _of_tuple(builder, base, index)
    if not isinstance(base, View):
        raise builder.error(
            f"{describe(base)} has no subscripts. Pass an array, or use the value as it is."
        )
    if isinstance(index, Static) and index.kind == "text":
        return views.field(builder, base, str(index.value))
    return views.select(builder, base, parts_of(builder, base, index, base.ndim))


def constant_slice(builder: Builder, bounds: views.Bounds) -> slice:
    advice = "Only an array in memory takes other slices."
    ends = [
        None if end is None else access.constant_integer(builder, end, "this slice's bound", advice)
        for end in bounds
    ]
    if ends[2] == 0:
        raise builder.error("a slice's step cannot be 0. Leave it out for a step of 1.")
    return slice(*ends)


def _of_tuple(builder: Builder, base: tuple[Value, ...], index: Value) -> Value:
    if _is_slice(index):
        return tuple(base[constant_slice(builder, _bounds(builder, index))])
    found = access.number(builder, index)
    if found.dtype == ir.BOOL:
        found = Number(builder.cast(found, ir.INT64))
    if not base:
        raise builder.error("an empty tuple has no items. Test its len() first.")
    position = access.integer(builder, found, "a tuple's subscript")
    if position.constant is None:
        base = choices.held(builder, base, copy=False)  # type: ignore[assignment]
    position = views.from_start(builder, position, int64(len(base)), describe(base))
    return choices.pick(builder, position, base)


def _of_vector(builder: Builder, base: Vector, parts: list[Number | views.Bounds]) -> Value:
    def from_axis(where: Any, axis: int, rest: list[Number | views.Bounds]) -> Value:
        if not rest:
            vectors.check_size(builder, where.shape, "this slice")
            return vectors.taken(base, where)
        part, before = rest[0], (slice(None),) * axis
        if not isinstance(part, Number):
            return from_axis(where[(*before, constant_slice(builder, part))], axis + 1, rest[1:])
        length = where.shape[axis]
        position = views.from_start(builder, part, int64(length), describe(base))
        options = [from_axis(where[(*before, k, ...)], axis, rest[1:]) for k in range(length)]
        return choices.pick(builder, position, options)

    return from_axis(vectors.positions(base), 0, parts)


def shape(builder: Builder, value: Value) -> tuple[Number, ...]:
    if isinstance(value, Either):
        found = choices.each(builder, value, lambda option: shape(builder, option))
        if not isinstance(found, tuple):
            raise builder.error(f"{describe(value)} has no one rank. Choose between like arrays.")
        return tuple(access.number(builder, length) for length in found)
    if isinstance(value, Vector):
        return tuple(map(int64, value.shape))
    if isinstance(value, tuple) and is_sequence(value):
        return (builder.literal(len(value)),)
    return views.shape(value) if isinstance(value, View) else ()


def attribute(builder: Builder, base: Value, name: str) -> Value:
    base = choices.present(builder, base)
    if isinstance(base, Either):
        use = choices.spread if name in ("T", "real", "imag") else choices.each
        return use(builder, base, lambda option: attribute(builder, option, name))
    if isinstance(base, tuple) and (uses := _ONLY_CALLS.get(kind_of(base)[0])):
        raise builder.error(f"{describe(base)} has no `.{name}` in a kernel. Call {uses}.")
    if isinstance(base, tuple) and name in (names := kind_of(base)[1]):
        return base[names.index(name)]
    if isinstance(base, View | Vector):
        lengths = shape(builder, base)
        if name == "shape":
            return lengths
        if name == "ndim":
            return builder.literal(len(lengths))
        if name == "size":
            multiply = functools.partial(promotion.operate, builder, "multiply")
            return functools.reduce(multiply, lengths or (int64(1),))
        if name == "T" and isinstance(base, View):
            return replace(base, axes=base.axes[::-1])
        if name == "T" and isinstance(base, Vector):
            return vectors.taken(base, vectors.positions(base).T)
    if name == "dtype" and isinstance(base, View | Vector | Number | Time):
        return Static("dtype", base.dtype.newbyteorder("="))
    if name == "type" and isinstance(base, Static) and base.kind == "dtype":
        return base
    if name in ("real", "imag"):
        if isinstance(base, View) and base.dtype.kind == "c":
            return views.complex_part(base, name)
        if isinstance(base, View | Vector) and base.dtype.kind != "c" and name == "real":
            return access.load(builder, base)
        found = vectors.elementwise(
            builder, lambda item: access.part(builder, access.number(builder, item), name), [base]
        )
        is_part = isinstance(found, Vector) and isinstance(base, Vector)
        return replace(found, owners=base.owners) if is_part else found  # type: ignore[type-var,union-attr]
    if isinstance(base, tuple) and kind_of(base)[1]:
        raise builder.error(
            f"{describe(base)} has no `.{name}` in a kernel. Its fields are "
            f"{', '.join(kind_of(base)[1])}; write a helper for a method or a property."
        )
    raise builder.error(
        f"{describe(base)} has no `.{name}` in a kernel. Arrays have .shape, .ndim, .size, .dtype "
        'and .T, and numbers .real and .imag; write p[i]["name"] for a field, and a function '
        "such as np.conj(z) or a loop for a method."
    )
