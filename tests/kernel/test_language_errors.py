"""Source outside the language is refused, with its line and a way out, and never crashes."""

import textwrap

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hetmem._errors import KernelError, UnsupportedError
from hetmem._kernel import language as hm
from hetmem._kernel.frontend import library, limits
from tests.kernel.interpreting import Constant, define, run, specialise
from tests.kernel.random_programs import EFFORT

RECORD = np.dtype([("m", "f4"), ("v", "i2", (3,)), ("when", "M8[s]")])


def plain(v):
    return v


@hm.function
def endless(v):
    return endless(v)


@hm.function
def sometimes(v):
    if v > 0:
        return v


@hm.function
def both(a, b=2):
    if a > b:
        return a, b
    return b, a


OUTSIDE = {"plain": plain, "endless": endless, "sometimes": sometimes, "both": both}
OUTSIDE |= {"TABLE": np.arange(3), "PAIR": (1, 2.5), "HUGE": 10**400}


def arguments():
    x, m, p = np.ones(4, "f4"), np.ones((4, 4), "i4"), np.zeros(4, RECORD)
    return x, m, p, Constant(np.ones(4, "u1")), 3


def with_body(body):
    return define("def k(i, x, m, p, c, n):\n" + textwrap.indent(body, "    "), **OUTSIDE)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("v = x.argmax()", "a loop for a method"),
        ("v = np.sort(x)", "write a loop"),
        ("TABLE[i] = 1", "Pass it as an argument"),
        ("v = m[i, 0, 1]", r"m\[i0, i1\]"),
        ("x[i] = x + 1", "Name one element"),
        ("v = x[i:n] * 2", r"x\[k : k \+ 3\]"),
        ("v = x + m[0, :3] + (1, 2)", "Make the lengths match"),
        ("v = np.zeros(65)", "hm.private"),
        ("v = (x * 2, 1); w = v[0]; w[0] = 1", r"take a .copy\(\)"),
        ("v = m[m[i]]", "Loop over the positions"),
        ("v = x[:, None]", "not an array, a mask or None"),
        ("v = p[i][0]", "Name a field"),
        ("v = i * 0x9E3779B97F4A7C15", "Compute in np.uint64"),
        ("v, *w = x", "Take a slice"),
        ("v = sum(e for e in x if e > 0)", "`for` loop"),
        ("v = any(e > 0 for e in x)", "`for` loop"),
        ("v = m[0] * 2; v += 0.5", r"v = v \+"),
        ("v = PAIR * i", r"np.array\(t\) \* n"),
        ("v = np.cross(x if i else 1, x)", "like arrays"),
        ("v = None + 1", "is not None"),
        ("v = i is n", "with =="),
        ("v = x[::0]", "cannot be 0"),
        ("v = np.cross(x, x)", "vectors of 3"),
        ("v = x[i].view(np.uint8)", "same size"),
        ("v = p[i]['when'] + p[i]['when']", "timedelta64"),
        ("for v in i: pass", "for k in range"),
        ("print(f'{i:q}')", "Change the format"),
        ("hm.barrier('grid')", "Split the kernel in two"),
        ("hm.grid_barrier()", "Split the kernel in two"),
        ("v = [1, 2]", "hm.private"),
        ("v = sum(k for k in range(n))", "`for` loop"),
        ("v = lambda: 1", "@hm.function"),
        ("try: pass\nexcept Exception: pass", "store a flag"),
        ("import os", "Move the import"),
        ("global g", "Store into an array"),
        ("yield i", "Store results"),
        ("with x: pass", "pass them in"),
        ("for k in range(0, 3, 0): pass", "Use `while`"),
        ("for k in range(n / 2): pass", "// for division"),
        ("v = range(3)", "loop's head"),
        ("return 1", r"out\[i\] = value"),
        ("v = plain(i)", "Mark it with @hm.function"),
        ("v = PAIR[2]", "has no item 2"),
        ("v = HUGE", "Use a float"),
        ("v = 9 ** 9 ** 9", "Use a float"),
        ("v = 1 << 10**12", "Use a float"),
        ("v = missing", "not defined"),
        ("v = np.missing", "not defined"),
        ("v = v + 1", "before it is assigned"),
        ("x += 1", "Name one element"),
        ("v = i + 'a'", "not a string"),
        ("v = x[x[i]]", r"int\(v\)"),
        ("v = x[i > 0]", "must be an integer"),
        ("v = x[i] & 1", "Cast first"),
        ("v = m[0, 0] ** -1", "Cast it to a float"),
        ("v = 1j < x[i]", "complex"),
        ("r, q = i", "extent has 1 dimension"),
        ("v = p[i].m", r'p\[i\]\["name"\]'),
        ("v = p[i]['mass']", r"one of \['m', 'v', 'when'\]"),
        ("x[i] = p[i]", "Name a field"),
        ("c[i] = 1", "read-only"),
        ("hm.barrier", r"call it with \(\)"),
        ("v = hm.local_id(1)", "no axis 1"),
        ("v = hm.local(n, 'f4')", r"hm.Local\(shape, dtype\)"),
        ("v = hm.local(0, 'f4')", "1 or more"),
        ("v = hm.private(4, 'U3')", "numeric dtype"),
        ("v = hm.private(10**6, 'f4')", "4,000,000 bytes, and the limit is 16,384"),
        ("hm.atomic_add(c, i, 1)", "32- or 64-bit"),
        ("hm.atomic_add(x[i], 1)", "missing a required argument"),
        ("v = math.sqrt(1, 2)", "too many"),
        ("v = both(1, 2, 3)", r"both\(a, b\)"),
        ("v = endless(i)", "Write a loop"),
        ("v = sometimes(i)", "End it with a `return`"),
    ],
)
def test_a_refusal_names_the_line_and_the_way_out(body, advice):
    with pytest.raises(KernelError, match=advice) as caught:
        specialise(with_body("pass\n" + body), 1, *arguments())
    assert f'>", line 3\n    {body.splitlines()[0]}' in str(caught.value)


def test_an_error_in_a_helper_names_the_helpers_file_too():
    with pytest.raises(KernelError) as caught:
        specialise(with_body("both(x, 1)"), 1, *arguments())
    line = both.__code__.co_firstlineno + 2
    assert str(caught.value).endswith(f'File "{__file__}", line {line}\n    if a > b:')


@pytest.mark.parametrize(
    "head", ["def k()", "def k(i, *xs)", "def k(i, **xs)", "def k(*, i)", "async def k(i, x)"]
)
def test_a_kernel_has_plain_parameters(head):
    with pytest.raises(KernelError, match="line 1"):
        specialise(define(head + ": pass"), 1, 1)


def test_wrong_arguments_are_type_errors():
    kernel = define("def k(i, x, y): pass")
    with pytest.raises(TypeError, match=r"takes 2 argument\(s\) after the index \(x, y\), and 1"):
        specialise(kernel, 1, 1)
    with pytest.raises(TypeError, match=r"`y` of kernel `k` is <U1"):
        specialise(kernel, 1, 1, np.zeros(1, "U1"))
    with pytest.raises(TypeError, match="parallel_for"):
        kernel(0, 1, 2)
    with pytest.raises(TypeError, match="made by `def`"):
        hm.kernel(np.sin)
    with pytest.raises(KernelError, match="Use `def`"):
        hm.kernel(lambda i: None)


def test_intrinsics_have_no_meaning_outside_a_kernel():
    for call in (hm.barrier, hm.local_id, lambda: hm.atomic_add(np.ones(1), 0, 1)):
        with pytest.raises(KernelError, match="only inside a kernel"):
            call()


def test_a_long_sum_is_not_nesting():
    x = np.ones(1)
    run(1, define("def k(i, x):\n    x[i] = " + " + ".join(["x[i]"] * 500)), x)
    assert x[0] == 500


def test_nesting_just_within_the_limit_runs():
    depth = limits.NESTING - 5
    body = "".join(f"{' ' * k}if i >= {k % 2}:\n" for k in range(depth)) + " " * depth + "x[i] = 7"
    x, *rest = arguments()
    run(2, with_body(body), x, *rest)
    assert x.tolist() == [1, 7, 1, 1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("v = " + "abs(" * 70 + "i" + ")" * 70, "nest more than 60"),
        ("if i == 0: pass\n" + "elif i == 1: pass\n" * 100, "nest more than 60"),
        ("v = " + " < ".join(["i"] * 100), "nest more than 60"),
        ("#" + "-" * limits.SOURCE_CHARACTERS + "\npass", "the limit is 200,000"),
        ("t0 = i, i\n" + "".join(f"t{k + 1} = t{k}, t{k}\n" for k in range(40)), "at most 256"),
    ],
    ids=["calls", "elif", "comparisons", "text", "tuples"],
)
def test_limits_are_refused(body, message):
    with pytest.raises(KernelError, match=message):
        specialise(with_body(body), 1, *arguments())


def test_helpers_that_double_at_each_level_hit_the_size_limit():
    helpers = "".join(
        f"@hm.function\ndef f{k + 1}(v):\n    a = f{k}(v)\n    return f{k}(a)\n" for k in range(17)
    )
    kernel = define(f"@hm.function\ndef f0(v): return v + 1\n{helpers}def k(i):\n    f17(i)")
    with pytest.raises(KernelError, match="more than 50,000 operations"):
        specialise(kernel, 1)


def test_any_python_name_is_safe_in_the_ir():
    kernel = define("""
        def größe(i, int, __global, 变量):
            float = int[i] + 1
            _ = hm.private(1, "f4")
            __global[i] = float * 变量
        k = größe
    """)
    x, y = np.ones(2), np.zeros(2)
    run(2, kernel, x, y, 3)  # which also holds each IR name to a strict pattern
    assert y.tolist() == [6, 6]


NAMES = ["i", "x", "m", "p", "c", "n", "v", "w"]
ATOMS = [
    *NAMES, *OUTSIDE, "v", "w", "x[i]", "m[i, 0]", "c[0]", "p[i]", "p[i]['v']", "np", "np.float16",
    "np.uint64", "np.complex64", "0", "1", "-1", "2", "300", "2**63", "2**70", "10**308", "0.5",
    "1e999", "1j", "True", "None", "...", "'m'", "'f4'", "b''", "()",
    "m[i]", "x[i:]", "x[:2]", "m[:, 1]", "p[i]['when']", "(w := x[:3])",
]  # fmt: skip
CALLS = [k.replace("numpy", "np").replace("hetmem", "hm") for k in library.FUNCTIONS]
CALLS += ["both", "sometimes", "np.uint8", "np.float16", "np.complex64", "np.bool_", "min", "int"]
SIGNS = ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "==", "<", "and", "or"]
SIGNS += ["in", "is", "@"]


def spelled(template, *parts):
    return st.tuples(*parts).map(lambda filled: template.format(*filled))


def compound(inner):
    return st.one_of(
        spelled("({} {} {})", inner, st.sampled_from(SIGNS), inner),
        spelled("({} {})", st.sampled_from(["-", "+", "~", "not"]), inner),
        spelled("({} if {} else {})", inner, inner, inner),
        spelled("({} < {} <= {})", inner, inner, inner),
        spelled("({})[{}]", inner, inner),
        spelled("({}, {})", inner, inner),
        spelled("({}).{}", inner, st.sampled_from(["shape", "size", "dtype", "imag", "ndim", "T"])),
        spelled("{}({})", st.sampled_from(CALLS), st.lists(inner, max_size=3).map(", ".join)),
    )


EXPRESSIONS = st.recursive(st.sampled_from(ATOMS), compound, max_leaves=4)
TARGETS = st.sampled_from(
    [*NAMES, "v, w", "m[i]", "x[1:]", "w[0]", "x[i]", "m[v, w]", "p[i]", "p[i]['v'][1]", "x.real"]
)
SIMPLE = st.one_of(
    spelled("{} = {}", TARGETS, EXPRESSIONS),
    spelled("{} += {}", st.sampled_from(["v", "w", "x[i]", "p[0]"]), EXPRESSIONS),
    EXPRESSIONS,
)
STATEMENTS = st.one_of(
    SIMPLE,
    spelled("if {}: {}\nelse: return", EXPRESSIONS, SIMPLE),
    spelled("while {}: {}; break", EXPRESSIONS, SIMPLE),
    spelled("for v in {}: {}\nelse: w = None", EXPRESSIONS, SIMPLE),
    spelled("for v in range({}): {}; break", EXPRESSIONS, SIMPLE),
)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::hetmem.KernelWarning")
@settings(
    max_examples=250 * EFFORT, derandomize=True, deadline=None, suppress_health_check=HealthCheck
)
@given(st.lists(STATEMENTS, min_size=1, max_size=2), st.booleans(), st.booleans())
def test_random_source_runs_or_is_refused(statements, doubles, checked):
    kernel = with_body("\n".join(["v = i", "w = x[i]", *statements]))
    try:
        run(4, kernel, *arguments(), group=2, doubles=doubles, checked=checked)
    except (KernelError, UnsupportedError) as error:
        assert ", line " in str(error)
