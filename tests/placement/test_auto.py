"""Automatic placement through the runtime: history, learning, eviction and profiles."""

import itertools
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hetmem as hm
from hetmem._execute import calibration, placing
from hetmem._placement import profile as profiles
from tests.runtime import doubles

N = 1 << 20
SAMPLE = Path(__file__).with_name("profile-v1.json")


@hm.kernel
def affine(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def gather(i, x, where, y):
    y[i] = x[where[i]]


@hm.kernel
def halvings(i, x, y):
    k = i
    while x[k] > 1:
        k //= 2
    y[i] = k


@hm.kernel
def blur(i, x, y):
    r, c = i
    y[r, c] = x[r - 1, c] + x[r, c] + x[min(r + 1, len(x) - 1), c]


@hm.kernel
def tally(i, x, counts):
    hm.atomic_add(counts, x[i] % len(counts), 1)


@pytest.fixture
def gpu():
    """A reference device that passes for a discrete GPU, with a fixed profile."""
    return doubles.wrap(doubles.named("discrete-host"))[0]


def pinned(acc, values):
    array = hm.empty_like(values, on=acc)
    array[...] = values
    return array


def placed(trace, name):
    return [d.placement for d in trace.decisions if d.argument == name]


def test_a_buffer_read_in_place_moves_once_that_has_cost_as_much_as_the_move(gpu):
    values, where = np.arange(N, dtype="f4"), np.arange(0, N, 64)
    with hm.Buffer(pinned(gpu, values)) as x, hm.Buffer(where) as w, hm.trace() as t:
        y = hm.Buffer(shape=where.shape, dtype="f4")
        for _ in range(12):
            gpu.queue.parallel_for(where.shape, gather, x, w, y)
        assert np.array_equal(y, values[where])
    choices = placed(t, "x")
    moved_at = choices.index("copy")
    assert 3 < moved_at < 10
    assert choices == ["zero_copy"] * moved_at + ["copy"] * (12 - moved_at)
    assert t.bytes_to_device == values.nbytes + where.nbytes
    assert "has cost" in [d.reason for d in t.decisions if d.argument == "x"][moved_at]


@pytest.mark.parametrize(("rows", "placement"), [(4, "zero_copy"), (1024, "copy"), (4096, "copy")])
def test_a_short_loop_on_pinned_buffers_is_placed_once(gpu, rows, placement):
    start = np.ones((rows, 256), "f4")
    with hm.Buffer(pinned(gpu, start)) as x, hm.Buffer(pinned(gpu, start)) as y, hm.trace() as t:
        for _ in range(3):
            gpu.queue.parallel_for(x.shape, blur, x, y)
            gpu.queue.parallel_for(x.shape, blur, y, x)
        assert x[1, 1] == 3**6
    assert {decision.placement for decision in t.decisions} == {placement}


def test_a_long_loop_in_place_moves_in_the_end():
    gpu, device = doubles.wrap(doubles.named("discrete-compiled"))
    start = np.zeros((64, 256), "f4")
    with hm.Buffer(pinned(gpu, start)) as x, hm.Buffer(pinned(gpu, start)) as y:
        device_bytes = []
        for _ in range(100):
            gpu.queue.parallel_for(x.shape, blur, x, y)
            gpu.queue.parallel_for(x.shape, blur, y, x)
            device_bytes.append(gpu.memory_stats().in_use)
    assert set(device_bytes[:5]) == {0}
    assert device_bytes[-1] == 2 * start.nbytes
    assert not device.misuses


@pytest.mark.interpreted
@pytest.mark.parametrize("fit", [1, 2])
def test_a_loop_that_never_waits_settles_again_once_its_buffers_are_due(monkeypatch, fit):
    gpu = doubles.wrap(doubles.named("discrete-compiled"))[0]
    start, placed, real = np.zeros((64, 256), "f4"), [], placing.situation_of
    gpu.memory_limit = start.nbytes * (2 * fit + 1) // 2
    monkeypatch.setattr(placing, "situation_of", lambda *a: placed.append(1) or real(*a))
    with hm.Buffer(pinned(gpu, start)) as x, hm.Buffer(pinned(gpu, start)) as y:
        for _ in range(600):
            gpu.queue.parallel_for(x.shape, blur, x, y)
            gpu.queue.parallel_for(x.shape, blur, y, x)
    assert len(placed) < 200


def loop(acc, array, launches):
    """The placement of each launch on a new buffer, and the reason for the first."""
    array[...] = 0
    with hm.Buffer(array) as x, hm.trace() as t:
        for _ in range(launches):
            acc.queue.parallel_for(x.shape, affine, x, x)
    assert (array == 2**launches - 1).all()
    return placed(t, "x"), t.decisions[0].reason


def test_a_new_buffer_moves_at_once_if_the_last_in_its_place_saw_enough_launches(gpu):
    array = hm.empty(1 << 16, "f4", on=gpu)
    for _ in range(2):
        choices, _ = loop(gpu, array, 12)
        assert (choices[0], choices[-1]) == ("zero_copy", "copy")
    choices, reason = loop(gpu, array, 12)
    assert choices == ["copy"] * 12
    assert "saw 12 launches" in reason
    assert loop(gpu, array, 2)[0] == ["copy"] * 2
    assert loop(gpu, array, 2)[0] == ["zero_copy"] * 2


def test_buffers_that_see_one_launch_each_come_to_be_used_in_place(gpu):
    array = hm.empty(8 * N, "f4", on=gpu)
    assert [loop(gpu, array, 1)[0] for _ in range(3)] == [["copy"], ["copy"], ["zero_copy"]]
    assert loop(gpu, array, 3)[0] == ["zero_copy", "copy", "copy"]
    assert loop(gpu, array, 1)[0] == ["copy"]


def test_buffers_that_are_still_open_are_not_taken_to_have_seen_their_last_launch(gpu):
    buffers = [hm.Buffer(pinned(gpu, np.zeros(8 * N, "f4"))) for _ in range(3)]
    with hm.trace() as t:
        for x in buffers:
            gpu.queue.parallel_for(x.shape, affine, x, x)
        gpu.queue.wait()
    assert placed(t, "x") == ["copy"] * 3


def test_a_buffer_that_the_host_rewrites_stays_on_the_host(gpu):
    where = np.arange(0, N, 64)
    with hm.Buffer(hm.empty(N, "f4", on=gpu)) as x, hm.Buffer(where) as w, hm.trace() as t:
        y = hm.Buffer(shape=where.shape, dtype="f4")
        for turn in range(20):
            x[...] = turn
            gpu.queue.parallel_for(where.shape, gather, x, w, y)
        assert y[5] == 19
    assert placed(t, "x") == ["zero_copy"] * 20


def test_one_host_write_does_not_cost_a_second_upload():
    acc, y = hm.accelerator("cpu:1"), hm.Buffer(shape=N, dtype="f4")
    with hm.Buffer(np.zeros(N, "f4")) as x:
        acc.queue.parallel_for(N, affine, x, y)
        x[...] = 1
        with hm.trace() as t:
            for _ in range(5):
                acc.queue.parallel_for(N, affine, x, y)
            acc.queue.wait()
    assert t.bytes_to_device == x.nbytes


def test_a_data_dependent_kernel_is_timed_on_real_launches_and_runs_once_each(gpu, monkeypatch):
    # On a busy machine the real clock drifts, and the trials start again.
    monkeypatch.setattr("hetmem._execute.launch.perf_counter", itertools.count(0.0).__next__)
    x, y = pinned(gpu, np.arange(4096, dtype="f4")), hm.empty(4096, "i4", on=gpu)
    device = gpu._engine.device
    with hm.trace() as t:
        for _ in range(24):
            gpu.queue.parallel_for(4096, halvings, x, y)
    assert device.calls["launch"] == 24
    assert y[:4].tolist() == [0, 1, 1, 1]
    assert {"copy", "zero_copy"} <= set(placed(t, "x"))
    assert "the data decides" in t.decisions[-2].reason
    assert "timed: " in t.decisions[-2].reason


def test_each_reason_has_its_estimates(gpu):
    x = np.ones(N, "f4")
    with hm.trace() as t:
        gpu.queue.parallel_for(N, affine, x, np.empty_like(x))
    for decision in t.decisions:
        assert decision.reason.split("estimates: ")[1].startswith(decision.placement)
        assert all(name in decision.reason for name in ("copy", "zero_copy", "stream"))


def test_estimates_for_shared_memory_leave_the_kernel_out():
    @hm.kernel
    def repeated(i, x, y, count):
        for _ in range(count):
            y[i] += x[i]

    x, y = np.ones((2, 1024), "f4")
    with hm.trace() as t:
        for count in (2, 2000):
            hm.accelerator("multicore").queue.parallel_for(1024, repeated, x, y, count)
    (estimates,) = {decision.reason.split("estimates: ")[1] for decision in t.decisions[::2]}
    assert estimates.startswith("zero_copy") and estimates.endswith("plus the kernel's time")


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_data_four_times_the_limit_runs_within_it(acc, wrap):
    acc = doubles.wrap(acc)[0] if acc.type != "discrete_gpu" else acc
    x = np.random.default_rng(0).integers(1 << 20, size=(1024, 512), dtype="i4")
    y, counts = np.empty_like(x), np.zeros(16, "i4")
    acc.memory_limit = x.nbytes // 4
    try:
        for placement in ("auto", "stream"):
            counts[:] = 0
            out = wrap(y)
            acc.queue.parallel_for(x.shape, blur, wrap(x), out, placement=placement)
            acc.queue.parallel_for(x.size, tally, wrap(x.ravel()), counts, placement=placement)
            assert np.array_equal(out, np.roll(x, 1, 0) + x + np.vstack([x[1:], x[-1:]]))
            assert np.array_equal(counts, np.bincount(x.ravel() % 16))
        assert acc.memory_stats().peak <= acc.memory_limit
    finally:
        acc.memory_limit = None


def test_the_least_recently_used_buffer_is_evicted_with_write_back():
    acc = doubles.wrap(hm.accelerator("cpu:1"))[0]
    arrays = [np.zeros(N // 4, "f4") for _ in range(3)]
    acc.memory_limit = arrays[0].nbytes * 5 // 2
    first, second, third = map(hm.Buffer, arrays)
    for buffer in (first, second, first):
        acc.queue.parallel_for(buffer.shape, affine, buffer, buffer)
    with hm.trace() as t:
        acc.queue.parallel_for(third.shape, affine, third, third).wait()
    assert t.bytes_to_host == second.nbytes
    assert [array[0] for array in arrays] == [0, 1, 0]
    assert [buffer[0] for buffer in (first, second, third)] == [3, 1, 1]


@pytest.fixture
def uncalibrated(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_BUSY", float("inf"))
    monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path))

    def make():
        acc = doubles.wrap(hm.accelerator("cpu:1"))[0]
        acc._engine.calibrated = False
        return acc

    return make


def run(acc, count):
    x, y = np.ones(count, "f4"), np.zeros(count, "f4")
    with hm.trace() as t:
        acc.queue.parallel_for(count, affine, x, y)
    assert (y == 3).all()
    assert t.bytes_to_device == t.bytes_to_host == x.nbytes


def test_the_first_large_launch_calibrates_and_later_programs_reuse_it(uncalibrated):
    acc = uncalibrated()
    path = calibration.profile_path(acc._engine)
    run(acc, 100)
    assert not path.exists()
    run(acc, N)
    assert json.loads(path.read_text())["upload_rate"] == acc._engine.profile.upload_rate
    later = uncalibrated()
    run(later, N)
    assert later._engine.profile == acc._engine.profile != profiles.Profile()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 99'),
        lambda text: text.replace('"backend": "cpu"', '"backend": "other"'),
        lambda text: text.replace("20000000000.0", "0"),
        lambda text: text.replace("20000000000.0", "NaN"),
        lambda text: text.replace("20000000000.0", '"fast"'),
    ],
)
def test_a_bad_profile_is_measured_again(uncalibrated, damage):
    acc = uncalibrated()
    path, identity = calibration.profile_path(acc._engine), calibration._identity(acc._engine)
    path.parent.mkdir()
    path.write_text(damage(profiles.dumps(profiles.Profile(), identity).decode()))
    assert profiles.loads(path.read_bytes(), identity) is None
    run(acc, N)
    assert profiles.loads(path.read_bytes(), identity) == acc._engine.profile


def test_figures_from_a_busy_device_are_not_kept(uncalibrated, monkeypatch):
    monkeypatch.setattr(calibration, "_BUSY", 20)
    acc = uncalibrated()
    acc._engine.device.fails = lambda *_: time.sleep(0.002)
    run(acc, N)
    assert acc._engine.profile == profiles.Profile()
    assert not calibration.profile_path(acc._engine).exists()


@pytest.mark.parametrize(
    ("rates", "kept"),
    [
        ((51, 52, 79, 3700), True),
        ((3, 11, 5, 80), True),
        ((14, 53, 79, 3700), False),
        ((51, 52, 12, 3700), False),
        ((51, 52, 79, 55), False),
    ],
)
def test_a_gpus_figures_that_disagree_are_not_kept(uncalibrated, monkeypatch, rates, kept):
    names = ["in_place_read_rate", "in_place_write_rate", "in_place_duplex_rate", "device_rate"]
    figures = {name: 1e9 * rate for name, rate in zip(names, rates, strict=True)}
    monkeypatch.setattr(calibration._Probe, "steps", lambda *_: [("kernels", lambda _: figures)])
    engine = doubles.wrap(hm.accelerator("cpu:1"), type="discrete_gpu")[0]._engine
    profile = calibration.calibrate(engine, thorough=False)
    assert bool(profile.measured) == calibration.profile_path(engine).exists() == kept


def test_an_unwritable_cache_stops_nothing(uncalibrated, tmp_path):
    (tmp_path / "profiles").write_text("a file where the folder should be")
    acc = uncalibrated()
    run(acc, N)
    assert acc._engine.calibrated


def test_a_version_1_profile_opens():
    identity = json.loads(SAMPLE.read_text())["device"]
    figures = {"upload_rate": 43e9, "threads": 15}
    expected = replace(profiles.Profile(), thorough=True, measured=tuple(figures), **figures)
    assert profiles.loads(SAMPLE.read_bytes(), identity) == expected
