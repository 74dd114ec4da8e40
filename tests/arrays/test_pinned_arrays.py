"""Results and `hm.pinned_arrays`: pooled arrays that are ordinary in every other way."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hetmem as hm
from hetmem._api import pinned
from hetmem._memory import pages
from tests.runtime import doubles

hooked = pytest.mark.skipif(not pinned.HOOKED, reason="no C compiler built the allocator")
MIB = 1 << 20
COUNT = MIB // 4


@hm.vectorize
def affine(x):
    return 2 * x + 1


@pytest.fixture
def gpu():
    """A new discrete accelerator that can pin the process's memory, and its device."""
    acc, device = doubles.wrap(hm.accelerator("cpu:0"), type="discrete_gpu", **doubles._LIKE_CUDA)
    yield acc, device
    assert not device.misuses


def is_pooled(acc, array):
    return acc._engine.pool.pinned(array.ctypes.data, array.ctypes.data + 1, False) is not None


def lent(device):
    return sum(memory.nbytes for memory, kind in device.live.items() if kind == "share")


@hooked
def test_a_large_result_is_pooled_and_owns_its_data(gpu):
    acc, device = gpu
    x = hm.empty((COUNT // 4, 4), "f4", on=acc).T
    x[...] = 1
    for _ in range(5):
        with hm.trace() as t:
            y = affine(x, queue=acc.queue)
        assert (y == 3).all() and y.flags.owndata and y.base is None and y.flags.f_contiguous
        assert is_pooled(acc, y) and not t.transfers
    assert device.calls["share"] == 2
    assert not is_pooled(acc, affine(x[:, :100], queue=acc.queue))
    assert not is_pooled(acc, np.ones(COUNT))
    acc.trim()
    assert lent(device) == MIB and (y == 3).all()


@hooked
def test_past_the_limit_arrays_are_ordinary(gpu):
    acc, device = gpu
    default, acc.pinned_limit = acc.pinned_limit, 2 * MIB
    kept = [affine(np.full(COUNT, k, "f4"), queue=acc.queue, placement="copy") for k in range(3)]
    assert [(is_pooled(acc, y), y[-1]) for y in kept] == [(True, 1), (True, 3), (False, 5)]
    del kept
    with hm.pinned_arrays(acc):
        large = np.ones(2 * MIB, "u1")  # the cached blocks make room
    assert is_pooled(acc, large) and lent(device) == 2 * MIB
    del large
    acc.pinned_limit = 0
    assert lent(device) == 0
    acc.pinned_limit = None
    assert acc.pinned_limit == default > 0
    for wrong, error in ((-1, ValueError), (0.5, TypeError)):
        with pytest.raises(error, match="pinned_limit"):
            acc.pinned_limit = wrong


def test_the_default_limit_follows_the_control_group(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/memory.max").write_text("4096\n")
    (tmp_path / "a/b/memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/a/b\n")
    assert list(pages.group_limits(tmp_path, tmp_path / "cgroup")) == [4096]


@hooked
def test_a_round_trip_in_the_block_needs_no_copy(anywhere):
    engine = anywhere._engine
    with hm.pinned_arrays(anywhere):
        x, small = np.ones(COUNT, "f4"), np.ones(10)
        y = np.empty_like(x)
    with hm.trace() as t:
        affine(x, out=y, queue=anywhere.queue)
    assert (y == 3).all() and x.flags.owndata and not is_pooled(anywhere, small)
    gains = bool(engine.shares or engine.staging) and engine.everywhere is None
    assert is_pooled(anywhere, x) == is_pooled(anywhere, y) == gains
    assert not (engine.reaches_host and t.transfers)


@hooked
def test_an_array_that_grows_little_by_little_seldom_moves(gpu):
    with hm.pinned_arrays(gpu[0]):
        x, addresses = np.ones(COUNT, "f4"), set()
        for step in range(100):
            x.resize(len(x) + 500, refcheck=False)
            assert not x[-500:].any()
            x[-500:] = step
            addresses.add(x.ctypes.data)
    assert len(addresses) == 2 and is_pooled(gpu[0], x)
    assert (x[:COUNT] == 1).all() and (x[COUNT:] == np.arange(100).repeat(500)).all()


@hooked
def test_zeros_and_resize(gpu):
    acc, _ = gpu
    with hm.pinned_arrays(acc):
        address = np.ones(MIB, "u1").ctypes.data
        zeros = np.zeros(MIB, "u1")
        assert zeros.ctypes.data == address and not zeros.any()
        x, grown = np.arange(COUNT), np.fromiter(iter(range(COUNT)), int)
        parsed = np.fromstring("7 " * COUNT, sep=" ")  # which grows with the GIL released
        x.resize(2 * COUNT, refcheck=False)
    assert is_pooled(acc, x) and (x[:COUNT] == grown).all() and not x[COUNT:].any()
    assert (parsed == 7).all()
    x.resize(5, refcheck=False)
    assert x.tolist() == [0, 1, 2, 3, 4] and not is_pooled(acc, x)


@hooked
def test_blocks_nest_and_each_thread_has_its_own(gpu):
    acc, other = gpu[0], doubles.named("discrete-host")
    with hm.pinned_arrays(acc), ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), hm.pinned_arrays(other):
            assert is_pooled(other, np.empty(COUNT))
            (np.ones(COUNT), 1 / 0)  # freed while the exception is pending
        assert is_pooled(acc, np.empty(COUNT))
        assert not is_pooled(acc, pool.submit(np.empty, COUNT).result())
    assert not is_pooled(acc, np.empty(COUNT))


@hooked
def test_threads_make_and_free_each_others_arrays(gpu):
    acc, device = gpu
    acc.pinned_limit, shared = MIB, []

    def work(k):
        with hm.pinned_arrays(acc):
            for n in range(100):
                shared.append((k, np.full(20000 + 1000 * (n % 7), k)))
                value, array = shared.pop(0)
                assert (array == value).all() and lent(device) <= 2 * MIB

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    gc.collect()
    acc.trim()
    assert lent(device) == 0 == acc._engine.pool._capped


@hooked
def test_a_failing_driver_leaves_arrays_readable_and_ordinary(gpu):
    acc, device = gpu
    y = affine(np.ones(COUNT, "f4"), queue=acc.queue)
    device.fails = lambda *_: hm.DeviceError
    with pytest.raises(hm.DeviceError):
        affine(y, queue=acc.queue)
    with hm.pinned_arrays(acc):
        z = np.ones(4 * COUNT)
    acc.trim()
    assert (y == 3).all() and (z == 1).all() and not is_pooled(acc, z)


@hooked
@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_an_interrupt_inside_the_allocator_reaches_the_caller(gpu):
    acc, device = gpu
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    device.fails = lambda *_: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), hm.pinned_arrays(acc):
        for _ in range(2):
            np.empty(COUNT)
            device.fails = None
    assert not is_pooled(acc, np.empty(COUNT)) and acc._engine.pool._capped == 0


@hooked
def test_zero_copy_gets_a_result_that_the_device_can_reach():
    acc, _ = doubles.wrap(hm.accelerator("cpu:0"), type="discrete_gpu", shares_host_memory=False)
    x = hm.empty(10, "f4", on=acc)
    x[:] = 1
    assert (affine(x, queue=acc.queue, placement="zero_copy") == 3).all()


def test_with_no_allocator_arrays_are_ordinary(gpu, monkeypatch):
    acc, _ = gpu
    monkeypatch.setattr(pinned, "HOOKED", False)
    with hm.pinned_arrays(acc):
        y = affine(np.ones(COUNT, "f4"), queue=acc.queue)
    assert (y == 3).all() and y.flags.owndata and not is_pooled(acc, y)


@hooked
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_arrays_outlast_a_fork_and_the_exit():
    fork_and_exit(hm.accelerator("cpu:0"))


@hooked
@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_arrays_outlast_a_fork_and_each_drivers_exit(acc):
    if acc.id == "cpu:1" or acc._engine.everywhere is not None:
        pytest.skip("it pins nothing")
    fork_and_exit(acc)


def fork_and_exit(acc):
    script = f"""
        import atexit, os, numpy as np
        atexit.register(lambda: print(int(x.sum()), flush=True))  # after hetmem's own
        import hetmem as hm
        acc = hm.accelerator({acc.id!r})
        block = hm.pinned_arrays(acc)
        block.__enter__()
        x, y = np.ones(1 << 18), np.ones(1 << 18)
        assert acc._engine.pool.pinned(x.ctypes.data, x.ctypes.data + 1, False)
        if acc._engine.shares and not (child := os.fork()):
            x += y
            del y
            x.resize(1 << 19, refcheck=False)
            os._exit(int(x.sum() != 1 << 19))
        assert not acc._engine.shares or os.waitpid(child, 0)[1] == 0
    """
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, f"{1 << 18}\n", "")
