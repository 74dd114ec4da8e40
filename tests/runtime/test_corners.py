"""Where two features meet."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime import doubles
from tests.runtime.work import f, increment, ints


@hm.kernel
def assign(i, y, value):
    y[i] = value


@pytest.fixture
def apart():
    return doubles.wrap(hm.accelerator("cpu:1"))[0]


def test_streaming_over_a_buffer_is_not_undone_by_its_eviction(apart):
    y = np.zeros((41, 125_000), "f4", order="F")

    def overwrite(limit):
        apart.memory_limit = None
        with hm.Buffer(y) as buffer:
            apart.queue.parallel_for(y.shape, assign, buffer, 1.0, placement="copy").wait()
            apart.trim()
            apart.memory_limit = limit
            apart.queue.parallel_for(y.shape, assign, buffer, 2.0, placement="stream").wait()
            peak = apart.memory_stats().peak
        assert (y == 2).all()
        return peak

    overwrite(overwrite(1 << 30) - 3_000_000)


def test_streaming_strided_arrays_keeps_no_staging_of_past_chunks(apart):
    apart.memory_limit = 1 << 20
    x, y = np.ones((2, 1 << 22), "f4")[:, ::2]
    apart.queue.parallel_for(x.shape, f, x, y, placement="stream")
    tracemalloc.start()
    try:
        apart.queue.parallel_for(x.shape, f, x, y, placement="stream")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()
    assert (y == 3).all()


def test_an_assigned_array_is_read_from_its_buffers_newest_copy(apart):
    x, other = ints(), hm.Buffer(ints())
    with hm.Buffer(x) as buffer:
        apart.queue.parallel_for(8, increment, buffer)
        other[:] = x
        assert_array_equal(other, ints() + 1)
        apart.queue.parallel_for(8, increment, buffer)
        buffer[1:] = x[:-1]
        with buffer.access() as held:
            other[:] = held
    assert_array_equal(other, [2, *range(2, 9)])


def test_a_record_that_was_read_cannot_be_written_in_vain():
    buffer = hm.Buffer(np.zeros(3, [("mass", "f4")]))
    with pytest.raises(ValueError, match="read-only"):
        buffer[1]["mass"] = 5


def test_overlapping_views_of_an_allocation_ignore_placement(apart):
    a = apart.allocate(8, "i4", "shared")
    a[:] = ints()
    apart.queue.parallel_for(7, f, a[:-1], a[1:], placement="zero_copy")
    assert_array_equal(a[1:], 2 * ints(7) + 1)


def test_a_live_view_can_be_made_inside_a_read_accessor(apart):
    a = apart.allocate(8, "i4", "shared")
    apart.queue.fill(a, 4)
    with a.access("read"):
        view = np.asarray(a)
    view[0] = 9
    apart.queue.parallel_for(8, increment, a).wait()
    assert view.tolist() == [10] + [5] * 7


def test_a_scalar_too_large_is_refused_before_it_is_queued(apart):
    buffer = hm.Buffer(ints())
    with buffer.access(), pytest.raises(OverflowError, match="cannot hold"):
        apart.queue.parallel_for(8, assign, buffer, 2**70)
    assert_array_equal(buffer, ints())


@pytest.mark.parametrize(
    ("mistake", "way_out"),
    [
        (lambda acc: hm.Buffer((4, 4)), "shape="),
        (lambda acc: acc.queue.fill(ints(), ints()), "use copy"),
        (lambda acc: acc.queue.fill(np.ones(2), None), "one float64 value"),
        (lambda acc: setattr(acc, "memory_limit", 1e9), "whole number"),
        (lambda acc: hm.NativeKernel("k", {"cuda-c": ""}, "read"), "each argument"),
    ],
)
def test_a_mistake_is_told_its_way_out(apart, mistake, way_out):
    with pytest.raises(TypeError, match=way_out):
        mistake(apart)


@hm.kernel
def reverse_into(i, table, y):
    y[7 - i] = table[0]


def test_stream_does_not_apply_to_an_allocation(anywhere):
    with anywhere.allocate(8, "i4", cpu_access="none") as y:
        table, found = hm.Constant(np.full(1, 5, "i4")), np.zeros(8, "i4")
        for _ in range(3):
            anywhere.queue.parallel_for(8, reverse_into, table, y, placement="stream")
        anywhere.queue.copy(y, found)
    assert found.tolist() == [5] * 8
