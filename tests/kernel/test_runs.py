"""On the host's cores, a run of neighbouring items lies along the arrays' memory."""

import re

import numpy as np
import pytest

import hetmem as hm
from tests.plugins.drivers import devices


@pytest.fixture
def acc():
    devices("multicore")
    return hm.accelerator("multicore")


@hm.kernel
def mark(i, x, y):
    if x[i] % 7 == 0:
        return
    y[i] += x[i] + 1000 * i[0] + i[-1]


@hm.kernel
def pick(i, table, where, y):
    y[i] = table[where[i]]


def axis_of_runs(acc, kernel, *launch):
    return int(re.search(r"hm_index_(\d) = .*hm_item", kernel.explain(*launch, on=acc))[1])


@pytest.mark.parametrize(
    ("shape", "order", "axis"),
    [
        ((70, 90, 3), "C", 1),
        ((2000, 3, 3), "C", 0),
        ((17000, 1), "C", 0),
        ((1700, 10), "C", 0),
        ((1100, 16), "C", 1),
        ((100, 3), "C", 1),
        ((64, 2), "F", 1),
        ((150, 130), "F", 0),
        ((40, 30, 20), "F", 0),
        ((3, 6000), "F", 1),
    ],
)
def test_each_item_runs_once(acc, shape, order, axis):
    x = np.arange(np.prod(shape), dtype="i4").reshape(shape).copy(order)
    index, extent = np.indices(shape), (shape[0] - 1, *shape[1:])
    expected = np.where(x % 7, x + 1000 * index[0] + index[-1], 0)
    expected[-1] = 0
    assert axis_of_runs(acc, mark, extent, x, x * 0) == axis
    for placement in ("zero_copy", "stream"):
        acc.queue.parallel_for(extent, mark, x, y := x * 0, placement=placement)
        np.testing.assert_array_equal(y, expected)


def test_a_short_axis_that_changes_is_not_taken_for_the_last_one(acc):
    x = np.ones((20000, 20), "i4")
    for width in (3, 2, 3, 20, 3):
        acc.queue.parallel_for((20000, width), mark, x, y := x * 0)
        assert y[:, :width].all() and not y[:, width:].any()


def test_a_fault_names_its_own_item(acc):
    where = np.zeros((6000, 3), "i4")
    where[4321, 2] = 9
    with pytest.raises(hm.KernelError, match=r"4321, 2"):
        acc.queue.parallel_for(where.shape, pick, np.ones(4), where, np.empty(where.shape))


@hm.kernel
def by_a_table(i, table, flat):
    r, c = i
    flat[r * 200 + c] *= table[r, 0]


@hm.kernel
def triangle(i, v, out):
    r, c = i
    out[r, c] = 0
    for k in range(r + 1):
        out[r, c] += v[k]


def test_the_last_axis_is_kept_unless_another_suits_all_the_kernel(acc):
    matrix = np.ones((200, 200), order="F")
    assert axis_of_runs(acc, by_a_table, matrix.shape, matrix, np.ones(matrix.size)) == 1
    assert axis_of_runs(acc, triangle, matrix.shape, np.ones(200), matrix) == 1


@pytest.mark.parametrize(("dtype", "unrolled"), [("f4", True), ("f2", False), (">f4", False)])
def test_what_is_slow_to_compile_is_not_unrolled(acc, dtype, unrolled):
    x = np.ones((6000, 3), dtype)
    assert ("unroll 3" in mark.explain(x.shape, x, x * 0, on=acc)) == unrolled
