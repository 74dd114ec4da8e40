"""Declares the math functions that a kernel calls, with their vector forms where those will do."""

from __future__ import annotations

import re

from hetmem_multicore._compiler import Compiler

_VECTOR = "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan asin acos atan sinh cosh tanh"
_VECTOR += " asinh acosh atanh erf erfc pow atan2 hypot"
"""Those that glibc has vector forms of."""
_WIDENED = ("log", "log10", "cbrt")
"""Their float32 vector forms reach or exceed the documented ulps, so float64's serve."""
_OTHERS = "fabs sqrt floor ceil trunc rint tgamma lgamma fmod copysign nextafter fmin fmax fma"
_OPERANDS = dict.fromkeys(["pow", "atan2", "hypot", "fmod", "copysign", "nextafter"], 2)
_OPERANDS |= {"fmin": 2, "fmax": 2, "fma": 3}


def _called(names: str, text: str) -> list[tuple[str, str]]:
    """Each function's name for float64, and its suffix."""
    return sorted(set(re.findall(rf"\b({names.replace(' ', '|')})(f?)\(", text)))


def vectorisable(text: str) -> frozenset[str]:
    return frozenset(name + suffix for name, suffix in _called(_VECTOR, text))


def declarations(text: str, compiler: Compiler) -> str:
    """They take the place of math.h, which is slow to read and may not be installed."""
    lines, vector = [], vectorisable(text)
    for name in _WIDENED:
        if f"{name}f" in vector and compiler.is_gcc and compiler.vector_math:
            lines.append(f"#define {name}f(x) ((float){name}(x))")
            text, vector = text.replace(f"{name}f(", f"{name}("), vector | {name}
    for name, suffix in _called(f"{_VECTOR} {_OTHERS}", text):
        held, count, symbol = "float" if suffix else "double", _OPERANDS.get(name, 1), name + suffix
        signature = f"({', '.join([held] * count)})"
        narrowest = f"_ZGVbN{4 if suffix else 2}{'v' * count}_{symbol}"
        if not (symbol in vector and compiler.is_gcc and hasattr(compiler.vector_math, narrowest)):
            lines.append(f"{held} {symbol}{signature};")
            continue
        attributes = '__attribute__((const, nothrow, simd("notinbranch")))'
        if name == "cos" and f"sin{suffix}" in vector:
            # GCC would join the two into `sincos`, which it cannot vectorise.
            lines.append(f'{held} mc_{symbol}{signature} __asm__("{symbol}") {attributes};')
            lines.append(f"#define {symbol} mc_{symbol}")
        else:
            lines.append(f"{held} {symbol}{signature} {attributes};")
    return "\n".join(lines)
