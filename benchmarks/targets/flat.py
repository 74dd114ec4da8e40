"""The cost of an operation, among 1,000 and among 10,000 live views or queued launches."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

import hetmem as hm

from .sheet import Sheet, print_row, shown

COUNTS = (1_000, 10_000)
WIDTH, READS = 16, 200
FLAT = 1.5
"""A cost that grew with the count would be 10 times as high."""


@hm.kernel
def increment(i, x):
    x[i] += 1


@hm.kernel
def dawdle(i, x, state, steps):
    value = state[0]
    for _ in range(steps):
        value = value * 0.999 + 0.5
    state[0] = value
    x[0] += 0


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    scenarios = {
        "views as slices": partial(among_views, columns=False),
        "views as columns": partial(among_views, columns=True),
        "launches queued on the device": partial(on_the_device, sheet=sheet),
        "launches behind an accessor": behind_an_accessor,
    }
    print_row("", *map(str, COUNTS), width=30)
    for name, scenario in scenarios.items():
        scenario(acc.queue, 5)
        samples = {count: [] for count in COUNTS}
        deadline = perf_counter() + 1.5 * options.effort
        while perf_counter() < deadline or not samples[COUNTS[0]]:
            for count in COUNTS:
                samples[count].append(scenario(acc.queue, count) / count)
        few, many = map(median, samples.values())
        sheet.measurements += [{"case": name, "count": n, "samples": s} for n, s in samples.items()]
        print_row(name, shown(few), shown(many), width=30)
        sheet.judge(f"{COUNTS[1]:,} / {COUNTS[0]:,}, {name}", many / few, "<=", FLAT)


def expect(buffer: hm.Buffer, value: int) -> None:
    if not (np.array(buffer) == value).all():
        raise AssertionError(f"not every element is {value}")


def among_views(queue: hm.Queue, count: int, columns: bool) -> float:
    """Make the views, launch on each, and read an element of some, scaled up to all."""
    with hm.Buffer(np.zeros((WIDTH, count) if columns else (count, WIDTH), np.float32)) as whole:
        start = perf_counter()
        views = [whole[:, k] if columns else whole[k] for k in range(count)]
        for view in views:
            queue.parallel_for(WIDTH, increment, view, placement="copy")
        queue.wait()
        launched = perf_counter()
        firsts = [view[0] for view in views[:: max(1, count // READS)]]
        seconds = launched - start + (perf_counter() - launched) * count / len(firsts)
        if set(firsts) != {1}:
            raise AssertionError(f"the views' first elements are {set(firsts)}, not 1")
        expect(whole, 1)
    return seconds


def on_the_device(queue: hm.Queue, count: int, sheet: Sheet) -> float:
    """Submit launches that depend on a slow kernel, so that they pile up."""
    with hm.Buffer(np.zeros(WIDTH, np.float32)) as x, hm.Buffer(np.zeros(1, np.float32)) as state:

        def submit() -> float:
            start = perf_counter()
            for _ in range(count):
                queue.parallel_for(WIDTH, increment, x, placement="copy")
            return perf_counter() - start

        def hold_up(steps: int) -> hm.Event:
            return queue.parallel_for(1, dawdle, x, state, steps, placement="copy")

        free = submit()
        queue.wait()
        steps, taken = 100, 0.0
        while taken < 0.005:
            steps *= 4
            hold_up(steps).wait()
            start = perf_counter()
            hold_up(steps).wait()
            taken = perf_counter() - start
        held = hold_up(int(steps * 2.5 * free / taken))
        seconds = submit()
        if held.done() and count == COUNTS[-1]:
            # The time of a submission that the driver blocked is the slow kernel's, not hetmem's.
            sheet.note("The queue emptied during submission, so its figures are of a free queue.")
        expect(x, 2 * count)
        return free if held.done() else seconds


def behind_an_accessor(queue: hm.Queue, count: int) -> float:
    """Submit launches that an open host accessor holds back, then let them run."""
    with hm.Buffer(np.zeros(WIDTH, np.float32)) as x:
        start = perf_counter()
        with x.access("read_write"):
            for _ in range(count):
                queue.parallel_for(WIDTH, increment, x, placement="copy")
        queue.wait()
        seconds = perf_counter() - start
        expect(x, count)
    return seconds
