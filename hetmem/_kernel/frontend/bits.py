"""The functions that look at a number's representation: `view`, `frexp` and their kin."""

from __future__ import annotations

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.formulas import Term
from hetmem._kernel.frontend.values import Number, describe


def reinterpret(builder: Builder, value: Number, dtype: ir.DType) -> Number:
    """`value.view(dtype)`."""
    if dtype.itemsize != value.dtype.itemsize or {dtype.kind, value.dtype.kind} - set("biuf"):
        raise builder.error(
            f"{describe(value)} cannot be viewed as {dtype}. Use a real dtype of the same size."
        )
    node = builder.cast(value)
    if node.dtype.kind == "f" and node.dtype != dtype:
        node = builder.operation("bits", node)
    if dtype.kind == "f" and node.dtype != dtype:
        node = builder.operation(
            "from_bits", builder.cast(Number(node), ir.unsigned(dtype.itemsize))
        )
    return Number(builder.cast(Number(node), dtype), cast=True)


def count_ones(builder: Builder, value: Number) -> Number:
    """`np.bitwise_count`, of the absolute value. Compilers know these steps as one instruction."""
    if value.dtype.kind not in "biu":
        raise builder.error(f"bits are counted in integers, not in {describe(value)}. Use .view().")
    x = Term.of(builder, value)
    size = max(value.dtype.itemsize, 4)
    x = (abs(x) if value.dtype.kind == "i" else x).to(ir.unsigned(value.dtype.itemsize))
    x = x.to(ir.unsigned(size))
    ones = (1 << 8 * size) // 255  # 1 in each byte
    x = x - (x >> 1 & 0x55 * ones)
    x = (x & 0x33 * ones) + (x >> 2 & 0x33 * ones)
    x = (x + (x >> 4) & 0x0F * ones) * ones >> 8 * size - 8
    return Number(x.to(np.dtype("uint8")).node)


def modf(x: Term) -> tuple[Term, Term]:
    whole = x("trunc")
    return x("isinf").choose(x.like(0), x - whole)("copysign", x), whole


def frexp(x: Term) -> tuple[Term, Term]:
    """The mantissa, and the exponent as an int64."""
    info = np.finfo(x.node.dtype)
    digits, half = int(info.nmant), int(info.maxexp) - 2
    subnormal = abs(x) < float(info.smallest_normal)
    bits = subnormal.choose(x * 2.0**digits, x)("bits")
    field = ((1 << int(info.nexp)) - 1) << digits
    exponent = ((bits & field) >> digits).to(ir.INT64) - half
    exponent = subnormal.choose(exponent - digits, exponent)
    mantissa = (bits - (bits & field) | half << digits)("from_bits")
    ordinary = x("isfinite") & x("not_equal", 0)
    return ordinary.choose(mantissa, x), ordinary.choose(exponent, 0)


def ldexp(x: Term, exponent: Term) -> Term:
    """Two exact steps from the mantissa, so that a subnormal result is rounded once."""
    dtype = x.node.dtype
    info = np.finfo(dtype)
    digits, bias = int(info.nmant), int(info.maxexp) - 1
    mantissa, own = frexp(x)
    total = exponent("maximum", -4 * bias)("minimum", 4 * bias) + own
    total = total("maximum", -bias - digits - 3)("minimum", bias + 3)

    def power(n: Term) -> Term:
        return ((n + bias) << digits).to(ir.unsigned(dtype.itemsize))("from_bits")

    first = total >> 1
    return mantissa * power(first) * power(total - first)
