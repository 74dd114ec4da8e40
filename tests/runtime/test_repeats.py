"""A launch that looks like an earlier one gives its own results."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime import doubles
from tests.runtime.work import f, increment, ints


@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[::-1]])
def test_after_one_whose_input_overlapped_its_output(anywhere, view):
    queue = hm.Queue(anywhere)
    a, x, y = (np.arange(16, dtype="i4").reshape(4, 4) for _ in range(3))
    queue.parallel_for(a.shape, f, view(a), a)
    queue.parallel_for(a.shape, f, view(x), y)
    assert_array_equal(a, 2 * view(x) + 1)
    assert_array_equal(y, 2 * view(x) + 1)


def test_on_another_array_that_starts_at_the_same_address(anywhere):
    queue, memory = hm.Queue(anywhere), np.zeros(16, "i4")
    frozen = memory[:4]
    frozen.flags.writeable = False
    for view in (memory[:4], memory[:8], memory[:16:4], memory[:4].view("f4"), memory[:4]):
        memory[:], expected = 0, np.zeros(16, "i4")
        np.ndarray(view.shape, view.dtype, expected, strides=view.strides)[:] = 1
        queue.parallel_for(len(view), increment, view)
        assert_array_equal(memory, expected)
    with pytest.raises(hm.AccessError, match="read-only"):
        queue.parallel_for(4, increment, frozen)


def test_after_one_whose_input_was_its_buffers_own_array(anywhere):
    queue, y = hm.Queue(anywhere), hm.Buffer(ints())
    queue.parallel_for(8, f, np.asarray(y), y)
    queue.parallel_for(8, f, -ints(), y)
    assert_array_equal(y, -2 * ints() + 1)


def test_with_a_zero_of_the_other_sign(anywhere):
    @hm.kernel
    def assign(i, y, value):
        y[i] = value

    queue = hm.Queue(anywhere)
    for y in (np.ones(4, "f4"), hm.Buffer(np.ones(4, "f4"))):
        for value in (0.0, 0.0, -0.0, 0.0):
            queue.parallel_for(4, assign, y, value)
            assert np.signbit(y[0]) == np.signbit(value)


def test_a_repeat_keeps_its_blocks_only_until_they_are_wanted():
    acc, device = doubles.wrap(doubles.named("discrete-pinned"))
    x, y = ints(1024), ints(1024)
    for _ in range(5):
        acc.queue.parallel_for(1024, f, x, y, placement="copy")
    assert device.calls["allocate"] == 3
    with acc.allocate(1024, "i4"):
        assert device.calls["allocate"] == 3
    acc.queue.parallel_for(1024, f, x, y, placement="copy")
    acc.trim()
    assert not device.live


def test_work_left_to_helpers_does_not_pile_up_between_other_work():
    acc, device = doubles.wrap(hm.accelerator("cpu:1"))
    device.fails = lambda name, *_: time.sleep(0.003 * (name == "launch"))
    (streamed, other, third), longest = (hm.Buffer(ints() * 0) for _ in range(3)), 0
    acc.queue.parallel_for(8, increment, other, placement="copy").wait()
    for _ in range(40):
        acc.queue.parallel_for(8, increment, streamed, placement="stream")
        acc.queue.copy(other, third)
        longest = max(
            longest, sum(not task.issued for task in list(acc.queue.__hetmem__.backlog.tasks))
        )
    assert streamed[0] == 40
    assert longest <= 8


def test_repeats_between_other_work_are_still_retired():
    queue = hm.Queue(doubles.named("discrete-compiled"))
    counter, other = hm.Buffer(ints() * 0), hm.Buffer(ints())
    for n in range(400):
        queue.parallel_for(8, increment, counter, placement="copy")
        other[0] = n
    assert len(queue.__hetmem__.backlog.tasks) < 200
    assert counter[0] == 400
