"""The parallel host copy, in C and in NumPy."""

import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetmem import _cores
from hetmem._execute import host
from hetmem._kernel.programs import read_binary, wrap_binary
from hetmem._plan.patterns import simplify

COPIES = dict.fromkeys([host.copy, host._copy_with_numpy])


def copy(function, target, source, threads, bypass):
    run, axes, to, at = simplify(source.shape, source.itemsize, target.strides, source.strides)
    function(host.address(target) + to, host.address(source) + at, run, axes, threads, bypass, 50)


def test_the_c_helper_is_there_just_when_it_is_expected():
    assert host.COMPILED == (os.environ.get("HETMEM_EXPECT_NO_COMPILER") != "1")  # noqa: SIM300


@pytest.mark.parametrize("key", dict.fromkeys([host.layout_key, host._layout_key_with_numpy]))
def test_arrays_have_one_key_only_if_they_lie_alike(key):
    a = np.zeros((4, 4), "f4")
    frozen, borrowed = a[...], np.frombuffer(memoryview(a), "f4").reshape(4, 4)
    frozen.flags.writeable = False
    others = [a, a[1:], a[:3], a.T, a.view("i4"), a.ravel(), a[0, 0, ...], frozen, borrowed]
    assert len({key(each) for each in others}) == len(others)
    assert key(a[...]) == key(a.reshape(4, 4)) == key(a)


@pytest.mark.parametrize("find", dict.fromkeys([host.address, host._address_with_numpy]))
def test_the_address_of_any_array_is_found(find):
    frozen, dates = np.arange(8)[::-2], np.zeros((2, 3), "M8[s]").T
    frozen.flags.writeable = False
    assert (find(frozen), find(dates)) == (frozen.ctypes.data, dates.ctypes.data)
    for raw in (b"abc", mmap.mmap(-1, 64)):
        assert find(raw) == np.frombuffer(raw, "u1").ctypes.data


@pytest.mark.parametrize("function", COPIES)
@given(
    shape=st.sampled_from([(), (1,), (700_001,), (611, 523), (3, 90_001), (41, 37, 53)]),
    dtype=st.sampled_from(["u1", "u2", "V3", "u4", "u8", "V16", "V40"]),
    threads=st.sampled_from([1, 2, 7]),
    bypass=st.booleans(),
    data=st.data(),
)
def test_any_layout_is_copied_and_its_neighbours_are_not(
    function, shape, dtype, threads, bypass, data
):
    shape = tuple(max(1, n // 8) if dtype == "V40" else n for n in shape)

    def view():
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
        whole = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        raw = np.zeros(int(np.prod(whole)) * np.dtype(dtype).itemsize + 1, "u1")
        array = raw[1:].view(dtype).reshape(whole)[(*(slice(None, None, s) for s in steps), ...)]
        return raw, array.transpose(np.argsort(order).astype(int))

    (filled, source), (raw, target) = view(), view()
    filled[:] = np.resize(np.arange(1, 252, dtype="u1"), filled.size)
    copy(function, target, source, threads, bypass)
    assert target.tobytes() == source.tobytes()
    assert np.count_nonzero(raw) == target.nbytes


@pytest.mark.parametrize("function", COPIES)
def test_threads_can_copy_at_once(function):
    def work(seed):
        source, target = np.empty(1 << 19, "u8"), np.empty(1 << 19, "u8")
        for turn in range(40):
            source[:] = seed + turn
            copy(function, target, source, 4, turn % 2 == 0)
            assert (target == seed + turn).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 4000, 1000)))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"jobs/cpu.max": "100000 100000", "jobs/mine/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, files, expected):
    for name, text in (files | {"membership": "0::/jobs/mine"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _cores._quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_keep_to_the_affinity_mask_and_sleep_when_idle():
    program = """
import os, time, numpy as np
from pathlib import Path
from hetmem._execute import host
from hetmem._plan.patterns import simplify
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
assert host.most_threads() == 1
before = set(Path("/proc/self/task").iterdir())
a, b = np.ones((2, 1 << 22))
host.copy(host.address(a), host.address(b), a.nbytes, (), 4, True, 1000)
team = set(Path("/proc/self/task").iterdir()) - before
assert team
for _ in range(500):
    if all("State:\\tS" in (thread / "status").read_text() for thread in team):
        break
    time.sleep(0.01)
else:
    raise SystemExit("the threads never slept")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_version_1_cached_kernel_opens_and_a_cut_one_does_not():
    digest = "9a3a45d01531a20e89ac6ae10b0b0beb0492acd7216a368aa062d1a5fecaf9cd"
    sample = b"hetmem-kernel-1\n" + bytes.fromhex(digest) + b"binary"
    assert read_binary(sample) == b"binary"
    assert read_binary(wrap_binary(b"binary")[:-1]) is None
