"""A queue over several accelerators: what may run where, and what a program sees of the choice."""

import gc
import threading
import weakref

import numpy as np
import pytest

import hetmem as hm
from hetmem import ops
from hetmem._api import hardware
from hetmem._memory import tasks
from tests.fleet.forcing import forced, gpus, on, places
from tests.runtime import doubles


@hm.kernel
def affine(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def thirds(i, y):
    y[i] = i / 3


@pytest.fixture
def pair():
    """A simulated GPU, and a CPU."""
    return gpus(1)[0], doubles.wrap(hm.accelerator("cpu:0"))[0]


def ran_on(queue, *launch, **options):
    with hm.trace() as seen:
        queue.parallel_for(*launch, **options).wait()
    return places(seen)


def test_it_takes_any_collection_and_names_what_is_wrong_with_one(pair):
    gpu, cpu = pair
    assert repr(hm.Queue(iter(pair), True)) == f"<hetmem.Queue on {gpu.id}, {cpu.id}, in order>"
    assert repr(hm.Queue([gpu, gpu])) == repr(hm.Queue(gpu))
    with pytest.raises(ValueError, match="needs an accelerator"):
        hm.Queue([])
    for wrong in ("cuda", [gpu, "cuda"], None):
        with pytest.raises(TypeError, match="expected an Accelerator"):
            hm.Queue(wrong)


def test_a_trace_says_where_a_launch_ran_and_why(pair):
    x, y = np.ones(100, "f4"), np.empty(100, "f4")
    for acc in pair:
        with forced(hm.Queue(pair), on(acc)) as queue, hm.trace() as seen:
            queue.parallel_for(100, affine, x, y)
        assert (y == 3).all() and places(seen) == {acc.id}
        assert all(each.id in seen.decisions[0].reason for each in pair)
        assert set(seen.to_frame().query("kind == 'decision'").accelerator) == {acc.id}
    assert ran_on(pair[0].queue, 100, affine, x, y) == {pair[0].id}


def test_an_allocation_takes_its_launches_copies_and_fills_home(pair):
    queue, y = hm.Queue(pair), np.empty(8, "f4")
    for acc in (*pair, *pair):
        x = acc.allocate(8, "f4")
        queue.fill(x, 2)
        assert ran_on(queue, 8, affine, x, y) == {acc.id} and (y == 5).all()
        queue.copy(x, y)
        assert (y == 2).all()
        with pytest.raises(ValueError, match="an extent has 1 to 3 parts"):
            queue.parallel_for((1, 1, 1, 8), affine, x, y)
    with pytest.raises(ValueError, match="this allocation is on"):
        queue.parallel_for(8, affine, *(acc.allocate(8, "f4") for acc in pair))
    with pytest.raises(ValueError, match="this allocation is on cpu:1"):
        queue.parallel_for(8, affine, hm.accelerator("cpu:1").allocate(8, "f4"), y)


def test_a_native_kernel_and_another_library_s_array_go_where_they_can():
    dpnp = pytest.importorskip("dpnp")
    sycl, opencl = hm.accelerator("sycl"), hm.accelerator("opencl")
    queue, y = hm.Queue([hm.accelerator("cpu:0"), sycl]), np.empty(8, "f4")
    x = dpnp.ones(8, dtype="f4")
    assert ran_on(queue, 8, affine, x, y) == {sycl.id} and (y == 3).all()
    queue.fill(x, 4)
    queue.copy(x, y)
    assert (y == 4).all()
    source = "__kernel void one(__global float *y) { y[get_global_id(0)] = 1; }"
    native = hm.NativeKernel("one", {"opencl-c": source}, ["write"])
    assert ran_on(hm.Queue([hm.accelerator("cpu:0"), opencl]), 8, native, y) == {opencl.id}
    assert (y == 1).all()


def test_an_accelerator_without_doubles_gets_no_work_that_has_any():
    single, exact = gpus(1, doubles=False)[0], gpus(1)[0]
    with forced(hm.Queue([single, exact]), on(single)) as queue:
        x, y = np.ones(9, "f4"), np.empty(9, "f4")
        assert ran_on(queue, 9, affine, x, y) == {single.id}
        assert ran_on(queue, 9, thirds, y) == {exact.id}
        assert ran_on(queue, 9, affine, x.astype("f8"), y) == {exact.id}
        with hm.trace() as seen, hm.Graph(queue) as graph:
            graph.parallel_for(9, affine, x, y)
            graph.parallel_for(9, thirds, y)
        assert places(seen) == {exact.id}


def test_a_loop_stays_with_its_buffers(pair):
    queue = hm.Queue(pair)
    for acc in pair:
        a, b = (hm.Buffer(shape=1000, dtype="i4") for _ in range(2))
        acc.queue.fill(a, 0)
        acc.queue.parallel_for(1000, affine, a, b, placement="copy" if acc is pair[0] else "auto")
        acc.queue.parallel_for(1000, affine, b, a).wait()
        with hm.trace() as seen:
            queue.parallel_for(1000, affine, a, b)
            queue.fill(a, 1)
            queue.parallel_for(1000, affine, a, b).wait()
        assert places(seen) == {acc.id} and not seen.transfers and b[0] == 3


def test_a_device_that_refuses_is_passed_over(pair):
    gpu, cpu = pair
    x, y = np.ones(100, "f4"), np.empty(100, "f4")
    with forced(hm.Queue(pair), on(gpu)) as queue:
        assert ran_on(queue, 100, affine, x, y, placement="zero_copy") == {cpu.id}
        with hm.trace(forbid_copies=True) as seen:
            queue.parallel_for(100, affine, x, y)
        assert places(seen) == {cpu.id} and not seen.transfers
        gpu._engine.device.fails = lambda name, *_: name == "allocate" and hm.OutOfMemoryError
        y[:] = 0
        assert ran_on(queue, 100, affine, x, y) == {cpu.id} and (y == 3).all()


@pytest.mark.parametrize("late", [False, True])
def test_a_device_that_has_failed_is_left_out(late):
    both, x, y = gpus(2), np.ones(100, "f4"), np.empty(100, "f4")
    queue = hm.Queue(both)
    (used,) = ran_on(queue, 100, affine, x, y)
    broken, other = sorted(both, key=lambda acc: acc.id != used)
    broken._engine.device.fails = lambda name, *_: name == "launch" and hm.DeviceError
    broken._engine.device.late, out = late, hm.Buffer(shape=100, dtype="f4")
    with pytest.raises(hm.DeviceError, match="was made to fail"), forced(queue, on(broken)):
        queue.parallel_for(100, affine, hm.Buffer(x), out).wait()
    for length in (100, 3, 50):
        assert ran_on(queue, length, affine, x, y) == {other.id}


def test_a_rival_whose_driver_has_no_memory_is_never_given_work():
    (sound, full), x = gpus(2), np.zeros(1 << 18, "i4")
    full._engine.device.fails = lambda name, *_: name == "allocate" and hm.OutOfMemoryError
    queue, expected = hm.Queue([sound, full]), x.copy()
    with hm.Buffer(x) as data:
        for _ in range(30):
            queue.parallel_for(len(x), affine, data, data).wait()
            expected = 2 * expected + 1
    assert full._engine.device.calls["allocate"] and not full._engine.device.calls["launch"]
    assert (x == expected).all()


def test_no_call_waits_for_a_second_accelerator_s_compiler():
    base = doubles._compiled()
    both = [doubles.wrap(base, type="discrete_gpu", name=name)[0] for name in "ab"]
    queue, x, y = hm.Queue(both), np.ones(1 << 18, "f4"), np.empty(1 << 18, "f4")
    (first,) = ran_on(queue, len(x), affine, x, y)
    (second,) = (acc for acc in both if acc.id != first)
    assert not second._engine.device.calls["compile"]
    asked, allowed = threading.Event(), threading.Event()

    def compile_slowly(name, *_):
        if name == "compile":
            asked.set()
            allowed.wait(60)

    second._engine.device.fails = compile_slowly
    try:
        for _ in range(1000):
            assert ran_on(queue, len(x), affine, x, y) == {first}
            if asked.is_set():
                break
        assert asked.is_set() and ran_on(queue, len(x), affine, x, y) == {first}
    finally:
        allowed.set()
    assert any(second.id in ran_on(queue, len(x), affine, x, y) for _ in range(5000))
    assert (y == 3).all()


def test_timing_makes_no_call_wait_that_would_not(pair):
    queue, a, b = hm.Queue(pair), hm.Buffer(np.ones(8, "f4")), hm.Buffer(np.ones(8, "f4"))
    with a.access("write") as array:
        event = queue.parallel_for(8, affine, a, b)
        assert not event.done()
        array[:] = 2
    assert b[0] == 5


def test_it_keeps_no_argument_or_kernel_alive(pair):
    @hm.kernel
    def own(i, x, y):
        y[i] = x[i]

    queue, x, y = hm.Queue(pair), np.ones(8, "f4"), np.zeros(8, "f4")
    made = pair[0].allocate(8, "f4")
    gc.disable()
    try:
        queue.parallel_for(8, own, x, made)
        queue.parallel_for(8, own, made, hm.Buffer(y))
        assert (y == 1).all()
        for _ in range(5):
            queue.parallel_for(8, own, x, y)
        hm._memory.process.wait_until(lambda: not tasks.issuers.unfinished)
        array, form = weakref.ref(x), weakref.ref(own.__hetmem__.flat[1])
        del x, own
        assert array() is None
    finally:
        gc.enable()
    gc.collect()
    assert form() is None


def test_a_graph_whose_calls_are_bound_to_different_accelerators_runs(pair):
    first, second = (acc.allocate(8, "f4") for acc in pair)
    graph, y = hm.Graph(hm.Queue(pair)), np.empty(8, "f4")
    between = graph.temporary(8, "f4")
    graph.fill(first, 1)
    graph.parallel_for(8, affine, first, between)
    graph.parallel_for(8, affine, between, second)
    graph.copy(second, y)
    assert "each runs alone" in graph.explain()
    graph.run()
    assert (y == 7).all()


def test_a_graph_reads_converted_arguments_afresh_wherever_it_runs(pair):
    import pandas as pd

    queue, column, y = hm.Queue(pair), pd.Series([1.0, 2.0], dtype="Float32"), np.empty(2, "f4")
    graph = hm.Graph(queue)
    graph.parallel_for(2, affine, column, y)
    assert all(acc.id in graph.explain() for acc in pair)
    for value, acc in enumerate((*pair, *pair)):
        column[0] = value
        with forced(queue, on(acc)), hm.trace() as seen:
            graph.run()
        assert places(seen) == {acc.id} and list(y) == [2 * value + 1, 5]


def test_functions_of_whole_arrays_run_on_it(pair):
    @hm.vectorize
    def doubled(v):
        return 2 * v

    x = np.random.default_rng(0).integers(0, 9, 3000)
    for acc in pair:
        with forced(hm.Queue(pair), on(acc)) as queue:
            assert ops.sum(doubled(x, queue=queue), queue=queue) == 2 * x.sum()
            assert (ops.cumsum(x, queue=queue) == x.cumsum()).all()
            assert (np.array(ops.bincount(hm.Buffer(x), queue=queue)) == np.bincount(x)).all()


def test_no_gpu_is_started_for_work_that_the_host_does_better():
    @hm.vectorize
    def doubled(v):
        return 2 * v

    gpu = doubles.wrap(hm.accelerator("multicore"), type="discrete_gpu")[0]
    y = doubled(np.ones(1 << 19, "f4"), queue=hm.Queue([gpu, hm.accelerator("multicore")]))
    assert (y == 2).all() and not gpu._engine.device.calls


class TestTheDefaultQueue:
    def test_it_uses_each_device_through_one_backend(self):
        def device(driver, kind="discrete_gpu"):
            return doubles.wrap(doubles._compiled(), type=kind, name="X", driver=driver)[0]

        ours = [device("first"), device("first")]
        twins = [device("second"), device("second")]
        integrated = [device("first", "integrated_gpu"), device("second", "integrated_gpu")]
        cpus = [acc for acc in hm.accelerators() if acc.type == "cpu"]
        chosen, reserves = hardware.one_for_each_device([*ours, *twins, *integrated, *cpus])
        assert chosen == [*ours, *integrated, hm.accelerator("multicore")]
        assert set(reserves) == {*twins, *cpus} - set(chosen)
        assert hm.Queue(integrated).__hetmem__.where.fleet.hardware == dict.fromkeys(
            (acc._engine for acc in integrated), "integrated_gpu"
        )

    def test_the_reference_serves_only_when_there_is_nothing_else(self, monkeypatch):
        references = hm.accelerator("cpu:0"), hm.accelerator("cpu:1")
        assert hardware.one_for_each_device(references)[0] == [references[0]]
        x, y = references[1].allocate(4, "f4"), np.empty(4, "f4")
        monkeypatch.setenv("HETMEM_ACCELERATOR", "")
        hm.default_queue().fill(x, 1)
        assert ran_on(hm.default_queue(), 4, affine, x, y) == {"cpu:1"} and (y == 3).all()
        assert not ran_on(hm.default_queue(), 4, affine, y.copy(), y) & {"cpu:0", "cpu:1"}

    def test_the_environment_narrows_it(self, monkeypatch):
        monkeypatch.setenv("HETMEM_ACCELERATOR", " CPU:1 ")
        assert hm.default_queue() is hm.accelerator("cpu:1").queue
        monkeypatch.setenv("HETMEM_ACCELERATOR", "multicore, cpu:1")
        assert [engine.id for engine in hm.default_queue().__hetmem__.engines] == [
            "multicore:0",
            "cpu:1",
        ]
        assert hm.accelerator().id == "multicore:0"

    def test_an_integrated_gpu_is_reached_through_the_backend_that_needs_no_copy(self):
        base, x, y = doubles._compiled(), np.ones(1 << 20, "f4"), np.empty(1 << 20, "f4")
        copying, sharing = (
            doubles.wrap(base, type="integrated_gpu", shares_host_memory=shares)[0]
            for shares in (False, True)
        )
        with hm.trace() as seen:
            hm.Queue([copying, sharing]).parallel_for(len(x), affine, x, y)
        assert places(seen) == {sharing.id} and not seen.transfers and (y == 3).all()
