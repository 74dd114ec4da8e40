"""Launches and graphs that are cut by rows among accelerators."""

import random
import signal
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import hetmem as hm
from hetmem._plan import shares
from tests.fleet.forcing import at_random, forced, gpus, places, split
from tests.graphs import random_graphs
from tests.runtime import doubles


@hm.kernel
def smooth(i, x, y):
    r, c = i
    y[r, c] = x[max(r - 1, 0), c] + x[min(r + 2, len(x) - 1), c] + r


def smoothed(x):
    r = np.arange(len(x))
    return x[np.maximum(r - 1, 0)] + x[np.minimum(r + 2, r[-1])] + r[:, None].astype(x.dtype)


@hm.kernel
def mixed(i, table, x, turned, low, total, bits, y):
    r, c = i
    y[r, c] = table[x[2 * r, c] % len(table)] + x[r - 1, c] + turned[c, r]
    low[0] = min(low[0], x[r, c])
    total[c] += x[r, c]
    bits[()] ^= x[r, c]


@hm.kernel
def by_groups(i, x, y):
    y[i] = hm.group_sum(x[i])


@hm.kernel
def gather(i, x, at, y):
    y[i] = x[at[i]]


@hm.kernel
def scatter(i, at, y):
    y[at[i]] = i


@hm.kernel
def add_up(i, x, total):
    total[0] += x[i]


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(-99, 99, shape, dtype="i4")


@pytest.fixture
def beside_a_gpu(acc):
    """Each accelerator with a simulated GPU, taking the first rows and then the last."""
    (other,) = gpus(1)
    return [hm.Queue([acc, other]), hm.Queue([other, acc])]


@pytest.mark.one_compiler
@pytest.mark.parametrize("placement", ["auto", "stream"])
def test_shares_give_the_whole_launch_s_result(beside_a_gpu, placement):
    table, x, turned, r = noise(7), noise(200, 8), noise(8, 100), np.arange(100)
    for queue in beside_a_gpu:
        low, total, bits = np.int32([5]), np.ones(8, "i4"), np.array(3, "i4")
        y = np.zeros((100, 8), "i4")
        with forced(queue, split(1, 2)), hm.trace() as seen:
            args = table, x, turned, low, total, bits, y
            queue.parallel_for(y.shape, mixed, *args, placement=placement)
        assert len(places(seen)) == 2
        np.testing.assert_array_equal(y, table[x[::2] % 7] + x[r - 1] + turned.T)
        assert low == x[:100].min() and bits == 3 ^ np.bitwise_xor.reduce(x[:100], None)
        np.testing.assert_array_equal(total, 1 + x[:100].sum(0))


def test_rows_go_in_proportion_and_each_device_gets_only_its_own_with_their_halo():
    three, x, y = gpus(3), noise(800, 16), np.zeros((800, 16), "i4")
    with forced(hm.Queue(three), split(1, 2, 5)) as queue, hm.trace() as seen:
        queue.parallel_for(x.shape, smooth, x, y)
    np.testing.assert_array_equal(y, smoothed(x))
    rows = Counter()
    for each in seen.transfers:
        rows[each.source, each.target] += each.nbytes // 64
    assert [rows[acc.id, "host"] for acc in three] == [100, 200, 500]
    assert [rows["host", acc.id] for acc in three] == [102, 203, 501]


def test_a_repeated_split_is_cut_only_once_and_keeps_no_array_alive():
    queue, x, y = hm.Queue(gpus(2)), noise(800, 16), np.zeros((800, 16), "i4")
    with (
        forced(queue, split(1, 1)),
        mock.patch.object(shares, "_share", wraps=shares._share) as cut,
    ):
        for step in range(4):
            x += step
            queue.parallel_for(x.shape, smooth, x, y)
            np.testing.assert_array_equal(y, smoothed(x))
    assert cut.call_count == 2
    arrays = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [each() for each in arrays] == [None, None]


def test_no_group_is_cut():
    x, y = noise(96), np.zeros(96, "i4")
    with forced(hm.Queue(gpus(2)), split(1, 1)) as queue, hm.trace() as seen:
        queue.parallel_for(96, by_groups, x, y, group=32)
    assert len(places(seen)) == 2 and (y == x.reshape(3, 32).sum(1).repeat(32)).all()


def test_what_writes_anywhere_runs_whole():
    at, y = np.random.default_rng(0).permutation(100), np.zeros(100, "i8")
    with forced(hm.Queue(gpus(2)), split(1, 1)) as queue, hm.trace() as seen:
        queue.parallel_for(100, scatter, at, y)
    assert len(places(seen)) == 1 and (y[at] == np.arange(100)).all()


def test_a_buffer_s_parts_stay_on_their_gpus_and_only_halos_move():
    queue, expected = hm.Queue(gpus(3)), noise(3000, 256)
    a, b = hm.Buffer(expected.copy()), hm.Buffer(shape=expected.shape, dtype="i4")
    for step in range(6):
        with forced(queue, split(1, 1, 1)), hm.trace() as seen:
            queue.parallel_for(a.shape, smooth, a, b).wait()
        a, b, expected = b, a, smoothed(expected)
        if step:  # Three rows cross each of two cuts.
            assert seen.bytes_to_device == seen.bytes_to_host == 6 * 1024
    np.testing.assert_array_equal(a, expected)


def test_the_next_kernel_is_cut_where_the_parts_lie():
    @hm.kernel
    def double(i, x):
        x[i] *= 2

    queue, x = hm.Queue(gpus(2)), noise(4096, 1024)
    a = hm.Buffer(shape=x.shape, dtype="i4")
    with forced(queue, split(1, 1.2)):
        queue.parallel_for(x.shape, smooth, x, a)
    with hm.trace() as seen:
        queue.parallel_for(a.shape, double, a).wait()
    assert len(places(seen)) == 2 and not seen.transfers
    np.testing.assert_array_equal(a, 2 * smoothed(x))


def test_a_graph_is_split_with_its_temporaries_and_its_sum():
    both, x, total = gpus(2), noise(1000, 16), np.empty(1, "i4")
    graph = hm.Graph(queue := hm.Queue(both))
    t, u = (graph.temporary(x.shape, "i4") for _ in range(2))
    graph.parallel_for(x.shape, smooth, x, t)
    graph.parallel_for(x.shape, smooth, t, u)
    graph.fill(total, 7)
    graph.parallel_for(x.shape, add_up, u, total)
    with forced(queue, split(1, 3)), hm.trace() as seen:
        graph.run()
    assert total[0] == 7 + smoothed(smoothed(x)).sum()
    sent = [sum(t.nbytes for t in seen.transfers if t.target == acc.id) // 64 for acc in both]
    assert sent == [254, 752] and seen.bytes_to_host < 64


def check_random_graphs(first, seeds):
    """Gives how many ran on several accelerators."""
    others, count = (doubles.named("discrete-pinned"), hm.accelerator("cpu:0")), 0
    for seed in seeds:
        program = random_graphs.Program(seed)
        try:
            expected, _ = program.outcome(first, False)
        except hm.UnsupportedError:
            continue
        queue = hm.Queue([first, *others])
        choose = at_random(random.Random(seed), Counter())
        given = mock.patch.object(hm, "Queue", return_value=queue)
        with forced(queue, choose), given, hm.trace() as seen:
            found, plan = program.outcome(first, seed % 3 > 0)
        random_graphs.compare(found, expected, seed, plan)
        count += len(places(seen)) > 1
    return count


def test_random_graphs_and_their_calls_give_the_same_bits_when_split():
    assert check_random_graphs(doubles.named("discrete-host"), range(12)) > 4


@pytest.mark.long
@pytest.mark.timeout(0)
def test_many_random_graphs_give_the_same_bits_when_split(acc):
    assert check_random_graphs(acc, range(100, 400)) > 100


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("command", ["launch", "copy"])
@pytest.mark.parametrize("broken", range(3))
def test_a_device_that_fails_midway_gives_an_error_and_no_wrong_byte(broken, command, late):
    three, x = gpus(3), noise(90, 4)
    device, queue = three[broken]._engine.device, hm.Queue(three)
    device.fails, device.late = (lambda name, *_: name == command and hm.DeviceError), late
    source, y, total = hm.Buffer(x), hm.Buffer(np.zeros_like(x)), hm.Buffer(np.zeros(1, "i4"))
    for kernel, out in ((smooth, y), (add_up, total), (smooth, np.zeros_like(x))):
        with forced(queue, split(1, 1, 1)), pytest.raises(hm.DeviceError, match="made to fail"):
            queue.parallel_for(x.shape, kernel, source, out, placement="copy")
            queue.wait()
    device.fails = None
    outcomes = Counter()
    for out in (y, total):
        try:
            found = np.array(out)
        except hm.DeviceError:
            outcomes["raised"] += 1
        else:  # The first share was refused at once, and so nothing ran.
            assert not broken and not found.any()
        out.discard()
    assert outcomes["raised"] == 2 or not broken
    np.testing.assert_array_equal(source, x)


def test_a_call_that_the_caller_s_own_accessor_holds_up_writes_nothing():
    x, y = hm.Buffer(noise(90, 4)), np.zeros((90, 4), "i4")
    with forced(hm.Queue(gpus(2)), split(1, 1)) as queue:
        with x.access("read_write"), pytest.raises(hm.AccessError, match="could never end"):
            queue.parallel_for(y.shape, smooth, x, y)
        queue.wait()
    assert np.array(x).any() and not y.any()


def test_a_fault_in_a_share_names_the_whole_launch_s_item():
    at, y = np.arange(100), np.zeros(100, "i4")
    at[77] = 500
    raises = pytest.raises(hm.KernelError, match=r"(?s)500.*77|77.*500")
    with forced(hm.Queue(gpus(2)), split(1, 1)) as queue, raises:
        queue.parallel_for(100, gather, noise(100), at, y)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no timer")
@pytest.mark.timeout(method="thread")
def test_interrupts_leave_a_split_output_whole_or_raising():
    def interrupt(*_):
        raise KeyboardInterrupt

    queue, x, pick, seen = hm.Queue(gpus(3)), noise(90, 4), random.Random(0), Counter()
    expected, source = smoothed(x), hm.Buffer(x)
    timer = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(150):
            y = hm.Buffer(shape=x.shape, dtype="i4", fill=0)
            with forced(queue, split(1, 1, 1)):
                try:
                    signal.setitimer(signal.ITIMER_REAL, pick.uniform(1e-5, 3e-3))
                    queue.parallel_for(x.shape, smooth, source, y)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    seen["interrupted"] += 1
            try:
                found = np.array(y)
            except hm.DeviceError:
                seen["raised"] += 1
            else:
                assert not found.any() or np.array_equal(found, expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, timer)
    assert seen["interrupted"]
