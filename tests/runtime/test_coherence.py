"""The newest value is the one that is seen, and no more is moved than must be."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import delay, f, increment, ints, slow_copy


def test_indexing_waits_for_an_asynchronous_writer(placed):
    x, y = hm.Buffer(placed.array(ints())), hm.Buffer(placed.array(-ints()))
    placed(8, slow_copy, x, y, delay(placed.acc))
    assert y[7] == 7


@pytest.mark.parametrize("kind", ["host", "shared"])
def test_indexing_an_allocation_waits_too(anywhere, kind):
    y = anywhere.allocate(8, "i4", kind)
    y[:] = -1
    anywhere.queue.parallel_for(8, slow_copy, hm.Buffer(shape=8, dtype="i4"), y, np.int32(0))
    x = hm.Buffer(ints())
    anywhere.queue.parallel_for(8, slow_copy, x, y, delay(anywhere))
    assert y[7] == 7


def test_a_queued_kernel_sees_the_value_from_before_a_host_write(placed):
    x, between, y = (hm.Buffer(placed.array(ints() * n)) for n in (1, 0, 0))
    placed(8, slow_copy, y, between, delay(placed.acc))
    placed(8, f, x, y)
    x[:] = 100
    assert_array_equal(y, 2 * ints() + 1)


@pytest.mark.parametrize(
    "device, host",
    [(np.s_[:, :4], np.s_[:, 4:]), (np.s_[::2], np.s_[1::2])],
    ids=["halves", "rows"],
)
def test_device_and_host_writes_to_different_parts_both_survive(placed, device, host):
    array, expected = placed.array(np.zeros((8, 8), "i4")), np.ones((8, 8), "i4")
    with hm.Buffer(array) as b:
        placed(b[device].shape, increment, b[device])
        b[host] = expected[host] = 7
    assert_array_equal(array, expected)


def test_the_last_view_writes_back_as_it_goes(placed):
    array = placed.array(ints())
    view = hm.Buffer(array)[2:]
    placed(6, increment, view)
    del view
    assert_array_equal(array, ints() + (ints() >= 2))


def test_a_buffer_that_lives_only_for_the_call_writes_back(placed):
    array = placed.array(ints())
    for count in range(1, 4):
        placed.queue.parallel_for(8, increment, hm.Buffer(array), placement=placed.placement)
        assert_array_equal(array, ints() + count)
    placed.queue.fill(hm.Buffer(array), 5)
    assert_array_equal(array, 5)


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
@pytest.mark.parametrize(
    "x, y",
    [
        (np.s_[:], np.s_[:]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[::-1], np.s_[:]),
    ],
)
def test_overlapping_arguments_give_numpys_result(placed, wrap, x, y):
    array, expected = placed.array(ints(999)), ints(999)
    a = wrap(array)
    for _ in range(3):
        try:
            placed(len(a[y]), f, a[x], a[y])
        except hm.UnsupportedError:  # the snapshot is not in pinned memory
            assert placed.placement == "zero_copy" and x != y
        else:
            expected[y] = 2 * expected[x] + 1
    assert_array_equal(a, expected)


def test_a_repeated_launch_notices_arrays_that_now_overlap(anywhere):
    a, expected = ints(64), ints(64)
    for first in (32, 32, 32, 1, 0, 32):
        anywhere.queue.parallel_for(32, f, a[:32], a[first : first + 32])
        expected[first : first + 32] = 2 * expected[:32] + 1
    assert_array_equal(a, expected)


def test_a_repeated_launch_notices_a_buffer_over_its_array(anywhere):
    x, y = ints(), ints()
    for _ in range(3):
        anywhere.queue.parallel_for(8, f, x, y)
    with hm.Buffer(x) as b:
        anywhere.queue.parallel_for(8, increment, b, placement="copy")
        anywhere.queue.parallel_for(8, f, x, y)
    assert_array_equal(y, 2 * ints() + 3)


def test_outputs_that_overlap_are_refused(anywhere):
    @hm.kernel
    def both(i, x, y):
        x[i], y[i] = 1, 2

    a = ints()
    with pytest.raises(ValueError, match="both written"):
        anywhere.queue.parallel_for(7, both, a[1:], a[:-1])
    with pytest.raises(ValueError, match="overlap one another"):
        anywhere.queue.parallel_for(8, increment, np.lib.stride_tricks.as_strided(a, (8,), (0,)))
    assert_array_equal(a, ints())


def test_a_live_view_is_seen_after_a_device_accessor(anywhere):
    shared, other = (
        anywhere.allocate(8, "i4", "shared"),
        anywhere.allocate(8, "i4", "device", "none"),
    )
    view = np.asarray(shared)
    view[:] = 1
    with shared.access("read", on=anywhere):
        pass
    view[:] = 2
    found = ints()
    anywhere.queue.copy(shared, other)
    anywhere.queue.copy(other, found)
    assert_array_equal(found, 2)


def test_what_a_closed_buffer_discarded_is_the_users_again(anywhere):
    array, found = ints(16), ints()
    with hm.Buffer(array[::2]):
        with hm.Buffer(array[1:-1:2]) as odd:
            odd.discard()
        array[1::2] = 5
        anywhere.queue.parallel_for(7, f, hm.Buffer(array[1:-1:2]), found[:7], placement="copy")
    assert_array_equal(found[:7], 11)


def test_views_whose_strides_share_no_period_stay_right_and_quick(anywhere):
    array, expected = np.zeros(1 << 21, "u1"), np.zeros(1 << 21, "u1")
    with hm.Buffer(array) as b:
        for step in (1009, 1013, 997, 2, 1009):
            anywhere.queue.parallel_for(len(b[::step]), increment, b[::step], placement="copy")
            expected[::step] += 1
            b[5 :: step + 6] = expected[5 :: step + 6] = 9
    assert_array_equal(array, expected)


class TestLeastBytes:
    """On cpu:1, where every copy shows."""

    COUNT = 1 << 16

    @pytest.fixture
    def queue(self):
        return hm.Queue(hm.accelerator("cpu:1"))

    @pytest.fixture
    def x(self):
        return hm.Buffer(ints(self.COUNT))

    @pytest.fixture
    def result(self, queue, x):
        y = hm.Buffer(ints(self.COUNT))
        queue.parallel_for(self.COUNT, f, x, y).wait()
        return y

    def test_ten_reads_are_one_upload_and_an_overwrite_is_none(self, queue, x):
        y = hm.Buffer(ints(self.COUNT))
        with hm.trace() as t:
            for _ in range(10):
                queue.parallel_for(self.COUNT, f, x, y)
            queue.wait()
        assert [(u.target, u.nbytes) for u in t.transfers] == [("cpu:1", x.nbytes)]

    def test_two_host_reads_and_a_close_are_one_download(self, result):
        with hm.trace() as t:
            assert_array_equal(np.array(result), np.asarray(result))
            result.close()
        assert [(u.target, u.nbytes) for u in t.transfers] == [("host", result.nbytes)]

    def test_an_element_is_at_most_a_page(self, result):
        with hm.trace() as t:
            assert result[7] == 15
        assert 0 < t.bytes_to_host <= 4096

    @pytest.mark.parametrize("key", [np.s_[100:5000], np.s_[::64], np.s_[9000:30:-3]])
    def test_a_slice_is_only_the_slice(self, queue, result, key):
        fresh = hm.Buffer(ints(self.COUNT))[key]
        with hm.trace() as t:
            assert_array_equal(result[key], 2 * ints(self.COUNT)[key] + 1)
            queue.parallel_for(len(fresh), increment, fresh).wait()
        assert t.bytes_to_host == t.bytes_to_device == fresh.nbytes

    def test_a_host_write_moves_only_itself(self, queue, result):
        with hm.trace() as t:
            result[10:20] = 0
            queue.parallel_for(self.COUNT, increment, result).wait()
        assert (t.bytes_to_device, t.bytes_to_host) == (40, 0)

    def test_scattered_host_writes_travel_together(self, queue):
        b, expected = hm.Buffer(ints(1024)), ints(1024) + 1
        queue.parallel_for(1024, increment, b)
        for n in range(30):
            b[n * n] = expected[n * n] = -n
        with hm.trace() as t:
            queue.parallel_for(1024, increment, b).wait()
        assert len(t.transfers) <= 2
        assert_array_equal(b, expected + 1)

    def test_discarded_data_is_never_moved(self, queue, result):
        with hm.trace() as t:
            result.discard()
            queue.parallel_for(self.COUNT, increment, result)
            with result.access("discard_write") as array:
                array[:] = 1
            result.close()
        assert t.transfers == []

    def test_a_second_wrapper_reads_the_same_bytes_with_one_download(self, queue):
        array = ints(self.COUNT)
        first, second = hm.Buffer(array), hm.Buffer(array)
        queue.parallel_for(self.COUNT, increment, first)
        with hm.trace() as t:
            assert_array_equal(second, first)
        assert t.bytes_to_host == array.nbytes

    def test_a_sparse_view_does_not_cost_its_span(self, queue):
        matrix = np.zeros((512, 4096), "i4")
        acc = hm.accelerator("cpu:1")
        before = acc.memory_stats().in_use
        with hm.trace() as t, hm.Buffer(matrix[:, 5]) as column:
            queue.parallel_for(512, increment, column).wait()
            assert acc.memory_stats().in_use - before <= 4096
        assert t.bytes_to_device == t.bytes_to_host == 2048
        assert matrix.sum() == matrix[:, 5].sum() == 512
