"""An element is fetched once, though the validity map hears of it only later."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import increment, ints


@pytest.fixture
def loop():
    queue, array = hm.Queue(hm.accelerator("cpu:1")), ints(64)
    with hm.Buffer(array) as b:
        queue.parallel_for(64, increment, b, placement="copy")
        yield queue, array, b


def test_no_byte_is_fetched_twice(loop):
    *_, b = loop
    with hm.trace() as t:
        assert [b[i] for i in range(40)] == list(ints(40) + 1)
        with hm.trace(forbid_copies=True):
            assert (b[0], b[39]) == (1, 40)
        assert_array_equal(b[10:50], ints(64)[10:50] + 1)
        assert_array_equal(b, ints(64) + 1)
    assert t.bytes_to_host == b.nbytes


@pytest.mark.parametrize("through", ["itself", "a view", "another buffer", "its array"])
def test_a_write_makes_a_fetched_element_stale(loop, through):
    queue, array, b = loop
    target = {"itself": b, "a view": b[:8], "another buffer": hm.Buffer(array), "its array": array}
    for step in range(1, 4):
        assert b[3] == 3 + step
        queue.parallel_for(8, increment, target[through], placement="copy")
    assert np.array(b)[3] == 7
