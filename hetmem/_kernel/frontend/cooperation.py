"""The functions through which work-items work together: atomics, and totals over a group."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, calls, choices, subscripts, vectors
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.values import Either, Number, Value, View

_INT32: ir.DType = np.dtype("int32")


def _atomic(
    operation: ir.Update, builder: Builder, x: Value, index: Value, *operands: Value
) -> Value:
    if isinstance(x, Either):
        parts = [choices.held(builder, part, copy=False) for part in (index, *operands)]
        return choices.each(builder, x, lambda each: _atomic(operation, builder, each, *parts))
    place = subscripts.place(builder, x, index) if isinstance(x, View) else None
    if not isinstance(place, View) or place.ndim:
        rest = "expected, v" if operation == "cas" else "v"
        raise builder.error(
            "an atomic takes the array and one element's index: "
            f"hm.atomic_{operation}(x, i, {rest})."
        )
    dtype = place.dtype
    if dtype.kind not in "iuf" or dtype.itemsize not in (4, 8) or not dtype.isnative:
        raise builder.error(
            f"`{place.array.label}` is {dtype}, and atomics need 32- or 64-bit integers or floats "
            "in native byte order. Use such an array, or a complex one's .real and .imag."
        )
    if place.array.space == "private":
        raise builder.error("no other work-item sees an hm.private array. Use a plain store.")
    element = access.element(builder, access.writable(builder, place))
    given = [access.number(builder, operand) for operand in operands]
    kinds = {dtype.kind, given[0].dtype.kind}
    if operation in ("and", "or", "xor") and not kinds <= set("biu"):
        raise builder.error(
            f"hm.atomic_{operation} takes integers, and was given {dtype} and {given[0].dtype}. "
            "For a float's bits, use .view() with the unsigned integer of its size."
        )
    old = builder.variable(dtype, "old")
    *expected, value = (access.as_stored(builder, each, dtype) for each in given)
    builder.emit(ir.Atomic(operation, element, value, old, *expected))
    return Number(old)


def _update(operation: ir.Update, builder: Builder, /, x: Value, index: Value, v: Value) -> Value:
    return _atomic(operation, builder, x, index, v)


def _cas(builder: Builder, /, x: Value, index: Value, expected: Value, v: Value) -> Value:
    return _atomic("cas", builder, x, index, expected, v)


def _over_group(
    operation: Literal["add", "minimum", "maximum"], running: bool, builder: Builder, /, v: Value
) -> Value:
    def combine(node: ir.Expression) -> ir.Expression:
        result = builder.variable(node.dtype, "group")
        builder.emit(ir.Collective(builder.line, operation, node, result, running))
        return result

    def one(item: Value) -> Number:
        value = (access.number if operation == "add" else calls.as_real)(builder, item)
        dtype = value.dtype
        if dtype.kind == "c":
            whole = builder.share(Number(builder.cast(value))).node
            parts = [combine(builder.operation(part, whole)) for part in ("real", "imag")]
            return Number(builder.operation("complex", *parts), _strength(value))
        if operation == "add" and dtype.kind != "f":
            dtype = ir.UINT64 if dtype.kind == "u" else ir.INT64
        wide = dtype if dtype.itemsize >= 4 else ir.FLOAT32 if dtype.kind == "f" else _INT32
        total = Number(combine(builder.cast(value, wide)))
        return Number(builder.cast(total, dtype), _strength(value))

    builder.uses_groups = True
    return vectors.elementwise(builder, one, [v])


def _strength(value: Number) -> Literal["strong", "varying"]:
    return "varying" if value.is_python else "strong"


_UPDATES: tuple[ir.Update, ...] = ("add", "min", "max", "exchange", "and", "or", "xor")

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f"hetmem.atomic_{name}": functools.partial(_update, name) for name in _UPDATES},
    "hetmem.atomic_cas": _cas,
    "hetmem.group_sum": functools.partial(_over_group, "add", False),
    "hetmem.group_min": functools.partial(_over_group, "minimum", False),
    "hetmem.group_max": functools.partial(_over_group, "maximum", False),
    "hetmem.group_cumsum": functools.partial(_over_group, "add", True),
}
