"""Rules for queues and events, and for the end of a process that has used them."""

from __future__ import annotations

import asyncio
import subprocess
import sys

import numpy as np

import hetmem as hm
from hetmem.testing._kernels import affine
from hetmem.testing._rule import equal, raises, rule, same
from hetmem.testing._subject import Subject, in_threads, noise

# The alarm ends a child that hangs, which nobody else could do once its parent is killed.
_CARELESS_PROGRAM = """
import os, signal, sys, warnings
import numpy as np, hetmem as hm
from hetmem.testing._kernels import affine

queue = hm.accelerator(sys.argv[1]).queue
b = hm.Buffer(np.zeros(1 << 16, "f4"))
queue.parallel_for(len(b), affine, b, b, placement="copy").wait()
if hasattr(os, "fork"):
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    if os.fork() == 0:
        signal.alarm(15)
        sys.exit()
    if status := os.wait()[1]:
        sys.exit(f"a forked child that did nothing ended with wait status {status}")
for _ in range(20):
    queue.parallel_for(len(b), affine, b, b, placement="copy")
"""


@rule("queue.data-order")
def data_order(s: Subject) -> None:
    """Work on different queues is ordered by the data that it reads and writes."""
    with hm.Buffer(np.full(96, 3, "f4")) as b:
        x, y, z = b[:32], b[32:64], b[64:]
        queues = [hm.Queue(s.acc) for _ in range(3)]
        s.slow_affine(queues[0], x, y, placement="copy")
        queues[1].parallel_for(32, affine, y, z, placement="copy")
        queues[2].fill(x, 100)
        queues[2].fill(y, 200)
        equal("after y = f(x) slowly, z = f(y), and fills of x and y", b[::32], [100, 200, 15])


@rule("queue.events")
def events(s: Subject) -> None:
    """Work takes effect in the order of its `after` events, and each way of waiting waits."""
    with (
        s.acc.allocate(32, "f4", cpu_access="none") as a,
        hm.Buffer(np.zeros(32, "f4")) as b,
        hm.Buffer(np.zeros(32, "f4")) as unrelated,
    ):
        filled = hm.Queue(s.acc).fill(a, 1)
        part = hm.Queue(s.acc).fill(a[8:16], 2, after=[filled])
        hm.Queue(s.acc).copy(a, b, after=[part]).wait()
        equal("a fill, a partial fill and a copy", b, np.repeat([1, 2, 1, 1], 8))

        slow = s.slow_affine(s.queue, a, b)
        hm.Queue(s.acc).fill(unrelated, 1, after=[slow]).wait()
        same("done() of an event, once work that came after it has ended", slow.done(), True)
        with hm.Queue(s.acc) as queue:
            slow = s.slow_affine(queue, a, b)
        same("done() after its queue's with block", slow.done(), True)

        async def launch() -> None:
            event = s.slow_affine(s.queue, a, b)
            await event
            same("done() after await", event.done(), True)

        asyncio.run(launch())


@rule("queue.in-order")
def in_order(s: Subject) -> None:
    """An in-order queue keeps the order of work on unrelated data. Another queue does not hold
    such work back."""
    with hm.Buffer(np.zeros(32, "f4")) as gate, hm.Buffer(np.zeros(32, "f4")) as b:
        ordered, free = hm.Queue(s.acc, in_order=True), hm.Queue(s.acc)
        with gate.access("write"):
            free.fill(gate, 1)
            free.fill(b, 1).wait()
            ordered.fill(gate, 2)
            second = ordered.fill(b, 2)
            with raises("waiting for in-order work behind held work", hm.AccessError):
                second.wait()
        second.wait()
        equal("both buffers", [gate[0], b[0]], 2)


@rule("queue.copy")
def copy(s: Subject) -> None:
    """A copy between any two sorts of array fills its window in row-major order, and leaves the
    surroundings. Shapes and dtypes must match."""
    data = noise(6 * 40, "f4").reshape(6, 40)
    model = np.zeros((9, 50), "f4")
    model[2:8, 3:43] = data
    with (
        s.acc.allocate((9, 50), "f4", cpu_access="none") as a,
        hm.Buffer(shape=(9, 50), dtype="f4") as b,
    ):
        for name, target in (("an allocation", a), ("a buffer", b)):
            s.queue.fill(target, 0)
            s.queue.copy(data, target[2:8, 3:43])
            s.queue.copy(target, whole := np.ones_like(model))
            equal(f"{name} after a copy into its window", whole, model)
            s.queue.copy(target[2:8, 3:43], back := np.zeros((40, 6), "f4").T)
            equal(f"a copy out of the window of {name}", back, data)
            with raises("a copy into too small a target", ValueError):
                s.queue.copy(data, target[2:7, 3:43])
        s.queue.copy(a[2:8, 3:43], b[:6, :40])
        equal("a buffer after a copy from an allocation", b[:6, :40], data)


@rule("queue.plain-arrays")
def plain_arrays(s: Subject) -> None:
    """A plain array is read afresh by each call, and holds its results on return."""
    x, y = np.zeros(1000, "f4"), np.zeros(1000, "f4")
    for placement in s.placements:
        for seed in (1, 2):
            x[:] = noise(1000, seed=seed)
            s.affine(x, y, placement=placement)
            equal(f"2x + 1 under placement={placement!r}", y, 2 * x + 1)


@rule("queue.overlap")
def overlap(s: Subject) -> None:
    """Overlapping arguments give NumPy's result under every placement, and an output that
    overlaps itself is refused."""
    data = noise(1000, "f4")
    for placement in s.placements:
        s.affine(a := data.copy(), a, placement=placement)
        equal(f"a = 2a + 1 under placement={placement!r}", a, 2 * data + 1)
        if placement != "zero_copy":  # The snapshot is a copy.
            s.affine((a := data.copy())[:-1], a[1:], placement=placement)
            equal(f"a[1:] = 2a[:-1] + 1 under placement={placement!r}", a[1:], 2 * data[:-1] + 1)
    with raises("a launch whose output overlaps itself", ValueError):
        s.affine(data, np.lib.stride_tricks.as_strided(data.copy(), (1000,), (0,)))


@rule("queue.threads")
def threads(s: Subject) -> None:
    """Threads may launch one kernel at once, each with its own arguments."""

    def work(number: int) -> None:
        queue, array = hm.Queue(s.acc), np.full(1000, number, "f4")
        with hm.Buffer(array) as b:
            for _ in range(10):
                queue.parallel_for(1000, affine, b, b, placement="copy")
        equal(f"thread {number}'s array after ten launches", array, 1024 * (number + 1) - 1)

    in_threads(4, work)


@rule("process.exit")
def process_exit(s: Subject) -> None:
    """A program that ends with live buffers and queued work exits quietly with status 0, as does
    a forked child that leaves the driver alone."""
    command = [sys.executable, "-P", "-c", _CARELESS_PROGRAM, s.acc.id]
    ended = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=40, check=False
    )
    same("its exit status and stderr", (ended.returncode, ended.stderr), (0, ""))
