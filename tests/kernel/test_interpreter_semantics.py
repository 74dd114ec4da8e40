"""The interpreter gives what plain Python gives, one work-item after another, on any layout."""

import itertools
import textwrap
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hetmem._errors import KernelError
from hetmem._kernel import interpreter, ir
from hetmem._kernel.contract import ArrayLayout, Call, Options
from hetmem._kernel.interpreter import batch
from tests.kernel.interpreting import Constant, Local, define, place, run, specialise

PARTICLE = [("tag", "u1"), ("mass", ">f8"), ("at", "f4", (2, 3)), ("spin", [("up", "?")])]


@pytest.fixture(params=[5, 1 << 16], ids=["small batches", "one batch"])
def batched(request, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_LANES", request.param)


def assert_as_python(extent, kernel, *arrays):
    expected = [array.copy() for array in arrays]
    with np.errstate(all="ignore"):
        for index in np.ndindex(extent):
            kernel.__wrapped__(index if len(index) > 1 else index[0], *expected)
    run(extent, kernel, *arrays, checked=True)
    for got, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def spelled(template, *parts):
    return st.tuples(*parts).map(lambda filled: template.format(*filled))


def values(helper):
    atoms = ["a", "b", "r", "c", "j", "1", "3", "x[r, c]", "y[r, c]", "x[-1 - r, (c + j) % 6]"]
    atoms += ["f(b, r, c, x, y)"] * 2 if helper else []
    signs = st.sampled_from(["+", "-", "&", "and", "or"])
    return st.recursive(
        st.sampled_from(atoms),
        lambda v: st.one_of(
            spelled("({} {} {})", v, signs, v),
            spelled("({} * -2 % 5)", v),
            spelled("({} if {} > {} else {})", v, v, v, v),
            spelled("int({} < {} <= {})", v, v, v),
            spelled("min({}, {})", v, v),
        ),
        max_leaves=4,
    )


VALUES = {helper: values(helper) for helper in (False, True)}


@st.composite
def blocks(draw, leave, depth=0, looping=False):
    value, lines = VALUES[leave == "return"], []

    def inside(looping):
        return textwrap.indent(draw(blocks(leave, depth + 1, looping)), "    ")

    for _ in range(draw(st.integers(1, 3))):
        kind = draw(st.integers(0, 6 if depth < 2 else 3))
        if kind < 2:
            lines.append(f"{draw(st.sampled_from(['a =', 'b +=', 'y[r, c] +=']))} {draw(value)}")
        elif kind == 2:
            lines.append(f"a, y[r, c], b = b, a, {draw(value)}")
        elif kind == 3:
            jump = draw(st.sampled_from([leave, "break", "continue"] if looping else [leave]))
            lines.append(f"if {draw(value)} % 3 == 0: {jump}")
        elif kind == 4:
            lines.append(f"if {draw(value)} > 1:\n{inside(looping)}\nelse:\n{inside(looping)}")
        elif kind == 5:
            bounds = draw(st.sampled_from(["3", "c, 4", "a % 4", "r, -1, -2", "0, 4, 1 + b % 2"]))
            lines.append(f"for {draw(st.sampled_from('jq'))} in range({bounds}):\n{inside(True)}")
        else:
            head = f"n{depth} = 0\nwhile n{depth} < {draw(value)} % 4 and n{depth} < 3:"
            lines.append(f"{head}\n    n{depth} += 1\n{inside(True)}")
    return "\n".join(lines)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(blocks("return a - b"), blocks("return"))
def test_random_control_flow_matches_python(helper, body):
    helper = f"b = j = 2\n{helper}\nreturn a"
    body = f"r, c = i\na, b, j = r, x[i], 0\n{body}\ny[i] += a + 3 * b + j"
    kernel = define(
        f"@hm.function\ndef f(a, r, c, x, y):\n{textwrap.indent(helper, '    ')}\n"
        f"def k(i, x, y):\n{textwrap.indent(body, '    ')}"
    )
    x = np.arange(30).reshape(5, 6) * 7 % 11
    assert_as_python(x.shape, kernel, x, x[::-1].copy())


BODIES = {
    "guarded stencil": """
        r, c = i
        if 0 < r < x.shape[0] - 1 and 0 < c < x.shape[1] - 1:
            y[i] = x[r - 1, c] + x[r + 1, c] - x[r, c - 1] * x[r, c + 1]
    """,
    "clamped and wrapped": """
        r, c = i
        y[i] = x[max(r - 1, 0), (c + 2) % x.shape[1]] + x[r - 3, min(c + 1, x.shape[1] - 1)]
    """,
    "triangle": "if i[1] <= i[0]: y[i] = x[i[1], i[0]]",
    "short circuit guards a load": "y[i] = i[0] + 1 < len(x) and x[i[0] + 1, i[1]] > 9",
    "old value survives a store": "v = y[i]\ny[i] = 0\ny[i] += 2 * v",
    "bounds are read once": "n = x[i] % 4\nfor k in range(n):\n    n += 1\n    k += 5\ny[i] = n",
    "tuples": "q, r = divmod(x[i], 4)\np = (q, r)\np = p[1], p[0]\ny[i] = x[p[0], 0] + max(p)",
    "static branch": "if x.ndim == 2:\n    y[i] = x.size\nelse:\n    y[i] = x[0]",
    "huge steps": "for k in range(-2**63, 2**63 - 1, 2**62 + i[0]):\n    y[i] += 1",
    "huge multiples": "y[i] = (i[0] * 2**60 + i[1]) // 2**59",
}


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_kernels_match_python(body):
    kernel = define("def k(i, x, y):\n" + textwrap.indent(textwrap.dedent(body), "    "))
    x = np.arange(42).reshape(6, 7)
    assert_as_python(x.shape, kernel, x, x * 3)


def misaligned(shape, dtype):
    raw = np.zeros(np.prod(shape) * np.dtype(dtype).itemsize + 1, np.uint8)
    return raw[1:].view(dtype).reshape(shape)


@pytest.mark.usefixtures("batched")
@pytest.mark.parametrize("dtype", ["f4", ">f4", ">i2", "f2", ">c8"])
def test_every_layout_reads_and_writes_only_its_own_elements(dtype):
    kernel = define("def k(i, x, y):\n    y[i] = 2 * x[i] + 1")
    views = [
        lambda a: a[:3, :4, :2],
        lambda a: a[::-2, 1:5, ::3],
        lambda a: a.T[:3, 4:0:-1, 2:4],
    ]
    for source, target in itertools.product(views, repeat=2):
        x, whole = np.arange(216).astype(dtype).reshape(6, 6, 6), misaligned((6, 6, 6), dtype)
        expected = whole.copy()
        target(expected)[...] = 2 * source(x) + 1
        run((3, 4, 2), kernel, source(x), target(whole))
        np.testing.assert_array_equal(whole, expected)


def test_zero_dimensional_broadcast_constant_and_empty_arrays():
    kernel = define("""
        def k(i, a, b, c, empty, out):
            if len(empty) == 0:
                hm.atomic_add(out, (), a * b[i, 1] + a[()] * c[i])
    """)
    out, b = np.zeros((), "i8"), np.broadcast_to(5, (3, 2))
    run(3, kernel, np.array(2), b, Constant(np.arange(3)), np.empty((0, 3)), out)
    assert out == 36


def test_any_nonzero_byte_is_true():
    x, y = np.array([0, 1, 2, 255], "u1").view(bool), np.zeros(4, "i4")
    run(4, define("def k(i, x, y):\n    y[i] = x[i] + (x[i] & True) * 2"), x, y)
    assert y.tolist() == [0, 3, 3, 3]


def test_aliases_are_one_array():
    kernel = define("def k(i, x, y):\n    y[i] = 5\n    y[i] += x[i]")
    x = np.zeros(3)
    assert len(specialise(kernel, 1, x, x).arrays) == 1
    run(3, kernel, x, x, checked=True)
    assert x.tolist() == [10, 10, 10]


@pytest.mark.usefixtures("batched")
def test_records():
    kernel = define("""
        @hm.function
        def push(particle, by):
            for k in range(len(particle["at"])):
                particle["at"][k, -1] += by * particle["mass"]

        def k(i, p, q):
            mine = p[i]
            push(mine, by=2)
            p["tag"][i] = mine["at"].shape[1] + p["at"][i][0, 2]
            mine["spin"]["up"] = i % 2
            q[-1 - i] = mine
    """)
    p = np.zeros(8, PARTICLE)
    p["mass"] = np.arange(8)
    assert_as_python(8, kernel, p, np.zeros_like(p))


@pytest.mark.usefixtures("batched")
def test_private_arrays_sort_each_row():
    kernel = define("""
        def k(i, x):
            row = hm.private(7, x.dtype)
            for k in range(len(row)):
                j = k
                while j > 0 and row[j - 1] > x[i, k]:
                    row[j] = row[j - 1]
                    j -= 1
                row[j] = x[i, k]
            for k in range(7):
                x[i, k] = row[k]
    """)
    x = np.random.default_rng(0).random((20, 7))
    expected = np.sort(x)
    run(20, kernel, x, checked=True)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.usefixtures("batched")
def test_work_group_functions_follow_the_extents_axes():
    kernel = define("""
        def k(i, out):
            out[i, 0] = hm.local_id(2) + 10 * hm.local_id()
            out[i, 1] = hm.group_id(d=1) + 10 * hm.group_id(-1)
            out[i, 2] = hm.group_size(1) + 10 * hm.num_groups(0)
    """)
    out = np.zeros((4, 6, 4, 3), "i4")
    run((4, 6, 4), kernel, out, group=(2, 3, 2))
    a, b, c = np.indices((4, 6, 4))
    expected = [c % 2 + 10 * (a % 2), b // 3 + 10 * (c // 2), a * 0 + 23]
    np.testing.assert_array_equal(out, np.stack(expected, -1))


@pytest.mark.usefixtures("batched")
def test_a_tiled_transpose_through_both_kinds_of_local_memory():
    kernel = define("""
        def k(i, x, y, given):
            r, c = hm.local_id(0), hm.local_id(1)
            tile = hm.local((4, 5), np.int16)
            tile[r, c] = x[i]
            hm.barrier()
            given[r, c] = tile[c, r]
            hm.barrier()
            y[hm.group_id(1) * 4 + 3 - r, hm.group_id(0) * 4 + c] = given[3 - r, c]
    """)
    x, y = np.arange(96).reshape(8, 12), np.zeros((12, 8))
    args = (x, y, Local((4, 4), "f4"))
    program = specialise(kernel, 2, *args)
    assert (program.uses_groups, program.static_local_bytes) == (True, 48)
    run(x.shape, kernel, *args, group=(4, 4), checked=True)
    np.testing.assert_array_equal(y, x.T)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("name", ["add", "min", "max"])
def test_atomics_apply_in_turn_and_give_the_old_value(name, dtype):
    kernel = define(f"def k(i, x, at, v, old):\n    old[i] = hm.atomic_{name}(x, at[i], v[i])")
    rng = np.random.default_rng(1)
    at = np.minimum(rng.integers(-20, 60, 300), 19)  # some short queues, and a long one
    v, x = (rng.random(300) * 100).astype(dtype), np.full(20, 50, dtype)
    if v.dtype.kind == "f":
        v[200] = np.nan
    old, expected, expected_old = np.zeros_like(v), x.copy(), []
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}[name]
    for position, value in zip(at, v, strict=True):
        expected_old.append(expected[position])
        expected[position] = function(expected[position], value)
    run(300, kernel, x, at, v, old, checked=True)
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(old, expected_old)


def test_an_unused_old_value_is_not_asked_for():
    program = specialise(define("def k(i, x):\n    hm.atomic_add(x, 0, 1)"), 1, np.ones(1))
    assert [node.result for node in program.body if isinstance(node, ir.Atomic)] == [None]


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("v = x[i + 1]", r"3 uses x\[4\]"),
        ("x[-2 - i] = 1", r"3 uses x\[-5\]"),
        ("v = x[i * i]", r"2 uses x\[4\]"),
        ("x[2**62] = 1", r"0 uses x\[4611686018427387904\]"),
        ("if i > 1: v = m[0, i + 1]", r"2 uses m\[0, 3\]"),
        ("hm.atomic_add(x, i + 2, 1)", r"2 uses x\[4\]"),
        ("hm.private(2, int)[i] = 1", r"2 uses hm.private\[2\]"),
        ("p[0]['at'][i, 0] = 1", r"2 uses p\[0\]\[...\]\[2, 0\]"),
        ("v = none[i]", r"0 uses none\[0\]"),
    ],
)
def test_bounds_are_always_checked(line, culprit, checked):
    kernel = define(f"def k(i, x, m, p, none):\n    {line}")
    args = (np.ones(8)[:4], np.ones((3, 3)), np.zeros(2, PARTICLE), np.ones(0))
    with pytest.raises(KernelError, match=f"(?s)work-item {culprit}, .*out of bounds.*line 2"):
        run(4, kernel, *args, checked=checked)


@pytest.mark.usefixtures("batched")
def test_chunks_that_hold_only_some_rows():
    kernel = define("""
        def k(i, x, y):
            r, c = i
            y[i] = x[r - 1, c] + x[(r + 1) % len(x), c] + 1000 * hm.group_id()
    """)
    x, y = np.arange(24).reshape(8, 3), np.zeros((8, 3), int)
    call = Call(extent=(8, 3), group=(2, 1), shapes={0: x.shape, 1: y.shape}, scalars={})
    for first in (0, 2, 4, 6):
        rows = x.take(range(first - 1, first + 3), 0, mode="wrap")
        layouts = {
            0: ArrayLayout(0, x.strides, origin=(first - 1) % 8),
            1: ArrayLayout(0, y.strides, origin=first),
        }
        code = interpreter.generate(specialise(kernel, 2, x, y), call, Options(layouts=layouts))
        blocks = [place(rows)[0], place(y[first : first + 2])[0]]
        code.source.function(
            *code.grid(call, 2, 64), [*blocks, code.encode(*code.fields(call, first, 2, layouts))]
        )
    expected = np.roll(x, 1, 0) + np.roll(x, -1, 0) + 1000 * (np.arange(8) // 2)[:, None]
    np.testing.assert_array_equal(y, expected)
    with pytest.raises(KernelError, match="rows of `x` that were not placed"):
        code.source.function(
            *code.grid(call, 2, 64), [*blocks, code.encode(*code.fields(call, 2, 2, layouts))]
        )


def test_memory_does_not_grow_with_the_extent():
    kernel = define("""
        def k(i, out):
            scratch = hm.private(512, np.float64)
            scratch[i % 512] = i
            hm.atomic_max(out, 0, scratch[i % 512])
    """)
    out = np.zeros(1)
    tracemalloc.start()
    try:
        run(100_000, kernel, out)  # 400 MB of private arrays in all
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out[0] == 99_999
    assert peak < 80 << 20
