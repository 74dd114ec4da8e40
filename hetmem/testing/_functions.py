"""The math functions that kernels can call: their error bounds, test inputs and exact results."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import hetmem as hm

_Array = NDArray[Any]
_SAMPLES = 4096


def _calls(names: str, arguments: str = "a") -> list[str]:
    return [f"{'' if '.' in name else 'np.'}{name}({arguments})" for name in names.split()]


DIVISIONS = ["a / b", "a // b", "np.reciprocal(a)", "np.sqrt(a)"]
"""Exact, but for float32 on a GPU that lacks correct rounding."""

_EITHER_ZERO = _calls("minimum maximum fmin fmax", "a, b")
"""NumPy does not say which of 0.0 and -0.0 these pick."""
_EXACT = [
    *("a + b", "a - b", "a * b", "a % b", "a < b", "a == b", *DIVISIONS),
    *_calls("fabs floor ceil trunc rint sign square isnan isinf isfinite"),
    *_calls("fmod nextafter heaviside", "a, b"),
    *_EITHER_ZERO,
    *("np.signbit(a) & (a == a)", "np.copysign(a, np.fmax(b, -np.inf))", "np.ldexp(a, n)"),
    *("np.modf(a)[0]", "np.modf(a)[1]", "np.frexp(a)[0]", "np.frexp(a)[1] * np.isfinite(a)"),
]
ULPS = {
    **dict.fromkeys(_EXACT, 0),
    **dict.fromkeys(_calls("degrees radians"), 2),
    **dict.fromkeys(_calls("exp exp2 expm1 log log2 log10 log1p cbrt"), 3),
    **dict.fromkeys([*_calls("sin cos asin acos sinh cosh asinh acosh"), "np.hypot(a, b)"], 4),
    **dict.fromkeys(_calls("tan atan tanh atanh"), 5),
    "np.atan2(a, b)": 6,
    **dict.fromkeys(_calls("pow logaddexp", "a, b"), 16),
    **dict.fromkeys(_calls("math.erf math.erfc math.gamma math.lgamma"), 16),
}
"""For each expression of the floats `a` and `b` and the int `n`, the bound of docs/kernels.md."""

# A result below this size has the ulps of this size. The first two subtract terms that large, and
# drivers lose the digits and the sign of a gamma that underflows.
_FLOORS: dict[str, Callable[[_Array], Any]] = {
    "np.logaddexp(a, b)": lambda a: 1,
    "math.lgamma(a)": lambda a: np.where(a < 0, 64, 1),
    "math.gamma(a)": lambda a: (a < 0) * np.finfo(a.dtype).tiny / np.finfo(a.dtype).eps,
}
# The host's own error in ulps, where it has no wider type to compute in. It is 1 for the others.
_HOST_ULPS = {"math.erfc(a)": 5, "math.gamma(a)": 10, "math.lgamma(a)": 10}


class Inputs(NamedTuple):
    a: _Array
    b: _Array
    n: _Array


@cache
def kernel() -> Any:
    """One kernel for all of them, since a compile costs far more than a launch."""
    lines = ["def functions(i, all_a, all_b, all_n, out):"]
    lines += ["    a, b, n = all_a[i], all_b[i], all_n[i]"]
    lines += [f"    out[{row}, i] = {expression}" for row, expression in enumerate(ULPS)]
    source = "\n".join(lines) + "\n"
    names: dict[str, Any] = {"np": np, "math": math}
    exec(source, names)
    return hm.kernel(names["functions"])


@cache
def inputs(dtype: str) -> Inputs:
    """Every pair of edge values, and then samples of each range in which a function changes."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    digits, least, most = int(info.nmant), int(info.minexp), int(info.maxexp)

    def spread(low: float, high: float) -> _Array:
        """Evenly from low to high, with no wide gap."""
        return low + (np.arange(_SAMPLES) + rng.random(_SAMPLES)) * ((high - low) / _SAMPLES)

    def sizes(low: float, high: float) -> _Array:
        return np.asarray(np.exp2(spread(low, high)) * np.resize([1, -1], _SAMPLES))

    def near(points: _Array) -> _Array:
        return np.asarray(rng.permutation(points) * (1 + sizes(-digits - 1, -2)))

    edges = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 10, 1 - info.epsneg, 1 + info.eps], dtype)
    large = [0.5 - info.epsneg / 2, 2.0**digits - 0.5, 2.0**digits + 1, 2.0**31, 2.0**64]
    ends = [info.smallest_subnormal, info.tiny, info.max, np.inf]
    edges = np.concatenate([edges, np.array(large + ends, dtype)])
    edges = np.concatenate([edges, -edges, np.array([np.nan], dtype)])
    with np.errstate(all="ignore"):
        parts = [
            *(sizes(least - digits, most), sizes(least - digits, most), sizes(-30, 70)),
            *(sizes(-8, 12), spread(-1, 1), spread(-8, 8), spread(-40, 40)),
            spread(least - digits - 2, most + 2),
            near(np.sign(spread(-1, 1))),
            near(np.rint(spread(-64, 64)) * (np.pi / 2)),
            np.rint(spread(-200, 200)) / 2,
        ]
        a = rng.permutation(np.concatenate(parts)).astype(dtype)
        partners = [
            rng.permutation(a),
            a * np.exp2(rng.uniform(-12, 12, a.size)) * rng.choice([-1, 1], a.size),
            rng.uniform(least - digits, most, a.size) / np.log2(abs(a)),  # a ** b is in range
            rng.uniform(-8, 8, a.size),
            rng.integers(-40, 40, a.size) / 2,
        ]
        b = np.choose(np.arange(a.size) % len(partners), partners).astype(dtype)
    a = np.concatenate([np.repeat(edges, edges.size), a])
    b = np.concatenate([np.tile(edges, edges.size), b])
    return Inputs(
        a, b, rng.integers(-2 * most, 2 * most, a.size, np.int32) >> np.arange(a.size) % 8
    )


def _each(function: Callable[[float], float], instead: Callable[[float], float]) -> Any:
    """A function of `math` over an array, with C's results where Python raises."""

    def one(x: float) -> float:
        try:
            return function(x)
        except (OverflowError, ValueError):
            return instead(x)

    return lambda a: np.array([*map(one, a.astype(float).tolist())])


_MATH = SimpleNamespace(
    erf=_each(math.erf, float),
    erfc=_each(math.erfc, float),
    gamma=_each(math.gamma, lambda x: math.nan if x <= -1 else math.copysign(math.inf, x)),
    lgamma=_each(math.lgamma, lambda x: math.inf),
)


@cache
def expected(expression: str, dtype: str) -> tuple[_Array, int]:
    """The correctly rounded results for `inputs`, and the ulps by which they may be off."""
    a, b, n = inputs(dtype)
    wide = dtype if not ULPS[expression] else np.float64 if dtype == "float32" else np.longdouble
    names = {"np": np, "math": _MATH, "a": a.astype(wide), "b": b.astype(wide), "n": n.astype("i4")}
    with np.errstate(all="ignore"):
        exact = eval(expression, names)
        rough = ULPS[expression] and np.finfo(exact.dtype).nmant == np.finfo(dtype).nmant
        return exact.astype(dtype), _HOST_ULPS.get(expression, 1) if rough else 0


def errors(expression: str, a: _Array, actual: _Array, wanted: _Array) -> _Array:
    """In ulps. A wrong NaN, infinity or sign of zero is infinitely far off."""
    most = np.finfo(wanted.dtype).max
    floor = _FLOORS[expression](a) if expression in _FLOORS else 0
    with np.errstate(all="ignore"):
        size = np.clip(abs(wanted), floor, most / 2 * 1.5).astype(wanted.dtype)
        # An infinity is one step past the largest number, so a result near that may overflow.
        ulps = abs(np.clip(actual, -most, most) - wanted) / np.spacing(size) + np.isinf(actual)
    equal = actual == wanted
    ulps[equal | np.isnan(actual) & np.isnan(wanted)] = 0
    ulps[np.isnan(ulps)] = np.inf
    if expression not in _EITHER_ZERO:
        ulps[equal & (np.signbit(actual) != np.signbit(wanted)) & (floor == 0)] = np.inf
    return np.asarray(ulps)
