"""Eight threads do random work, for HETMEM_TEST_SOAK seconds on each accelerator."""

import gc
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import KIB, MIB, f, increment, ints, may_refuse, resident_bytes, room

SECONDS = float(os.environ.get("HETMEM_TEST_SOAK", "1"))
THREADS = 8
SIZES = (8, 1000, 1000, 20_000, 20_000, 300_000)


class Worker:
    """It has arrays of its own and a row of a shared buffer, and all add to one counter."""

    def __init__(self, acc, number, rows, counter):
        self.acc, self.pick, self.counter = acc, random.Random(number), counter
        self.queues = [acc.queue, hm.Queue(acc), hm.Queue(acc, in_order=True)]
        self.other = hm.accelerator("cpu:1").queue
        self.row, self.model = rows[number], np.zeros(rows.shape[1], "i4")
        self.counted = self.steps = 0

    @property
    def queue(self):
        return self.pick.choice(self.queues)

    def launch(self, *args):
        placement = self.pick.choice(["auto", "auto", "copy", "stream"])
        return self.queue.parallel_for(len(args[-1]), *args, placement=placement)

    def values(self):
        return ints(self.pick.choice(SIZES)) + self.pick.randrange(99)

    def round_trip(self):
        x = self.values()
        y = self.pick.choice([np.empty_like, lambda a: hm.empty_like(a, on=self.acc)])(x)
        self.launch(f, x, y)
        assert_array_equal(y, 2 * x + 1)
        with may_refuse("zero_copy"):
            self.queue.parallel_for(len(y), increment, y, placement="zero_copy")
            assert_array_equal(y, 2 * x + 2)

    def iterate(self):
        array, rounds, queue = self.values(), self.pick.randint(1, 6), self.queue
        expected, x, y = array.copy(), hm.Buffer(array), hm.Buffer(shape=len(array), dtype="i4")
        for _ in range(rounds):
            queue.parallel_for(len(x), f, x, y, placement="copy")
            queue.parallel_for(len(x), f, y, x, placement="copy")
            expected = 4 * expected + 3
        if self.pick.random() < 0.3:
            x.cycle = x  # so that the collector closes it, on whichever thread it runs
            assert x[-1] == expected[-1]
        else:
            del x
            assert_array_equal(array, expected)

    def allocate(self):
        x, kind = self.values(), self.pick.choice(["device", "host", "shared"])
        found = np.empty_like(x)
        with self.acc.allocate(len(x), "i4", kind) as memory:
            self.queue.copy(x, memory)
            self.launch(increment, memory)
            self.queue.copy(memory[::-1], found)
        assert_array_equal(found, x[::-1] + 1)

    def use_the_row(self):
        first = self.pick.choice([0, 301, 800])  # few, so that bounded caches fill early
        key, way = slice(first, None, self.pick.choice([1, 1, 2])), self.pick.randrange(6)
        if way == 0:
            self.row[key] = self.model[key] = first
        elif way == 1:
            self.queue.fill(self.row[key], first)
            self.model[key] = first
        elif way == 2:
            self.other.parallel_for(len(self.row[key]), increment, self.row[key])
            self.model[key] += 1
        elif way == 3:
            assert_array_equal(self.row, self.model)
        else:
            self.launch(increment, self.row[key])
            self.model[key] += 1

    def count(self):
        self.counted += 1
        if self.pick.random() < 0.8:
            self.queue.parallel_for(8, increment, self.counter, placement="copy")
            return
        with self.counter.access() as array:
            array += 1
            assert array.min() == array.max() >= self.counted

    def tidy(self):
        self.pick.choice([self.acc.trim, self.queue.wait, self.row.synchronize])()

    def run(self, deadline):
        actions = [self.round_trip, self.iterate, self.allocate, self.tidy]
        actions += [self.use_the_row, self.count] * 2
        for action in actions:
            action()
        while time.monotonic() < deadline:
            self.pick.choice(actions)()
            self.steps += 1
        for queue in (*self.queues, self.other):
            queue.wait()
        assert_array_equal(self.row, self.model)


@pytest.mark.timeout(SECONDS + 300)
def test_eight_threads_of_random_work_stay_right_and_flat(anywhere):
    rows, counter = hm.Buffer(np.zeros((THREADS, KIB), "i4")), hm.Buffer(np.zeros(8, "i4"))
    workers = [Worker(anywhere, number, rows, counter) for number in range(THREADS)]
    laps, samples = 10 if SECONDS >= 60 else 1, []
    anywhere.trim()
    gc.collect()
    before = anywhere.memory_stats().in_use
    # Each thread's allocation fits, with room for one launch: so buffers are often evicted.
    with room(anywhere, 14 * MIB), ThreadPoolExecutor(THREADS) as pool:
        for _ in range(laps):
            deadline = time.monotonic() + SECONDS / laps
            list(pool.map(Worker.run, workers, [deadline] * THREADS))
            gc.collect()
            anywhere.trim()
            assert anywhere.memory_stats().in_use - before <= 128 * KIB
            samples.append((resident_bytes() // MIB, sys.getallocatedblocks()))
    assert_array_equal(counter, sum(worker.counted for worker in workers))
    print(f"\n{anywhere.id}: {sum(w.steps for w in workers)} steps; (MiB, objects) {samples}")
    growth = np.subtract(samples[-1], samples[laps // 2])  # caches fill in the first half
    assert growth[0] < 64 and growth[1] < 100_000
