"""A small filled buffer that is dropped on a device serves the next one, and nobody can tell."""

import threading

import numpy as np
import pytest

import hetmem as hm
from hetmem import ops
from hetmem._execute import filling
from hetmem._locks import is_compiled
from hetmem._memory import tracker
from hetmem._memory.process import LOCK
from tests.runtime import doubles

ITEMS = 20_000
HOST_AND_LONG = ["discrete-host", pytest.param("discrete-compiled", marks=pytest.mark.long)]


@hm.kernel
def total(i, x, s):
    s[0] += x[i]


@hm.kernel
def scaled_total(i, x, s):
    s[0] += x[i] * s[1]


@hm.kernel
def histogram(i, x, s):
    hm.atomic_add(s, x[i], 1)


@hm.kernel
def second(i, s, out):
    out[0] = s[1]


@pytest.fixture(params=["discrete-host", "discrete-compiled"])
def wrapped(request):
    acc, device = doubles.wrap(doubles.named(request.param))
    yield acc, device
    acc.trim()
    assert not device.misuses


@pytest.fixture
def queue(wrapped):
    return wrapped[0].queue


@pytest.fixture
def x(queue):
    with hm.Buffer(shape=ITEMS, dtype="i4") as x:
        queue.fill(x, 1)
        yield x


@pytest.fixture
def reused(queue, x):
    def make(fill):
        """One whose memory held other values, which the host has read."""
        old = hm.Buffer(shape=2, dtype="i4", fill=-77)
        queue.parallel_for(ITEMS, total, x, old, placement="copy")
        assert (old[0], old[1]) == (ITEMS - 77, -77)
        queue.wait()
        storage = old._storage
        del old
        new = hm.Buffer(shape=2, dtype="i4", fill=fill)
        assert new._storage is storage
        return new

    with doubles.no_other_spares():
        yield make


def test_each_launch_starts_from_the_new_fill(queue, x, reused):
    for kernel, fill, expected in (
        (total, 3, [3 + ITEMS, 3]),
        (total, 0, [ITEMS, 0]),
        (scaled_total, 2, [2 + 2 * ITEMS, 2]),
        (histogram, 4, [4, 4 + ITEMS]),
    ):
        s = reused(fill)
        queue.parallel_for(ITEMS, kernel, x, s)
        assert [s[0], s[1]] == expected
        queue.parallel_for(ITEMS, total, x, s)
        assert np.array(s).tolist() == [expected[0] + ITEMS, expected[1]]


def test_every_other_use_finds_the_new_fill(queue, x, reused):
    ones, out, other = np.ones(ITEMS, "i4"), np.zeros(2, "i4"), hm.accelerator("cpu:1").queue
    for use, expected in (
        (lambda s: None, [5, 5]),
        (lambda s: queue.fill(s[1:], 9), [5, 9]),
        (lambda s: queue.copy(x[:1], s[:1]), [1, 5]),
        (lambda s: queue.parallel_for(ITEMS, total, x, s[1:]), [5, 5 + ITEMS]),
        (lambda s: queue.parallel_for(ITEMS, total, ones, s), [5 + ITEMS, 5]),
        (lambda s: queue.parallel_for(ITEMS, total, x, s, placement="stream"), [5 + ITEMS, 5]),
        (lambda s: other.parallel_for(9, total, ones, s), [14, 5]),
        (lambda s: queue.parallel_for(0, total, x, s), [5, 5]),
    ):
        s = reused(5)
        use(s)
        assert [s[0], s[1]] == np.array(s).tolist() == expected
    queue.parallel_for(1, second, reused(6), out)
    assert out[0] == 6
    queue.copy(reused(7), out)
    assert out.tolist() == [7, 7]


def test_a_fill_survives_eviction(wrapped, x, reused):
    s = reused(4)
    x.close()
    wrapped[0].memory_limit = 1
    assert np.array(s).tolist() == [4, 4]


def test_the_fill_does_not_hold_up_a_reduction(queue, x, reused, monkeypatch):
    if queue.__hetmem__.engines[0].info.dialect is None:
        pytest.skip("the interpreter has no combiner")
    s, launches = reused(1), []

    def launch(stream, bound, launch=doubles._Stream.launch):
        launches.append(len(bound[1]))
        launch(stream, bound)

    for timeline in queue.__hetmem__.engines[0].timelines.every:
        monkeypatch.setattr(timeline, "launch", launch.__get__(timeline.stream))
    queue.parallel_for(ITEMS, total, x, s)
    assert launches == [3, 1, 2]  # by their blocks: the kernel, the fill and the combiner
    assert s[0] == ITEMS + 1


def test_another_thread_may_map_it_during_the_launch(queue, x, reused, monkeypatch):
    if is_compiled():
        pytest.skip("compiled code cannot be patched")

    def launch(job, bound, launch=filling.FillingLaunch.launch):
        with LOCK:
            tracker.record_all()
        launch(job, bound)

    s = reused(2)
    monkeypatch.setattr(filling.FillingLaunch, "launch", launch)
    queue.parallel_for(ITEMS, total, x, s)
    assert np.array(s).tolist() == [ITEMS + 2, 2]


def test_one_whose_work_has_failed_is_not_reused(queue, x):
    for waits in (False, True):
        queue.parallel_for(ITEMS, histogram, x, hm.Buffer(shape=2, dtype="i4", fill=0)).wait()
        bad = hm.Buffer(np.full(ITEMS, 9, "i4"))
        event = queue.parallel_for(ITEMS, histogram, bad, hm.Buffer(shape=2, dtype="i4", fill=0))
        while waits and not event.done():
            pass
        s = hm.Buffer(shape=2, dtype="i4", fill=0)
        queue.parallel_for(ITEMS, histogram, x, s)
        assert s[1] == ITEMS
        with pytest.raises(hm.KernelError):
            queue.wait()


def test_a_refused_launch_leaves_the_fill(wrapped, queue, x, reused):
    s, device = reused(8), wrapped[1]
    device.fails = lambda name, *_: name == "launch" and hm.DeviceError
    with pytest.raises(hm.DeviceError):
        queue.parallel_for(ITEMS, total, x, s)
    device.fails = None
    assert np.array(s).tolist() == [8, 8]


@pytest.mark.parametrize("wrapped", HOST_AND_LONG, indirect=True)
def test_repeated_reductions_follow_their_data(queue, x):
    matrix = x.reshape(200, 100)
    for k in range(1, 5):
        queue.fill(x, k)
        queue.fill(x[k : k + 1], -k)
        host = np.array(matrix)
        for name, axis in (("sum", None), ("min", None), ("argmin", None), ("sum", 0), ("sum", 1)):
            found = getattr(ops, name)(matrix, axis, queue=queue)
            queue.wait()
            expected = getattr(np, name)(host, axis)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert found[(0,) * found.ndim] == expected.flat[0]
    with pytest.raises(TypeError):
        ops.sum(matrix, True, queue=queue)


@pytest.mark.parametrize("wrapped", HOST_AND_LONG, indirect=True)
def test_threads_never_share_one(queue, x):
    wrong = []

    def work(fill):
        for _ in range(20):
            s = hm.Buffer(shape=2, dtype="i4", fill=fill)
            queue.parallel_for(100, total, x, s)
            wrong.extend([fill] * int(s[0] != fill + 100))

    threads = [threading.Thread(target=work, args=(fill,)) for fill in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
