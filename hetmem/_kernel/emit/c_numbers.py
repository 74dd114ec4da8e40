"""Spells types, numbers, casts and operations in C, so that they mean what they do in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite
from string import Template
from typing import NamedTuple

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis.affine import Interval
from hetmem._kernel.analysis.integers import within
from hetmem._kernel.ir import LIMITS
from hetmem.backend import Dialect

INT32: ir.DType = np.dtype("int32")
UINT32: ir.DType = np.dtype("uint32")
UINT8: ir.DType = np.dtype("uint8")


class Text(NamedTuple):
    """A C expression that is safe as any operand. An int64 that fits may be held as an int32."""

    code: str
    dtype: ir.DType


_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
    **{"greater": ">", "greater_equal": ">="},
    **{"floor_divide": "/", "remainder": "%", "fmod": "%", "left_shift": "<<", "right_shift": ">>"},
}

# The bodies of functions of `a`, or of `a` and `b`, of type $T. $U is the unsigned type of that
# size, and $W one that C does not promote to int, whose arithmetic wraps. $f is the suffix of math
# functions. `hm_NAME_$D` is another of these functions.
_INTEGER = {
    "add": "return ($T)(($W)a + ($W)b);",
    "subtract": "return ($T)(($W)a - ($W)b);",
    "multiply": "return ($T)(($W)a * ($W)b);",
    "negative": "return ($T)(0 - ($W)a);",
    "minimum": "return a < b ? a : b;",
    "maximum": "return a > b ? a : b;",
    "left_shift": "return ($U)b < $BITS ? ($T)(($W)a << b) : ($T)0;",
}
_POWER = """$W base = ($W)a, result = 1;
    for (; b; b >>= 1, base *= base)
        if (b & 1) result *= base;
    return ($T)result;"""
_BODIES = {
    "u": _INTEGER
    | {
        "absolute": "return a;",
        "floor_divide": "return b ? ($T)(a / b) : ($T)0;",
        "remainder": "return b ? ($T)(a % b) : ($T)0;",
        "fmod": "return hm_remainder_$D(a, b);",
        "right_shift": "return b < $BITS ? ($T)(a >> b) : ($T)0;",
        "power": _POWER,
    },
    "i": _INTEGER
    | {
        "nat_add": "return $EITHER_IS_NAT ? (a < b ? a : b) : hm_add_$D(a, b);",
        "nat_maximum": "return $EITHER_IS_NAT ? (a < b ? a : b) : a > b ? a : b;",
        "absolute": "return a < 0 ? hm_negative_$D(a) : a;",
        "floor_divide": """if (b == 0 || b == -1) return hm_multiply_$D(a, b);
    return ($T)(a / b - (a % b != 0 && (a < 0) != (b < 0)));""",
        "remainder": """$T r = hm_fmod_$D(a, b);
    return r != 0 && (r < 0) != (b < 0) ? ($T)(r + b) : r;""",
        "fmod": "return b == 0 || b == -1 ? ($T)0 : ($T)(a % b);",
        "right_shift": "return ($T)(a >> (($U)b < $BITS ? b : $BITS - 1));",
        "power": "if (b < 0) return a == -1 && b & 1 ? a : ($T)(a == 1 || a == -1);\n    " + _POWER,
    },
    "f": {
        "minimum": "return a < b || a != a ? a : b;",
        "maximum": "return a > b || a != a ? a : b;",
        # An approximate logarithm may come out above 0.
        "normal_radius": "return sqrt$f(fabs$f(2 * log$f(a)));",
        "isnan": "return a != a;",
        "isinf": "return hm_bits_$D(a) << 1 == $INFINITY << 1;",
        "isfinite": "return hm_bits_$D(a) << 1 < $INFINITY << 1;",
        "signbit": "return (int)(hm_bits_$D(a) >> ($BITS - 1));",
        "remainder": """$T r = fmod$f(a, b);
    if (r == 0) return copysign$f(($T)0, b);
    return (r < 0) != (b < 0) ? r + b : r;""",
        "floor_divide": """if (b == 0) return a / b;
    $T r = fmod$f(a, b), q = (a - r) / b;
    if (r != 0 && (r < 0) != (b < 0)) q -= 1;
    if (q == 0) return copysign$f(($T)0, a / b);
    $T whole = floor$f(q);
    return q - whole > 0.5f ? whole + 1 : whole;""",
    },
}
_C_FUNCTIONS = {"absolute": "fabs", "power": "pow"}

_FLOAT16_TO_FLOAT32 = """hm_uint32 size = a & 0x7fffu, bits = (size << 13) + 0x38000000u;
    if (size >= 0x7c00u) bits = size << 13 | 0x7f800000u;
    if (size < 0x400u) bits = hm_bits_float32((float)size * 5.9604644775390625e-8f);
    return hm_from_bits_float32(bits | (hm_uint32)(a & 0x8000u) << 16);"""
# Adding a half leaves a subnormal's digits, rounded by the hardware, in the lowest bits.
_FLOAT32_TO_FLOAT16 = """hm_uint32 all = hm_bits_float32(a), size = all & 0x7fffffffu;
    hm_uint32 bits = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
    if (size < 0x38800000u) bits = hm_bits_float32(hm_from_bits_float32(size) + 0.5f) & 0x7ffu;
    if (size >= 0x477ff000u) bits = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
    return (hm_float16)(bits | (all >> 16 & 0x8000u));"""
# Rounding to odd first makes the second rounding the only one that counts.
_FLOAT64_TO_FLOAT16 = """float near = (float)a;
    hm_uint32 bits = hm_bits_float32(near);
    if (a == a && (double)near != a) bits = (bits - (fabs((double)near) > fabs(a))) | 1;
    return $shorten(hm_from_bits_float32(bits));"""


def fits_int32(*bounds: Interval) -> bool:
    """Whether int32 holds these values, and still has room to tell them from ones that wrap."""
    return all(abs(end) < (1 << 31) - 1 for interval in bounds for end in interval)


class Numbers:
    """Writes expressions, and collects the definitions that they need."""

    def __init__(self, dialect: Dialect, fast_math: bool = False) -> None:
        self.dialect = dialect
        self._fast = dict(dialect.fast_functions) if fast_math else {}
        self.definitions: dict[str, str] = {}
        """By name, each after those that it uses."""
        for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, dialect.int64)):
            self.definitions[f"int{bits}"] = (
                f"typedef {'signed ' * (bits == 8)}{name} hm_int{bits};\n"
                f"typedef unsigned {name} hm_uint{bits};"
            )

    def type(self, dtype: ir.DType) -> str:
        """A bool is an int that is 0 or 1, and a float16 is its bits."""
        name = dtype.name
        if name == "float16":
            self.definitions[name] = "typedef hm_uint16 hm_float16;"
        elif dtype.kind == "c":
            part = self.type(ir.part_of(dtype))
            self.definitions[name] = f"typedef struct {{ {part} re, im; }} hm_{name};"
        return {"bool": "int", "float32": "float", "float64": "double"}.get(name, f"hm_{name}")

    def define(self, name: str, result: str, parameters: str, body: str) -> str:
        """Add a function, unless the dialect's prelude has a macro of that name."""
        if name not in self.definitions:
            text = f"{self.dialect.function} {result} {name}({parameters}) {{\n    {body}\n}}"
            replaceable = name in self.dialect.prelude
            self.definitions[name] = f"#ifndef {name}\n{text}\n#endif" if replaceable else text
        return name

    def function(self, name: str, dtype: ir.DType) -> str:
        """The function for an operation of `_BODIES`."""
        symbol = f"hm_{name}_{dtype.name}"
        if symbol in self.definitions:
            return symbol
        bodies, size = _BODIES[dtype.kind], dtype.itemsize
        for other in bodies:
            if f"hm_{other}_$D" in bodies[name]:
                self.function(other, dtype)
        if "hm_bits" in bodies[name]:
            self.bits(dtype)
        held = self.type(dtype)
        body = Template(bodies[name]).substitute(
            T=held,
            D=dtype.name,
            U=self.type(ir.unsigned(size)),
            W=self.type(ir.unsigned(max(size, 4))),
            BITS=8 * size,
            EITHER_IS_NAT="(hm_uint64)(a < b ? a : b) == (hm_uint64)1 << 63",
            f=self._suffix(dtype),
            INFINITY="0x7f800000u" if size == 4 else "(hm_uint64)0x7ff0000000000000u",
        )
        result = "int" if name.startswith(("is", "signbit")) else held
        parameters = ", ".join(f"{held} {letter}" for letter in "ab"[: ir.OPERATIONS[name]])
        return self.define(symbol, result, parameters, body)

    def _suffix(self, dtype: ir.DType) -> str:
        return self.dialect.float_suffix if dtype == ir.FLOAT32 else ""

    def bits(self, dtype: ir.DType) -> str:
        """What goes before a bracketed real number to give its bits, as an unsigned integer."""
        return self._reinterpret(f"hm_bits_{dtype.name}", dtype, ir.unsigned(dtype.itemsize))

    def from_bits(self, dtype: ir.DType) -> str:
        return self._reinterpret(f"hm_from_bits_{dtype.name}", ir.unsigned(dtype.itemsize), dtype)

    def _reinterpret(self, name: str, source: ir.DType, target: ir.DType) -> str:
        old, new = self.type(source), self.type(target)
        if not {source, target} & {ir.FLOAT32, ir.FLOAT64}:
            return f"({new})"
        body = f"union {{ {old} a; {new} b; }} both;\n    both.a = a;\n    return both.b;"
        return self.define(name, new, f"{old} a", body)

    def constant(self, value: bool | int | float | complex, dtype: ir.DType) -> Text:
        if dtype.kind == "c":
            parts = [self.constant(part, ir.part_of(dtype)) for part in (value.real, value.imag)]
            return self.operation("complex", parts, dtype)
        value = value.real
        if dtype.kind == "f":
            if dtype != ir.FLOAT16 and isfinite(value):
                return Text(f"({float(value)!r}{'f' * (dtype == ir.FLOAT32)})", dtype)
            bits = int(np.array(value, dtype).view(ir.unsigned(dtype.itemsize)))
            return Text(f"{self.from_bits(dtype)}({bits:#x}u)", dtype)
        number = int(value)
        digits = f"{number}{'u' * (dtype.kind == 'u')}" if number >= 0 else f"({number})"
        if number in (-1 << 31, -1 << 63):
            digits = f"({number + 1} - 1)"
        if dtype in (INT32, UINT32, ir.BOOL):
            return Text(digits, dtype)
        return Text(f"(({self.type(dtype)}){digits})", dtype)

    def cast(self, value: Text, dtype: ir.DType) -> Text:
        code, source = value
        if source == dtype:
            return value
        if dtype.kind == "b":
            return Text(f"({code} != 0)", dtype)
        old, new = self.type(source), self.type(dtype)
        if dtype.kind == "c":
            part = self.type(ir.part_of(dtype))
            body = f"{new} z = {{({part})a.re, ({part})a.im}};\n    return z;"
        elif ir.FLOAT16 in (source, dtype):
            self.bits(ir.FLOAT32)
            self.from_bits(ir.FLOAT32)
            body = _FLOAT16_TO_FLOAT32 if source == ir.FLOAT16 else _FLOAT32_TO_FLOAT16
            if source == ir.FLOAT64:
                shorten = self.cast(Text("", ir.FLOAT32), dtype).code.removesuffix("()")
                body = Template(_FLOAT64_TO_FLOAT16).substitute(shorten=shorten)
        elif source.kind == "f" and dtype.kind in "iu":
            least, most = LIMITS[dtype]
            low, high = (self.constant(float(end), source).code for end in (least, most + 1))
            body = (
                f"if (a >= {high}) return {self.constant(most, dtype).code};\n"
                f"    if (a <= {low}) return {self.constant(least, dtype).code};\n"
                f"    return a == a ? ({new})a : ({new})0;"
            )
        else:
            return Text(f"(({new}){code})", dtype)
        name = self.define(f"hm_{source.name}_to_{dtype.name}", new, f"{old} a", body)
        return Text(f"{name}({code})", dtype)

    def fuses(self, dtype: ir.DType) -> bool:
        return dtype.kind == "f" and "fma" in self._fast

    def operation(
        self,
        name: str,
        operands: Sequence[Text],
        dtype: ir.DType,
        bounds: Sequence[Interval] | None = None,
    ) -> Text:
        """`bounds` are those of integer operands and then of the result, if they are known."""
        held, codes = operands[0].dtype, [operand.code for operand in operands]
        arguments = ", ".join(codes)
        if name in ("real", "imag"):
            return Text(f"{codes[0]}.{name[:2]}", dtype)
        if name in ("bits", "from_bits"):
            change = self.bits(held) if name == "bits" else self.from_bits(dtype)
            return Text(f"({change}({arguments}))", dtype)
        if held == ir.FLOAT32 and name in self._fast:
            return Text(f"{self._fast[name]}({arguments})", dtype)
        if name == "multiply_add":
            a, b, c = codes
            fused = dict(self.dialect.fast_functions).get("fma")
            code = f"{fused}{self._suffix(dtype)}({arguments})" if fused else f"({a} * {b} + {c})"
            return Text(code, dtype)
        if name == "multiply_wide":
            parameters, body = "hm_uint32 a, hm_uint32 b", "return (hm_uint64)a * b;"
            multiply = self.define("hm_multiply_wide", "hm_uint64", parameters, body)
            return Text(f"{multiply}({arguments})", dtype)
        if name == "complex":
            whole, part = self.type(dtype), self.type(held)
            body = f"{whole} z = {{a, b}};\n    return z;"
            make = self.define(f"hm_make_{dtype.name}", whole, f"{part} a, {part} b", body)
            return Text(f"{make}({arguments})", dtype)
        if name in _BODIES.get(held.kind, ()) and not (bounds and _plain(name, held, bounds)):
            return Text(f"{self.function(name, held)}({arguments})", dtype)
        if name == "invert":
            code = f"({'!' if held.kind == 'b' else '~'}{arguments})"
        elif name == "negative":
            code = f"(-{arguments})"
        elif name in _INFIX and not (held.kind == "f" and name == "fmod"):
            code = f"({codes[0]} {_INFIX[name]} {codes[1]})"
        else:
            code = f"{_C_FUNCTIONS.get(name, name)}{self._suffix(held)}({arguments})"
        if dtype.kind in "iu" and dtype.itemsize < 4:
            code = f"(({self.type(dtype)}){code})"
        return Text(code, dtype)


def _plain(name: str, dtype: ir.DType, bounds: Sequence[Interval]) -> bool:
    """Whether C's own operator gives NumPy's result for integers within these bounds."""
    a, b, wraps = bounds[0], bounds[-2], bounds[-1] == LIMITS[dtype]
    if name in ("add", "subtract", "multiply", "negative"):
        return not wraps
    if name in ("floor_divide", "remainder", "fmod"):
        return a[0] >= 0 and b[0] > 0
    if name in ("left_shift", "right_shift") and within(b, (0, 8 * dtype.itemsize - 1)):
        return name == "right_shift" or (a[0] >= 0 and not wraps)
    return False
