"""Each operation has NumPy's dtype and NumPy's value, but for the stated rules beyond NumPy."""

import itertools
import math

import numpy as np
import pytest

from hetmem._errors import KernelError, UnsupportedError
from hetmem._kernel import ir
from hetmem._kernel.frontend import calls, formulas
from tests.kernel.interpreting import define, run, specialise

DTYPES = sorted(ir.DTYPES, key=str)
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^"]
OPERATORS += ["==", "!=", "<", "<=", ">", ">="]
MIXED = {("int64", "uint64"), ("uint64", "int8"), ("uint8", "int8"), ("bool", "int16")}
MIXED |= {("float16", "uint8"), ("int32", "float32"), ("float64", "complex64")}
ORDERINGS = ("<", "<=", ">", ">=")


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([v for v in (0, 1, -1, 2, -7, 7, 33, 64, low, high) if v >= low], dtype)
    if dtype.kind == "c":
        return np.array([0.5 + 2j, -3 + 0.25j, -2j, 1.5, -4, 0.125 - 1j], dtype)
    top = np.finfo(dtype).max
    return np.array([0, -0.0, 1, -1, 0.3, 2.5, -7.5, top, np.inf, -np.inf, np.nan], dtype)


def pairs(left, right):
    return [side.ravel() for side in np.meshgrid(edges(left), edges(right))]


def evaluate(kernel, *args, doubles=True):
    """The values of the variable `v`, in its own dtype."""
    size = len(args[0])
    program = specialise(kernel, 1, *args, np.empty(1, "u1"), doubles=doubles)
    (dtype,) = {each.dtype for each in program.variables if each.name.endswith("_v")}
    out = np.empty(size, dtype)
    run(size, kernel, *args, out, doubles=doubles)
    return out


def expression(text):
    """Assigned twice, `v` is a variable even if its value is a constant."""
    return define(f"def k(i, x, y, out):\n    v = {text}\n    v = v\n    out[i] = v")


def assert_same(got, expected, exact=True):
    assert got.dtype == expected.dtype
    if got.dtype.kind in "biu" or (exact and got.dtype.kind == "f"):
        np.testing.assert_array_equal(got, expected)
    else:
        if got.dtype.kind == "c":  # which part of an overflow is NaN is not promised
            got, expected = (side[np.isfinite(expected)] for side in (got, expected))
        eps = float(np.finfo(got.dtype).eps)
        scale = 256 if got.dtype.kind == "c" else 4
        np.testing.assert_allclose(got, expected, rtol=scale * eps, atol=eps)


@pytest.mark.parametrize("operator", OPERATORS)
def test_operators_match_numpy(operator):
    kernel = expression(f"x[i] {operator} y[i]")
    for left, right in itertools.product(DTYPES, repeat=2):
        # One rule picks the dtype for all operators, so most meet only the telling mixtures.
        if operator not in ("+", "<") and left != right and (left.name, right.name) not in MIXED:
            continue
        x, y = pairs(left, right)
        kinds = left.kind + right.kind
        if operator == "**":
            keep = np.abs(y.astype(complex)) < 8 if "c" in kinds else (y >= 0) | ("f" in kinds)
            keep &= np.abs(x.astype(complex)) < 100 if "c" in kinds else True
            x, y = x[keep], y[keep]
        try:
            expected = eval(f"x {operator} y")
        except TypeError:
            expected = None
        if expected is None or ("c" in kinds and operator in ORDERINGS):
            with pytest.raises(KernelError):
                evaluate(kernel, x, y)
        else:
            assert_same(evaluate(kernel, x, y), expected, exact=operator != "**")


@pytest.mark.parametrize("number", [True, 3, 0.1, 2, 0.5, 1.5j])
@pytest.mark.parametrize("operator", ["+", "*", "/", "//", "**", "==", ">>"])
def test_literals_and_python_arguments_are_weak(operator, number):
    kernels = [expression(f"x[i] {operator} {number}"), expression(f"x[i] {operator} y")]
    for dtype in DTYPES:
        x = edges(dtype)
        x = x[(np.abs(x.astype(complex)) < 100) & (x != 0)] if operator == "**" else x
        try:
            expected = np.power(x, number) if operator == "**" else eval(f"x {operator} number")
        except TypeError:
            continue
        for kernel in kernels:
            assert_same(evaluate(kernel, x, number), expected, exact=operator != "**")


UFUNCS = [
    name[6:]
    for name in calls.BUILTINS
    if isinstance(getattr(np, name[6:], 0), np.ufunc)
    if name.startswith("numpy.")
]


@pytest.mark.parametrize("name", UFUNCS)
def test_numpy_functions_match_numpy(name):
    function = getattr(np, name)
    kernel = expression(f"np.{name}({', '.join(['x[i]', 'y[i]'][: function.nin])})")
    for dtype in map(np.dtype, ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8"]):
        x, y = pairs(dtype, dtype)
        if name in ("power", "reciprocal") and dtype.kind in "biu":
            x, y = x[(x != 0) & (y >= 0)], y[(x != 0) & (y >= 0)]
        try:
            expected = function(*[x, y][: function.nin])
        except TypeError:
            expected = None
        missing = dtype.kind == "c" and name not in formulas.COMPLEX and "logical" not in name
        if expected is None or missing or (name == "nextafter" and expected.dtype == "f2"):
            with pytest.raises(KernelError):
                evaluate(kernel, x, y)
        else:
            assert_same(evaluate(kernel, x, y), expected, exact=False)


@pytest.mark.parametrize("name", [key[5:] for key in calls.BUILTINS if key.startswith("math.")])
def test_math_functions_keep_their_arguments_precision(name):
    binary = name in ("atan2", "hypot", "copysign", "fmod", "pow", "nextafter")
    kernel = expression(f"math.{name}(x[i]{', y[i]' if binary else ''})")
    for dtype in ("f4", "f8"):
        x = np.array([0.125, 0.5, 0.75], dtype) + (name == "acosh")
        y = x[::-1].copy()
        expected = np.array(list(map(getattr(math, name), *[x.tolist(), y.tolist()][: 1 + binary])))
        expected = expected.astype(dtype) if expected.dtype.kind == "f" else expected
        assert_same(evaluate(kernel, x, y), expected, exact=False)


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("x[i] + i", "u1", "i8"),
        ("x[i] + len(x)", "i4", "i8"),
        ("x[i] + int(y)", "u1", "i8"),
        ("x[i] + i", "u8", "u8"),
        ("x[i] * i", "f2", "f2"),
        ("x[i] * (i / len(x))", "f4", "f4"),
        ("x[i] * (y + 1)", "u1", "u1"),
        ("x[i] * math.sqrt(2)", "f4", "f4"),
        ("x[i] * np.sqrt(2)", "f4", "f8"),
        ("x[i] * np.pi", "f4", "f4"),
        ("0.299 * x[i]", "u1", "f8"),
        ("math.sqrt(x[i])", "u1", "f8"),
        ("float(x[i]) * np.float32(2)", "f8", "f4"),
        ("x[i] if i else 0", "u1", "u1"),
        ("x[i] if i else -1", "u1", "i8"),
        ("min(x[i], 300)", "u1", "i8"),
        ("max(x[i], 0)", "f4", "f4"),
        ("(i > 0) + (i > 1)", "u1", "i8"),
        ("x.dtype.type(i)", ">i2", "i2"),
        ("abs(x[i])", "c8", "f4"),
        ("x[i].imag", "c16", "f8"),
        ("round(x[i])", "f4", "i8"),
    ],
)
def test_types_beyond_numpy(text, dtype, expected):
    assert evaluate(expression(text), np.ones(3, dtype), 2).dtype == expected


@pytest.mark.parametrize(
    ("start", "dtype", "expected"),
    [
        ("0", "u1", "i8"),
        ("0", "f4", "f4"),
        ("0", "u8", "u8"),
        ("0.0", "f4", "f4"),
        ("0.0", "u1", "f8"),
        ("x[0] * 0", "u1", "u1"),
        ("0", "c8", "c8"),
        ("y", "i2", "i8"),
    ],
)
def test_a_variable_takes_the_common_type_of_its_values(start, dtype, expected):
    kernel = define(f"""
        def k(i, x, y, out):
            v = {start}
            for j in range(len(x)):
                v += x[j]
            out[i] = v
    """)
    x = np.full(4, 200, dtype)
    assert_same(evaluate(kernel, x, 0), np.full(4, x.sum(dtype=expected)))


def test_a_later_assignment_widens_a_variable_from_the_start():
    kernel = define("""
        def k(i, x, out):
            w = x[i]
            v = w + w
            w = np.int32(1)
            out[i] = v
    """)
    assert_same(evaluate(kernel, np.array([200], "u1")), np.array([400], "i4"))


def test_integers_compare_by_value():
    x = np.array([0, 200, 255], "u1")
    assert evaluate(expression("x[i] < 300 and x[i] > -1"), x, 0).all()
    assert evaluate(expression("x[i] < y"), x, 1000).all()
    assert evaluate(expression("x[i] < y"), x.astype("u8"), 2**64 - 1).all()
    assert evaluate(expression("x[i] > -1 - i"), x.astype("u8"), 0).all()


def test_a_python_int_must_fit_the_dtype_that_it_meets():
    x = np.ones(2, "u1")
    with pytest.raises(KernelError, match="300 does not fit uint8"):
        evaluate(expression("x[i] + 300"), x, 0)
    with pytest.raises(OverflowError, match="`y` as uint8, which cannot hold 300"):
        evaluate(expression("x[i] + y"), x, 300)
    assert evaluate(expression("x[i] * 200 // (y + 1)"), x, 299).tolist() == [0, 0]


def test_integer_powers_with_negative_exponents_truncate():
    x, y = np.array([1, -1, -1, 2, 0]), np.array([-3, -3, -2, -1, -1])
    assert evaluate(expression("x[i] ** y[i]"), x, y).tolist() == [1, -1, 1, 0, 0]
    assert evaluate(expression("(i + 1) ** -1"), x[:2], 0).tolist() == [1, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        "np.clip(x, -1, 300)",
        "np.clip(x, 2, None)",
        "np.clip(x, 0.5, y)",
        "np.where(x > 1, x, y)",
        "np.round(x)",
        "np.angle(x)",
        "np.imag(x)",
    ],
)
def test_numpy_functions_that_are_not_ufuncs(text):
    kernel = expression(text.replace("x", "x[i]").replace("y", "y[i]"))
    for dtype in ("u1", "i2", "u8", "f4"):
        x, y = pairs(dtype, "i1")
        assert_same(evaluate(kernel, x, y), eval(text), exact=False)


@pytest.mark.parametrize("text", ["np.round(x, 2)", "np.round(x, decimals=-1)", "round(x, 1)"])
@pytest.mark.parametrize("dtype", ["i4", "f2", "f4", "f8"])
def test_rounding_to_decimals_has_numpys_bits(text, dtype):
    x = np.random.default_rng(0).uniform(-500, 500, 200).astype(dtype)
    want = eval(text.replace("np.", "").replace("round", "np.round"))
    assert_same(evaluate(expression(text.replace("(x", "(x[i]")), x, 0), want)


@pytest.mark.parametrize(
    ("text", "words"), [("np.round(x[i], y)", "a literal int"), ("round(i / 3, 2)", "np.round")]
)
def test_rounding_that_cannot_be_exact_is_refused(text, words):
    with pytest.raises(KernelError, match=words):
        evaluate(expression(text), np.ones(2), 1)


def test_min_and_max_are_pythons():
    x, y = pairs("f4", "f4")
    for function in (min, max):
        got = evaluate(expression(f"{function.__name__}(x[i], y[i])"), x, y)
        assert got.tobytes() == np.array(list(map(function, x, y))).tobytes()


def test_complex_integer_powers_are_products():
    x = np.array([1 + 1j, 0, -2j], "c8")
    assert evaluate(expression("x[i] ** 5"), x, 0).tolist() == [-4 - 4j, 0, -32j]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_a_store_casts_as_astype_but_floats_saturate(source):
    kernel = define("def k(i, x, y):\n    y[i] = x[i]")
    x = edges(source)
    for target in DTYPES:
        y = np.empty(len(x), target)
        run(len(x), kernel, x, y)
        expected = x.astype(target)
        if source.kind in "fc" and target.kind in "iu":
            info = np.iinfo(target)
            clamped = (
                int(min(max(v, info.min), info.max)) if v == v else 0 for v in x.real.tolist()
            )
            expected = np.array(list(clamped), target)
        np.testing.assert_array_equal(y, expected)


def test_a_stored_python_int_wraps():
    y = np.zeros(2, "u1")
    run(1, define("def k(i, y, a):\n    y[0] = -1\n    y[1] = a"), y, 300)
    assert y.tolist() == [255, 44]


def test_without_doubles_promotion_gives_singles():
    x = np.arange(3, dtype="u1")
    for text in ("0.299 * x[i]", "x[i] / 3", "math.sin(i)", "float(x[i])", "x[i] * y"):
        got = evaluate(expression(text), x, np.float64(0.1), doubles=False)
        assert got.dtype == "f4"
        np.testing.assert_allclose(got, evaluate(expression(text), x, np.float64(0.1)), rtol=1e-6)
    assert evaluate(expression("x[i] * 1j"), x, 0, doubles=False).dtype == "c8"


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("x[i]", "f8"),
        ("x[i]", ">c16"),
        ("np.float64(x[i])", "f4"),
        ("hm.private(2, float)[0]", "f4"),
        ("x[i]['a']", [("a", "f8")]),
    ],
)
def test_without_doubles_asking_for_them_is_unsupported(text, dtype):
    with pytest.raises(UnsupportedError, match=r"(?s)Use (float32|complex64).*line 2"):
        evaluate(expression(text), np.ones(2, dtype), 0, doubles=False)
