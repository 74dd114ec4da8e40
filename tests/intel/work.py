"""Kernels for the simulated GPUs, and what a launch of one comes to."""

import mmap

import numpy as np

import hetmem as hm


@hm.kernel
def affine(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def accumulate(i, x, sums):
    hm.atomic_add(sums, i, x[i])


def pages(count):
    """Ordinary memory that starts on a page, as float32."""
    return np.frombuffer(mmap.mmap(-1, count * mmap.PAGESIZE, access=mmap.ACCESS_COPY), "f4")


def traced(acc, kernel, *arrays, **options):
    with hm.trace() as trace:
        acc.queue.parallel_for(len(arrays[0]), kernel, *arrays, **options).wait()
    return trace


def placed(acc, kernel, *arrays, **options):
    return [decision.placement for decision in traced(acc, kernel, *arrays, **options).decisions]
