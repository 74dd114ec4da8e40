"""A result that no memory could hold is refused at once, as NumPy refuses it."""

import numpy as np
import pytest

import hetmem as hm
from hetmem import ops

N = 1 << 21


@hm.vectorize
def add(a, b):
    return a + b


@hm.kernel
def corner(i, m, where, y):
    y[i] = m[where[i], where[i]]


@pytest.fixture(autouse=True)
def _numpy_refuses():
    try:
        np.empty((N, N))
    except MemoryError:
        return
    pytest.skip("this system grants any request for memory")


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_a_column_plus_a_row_by_mistake(acc, wrap):
    x = wrap(np.zeros(N))
    with pytest.raises(MemoryError, match=rf"shape \({N}, {N}\)"):
        add(x.reshape(N, 1), x, queue=acc.queue)
    assert ops.max(add(x, 1, queue=acc.queue), queue=acc.queue) == 1


def test_a_count_of_huge_numbers(acc):
    with pytest.raises(MemoryError, match="TiB"):
        ops.bincount([1, N * N], queue=acc.queue)


def test_a_temporary_that_is_needed_whole(acc):
    graph = hm.Graph(acc.queue)
    x, y = np.zeros(N), np.ones(4)
    graph.parallel_for(4, corner, add(x[:, None], x, queue=graph), np.arange(4), y)
    with pytest.raises(MemoryError, match="32 TiB"):
        graph.run()
    assert y.all()
