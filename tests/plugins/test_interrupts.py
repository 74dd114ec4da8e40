"""An exception from a signal handler, at each point of a plugin's methods, does no lasting harm."""

import struct
import threading
import time

import numpy as np
import pytest
from hetmem_cuda._pages import REGISTRY, Registry

from hetmem.backend import LocalBytes, Span, array_at, from_dlpack, host_bytes
from hetmem.testing._probe_kernels import probe_source
from tests.plugins.drivers import devices
from tests.plugins.sweep import notice_ctypes, noticed, sweep

ONE = (1, 1, 1)


class Counter:
    """A word that kernels add to, in memory that the host can read with no command."""

    def __init__(self, device):
        self.device = device
        self.streams = device.create_stream(), device.create_stream()
        self.program = device.compile(probe_source(device.info.dialect, "add"), None)
        self.block = device.allocate(8192, "host", False)
        self.words = host_bytes(self.block.address, 8192).view("u4")
        self.words[:] = 0
        self.rounds = 1000
        self.seconds()
        while min(self.seconds(), self.seconds()) < 0.003:
            self.rounds *= 2

    def add(self, stream, amount, rounds=0, offset=0):
        word = Span(self.block, offset)
        arguments = word, word, struct.pack("4I", amount, rounds, 0, 0)
        stream.launch(self.program.bind(ONE, ONE, arguments))

    def seconds(self):
        start = time.perf_counter()
        self.add(self.streams[0], 0, self.rounds)
        self.streams[0].fence().wait()
        return time.perf_counter() - start

    def check(self):
        """A fence covers all that was queued: later commands find nothing more to wait for."""
        for stream in self.streams:
            stream.fence().wait()
        seen = self.words.copy()
        for stream in self.streams:
            self.add(stream, 0)
            stream.fence().wait()
        np.testing.assert_array_equal(self.words, seen)


@pytest.fixture(params=["cpu", "multicore", "opencl", "sycl", "cuda"])
def counter(request, monkeypatch):
    device = next((d for d in devices(request.param) if "host" in d.info.kinds), None)
    if device is None:
        pytest.skip("no device has host memory")
    if request.param == "opencl":
        import pyopencl as cl

        for name in ("enqueue_nd_range_kernel", "enqueue_copy", "enqueue_barrier"):
            monkeypatch.setattr(cl, name, noticed(getattr(cl, name)))
    elif request.param == "sycl":
        from hetmem_sycl import _library

        notice_ctypes(monkeypatch, _library)
    elif request.param == "cuda":
        notice_ctypes(monkeypatch, device.context.direct)
    counter = Counter(device)
    yield counter
    counter.check()
    device.free(counter.block)


def test_a_later_fence_covers_every_command_that_reached_the_driver(counter):
    first, second = counter.streams

    def action():
        counter.add(first, 1, counter.rounds)
        fence = first.fence()
        second.wait_for(fence)
        counter.add(second, 1, counter.rounds, offset=4096)
        second.copy(Span(counter.block), Span(counter.block, 64), 4)
        fence.done()
        del fence
        second.fence().wait()

    def prepare():
        for stream in counter.streams:
            counter.add(stream, 0)

    sweep(action, counter.check, prepare)


def test_a_launch_with_constant_and_local_memory_leaves_no_lock_held(counter):
    device, stream = counter.device, counter.streams[0]
    program = device.compile(probe_source(device.info.dialect, "reverse"), None)
    table = counter.device.allocate(64, "host", False)
    host_bytes(table.address, 64)[:] = 0
    arguments = Span(counter.block), Span(table), LocalBytes(64), struct.pack("4I", 1, 0, 0, 0)

    def action():
        stream.launch(program.bind(ONE, ONE, arguments))

    sweep(action, lambda: (action(), counter.check()))
    device.free(table)


def test_memory_can_be_allocated_shared_and_freed_after_any_interrupt(counter):
    device, data, blocks = counter.device, np.zeros(8192, "u1"), {}

    def action():
        blocks["device"] = device.allocate(64, "device", False)
        blocks["host"] = device.allocate(64, "host", False)
        device.find_pinned(blocks["host"].address, 64)
        if device.info.shares_host_memory:
            blocks["first"] = device.share(data.ctypes.data + 1024, 4096, True)
            blocks["whole"] = device.share(data.ctypes.data, 8192, True)
        free_all()

    def free_all():
        for name in list(blocks):
            device.free(blocks[name])
            del blocks[name]

    before = list(REGISTRY.pieces)

    def check():
        free_all()
        assert REGISTRY.pieces == before
        assert device.find_pinned(data.ctypes.data + 1024, 64) is None
        assert device.find_pinned(data.ctypes.data, 64) is None

    sweep(action, check)


@pytest.mark.parametrize("counter", ["cuda"], indirect=True)
def test_no_cuda_context_is_left_pushed(counter):
    from cuda.bindings import driver as cu

    device, before = counter.device, int(cu.cuCtxGetCurrent()[1])
    block = device.allocate(64, "device", False)
    view = device.export_array(array_at(block.handle, (16,), None, np.dtype("f4")))

    def action():
        stream = device.create_stream()
        device.import_array(view)
        stream.follow(view)
        stream.fence().wait()

    def check():
        assert int(cu.cuCtxGetCurrent()[1]) == before

    sweep(action, check)
    device.free(block)


@pytest.mark.parametrize("counter", ["cuda"], indirect=True)
def test_a_sequence_runs_whole_or_not_at_all(counter):
    stream, words = counter.streams[0], (Span(counter.block), Span(counter.block, 4096))
    values = struct.pack("4I", 1, 1000, 0, 0)
    launches = [counter.program.bind(ONE, ONE, (word, word, values)) for word in words]

    def action():
        stream.launch(counter.device.bind_sequence(launches))

    def check():
        counter.check()
        assert counter.words[0] == counter.words[1024]

    sweep(action, check)
    assert counter.words[0]


class Pinner:
    """A driver for which the bytes from 100 to 120 are pinned already."""

    def __init__(self):
        self.ranges = {100: 120}

    def pinned_until(self, address):
        for start, end in self.ranges.items():
            if start <= address < end:
                return end
        return None

    def register(self, start, end, writable):
        self.ranges.update({start: end})
        return True

    def unregister(self, start):
        self.ranges.pop(start)


def test_the_registry_of_pages_stays_in_step_with_the_driver():
    driver, registry, held = Pinner(), Registry(), {}
    kept = registry.acquire(driver, 130, 10, True)

    def action():
        held["pieces"] = registry.acquire(driver, 110, 40, True)
        registry.release(driver, held["pieces"])

    def check():
        registry.release(driver, held.pop("pieces", []))
        assert driver.ranges == {100: 120, 130: 140}
        assert [(piece, piece.users) for piece in registry.pieces] == [(*kept, 1)]
        assert "unlocked" in repr(registry.lock)

    sweep(action, check)


def test_a_worker_stream_never_gets_two_threads():
    streams, ran = [], []

    def check():
        for _ in range(20):
            streams[-1].submit(lambda: (ran.append(threading.get_ident()), time.sleep(1e-4)))
        streams[-1].fence().wait()
        assert len(set(ran)) == 1
        ran.clear()

    sweep(
        lambda: streams[-1].submit(int),
        check,
        lambda: streams.append(devices("cpu")[0].create_stream()),
    )


def test_a_fence_that_is_lost_to_an_interrupt_leaves_its_error_to_the_next():
    stream, fences = devices("cpu")[0].create_stream(), {}

    def action():
        fences["first"] = stream.fence()

    def check():
        with pytest.raises(ZeroDivisionError):
            (fences.pop("first", None) or stream.fence()).wait()
        stream.fence().wait()

    sweep(action, check, lambda: stream.submit(lambda: 1 / 0))


def test_an_interrupt_is_not_taken_for_a_producers_refusal():
    class Producer:
        def __dlpack__(self, **request):
            return np.zeros(4).__dlpack__(**request)

    sweep(lambda: from_dlpack(Producer()), lambda: None)
