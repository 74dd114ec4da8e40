"""The parts of the memory model: transfers, allocation, alignment, a kernel's spaces, a launch."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench import arrays, kernels
from hetmem._bench.case import Arena, Placement
from hetmem._bench.timing import Rival, writing
from hetmem._bench.workloads import WORKLOADS

Rivals = Callable[[str], Rival]

LAUNCHES = 50
"""How many tiny launches make one sample."""
TAPS, GROUP = 32, 128
WINDOW = GROUP + TAPS
_ITEMS, _PAGE = 1024, 4096


def transfer(stack: ExitStack, arena: Arena, kind: Any, data: str, size: int) -> Rivals:
    queue, expected = arena.acc.queue, arena.values(size)

    def direction(name: str) -> Rival:
        here = arena.like(expected, name, pinned=data == "pinned")
        there = stack.enter_context(arena.acc.allocate(expected.shape, expected.dtype, kind))
        arrays.copy(expected, here)
        queue.copy(here, there).wait()
        source, target = (here, there) if name == "upload" else (there, here)

        def reset() -> None:
            """Shared memory lives where it was last used, so the device uses it last."""
            queue.parallel_for(there.shape, kernels.rewrite, there).wait()

        def poison() -> None:
            queue.fill(target, arrays.POISON).wait()
            reset()

        def check() -> str | None:
            arrived = np.empty_like(expected)
            queue.copy(target, arrived).wait()
            return arrays.difference(arrived, expected)

        return Rival(lambda: queue.copy(source, target).wait(), poison, check, reset)

    return direction


def allocation(stack: ExitStack, arena: Arena, kind: Any, size: int) -> Rivals:
    acc, held = arena.acc, list[hm.Allocation]()

    def allocate() -> None:
        held.append(acc.allocate(size, np.uint8, kind))

    def free() -> None:
        while held:
            held.pop().free()

    def reset(source: str) -> None:
        free()
        if source == "pool":
            acc.allocate(size, np.uint8, kind).free()
        else:
            acc.trim()

    def check() -> str | None:
        sent, back = np.arange(size).astype(np.uint8), np.zeros(size, np.uint8)
        acc.queue.copy(sent, held[-1]).wait()
        acc.queue.copy(held[-1], back).wait()
        return arrays.difference(back, sent)

    stack.callback(free)
    return lambda name: Rival(allocate, partial(reset, name), check, partial(reset, name))


def _copy_at(offset: int, source: arrays.Array) -> arrays.Array:
    block = np.empty(source.nbytes + 2 * _PAGE, np.uint8)
    start = -block.ctypes.data % _PAGE + offset
    array = block[start : start + source.nbytes].view(source.dtype)
    arrays.copy(source, array)
    return array


def alignment(stack: ExitStack, arena: Arena, placement: Placement, size: int) -> Rivals:
    trip = arena.problem(WORKLOADS["touch_once"], size)
    queue = arena.acc.queue

    def pointer(name: str) -> Rival:
        x, y = (_copy_at(0 if name == "aligned" else 4, trip.inputs[0]) for _ in range(2))
        run = partial(queue.parallel_for, x.shape, kernels.affine, x, y, placement=placement)
        return writing(run, y, trip.expected)

    return pointer


@hm.kernel
def direct(i: Any, x: Any, taps: Any, y: Any) -> None:
    total = np.float32(0)
    for k in range(TAPS):
        total += taps[k] * x[i + k]
    y[i] = total


@hm.kernel
def tiled(i: Any, x: Any, taps: Any, y: Any) -> None:
    window = hm.local(WINDOW, np.float32)
    me = hm.local_id()
    window[me] = x[i]
    if me < TAPS:
        window[me + GROUP] = x[i + GROUP]
    hm.barrier()
    total = np.float32(0)
    for k in range(TAPS):
        total += taps[k] * window[me + k]
    y[i] = total


def spaces(stack: ExitStack, arena: Arena, size: int) -> Rivals:
    queue, count = arena.acc.queue, size // 4
    signal, weights = arrays.seeded(size + 4 * TAPS), np.linspace(0, 1, TAPS, dtype=np.float32)
    expected = np.empty(count, np.float32)

    def correlate(part: slice) -> None:
        expected[part] = np.correlate(signal[part.start : part.stop + TAPS - 1], weights)

    arrays.in_blocks(expected, correlate)
    x, in_global = (stack.enter_context(hm.Buffer(array)) for array in (signal, weights))
    y = stack.enter_context(hm.Buffer(shape=count, dtype=np.float32))

    def check() -> str | None:
        return arrays.difference(np.asarray(y), expected, TAPS * TAPS * 2.0**-23)

    def space(name: str) -> Rival:
        kernel = tiled if name == "local" else direct
        taps = hm.Constant(weights) if name == "constant" else in_global

        def run() -> None:
            queue.parallel_for(count, kernel, x, taps, y, group=GROUP, placement="copy").wait()

        def poison() -> None:
            queue.parallel_for(count, kernels.assign, y, arrays.POISON, placement="copy").wait()

        return Rival(run, poison, check, warm_ups=3)

    return space


@hm.kernel
def count(i: Any, x: Any) -> None:
    x[i] += 1


def launch(stack: ExitStack, arena: Arena) -> Rivals:
    queue, expected = arena.acc.queue, np.full(_ITEMS, LAUNCHES, np.int32)

    def pattern(name: str) -> Rival:
        array = np.zeros(_ITEMS, np.int32)
        x = array if name == "ndarrays" else stack.enter_context(hm.Buffer(array))
        placement: Any = "auto" if name == "ndarrays" else "copy"

        def run() -> None:
            for _ in range(LAUNCHES):
                event = queue.parallel_for(_ITEMS, count, x, placement=placement)
                if name == "waited":
                    event.wait()
            queue.wait()

        def reset() -> None:
            queue.parallel_for(_ITEMS, kernels.assign, x, 0, placement=placement).wait()

        return Rival(run, reset, lambda: arrays.difference(np.array(x), expected), reset)

    return pattern
