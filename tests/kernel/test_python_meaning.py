"""Ordinary Python gives, as a kernel, what it gives as a plain loop."""

import math
import warnings

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.interpreting import define


@pytest.fixture
def reference():
    return hm.accelerator("cpu:1")


def agree(acc, extent, kernel, *arguments):
    """Run it both ways. Gives the arguments as the kernel left them."""
    ours, theirs = ([a.copy() if isinstance(a, np.ndarray) else a for a in arguments] for _ in "ab")
    with np.errstate(all="ignore"):
        for i in range(extent):
            kernel.__wrapped__(i, *theirs)
    acc.queue.parallel_for(extent, kernel, *ours)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    return ours


def kernel_of(body, parameters):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return define(f"def k(i, {parameters}):\n{lines}")


def typed_data():
    ids, bytes_ = np.int64([2**53 + 1, -(2**62) - 1]), np.uint8([200, 100])
    return ids, np.float32([0.1, 3]), bytes_, np.int32([1, 0]), np.zeros(2, "i8"), np.zeros(2)


@pytest.mark.parametrize(
    "body",
    [
        "v = ids[i]; n[i] = v; v = x[i]; y[i] = v",
        "v = ids[i]; for t in range(2):;     v += 2; n[i] = v; v = v / 3; y[i] = v",
        "v = 3; n[i] = ids[i] + v; v = 0.5; y[i] = v",
        "v = 0.1; y[i] = v; v = x[i]; n[i] = v",
        "v = i + 5; v = np.uint32(v); v = v * 747796405 + 2891336453; n[i] = v ^ (v >> 16)",
        "v = i + 5; v = np.uint32(v) * 747796405; v = v * 277803737; n[i] = v",
        "v = np.float32(i + 0.1); y[i] = v * v; v = y[i] * 2; y[i] += v",
        "v = at[i]; n[i] = ids[v]; v = 0.5; y[i] = v",
        "v = at[i]; w = v + 0; n[i] = ids[w] & 7; v = 1j; y[i] = abs(v)",
        "for t in range(2):;     v = ids[t];     n[i] ^= v;     v = x[t];     y[i] += v",
        "if i:;     v = ids[i];     n[i] = v; else:;     v = x[i];     y[i] = v",
        "for t in range(2):;     y[i] += x[t]; t = 0.5; y[i] *= t",
        "v = None; for t in ids:;     if v is None or t < v:;         v = t; n[i] = v",
        "v = np.iinfo(np.int64).max; for t in ids:;     v = min(v, t); n[i] = v",
        "v = x; v = v[i]; y[i] = v",
        "v = x[i] > 2; n[i] = 5 if ~v else 7; v = ids[i]",
        "v = -x[i]; n[i] = np.isnan(np.sqrt(v)); v = v * 1j",
        "v = x[i]; n[i] = v.view(np.int32); v = y[i]",
        "v = 1; for t in range(1, 23):;     v *= t; v = y[i] + 1 / v; y[i] = v",
        "v = i + 7; for t in range(9):;     v *= 1103515245;     v %= 2**31; v = v / 3; y[i] = v",
        "v = 0; for t in at:;     v += t; if i:;     v /= 2; y[i] = v",
        "n[i] = any(x > 0) + all(x > 0)",
        "n[i] = len(x[: np.uint64(2**64 - 1)]) + len(x[1 :: 2**63 - 1])",
        "v, w = ids[i], x[i]; v, w = w, v; n[i] = w; y[i] = v",
    ],
)
def test_a_later_line_never_changes_an_earlier_one(reference, body):
    with warnings.catch_warnings(action="error"):
        agree(reference, 2, kernel_of(body, "ids, x, small, at, n, y"), *typed_data())


def test_a_sum_that_starts_as_zero_does_not_wrap_though_its_name_is_cast_later(reference):
    body = "v = 0; for t in small:;     v += t; n[i] = v; v = np.uint8(v); y[i] = v + v"
    *_, n, y = arguments = typed_data()
    reference.queue.parallel_for(2, kernel_of(body, "ids, x, small, at, n, y"), *arguments)
    assert (n[0], y[0]) == (300, 88)


@pytest.mark.parametrize(
    "body",
    [
        "best = math.inf; for t in ids:;     if t < best:;         best = t; y[i] = best",
        "best = math.inf; for t in ids:;     best = min(best, t); y[i] = best",
        "best = int(ids[i]) if i else 0.5; y[i] = best",
    ],
)
def test_paths_that_meet_with_a_wide_int_and_a_float_warn_once(reference, body):
    kernel, arguments = kernel_of(body, "ids, x, small, at, n, y"), typed_data()
    with pytest.warns(
        hm.KernelWarning, match=r"(?s)`best` may be an int64.*iinfo.*line \d"
    ) as seen:
        reference.queue.parallel_for(2, kernel, *arguments)
        reference.queue.parallel_for(2, kernel, *arguments[:-1], np.zeros(2, "f4"))
    assert len(seen) == 1


@hm.function
def unit(v):
    v = v / np.linalg.norm(v)
    v *= 1
    return v


@hm.function
def find(row, wanted):
    for k, v in enumerate(row):
        if v == wanted:
            return k
    return None


@hm.kernel
def geometry(i, p, turn, z, bodies, out, found):
    force, spare = np.zeros(3), hm.private(p.shape[1], np.float64)
    for other in p:
        d = other - p[i]
        force += d * np.dot(d, d)
    spare[:] = np.cross(force, (0, 0, 1))
    out[i, 0], out[i, 1] = spare, turn @ force
    out[i, 2] = unit(np.array([3.0, 0, 4]) * (i + 1))
    out[i, 3] = bodies[i]["at"] + bodies["at"][0][::-1]
    out[i, 4] = force.sum(), max(force), np.mean(turn[:, i % 3][:2])
    z.imag[i], z.real[i] = z.real[i], sum(z.imag[i : i + 1])
    bodies[i]["spin"][:] = i
    place = find(p[i], 2)
    found[i] = -1 if place is None else place


def test_views_and_small_vectors(acc, monkeypatch):
    rng = np.random.default_rng(0)
    bodies = np.zeros(4, [("at", "f4", 3), ("tag", "u1"), ("spin", ">i2", (2, 2))])
    bodies["at"], z = rng.integers(0, 9, (4, 3)), np.arange(4) * (1 + 2j)
    p, turn = (rng.integers(-3, 4, (n, 3)).astype("f8") for n in (4, 3))
    arguments = p, turn, z, bodies, np.zeros((4, 5, 3)), np.zeros(4, "i4")
    expected = [each.copy() for each in arguments]
    with monkeypatch.context() as patch:
        patch.setattr(hm, "private", np.empty)
        for i in range(4):
            geometry.__wrapped__(i, *expected)
    acc.queue.parallel_for(4, geometry, *arguments)
    for found, wanted in zip(arguments, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_length_that_is_compiled_in_follows_the_argument(reference):
    kernel = kernel_of("y[i] = np.sum(m[i] * m[i, ::-1])", "m, y")
    for width in (3, 2, 3, 5):
        agree(reference, 4, kernel, np.arange(4.0 * width).reshape(4, -1), np.zeros(4))
    with pytest.raises(hm.KernelError, match="65 items"):
        reference.queue.parallel_for(4, kernel, np.zeros((4, 65)), np.zeros(4))


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = m[i]",
        "y[i, 1:] = y[i, :-1]",
        "y[i, :-2] = y[i, 2:]",
        "y[i, ::-1] += m[i]",
        "y[i] = m[i, 5:6]",
        "y[i, 0] = np.dot(m[i], m[0]) + np.sum(m) + np.max(m[:, 3]) + (7 in m[i])",
        "y[i] -= y[i, :1]",
        "v = m[i]; while len(v) > 1:;     v = v[1::2] if v[0] % 3 else v[:-9]; y[i, 0] = sum(v)",
        "y[i, :3] = m[i, :7][1:][::2] * 2",
        "v = 0.0; for row in m:;     v += row[:3]; y[i, :3] = v / 4",
        "row = y[i]; row *= 2; row[:] -= m[i][0]",
        "a, b = m[i], y[i]; for t in range(3):;     b[t] = a[t + 1];     a, b = b, a",
    ],
)
def test_views_of_any_length_are_assigned_and_reduced(reference, body):
    m = np.arange(300.0).reshape(3, 100)
    agree(reference, 3, kernel_of(body, "m, y"), m, m[::-1] * 2)


def test_a_branch_on_such_a_length_compiles_only_the_side_that_is_taken(reference):
    body = "if m.shape[1] == 2:;     a, b = m[i]; else:;     a, _, b = m[i]; y[i] = a - b"
    kernel = kernel_of(body, "m, y")
    for width in (2, 3):
        agree(reference, 4, kernel, np.arange(4.0 * width).reshape(4, -1), np.zeros(4))


SHARING = """
@hm.function
def bump(v):
    v += 1

@hm.function
def twice(v):
    return v, v

@hm.function
def renamed(v):
    w = v
    w[0] = 1
    return v

@hm.function
def doubled_if(v, flag):
    if flag:
        v = v * 2
    return v

@hm.function
def smoothed(row):
    old, new = row * 1, np.zeros(3)
    for t in range(3):
        for k in range(3):
            new[k] = old[k - 1] + t
        old, new = new, old
    return old

@hm.function
def bumped(row):
    v = row * 1
    bump(v)
    return v, 0
"""


def sharing(body):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return define(f"{SHARING}def k(i, m, y):\n{lines}"), np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "body",
    [
        "v = m[i] * 1; for k, e in enumerate(v):;     v[k - 1] += e; y[i] = v",
        "v = m[i] * 1; w = v.real; v[0] = 9; y[i] = w",
        "v = m[i] * 1; for k in range(2):;     w = v;     v += 1; y[i] = w",
        "a = m[i] * 1; b = a * 2; v = a if i else b; b[0] = 9; y[i] = v",
        "a, b = twice(m[i] * 2); a[0] = 9; y[i] = b",
        "y[i] = renamed(m[i] * 2)",
        "a = m[i] * 1; b = doubled_if(a, i); b[0] = 9; y[i] = a",
        "for row in m:;     v = row * 2;     bump(v);     y[i] += v",
        "old = np.ones(3); for row in m:;     v = smoothed(row);     y[i] += v * old;     old = v",
        "v = np.zeros((2, 3)); v[i][1] = 5; for row in v:;     row += m[0]; y[i] = v[0] - v[1]",
        "v = m[i]; for t in range(i):;     v = v * 2; v += (w := m[i, 1]); v[0] -= w; y[i] = v",
    ],
)
def test_a_change_to_a_computed_vector_shows_under_all_its_names(reference, body):
    agree(reference, 2, *sharing(body), np.zeros((2, 3)))


@pytest.mark.parametrize("making", ["v = row * 2;     bump(v)", "v, _ = bumped(row)"])
def test_a_shared_vector_cannot_outlast_the_turn_of_the_loop_that_made_it(reference, making):
    body = f"old = np.ones(3); for row in m:;     {making};     y[i] += v * old;     old = v"
    with pytest.raises(hm.KernelError, match=r"`v` is a computed array.*take a .copy\(\)"):
        reference.queue.parallel_for(2, *sharing(body), np.zeros((2, 3)))
    mended = body.replace("v, _ = bumped(row)", "v = bumped(row)[0].copy()") + ".copy()"
    agree(reference, 2, *sharing(mended), np.zeros((2, 3)))


@hm.kernel
def edit_distance(i, words, word, out):
    above, row = hm.private(len(word) + 1, np.int32), hm.private(len(word) + 1, np.int32)
    for k in range(len(above)):
        above[k] = k
    for n, a in enumerate(words[i], 1):
        row[0] = n
        for k, b in enumerate(word, 1):
            row[k] = min(above[k] + 1, row[k - 1] + 1, above[k - 1] + (a != b))
        above, row = row, above
    out[i] = above[-1]


def test_a_loop_may_swap_two_private_arrays(acc):
    words, out = np.frombuffer(b"kittensittinmitten", "u1").reshape(3, 6), np.zeros(3, "i4")
    acc.queue.parallel_for(3, edit_distance, words, np.frombuffer(b"sitting", "u1"), out)
    assert out.tolist() == [3, 1, 3]


@pytest.mark.parametrize(
    "body",
    [
        "k = 5; y[i] = np.array([m[i, k] * k for k in range(3)]) + k",
        "y[i, 0] = sum(a * b for a, b in zip(m[i], m[0])) + max(abs(v - 2) for v in m[i, 1:])",
        "y[i] = np.array([[a * b for a in m[i]] for b in (1, 2, 3) if b != 2])[i]",
        "a, b = [doubled_if(v, v > 3) for v in m[i, :2]]; y[i] = a, b, 0",
        "at = (i,); y[*at, 1] = max(*m[i], 3) + doubled_if(*(m[i, 0], 1)); y[i, :2] += (*at, 1)",
        "best = (math.inf, -1); for k in range(3):;     best = min(best, (m[i, k] % 2, k)); "
        "y[i, :2] = best",
    ],
)
def test_short_comprehensions_and_stars_are_written_out(reference, body):
    agree(reference, 2, *sharing(body), np.zeros((2, 3)))


def test_a_row_streams_as_its_elements_do(reference):
    kernel = kernel_of("row = m[i]; y[i] = row[0] + sum(row[1:]) + max(x[i : i + 1])", "m, x, y")
    m, x, y = np.ones((1 << 16, 8), "f4"), np.ones(1 << 16, "f4"), np.zeros(1 << 16, "f4")
    reference.memory_limit = m.nbytes // 4
    try:
        reference.queue.parallel_for(len(y), kernel, m, x, y)
    finally:
        reference.memory_limit = None
    assert (y == 9).all()


def test_tuples_keep_pythons_operators(reference):
    body = (
        "t = (i, 2) + (3,) * 2; y[i, :4] = t; y[i, 4] = len(t[1:]) + ((i, 1) == (1, 1)); "
        "y[i, 5] = (t < (1, 2, 3, 4)) + 2 * (t[:2] >= (1,)) + 4 * (x.dtype == np.float32)"
    )
    agree(reference, 3, kernel_of(body, "x, y"), np.zeros(1, "f4"), np.zeros((3, 6)))


@hm.kernel
def representation(i, x, shift, words, parts, counts):
    words[i] = x[i].view(words.dtype)
    parts[i, 0] = words[i].view(x.dtype)
    parts[i, 1], parts[i, 2] = np.modf(x[i])
    parts[i, 3], counts[i, 0] = np.frexp(x[i])
    parts[i, 4] = np.ldexp(x[i], shift[i])
    counts[i, 1] = np.bitwise_count(words[i])
    counts[i, 2] = np.bitwise_count(np.int8(shift[i] % 256 - 128))


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_functions_of_a_numbers_representation(acc, size):
    rng, info = np.random.default_rng(size), np.finfo(f"f{size}")
    x = np.frombuffer(rng.bytes(2000 * size), f"f{size}").copy()
    x[np.isnan(x)] = np.nan
    edges = [0, -0.0, np.inf, -np.inf, info.max, info.tiny, info.smallest_subnormal, 0.75]
    x[:400] = np.resize(edges, 400)
    shift = rng.integers(-2 * info.maxexp - 60, 2 * info.maxexp + 60, 2000).astype("i4")
    shift[1000:] = info.minexp - np.frexp(x[1000:])[1] - rng.integers(0, info.nmant + 3, 1000)
    outputs = np.zeros(2000, f"i{size}"), np.zeros((2000, 5), x.dtype), np.zeros((2000, 3), "i4")
    agree(acc, 2000, representation, x, shift, *outputs)


@hm.kernel
def calendar(i, t, d, months, out, spans, numbers, step):
    out[i, 0] = t[i] + d[i]
    out[i, 1] = months[i] - step
    out[i, 2] = t[i].astype("M8[M]")
    out[i, 3] = max(t[i], np.datetime64("2001-02-03")) if not np.isnat(t[i]) else t[0]
    out[i, 4] = np.minimum(t[i], months[i])
    spans[i, 0] = t[i] - months[i]
    spans[i, 1] = d[i] * 3 - abs(d[i]) // 7 + d[i] / -2
    spans[i, 2] = d[i] * 1.5 + d[i] % step
    spans[i, 3] = np.timedelta64(i, "h") + -np.where(i % 3, d[i], step) + 1
    numbers[i, 0] = d[i] / np.timedelta64(1, "h")
    numbers[i, 1] = (t[i] < months[i]) + 2 * (t[i] != t[i]) + 4 * (d[i] >= step)
    numbers[i, 2] = d[i] // step


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dates_and_durations_have_numpys_units_and_its_nat(acc):
    rng = np.random.default_rng(0)
    t = rng.integers(-300_000, 300_000, 500).astype("M8[D]")
    d = rng.integers(-(10**6), 10**6, 500).astype(">m8[s]")
    months = rng.integers(-9000, 9000, 500).astype("M8[M]")
    t[5::50], d[7::50], months[5::75] = "NaT", "NaT", "NaT"
    outputs = np.zeros((500, 5), "M8[m]"), np.zeros((500, 4), "m8[ms]"), np.zeros((500, 3))
    agree(acc, 500, calendar, t, d, months, *outputs, np.timedelta64(90, "m"))


@hm.kernel
def chatty(i, x, z):
    r, c = i
    if c != 1:
        print("item", i, x[r, c], f"{x[r, c]:.2f} {r!r:>3}", x[r], z[0], None, sep="|")
    print(c > 0, 0.5 * c, end=" %s {}\n")


def test_print_gives_the_text_of_the_plain_loop(acc, capsys):
    x, z = np.float32([[0.1, 2, -3], [4, 5, np.inf]]), np.complex64([1 - 2j])
    for i in np.ndindex(2, 3):
        chatty.__wrapped__(i, x, z)
    expected = capsys.readouterr().out
    acc.queue.parallel_for((2, 3), chatty, hm.Buffer(x), hm.Buffer(z)).wait()
    assert capsys.readouterr().out == expected


def test_a_record_prints_as_numpy_prints_it(reference, capsys):
    p = np.array([(1, [2.5, 3], (4,))], [("n", "i4"), ("at", "f4", 2), ("in", [("k", "u1")])])
    reference.queue.parallel_for(1, kernel_of("print(p[i])", "p"), p)
    assert capsys.readouterr().out == f"{p[0]}\n"


def test_print_is_bounded(acc, capsys):
    acc.queue.parallel_for(1 << 20, kernel_of("print(i)", ""))
    *lines, last = capsys.readouterr().out.splitlines()
    assert 10_000 < len(lines) < 11_000 and "left out" in last
    assert list(map(int, lines)) == sorted(set(map(int, lines)))


def own_source(kernel, acc, *launch):
    """What `explain` says, less the dialect's prelude, whose own functions may fuse."""
    dialect = acc.__hetmem__.info.dialect
    return kernel.explain(*launch, on=acc).replace(dialect.prelude.strip() if dialect else "", "")


def test_fast_math_is_close_and_only_on_request(acc):
    def formula(i, x, y):
        y[i] = math.exp(x[i]) * x[i] - math.sin(x[i]) / (x[i] * x[i] + 1)

    x, y = np.linspace(0, 3, 100, dtype="f4"), np.zeros(100, "f4")
    fast, exact = hm.kernel(fast_math=True)(formula), hm.kernel(formula)
    acc.queue.parallel_for(100, fast, x, y)
    np.testing.assert_allclose(y, np.exp(x) * x - np.sin(x) / (x * x + 1), rtol=1e-2, atol=1e-3)
    fused = ["fma" in own_source(kernel, acc, 100, x, y) for kernel in (fast, exact)]
    assert fused == [acc.backend != "cpu", False]


def test_explain_says_what_a_launch_would_be(acc):
    body = "v = ids[i]; y[i] = x[i - 1] + table[v]; v = 0.5; y[i] *= v"
    y = np.ones(100, "f4")
    arguments = np.zeros(100, "i8"), np.ones(100, "f4"), np.ones(7, "f4"), y
    text = kernel_of(body, "ids, x, table, y").explain(100, *arguments, on=acc)
    for words in (
        "v: int64, then float",
        "x: float32[100], read; streams, with the rows from -1 to -1",
        "table: float32[7], read; does not stream, for its subscript at line 3",
        "y: float32[100], discard_write; streams",
        "axis 0 of `table`, at line 3",
        "interprets" if acc.backend == "cpu" else "k_k_kernel(",
    ):
        assert words in text
    assert (y == 1).all()


@pytest.mark.parametrize(("width", "steps"), [(3, 2), (4, 2), (3, 5)])
def test_short_rows_and_loops_that_are_compiled_in_follow_each_launch(acc, width, steps):
    m, y = np.arange(20_000.0 * width).reshape(-1, width)[::-1], np.zeros(20_000)
    for rows in (m, m.copy()):
        acc.queue.parallel_for(len(m), repeated_sum, rows, y, steps)
        assert (y == steps * m.sum(axis=1)).all()


@hm.kernel
def repeated_sum(i, m, y, steps):
    y[i] = 0
    for _ in range(steps):
        y[i] += sum(m[i])


def test_a_transposed_kernel_covers_an_extent_that_its_tiles_do_not_divide(acc):
    x, y = np.arange(301 * 333.0).reshape(301, 333), np.zeros((333, 301))
    acc.queue.parallel_for(x.shape, kernel_of("r, c = i; y[c, r] = x[r, c]", "x, y"), x, y)
    assert (y == x.T).all()


@hm.kernel
def recurrences(i, y):
    a, b = 0, 1
    for _ in range(i):
        a, b = b, a + b
    u, v = 1.0, 2.0
    for t in range(i):
        u, v = v, u + t
    y[i] = a, u


def test_a_recurrence_that_items_leave_at_different_times(acc):
    """Intel's vectoriser crashes on these, where it can see that all items start alike."""
    agree(acc, 20, recurrences, np.zeros((20, 2)))


@pytest.mark.parametrize(
    ("extent", "body"),
    [
        (9, "v = 2; for k in range(i):;     v = 8;     y[i, 1] = 1; y[i, 0] = v"),
        (64, "s = 0.0; for k in range(n):;     s += x[k] if i % 3 else 2; y[i, 0] = s"),
    ],
)
def test_each_item_makes_its_own_choice_between_values_that_all_share(acc, extent, body):
    """Intel's vectoriser gives eight items one choice, if a loop does not change the test."""
    agree(acc, extent, kernel_of(body, "x, y, n"), np.arange(10, 19), np.zeros((extent, 2)), 9)
