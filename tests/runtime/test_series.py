"""The launches of a reduction share scratch memory, through faults and among threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hetmem as hm
from tests.runtime import doubles

SHAPE = (5000, 8)


@hm.kernel
def column_sums(i, m, s):
    s[i[1]] += m[i]


def test_threads_do_not_mix_their_partial_results(acc):
    queue = hm.Queue(acc)

    def add_up(value):
        m, s = hm.Buffer(np.full(SHAPE, value, "i4")), hm.Buffer(np.zeros(8, "i4"))
        for _ in range(30):
            queue.parallel_for(SHAPE, column_sums, m, s)
        return np.array(s).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add_up, range(4))) == [[30 * 5000 * k] * 8 for k in range(4)]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("nth", range(3))
def test_a_failure_in_any_of_the_launches_raises_and_spoils_no_later_sum(nth, late):
    acc, device = doubles.wrap(doubles.named("discrete-compiled"))
    if acc._engine.info.dialect is None:
        pytest.skip("the reference needs one launch")
    m, s = hm.Buffer(np.ones(SHAPE, "i4")), hm.Buffer(np.zeros(8, "i4"))
    acc.queue.parallel_for(SHAPE, column_sums, m, s, placement="copy").wait()
    assert device.calls["launch"] == 3
    device.fails, device.late = lambda *call: call[:2] == ("launch", 3 + nth) and RuntimeError, late
    with pytest.raises(hm.DeviceError):
        acc.queue.parallel_for(SHAPE, column_sums, m, s, placement="copy").wait()
    if late or nth:
        with pytest.raises(hm.DeviceError):
            np.array(s)
    else:
        assert (np.array(s) == 5000).all()
    s[:] = 0
    acc.queue.parallel_for(SHAPE, column_sums, m, s, placement="copy")
    assert (np.array(s) == 5000).all() and not device.misuses
