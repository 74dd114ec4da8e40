"""Items that take different paths get their own values, on drivers that run them side by side.

Each path here assigns values that are the same for every item. A vectoriser that misses a place
where paths meet takes the variable to be the same for every item too.
"""

import os
import random

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.random_programs import define

pytestmark = pytest.mark.one_compiler

ITEMS = 61
JUMPS = ["break", "continue"] * 3 + ["return"]


SHAPES = {
    "a test that a loop does not change": """
    for u in range(k[i, 0]):
        if x[i, 0] > 0:
            a = 4
        log[i, 1] += log[i, 1] // 3 ^ u""",
    "a select that a loop does not change": """
    for u in range(n):
        a = 4 if x[i, 0] > 0 else a
        log[i, 1] += log[i, 1] // 3 ^ u""",
    "a loop on each side": """
    if k[i, 0] > 1:
        if x[i, 0] > 0:
            for u in range(1, k[i, 0]):
                log[i, 0] ^= u * u
        else:
            for u in range(1, k[i, 0]):
                log[i, 0] += u * u * log[i, 0]
            a = 1""",
    "a loop that comes to nothing": """
    if k[i, 0] > 2:
        for u in range(n):
            a = k[0, 0]
    if k[i, 0] > 2:
        a = 1""",
    "a load from an input or from an output": """
    for u in range(k[i, 1]):
        for v in range(k[i, 1]):
            log[i, 2] = k[0, 0] if x[i, v % 4] > 0.5 else log[i, 2]
            log[i, 1] += log[i, 1] // 3 ^ v""",
    "a recurrence, which crashed the compiler": """
    b = 1
    for u in range(i):
        a, b = b, a + b""",
}


class Paths:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def condition(self, counter):
        own = f"x[i, {self.pick(0, 1, 2, 3)}] > 0", f"k[i, {self.pick(0, 1)}] > {self.pick(1, 2)}"
        turn = [f"x[{counter}, 0] > 0.5", f"x[i, {counter} % 4] > 0.5"] if counter else []
        return self.pick(*own, *own, *turn, "n > 3", f"{self.pick(*'abc')} > 2")

    def value(self, counter):
        return self.pick(1, 2, 3, 4, "n", "k[0, 0]", "i", "i + 1", counter or 5)

    def block(self, depth, counter):
        count = self.pick(1, 1, 2) if depth else 2
        return [line for _ in range(count) for line in self.statement(depth, counter)]

    def indented(self, head, depth, counter):
        return [head, *(f"    {line}" for line in self.block(depth + 1, counter))]

    def statement(self, depth, counter):
        kinds = ["if"] * 3 + ["loop"] * 3 if depth < 4 else []
        kinds += ["set"] * (2 * depth) + ["store"] * depth + ["leave"] * (2 if counter else 0)
        kind = self.pick(*kinds)
        if kind == "set":
            target, value = self.pick(*"aabbccd", "log[i, 2]", "own[0]"), self.value(counter)
            value = f"float({value})" if target == "d" else value
            if self.random.random() < 0.2:
                value = f"{value} if {self.condition(counter)} else {self.pick(target, 0)}"
            return [f"{target} = {value}"]
        if kind == "store" and self.random.random() < 0.3:
            return [f"{self.pick('log[i, 2]', 'log[i, 3]', 'out[i]')} = {self.value(counter)}"]
        if kind == "store":
            return [f"log[i, 0] ^= log[i, 0] // 2 + {counter or 7}"]
        if kind == "leave":
            return [f"if {self.condition(counter)}:", f"    {self.pick(*JUMPS)}"]
        if kind == "if":
            lines = self.indented(f"if {self.condition(counter)}:", depth, counter)
        else:
            self.names += 1
            name, stop = f"u{self.names}", self.pick("k[i, 0]", "k[i, 0]", "k[i, 1]", "n")
            lines = self.indented(f"for {name} in range({stop}):", depth, name)
            lines += [f"    log[i, 1] += log[i, 1] // 3 ^ {name}"] * self.pick(0, 1, 1)
        if self.random.random() < (0.6 if kind == "if" else 0.2):
            lines += self.indented("else:", depth, counter)
        return lines

    def source(self):
        lines = ["a, b, c, d = 0, 0, 0, 0.0", "own = hm.private(1, np.int64)", "own[0] = 0"]
        lines += [*self.block(0, None), "out[i] += a + 10 * b + 100 * c + int(d) + own[0]"]
        return "\n    ".join(["def generated(i, x, k, n, log, out):", *lines]) + "\n"


def differs(acc, source):
    generator = np.random.default_rng(0)
    function = define(source.replace("hm.private", "np.empty"))
    inputs = generator.normal(size=(ITEMS, 4)), generator.integers(0, 5, (ITEMS, 2)), 4
    expected, found = ([np.ones((ITEMS, 4), "i8"), np.zeros(ITEMS, "i8")] for _ in range(2))
    with np.errstate(over="ignore"):
        for i in range(ITEMS):
            function(i, *inputs, *expected)
    acc.queue.parallel_for(ITEMS, hm.kernel(define(source)), *inputs, *found)
    return not all(map(np.array_equal, found, expected))


def check(acc, seeds):
    for seed in seeds:
        source = Paths(seed).source()
        assert not differs(acc, source), f"seed {seed}:\n{source}"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_that_only_some_items_get(acc, shape):
    head = "def generated(i, x, k, n, log, out):\n    a = 0"
    assert not differs(acc, f"{head}{SHAPES[shape]}\n    out[i] = a\n")


@hm.kernel
def by_rows(i, x, m, n, out):
    r, c = i
    total = 0
    for _ in range(n):
        for _ in range(n - 5):
            total = total * 3 + 5
        total = total * 3 + (6 if m[c % 8] > 2 else x[r])
    out[r, c] = total


def test_a_value_that_the_items_of_a_row_share(acc):
    inputs, (expected, found) = (np.arange(9), np.arange(9) % 5, 7), np.zeros((2, 2, 9), "i8")
    for i in np.ndindex(expected.shape):
        by_rows.__wrapped__(i, *inputs, expected)
    acc.queue.parallel_for(found.shape, by_rows, *inputs, found)
    np.testing.assert_array_equal(found, expected)


def test_random_paths(acc):
    start = 1000 * (sum(acc.id.encode()) % 50)  # so that each accelerator meets others
    check(acc, range(start, start + 8))


@pytest.mark.long
@pytest.mark.timeout(0)
def test_thousands_of_random_paths(acc):
    start = int(os.environ.get("HETMEM_TEST_SEED", 0))
    check(acc, range(start, start + int(os.environ.get("HETMEM_TEST_KERNELS", 2000))))
