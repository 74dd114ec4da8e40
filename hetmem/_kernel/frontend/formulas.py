"""Writes the NumPy functions that the IR lacks, complex arithmetic above all, in those it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.values import Number

_NEUTRAL = {
    name: ir.Constant(value, ir.INT64)
    for name, value in (("add", 0), ("subtract", 0), ("multiply", 1), ("floor_divide", 1))
}


def _operator(name: str) -> Callable[[Term, Term | float], Term]:
    return lambda self, other: self(name, other)


@dataclass(frozen=True, eq=False)
class Term:
    """An IR value with operators, so that formulas read as formulas. Free to use twice."""

    builder: Builder
    node: ir.Expression

    def __call__(self, name: str, *others: Term | float) -> Term:
        operands = [self.node, *(self.like(other).node for other in others)]
        if operands[-1] == _NEUTRAL.get(name):
            return self
        if name in ("add", "multiply") and self.node == _NEUTRAL[name]:
            return Term(self.builder, operands[-1])
        return self._new(self.builder.operation(name, *operands))

    @classmethod
    def of(cls, builder: Builder, number: Number, dtype: ir.DType | None = None) -> Term:
        return cls(builder, builder.share(Number(builder.cast(number, dtype))).node)

    def to(self, dtype: ir.DType) -> Term:
        return Term.of(self.builder, Number(self.node), dtype)

    def like(self, value: Term | float) -> Term:
        if isinstance(value, Term):
            return value
        return Term(self.builder, self.builder.constant(value, self.node.dtype))

    def choose(self, then: Term, otherwise: Term | float) -> Term:
        if isinstance(self.node, ir.Constant):
            return then if self.node.value else then.like(otherwise)
        return self._new(
            ir.Select(self.node, then.node, then.like(otherwise).node, then.node.dtype)
        )

    def _new(self, node: ir.Expression) -> Term:
        return Term(self.builder, self.builder.share(Number(node)).node)

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __floordiv__ = _operator("floor_divide")
    __mod__ = _operator("remainder")
    __lshift__ = _operator("left_shift")
    __rshift__ = _operator("right_shift")
    __lt__ = _operator("less")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __and__ = _operator("bitwise_and")
    __or__ = _operator("bitwise_or")
    equals = _operator("equal")

    def __neg__(self) -> Term:
        return self("negative")

    def __abs__(self) -> Term:
        return self("absolute")


def _sign(x: Term) -> Term:
    rest = x if x.node.dtype.kind == "u" else (x < 0).choose(x.like(-1), abs(x))
    return (x > 0).choose(x.like(1), rest)


def _log_add_exp(x: Term, y: Term) -> Term:
    apart = x("maximum", y) + (-abs(x - y))("exp")("log1p")
    return x.equals(y).choose(x + math.log(2), apart)


def _heaviside(x: Term, at_zero: Term) -> Term:
    return x.equals(0).choose(at_zero, _sign(x)("maximum", 0))


REAL: dict[str, Callable[..., Term]] = {
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: x("power", -1) if x.node.dtype.kind == "i" else _reciprocal(x),
    "sign": _sign,
    "radians": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "logaddexp": _log_add_exp,
    "heaviside": _heaviside,
}


def _reciprocal(x: Term) -> Term:
    return x.like(1)("divide" if x.node.dtype.kind == "f" else "floor_divide", x)


Pair = tuple[Term, Term]


def _multiply(a: Term, b: Term, c: Term, d: Term) -> Pair:
    return a * c - b * d, a * d + b * c


def _divide(a: Term, b: Term, c: Term, d: Term) -> Pair:
    """Smith's method, which scales by the larger part so that nothing overflows early."""
    wide = abs(c) >= abs(d)
    large, small = wide.choose(c, d), wide.choose(d, c)
    ratio = small / large
    scale = a.like(1) / (large + small * ratio)
    real = wide.choose(a + b * ratio, a * ratio + b) * scale
    imag = wide.choose(b - a * ratio, b * ratio - a) * scale
    zero = c.equals(0) & d.equals(0)
    return zero.choose(a / abs(c), real), zero.choose(b / abs(c), imag)


def _times(factor: Term, sine: Term) -> Term:
    """A product in which an exact zero beats an overflowed factor."""
    return sine.equals(0).choose(sine * factor.like(1)("copysign", factor), factor * sine)


def _exp(a: Term, b: Term) -> Pair:
    size = a("exp")
    return size * b("cos"), _times(size, b("sin"))


def _log(a: Term, b: Term) -> Pair:
    return a("hypot", b)("log"), b("atan2", a)


def _sqrt(a: Term, b: Term) -> Pair:
    large = (abs(a) * 0.5 + (a * 0.5)("hypot", b * 0.5))("sqrt")
    large = b("isinf").choose(abs(b), large)
    small = (large.equals(0)).choose(large, abs(b) / (large + large))
    small = b("isinf").choose(large, small)
    left = a < 0
    return left.choose(small, large), left.choose(large, small)("copysign", b)


def _power(a: Term, b: Term, c: Term, d: Term) -> Pair:
    real, imag = _exp(*_multiply(*_log(a, b), c, d))
    at_zero = (c > 0).choose(a.like(0), math.nan)
    zero, one = a.equals(0) & b.equals(0), c.equals(0) & d.equals(0)
    return (
        one.choose(a.like(1), zero.choose(at_zero, real)),
        one.choose(a.like(0), zero.choose(at_zero, imag)),
    )


def _sinh(a: Term, b: Term) -> Pair:
    return a("sinh") * b("cos"), _times(a("cosh"), b("sin"))


def _cosh(a: Term, b: Term) -> Pair:
    return a("cosh") * b("cos"), _times(a("sinh"), b("sin"))


def _tanh(a: Term, b: Term) -> Pair:
    t, u, c = a("tanh"), b("tan"), a("cosh")
    below = t * u * t * u + 1
    return t * (u * u + 1) / below, u / c / c / below


def _turned(function: Callable[[Term, Term], Pair]) -> Callable[[Term, Term], Pair]:
    """-i f(iz): a circular function from its hyperbolic one."""

    def circular(a: Term, b: Term) -> Pair:
        real, imag = function(-b, a)
        return imag, -real

    return circular


def _equal(a: Term, b: Term, c: Term, d: Term) -> Term:
    return a.equals(c) & b.equals(d)


COMPLEX: dict[str, Callable[..., Term | Pair]] = {  # each takes real and imaginary parts
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "negative": lambda a, b: (-a, -b),
    "positive": lambda a, b: (a, b),
    "conjugate": lambda a, b: (a, -b),
    "square": lambda a, b: _multiply(a, b, a, b),
    "reciprocal": lambda a, b: _divide(a.like(1), a.like(0), a, b),
    "absolute": lambda a, b: a("hypot", b),
    "equal": _equal,
    "not_equal": lambda a, b, c, d: _equal(a, b, c, d)("invert"),
    "isnan": lambda a, b: a("isnan") | b("isnan"),
    "isinf": lambda a, b: a("isinf") | b("isinf"),
    "isfinite": lambda a, b: a("isfinite") & b("isfinite"),
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _turned(_sinh),
    "cos": lambda a, b: _cosh(-b, a),
    "tan": _turned(_tanh),
}

_ON_BOOL = {
    **dict.fromkeys(("add", "maximum", "fmax"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin"), "bitwise_and"),
}
_ON_INTEGERS = {"fmin": "minimum", "fmax": "maximum"}
_INTEGER_TESTS = {"isnan": False, "isinf": False, "isfinite": True}


def lower(builder: Builder, name: str, operands: list[ir.Expression]) -> ir.Expression:
    """A NumPy function of operands that already have its loop's one dtype."""
    dtype = operands[0].dtype
    if dtype == ir.FLOAT16:
        if name == "nextafter":
            raise builder.error("nextafter does not take float16. Cast to np.float32.")
        result = lower(builder, name, [builder.cast(Number(o), ir.FLOAT32) for o in operands])
        return builder.cast(Number(result), dtype) if result.dtype == ir.FLOAT32 else result
    if dtype.kind in "biu":
        if name in _INTEGER_TESTS:
            return ir.Constant(_INTEGER_TESTS[name], ir.BOOL)
        if name in ("floor", "ceil", "trunc") or (name == "absolute" and dtype.kind != "i"):
            return operands[0]
        name = (_ON_BOOL if dtype == ir.BOOL else _ON_INTEGERS).get(name, name)
    if dtype.kind != "c" and name not in REAL:
        return builder.operation(name, *operands)

    if dtype.kind == "c" and name not in COMPLEX:
        raise builder.error(f"`{name}` does not take complex numbers. Use .real, .imag or abs().")
    terms = [Term(builder, builder.share(Number(operand)).node) for operand in operands]
    if dtype.kind != "c":
        return REAL[name](*terms).node
    parts = COMPLEX[name](*(term(part) for term in terms for part in ("real", "imag")))
    if isinstance(parts, Term):
        return parts.node
    return builder.operation("complex", parts[0].node, parts[1].node)


def lower_power(builder: Builder, base: ir.Expression, exponent: object) -> ir.Expression | None:
    """`base ** exponent` for the constant exponents that NumPy also computes without pow."""
    kind = base.dtype.kind
    if exponent == 2:
        return lower(builder, "square", [base])
    if kind in "fc" and exponent in (0.5, -1, 1):
        name = {0.5: "sqrt", -1: "reciprocal", 1: "positive"}[exponent]
        return lower(builder, name, [base])
    if kind == "c" and isinstance(exponent, int | float) and exponent in range(3, 100):
        square = builder.share(Number(base)).node
        factors = []
        for bit in np.binary_repr(int(exponent))[::-1]:
            if bit == "1":
                factors.append(square)
            square = builder.share(Number(lower(builder, "square", [square]))).node
        result = factors[0]
        for factor in factors[1:]:
            result = lower(builder, "multiply", [result, factor])
        return result
    return None
