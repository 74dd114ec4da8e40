"""A user's program with six mistakes. It prints what hetmem says of each, on each accelerator.

A comment marks the lines that a report may name.
"""

import json
import sys

import numpy as np

import hetmem as hm


@hm.kernel
def shifted(i, x, y, by):
    y[i] = x[i + by]  # out_of_bounds


@hm.kernel
def reverse(i, x):
    tile = hm.local(8, np.float32)
    tile[i] = x[i]
    x[i] = tile[7 - i]  # missing_barrier


@hm.kernel
def half_waits(i, x):
    if hm.local_id() < 4:
        hm.barrier()  # divergent_barrier
    x[i] = 1


@hm.kernel
def last_wins(i, x):
    x[0] = i  # write_race


@hm.kernel
def doubled(i, x, y):
    y[i] = 2 * x[i]  # uninitialised_read


def zeros():
    return np.zeros(8, "f4")


def out_of_bounds(queue):
    queue.parallel_for(8, shifted, zeros(), zeros(), 1)


def missing_barrier(queue):
    queue.parallel_for(8, reverse, zeros(), group=8)


def divergent_barrier(queue):
    queue.parallel_for(8, half_waits, zeros(), group=8)


def write_race(queue):
    queue.parallel_for(8, last_wins, zeros())


def uninitialised_read(queue):
    with hm.Buffer(shape=8, dtype="f4") as x:
        queue.fill(x[:7], 1)
        queue.parallel_for(8, doubled, x, zeros())


def forgotten_refresh(queue, refresh=False):
    array = zeros()
    x = hm.Buffer(array)
    queue.parallel_for(8, shifted, x, zeros(), 0, placement="copy")
    x.synchronize()
    array[3] = 1
    if refresh:
        x.refresh()
    queue.parallel_for(8, shifted, x, zeros(), 0, placement="copy")  # forgotten_refresh


def no_mistake(queue):
    forgotten_refresh(queue, refresh=True)


def report(mistake, queue):
    try:
        mistake(queue)
    except (hm.KernelError, hm.AccessError) as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    acc = hm.accelerator(sys.argv[1])
    print(json.dumps({name: report(globals()[name], hm.Queue(acc)) for name in sys.argv[2:]}))
