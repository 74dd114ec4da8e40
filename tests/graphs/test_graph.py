"""Recording calls and running them: checks, present contents, failure, interrupts and progress."""

import gc
import pickle
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem import ops
from hetmem._plan.stages import Planner
from tests.graphs.kernels import floats, gather, scale, smoothed, three_kernels
from tests.runtime import doubles


def test_nothing_runs_until_the_block_ends(queue):
    x, y = floats(8), np.zeros(8, "f4")
    with hm.Graph(queue) as graph:
        graph.parallel_for(8, scale, x, y, k=2)
        assert not y.any()
    assert_array_equal(y, 2 * x)
    with pytest.raises(KeyError), hm.Graph(queue) as graph:
        graph.fill(y, 0)
        raise KeyError
    assert y.any()


def test_an_empty_graph_and_empty_calls_run(queue):
    graph = hm.Graph(queue)
    graph.run().wait()
    t = graph.temporary((0, 3), "f4")
    graph.parallel_for(t.shape, scale, t, t, 2)
    graph.fill(t, 1)
    graph.copy(t, np.empty((0, 3), "f4"))
    assert graph.run().done()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g, x: g.parallel_for(8, print, x), TypeError, "not a kernel"),
        (lambda g, x: g.parallel_for(8, scale, x), TypeError, "`y` is missing"),
        (lambda g, x: g.parallel_for(8, scale, x, x, 1, placement="?"), ValueError, "placement"),
        (lambda g, x: g.parallel_for(8, scale, x, x, 1, group=3), ValueError, "does not divide"),
        (lambda g, x: g.copy(x, x[1:]), ValueError, "shape"),
        (lambda g, x: g.copy(x, x.view("i4")), TypeError, "does not convert"),
        (lambda g, x: g.fill(np.broadcast_to(x, (2, 8)), 0), hm.AccessError, "read-only"),
        (lambda g, x: g.fill(x, [1, 2]), TypeError, "one float32 value"),
        (lambda g, x: g.temporary(-1, "f4"), ValueError, "shape"),
        (lambda g, x: g.temporary((1 << 30, 1 << 30), "f4"), hm.OutOfMemoryError, "temporary"),
        (lambda g, x: g.run(after=[3]), TypeError, "events"),
        (lambda g, x: hm.Graph(hm.accelerator("cpu:1")), TypeError, r"acc\.queue"),
        (lambda g, x: pickle.dumps(g), TypeError, "cannot be pickled"),
    ],
)
def test_a_wrong_call_is_refused_at_once_and_not_recorded(queue, call, error, words):
    graph = hm.Graph(queue)
    with pytest.raises(error, match=words):
        call(graph, floats(8))
    assert "of 0 calls" in graph.explain()


@pytest.mark.parametrize(
    "use",
    [
        lambda q, t: np.asarray(t),
        lambda q, t: t[1:][0],
        lambda q, t: t.access("read"),
        lambda q, t: t.synchronize(),
        lambda q, t: t.refresh(),
        lambda q, t: pickle.dumps(t),
        lambda q, t: hm.Buffer(t),
        lambda q, t: q.parallel_for(8, scale, t, floats(8), 2),
        lambda q, t: q.copy(t, floats(8)),
        lambda q, t: q.fill(t, 0),
        lambda q, t: hm.Graph(q).parallel_for(8, scale, t, floats(8), 2),
        lambda q, t: hm.Graph(q).fill(t, 0),
    ],
)
def test_a_temporary_is_only_for_its_graph(queue, use):
    with hm.Graph(queue) as graph:
        graph.fill(t := graph.temporary(8, "f4"), 1)
    with pytest.raises(hm.AccessError, match="graph's temporary"):
        use(queue, t)


def test_each_run_sees_the_present_contents_and_the_recorded_scalars(queue):
    table = np.ones(4)

    @hm.kernel
    def weigh(i, column, gain, fixed, y):
        y[i] = column[i] * gain[()] * fixed + table[i]

    column, gain, y = pd.Series([1, 2, 3, 4], dtype="Int64"), np.array(1.0), np.zeros(4)
    pieces = pd.DataFrame({"a": [1.0, 2.0], "b": [3, 4]})  # only a copy can hold both columns
    graph, both = hm.Graph(queue), np.zeros((2, 2))
    graph.parallel_for(4, weigh, column, gain, 10, y)
    graph.copy(pieces, both)
    graph.run()
    assert y.tolist() == [11, 21, 31, 41]
    column[0], gain[...], table, pieces.loc[0, "b"] = 5, 2, np.arange(4.0), 9
    graph.run()
    assert y.tolist() == [100, 41, 62, 83] and both.tolist() == [[1, 9], [2, 4]]


def test_functions_of_whole_arrays_convert_their_arguments_at_each_run(queue):
    items, column, total = [1, 2, 3], pd.Series([10, 20, 30], dtype="Int64"), np.zeros((), "i8")
    graph = hm.Graph(queue)
    ops.sum(hm.vectorize(multiply)(items, column, queue=graph), out=total, queue=graph)
    items[0], column[2] = 5, 0
    graph.run()
    assert total == 90
    items.append(4)
    with pytest.raises(ValueError, match=r"`a` was int64\[3\] when the graph recorded it"):
        graph.run()


def test_a_column_is_not_reordered_into_a_copy_that_would_go_stale(queue):
    price = pd.Series([1.0, 2.0], index=["ore", "gas"])
    with pytest.raises(ValueError, match="Line them up first"):
        hm.vectorize(multiply)(price, price[::-1], queue=hm.Graph(queue))


def multiply(a, b):
    return a * b


def test_runs_that_are_queued_together_share_their_scratch_memory(discrete):
    x, y = hm.Buffer(floats(4096)), hm.Buffer(shape=4096, dtype="f4")
    graph = three_kernels(hm.Graph(discrete.queue), x, y)
    graph.run().wait()
    peak = discrete.memory_stats().peak
    for _ in range(20):
        graph.run()
    assert discrete.memory_stats().peak == peak == 3 * x.nbytes
    assert_array_equal(y, np.sqrt(smoothed(2 * floats(4096))))


def test_calls_may_be_added_between_runs(queue):
    x, graph = np.ones(4), hm.Graph(queue)
    for expected in (2, 8):
        graph.parallel_for(4, scale, x, x, 2)
        graph.run()
        assert x.tolist() == [expected] * 4


def test_a_graph_keeps_its_buffers_and_refuses_closed_ones(queue):
    y, graph = hm.Buffer(shape=8, dtype="f4"), hm.Graph(queue)
    three_kernels(graph, hm.Buffer(floats(8)), y)
    gc.collect()
    graph.run()
    assert_array_equal(y, np.sqrt(smoothed(2 * floats(8))))
    y.close()
    with pytest.raises(hm.AccessError, match="closed"):
        graph.run()


def test_a_run_on_buffers_waits_for_its_events_and_the_call_does_not(queue):
    gate, x, y = hm.Buffer(np.zeros(1)), hm.Buffer(floats(8)), hm.Buffer(shape=8, dtype="f4")
    graph = three_kernels(hm.Graph(queue), x, y)
    with gate.access():
        event = graph.run(after=queue.fill(gate, 1))
        assert not event.done()
    event.wait()
    assert_array_equal(y, np.sqrt(smoothed(2 * floats(8))))


def test_a_new_graph_of_the_same_form_finds_the_same_plan(discrete, monkeypatch):
    plans, stages = [], Planner.stages
    monkeypatch.setattr(Planner, "stages", lambda *args: plans.append(1) or stages(*args))
    discrete.memory_limit = 1 << 14
    for k in range(3):
        x = floats(4096) + k
        three_kernels(hm.Graph(discrete.queue), x, y := np.empty_like(x)).run()
        assert_array_equal(y, np.sqrt(smoothed(2 * x)))
    assert len(plans) == 1


def test_graphs_that_differ_only_in_how_their_views_overlap_have_their_own_plans(queue):
    for gap in (16, 8, 4, 0, 1, 16):
        x, expected = floats(32), floats(32)
        with hm.Graph(queue) as graph:
            graph.parallel_for(8, scale, x[:8], x[:8], 2)
            graph.parallel_for(8, scale, x[gap : gap + 8], y := np.empty(8, "f4"), 3)
        expected[:8] *= 2
        assert_array_equal(y, 3 * expected[gap : gap + 8])


@pytest.mark.parametrize("dtype", ["?", ">i4", "M8[s]", "c16", "S3", [("a", "u1"), ("b", "f4")]])
@pytest.mark.parametrize("shape", [(), (2, 1, 2, 2)])
def test_copies_and_fills_keep_the_bytes_of_any_dtype(queue, dtype, shape):
    x, y, z = (np.zeros(shape, dtype) for _ in range(3))
    x.reshape(-1).view("u1")[:] = 7
    with hm.Graph(queue) as graph:
        graph.copy(x, t := graph.temporary(shape, dtype))
        graph.copy(t, y)
        graph.fill(t, np.ones((), dtype)[()])
        graph.copy(t, z)
    assert (y.tobytes(), z.tobytes()) == (x.tobytes(), np.ones(shape, dtype).tobytes())


def test_kernels_print_in_order_at_each_run(queue, capsys):
    @hm.kernel
    def say(i, x):
        print(x[i])

    graph = hm.Graph(queue)
    for k in (1, 2):
        graph.fill(t := graph.temporary(1, "i4"), k)
        graph.parallel_for(1, say, t)
    graph.run(), graph.run()
    assert capsys.readouterr().out.split() == ["1", "2", "1", "2"]


@pytest.mark.one_compiler
def test_each_kernel_of_a_chain_reports_its_own_fault(acc):
    @hm.kernel
    def backwards(i, x, where, y):
        y[i] = x[-1 - where[i]]

    first, second = (np.arange(8, dtype="i4") for _ in range(2))
    x, y, graph = floats(8), np.empty(8, "f4"), hm.Graph(acc.queue)
    graph.parallel_for(8, gather, x, first, t := graph.temporary(8, "f4"))
    graph.parallel_for(8, backwards, t, second, y)
    assert "2 kernels run whole" in graph.explain()
    for name, where in (("backwards", second), ("gather", first)):
        where[3] = 99
        with pytest.raises(hm.KernelError, match=f"kernel `{name}`: work-item 3"):
            graph.run()
        where[3] = 3
        graph.run()
        assert_array_equal(y, x[::-1])


def right_or_raising(buffer, expected):
    try:
        assert_array_equal(np.array(buffer), expected)
    except hm.HetmemError:
        return False
    return True


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("command", ["launch", "copy"])
def test_a_failure_midway_leaves_each_output_right_or_raising(command, late):
    acc, device = doubles.wrap(hm.accelerator("cpu:1"))
    x, where, outcomes = floats(4096), np.arange(4096, dtype="i4") % 16, set()
    expected = np.sqrt(smoothed(2 * x))
    acc.memory_limit, device.late = x.nbytes, late
    for failing in (2, 9, 20, 24, 30, 45, 10_000):
        y, z = (hm.Buffer(shape=4096, dtype="f4", fill=-1) for _ in "yz")
        graph = three_kernels(hm.Graph(acc.queue), x, y)
        graph.parallel_for(4096, gather, y[:16], where, z)
        number = device.calls[command] + failing
        device.fails = lambda name, n, _, at=(command, number): (name, n) == at and hm.DeviceError
        try:
            graph.run().wait()
        except hm.DeviceError:
            outcomes.add("raised")
        device.fails = None
        outcomes.add((right_or_raising(y, expected), right_or_raising(z, expected[where])))
    assert outcomes == {"raised", (False, False), (True, False), (True, True)}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_stops_a_long_run_within_a_few_chunks():
    acc, device = doubles.wrap(hm.accelerator("cpu:1"))
    x, y, acc.memory_limit = floats(1 << 16), hm.Buffer(shape=1 << 16, dtype="f4"), 1 << 14
    graph = three_kernels(hm.Graph(acc.queue), x, y)
    device.fails = lambda *call: call[:2] == ("launch", 10) and signal.raise_signal(signal.SIGUSR1)
    old = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            graph.run()
    finally:
        signal.signal(signal.SIGUSR1, old)
    with pytest.raises(hm.DeviceError, match="cut short by KeyboardInterrupt"):
        np.array(y)
    assert device.calls["launch"] < 20
    graph.run()
    assert device.calls["launch"] > 100
    assert_array_equal(y, np.sqrt(smoothed(2 * x)))


def test_progress_moves_with_the_chunks_and_waits(discrete, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("hetmem._terminal._REDRAW_SECONDS", -1)
    x, y = hm.Buffer(floats(1 << 14)), hm.Buffer(shape=1 << 14, dtype="f4")
    discrete.memory_limit = 1 << 15
    assert three_kernels(hm.Graph(discrete.queue), x, y).run(progress=True).done()
    out, errors = capsys.readouterr()
    shown = {share for share in range(101) if f"{share:3}%" in errors}
    assert not out and len(shown) > 10 and 100 in shown
    assert_array_equal(y, np.sqrt(smoothed(2 * floats(1 << 14))))


def test_what_cannot_be_placed_together_runs_call_by_call(discrete):
    """Fused, the two would need the whole of `x`, since their rows lie far apart."""

    @hm.kernel
    def add_far(i, x, y):
        y[i] += x[i + 6000]

    x, y, discrete.memory_limit = floats(8192), np.empty(2048, "f4"), 1 << 14
    with hm.Graph(discrete.queue) as graph:
        graph.parallel_for(2048, scale, x, y, 2)
        graph.parallel_for(2048, add_far, x, y)
        assert "fused" in graph.explain()
    assert_array_equal(y, 2 * x[:2048] + x[6000:8048])


@pytest.mark.one_compiler
def test_a_native_kernel_takes_temporaries(acc):
    source = "__kernel void twice(__global float *x) { x[get_global_id(0)] *= 2; }"
    if "opencl-c" not in acc._engine.info.languages:
        pytest.skip("it takes no OpenCL C")
    twice = hm.NativeKernel("twice", {"opencl-c": source}, ["read_write"])
    x, y = floats(64), np.empty(64, "f4")
    with hm.Graph(acc.queue) as graph:
        graph.copy(x, t := graph.temporary(64, "f4"))
        graph.parallel_for(64, twice, t)
        graph.copy(t, y)
    assert_array_equal(y, 2 * x)
