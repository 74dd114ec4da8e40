"""One element compares with a number as in NumPy. Anything else compares as an object."""

import operator
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import increment, ints

RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
NUMBERS = [0, 1, -1, 2**70, True, 0.1, np.nan, np.float64(0.1), np.int8(1), np.True_, Fraction(1)]


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy warns of NaN against a Fraction
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("value", [np.uint8(0), np.float32(0.1), np.float64("nan"), np.int64(1)])
def test_one_element_gives_numpys_answer(shape, value):
    array = np.full(shape, value)
    b = hm.Buffer(array)
    assert bool(b) is bool(array)
    for relation in RELATIONS:
        for number in NUMBERS:
            assert_array_equal(relation(b, number), relation(array, number), strict=True)
            assert_array_equal(relation(number, b), relation(number, array), strict=True)


def test_a_loop_that_tests_a_flag_moves_only_the_flag(acc):
    b = hm.Buffer(shape=4096, dtype="i4", fill=0)
    flag, rounds = b[7:8], 0
    assert not flag
    with hm.trace() as trace:
        while flag < 3:
            acc.queue.parallel_for(4096, increment, b, placement="copy")
            rounds += 1
    assert (rounds, trace.bytes_to_device, trace.bytes_to_host) == (3, 0, 12)


@pytest.mark.parametrize("shape", [(2,), (1, 2), (0,), (3, 0), (0, 3)])
def test_other_sizes_are_true_by_length_and_equal_no_number(shape):
    b = hm.Buffer(np.zeros(shape))
    assert bool(b) is (shape[0] > 0)
    assert (b == 0, b != 0) == (False, True)
    assert_array_equal(b == np.float64(0), np.ones(shape, bool), strict=True)
    with pytest.raises(TypeError):
        operator.lt(b, 1)


def test_buffers_compare_and_hash_by_identity():
    a, b = hm.Buffer(ints(1)), hm.Buffer(ints(1))
    assert (a == a, a == b, a != a, a != b) == (True, False, False, True)
    assert operator.eq(a, None) is operator.eq(a, "0") is False
    assert {a: 1, b: 2}[b] == 2 and [a, b].index(b) == 1
    with pytest.raises(TypeError):
        operator.lt(a, b)


def test_an_allocation_is_read_only_if_the_cpu_may(acc):
    with acc.allocate(1, "i4", "host") as flag:
        acc.queue.fill(flag, 0)
        assert not flag and flag == 0
    with acc.allocate(1, cpu_access="none") as hidden, pytest.raises(hm.AccessError, match="copy"):
        bool(hidden)


def test_a_closed_buffer_has_no_value():
    with hm.Buffer(ints(1)) as b:
        pass
    with pytest.raises(hm.AccessError):
        bool(b)
    assert b in {b}
