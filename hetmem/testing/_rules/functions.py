"""Rules for the accuracy of math functions, over the whole range of each float type."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmem.testing import _functions, _kernels
from hetmem.testing._rule import Violation, equal, expect_none, needs, rule
from hetmem.testing._subject import Subject

_ROUGH_DIVISION_ULPS = 3


def _subnormal(x: Any) -> Any:
    return (x != 0) & (abs(x) < np.finfo(x.dtype).tiny)


def _violations(s: Subject, dtype: str, *, subnormal: bool) -> list[Violation]:
    """One for each function that is off, among the cases with a subnormal or among the others."""
    inputs = _functions.inputs(dtype)
    out = np.zeros((len(_functions.ULPS), inputs.a.size), dtype)
    s.run(inputs.a.size, _functions.kernel(), *inputs, out)
    opencl_gpu = s.info.type != "cpu" and "opencl-c" in s.info.languages
    found = []
    for (expression, bound), actual in zip(_functions.ULPS.items(), out, strict=True):
        if opencl_gpu and dtype == "float32" and expression in _functions.DIVISIONS:
            bound = _ROUGH_DIVISION_ULPS
        wanted, doubt = _functions.expected(expression, dtype)
        differ = np.flatnonzero(actual.view(f"u{out.itemsize}") != wanted.view(f"u{out.itemsize}"))
        a, b, n, actual, wanted = (x[differ] for x in (*inputs, actual, wanted))
        names = compile(expression, "", "eval").co_names
        used = {name: x for name, x in zip("abn", (a, b, n), strict=True) if name in names}
        tiny = _subnormal(a) | _subnormal(wanted) | _subnormal(b) & ("b" in used)
        errors = np.where(tiny == subnormal, _functions.errors(expression, a, actual, wanted), 0)
        if (wrong := errors > bound + doubt).any():
            worst = errors.argmax()
            given = ", ".join(f"{name} = {x[worst]!s}" for name, x in used.items())
            found.append(
                Violation(
                    f"{expression} in {dtype} is wrong for {wrong.sum()} inputs, with a from "
                    f"{np.fmin.reduce(a[wrong])!s} to {np.fmax.reduce(a[wrong])!s}. At {given}",
                    f"{wanted[worst]!s}, within {bound} ulps",
                    f"{actual[worst]!s}, which is {errors[worst]:.3g} ulps off",
                )
            )
    return found


@rule("math.float32")
def float32(s: Subject) -> None:
    """Each float32 function keeps within its stated ulps over its whole range, and has C's results
    for zeros, infinities and NaN."""
    expect_none(_violations(s, "float32", subnormal=False))


@rule("math.float64")
def float64(s: Subject) -> None:
    """With `doubles`, each float64 function keeps within its stated ulps over its whole range, and
    has C's results for zeros, infinities and NaN."""
    needs(s.info.doubles, "the device has no float64")
    expect_none(_violations(s, "float64", subnormal=False))


@rule("math.subnormals")
def subnormals(s: Subject) -> None:
    """Subnormal inputs and results are not flushed to zero: in float32 with `subnormals`, and in
    float64 with `doubles`."""
    dtypes = ["float32"] * s.info.subnormals + ["float64"] * s.info.doubles
    needs(dtypes, "the device flushes float32 subnormals, and has no float64")
    expect_none([each for dtype in dtypes for each in _violations(s, dtype, subnormal=True)])


@rule("math.float16")
def float16(s: Subject) -> None:
    """Every float16 widens exactly, and a float32 rounds to the nearest one, with ties to even."""
    halves = np.tile(np.arange(1 << 16, dtype="u2"), 3).view("f2")
    with np.errstate(all="ignore"):
        # Just below, at and just above the point halfway to the next float16.
        steps = np.repeat(np.array([0xFFF, 0x1000, 0x1001], "u4"), 1 << 16)
        singles = (halves.astype("f4").view("u4") + steps).view("f4")
        singles[_subnormal(singles)] = 0
        widened, rounded = np.zeros_like(singles), np.zeros_like(halves)
        s.run(halves.size, _kernels.convert, halves, singles, widened, rounded)
        equal("float32 of the float16 whose bits are the index", widened, halves.astype("f4"))
        equal("float16 of a float32 near a tie", rounded, singles.astype("f2"))


@rule("math.fast")
def fast(s: Subject) -> None:
    """Under `fast_math`, each of the dialect's `fast_functions` is the function that it is named
    for, to two digits."""
    needs(s.info.dialect and s.info.dialect.fast_functions, "the dialect has no fast functions")
    a = np.concatenate([np.linspace(0.1, 0.8, 32), np.linspace(1.9, 2.9, 32)]).astype("f4")
    models = {name: getattr(np, name)(a) for name in _kernels.FAST_FUNCTIONS}
    models |= {"divide": 3 / a, "fma": a * (a + 1) + 5}
    s.run(a.size, _kernels.approximate, a, out := np.zeros((len(models), a.size), "f4"))
    for (name, model), actual in zip(models.items(), out, strict=True):
        equal(f"the fast {name} of 64 numbers from 0.1 to 2.9", actual, model, tolerance=0.01)
