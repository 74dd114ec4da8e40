"""Arithmetic on datetime64 and timedelta64, with NumPy's units and its NaT."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.arithmetic import COMPARISONS
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import Number, Time, describe
from hetmem._kernel.interrupts import raise_if_interrupt

NAT = -(1 << 63)
_KEEPING_NAT = {
    "add": "nat_add",
    "subtract": "nat_add",
    "minimum": "minimum",
    "maximum": "nat_maximum",
}
"""Each is one operation of the IR, so that it can be a reduction's. NaT is its own negative."""
_MONTHS = {"Y": 12, "M": 1}
_SECONDS = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60, "s": 1} | {
    unit: Fraction(1, 1000**k) for k, unit in enumerate(("ms", "us", "ns", "ps", "fs", "as"), 1)
}
# The calendar repeats every 400 years. Years that start in March have their leap day last.
_DAYS_IN_ERA = 146_097
_DAYS_TO_1970 = 719_468
"""From the first of March of year 0."""
_MONTHS_TO_1970 = 1970 * 12 - 2


def constant(value: Any) -> Time:
    return Time(Number(ir.Constant(int(value.view(np.int64)), ir.INT64)), value.dtype)


def parse(builder: Builder, kind: Any, *args: object) -> Time:
    """`np.datetime64(...)` or `np.timedelta64(...)` of constants."""
    try:
        return constant(kind(*args))
    except (TypeError, ValueError, OverflowError, Warning) as error:
        raise_if_interrupt(error)
        raise builder.error(f"NumPy refuses this date or duration: {error}") from None


def _unit(dtype: ir.DType) -> tuple[bool, Fraction]:
    """Whether a unit counts months and not seconds, and how many."""
    name, count = np.datetime_data(dtype)
    return name in _MONTHS, Fraction((_MONTHS | _SECONDS)[name]) * count


def _scaled(builder: Builder, ticks: Term, factor: Fraction) -> Term:
    if max(factor.numerator, factor.denominator) >= 1 << 63:
        raise builder.error("these units are too far apart for an int64. Use closer ones.")
    return ticks * factor.numerator // factor.denominator


def _days_of(months: Term) -> Term:
    months = months + _MONTHS_TO_1970
    year = months // 12
    in_year = (months % 12 * 153 + 2) // 5
    return year * 365 + year // 4 - year // 100 + year // 400 + in_year - _DAYS_TO_1970


def _months_of(days: Term) -> Term:
    days = days + _DAYS_TO_1970
    day = days % _DAYS_IN_ERA
    year = (day - day // 1460 + day // 36_524 - day // (_DAYS_IN_ERA - 1)) // 365
    in_year = day - (year * 365 + year // 4 - year // 100)
    return (days // _DAYS_IN_ERA * 400 + year) * 12 + (in_year * 5 + 2) // 153 - _MONTHS_TO_1970


def convert(builder: Builder, value: Time | Number, dtype: ir.DType) -> Time:
    """As `astype`: a coarser unit rounds down, and an integer counts the unit."""
    if isinstance(value, Number):
        if value.dtype.kind not in "biu":
            raise builder.error(f"{describe(value)} cannot become a {dtype}. Use int(v).")
        return Time(Number(builder.cast(value, ir.INT64)), dtype)
    units = [np.datetime_data(each) for each in (value.dtype, dtype)]
    if units[1][0] == "generic":
        return value
    if units[0] == units[1] or units[0][0] == "generic":
        return Time(value.ticks, dtype)
    (from_months, old), (to_months, new) = _unit(value.dtype), _unit(dtype)
    if value.dtype.kind != dtype.kind or (from_months != to_months and dtype.kind == "m"):
        raise builder.error(
            f"{describe(value)} has no exact value as a {dtype}. Subtract two dates for a "
            "duration, and keep months and years apart from shorter units."
        )
    result = ticks = Term.of(builder, value.ticks)
    if from_months and not to_months:
        result, old = _days_of(_scaled(builder, ticks, old)), Fraction(_SECONDS["D"])
    elif to_months and not from_months:
        result, old = _months_of(_scaled(builder, ticks, old / _SECONDS["D"])), Fraction(1)
    result = ticks.equals(NAT).choose(ticks, _scaled(builder, result, old / new))
    return Time(Number(result.node), dtype)


def _with_unit(kind: str, model: ir.DType) -> ir.DType:
    return np.dtype(f"{kind}8{model.str[3:]}")


def result_dtype(builder: Builder, name: str, operands: tuple[Time | Number, ...]) -> ir.DType:
    dtypes = (ir.INT64 if o.dtype.kind in "iu" else o.dtype for o in operands)
    try:
        dtype: ir.DType = getattr(np, name)(*(np.empty(0, each) for each in dtypes)).dtype
    except (TypeError, OverflowError, AttributeError, Warning) as error:
        raise_if_interrupt(error)
        raise builder.error(
            f"NumPy has no `{name}` for {' and '.join(map(describe, operands))}. "
            "Divide a duration by np.timedelta64(1, 's') to get a number."
        ) from None
    return builder.available(dtype)


def operate(builder: Builder, name: str, *operands: Time | Number) -> Time | Number:
    """The NumPy function of this name, where an operand is a date or a duration."""
    dtype = result_dtype(builder, name, operands)
    times = [each for each in operands if isinstance(each, Time)]
    if name in ("multiply", "divide", "floor_divide") and len(times) == 1:
        factor = next(each for each in operands if isinstance(each, Number))
        return Time(Number(_scale(builder, name, times[0], factor).node), dtype)
    unit = dtype if dtype.kind in "mM" else np.result_type(*(each.dtype for each in times))
    terms = [
        Term.of(builder, convert(builder, each, _with_unit(kind, unit)).ticks)
        for each in operands
        for kind in [each.dtype.kind if isinstance(each, Time) else "m"]
    ]
    a, b = terms[0], terms[-1]
    if name in _KEEPING_NAT:
        return Time(Number(a(_KEEPING_NAT[name], -b if name == "subtract" else b).node), dtype)
    missing = a.equals(NAT) | b.equals(NAT)
    if name in ("isnat", "isnan", "isfinite"):
        result = missing("invert") if name == "isfinite" else missing
    elif name in COMPARISONS:
        result = a(name, b) | missing if name == "not_equal" else a(name, b) & missing("invert")
    elif name == "divide":
        result = missing.choose(a.to(dtype).like(math.nan), a.to(dtype) / b.to(dtype))
    elif name in ("fmin", "fmax"):
        both = a("minimum" if name == "fmin" else "maximum", b)
        result = a.equals(NAT).choose(b, b.equals(NAT).choose(a, both))
    elif name == "floor_divide":
        result = missing.choose(a.like(0), a // b)
    elif name == "positive":
        result = a
    elif name in ("remainder", "negative", "absolute"):
        missing = missing | b.equals(0) if name == "remainder" else missing
        result = missing.choose(a.like(NAT), a(name, *terms[1:]))
    else:
        raise builder.error(f"`{name}` does not take {describe(times[0])}. Use v.view(np.int64).")
    return Time(Number(result.node), dtype) if dtype.kind in "mM" else Number(result.node)


def extreme(builder: Builder, name: str, best: Time, other: Time) -> Time:
    """Python's `min` or `max` of two values of one dtype. It passes over NaT that comes second."""
    first, second = Term.of(builder, best.ticks), Term.of(builder, other.ticks)
    loser = second.like(NAT + 1 if name == "maximum" else -NAT - 1)
    result = first(_KEEPING_NAT[name], second.equals(NAT).choose(loser, second))
    return Time(Number(result.node), best.dtype)


def _scale(builder: Builder, name: str, duration: Time, factor: Number) -> Term:
    """A duration times a number, or over one. NumPy rounds these toward zero."""
    ticks = Term.of(builder, duration.ticks)
    missing = ticks.equals(NAT)
    if factor.dtype.kind == "f":
        real = builder.available(ir.FLOAT64)
        exact = ticks.to(real)(name.removeprefix("floor_"), Term.of(builder, factor, real))
        missing, result = missing | exact("isfinite")("invert"), exact.to(ir.INT64)
    elif name == "multiply":
        result = ticks * Term.of(builder, factor, ir.INT64)
    else:
        divisor = Term.of(builder, factor, ir.INT64)
        missing, result = missing | divisor.equals(0), (ticks - ticks("fmod", divisor)) // divisor
    return missing.choose(ticks.like(NAT), result)
