"""Waits end, or are refused; failures reach whoever waits or reads; free work overlaps."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime import doubles
from tests.runtime.work import delay, f, increment, ints, slow_copy


def test_every_wait_behind_ones_own_accessor_is_refused(placed):
    b, c, queue = hm.Buffer(placed.array(ints())), hm.Buffer(placed.array(ints())), placed.queue
    with b.access() as array:
        event = placed(8, f, b, c)
        later = queue.fill(hm.Buffer(shape=1), 0, after=event)
        for wait in (
            event.wait,
            later.wait,
            queue.wait,
            lambda: c[0],
            lambda: b[0],
            c.synchronize,
            c.close,
            b.close,
            b.refresh,
            lambda: queue.copy(c, ints()),
            lambda: queue.copy(ints(), b),
            lambda: placed(8, f, c, placed.array(ints())),
            c.access("read", on=placed.acc).__enter__,
        ):
            with pytest.raises(hm.AccessError, match="never end"):
                wait()
        assert not event.done()
        array[:] = 5
    assert_array_equal(c, 11)
    assert_array_equal(b, 5)


def test_two_threads_that_wait_for_each_others_accessor_do_not_hang():
    a, b, both = hm.Buffer(ints()), hm.Buffer(ints()), threading.Barrier(2)

    def cross(mine, theirs):
        with mine.access():
            both.wait()
            try:
                return theirs[3]
            except hm.AccessError:
                return "refused"

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(cross, (a, b), (b, a))) == {3, "refused"}


def test_a_wait_for_another_threads_accessor_ends_when_it_closes(anywhere):
    b, opened = hm.Buffer(ints()), threading.Event()

    def hold():
        with b.access() as array:
            opened.set()
            time.sleep(0.05)
            array[:] = 5

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        opened.wait()
        anywhere.queue.parallel_for(8, increment, b).wait()
    assert_array_equal(b, 6)


def test_awaiting_leaves_the_loop_free(anywhere):
    b = hm.Buffer(ints())

    async def hold(opened):
        with b.access() as array:
            opened.set()
            await asyncio.sleep(0.02)
            array[:] = 5
            with pytest.raises(hm.AccessError, match="never end"):
                await anywhere.queue.parallel_for(8, increment, b)

    async def main():
        holder = asyncio.create_task(hold(opened := asyncio.Event()))
        await opened.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anywhere.queue.parallel_for(8, increment, b), 0)
        await anywhere.queue.parallel_for(8, increment, b)
        await holder
        await b.synchronize_async()

    asyncio.run(main())
    assert_array_equal(b, 8)


def test_unrelated_work_overtakes_work_that_is_held_back(anywhere):
    b, free, strict = hm.Buffer(ints(16)), hm.Queue(anywhere), hm.Queue(anywhere, in_order=True)
    with b[:8].access():
        held = [queue.parallel_for(8, increment, b[:8]) for queue in (free, strict)]
        free.parallel_for(8, increment, b[8:]).wait()
        held.append(strict.parallel_for(8, increment, b[8:]))
        assert not any(event.done() for event in held)
    assert_array_equal(b, ints(16) + 2)


@pytest.mark.parametrize("shared", ["nothing", "an input", "a buffer's halves"])
def test_independent_kernels_are_running_at_the_same_time(shared):
    """Each kernel waits for the other to start, so one after the other they would time out."""
    acc, device = doubles.wrap(hm.accelerator("cpu:1"))
    both, create_stream = threading.Barrier(2), device.create_stream

    def meeting_stream():
        stream = create_stream()
        launch = stream.inner.launch
        stream.inner.launch = lambda bound: launch(lambda: (both.wait(20), bound()))
        return stream

    device.create_stream = meeting_stream
    x, other, y, z = (hm.Buffer(ints(16)) for _ in range(4))
    acc.queue.parallel_for(8, f, x[:8], y[:8])
    second = y[8:] if shared == "a buffer's halves" else z[8:]
    acc.queue.parallel_for(8, f, x[:8] if shared == "an input" else other[:8], second)
    acc.queue.wait()
    assert_array_equal(second, y[:8])


def test_the_host_works_on_other_bytes_while_a_kernel_runs(anywhere):
    x, y = hm.Buffer(ints()), hm.Buffer(ints(16))
    anywhere.queue.parallel_for(8, slow_copy, x, y[:8], np.int32(0), placement="copy").wait()
    event = anywhere.queue.parallel_for(
        8, slow_copy, x, y[:8], delay(anywhere, 0.3), placement="copy"
    )
    y[8:] = x[3]
    assert not event.done()
    assert_array_equal(y, [*range(8), *[3] * 8])


class TestFailure:
    @pytest.fixture
    def failed(self, anywhere):
        """The first half of `y` is the output of a launch that has failed at its fence."""
        self.acc, self.device = doubles.wrap(anywhere)
        self.queue, self.array = self.acc.queue, ints(16)
        self.x, self.y = hm.Buffer(ints()), hm.Buffer(self.array)
        for _ in range(3):  # so that the one that fails finds its data settled
            self.launch()
        self.queue.wait()
        self.device.late = True
        self.device.fails = lambda name, *_: name == "launch" and hm.DeviceError
        event = self.launch()
        while not event.done():
            time.sleep(0.001)
        self.device.fails = None
        yield event
        if not self.y._storage.closed:
            self.y.discard()

    def launch(self):
        return self.queue.parallel_for(8, f, self.x, self.y[:8], placement="copy")

    def test_it_reaches_every_waiter(self, failed):
        async def main():
            await failed

        for wait in (self.queue.wait, failed.wait, failed.wait, lambda: asyncio.run(main())):
            with pytest.raises(hm.DeviceError, match="made to fail"):
                wait()
        self.queue.wait()

    def test_it_reaches_every_reader_and_what_they_write(self, failed):
        y, z, other = self.y, hm.Buffer(ints()), hm.Queue(hm.accelerator("cpu:0"))
        event = other.parallel_for(8, f, y[:8], z)
        for read in (
            lambda: y[0],
            lambda: np.array(y),
            y.synchronize,
            y.synchronize_async().wait,
            y.access("write").__enter__,
            y.access("read", on=self.acc).__enter__,
            lambda: other.copy(y, ints(16)),
            lambda: self.queue.parallel_for(8, f, self.array[:8], ints()),
            event.wait,
            lambda: z[0],
            z.close,
        ):
            with pytest.raises(hm.DeviceError, match="made to fail"):
                read()
        assert (y[8], self.x[7]) == (8, 7)

    def test_it_lasts_until_the_bytes_are_overwritten(self, failed):
        self.y[:2] = 0
        self.queue.fill(self.y[2:4], 0)
        self.y[4:6].discard()
        self.y[6:7].refresh()
        self.y[:7].synchronize()
        with pytest.raises(hm.DeviceError):
            self.y[7]

    def test_the_same_launch_can_put_it_right(self, failed):
        self.launch().wait()
        assert_array_equal(self.y[:8], 2 * ints() + 1)

    def test_it_ends_with_its_buffer(self, failed):
        self.y[8:] = 3
        with hm.Buffer(self.array[1::14][1:]), pytest.raises(hm.DeviceError):
            self.y.close()
        assert_array_equal(hm.Buffer(self.array)[8:], 3)

    def test_collection_turns_it_into_a_warning(self, failed):
        with pytest.warns(RuntimeWarning, match="not written back"):
            self.y = hm.Buffer(ints())


def test_a_failed_call_leaves_no_mark_on_plain_memory():
    acc, device = doubles.wrap(hm.accelerator("cpu:0"))
    array = ints(16)
    with hm.Buffer(array[:15:14]) as ends:
        device.late, device.fails = True, lambda name, *_: name == "launch" and hm.DeviceError
        with pytest.raises(hm.DeviceError):
            acc.queue.parallel_for(15, increment, array[1:])
        ends.discard()
        assert_array_equal(hm.Buffer(array[1:14]), ints(16)[1:14])
    assert hm.Buffer(array)[15] == 15
