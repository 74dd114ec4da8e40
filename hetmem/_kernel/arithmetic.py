"""What each IR operation and cast computes, on NumPy scalars and arrays alike.

Constant folding and the interpreter share it. Call it with NumPy's float warnings turned off.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.interrupts import raise_if_interrupt

COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
TICKS: ir.DType = np.dtype("timedelta64[ns]")
ON_TICKS: dict[str, np.ufunc] = {"nat_add": np.add, "nat_maximum": np.maximum}
"""The operations that are these functions of `TICKS`."""


def cast(value: Any, dtype: ir.DType) -> Any:
    """`ir.Cast`."""
    converted = value.astype(dtype)
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return converted
    # Both ends are powers of two or zero, so every float holds them exactly.
    limits = np.iinfo(dtype)
    low, high = float(limits.min), float(limits.max + 1)
    if value.min() >= low and value.max() < high:
        return converted
    converted = np.where(value >= high, dtype.type(limits.max), converted)
    converted = np.where(value <= low, dtype.type(limits.min), converted)
    return np.where(np.isnan(value), dtype.type(0), converted)[()]


def _power(base: Any, exponent: Any) -> Any:
    if exponent.dtype.kind != "i" or exponent.min() >= 0:
        return np.power(base, exponent)
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (base != 1) & (base != -1), 0, result)[()]


def _complex(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, ir.COMPLEX64))
    result.real, result.imag = real, imag
    return result[()]


def _gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (OverflowError, ValueError) as error:
        raise_if_interrupt(error)
        return math.nan if x <= -1 else math.copysign(math.inf, x)


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (OverflowError, ValueError) as error:
        raise_if_interrupt(error)
        return math.inf


def _elementwise(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """For the functions that NumPy lacks."""
    each = np.frompyfunc(function, 1, 1)
    return lambda x: np.asarray(each(x), ir.FLOAT64).astype(x.dtype)[()]


def _on_ticks(function: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a.view(TICKS), b.view(TICKS)).view(ir.INT64)


_SPECIAL: dict[str, Callable[..., Any]] = {
    # On scalars, operators are ten times quicker than the ufuncs that they stand for.
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    **COMPARISONS,
    "power": _power,
    **{name: _on_ticks(function) for name, function in ON_TICKS.items()},
    "multiply_add": lambda a, b, c: a * b + c,
    "multiply_wide": lambda a, b: a.astype(ir.UINT64) * b,
    "normal_radius": lambda u: np.sqrt(abs(2 * np.log(u))),
    "complex": _complex,
    "bits": lambda x: x.view(f"u{x.itemsize}"),
    "from_bits": lambda x: x.view(f"f{x.itemsize}"),
    "erf": _elementwise(math.erf),
    "erfc": _elementwise(math.erfc),
    "tgamma": _elementwise(_gamma),
    "lgamma": _elementwise(_log_gamma),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: _SPECIAL.get(name) or getattr(np, name) for name in ir.OPERATIONS
}
