"""A vector of work-items that go through their loops together gets the plain loop's results."""

import os
import random

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.random_programs import define
from tests.plugins.drivers import devices

COLUMNS = 37


@hm.function
def halvings(v):
    for turn in range(40):
        if v < 2:
            return turn
        v >>= 1
    return -1


@hm.function
def clipped(v):
    if v > 5:
        return 5
    return v + 1


@pytest.fixture
def acc():
    devices("multicore")
    return hm.accelerator("multicore")


class Loops:
    """Only loops with the same bounds in every lane touch arrays, or there would be no lockstep."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0
        self.shared, self.own = [], []
        """The counters of the enclosing loops whose bounds all lanes share, and of the others."""

    def pick(self, *choices):
        return self.random.choice(choices)

    def value(self, depth=1):
        counters = (self.shared + self.own) * 2
        leaves = [*"aabbcrj", "n", "2", "7", "same", *counters]
        if not self.own:
            leaves += ["k[j]", "k[0]", "log[r, j, 1]", *(f"k[{u}]" for u in self.shared)]
        if not depth:
            return self.pick(*leaves)
        p, q = self.value(depth - 1), self.value(depth - 1)
        options = [p, f"{p} + {q}", f"{p} * 3 + {q}", f"{p} ^ {q}", f"min({p}, {q})"]
        options += [f"{p} if {self.condition()} else {q}", f"clipped({p})", f"halvings({p})"]
        return f"({self.pick(*options)}) & 63"

    def condition(self):
        options = [f"{self.value(0)} > {self.value(0)}", f"{self.value(0)} & 1 == 1", "f > 1.5"]
        options += ["n > 3", "n > 9", "r == 1", "j < 20", *(f"{u} == 1" for u in self.shared)]
        return self.pick(*options, *(["x[j] > 0"] * 2 if not self.own else []))

    def block(self, depth):
        count = self.pick(1, 2, 2, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth + 1)]

    def loop(self, depth):
        self.names += 1
        u, outer = f"u{self.names}", self.pick("0", *self.shared)
        if self.own or self.random.random() < 0.4:
            counters, stop = self.own, f"{self.pick(*'abj')} & 3"
            head = self.pick(
                [f"for {u} in range({stop}):"],
                [f"for {u} in range(4, {stop}, -1):"],
                [f"{u} = {stop}", f"while {u} < 5:", f"    {u} += 1"],
                [f"{u} = 0", "while True:", f"    {u} += 1", f"    if {u} > ({stop}): break"],
            )
        else:
            bounds = self.pick("n", "n", "3", "r", f"{outer}, n", "n, 0, -2", "1, len(k), 9")
            counters, head = self.shared, [f"for {u} in range({bounds}):"]
        counters.append(u)
        lines = head + self.block(depth)
        counters.pop()
        return lines

    def statement(self, depth):
        kinds = ["set"] * 3 + ["real", "same"] + ["store"] * 2 * (not self.own)
        kinds += ["if", "loop"] * (3 - depth) + ["leave"] * 2 * bool(self.own or self.shared)
        kind = self.pick(*kinds)
        if kind == "set":
            return [f"{self.pick(*'abc')} = {self.value()}"]
        if kind == "same":
            return [f"same = {self.pick('n', '3', 'r', *self.shared)} + 1"]
        if kind == "real":
            return [f"f = f * 0.7 + {self.value(0)} / 9"]
        if kind == "store":
            place = f"log[r, j, {self.pick(0, 1)}]"
            return [f"{place} = ({place} * 5 + ({self.value()})) & 1023"]
        if kind == "leave":
            jump = self.pick(*["break", "continue"] * 3, "return")
            return [f"if {self.condition()}:", f"    {jump}"]
        lines = (
            self.loop(depth) if kind == "loop" else [f"if {self.condition()}:", *self.block(depth)]
        )
        if self.random.random() < (0.2 if kind == "loop" else 0.5):
            lines += ["else:", *self.block(depth)]
        return lines

    def source(self):
        lines = ["r, j = i", "a, b, c, f, same = j, k[j], 0, x[j], 0"]
        lines += [*self.statement(1), *self.loop(0), *self.statement(1)]
        lines += ["out[r, j] = a + 100 * b + 10_000 * c + 1_000_000 * same + f"]
        return "\n    ".join(["def generated(i, x, k, n, log, out):", *lines]) + "\n"


def is_in_lockstep(acc, kernel, extent, *arguments):
    return "hm_lane" in kernel.explain(extent, *arguments, on=acc)


def check(acc, seeds, extent=(3, COLUMNS), order="C"):
    """Gives the share of the kernels that ran in lockstep."""
    generator, stepped = np.random.default_rng(0), 0
    inputs = generator.normal(size=COLUMNS), generator.integers(0, 9, 40), 4
    for seed in seeds:
        source = Loops(seed).source()
        function = define(source, halvings=halvings, clipped=clipped)
        expected, found = (
            [np.ones((*extent, 2), "i8", order), np.zeros(extent, order=order)] for _ in range(2)
        )
        for i in np.ndindex(extent):
            function(i, *inputs, *expected)
        kernel = hm.kernel(function)
        acc.queue.parallel_for(extent, kernel, *inputs, *found)
        assert all(map(np.array_equal, found, expected)), f"seed {seed}:\n{source}"
        stepped += is_in_lockstep(acc, kernel, extent, *inputs, *found)
    return stepped / len(seeds)


def test_random_loops(acc):
    assert check(acc, range(8)) > 0.5


@pytest.mark.parametrize(("columns", "order"), [(3, "C"), (17, "F")])
def test_random_loops_with_lanes_along_the_first_axis(acc, monkeypatch, columns, order):
    monkeypatch.setattr("hetmem._kernel.emit.variants.LARGE", 1)
    assert check(acc, range(4), (19, columns), order) > 0


@pytest.mark.long
@pytest.mark.timeout(0)
def test_thousands_of_random_loops(acc):
    start = int(os.environ.get("HETMEM_TEST_SEED", 0))
    assert check(acc, range(start, start + int(os.environ.get("HETMEM_TEST_KERNELS", 2000)))) > 0.5


@hm.kernel
def row_sums(i, m, out):
    total = 0.0
    for value in m[i]:
        total += value
    out[i] = total


@pytest.mark.parametrize(("order", "stepped"), [("C", False), ("F", True)])
def test_lanes_do_not_gather_from_long_rows_for_little_work(acc, order, stepped):
    m, out = np.arange(64_000.0).reshape(64, 1000).copy(order), np.empty(64)
    assert is_in_lockstep(acc, row_sums, 64, m, out) == stepped
    acc.queue.parallel_for(64, row_sums, m, out)
    assert np.array_equal(out, m.sum(axis=1))
