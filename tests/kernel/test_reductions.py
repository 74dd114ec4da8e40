"""An element that many work-items update gets every update, as in the Python loop."""

import math
import os
import warnings
from functools import cache

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.random_programs import define
from tests.kernel.reducing import Case
from tests.runtime.doubles import wrap

pytestmark = pytest.mark.filterwarnings("error::hetmem.KernelWarning")
PLACEMENTS = ("copy", "stream", "auto")


@cache
def as_a_gpu(acc):
    """A GPU's tiles and trees differ from a CPU's. This runs them on any driver."""
    return wrap(acc, type="discrete_gpu")[0]


def kernel_of(*lines, parameters="x, s"):
    return hm.kernel(define("\n    ".join([f"def generated(i, {parameters}):", *lines]) + "\n"))


def looped(kernel, extent, *args):
    args = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    with np.errstate(all="ignore"):
        for i in np.ndindex(extent):
            kernel.__wrapped__(i if len(i) > 1 else i[0], *args)
    return args


@hm.kernel
def total(i, x, s):
    s[0] += x[i]


@hm.kernel
def margins(i, m, rows, columns, top):
    r, c = i
    rows[r] += m[r, c]
    columns[c] += m[r, c]
    top[()] = max(top[()], m[r, c])


def check(acc, seeds):
    for seed in seeds:
        on = as_a_gpu(acc) if seed % 2 else acc
        Case(seed).check(on.queue, PLACEMENTS[seed % 3])


def test_random_reductions(acc):
    start = 1000 * (sum(acc.id.encode()) % 50)  # so that each accelerator meets others
    check(acc, range(start, start + 4))


@pytest.mark.long
@pytest.mark.timeout(0)
def test_thousands_of_random_reductions(acc):
    start = int(os.environ.get("HETMEM_TEST_SEED", 0))
    check(acc, range(start, start + int(os.environ.get("HETMEM_TEST_KERNELS", 2000))))


def test_a_sum_starts_from_its_element_and_leaves_the_neighbours(acc):
    s = np.float32([5, 7])
    for count in (100_000, 1, 0):
        acc.queue.parallel_for(count, total, np.ones(count, "float32"), s)
    assert s.tolist() == [100_006, 7]


def test_a_long_float32_sum_is_accurate(acc):
    if acc.backend == "cpu" and acc.id != "cpu:0":
        pytest.skip("it adds as cpu:0 does")
    x, s = np.random.default_rng(0).random(1 << 25, "float32"), np.zeros(1, "float32")
    acc.queue.parallel_for(len(x), total, x, s)
    assert s[0] == pytest.approx(x.sum(dtype="float64"), rel=1e-6)


@pytest.mark.parametrize("placement", ["copy", "stream"])
def test_a_repeat_gives_the_same_bits(acc, placement):
    x, found = np.random.default_rng(1).standard_normal(300_000, "float32"), set()
    for _ in range(12):
        acc.queue.parallel_for(len(x), total, x, s := np.zeros(1, "float32"), placement=placement)
        found.add(s.tobytes())
    assert len(found) == 1


def test_data_larger_than_the_device_is_reduced_in_one_pass():
    acc, _ = wrap(hm.accelerator("cpu:1"))
    m = np.random.default_rng(2).integers(0, 99, (4096, 64), "int32")
    rows, columns, top = np.zeros(4096, "int32"), np.ones(64, "int32"), np.array(0, "int32")
    acc.memory_limit = m.nbytes // 4
    with hm.trace() as t:
        acc.queue.parallel_for(m.shape, margins, m, rows, columns, top)
    assert (rows == m.sum(1)).all() and (columns == m.sum(0) + 1).all() and top == 98
    assert t.bytes_to_device < 1.05 * m.nbytes


def test_every_kind_of_number(acc):
    kernel = kernel_of(
        "z[0] += x[i] * (1 + 2j)",
        "z[1] *= 1j",
        "flags[0] |= x[i] > 2",
        "flags[1] &= x[i] > 2",
        "half[0] = np.minimum(half[0], -x[i])",
        "byte[0] += np.uint8(x[i])",
        "swapped[0] -= x[i]",
        "record[0]['most'] = max(record[0]['most'], x[i])",
        "record[0]['count'] += 1",
        parameters="x, z, flags, half, byte, swapped, record",
    )
    args = [np.arange(1001, dtype="float32") % 4, np.ones(2, "complex64"), np.array([False, True])]
    args += [np.ones(1, dtype) for dtype in ("float16", "uint8", ">f4")]
    args += [np.ones(1, [("most", "float32"), ("count", "int16")])]
    expected = looped(kernel, 1001, *args)
    acc.queue.parallel_for(1001, kernel, *args)
    for found, wanted in zip(args, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@hm.function
def counted(s, value):
    s[1, 2] += 1
    return value


FORMS = [
    "s[0] = s[0] + x[i]",
    "s[0, :] = np.maximum(s[0], x[i])",
    "s[0, 0], s[0, 1] = min(s[0, 0], x[i, 0]), s[0, 1] + 1",
    "s[0, 0] = max(s[0, 0], x[i, 0], x[i, 1] + 1)",
    "s += x[i]",
    "s[0, 0] += counted(s, x[i, 0])",
    "g = hm.rng(1, i); s[0, 0] += sum(g.integers(0, 9) for _ in range(3)) * np.float32(1)",
    "row = s[0] if x[i, 0] > 4 else s[1]; row[1] += x[i, 1]",
    "either = s if x[i, 0] > 4 else t; either[0, 1] += x[i, 1]",
    "for k in range(2): u[2 * k] += x[i, k]; u[2 * k + 1] = max(u[2 * k + 1], x[i, k])",
    "record['v'][0] += x[i]; record[0]['n'] += 1",
    "single += x[i, 0]",
]


@pytest.mark.parametrize("line", FORMS)
def test_other_ways_to_write_an_update(line):
    source = f"def generated(i, x, s, t, u, record, single):\n    {line}\n"
    function = define(source)
    function.__globals__["counted"] = counted
    args = [np.random.default_rng(4).integers(0, 9, (50, 3)).astype("float32")]
    args += [np.ones(shape, "float32") for shape in ((2, 3), (2, 3), 4)]
    args += [np.ones(1, [("n", "uint8"), ("v", "float32", 3)]), np.ones((), "float32")]
    expected = looped(kernel := hm.kernel(function), 50, *args)
    # The reference takes its items in step, so an update that is no reduction is surely lost.
    hm.accelerator("cpu:0").queue.parallel_for(50, kernel, *args)
    assert [each.tobytes() for each in args] == [each.tobytes() for each in expected]


def test_a_group_function_may_give_the_value(acc):
    kernel, s = kernel_of("s[0] += x[i] / hm.group_sum(x[i])"), np.ones(1, "float32")
    acc.queue.parallel_for(64, kernel, np.ones(64, "float32"), s, group=16)
    assert s[0] == 5


def test_dates_and_durations_treat_nat_as_the_loop_does(acc):
    kernel = kernel_of(
        "s[0] += x[i]; s[1] -= x[i]",
        "s[2] = max(s[2], x[i]); s[3] = min(s[3], x[i])",
        "s[4] = np.maximum(s[4], x[i]); s[5] = np.minimum(s[5], x[i])",
        "for k in range(2): dates[k] += x[i]",
        parameters="x, s, dates",
    )
    for start, odd in ((3, 0), (3, "NaT"), ("NaT", 0)):
        x, s = np.arange(-200, 400).astype("m8[s]"), np.array([start] * 6, "m8[ms]")
        x[77], dates = odd, np.array(["2020-01-01", "NaT"], "M8[s]")
        expected = looped(kernel, 600, x, s, dates)
        acc.queue.parallel_for(600, kernel, x, s, dates)
        assert [s.tolist(), dates.tolist()] == [each.tolist() for each in expected[1:]]


def test_nan_and_the_sign_of_zero_are_the_loops(acc):
    kernel = kernel_of(
        "s[0] = max(s[0], x[i])",
        "s[1] = np.maximum(s[1], x[i])",
        "s[2] = min(s[2], x[i])",
        "s[3] += -0.0 * abs(x[0])",
        "if x[i] > 1000: s[4] += 1",
    )
    x, s = np.arange(500, dtype="float32"), np.float32([-1, -1, math.nan, -0.0, -0.0])
    x[77] = math.nan
    acc.queue.parallel_for(500, kernel, x, s)
    assert repr(s.tolist()) == "[499.0, nan, nan, -0.0, -0.0]"


def test_an_element_with_one_updater_keeps_the_loops_bits(acc):
    kernel = kernel_of("for k in range(x.shape[1]): s[i] += x[i, k]")
    x, s = np.random.default_rng(3).random((5, 300), "float32"), np.ones(5, "float32")
    expected = looped(kernel, 5, x, s)[1]
    acc.queue.parallel_for(5, kernel, x, s)
    assert s.tobytes() == expected.tobytes()


def test_an_unused_atomic_counts_past_two_to_the_24(acc):
    s = np.float32([2**24])
    acc.queue.parallel_for(4096, kernel_of("hm.atomic_add(s, 0, x[i])"), np.ones(4096, "f4"), s)
    assert s[0] == 2**24 + 4096


@pytest.mark.parametrize("count", [5000, 70_000])
def test_a_histogram_of_atomics_takes_partial_results_on_a_cpu(acc, count):
    @hm.kernel
    def tally(i, x, weights, sums, most):
        hm.atomic_add(sums, x[i], weights[i])
        hm.atomic_max(most, x[i] % 7, i)

    x = np.random.default_rng(0).integers(-300, 300, count, "i4")
    weights, sums, most = np.float32(x % 5), np.ones(300, "f4"), np.zeros(7, "i4")
    acc.queue.parallel_for(count, tally, x, weights, sums, most)
    np.testing.assert_array_equal(sums, 1 + np.bincount(x % 300, weights, 300))
    assert most.tolist() == [np.flatnonzero(x % 7 == k)[-1] for k in range(7)]
    text = tally.explain(count, x, weights, sums, most, on=acc)
    assert ("Reductions" in text) == (acc.type == "cpu" and acc.backend != "cpu")
    x[-1] = 300
    with pytest.raises(hm.KernelError, match="300"):
        acc.queue.parallel_for(count, tally, x, weights, sums, most)


@pytest.mark.parametrize(
    "line",
    [
        "hm.atomic_add(s, c, x[i] * hm.group_size(1) // 4)",
        "if hm.local_id(0) == 0: s[c] += 16 * x[i]",
    ],
)
def test_groups_may_update_more_elements_than_scratch_memory_holds(acc, line):
    if acc.backend == "cpu":
        pytest.skip("the reference needs no scratch memory")
    x, s = np.ones((32, 40_000), "int8"), np.zeros(40_000, "int64")
    acc.queue.parallel_for(x.shape, kernel_of("r, c = i", line), x, s, group=(16, 4))
    assert (s == 32).all()


def test_a_kernel_that_takes_all_the_local_memory_may_reduce(acc):
    lines = "k = hm.local_id(); t[k] = x[i]; hm.barrier()", "hm.atomic_add(s, 0, t[63 - k])"
    x, s = np.ones(640, "int32"), np.zeros(1, "int32")
    local = hm.Local(acc.limits.local_memory // 4, "int32")
    acc.queue.parallel_for(640, kernel_of(*lines, parameters="x, s, t"), x, s, local, group=64)
    assert s[0] == 640


def test_a_total_on_the_device_feeds_the_next_launch(acc):
    x, s = hm.Buffer(np.arange(1000, dtype="float32")), hm.Buffer(shape=1, dtype="float32", fill=0)
    centre = kernel_of("x[i] -= s[0] / len(x)")
    for _ in range(2):
        acc.queue.fill(s, 0)
        acc.queue.parallel_for(1000, total, x, s)
        acc.queue.parallel_for(1000, centre, x, s)
    np.testing.assert_array_equal(x, np.arange(1000) - 499.5)


def test_a_total_may_lie_in_the_array_that_it_sums(acc):
    kernel, x = kernel_of("s[-1] += x[i]"), np.ones(1001, "int32")
    acc.queue.parallel_for(1000, kernel, x, x)
    acc.queue.parallel_for(1000, kernel, x[:-1], x[-1:])
    assert x[-1] == 2001


def test_a_bad_subscript_is_reported(acc):
    x, s = np.ones(600, "int32"), np.zeros(3, "int32")
    with pytest.raises(hm.KernelError, match=r"s\[n\] \+= x\[i\]"):
        acc.queue.parallel_for(600, kernel_of("s[n] += x[i]", parameters="x, s, n"), x, s, 3)
    x[500] = 600
    with pytest.raises(hm.KernelError, match="work-item 500"):
        acc.queue.parallel_for(600, kernel_of("s[0] += x[x[i]]"), x, s)


def test_explain_names_the_reductions():
    text = margins.explain((3, 4), np.ones((3, 4)), np.ones(3), np.ones(4), np.ones(()))
    section = text.partition("Reductions")[2]
    assert all(name in section for name in ("rows", "columns", "top"))


RACES = {
    "s[x[i]] += 1": "the data chooses",
    "s[0] = s[0] * 2 + x[i]": "several work-items",
    "s[i // 2] += x[i]": "several work-items",
    "s[0] += 0.5": "several work-items",
    "s[0] += x[i]; x[i] = s[0]": "several work-items",
    "s[0] += x[i]; s[0] *= 2": "several work-items",
    "s[0] = np.int8(s[0] + x[i])": "several work-items",
    "s[0] = max(np.uint64(s[0]), np.uint64(i))": "several work-items",
    "s[0], s[0] = s[0] + 1, s[0] + 2": "several work-items",
    "t = s[0]; t += x[i]; s[0] = t": "several work-items",
    "a = s if x[i] > 9 else x; a[0] = max(a[0], 3)": "several work-items",
    "if x[i] > 9: x[s[0]] = i; s[0] += 1": "several work-items",
    "if i: s[i] += 1; s[i - 1] -= 1": "several work-items",
    "for j in range(i + 1, min(len(s), 64)): s[j] += 1": "several work-items",
}
HARMLESS = [
    "s[i] += x[i]",
    "s[int(i * 1.0)] += x[i]",
    "if i == 0: s[0] = s[0] * 2 + 1",
    "if i % 2 == 0: s[i // 2] += x[i]",
    "hm.atomic_add(s, x[i], 1)",
    "s[0] += x[i]; x[i] = s[1]",
    "s[0] += x[i]; s[1] *= 2",
    "if i == x[3]: s[0] = s[0] * 2 + 1",
    "if i % 64 == 0 and x[i] >= 0: s[0] = s[0] * 2 + 1",
    "if hm.atomic_add(s, 1, 1) == 9: s[0] = s[0] * 2 + 1",
    "if i % 2 == 0: s[i] += 1; s[i + 1] += 1",
    "if i < 32: s[2 * i] += 1; s[2 * i + 1] += 1",
    "for j in range(i, len(s), 64): s[j] += 1",
]


def launch_on_the_reference(kernel, count=64):
    x, s = np.arange(count), np.zeros(count, "int64")
    hm.accelerator("cpu:0").queue.parallel_for(count, kernel, x, s)


@pytest.mark.parametrize("line", RACES)
def test_a_shared_update_that_is_no_reduction_warns_once(line):
    kernel = kernel_of(line)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in (64, 64, 100_000):
            launch_on_the_reference(kernel, count)
    texts = [str(each.message) for each in caught if each.category is hm.KernelWarning]
    assert len(texts) == len(set(texts)) > 0
    assert all(RACES[line] in text and "hm.atomic_add" in text and line in text for text in texts)


def test_bins_that_a_float_chooses_warn_if_there_are_more_items_than_bins():
    kernel, x = kernel_of("s[int(i / len(x) * 4)] += x[i]"), np.arange(64)
    with pytest.warns(hm.KernelWarning, match="several work-items"):
        hm.accelerator("cpu:0").queue.parallel_for(64, kernel, x, np.zeros(4, "int64"))


def test_an_extent_past_the_array_is_a_fault_with_no_warning_of_a_race():
    with pytest.raises(hm.KernelError, match="out of bounds"):
        launch_on_the_reference(kernel_of("s[:8][i] += 1"))


@pytest.mark.parametrize("line", HARMLESS)
def test_an_update_that_loses_nothing_does_not_warn(line):
    launch_on_the_reference(kernel_of(line))
