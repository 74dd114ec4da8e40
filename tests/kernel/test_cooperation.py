"""Group functions, and the atomics that swap or mask, on every accelerator."""

from math import prod

import numpy as np
import pytest

import hetmem as hm
from hetmem._kernel.emit import c_body
from hetmem._kernel.emit.c_groups import Groups

long = pytest.mark.long
pytestmark = pytest.mark.one_compiler


@hm.kernel
def totals(i, x, sums, least, most, running):
    sums[i] = hm.group_sum(x[i])
    least[i] = hm.group_min(x[i])
    most[i] = hm.group_max(x[i])
    running[i] = hm.group_cumsum(x[i])


def by_group(array, group):
    """A row for each group, with its items in C order."""
    split = [
        n
        for length, size in zip(array.shape, group, strict=True)
        for n in (-(-length // size), size)
    ]
    axes = range(len(split))
    return array.reshape(split).transpose(*axes[::2], *axes[1::2]).reshape(-1, prod(group))


def tree(row):
    if len(row) == 1:
        return row[0]
    half = 1 << (len(row) - 1).bit_length() - 1
    return tree(row[:half]) + tree(row[half:])


def check_totals(acc, dtype, group, kernel=totals):
    random, shape = np.random.default_rng(1), tuple(3 * size for size in group)
    x = random.standard_normal(shape) * 1000 if "f" in dtype else random.integers(0, 2**63, shape)
    x = (x % 2 if dtype == "?" else x).astype(dtype)
    if "f" in dtype:
        x.flat[-1] = np.nan
    found = [np.zeros(shape, kind) for kind in (x.sum().dtype, dtype, dtype, x.sum().dtype)]
    hm.Queue(acc).parallel_for(shape, kernel, x, *found, group=group)
    rows, sums, least, most, running = (by_group(each, group) for each in (x, *found))
    wide = rows.astype("f4" if dtype == "f2" else sums.dtype)
    with np.errstate(over="ignore"):
        expected = np.array([[tree(row[: k + 1]) for k in range(len(row))] for row in wide])
    np.testing.assert_array_equal(running, expected.astype(sums.dtype))
    for got, wanted in ((sums, running[:, -1]), (least, rows.min(1)), (most, rows.max(1))):
        np.testing.assert_array_equal(got, np.broadcast_to(wanted[:, None], got.shape))


@pytest.mark.parametrize(("dtype", "group"), [("f4", (77,)), ("i8", (3, 6))])
def test_group_functions_follow_one_tree(acc, dtype, group):
    check_totals(acc, dtype, group)


@long
@pytest.mark.parametrize("group", [(1,), (2,), (16,), (33,), (256,), (1, 40), (16, 16), (2, 3, 5)])
def test_group_functions_take_any_group(acc, group):
    check_totals(acc, "f4", group)


@long
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u4", "u8", "f2", "f8"])
def test_group_functions_take_any_dtype(acc, dtype):
    check_totals(acc, dtype, (24,))


@pytest.mark.parametrize("size", [200, *(pytest.param(n, marks=long) for n in (33, 48, 49, 256))])
def test_a_gpus_code_follows_the_same_tree(acc, size, monkeypatch):
    monkeypatch.setattr(c_body, "Groups", type("ForGpu", (Groups,), {"__init__": as_for_a_gpu}))
    check_totals(
        acc, "f4", (2, size // 2) if size == 200 else (size,), hm.kernel(totals.__wrapped__)
    )


def as_for_a_gpu(self, numbers, shape, scratch, cpu):
    Groups.__init__(self, numbers, shape, scratch, cpu=False)


def test_group_functions_work_in_loops_on_vectors_and_as_barriers(acc):
    @hm.kernel
    def rounds(i, p, z, out):
        seen = hm.local(8, np.int32)
        seen[hm.local_id()] = i
        count = 0
        while hm.group_max(abs(z[i])) > 1:
            z[i] /= 2
            count += 1
        p[i] = hm.group_sum(p[i])
        z[i] = hm.group_sum(z[i])
        out[i] = count * 1000 + seen[7 - hm.local_id()] + 100 * hm.group_cumsum(True)

    p = np.arange(48, dtype="f4").reshape(16, 3)
    z, out = np.repeat([3j, 12], 8).astype("c8"), np.zeros(16, "i8")
    sums = p.reshape(2, 8, 3).sum(1).repeat(8, 0)
    hm.Queue(acc).parallel_for(16, rounds, p, z, out, group=8)
    np.testing.assert_array_equal(p, sums)
    np.testing.assert_array_equal(z, np.repeat([6j, 6], 8))
    i = np.arange(16)
    np.testing.assert_array_equal(out, np.repeat([2000, 4000], 8) + (i ^ 7) + 100 * (i % 8 + 1))


def test_an_item_with_a_bad_subscript_still_joins_its_group(acc):
    @hm.kernel
    def gather(i, x, at, out):
        for k in range(2):
            out[i] += hm.group_sum(x[at[i] + k]) + hm.atomic_cas(x, at[i], x[at[i]], 1)

    at = np.arange(0, 32, 2)
    at[5] = 99
    with pytest.raises(hm.KernelError, match="work-item 5"):
        hm.Queue(acc).parallel_for(16, gather, np.ones(32, "i4"), at, np.zeros(16, "i4"), group=8)


def test_a_group_function_needs_a_group_and_all_of_it():
    @hm.kernel
    def some(i, x):
        if i < 6:
            x[i] = hm.group_sum(x[i])

    queue = hm.Queue(hm.accelerator("cpu:0"))
    with pytest.raises(ValueError, match="needs `group=`"):
        queue.parallel_for(8, some, np.ones(8))
    with pytest.raises(hm.KernelError, match="divergent group function: only 2 of the 4"):
        queue.parallel_for(8, some, np.ones(8), group=4)


@hm.kernel
def swaps(i, cells, tokens, won):
    tokens[i] = hm.atomic_exchange(cells, i % 3, i + 1)
    won[i] = hm.atomic_cas(cells, 3 + i % 3, 0, i + 1)
    if i % 16 == 0:
        old = hm.atomic_add(cells, 6, 0)
        while (seen := hm.atomic_cas(cells, 6, old, old + 3)) != old:
            old = seen


@hm.kernel
def masks(i, cells, old, bits):
    bit = (1 << i % bits).astype(cells.dtype)
    old[i, 0] = hm.atomic_or(cells, 0, bit) & bit == 0
    old[i, 1] = hm.atomic_and(cells, 1, ~bit) & bit != 0
    old[i, 2] = hm.atomic_xor(cells, 2, bit) & bit == 0


def slow(*dtypes):
    return [pytest.param(dtype, marks=long) for dtype in dtypes]


@pytest.mark.parametrize("dtype", ["f4", *slow("i4", "u4", "i8", "u8", "f8")])
def test_swaps_lose_no_value_and_have_one_winner(acc, dtype):
    n = 1536
    cells, tokens, won = np.zeros(7, dtype), np.zeros(n, dtype), np.zeros(n, dtype)
    hm.Queue(acc).parallel_for(n, swaps, cells, tokens, won)
    for k in range(3):
        assert sorted([*tokens[k::3], cells[k]]) == [0, *range(k + 1, n + 1, 3)]
        (winner,) = np.flatnonzero(won[k::3] == 0) * 3 + k + 1
        assert set(won[k::3]) == {0, winner} and cells[3 + k] == winner
    assert cells[6] == 3 * n // 16


@pytest.mark.parametrize("dtype", ["i8", *slow("i4", "u4", "u8")])
def test_each_bit_is_set_cleared_and_flipped_once(acc, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    cells, old = np.array([0, -1, 0]).astype(dtype), np.zeros((5 * bits, 3), bool)
    hm.Queue(acc).parallel_for(len(old), masks, cells, old, bits)
    np.testing.assert_array_equal(cells, np.array([-1, 0, -1]).astype(dtype))
    assert (old.reshape(5, bits, 3).sum(0) == [1, 1, 3]).all()


def test_compare_and_swap_goes_by_bits(acc):
    @hm.kernel
    def swap(i, x, expected):
        hm.atomic_cas(x, i, expected[i], 7)

    x = np.array([np.nan, -0.0, 0.0, 1], "f4")
    hm.Queue(acc).parallel_for(4, swap, x, np.array([np.nan, 0.0, 0.0, 2], "f4"))
    assert x.tobytes() == np.array([7, -0.0, 7, 1], "f4").tobytes()


def test_the_reference_swaps_in_the_order_of_the_items():
    @hm.kernel
    def swap(i, x, at, expected, v, old):
        old[i] = hm.atomic_cas(x, at[i], expected[i], v[i])

    at, expected, v = np.random.default_rng(0).integers(0, 4, (3, 300))
    x, old, cells, seen = np.zeros(4, "i8"), np.zeros(300, "i8"), [0] * 4, []
    hm.Queue(hm.accelerator("cpu:0")).parallel_for(300, swap, x, at - 4 * (v % 2), expected, v, old)
    for k, wanted, new in zip(at, expected, v, strict=True):
        seen.append(cells[k])
        cells[k] = new if cells[k] == wanted else cells[k]
    assert (list(x), list(old)) == (cells, seen)


def test_masks_refuse_floats():
    @hm.kernel
    def mask(i, x):
        hm.atomic_or(x, 0, 1)

    with pytest.raises(hm.KernelError, match="atomic_or takes integers, and was given float32"):
        hm.Queue(hm.accelerator("cpu:0")).parallel_for(1, mask, np.zeros(1, "f4"))
