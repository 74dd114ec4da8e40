"""Whichever driver call fails, there is a typed error or a right result, and no leak."""

import gc
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime import doubles
from tests.runtime.work import KIB, f, increment, ints, room

SHAPE = (48, 32)


class Program:
    """Each step either fails and changes nothing that can be read, or gives NumPy's result."""

    def __init__(self, acc):
        self.acc, self.queue, self.errors = acc, hm.Queue(acc), []
        self.arrays = [ints(48 * 32).reshape(SHAPE) * n for n in (1, 2, 3, 4, 5)]
        self.models = [array.copy() for array in self.arrays]
        self.buffers = [hm.Buffer(array) for array in self.arrays]

    def attempt(self, action):
        try:
            action()
        except hm.HetmemError as error:
            self.errors.append(type(error))
            return False
        return True

    def launch(self, x, y, key=np.s_[:], placement="copy", queue=None):
        source, target = self.buffers[x][key], self.buffers[y][key]
        launch = (queue or self.queue).parallel_for
        if self.attempt(lambda: launch(target.shape, f, source, target, placement=placement)):
            self.models[y][key] = 2 * self.models[x][key] + 1

    def read(self, n, key=np.s_[:]):
        return self.attempt(
            lambda: assert_array_equal(self.buffers[n][key].__array__(), self.models[n][key])
        )

    def through_an_allocation(self):
        with self.acc.allocate(SHAPE, "i4", cpu_access="none") as device:
            self.queue.copy(self.buffers[1], device)
            self.queue.copy(device, self.buffers[3])
            self.models[3][:] = self.models[1]

    def on_plain_arrays(self):
        for _ in range(2):
            x, y = self.models[0].copy(), np.empty(SHAPE, "i4")
            self.queue.parallel_for(SHAPE, f, x, y, placement="stream")
            assert_array_equal(y, 2 * x + 1)

    def run(self):
        buffers, models = self.buffers, self.models
        for _ in range(2):
            self.launch(0, 1)
            self.launch(1, 2)
        self.launch(2, 2, np.s_[:, ::2])
        self.read(2, np.s_[:4])
        if self.attempt(lambda: buffers[0].__setitem__(np.s_[5:9], 7)):
            models[0][5:9] = 7
        self.launch(0, 4, placement="auto")
        self.attempt(self.through_an_allocation)
        if self.attempt(lambda: self.queue.fill(buffers[4][::3], 9)):
            models[4][::3] = 9
        self.launch(4, 0, queue=hm.Queue(hm.accelerator("cpu:0")))
        self.launch(3, 3, placement="stream")
        self.attempt(self.on_plain_arrays)
        self.launch(2, 1)
        self.attempt(self.queue.wait)

    def finish(self):
        for n, b in enumerate(self.buffers):
            self.read(n)
            if self.attempt(b.close):
                assert_array_equal(self.arrays[n], self.models[n])


def run_with(base, fails, late=False):
    acc, device = doubles.wrap(base)
    acc.memory_limit = 26 * KIB  # four of the five buffers
    program = Program(acc)
    device.fails, device.late = fails, late
    program.run()
    calls, device.fails = device.calls.copy(), None
    program.finish()
    y = ints()
    acc.queue.parallel_for(8, increment, y)
    assert_array_equal(y, ints() + 1)
    errors = program.errors
    del program
    acc.trim()
    if device.live:
        gc.collect()
        acc.trim()
    assert (device.live, device.misuses, acc.memory_stats().in_use) == ({}, [], 0)
    return calls, errors


@pytest.mark.parametrize("base", ["cpu:1", "discrete-pinned", "discrete-compiled"])
@pytest.mark.parametrize(
    "name, error, late",
    [
        ("allocate", MemoryError, False),
        ("allocate", RuntimeError, False),
        ("compile", hm.KernelError, False),
        ("copy", RuntimeError, False),
        ("copy", RuntimeError, True),
        ("launch", hm.DeviceError, False),
        ("launch", hm.DeviceError, True),
        ("launch", MemoryError, False),
    ],
)
def test_the_nth_call_fails(base, name, error, late):
    base = doubles.named(base)
    calls, errors = run_with(base, None)
    assert calls[name] and not errors
    expected = {MemoryError: hm.OutOfMemoryError, RuntimeError: hm.DeviceError}.get(error, error)
    raised = set()
    for nth in range(calls[name]):
        print(f"{name} {nth} fails")
        _, errors = run_with(base, lambda *call, nth=nth: call[:2] == (name, nth) and error, late)
        raised.update(errors)
    assert raised == {expected} or (error is MemoryError and not raised)


@pytest.mark.parametrize("late", [False, True])
def test_a_lost_device_leaves_the_others_working(acc, late):
    lost, device = doubles.wrap(doubles.named("discrete-compiled"))
    array = ints(16)
    read, written = hm.Buffer(ints()), hm.Buffer(array)
    lost.queue.parallel_for(8, f, read, written[:8], placement="copy").wait()
    device.fails, device.late = lambda *_: RuntimeError, late
    for use in (
        lambda: lost.queue.parallel_for(8, increment, ints()),
        lambda: lost.allocate(1 << 20),
        lambda: written[0],
        lambda: acc.queue.parallel_for(8, f, written[:8], ints()),
        written.close,
    ):
        with pytest.raises(hm.DeviceError):
            use()
    acc.queue.parallel_for(8, f, read, written[:8])
    written.close()
    assert array.tolist() == [*range(1, 16, 2), *range(8, 16)]
    lost.trim()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("base", doubles.DISCRETE)
def test_a_driver_that_finds_no_memory_only_at_first_use(base, late):
    acc, device = doubles.wrap(doubles.named(base))
    kept, large = hm.Buffer(ints()), hm.Buffer(ints(1 << 14))
    acc.queue.parallel_for(8, increment, kept, placement="copy").wait()

    def fails(name, number, memories):
        return any(m.address is None and m.nbytes > 48 * KIB for m in memories) and MemoryError

    device.fails, device.late = fails, late
    with pytest.raises(hm.OutOfMemoryError):
        acc.queue.parallel_for(1 << 14, increment, large, placement="copy").wait()
    assert_array_equal(large, ints(1 << 14))
    acc.queue.parallel_for(1 << 14, increment, large).wait()
    assert_array_equal(large, ints(1 << 14) + 1)
    assert_array_equal(kept, ints() + 1)


def test_a_failed_upload_spoils_every_launch_that_counted_on_it():
    acc, device = doubles.wrap(hm.accelerator("cpu:1"))
    for attempt in range(20):
        x, outputs = hm.Buffer(ints() + attempt), [hm.Buffer(shape=8, dtype="i4") for _ in range(3)]
        first = device.calls["copy"]
        device.late, device.fails = True, lambda *call, n=first: call[:2] == ("copy", n) and OSError
        for y in outputs:
            acc.queue.parallel_for(8, f, x, y)
        for y in outputs:
            with suppress(hm.DeviceError):
                assert_array_equal(np.array(y), 2 * (ints() + attempt) + 1)
        assert x[0] == attempt


def test_a_buffer_that_cannot_be_evicted_keeps_its_data():
    acc, device = doubles.wrap(hm.accelerator("cpu:1"))
    b = hm.Buffer(ints(KIB))
    with room(acc, 6 * KIB):
        acc.queue.parallel_for(KIB, increment, b).wait()
        device.fails = lambda name, *_: name == "copy" and OSError
        with pytest.raises(hm.DeviceError):
            acc.allocate(KIB, "i4")
        device.fails = None
    assert_array_equal(b, ints(KIB) + 1)
