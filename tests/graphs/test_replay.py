"""A graph that keeps being run becomes one driver launch, where the device binds sequences."""

import gc
import weakref

import numpy as np
import pytest

import hetmem as hm
from hetmem._memory.series import REPLAYED_FROM
from tests.graphs import random_graphs
from tests.runtime import doubles

N = 64


@hm.kernel
def turn(i, x, y):
    y[i] = x[(i + 1) % len(x)] + 1


@hm.kernel
def gather(i, x, where, y):
    y[i] = x[where[i]]


@pytest.fixture
def replaying():
    """A new accelerator that binds sequences, and its device."""
    acc, device = doubles.wrap(doubles.named("discrete-compiled"))
    if device.info.dialect is None:
        pytest.skip("an interpreter's launches are not kept")
    device.replays = True
    yield acc, device
    assert not device.misuses


def turns(acc, x, y):
    """Each run turns `x` by four places, and adds four."""
    graph = hm.Graph(acc.queue)
    for source, target in [(x, y), (y, x)] * 2:
        graph.parallel_for(N, turn, source, target, placement="copy")
    return graph


def pair():
    return hm.Buffer(np.arange(N, dtype="i4")), hm.Buffer(np.zeros(N, "i4"))


def has_run(x, runs):
    return (np.array(x) == np.roll(np.arange(N), -4 * runs) + 4 * runs).all()


def launches_of(device, graph):
    before = device.calls["launch"]
    graph.run().wait()
    return device.calls["launch"] - before


@pytest.mark.parametrize("anew", [False, True])
def test_a_graph_is_replayed_once_it_has_been_run_often_enough(replaying, anew):
    (acc, device), (x, y) = replaying, pair()
    kept, runs = turns(acc, x, y), REPLAYED_FROM + 2
    counts = [launches_of(device, turns(acc, x, y) if anew else kept) for _ in range(runs)]
    assert counts == [4] * (REPLAYED_FROM - 1) + [1] * 3
    assert device.calls["sequence"] == 1 and has_run(x, runs)


def test_graphs_that_run_once_bind_no_sequence(replaying):
    acc, device = replaying
    for _ in range(2 * REPLAYED_FROM):
        turns(acc, *pair()).run().wait()
    assert not device.calls["sequence"]


@pytest.mark.parametrize("error", [hm.UnsupportedError, hm.OutOfMemoryError, RuntimeError])
def test_a_refused_sequence_is_launched_singly_and_not_asked_for_again(replaying, error):
    (acc, device), (x, y) = replaying, pair()
    device.fails = lambda name, *_: error if name == "sequence" else None
    graph, runs = turns(acc, x, y), 3 * REPLAYED_FROM
    assert [launches_of(device, graph) for _ in range(runs)] == [4] * runs
    assert device.calls["sequence"] == 1 and has_run(x, runs)


def test_an_interrupt_while_a_sequence_is_bound_leaves_the_graph_usable(replaying):
    (acc, device), (x, y) = replaying, pair()
    device.fails = lambda name, *_: KeyboardInterrupt if name == "sequence" else None
    graph = turns(acc, x, y)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(REPLAYED_FROM):
            graph.run().wait()
    with pytest.raises(hm.DeviceError, match="cut short"):
        np.array(x)
    acc.queue.copy(np.arange(N, dtype="i4"), x)
    graph.run()
    assert has_run(x, 1)


def test_a_sequence_is_not_replayed_on_memory_that_was_evicted(replaying):
    (acc, device), (x, y) = replaying, pair()
    graph = turns(acc, x, y)
    for _ in range(2):
        assert [launches_of(device, graph) for _ in range(REPLAYED_FROM)][-2:] == [4, 1]
        acc.memory_limit = 1
        acc.trim()
        acc.memory_limit = None
    assert device.calls["sequence"] == 2 and has_run(x, 2 * REPLAYED_FROM)


def test_a_sequence_keeps_no_buffer(replaying):
    (acc, _), (x, y) = replaying, pair()
    graph, alive = turns(acc, x, y), weakref.ref(x)
    for _ in range(REPLAYED_FROM):
        graph.run().wait()
    del graph, x, y
    gc.collect()
    assert alive() is None and acc.memory_stats().in_use == 0


def check_faults(acc):
    (x, y), z, where = pair(), hm.Buffer(np.zeros(N, "i4")), hm.Buffer(np.zeros(N, "i4"))
    graph = hm.Graph(acc.queue)
    graph.parallel_for(N, turn, x, y, placement="copy")
    graph.parallel_for(N, gather, y, where, z, placement="copy")
    for _ in range(2):
        acc.queue.fill(where, 5)
        for _ in range(REPLAYED_FROM + 1):
            graph.run().wait()
        assert (np.array(z) == 7).all()
        acc.queue.fill(where[9:10], 1000)
        with pytest.raises(hm.KernelError, match=r"(?s)1000.*x\[where\[i\]\]"):
            graph.run().wait()
    acc.queue.fill(y, 0)
    acc.queue.fill(z, 0)


def test_a_replay_reports_its_own_fault(replaying):
    acc, device = replaying
    check_faults(acc)
    assert device.calls["sequence"] == 1


@pytest.mark.one_compiler
def test_a_graph_that_is_run_often_reports_faults_everywhere(acc):
    check_faults(acc)


def test_a_few_random_graphs_are_replayed(replaying):
    """The second has a temporary, which must get the same block at each run."""
    assert all(random_graphs.check_replays(replaying[0], seed) for seed in (1, 33))
