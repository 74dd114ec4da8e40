"""Forks, threads, Ctrl-C, and a kernel cache that several programs share."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime import doubles
from tests.runtime.work import KIB, f, finish_program, increment, ints, room, start_program


def test_a_forked_child_is_told_to_use_spawn(acc, tmp_path):
    program = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        b, array, memory = hm.Buffer(ints()), ints(), acc.allocate(8, "i4")
        for _ in range(3):
            acc.queue.parallel_for(8, increment, array)
        for _ in range(3):
            event = acc.queue.parallel_for(8, increment, b, placement="copy")
        uses = [
            lambda: acc.queue.parallel_for(8, increment, b, placement="copy"),
            lambda: acc.queue.parallel_for(8, increment, array),
            lambda: acc.queue.copy(memory, array),
            lambda: acc.allocate(8),
            lambda: hm.empty(8, on=acc),
            lambda: b[0],
            lambda: acc.queue.fill(b, 0),
        ]
        for tried in (uses, []):
            if not os.fork():
                for use in tried:
                    try:
                        use()
                    except hm.DeviceError as error:
                        print("spawn" in str(error), flush=True)
                sys.exit(0)
            print(os.wait()[1], flush=True)
        print(b[0])
    """
    assert finish_program(start_program(tmp_path, acc, program)).split() == [*["True"] * 7, *"003"]


def test_eight_threads_share_a_kernel_and_free_each_others_memory(anywhere):
    leftovers = SimpleQueue()
    leftovers.put(anywhere.allocate(1))

    def work(n):
        for turn in range(6):
            values, found = ints(500) * n + turn, ints(500)
            x, y = (anywhere.allocate(500, "i4", kind) for kind in ("device", "shared"))
            anywhere.queue.copy(values, x)
            anywhere.queue.parallel_for(500, f, x, y)
            leftovers.put(x)
            leftovers.get().free()
            anywhere.queue.parallel_for(500, f, y, found)
            assert_array_equal(found, 4 * values + 3)
            anywhere.queue.parallel_for(500, f, values, found)
            assert_array_equal(found, 2 * values + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


class Stuck:
    """A device whose fences are not reached from its nth launch on, when Ctrl-C comes."""

    def __init__(self, base):
        self.acc, self.device = doubles.wrap(base)
        self.released, self.first = threading.Event(), None

    def interrupts(self, monkeypatch, nth, call):
        device, released = self.device, self.released
        first, sent = device.calls["launch"] + nth, []

        def interrupt():
            sent.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

        timer, starting = threading.Timer(0.05, interrupt), threading.Lock()

        def stuck():
            if device.calls["launch"] <= first or released.is_set():
                return False
            if starting.acquire(blocking=False):
                timer.start()
            return True

        def blocking(fence):
            # Like a driver's wait, this one does not return for a signal.
            if stuck():
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                try:
                    released.wait(20)
                except KeyboardInterrupt:
                    released.wait(20)
                    raise
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            wait(fence)

        done, wait = doubles._Fence.done, doubles._Fence.wait
        monkeypatch.setattr(doubles._Fence, "done", lambda fence: not stuck() and done(fence))
        monkeypatch.setattr(doubles._Fence, "wait", blocking)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                call()
            assert time.perf_counter() - sent[0] < 10, "the call went on to its end"
        finally:
            released.set()
            signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("wait", ["event", "queue", "index", "close"])
def test_ctrl_c_ends_a_wait_and_the_work_goes_on(anywhere, monkeypatch, wait):
    stuck, array = Stuck(anywhere), ints()
    b, queue = hm.Buffer(array), stuck.acc.queue

    def call():
        event = queue.parallel_for(8, increment, b, placement="copy")
        {"event": event.wait, "queue": queue.wait, "index": lambda: b[0], "close": b.close}[wait]()

    stuck.interrupts(monkeypatch, 0, call)
    b.close()
    assert_array_equal(array, ints() + 1)


def test_ctrl_c_ends_a_streamed_launch_and_the_library_still_works(anywhere, monkeypatch):
    @hm.kernel
    def count_down(i, x, y):
        left = x[i] & 3
        while left > 0:
            left -= 1
        y[i] = x[i] + left

    monkeypatch.setattr("hetmem._placement.model.LARGEST_SLOT", 8 * KIB)
    stuck, x, y = Stuck(anywhere), ints(32 * KIB), np.zeros(32 * KIB, "i4")

    def call():
        stuck.acc.queue.parallel_for(len(x), count_down, x, y, placement="stream")

    with room(stuck.acc, 64 * KIB):
        stuck.interrupts(monkeypatch, 1, call)
        x += 1
        call()
    assert_array_equal(y, x)
    assert not stuck.device.misuses


def test_programs_share_a_kernel_cache_however_damaged(acc, tmp_path):
    if acc._engine.info.dialect is None:
        pytest.skip("the interpreter caches nothing on disk")
    cache = tmp_path / "cache"
    program = "y = ints()\nacc.queue.parallel_for(8, increment, y)\nprint(y.sum())"

    def start(folder):
        return start_program(tmp_path, acc, program, os.environ | {"HETMEM_CACHE_DIR": str(folder)})

    assert [finish_program(p) for p in [start(cache) for _ in range(4)]] == ["36\n"] * 4
    for path in cache.glob("kernels/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    unwritable = tmp_path / "program0.py" / "cache"  # no permission makes a folder inside a file
    assert [finish_program(p) for p in (start(cache), start(unwritable))] == ["36\n"] * 2
