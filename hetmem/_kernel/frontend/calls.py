"""The functions that give one number, and those of work-groups."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import (
    access,
    choices,
    formulas,
    operators,
    promotion,
    subscripts,
    times,
)
from hetmem._kernel.frontend.access import number
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.values import NONE, Number, Static, Time, Value, View, describe
from hetmem._kernel.interrupts import raise_if_interrupt
from hetmem._options import MAX_RANK

ONLY_IN_A_GROUP = (
    "A barrier waits for one work-group, and nothing waits for a whole extent. Split the kernel in "
    "two there: the second launch sees all that the first wrote."
)
_FIRST_AXIS = Number(ir.Constant(0, ir.INT64), "weak")


def any_dtype(value: Value) -> ir.DType | None:
    if isinstance(value, Static) and value.kind in ("dtype", "text", "builtin"):
        try:
            dtype: ir.DType = np.dtype(value.value).newbyteorder("=")  # type: ignore[arg-type]
        except (TypeError, ValueError, SyntaxError, Warning) as error:
            raise_if_interrupt(error)
        else:
            return dtype
    return None


def _dtype(builder: Builder, value: Value, /) -> Static:
    dtype = any_dtype(value)
    if dtype is None or dtype not in ir.DTYPES:
        raise builder.error(
            f"a numeric dtype is needed here, and {describe(value)} is not one. "
            'Write np.float32, "int32" or x.dtype.'
        )
    return Static("dtype", dtype)


def explicit(builder: Builder, value: Value, what: str) -> ir.DType:
    """A dtype that the user asks for by name."""
    dtype = _dtype(builder, value).value
    assert isinstance(dtype, np.dtype)
    builder.require(dtype, what)
    return dtype


def as_real(builder: Builder, value: Value) -> Number:
    found = number(builder, value)
    if found.dtype.kind == "c":
        raise builder.error("a real number is needed here. Use .real, .imag or abs().")
    return found


def _python(dtype: ir.DType, builder: Builder, value: Value, /) -> Number:
    """`int(v)` and `float(v)`."""
    found = as_real(builder, value)
    if isinstance(found.constant, int | float) and abs(found.constant) < 2**63:
        return builder.literal((int if dtype == ir.INT64 else float)(found.constant))
    node = builder.cast(found, builder.available(dtype))
    return Number(node, "varying")


def _bool(builder: Builder, value: Value, /) -> Number:
    found = access.load(builder, value)
    strength = promotion.python_strength([found]) if isinstance(found, Number) else "varying"
    return Number(access.truth(builder, found), strength)


def _complex(builder: Builder, real: Value, imag: Value | None = None) -> Number:
    given = [number(builder, real)] if imag is None else [as_real(builder, v) for v in (real, imag)]
    if imag is None:
        node = builder.cast(given[0], builder.available(ir.COMPLEX128))
    else:
        parts = (builder.cast(part, builder.available(ir.FLOAT64)) for part in given)
        node = builder.operation("complex", *parts)
    return Number(node, promotion.python_strength(given))


def _to_integer(name: str, builder: Builder, value: Value, /) -> Number:
    """`round`, `math.floor` and the like, which give a Python int."""
    found = as_real(builder, value)
    if found.dtype.kind == "f":
        found = promotion.math_function(builder, name, found)
    return _python(ir.INT64, builder, found)


def _len(builder: Builder, value: Value, /) -> Number:
    lengths = subscripts.shape(builder, choices.present(builder, value))
    if not lengths:
        raise builder.error(f"{describe(value)} has no len(). Use it on an array or a tuple.")
    return lengths[0]


def extreme(name: str, builder: Builder, /, *values: Value) -> Number:
    """Python's `min` and `max` of numbers."""
    numbers = [as_real(builder, item) for item in values]
    known: list[Any] = [each.constant for each in numbers if each.is_python]
    if len(known) == len(numbers) and None not in known:
        return builder.literal(min(known) if name == "minimum" else max(known))
    dtype, strength = promotion.meet(builder, numbers)
    best, *others = (Number(builder.cast(each, dtype)) for each in numbers)
    for count, other in enumerate(others, 1):
        if dtype.kind == "f":
            best, other = builder.share(best), builder.share(other)
            beats = promotion.ufunc(
                builder, "less" if name == "minimum" else "greater", other, best
            )
            best = Number(ir.Select(beats.node, other.node, best.node, dtype))
        else:
            best = promotion.ufunc(builder, name, best, other)
        best = best if count % 8 else builder.share(best)
    return promotion.keeping_casts(Number(best.node, strength), numbers)


def _divmod(builder: Builder, a: Value, b: Value, /) -> Value:
    pair = [choices.held(builder, access.load(builder, value), copy=False) for value in (a, b)]
    return tuple(operators.operate(builder, name, *pair) for name in ("floor_divide", "remainder"))


def _of(count: int, rule: Callable[..., Number], name: str) -> Callable[..., Value]:
    """A handler that takes one or two numbers."""

    def unary(builder: Builder, x: Value, /) -> Value:
        return operators.on_scalars(rule, builder, name, x)

    def binary(builder: Builder, x: Value, y: Value, /) -> Value:
        return operators.on_scalars(rule, builder, name, x, y)

    return unary if count == 1 else binary


def _logical(builder: Builder, name: str, *operands: Number) -> Number:
    return Number(builder.operation(name, *map(builder.truth, operands)))


def _log(builder: Builder, x: Value, base: Value | None = None, /) -> Number:
    value = promotion.math_function(builder, "log", number(builder, x))
    if base is None:
        return value
    scale = promotion.math_function(builder, "log", number(builder, base))
    return promotion.operate(builder, "divide", value, scale)


def _hypot(builder: Builder, x: Value, y: Value, /, *more: Value) -> Number:
    result = number(builder, x)
    for value in (y, *more):
        result = promotion.math_function(
            builder, "hypot", builder.share(result), number(builder, value)
        )
    return result


def _clip(builder: Builder, a: Value, /, a_min: Value, a_max: Value) -> Number:
    value = Number(builder.cast(number(builder, a)))
    given = (("maximum", a_min), ("minimum", a_max))
    bounds = {name: number(builder, bound) for name, bound in given if bound != NONE}
    result = value.type
    for bound in sorted(bounds.values(), key=lambda bound: bound.is_python):
        result = promotion.join(builder, result, bound.type)
    # As in NumPy, a Python int beyond the dtype's range is a bound that is never reached.
    wide = promotion.common(builder, [value, *bounds.values()]).dtype
    value = Number(builder.cast(value, wide))
    for name, bound in bounds.items():
        if not (wide == ir.UINT64 and name == "maximum" and _is_negative(bound)):
            value = promotion.ufunc(builder, name, value, Number(builder.cast(bound, wide)))
    return Number(builder.cast(value, result.dtype))


def _is_negative(value: Number) -> bool:
    return isinstance(value.constant, int) and value.constant < 0


def _where(builder: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    if isinstance(x, Time) and isinstance(y, Time):
        unit = times.result_dtype(builder, "maximum", (x, y))
        x, y = (times.convert(builder, side, unit).ticks for side in (x, y))
        return Time(number(builder, _where(builder, condition, x, y)), unit)
    sides = [builder.share(number(builder, side)) for side in (x, y)]
    dtype = promotion.common(builder, sides).dtype
    if any(side.strength == "weak" and side.constant is None for side in sides):
        dtype = promotion.join(builder, *(side.type for side in sides)).dtype  # as in a ufunc
    then, otherwise = (builder.cast(side, dtype) for side in sides)
    return Number(ir.Select(builder.truth(number(builder, condition)), then, otherwise, dtype))


def _round(builder: Builder, name: str, value: Number) -> Number:
    if value.dtype.kind in "iu":
        return Number(builder.cast(value))
    return promotion.ufunc(builder, name, value)


def _round_to(builder: Builder, a: Value, /, decimals: Value | None = None) -> Value:
    """`np.round`, with NumPy's own steps."""
    places = 0 if decimals is None else number(builder, decimals).constant
    if not isinstance(places, int):
        raise builder.error("the number of decimals must be a literal int, as in np.round(v, 2).")

    def rule(builder: Builder, name: str, value: Number) -> Number:
        if not places or (places > 0 and value.dtype.kind in "iu"):
            return _round(builder, name, value)
        ufunc, scale = functools.partial(promotion.ufunc, builder), 10.0 ** min(abs(places), 308)
        value, factor = Number(builder.cast(value)), builder.literal(scale)
        there, back = ("multiply", "divide") if places > 0 else ("divide", "multiply")
        rounded = ufunc(back, ufunc(name, ufunc(there, value, factor)), factor)
        if value.dtype.kind in "iu" and value.dtype.itemsize < 8:  # so that it wraps
            rounded = Number(builder.cast(rounded, ir.INT64))
        return Number(builder.cast(rounded, value.dtype))

    return operators.on_scalars(rule, builder, "rint", a)


def _python_round(builder: Builder, value: Value, /, ndigits: Value | None = None) -> Value:
    if ndigits is None or ndigits == NONE:
        return _to_integer("rint", builder, value)
    if number(builder, value).is_python:
        raise builder.error("Python rounds its own numbers in decimal. Use np.round(v, decimals).")
    return _round_to(builder, value, ndigits)


def _part(builder: Builder, name: str, value: Number) -> Number:
    return access.part(builder, value, name)


def _angle(builder: Builder, name: str, value: Number) -> Number:
    value = builder.share(value)
    imag = _part(builder, "imag", value) if value.dtype.kind == "c" else builder.literal(0)
    return promotion.ufunc(builder, name, imag, _part(builder, "real", value))


def _coordinate(
    kind: Literal["local_id", "group_id", "group_size", "num_groups"],
    builder: Builder,
    /,
    d: Value = _FIRST_AXIS,
) -> Number:
    axis = access.constant_integer(builder, d, "the axis", "Write 0, 1 or 2.")
    if not -builder.rank <= axis < builder.rank:
        raise builder.error(
            f"the extent has {builder.rank} dimension(s), so there is no axis {axis}. "
            "Launch over an extent with more dimensions."
        )
    builder.uses_groups = True
    return Number(ir.Coordinate(kind, axis % builder.rank), "varying")


def _barrier(builder: Builder, /, *scope: Value, **named: Value) -> Value:
    if scope or named:
        raise builder.error(f"hm.barrier() takes no arguments. {ONLY_IN_A_GROUP}")
    builder.uses_groups = True
    builder.emit(ir.Barrier(builder.line))
    return NONE


def _declare(
    space: Literal["local", "private"], builder: Builder, /, shape: Value, dtype: Value
) -> View:
    advice = "Use a literal, a global or an array's length"
    advice += ", or pass hm.Local(shape, dtype) as an argument." if space == "local" else "."
    lengths = tuple(
        access.constant_integer(builder, length, f"each length of hm.{space}", advice)
        for length in (shape if isinstance(shape, tuple) else (shape,))
    )
    if len(lengths) > MAX_RANK or any(length < 1 for length in lengths):
        raise builder.error(f"hm.{space} needs at most {MAX_RANK} lengths. Make each 1 or more.")
    element = explicit(builder, dtype, f"this hm.{space} array")
    label = builder.target or f"hm.{space}"
    return View.of(builder.declare(space, label, element, lengths), element)


_NOT_NUMPY = (
    *("erf", "erfc", "tgamma", "lgamma", "real", "imag", "complex"),
    *("bits", "from_bits", "nat_add", "nat_maximum", "multiply_add", "multiply_wide"),
    "normal_radius",
)
_UFUNCS = {
    **{name: name for name in (*ir.OPERATIONS, *formulas.REAL) if name not in _NOT_NUMPY},
    "deg2rad": "radians",
    "rad2deg": "degrees",
}
_MATH = {
    **{name: name for name in ir.OPERATIONS if hasattr(math, name) and name != "remainder"},
    **{name: name for name in ("fabs", "radians", "degrees")},
    **{"pow": "power", "gamma": "tgamma"},
}
_NEWER_MATH = ("fmin", "fmax", "signbit")  # the language is the same on every Python

BUILTINS: dict[str, Callable[..., Value]] = {
    **{f"numpy.{k}": _of(getattr(np, k).nin, promotion.ufunc, v) for k, v in _UFUNCS.items()},
    **{
        f"math.{key}": _of(ir.OPERATIONS.get(name, 1), promotion.math_function, name)
        for key, name in _MATH.items()
        if key not in _NEWER_MATH
    },
    **{f"math.{k}": functools.partial(_to_integer, k) for k in ("floor", "ceil", "trunc")},
    "math.log": _log,
    "math.hypot": _hypot,
    **{f"numpy.logical_{k}": _of(2, _logical, f"bitwise_{k}") for k in ("and", "or", "xor")},
    "numpy.logical_not": _of(1, _logical, "invert"),
    "numpy.clip": _clip,
    "numpy.where": _where,
    "numpy.round": _round_to,
    "numpy.real": _of(1, _part, "real"),
    "numpy.imag": _of(1, _part, "imag"),
    "numpy.angle": _of(1, _angle, "atan2"),
    "numpy.dtype": _dtype,
    "abs": _of(1, promotion.operate, "absolute"),
    "pow": _of(2, promotion.operate, "power"),
    "divmod": _divmod,
    "round": _python_round,
    "int": functools.partial(_python, ir.INT64),
    "float": functools.partial(_python, ir.FLOAT64),
    "bool": _bool,
    "complex": _complex,
    "len": _len,
    "hetmem.local_id": functools.partial(_coordinate, "local_id"),
    "hetmem.group_id": functools.partial(_coordinate, "group_id"),
    "hetmem.group_size": functools.partial(_coordinate, "group_size"),
    "hetmem.num_groups": functools.partial(_coordinate, "num_groups"),
    "hetmem.barrier": _barrier,
    "hetmem.local": functools.partial(_declare, "local"),
    "hetmem.private": functools.partial(_declare, "private"),
}
