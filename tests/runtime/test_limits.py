"""Pools stay small, limits hold, and past a stated limit comes a quick refusal."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem._execute import executor
from tests.runtime import doubles
from tests.runtime.work import GIB, KIB, MIB, f, increment, ints, may_refuse, resident_bytes, room


def test_rank_is_limited_to_32(acc):
    source = ints(4).reshape((2, 2) + (1,) * 30)
    found = np.empty_like(source)
    with acc.allocate(source.shape, "i4") as device:
        acc.queue.copy(source, device)
        acc.queue.copy(device, found)
        for use in (
            lambda: device[None],
            lambda: hm.Buffer(source[None]),
            lambda: hm.Buffer(shape=(1,) * 33),
            lambda: acc.allocate((1,) * 33),
            lambda: hm.empty((1,) * 33, on=acc),
            lambda: acc.queue.fill(source[None], 0),
        ):
            with pytest.raises(ValueError, match="32 axes, not 33"):
                use()
    assert_array_equal(found, source)


@pytest.mark.parametrize(
    "extent, error, text",
    [
        ((), ValueError, "1 to 3"),
        ((1, 1, 1, 1), ValueError, "1 to 3"),
        (2**48 + 1, ValueError, r"2\*\*48"),
        ((2**30, 2**30), ValueError, r"2\*\*48"),
        (-1, ValueError, "negative"),
        (8.0, TypeError, "int"),
        ((8.0,), TypeError, "int"),
    ],
)
def test_a_bad_extent_is_refused(extent, error, text):
    with pytest.raises(error, match=text):
        hm.accelerator("cpu:1").queue.parallel_for(extent, increment, ints())


@pytest.mark.parametrize("count", [2**50, 2**63, 2**90])
def test_more_memory_than_there_is_is_refused(acc, count):
    for kind in ("device", "host", "shared"):
        with pytest.raises(hm.OutOfMemoryError):
            acc.allocate(count, "u1", kind)
    for make in (lambda: hm.empty(count, "u1", on=acc), lambda: hm.Buffer(shape=count)):
        with pytest.raises(hm.OutOfMemoryError):
            make()


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_an_array_above_the_drivers_cap_streams(anywhere, wrap):
    acc, device = doubles.wrap(anywhere, limits={"max_allocation": 256 * KIB})
    array = ints(MIB // 4 + 3)
    for placement in ("auto", "stream"):
        acc.queue.parallel_for(len(array), increment, wrap(array), placement=placement)
    with pytest.raises(hm.OutOfMemoryError, match="256 KiB"):
        acc.allocate(array.shape, "i4")
    with pytest.raises(hm.OutOfMemoryError, match="256 KiB"):
        acc.queue.parallel_for(len(array), increment, wrap(array), placement="copy")
    acc.queue.copy(array.copy(), wrap(array))
    assert_array_equal(array, ints(len(array)) + 2)
    assert not device.misuses
    acc.trim()


def test_pinning_takes_little_more_than_was_asked():
    acc, device = doubles.wrap(doubles.named("discrete-pinned"))
    for nbytes in (int(1.01 * GIB), int(1.26 * MIB), 2 * MIB + 1):
        array = hm.empty(nbytes, "u1", on=acc)
        assert nbytes <= device.on_host() < nbytes * 1.15 / 1.01
        del array
        acc.trim()


@pytest.mark.interpreted
@pytest.mark.parametrize("base", ["discrete-host", "discrete-pinned"])
def test_staging_does_not_grow_with_the_data(base, monkeypatch):
    monkeypatch.setattr("hetmem._execute.mover.LARGEST_SLOT", 64 * KIB)
    acc, device = doubles.wrap(doubles.named(base))
    source, found = ints(MIB), np.empty(MIB, "i4")
    with acc.allocate(MIB, "i4") as memory:
        acc.queue.copy(source, memory)
        acc.queue.copy(memory, found)
    assert_array_equal(found, source)
    assert 0 < device.most_on_host <= 512 * KIB


def test_cached_blocks_of_other_sizes_make_way(anywhere):
    anywhere.trim()
    with room(anywhere, 4 * MIB):
        for size in range(1, 11):
            anywhere.allocate(size * 64 * KIB, "u1", cpu_access="none").free()
        assert anywhere.memory_stats().cached > 3 * MIB
        with anywhere.allocate(4 * MIB, "u1", cpu_access="none"):
            assert anywhere.memory_stats().cached == 0


def test_the_least_recently_used_buffer_is_evicted_with_its_data(anywhere):
    buffers = [hm.Buffer(ints(16 * KIB)) for _ in range(3)]

    def bump(n):
        with hm.trace() as t:
            anywhere.queue.parallel_for(16 * KIB, increment, buffers[n], placement="copy").wait()
        return t.bytes_to_device // (64 * KIB), t.bytes_to_host // (64 * KIB)

    with room(anywhere, 160 * KIB):
        moves = [bump(n) for n in (0, 1, 0, 2, 0, 1)]
        with pytest.raises(hm.OutOfMemoryError, match="limit"):
            anywhere.allocate(200 * KIB, "u1")
    assert moves == [(1, 0), (1, 0), (0, 0), (1, 1), (0, 0), (1, 1)]
    assert [b[9] for b in buffers] == [12, 11, 10]


def test_a_driver_out_of_pinned_memory_is_asked_only_a_few_times():
    acc, device = doubles.wrap(doubles.named("discrete-pinned"))
    device.fails = lambda name, number, _: MemoryError if number < 9 else SystemExit
    with pytest.raises(hm.OutOfMemoryError, match="pinned"):
        hm.empty(MIB, on=acc)


def test_threads_take_turns_when_only_one_launch_fits(anywhere):
    start = threading.Barrier(4)

    def work(n):
        x, y = hm.Buffer(ints(4 * KIB) + n), hm.Buffer(shape=4 * KIB, dtype="i4")
        start.wait()
        for _ in range(5):
            anywhere.queue.parallel_for(4 * KIB, f, x, y, placement="copy")
            anywhere.queue.parallel_for(4 * KIB, f, y, x, placement="copy")
        return x[0]

    with room(anywhere, 40 * KIB), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [1024 * n + 1023 for n in range(4)]


def test_threads_take_turns_when_only_one_repeat_on_plain_arrays_fits(anywhere):
    start = threading.Barrier(4)

    def work(n):
        x, y = ints(4 * KIB) + n, ints(4 * KIB)
        start.wait()
        for _ in range(10):
            anywhere.queue.parallel_for(4 * KIB, f, x, y, placement="copy")
        return y[0]

    with room(anywhere, 40 * KIB), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [1, 3, 5, 7]


@pytest.mark.interpreted
def test_a_thread_that_has_issued_its_launch_holds_no_memory_back(monkeypatch):
    acc = doubles.wrap(hm.accelerator("cpu:1"))[0]
    acc.memory_limit = 40 * KIB
    x, y, u, v = (hm.Buffer(ints(4 * KIB)) for _ in range(4))

    def commit(job, real=executor.commit):
        real(job)
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            launch = hm.Queue(acc).parallel_for
            pool.submit(lambda: launch(4 * KIB, f, u, v, placement="copy").wait()).result()

    monkeypatch.setattr(executor, "commit", commit)
    acc.queue.parallel_for(4 * KIB, f, x, y, placement="copy")
    assert (y[2], v[3]) == (5, 7)


def test_ranges_that_repeat_or_share_a_page_are_used_in_place(anywhere):
    array, expected = ints(3000), ints(3000)
    with may_refuse("zero_copy" if not anywhere._engine.info.shares_host_memory else None):
        x, again, y = hm.Buffer(array[:1500]), hm.Buffer(array[:1500]), hm.Buffer(array[1500:])
        for source, target in ((x, y), (y, again), (array[:1500], array[1500:]), (again, y)):
            with hm.trace(forbid_copies=True):
                anywhere.queue.parallel_for(1500, f, source, target, placement="zero_copy")
        anywhere.queue.wait()
        expected[:1500] = 4 * expected[:1500] + 3
        expected[1500:] = 2 * expected[:1500] + 1
    assert_array_equal(array, expected)


def test_memory_that_the_driver_would_copy_is_not_reported_as_zero_copy():
    acc, device = doubles.wrap(hm.accelerator("cpu:0"))
    device.fails = lambda name, *_: name == "share" and hm.UnsupportedError
    y = ints()
    with pytest.raises(hm.UnsupportedError, match="in place"):
        acc.queue.parallel_for(8, increment, y, placement="zero_copy")
    with hm.trace() as t:
        acc.queue.parallel_for(8, increment, y)
        with hm.Buffer(y).access(on=acc) as exported:
            exported += 1
    assert [decision.placement != "zero_copy" for decision in t.decisions] == [True]
    assert t.bytes_to_device == t.bytes_to_host == 64
    assert_array_equal(y, ints() + 2)


def test_a_device_without_doubles_names_the_line_and_the_way_out(acc):
    acc, _ = doubles.wrap(acc, doubles=False)
    with pytest.raises(hm.UnsupportedError, match=r"(?s)float32.*work\.py., line \d+"):
        acc.queue.parallel_for(8, f, np.zeros(8), np.zeros(8))


@hm.kernel
def reverse_in_local_memory(i, x, tile):
    step = hm.group_size()
    for k in range(i, len(x), step):
        tile[k] = x[k]
    hm.barrier()
    for k in range(i, len(x), step):
        x[k] = tile[len(x) - 1 - k]


def test_local_memory_above_48_kib_works_where_the_device_has_it(acc):
    x = ints(min(acc.limits.local_memory - KIB, 96 * KIB) // 4)
    acc.queue.parallel_for(64, reverse_in_local_memory, x, hm.Local(len(x), "i4"), group=64)
    assert_array_equal(x, ints(len(x))[::-1])


@hm.kernel
def stamp(i, y):
    y[i] = i % 251


def test_a_launch_may_have_more_items_than_an_int_counts(acc):
    @hm.kernel
    def ends(i, y, last):
        if i == 0 or i == last:
            y[min(i, 1)] += 1

    if acc._engine.info.dialect is None:
        pytest.skip("the interpreter would take minutes")
    y, count = hm.Buffer(np.zeros(2, "i4")), 2**31 + 5
    for _ in range(2):
        acc.queue.parallel_for(count, ends, y, count - 1, placement="copy")
    assert np.array(y).tolist() == [2, 2]


@pytest.fixture(scope="module")
def memory():
    return np.zeros(TestAboveFourGib.COUNT, "u1")


@pytest.mark.huge
class TestAboveFourGib:
    COUNT = 2**32 + 4099
    PROBES = (0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, COUNT - 1)

    @pytest.fixture
    def array(self, acc, memory):
        if acc._engine.info.dialect is None:
            pytest.skip("the interpreter would take hours")
        memory[list(self.PROBES)] = 255
        yield memory
        acc.trim()

    def check(self, y, added=0):
        assert [y[n] for n in self.PROBES] == [n % 251 + added for n in self.PROBES]

    def test_a_plain_array_is_right_to_its_last_element(self, acc, array):
        acc.queue.parallel_for(self.COUNT, stamp, array)
        self.check(array)
        acc.queue.parallel_for(self.COUNT, increment, array, placement="stream")
        self.check(array, 1)
        assert_array_equal(array[-99999:], np.arange(self.COUNT - 99999, self.COUNT) % 251 + 1)

    def test_a_buffer_is_right_to_its_last_element(self, acc, array):
        fits = acc.limits.max_allocation >= self.COUNT
        with hm.Buffer(array) as b:
            acc.queue.parallel_for(self.COUNT, stamp, b, placement="copy" if fits else "auto")
            acc.queue.parallel_for(3, increment, b[2 :: 2**31])
            assert b[2**32 + 2] == (2**32 + 2) % 251 + 1
            self.check(b)
        self.check(array)

    def test_a_copy_needs_little_staging(self, acc, array):
        wrapped, device = doubles.wrap(acc)
        count = min(self.COUNT, acc.limits.max_allocation)
        with wrapped.allocate(count, "u1", cpu_access="none") as memory:
            array[count - 1] = 77
            wrapped.queue.copy(array[:count], memory)
            array[count - 1], before = 0, resident_bytes()
            wrapped.queue.copy(memory, array[:count])
        wrapped.trim()
        assert array[count - 1] == 77
        assert device.most_on_host <= 128 * MIB
        assert acc.type == "cpu" or resident_bytes() - before < 256 * MIB

    def test_an_array_above_a_cap_of_four_gib_streams(self, acc, array):
        cap = min(4 * GIB, acc.limits.max_allocation)
        capped, _ = doubles.wrap(acc, limits={"max_allocation": cap})
        with pytest.raises(hm.OutOfMemoryError, match="largest allocation"):
            capped.allocate(self.COUNT, "u1")
        capped.queue.parallel_for(self.COUNT, stamp, hm.Buffer(array))
        capped.trim()
        self.check(array)

    def test_pinning_takes_little_more_than_was_asked(self, acc, array):
        wrapped, device = doubles.wrap(acc)
        pinned = hm.empty(int(1.01 * GIB), "u1", on=wrapped)
        assert pinned.nbytes <= device.on_host() < 1.15 * GIB
        del pinned
        wrapped.trim()
