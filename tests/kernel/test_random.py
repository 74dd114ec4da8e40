"""`hm.rng` draws Philox's numbers, and the same ones in plain Python and on every accelerator."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

import hetmem as hm
from hetmem._kernel.philox import block
from tests.kernel.random_programs import define

pytestmark = pytest.mark.one_compiler

# The known answers that Random123 publishes: the counter's words, the key's, and the result's.
PUBLISHED = [
    ("00000000 " * 4, "00000000 " * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return [int(word, 16) for word in text.split()]


def reference():
    return hm.Queue(hm.accelerator("cpu:0"))


def in_python(kernel, extent, *args):
    """The arguments after the kernel has run on copies of them as a plain loop."""
    args = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    for i in np.ndindex(extent):
        kernel.__wrapped__(i if len(i) > 1 else i[0], *args)
    return args


@pytest.mark.parametrize(("counter", "key", "result"), PUBLISHED)
def test_blocks_are_the_published_ones(counter, key, result):
    (a, b, c, d), (low, high) = words(counter), words(key)
    assert list(block(high << 32 | low, b << 32 | a, d << 32 | c)) == words(result)


def test_a_kernel_draws_the_published_block(acc):
    @hm.kernel
    def first_block(i, zero, out):
        rng = hm.rng(zero, i)
        for k in range(4):
            out[k] = rng.random() * 2**24

    hm.Queue(acc).parallel_for(1, first_block, 0, out := np.zeros(4, "i4"))
    assert list(out) == [word >> 8 for word in words(PUBLISHED[0][2])]


def test_draws_are_made_from_the_words_as_the_manual_says():
    seed, stream = 2**64 - 5, (3 * 0x9E3779B97F4A7C15 + 4) % 2**64
    w = [word for number in range(3) for word in block(seed, number, stream)]
    rng = hm.rng(seed, (3, 4))
    drawn = [rng.random(), rng.random("float64"), rng.integers(-3, 7), rng.standard_normal()]
    drawn += [rng.random(), rng.standard_normal()]
    radius = np.sqrt(-2 * np.log(float(np.float32(w[6] | 1)) / 2**32))
    angle = 2 * np.pi * w[7] / 2**32
    assert drawn == [
        (w[0] >> 8) / 2**24,
        ((w[2] << 32 | w[3]) >> 11) / 2**53,
        -3 + ((w[4] << 32 | w[5]) * 10 >> 64),
        np.float32(radius * np.cos(angle)),
        (w[8] >> 8) / 2**24,
        np.float32(radius * np.sin(angle)),
    ]
    assert [each.dtype for each in drawn] == ["f4", "f8", "i8", "f4", "f4", "f4"]


@hm.function
def below(rng, limit):
    while (v := rng.random()) >= limit:
        pass
    return v


@hm.kernel
def mixed(i, seed, low, high, uniform, whole, normal):
    rng = hm.rng(seed, i)
    same = rng
    for k in range(uniform.shape[2]):
        uniform[i][k] = below(rng, 0.75) if (i[1] + k) % 3 else same.random("float64")
        whole[i][k] = same.integers(low, high)
        normal[i][k] = rng.standard_normal()


def test_every_accelerator_draws_what_python_does(acc):
    # A third of the attempts in the widest range are drawn again.
    for seed, low, high in ((7, -3, 4), (2**64 - 1, -(2**63), 2**64 // 3 + 1 - 2**63), (0, 5, 6)):
        arrays = [np.zeros((2, 37, 5), dtype) for dtype in ("f8", "i8", "f4")]
        expected = in_python(mixed, (2, 37), seed, low, high, *arrays)[3:]
        hm.Queue(acc).parallel_for((2, 37), mixed, seed, low, high, *arrays)
        np.testing.assert_array_equal(arrays[0], expected[0])
        np.testing.assert_array_equal(arrays[1], expected[1])
        np.testing.assert_allclose(arrays[2], expected[2], rtol=0, atol=4e-6)


@hm.kernel
def normals(i, out):
    rng = hm.rng(11, i)
    for k in range(out.shape[1]):
        out[i, k] = rng.standard_normal(out.dtype)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 4e-6), ("f8", 2e-14)])
def test_normals_agree_within_the_stated_tolerance(acc, dtype, tolerance):
    out = np.zeros((10_000, 5), dtype)
    (expected,) = in_python(normals, len(out), out)
    hm.Queue(acc).parallel_for(len(out), normals, out)
    np.testing.assert_allclose(out, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_normals_are_normal_and_independent(dtype):
    out = np.zeros((40_000, 5), dtype)
    reference().parallel_for(len(out), normals, out)
    assert stats.kstest(out.ravel(), "norm").pvalue > 0.01
    neighbours = np.hstack([out[1:], out[:-1]]).T
    for values in (neighbours, neighbours**2):
        assert abs(np.corrcoef(values) - np.eye(10)).max() < 4 / np.sqrt(len(out))


def test_integers_have_no_bias_where_a_plain_product_would():
    rng, count = hm.rng(1, 0), 3 * 2**62
    drawn = [(int(rng.integers(-(2**63), count - 2**63)) + 2**63) % 3 for _ in range(3000)]
    assert stats.chisquare(np.bincount(drawn)).pvalue > 0.01


@hm.function
def fresh(i, k):
    return hm.rng(3, (i, k))


@hm.kernel
def several(i, out):
    a, b = fresh(i, 0), fresh(i, -1)
    chosen = a if i % 3 else b
    out[i, 0] = chosen.random() - 2 * chosen.random()
    out[i, 1] = a.random()
    for k in range(2, 4):
        a = fresh(i, k)
        for _ in range(i % 4):
            out[i, k] = a.random()


@pytest.mark.parametrize("deep", [False, pytest.param(True, marks=pytest.mark.long)])
def test_generators_are_chosen_returned_and_made_in_loops(deep):
    (expected,) = in_python(several, 50, np.zeros((50, 4), "f4"))
    for acc in hm.accelerators() if deep else [hm.accelerator("cpu:0")]:
        hm.Queue(acc).parallel_for(50, several, out := np.zeros((50, 4), "f4"))
        np.testing.assert_array_equal(out, expected)


def test_a_generator_that_a_loop_has_replaced_is_a_fault():
    @hm.kernel
    def stale(i, out):
        for k in range(3):
            rng = hm.rng(k, i)
            if k == 0:
                first = rng
            out[i] = first.random()

    with pytest.raises(hm.KernelError, match="an earlier turn of a loop made"):
        reference().parallel_for(2, stale, np.zeros(2))


def test_drawing_needs_no_checks_and_a_new_seed_no_new_code():
    @hm.kernel
    def resample(i, seed, x, out):
        for k in range(4):
            rng = hm.rng(seed, (i, k))
            out[i, k] = x[rng.integers(0, len(x))]

    acc, x, out = hm.accelerator(), np.zeros(10), np.zeros((8, 4))
    text, other = (resample.explain(8, seed, x, out, on=acc) for seed in (0, 2**63))
    assert text == other
    assert "rng: a random generator" in text
    assert "Checks in the kernel:\n  none" in text
    assert "out: float64[8, 4], discard_write; streams" in text


def test_a_field_that_is_named_like_a_method_is_still_called():
    class Model(NamedTuple):
        random: object

    @hm.function
    def double(v):
        return 2 * v

    @hm.kernel
    def apply(i, model, out):
        out[i] = model.random(i)

    reference().parallel_for(3, apply, Model(double), out := np.zeros(3))
    assert list(out) == [0, 2, 4]


@pytest.mark.parametrize(
    ("draw", "error", "words"),
    [
        ("hm.rng(0.5, i).random()", TypeError, "seed must be an integer"),
        ("hm.rng(0, (i, 1.0)).random()", TypeError, "stream must be an integer"),
        ("hm.rng(2**64, i).random()", OverflowError, "fit"),
        ("hm.rng(0, i).random('float16')", TypeError, "float32 or float64"),
        ("hm.rng(0, i).integers(0, 2.5)", TypeError, "`high` must be an integer"),
        ("hm.rng(0, i).integers(0, 2**63)", OverflowError, "fit"),
        ("hm.rng(0, i).integers(i, 0)", ValueError, r"integers\(0, 0\).* needs low < high"),
        ("hm.rng(0, i).uniform()", AttributeError, "uniform"),
        ("hm.rng(0, i)[0]", TypeError, "(?i)generator"),
        ("out.random()", AttributeError, "random"),
    ],
)
def test_a_bad_draw_is_refused_in_both_places(draw, error, words):
    function = define(f"def generated(i, out):\n    out[i] = {draw}\n")
    with pytest.raises(error, match=words):
        function(0, np.zeros(1))
    with pytest.raises(hm.KernelError, match=words):
        reference().parallel_for(1, hm.kernel(function), np.zeros(1))


def test_other_generators_are_refused_with_the_way_out():
    @hm.kernel
    def draw(i, rng, out):
        out[i] = np.random.random()

    with pytest.raises(TypeError, match=r"make `hm.rng\(seed, i\)` inside"):
        reference().parallel_for(1, draw, hm.rng(0, 0), np.zeros(1))
    with pytest.raises(hm.KernelError, match=r"hm.rng\(seed, i\)"):
        reference().parallel_for(1, draw, 0, np.zeros(1))
