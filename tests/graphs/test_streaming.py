"""What a graph moves: each array crosses the bus once, and temporaries never do."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem import ops
from tests.graphs.kernels import (
    add_up,
    floats,
    gather,
    scale,
    smooth,
    smoothed,
    sweeps,
    swept,
    three_kernels,
)


def moved(graph, unit):
    with hm.trace() as trace:
        graph.run().wait()
    return trace.bytes_to_device / unit, trace.bytes_to_host / unit


def once(*counts):
    return pytest.approx(counts, rel=0.05, abs=0.01)


@pytest.mark.parametrize("share", [None, 4])
def test_three_kernels_move_their_input_and_their_output(discrete, share):
    x = floats(1 << 19)
    y, discrete.memory_limit = np.empty_like(x), share and x.nbytes // share
    graph = three_kernels(hm.Graph(discrete.queue), x, y)
    assert moved(graph, x.nbytes) == once(1, 1)
    assert_array_equal(y, np.sqrt(smoothed(2 * x)))
    assert "2 kernels stream together" in graph.explain()
    assert discrete.memory_stats().peak <= discrete.memory_limit


def test_temporaries_larger_than_the_device_stream_everywhere(acc):
    x, total = np.arange(1 << 16, dtype="i4") % 1000, np.zeros(1, "i8")
    graph = hm.Graph(acc.queue)
    t, u = (graph.temporary(x.shape, "i4") for _ in "tu")
    graph.parallel_for(x.shape, smooth, x, t)
    graph.parallel_for(x.shape, smooth, t, u)
    graph.parallel_for(x.shape, add_up, u, total)
    acc.memory_limit = acc.memory_stats().in_use + x.nbytes // 4
    try:
        assert "exists a chunk at a time, with a halo of 2 rows" in graph.explain()
        graph.run()
    finally:
        acc.memory_limit = None
    assert total[0] == smoothed(smoothed(x)).sum()


@pytest.mark.parametrize("kind", [np.asarray, hm.Buffer])
def test_sixteen_sweeps_over_four_times_the_limit_cross_less_than_twice(discrete, kind):
    a = floats(1024, 128)
    b, expected, discrete.memory_limit = a.copy(), swept(a, 16), 2 * a.nbytes // 4
    grids = kind(a), kind(b)
    up, down = moved(sweeps(hm.Graph(discrete.queue), *grids, 16), 2 * a.nbytes)
    assert 1 < up < 1.3 and down <= 1
    assert_array_equal(grids[0], expected)


def test_sweeps_take_another_pass_where_their_halo_would_not_fit(discrete):
    a = floats(256, 256)
    b, expected, discrete.memory_limit = a.copy(), swept(a, 16), 2 * a.nbytes // 4
    graph = sweeps(hm.Graph(discrete.queue), a, b, 16)
    assert "ends: a chunk with its halos would not fit in 128 KiB" in graph.explain()
    assert moved(graph, 2 * a.nbytes)[1] == pytest.approx(2, rel=0.05)
    assert_array_equal(a, expected)


@pytest.mark.parametrize(("rounds", "chained"), [(1, True), (2000, False)])
def test_costly_sweeps_take_another_pass_sooner_than_repeat_their_work(discrete, rounds, chained):
    @hm.kernel
    def relax(i, x, y, rounds):
        value = x[max(i[0] - 1, 0), i[1]] + x[min(i[0] + 1, len(x) - 1), i[1]]
        for _ in range(rounds):
            value = value * value * 0.25
        y[i] = value

    a, b = floats(1024, 128), floats(1024, 128)
    discrete.memory_limit, graph = 2 * a.nbytes // 4, hm.Graph(discrete.queue)
    for pair in [(a, b), (b, a)] * 8:
        graph.parallel_for(a.shape, relax, *pair, rounds)
    assert ("in 1 stage" in graph.explain()) == chained
    assert ("a deeper halo would cost more than another pass" in graph.explain()) != chained


def test_periodic_sweeps_stream_in_place(discrete):
    @hm.kernel
    def around(i, x, y):
        y[i] = x[i - 1] - x[(i + 2) % len(x)]

    a = np.arange(10_001, dtype="i4") ** 2
    expected, discrete.memory_limit = a.copy(), a.nbytes // 4
    graph = hm.Graph(discrete.queue)
    b = graph.temporary(a.shape, a.dtype)
    for pair in [(a, b), (b, a)] * 2:
        graph.parallel_for(len(a), around, *pair)
        expected = np.roll(expected, 1) - np.roll(expected, -2)
    assert moved(graph, a.nbytes) == once(1, 1)
    assert_array_equal(a, expected)


def test_a_function_a_stencil_and_a_sum_read_a_memory_map_once(discrete, tmp_path):
    @hm.vectorize
    def damped(a, b):
        return a * a + b

    @hm.kernel
    def down(i, x, y):
        y[i] = x[i] - x[max(i[0] - 1, 0), i[1]] // 2

    np.save(tmp_path / "a.npy", np.arange(512 * 96).reshape(512, 96) % 91)
    huge, total = np.load(tmp_path / "a.npy", mmap_mode="r"), np.zeros((), "i8")
    discrete.memory_limit = huge.nbytes // 4
    graph = hm.Graph(discrete.queue)
    t = damped(huge, 3, queue=graph)
    u = graph.temporary(t.shape, t.dtype)
    graph.parallel_for(t.shape, down, t, u)
    ops.sum(u, out=total, queue=graph)
    assert moved(graph, huge.nbytes) == once(1, 0)
    t = huge * huge + 3
    assert total == (t - np.vstack([t[:1], t[:-1]]) // 2).sum()


@hm.vectorize
def less(a, b):
    return a - b


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["sum", "max", "mean", "any", "argmin", "cumsum"])
def test_ops_take_temporaries_that_are_larger_than_the_device(discrete, name, axis):
    x = (np.arange(512 * 64) * 7919 % 1009).reshape(512, 64)
    expected = getattr(np, name)(x - 5, axis=axis)
    discrete.memory_limit, graph = x.nbytes // 4, hm.Graph(discrete.queue)
    result = getattr(ops, name)(less(x, 5, queue=graph), axis=axis, queue=graph)
    graph.copy(result, found := np.empty_like(expected))
    up, _ = moved(graph, x.nbytes)
    assert_array_equal(found, expected)
    assert up < 1.1 or name in ("argmin", "cumsum"), graph.explain()


@pytest.mark.parametrize(("share", "passes"), [(None, 1), (4, 2)])
def test_what_follows_a_reduction_starts_the_next_stage(discrete, share, passes):
    @hm.kernel
    def centre(i, x, total, y):
        y[i] = x[i] - total[0] // len(x)

    x = np.arange(1 << 18)
    y, discrete.memory_limit = np.empty_like(x), share and x.nbytes // share
    graph = hm.Graph(discrete.queue)
    total = graph.temporary(1, "i8")
    graph.fill(total, 0)
    graph.parallel_for(len(x), add_up, x, total)
    graph.parallel_for(len(x), centre, x, total, y)
    assert moved(graph, x.nbytes) == once(passes, 1)
    assert_array_equal(y, x - x.sum() // len(x))
    assert ("ends: `total` of `centre` has a subscript" in graph.explain()) == bool(share)


def test_arrays_that_cannot_stream_cross_once_if_they_fit(queue):
    x, where = floats(4096), np.random.default_rng(0).permutation(4096).astype("i4")
    y, graph = np.empty_like(x), hm.Graph(queue)
    t = graph.temporary(x.shape, x.dtype)
    graph.parallel_for(len(x), gather, x, where, t)
    graph.parallel_for(len(x), gather, t, where, y)
    graph.parallel_for(len(x), gather, y, where, x)
    expected = x[where][where][where]
    assert moved(graph, x.nbytes) == once(2, 2)
    assert_array_equal(x, expected)


def test_buffers_that_fit_stay_on_the_device(queue):
    x, y = hm.Buffer(floats(1 << 19)), hm.Buffer(shape=1 << 19, dtype="f4")
    graph = three_kernels(hm.Graph(queue), x, y)
    assert [moved(graph, x.nbytes) for _ in range(2)] == [(1, 0), (0, 0)]
    assert_array_equal(y, np.sqrt(smoothed(2 * floats(1 << 19))))


def test_copies_and_fills_stream_with_the_kernels(discrete):
    x, y = floats(1 << 16), np.zeros(1 << 16, "f4")
    discrete.memory_limit, graph = x.nbytes // 4, hm.Graph(discrete.queue)
    t, u = (graph.temporary(x.shape, x.dtype) for _ in "tu")
    graph.fill(t, 5)
    graph.copy(x[1:], t[1:])
    graph.parallel_for(len(x), smooth, t, u)
    graph.copy(u, y)
    assert moved(graph, x.nbytes) == once(1, 1)
    assert_array_equal(y, smoothed(np.concatenate([np.float32([5]), x[1:]])))


def test_a_break_names_its_subscript_and_the_graph_still_runs(discrete):
    x, where = floats(1024), np.arange(1 << 16, dtype="i4") % 1024
    y, discrete.memory_limit = np.empty(1 << 16, "f4"), 1 << 16
    graph = hm.Graph(discrete.queue)
    t = graph.temporary(x.shape, x.dtype)
    graph.parallel_for(len(x), scale, x, t, 3)
    graph.parallel_for(len(y), gather, t, where, y)
    ends = next(line for line in graph.explain().splitlines() if "ends:" in line)
    assert "`x` of `gather`" in ends and ends.endswith("y[i] = x[where[i]]")
    graph.run()
    assert_array_equal(y, (3 * x)[where])


def test_a_streamed_temporary_takes_no_host_memory(discrete):
    x, discrete.memory_limit = floats(1 << 20), 1 << 18
    graph = three_kernels(hm.Graph(discrete.queue), x, x.copy())
    graph.run()
    tracemalloc.start()
    try:
        graph.run()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes // 2
    finally:
        tracemalloc.stop()
