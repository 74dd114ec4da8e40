"""Chooses the dtype of each operation: NumPy 2's rules, and Python's between Python numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hetmem._kernel import arithmetic, ir
from hetmem._kernel.arithmetic import COMPARISONS
from hetmem._kernel.frontend import formulas, limits
from hetmem._kernel.frontend.builder import Builder, fits
from hetmem._kernel.frontend.values import Number, Strength, Type, describe
from hetmem._kernel.interrupts import raise_if_interrupt

_PYTHON: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "negative": operator.neg,
    "positive": operator.pos,
    "invert": lambda x: ~(x + 0),
    "absolute": abs,
    **COMPARISONS,
}
_WEAK: dict[str, Any] = {"b": ir.BOOL, "i": int, "f": float, "c": complex}


def python_strength(operands: Sequence[Number]) -> Strength:
    """The strength of a Python number that is computed from these."""
    uniform = all(o.strength == "weak" or o.constant is not None for o in operands)
    return "weak" if uniform else "varying"


def join(builder: Builder, a: Type, b: Type) -> Type:
    """The common type of two values that meet in one variable or expression."""
    if a.strength == b.strength == "strong":
        return Type(builder.available(np.promote_types(a.dtype, b.dtype)), "strong")
    if "strong" in (a.strength, b.strength):
        strong, python = (a, b) if a.strength == "strong" else (b, a)
        seen = _as_seen(python, [strong.dtype])
        dtype = np.result_type(strong.dtype, seen() if isinstance(seen, type) else seen)
        return Type(builder.available(dtype), "strong")
    dtype = max(a.dtype, b.dtype, key=lambda each: "bifc".index(each.kind))
    return Type(dtype, "weak" if a.strength == b.strength == "weak" else "varying")


def widen(builder: Builder, current: Type, number: Number) -> Type:
    """The common type of `current` and a number, such that the number keeps its value."""
    joined = join(builder, current, number.type)
    if number.strength == "weak" and number.dtype.kind == "i" and joined.dtype.kind in "iu":
        value = number.constant
        if value is None or not fits(value, joined.dtype):
            return join(builder, current, Type(ir.INT64, "varying"))
    return joined


def common(builder: Builder, numbers: Sequence[Number]) -> Type:
    """The type of a value that is one of these."""
    numbers = sorted(numbers, key=lambda number: number.is_python)  # these yield to all the rest
    result = numbers[0].type
    for number in numbers:
        result = widen(builder, result, number)
    return result


def _as_seen(python: Type, strong: Sequence[ir.DType]) -> Any:
    """What NumPy's promotion is shown for a Python number that meets these dtypes."""
    yields = any(dtype.kind in "fc" or dtype == ir.UINT64 for dtype in strong)
    if python.dtype.kind == "i" and python.strength == "varying" and not yields:
        return ir.INT64
    return _WEAK[python.dtype.kind]


def holds(dtype: ir.DType, number: Number) -> bool:
    """Whether a dtype has every value that a number can have."""
    value, source = number.constant, number.dtype
    if value is None or source == dtype:
        rounds = source.kind in "iu" and source.itemsize == 8 and source != dtype
        return np.can_cast(source, dtype) and not rounds
    if dtype.kind in "iu":
        return isinstance(value, int) and fits(value, dtype)
    with np.errstate(all="ignore"):
        return (
            value != value
            or (abs(value) < 2**1023 and dtype.type(value).item() == value)
            or (abs(value) == math.inf)
        )


def _is_wide_data(builder: Builder, number: Number) -> bool:
    """Whether 64-bit integers from outside go into it. A count or a sum of bytes stays small."""
    pending: list[ir.Node] = [number.node]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, ir.Load | ir.Argument):
            given = isinstance(node, ir.Load) or not number.is_python
            if given and node.dtype in (ir.INT64, ir.UINT64):
                return True
        elif not isinstance(node, ir.Variable):
            pending += ir.children(node)
        elif node not in seen:
            seen.add(node)
            pending += builder.sources.get(node, ())
    return False


def rounding(builder: Builder, numbers: Sequence[Number], dtype: ir.DType) -> str | None:
    """A warning's words, if 64-bit integer data among these numbers meets a float."""
    for number in numbers:
        wide = number.dtype.kind in "iu" and number.dtype.itemsize == 8
        rounds = wide and dtype.kind in "fc" and not holds(dtype, number)
        large = dtype.itemsize >= 8 and number.constant is not None
        if rounds and (large or _is_wide_data(builder, number)):
            return (
                f"may be an {number.dtype} or a float, so it is a {dtype}, which rounds large "
                "integers. Give it one type: start from an int such as np.iinfo(np.int64).max, "
                f"or write np.{dtype}(v) to accept the rounding."
            )
    return None


def meet(builder: Builder, numbers: Sequence[Number]) -> Type:
    """`common`, with a warning if that rounds an integer."""
    found = common(builder, numbers)
    if (words := rounding(builder, numbers, found.dtype)) is not None:
        builder.warn(f"{f'`{builder.target}`' if builder.target else 'this value'} {words}")
    return found


def operate(builder: Builder, name: str, *operands: Number) -> Number:
    """One of Python's operators. Between Python numbers it gives a Python number."""
    return keeping_casts(_operate(builder, name, *operands), operands)


def keeping_casts(result: Number, operands: Sequence[Number]) -> Number:
    """A result in the dtype that an operand was cast to counts as cast too."""
    if any(operand.cast and operand.dtype == result.dtype for operand in operands):
        return replace(result, cast=True)
    return result


def _operate(builder: Builder, name: str, *operands: Number) -> Number:
    if not all(operand.is_python for operand in operands):
        return ufunc(builder, name, *operands)
    values = [operand.constant for operand in operands]
    if None not in values and (folded := _fold(builder, name, values)) is not None:
        return folded
    if not name.startswith("bitwise"):  # True + True is 2
        operands = tuple(_as_int(builder, o) if o.dtype == ir.BOOL else o for o in operands)
    exponent = values[-1]
    if name == "power" and isinstance(exponent, int) and exponent < 0:
        operands = (operands[0], Number(builder.constant(exponent, ir.FLOAT32), "weak"))
    return Number(ufunc(builder, name, *operands).node, python_strength(operands))


def _as_int(builder: Builder, flag: Number) -> Number:
    return Number(builder.cast(flag, ir.INT64), flag.strength)


def _fold(builder: Builder, name: str, values: list[Any]) -> Number | None:
    """Python's exact answer, or None where it raises: then NumPy's rules decide."""
    if name in ("power", "left_shift") and all(isinstance(value, int) for value in values):
        grows = abs(values[0]) > (name == "power")
        if grows and values[1] > limits.INTEGER_BITS:
            raise builder.error(f"this int has more than {limits.INTEGER_BITS} bits. Use a float.")
    try:
        return builder.literal(_PYTHON[name](*values))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise_if_interrupt(error)
        return None


def ufunc(builder: Builder, name: str, *operands: Number) -> Number:
    """The NumPy function of this name."""
    if name in COMPARISONS and all(operand.dtype.kind in "iu" for operand in operands):
        return Number(_compare_integers(builder, name, *operands))
    strong = [operand.dtype for operand in operands if not operand.is_python]
    seen = [_as_seen(o.type, strong) if o.is_python and strong else o.dtype for o in operands]
    try:
        dtype = builder.available(getattr(np, name).resolve_dtypes((*seen, None))[0])
    except TypeError as error:
        raise_if_interrupt(error)
        dtype = None
    if dtype is None or dtype not in ir.DTYPES:
        raise builder.error(
            f"NumPy has no `{name}` for {' and '.join(map(describe, operands))}. "
            "Cast first, as in np.int64(v) or np.float32(v); for bools use `not`, `^` or `!=`."
        )
    if name == "power":
        exponent = operands[1].constant
        if dtype.kind in "iu" and isinstance(exponent, int) and exponent < 0:
            raise builder.error("an integer has no negative powers. Cast it to a float first.")
        operands = (Number(builder.cast(operands[0], dtype)), operands[1])
        if (quick := formulas.lower_power(builder, operands[0].node, exponent)) is not None:
            return Number(quick)
    if dtype.kind in "iu" and dtype.itemsize < 8 and name not in _WRAPS:
        # An int computed from arguments cannot be range-checked at launch, and would give a
        # wrong quotient if it were wrapped first.
        unchecked = (o for o in operands if not isinstance(o.node, ir.Constant | ir.Argument))
        if any(operand.is_python and operand.dtype.kind == "i" for operand in unchecked):
            wide = formulas.lower(builder, name, [builder.cast(o, ir.INT64) for o in operands])
            return Number(builder.cast(Number(wide), dtype))
    return Number(formulas.lower(builder, name, [builder.cast(o, dtype) for o in operands]))


_WRAPS = ("add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")
"""The operations that give the same bits whether an operand or the result is wrapped."""


def _compare_integers(builder: Builder, name: str, a: Number, b: Number) -> ir.Expression:
    """As in NumPy 2, integers compare by value, whatever their types."""
    for this, other in ((a, b), (b, a)):
        value = this.constant
        if value is None:
            continue
        if other.constant is not None or not fits(value, other.dtype):
            known = other.constant or 0  # any value of its dtype compares alike
            pair = (value, known) if this is a else (known, value)
            return ir.Constant(COMPARISONS[name](*pair), ir.BOOL)
        return builder.operation(name, *(builder.cast(n, other.dtype) for n in (a, b)))
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype.kind != "f":
        return builder.operation(name, builder.cast(a, dtype), builder.cast(b, dtype))
    signed = a if a.dtype.kind == "i" else b
    if signed.strength == "weak" and isinstance(signed.node, ir.Argument):  # perhaps >= 2**63
        return builder.operation(name, builder.cast(a, ir.UINT64), builder.cast(b, ir.UINT64))
    a, b = builder.share(a), builder.share(b)
    signed = a if a.dtype.kind == "i" else b
    negative = builder.operation("less", signed.node, ir.Constant(0, signed.dtype))
    if_negative = COMPARISONS[name](*((-1, 0) if signed is a else (0, -1)))
    unsigned = builder.operation(name, builder.cast(a, ir.UINT64), builder.cast(b, ir.UINT64))
    return ir.Select(negative, ir.Constant(if_negative, ir.BOOL), unsigned, ir.BOOL)


def math_function(builder: Builder, name: str, *operands: Number) -> Number:
    """A function of `math`: at the precision of its float arguments, or else on Python floats."""
    if any(operand.dtype.kind == "c" for operand in operands):
        raise builder.error("`math` does not take complex numbers. Use NumPy's function.")
    floats = [o.dtype for o in operands if o.dtype.kind == "f" and not o.is_python]
    dtype = np.result_type(*floats) if floats else builder.available(ir.FLOAT64)
    known = [operand.constant for operand in operands if operand.constant is not None]
    if not floats and name in ir.OPERATIONS and len(known) == len(operands):
        exact = [ir.FLOAT64.type(builder.constant(value, ir.FLOAT64).value) for value in known]
        with np.errstate(all="ignore"):
            return builder.literal(arithmetic.FUNCTIONS[name](*exact).item())
    node = formulas.lower(builder, name, [builder.cast(operand, dtype) for operand in operands])
    strong = floats and node.dtype != ir.BOOL
    return Number(node, "strong" if strong else python_strength(operands))
