"""Calls of all but helpers: the functions of numbers, arrays and dates, and methods."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend import (
    access,
    bits,
    calls,
    choices,
    cooperation,
    generators,
    images,
    operators,
    promotion,
    reductions,
    times,
    vectors,
)
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import (
    NONE,
    Either,
    Group,
    Number,
    Static,
    Time,
    Value,
    Vector,
    View,
    describe,
)
from hetmem._kernel.interrupts import raise_if_interrupt

Handler = Callable[..., Value]


def call(builder: Builder, function: Value, args: list[Value], named: dict[str, Value]) -> Value:
    if isinstance(function, Static) and function.kind == "dtype":
        cast = _by_element(str(function.value), functools.partial(_cast, function))
        return cast(builder, *args, **named)
    if isinstance(function, Static) and function.kind == "builtin":
        return _invoke(builder, str(function.value), FUNCTIONS[str(function.value)], args, named)
    raise builder.error(f"{describe(function)} cannot be called. Subscripts use [ ].")


def call_method(builder: Builder, name: str, args: list[Value], named: dict[str, Value]) -> Value:
    """The first of `args` is the value that has the method."""
    return _invoke(builder, f".{name}", METHODS[name], args, named)


def _invoke(
    builder: Builder, name: str, handler: Handler, args: list[Value], named: dict[str, Value]
) -> Value:
    try:
        return handler(builder, *args, **named)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise  # it came from within, so the arguments did fit
    try:
        inspect.signature(handler).bind(builder, *args, **named)
    except TypeError as error:
        raise_if_interrupt(error)
        raise builder.error(f"{name}() in a kernel: {error}. Give just its operands.") from None
    raise AssertionError(name)


def _by_element(name: str, handler: Handler) -> Handler:
    """A function of numbers, made to take short arrays too."""

    def apply(builder: Builder, /, *args: Value, **named: Value) -> Value:
        def scalar(*items: Value) -> Value:
            keywords = dict(zip(named, items[len(args) :], strict=True))
            return _invoke(builder, name, handler, [*items[: len(args)]], keywords)

        return vectors.elementwise(builder, scalar, [*args, *named.values()])

    return apply


# Conversions.


def _time_dtype(builder: Builder, dtype: Value) -> ir.DType | None:
    found = calls.any_dtype(dtype)
    if isinstance(dtype, Static) and dtype.value in ("numpy.datetime64", "numpy.timedelta64"):
        found = np.dtype(str(dtype.value).removeprefix("numpy."))
    return found if found is not None and found.kind in "mM" else None


def _cast(dtype: Value, builder: Builder, value: Value, /) -> Value:
    given = value if isinstance(value, Time) else access.number(builder, value)
    if (unit := _time_dtype(builder, dtype)) is not None:
        return times.convert(builder, given, unit)
    number = given.ticks if isinstance(given, Time) else given
    return Number(builder.cast(number, calls.explicit(builder, dtype, "this cast")), cast=True)


def _astype(builder: Builder, value: Value, dtype: Value, /) -> Value:
    return vectors.elementwise(builder, functools.partial(_cast, dtype, builder), [value])


def _view(builder: Builder, value: Value, dtype: Value, /) -> Value:
    value = access.operand(builder, value)
    if isinstance(value, View | Either):
        raise builder.error(
            "in a kernel, .view() takes one number, as in x[i].view(np.uint32). "
            "To view a whole array, do so before the launch."
        )

    def one(item: Value) -> Value:
        number = item.ticks if isinstance(item, Time) else access.number(builder, item)
        if (unit := _time_dtype(builder, dtype)) is not None:
            return Time(bits.reinterpret(builder, number, ir.INT64), unit)
        return bits.reinterpret(builder, number, calls.explicit(builder, dtype, "this view"))

    return vectors.elementwise(builder, one, [value])


def _time(kind: Any, builder: Builder, value: Value, unit: Value = NONE, /) -> Time:
    """`np.datetime64(...)` and `np.timedelta64(...)`."""
    if not isinstance(unit, Static) or unit.kind not in ("text", "none"):
        raise builder.error(f"a unit is a string such as 'D', not {describe(unit)}.")
    units = () if unit == NONE else (unit.value,)
    if isinstance(value, Static):
        return times.parse(builder, kind, value.value, *units)
    value = access.operand(builder, value)
    given = value if isinstance(value, Time) else access.number(builder, value)
    example = "NaT" if isinstance(given, Time) else 0
    return times.convert(builder, given, times.parse(builder, kind, example, *units).dtype)


def _limits(kind: Any, builder: Builder, dtype: Value, /) -> Value:
    """`np.iinfo` and `np.finfo`."""
    found = calls.explicit(builder, dtype, "this dtype")
    if found.kind not in ("iu" if kind is np.iinfo else "fc"):
        raise builder.error(f"np.{kind.__name__} does not take {found}. Use the other one.")
    names = ("min", "max", "bits", *(() if kind is np.iinfo else ("eps", "tiny")))
    values = [getattr(kind(found), name) for name in names]
    items = (
        builder.literal(v) if isinstance(v, int) else Number(builder.constant(v.item(), v.dtype))
        for v in values
    )
    return Group.of("dataclass", items, names)


# The parts of a float.


def _on_a_float(name: str, python: bool, builder: Builder, x: Value, *rest: Term) -> list[Number]:
    """`math` keeps a float's precision, and NumPy takes an integer as the least float for it."""
    value = calls.as_real(builder, x)
    floats = value.dtype.kind == "f" and not (python and value.is_python)
    dtype = ir.FLOAT64 if python and not floats else np.result_type(value.dtype, ir.FLOAT16)
    dtype = builder.available(dtype)
    term = Term.of(builder, Number(builder.cast(value, dtype)), np.result_type(dtype, ir.FLOAT32))
    found = getattr(bits, name)(term, *rest)
    results = []
    for part in found if isinstance(found, tuple) else (found,):
        wanted = dtype if part.node.dtype.kind == "f" else ir.INT64 if python else np.dtype("i4")
        is_python = python and (not floats or wanted.kind == "i")
        results.append(Number(part.to(wanted).node, "varying" if is_python else "strong"))
    return results


def _split(name: str, python: bool, builder: Builder, x: Value, /) -> Value:
    return tuple(_on_a_float(name, python, builder, x))


def _ldexp(python: bool, builder: Builder, x: Value, exponent: Value, /) -> Value:
    power = Term.of(builder, access.integer(builder, exponent, "ldexp's exponent"))
    return _on_a_float("ldexp", python, builder, x, power)[0]


def _count_ones(builder: Builder, x: Value, /) -> Number:
    return bits.count_ones(builder, access.number(builder, x))


def _is_nat(builder: Builder, x: Value, /) -> Value:
    if not isinstance(x, Time):
        raise builder.error(f"np.isnat takes a date or a duration, not {describe(x)}.")
    return times.operate(builder, "isnat", x)


# Whole arrays.


def _array(builder: Builder, object: Value, dtype: Value = NONE) -> Value:
    vector = vectors.of(builder, object)
    wanted = vector.dtype if dtype == NONE else calls.explicit(builder, dtype, "this array")
    copy = vectors.converted(builder, vector, wanted)
    return copy if copy.shape else copy.items[0]


def _full(builder: Builder, shape: Value, fill_value: Value, dtype: Value = NONE) -> Vector:
    advice = "Use a literal, a global or an array's length."
    lengths = tuple(
        access.constant_integer(builder, length, "each length of a new array", advice)
        for length in (shape if isinstance(shape, tuple) else (shape,))
    )
    vectors.check_size(builder, lengths, "this array")
    item = access.number(builder, _array(builder, access.number(builder, fill_value), dtype))
    return vectors.make(builder, [item] * math.prod(lengths), lengths)


def _filled(value: float, builder: Builder, shape: Value, dtype: Value = NONE) -> Vector:
    return _full(builder, shape, builder.literal(value), dtype)


def _filled_like(value: int, builder: Builder, a: Value, dtype: Value = NONE) -> Vector:
    with builder.collect():
        model = vectors.of(builder, a)
    dtype = Static("dtype", model.dtype) if dtype == NONE else dtype
    return _full(builder, tuple(map(builder.literal, model.shape)), builder.literal(value), dtype)


def _sum(builder: Builder, items: Value, /, start: Value = NONE) -> Number:
    first = builder.literal(0) if start == NONE else builder.share(access.number(builder, start))
    add = functools.partial(promotion.operate, builder, "add")
    return reductions.along(builder, items, add, first)


def _extreme(name: str, builder: Builder, /, *values: Value) -> Value:
    """Python's `min` and `max`: the first wins unless a later one beats it, so NaN never does."""
    given = choices.present(builder, values[0]) if len(values) == 1 else values
    if not isinstance(given, tuple) or not given:
        return reductions.along(
            builder, given, functools.partial(calls.extreme, name, builder), None
        )
    items = [access.operand(builder, item) for item in given]
    if not any(isinstance(item, Time | tuple) for item in items):
        return calls.extreme(name, builder, *items)
    best, *others = (choices.held(builder, item, copy=False) for item in items)
    for other in others:
        if isinstance(best, Time) and isinstance(other, Time) and choices.are_alike(best, other):
            unit = choices.common_unit(best, other)
            assert unit is not None
            pair = (times.convert(builder, each, unit) for each in (best, other))
            best = times.extreme(builder, name, *pair)
            continue
        beats = operators.operate(builder, "less" if name == "minimum" else "greater", other, best)
        position = Number(builder.cast(access.number(builder, beats), ir.INT64))
        best = choices.pick(builder, position, [best, other])
    return best


def _holds_for(name: str, builder: Builder, items: Value, /) -> Number:
    return operators.flag(reductions.holds_for(name, builder, items).node)


def _print(builder: Builder, /, *args: Value, **named: Value) -> Value:
    raise builder.error("print was passed in as an argument. Call it by its own name.")


def _in_a_loop(builder: Builder, /, *args: Value, **named: Value) -> Value:
    raise builder.error("this belongs in a loop's head. Write `for k in range(n):`.")


_NOT_ELEMENTWISE = ("numpy.dtype",)
_REDUCTIONS: dict[str, Handler] = {
    "sum": functools.partial(reductions.total, "add"),
    "prod": functools.partial(reductions.total, "multiply"),
    "mean": reductions.mean,
    "min": functools.partial(reductions.extreme, "minimum"),
    "max": functools.partial(reductions.extreme, "maximum"),
    "any": functools.partial(reductions.holds_for, "any"),
    "all": functools.partial(reductions.holds_for, "all"),
    "dot": reductions.dot,
}
_NUMBERS: dict[str, Handler] = {
    **calls.BUILTINS,
    **{
        f"{module}.{name}": functools.partial(_split, name, module == "math")
        for module in ("math", "numpy")
        for name in ("modf", "frexp")
    },
    "math.ldexp": functools.partial(_ldexp, True),
    "numpy.ldexp": functools.partial(_ldexp, False),
    "numpy.bitwise_count": _count_ones,
    "numpy.isnat": _is_nat,
}

FUNCTIONS: dict[str, Handler] = {
    **{
        name: _by_element(name, handler)
        if name == "abs" or (name.startswith("numpy.") and name not in _NOT_ELEMENTWISE)
        else handler
        for name, handler in _NUMBERS.items()
    },
    **{f"numpy.{name}": handler for name, handler in _REDUCTIONS.items()},
    **cooperation.FUNCTIONS,
    "hetmem.rng": generators.make,
    "numpy.amin": _REDUCTIONS["min"],
    "numpy.amax": _REDUCTIONS["max"],
    "numpy.matmul": reductions.dot,
    "numpy.cross": reductions.cross,
    "numpy.linalg.norm": reductions.norm,
    "numpy.array": _array,
    "numpy.full": _full,
    **{f"numpy.{k}": functools.partial(_filled, float(k == "ones")) for k in ("zeros", "ones")},
    **{f"numpy.{k}_like": functools.partial(_filled_like, k == "ones") for k in ("zeros", "ones")},
    "numpy.datetime64": functools.partial(_time, np.datetime64),
    "numpy.timedelta64": functools.partial(_time, np.timedelta64),
    "numpy.iinfo": functools.partial(_limits, np.iinfo),
    "numpy.finfo": functools.partial(_limits, np.finfo),
    "sum": _sum,
    **{name: functools.partial(_holds_for, name) for name in ("any", "all")},
    "min": functools.partial(_extreme, "minimum"),
    "max": functools.partial(_extreme, "maximum"),
    "print": _print,
    **dict.fromkeys(("range", "enumerate", "zip", "reversed"), _in_a_loop),
}
"""By the name under which each is imported."""

METHODS: dict[str, Handler] = {
    **_REDUCTIONS,
    "copy": lambda builder, value, /: _array(builder, value),
    "astype": _astype,
    "view": _view,
    **generators.METHODS,
    "sample": images.sample,
    **dict.fromkeys(("conj", "conjugate"), FUNCTIONS["numpy.conjugate"]),
}
