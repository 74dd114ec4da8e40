"""Kernels and helpers that the runtime's tests share."""

import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np

import hetmem as hm

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@hm.kernel
def f(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def increment(i, y):
    y[i] += 1


@hm.kernel
def slow_copy(i, x, y, rounds):
    """y = x, after a delay that no compiler can remove: a xorshift never reaches 0."""
    state = np.uint32(x[0]) | np.uint32(1)
    for _ in range(rounds):
        state ^= state << np.uint32(13)
        state ^= state >> np.uint32(17)
        state ^= state << np.uint32(5)
    if state != 0:
        y[i] = x[i]


@cache
def _rounds_a_second(acc):
    x, y, rounds = np.ones(8, "i4"), np.ones(8, "i4"), 64
    while True:
        acc.queue.parallel_for(8, slow_copy, x, y, np.int32(rounds))
        began = time.perf_counter()
        acc.queue.parallel_for(8, slow_copy, x, y, np.int32(rounds))
        seconds = time.perf_counter() - began
        if seconds > 0.01 and rounds > 64:
            return rounds / seconds
        rounds *= 4


def delay(acc, seconds=0.05):
    """The `rounds` that make `slow_copy` of 8 items take about this long."""
    return np.int32(min(_rounds_a_second(acc) * seconds, 2**31 - 1))


def ints(count=8):
    return np.arange(count, dtype="i4")


def may_refuse(placement):
    """Only zero-copy and streaming may be refused."""
    return suppress(*[hm.UnsupportedError] * (placement in ("zero_copy", "stream")))


@contextmanager
def room(acc, nbytes):
    acc.memory_limit = acc.memory_stats().in_use + nbytes
    try:
        yield
        assert acc.memory_stats().peak <= acc.memory_limit
    finally:
        acc.memory_limit = None


def resident_bytes():
    with open("/proc/self/statm") as figures:
        return int(figures.read().split()[1]) * 4096


def start_program(folder, acc, body, env=None):
    """Start a program in which `acc` and this module's names are defined."""
    path = folder / f"program{len(list(folder.glob('program*')))}.py"
    path.write_text(
        "import sys\nsys.path.insert(0, sys.argv[2])\nimport numpy as np\nimport hetmem as hm\n"
        "from tests.runtime.work import *\nacc = hm.accelerator(sys.argv[1])\n"
        + textwrap.dedent(body)
    )
    root = __file__.rpartition("tests")[0]
    return subprocess.Popen(
        [sys.executable, path, acc.id, root],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=env,
    )


def finish_program(process):
    """What it printed. It must end well, and with nothing on stderr."""
    try:
        out, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return out
