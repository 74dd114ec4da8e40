"""Any mixture of work on a queue over three accelerators, mostly split, agrees with NumPy."""

import os
from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

import hetmem as hm
from hetmem._fleet import splitting
from hetmem._plan import shares
from tests.fleet import forcing
from tests.runtime import doubles
from tests.runtime.machine import Coherence, assign, machine_for, neighbours, outcome, step


@hm.kernel
def add_columns(i, x, sums):
    sums[0, i[1]] += x[i]


class Shared(Coherence):
    def new_queue(self, acc, in_order):
        queue = hm.Queue([acc, *self.accelerators], in_order)
        queue.__hetmem__.where.fleet.force = forcing.at_random(self.random, self.choices)
        return queue

    def pair(self, x_shape, y_shape):
        acc, queue = self.random.choice(self.queues)
        x, y = (self.view(s, lambda thing: thing.runs_on(acc), 0.3) for s in (x_shape, y_shape))
        apart = x is not None and y is not None and not np.shares_memory(x.values, y.values)
        return (queue, x, y) if apart else None

    @step
    def reduce(self):
        shape = self.shape()
        if found := self.pair(shape, (1, shape[1])):
            queue, x, sums = found
            self.note(queue.parallel_for(shape, add_columns, x.real, sums.real, after=self.after()))
            sums.set(sums.values + x.values.sum(0, "i4"), sums.known & x.known.all(0))

    @step
    def run_a_graph(self):
        shape = self.shape()
        if found := self.pair(shape, shape):
            queue, x, y = found
            graph = hm.Graph(queue)
            middle = graph.temporary(shape, "i4")
            first, second = (self.random.choice([assign, neighbours]) for _ in range(2))
            graph.parallel_for(shape, first, x.real, middle, 1)
            graph.parallel_for(shape, second, middle, y.real, 2)
            self.note(graph.run(self.after()))
            y.set(*outcome(second, type(x)(None, *outcome(first, x, x, 1)), y, 2))


@cache
def three(selector):
    """A GPU like CUDA's, one like OpenCL's, and a CPU; or a real accelerator for the first."""
    return doubles.named(selector), *map(doubles.named, ("discrete-pinned", "cpu:0"))


def run(selector, examples, number):
    chosen = three(selector)
    compiled = chosen[0]._engine.info.dialect is not None
    machine = seed(number)(machine_for(*chosen, few_builds=compiled, base=Shared))
    machine.choices = Counter()
    options = {"stateful_step_count": 60, "phases": [Phase.generate], "report_multiple_bugs": False}
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, **options))
    return machine.counts


@pytest.fixture
def splits(monkeypatch):
    """How many launches were really split, by the number of their shares."""
    counts = Counter()

    def submit(self, *args, real=splitting.Split.submit):
        counts[len(self.jobs)] += 1
        return real(self, *args)

    monkeypatch.setattr(splitting.Split, "submit", submit)
    return counts


def test_random_programs_agree_with_numpy(splits):
    run("discrete-host", 4, 0)
    assert splits[2] and splits[3]


@pytest.mark.long
@pytest.mark.timeout(0)
def test_random_programs_agree_with_numpy_for_long(splits):
    """HETMEM_TEST_STEPS steps, with HETMEM_TEST_FIRST as the first accelerator. Run with -s."""
    steps, number = Counter(), int(os.environ.get("HETMEM_TEST_SEED", "1"))
    while steps.total() < int(os.environ.get("HETMEM_TEST_STEPS", "200000")):
        steps += run(os.environ.get("HETMEM_TEST_FIRST", "discrete-host"), 20, number)
        print(f"seed {number}, {steps.total()} steps, splits {dict(splits)}", flush=True)
        number += 1


def test_the_machine_finds_a_share_whose_halo_is_short(monkeypatch):
    def short(slot, operand, start, stop, real=shares._rows):
        return real(slot, operand, start, stop - (not slot.writes))

    monkeypatch.setattr(shares, "_rows", short)
    with pytest.raises((AssertionError, hm.HetmemError, ExceptionGroup)):
        for number in range(20):
            run("discrete-host", 20, number)
