"""Every operation, and random mixtures of them, against plain NumPy scalars on edge values.

HETMEM_FUZZ=20 tries twenty times as many random kernels.
"""

import math
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.random_programs import EFFORT, Writer, define, run_in_python

pytestmark = pytest.mark.one_compiler

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["bool", *INTEGERS, "float16", "float32", "float64"]
DTYPES = [*REALS, "complex64", "complex128"]

# Adding zero hides which of 0.0 and -0.0 a minimum picks, as NumPy does not say.
EVERY = ["{a} + {b}", "{a} - {b}", "{a} * {b}", "-{a}", "{a} == {b}", "{a} != {b}"]
REAL = [
    *("{a} // {b}", "{a} % {b}", "{a} / {b}", "np.fmod({a}, {b})", "abs({a})", "np.sign({a})"),
    *("np.minimum({a}, {b}) + 0", "np.maximum({a}, {b}) + 0", "{a} if {a} < {b} else {a} + {a}"),
    *("{a} < {b}", "{a} <= {b}", "{a} > {b}", "{a} >= {b}", "not {a}"),
    *("{a} // 3", "{a} % 7", "{a} * 2 + 1", "{a} * 0.1"),
]
INTEGER = [
    *("{a} & {b}", "{a} | {b}", "{a} ^ {b}", "~{a}", "{a} << {b}", "{a} >> {b}"),
    *("{a} << 3", "{a} >> 2", "{a} ** ({b} & 63)", "({a} & 63) // (({b} & 7) + 1)"),
]
FLOAT = [
    *(f"np.{name}({{a}})" for name in ("sqrt", "floor", "ceil", "trunc", "rint")),
    *(f"np.{name}({{a}})" for name in ("isnan", "isinf", "isfinite")),
    *("np.signbit({a}) & ({a} == {a})", "np.copysign({a}, {b}) if {b} == {b} else {a}"),
    *("np.fmin({a}, {b}) + 0", "np.fmax({a}, {b}) + 0"),
]
COMPLEX = ["{a}.real", "{a}.imag", "np.conj({a})", "np.complex64({a})", "np.complex128({a})"]


def forms(dtype):
    kind = np.dtype(dtype).kind
    if kind == "c":
        return EVERY + COMPLEX
    casts = [f"np.{name}({{a}})" for name in DTYPES]
    return EVERY + REAL + (FLOAT if kind == "f" else INTEGER) + casts


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info, bits = np.iinfo(dtype), 8 * dtype.itemsize
        values = [0, 1, 2, 3, 7, 100, -1, -2, -7, bits - 1, bits, info.max // 3, 2**24 + 1]
        values += [info.min, info.min + 1, info.max - 1, info.max, 2**62 + 2**38 + 1]
        return np.array([value for value in values if info.min <= value <= info.max], dtype)
    if dtype.kind == "c":
        parts = [0.0, -0.0, 1.5, -0.1, 1e30, math.inf, math.nan]
        return np.array([complex(a, b) for a in parts for b in parts[1::2]], dtype)
    info = np.finfo(dtype)
    values = [0.0, -0.0, 1, -1, 0.1, 0.5, -1.5, 2.5, -7, 127.5, 256, -129, 65519.999, 2.0**31]
    values += [-(2.0**63), 2.0**64, 1 + 2.0**-11 + 2.0**-40, 9e-8, math.inf, -math.inf, math.nan]
    with np.errstate(over="ignore"):
        return np.array([*values, info.max, -info.max, info.tiny, info.smallest_subnormal], dtype)


def saturating(name):
    def cast(value):
        if not isinstance(value, np.floating):
            return value.astype(name)
        info = np.iinfo(name)
        number = 0 if np.isnan(value) else min(max(float(value), info.min), info.max)
        return np.dtype(name).type(int(number))

    return cast


ORACLE = SimpleNamespace(**vars(np) | {name: saturating(name) for name in INTEGERS})


def expected(expression, inputs):
    """What NumPy's scalars give, or None if they refuse these types."""
    function = eval(f"lambda {', '.join(inputs)}: {expression}", {"np": ORACLE})
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return np.array([function(*row) for row in zip(*inputs.values(), strict=True)])
        except TypeError:
            return None


def same(got, want):
    if want.dtype.kind == "c":
        return same(got.real, want.real) & same(got.imag, want.imag)
    if want.dtype.kind != "f":
        return got == want
    return (got == want) & (np.signbit(got) == np.signbit(want)) | np.isnan(got) & np.isnan(want)


def check_expressions(acc, expressions, inputs):
    """Run them all in one kernel, which has an output for each dtype and a row for each."""
    results = {}
    for expression in expressions:
        if (want := expected(expression, inputs)) is not None:
            results.setdefault(want.dtype.name, []).append((expression, want))
    lines = [
        f"def generated(i, {', '.join(f'in_{name}' for name in inputs)}, {', '.join(results)}):"
    ]
    lines += [f"    {name} = in_{name}[i]" for name in inputs]
    for dtype, rows in results.items():
        lines += [f"    {dtype}[{k}, i] = {expression}" for k, (expression, _) in enumerate(rows)]
    count = len(next(iter(inputs.values())))
    outputs = [np.zeros((len(rows), count), dtype) for dtype, rows in results.items()]
    kernel = hm.kernel(define("\n".join(lines) + "\n"))
    acc.queue.parallel_for(count, kernel, *inputs.values(), *outputs)

    failures = []
    for rows, output in zip(results.values(), outputs, strict=True):
        for (expression, want), got in zip(rows, output, strict=True):
            for k in np.flatnonzero(~same(got, want))[:1]:
                given = {name: values[k] for name, values in inputs.items() if name in expression}
                failures.append(f"{expression} with {given}: {got[k]!r}, not {want[k]!r}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_operation_on_each_pair_of_edge_values(acc, dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    check_expressions(acc, [form.format(a="a", b="b") for form in forms(dtype)], {"a": a, "b": b})


@pytest.mark.parametrize("seed", range(2 * EFFORT))
def test_random_expressions_of_mixed_dtypes(acc, seed):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    inputs = {}
    for k, dtype in enumerate(REALS):
        ordinary = (rng.standard_normal(20) * 40).astype(dtype if "float" in dtype else int)
        inputs[f"v{k:x}"] = rng.choice(np.concatenate([edges(dtype), ordinary.astype(dtype)]), 256)
    sample = {name: values[:1] for name, values in inputs.items()}

    def grow(depth):
        if not depth:
            return choose(list(inputs))
        a, b = grow(depth - 1), grow(choose(range(depth)))
        dtype = expected(a, sample).dtype
        while True:
            form = choose(forms(dtype))
            # A branch has one type in a kernel, and `not` gives a Python bool, not NumPy's.
            if not any(word in form for word in ("complex", " if ", "not ", "**")):
                expression = f"({form.format(a=a, b=b)})"
                if expected(expression, sample) is not None:
                    return expression

    check_expressions(acc, [grow(choose((1, 2, 3))) for _ in range(40)], inputs)


def test_every_float16_converts_both_ways(acc):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        # Halfway to the next one, where rounding is hardest.
        ties = (halves.astype(np.float32).view(np.uint32) + 0x1000).view(np.float32)
    check_expressions(acc, ["np.float32(a)", "np.float16(b)"], {"a": halves, "b": ties})


class Hasher(Writer):
    """Each work-item mixes the integers that it computes or loads into its own cell."""

    def touch(self):
        value = self.pick(self.number(3), f"x[{self.number()} % (2 * len(x)) - len(x)]")
        return [f"y[r, c] = (y[r, c] * 31 + {value}) % 1000003"]


def random_launch(seed):
    """The source, extent, group and arguments of a launch, and what it leaves in `y`."""
    writer = Hasher(seed, rank=1 + seed % 2, grouped=seed % 3 == 0)
    extent, group = (12, 3)[: writer.rank], (4, 3)[: writer.rank] if writer.grouped else None
    source, rng = writer.source(statements=3), np.random.default_rng(seed)
    x, d = rng.integers(0, 1000, 7), rng.integers(-5, 9, 5, dtype=np.int32)
    y, n = np.zeros((12, 3), np.int64), writer.pick(1, 2, 5)
    want = y.copy()
    run_in_python(source, extent, group, (x, want, d, n))
    return source, extent, group, (x, y, d, n), want


@pytest.mark.parametrize("seed", range(6 * EFFORT))
def test_random_control_flow(acc, seed):
    source, extent, group, arguments, want = random_launch(seed)
    acc.queue.parallel_for(extent, hm.kernel(define(source)), *arguments, group=group)
    np.testing.assert_array_equal(arguments[1], want, err_msg=source)


ULPS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt"), 3),
    **dict.fromkeys(("sin", "cos", "arcsin", "arccos", "sinh", "cosh", "hypot"), 4),
    **dict.fromkeys(("arcsinh", "arccosh"), 4),
    **dict.fromkeys(("tan", "arctan", "tanh", "arctanh"), 5),
    "arctan2": 6,
    **dict.fromkeys(("power", "erf", "erfc", "gamma"), 16),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_keep_within_their_ulps(acc, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 1000)) * 4.0 ** rng.integers(-3, 3, (2, 1000))).astype(dtype)
    lines, wanted = ["def generated(i, a, b, out):"], []
    with np.errstate(all="ignore"):
        for k, name in enumerate(ULPS):
            if hasattr(np, name):
                call = f"np.{name}({', '.join(('a[i]', 'b[i]')[: getattr(np, name).nin])})"
                exact = eval(
                    call, {"np": np, "i": ..., "a": np.longdouble(a), "b": np.longdouble(b)}
                )
            else:
                call, exact = f"math.{name}(a[i])", list(map(getattr(math, name), a.tolist()))
            lines.append(f"    out[{k}, i] = {call}")
            wanted.append(np.array(exact).astype(dtype))
        out = np.zeros((len(ULPS), len(a)), dtype)
        acc.queue.parallel_for(len(a), hm.kernel(define("\n".join(lines) + "\n")), a, b, out)
        errors = {
            name: np.where(same(got, want), 0, abs(got - want) / np.spacing(abs(want))).max()
            for name, got, want in zip(ULPS, out, wanted, strict=True)
        }
    assert {name: error for name, error in errors.items() if not error <= ULPS[name]} == {}
