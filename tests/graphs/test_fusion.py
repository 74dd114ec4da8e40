"""Kernels that meet element by element become one, and no bit changes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.graphs.kernels import floats, gather, scale, smooth, smoothed


@hm.kernel
def shift(i, x, y, k):
    y[i] = x[i] + k


def test_a_value_is_rounded_to_each_temporary(acc):
    x = floats(1000)
    y, graph = np.empty_like(x), hm.Graph(acc.queue)
    single, half, byte = (graph.temporary(x.shape, dtype) for dtype in ("f4", "f2", "u1"))
    graph.parallel_for(len(x), scale, x, single, 100.1)
    graph.parallel_for(len(x), shift, single, half, 0.3)
    graph.parallel_for(len(x), scale, half, byte, 2)
    graph.parallel_for(len(x), shift, byte, y, np.float32(0.5))
    assert "fused from 4 calls, with 3 temporaries in registers" in graph.explain()
    graph.run()
    assert_array_equal(y, ((100.1 * x + 0.3).astype("f2") * 2).astype("u1") + np.float32(0.5))


def test_a_temporary_in_registers_takes_no_memory(discrete):
    with hm.Buffer(floats(4096)) as x, hm.Graph(discrete.queue) as graph:
        t = graph.temporary(x.shape, "f8")
        graph.parallel_for(len(x), scale, x, t, 2)
        graph.parallel_for(len(x), shift, t, x, 1)
    assert discrete.memory_stats().peak == x.nbytes


def test_an_early_return_ends_only_its_own_kernel(queue):
    @hm.kernel
    def clip(i, x, y):
        y[i] = 0
        for k in range(len(y)):
            if k == 2 and x[i] < 0.5:
                return
        y[i] = x[i] * len(y)

    x, y, graph = floats(8), np.empty(8, "f4"), hm.Graph(queue)
    t = graph.temporary(8, "f4")
    graph.parallel_for(8, clip, x, t)
    graph.parallel_for(8, shift, t, y, 1)
    assert "in registers" in graph.explain()
    graph.run()
    assert_array_equal(y, np.where(x < 0.5, 0, x * 8) + 1)


def test_a_temporary_that_a_later_kernel_needs_stays_in_memory(queue):
    x, y, z, graph = floats(64), np.empty(64, "f4"), np.empty(64, "f4"), hm.Graph(queue)
    t = graph.temporary(64, "f4")
    graph.parallel_for(64, scale, x, t, 2)
    graph.parallel_for(64, shift, t, y, 1)
    graph.parallel_for(64, smooth, t, z)
    text = graph.explain()
    assert "`scale + shift`, fused from 2 calls\n" in text
    assert "not fused: `smooth` has a subscript of `x` that is not the index, at line" in text
    graph.run()
    assert_array_equal([y, z], [2 * x + 1, smoothed(2 * x)])


def test_an_error_names_the_users_kernel_array_and_line(acc):
    table, where, y = floats(8), np.arange(8, dtype="i4"), np.empty(8, "f4")
    graph = hm.Graph(acc.queue)
    t = graph.temporary(8, "i4")
    graph.parallel_for(8, shift, where, t, 1)
    graph.parallel_for(8, gather, table, t, y)
    assert "fused from 2 calls" in graph.explain()
    with pytest.raises(hm.KernelError, match="kernel `gather`: work-item 7 uses") as caught:
        graph.run()
    assert "y[i] = x[where[i]]" in str(caught.value) and "kernels.py" in str(caught.value)


def test_fast_math_is_not_fused_since_that_could_change_bits(queue):
    fast = hm.kernel(fast_math=True)(shift.__wrapped__)
    x, graph = floats(8), hm.Graph(queue)
    graph.parallel_for(8, scale, x, x, 3)
    graph.parallel_for(8, fast, x, x, 1)
    assert "not fused: `shift` has fast_math" in graph.explain()
