"""A small result that is dropped takes the next one of its shape, and nobody can tell."""

import threading
from collections import namedtuple

import numpy as np
import pytest

import hetmem as hm
from hetmem import ops
from tests.runtime import doubles


@hm.vectorize
def times(x, gain):
    return gain * x


@hm.vectorize
def look_up(i, table):
    return table.rows[i]


@pytest.fixture(params=["cpu:0", "cpu:1"])
def acc(request):
    return doubles.wrap(hm.accelerator(request.param))[0]


@pytest.fixture
def scaled(acc):
    x = hm.Buffer(np.ones(64, "f4"))
    return lambda gain, queue=acc.queue: times(x, gain, queue=queue)


def test_a_loop_makes_no_new_storage(acc, scaled):
    storages = {scaled(k)._storage for k in range(20)}
    totals = {ops.sum(scaled(k), queue=acc.queue)._storage for k in range(20)}
    assert len(storages) == len(totals) == 1
    assert scaled(1, hm.Queue(acc))._storage not in storages
    assert ops.sum(scaled(2), queue=acc.queue) == 128


@pytest.mark.parametrize(
    "keep",
    [np.asarray, lambda b: b[:3], hm.Buffer, lambda b: b.reshape(8, 8), lambda b: b.access("read")],
)
def test_what_is_kept_of_a_result_keeps_its_values(scaled, keep):
    kept = keep(scaled(2))
    assert [scaled(k)[0] for k in (3, 4)] == [3, 4]
    if isinstance(kept, hm.Accessor):
        with kept as array:
            kept = array
    assert (np.asarray(kept) == 2).all()


def test_an_array_from_a_closed_accessor_keeps_its_values(acc, scaled):
    with scaled(2).access("read_write") as array:
        pass
    assert scaled(3)[0] == 3 and (array == 2).all()


def test_queued_readers_see_the_dropped_result(acc, scaled):
    gate = hm.Buffer(np.ones(64, "f4"))
    with gate.access("read_write"):
        held_back = times(scaled(2), gate, queue=acc.queue)
        assert scaled(3)[0] == 3  # it must not wait behind the open accessor
    assert (np.array(held_back) == 2).all()


def test_a_failure_does_not_pass_to_the_next_result(acc):
    table = namedtuple("Table", "rows")(hm.Buffer(np.arange(3.0)))
    look_up(hm.Buffer(np.array([0, 7])), table, queue=acc.queue)
    found = look_up(hm.Buffer(np.array([2, 1])), table, queue=acc.queue)
    assert np.array(found).tolist() == [2, 1]
    with pytest.raises(hm.KernelError):
        acc.queue.wait()


def test_large_results_are_kept_only_on_the_host_and_within_a_total():
    queue, x = hm.Queue(hm.accelerator("multicore")), hm.Buffer(np.ones(20 << 20, "f4"))
    assert len({times(x, k, queue=queue)._storage for k in range(3)}) == 1
    for shorter in range(1, 6):
        times(x[shorter:], 2, queue=queue)
    queue.wait()
    assert sum(each.nbytes for _, each in queue.__hetmem__.where.spares) == (240 << 20) - 4 * (
        3 + 4 + 5
    )
    hm.accelerator("multicore").trim()
    apart = hm.accelerator("cpu:1").queue
    assert len({times(x[: 1 << 19], k, queue=apart)._storage for k in range(3)}) == 3


def test_few_are_kept_and_none_is_counted(acc):
    x = hm.Buffer(shape=100, dtype="f4", fill=1)
    times(x, 1, queue=acc.queue).close()
    acc.queue.wait()
    before = acc.memory_stats().in_use
    for length in range(1, 40):
        times(x[:length], 2, queue=acc.queue)
    acc.queue.wait()
    assert 0 < len(acc._engine.spares) <= 16
    assert acc.memory_stats().in_use == before
    acc.memory_limit = 1 << 20
    times(x, 2, queue=acc.queue)
    assert not acc._engine.spares


def test_threads_never_share_one(scaled):
    wrong = []

    def work(gain):
        wrong.extend(k for k in range(30) if scaled(gain)[k] != gain)

    threads = [threading.Thread(target=work, args=(gain,)) for gain in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
