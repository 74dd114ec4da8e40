"""Loops in which something changes at each step, each written with hetmem and with CuPy."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench.arrays import POISON, Array, difference, seeded
from hetmem._bench.case import Arena
from hetmem._bench.kernels import affine
from hetmem._bench.scenarios.peers import cupy_on
from hetmem._bench.timing import Rival

ITEMS, MIB_ITEMS, TABLE_ITEMS = 4096, 1 << 18, 256
_TOLERANCE = 1e-4  # CuPy fuses multiply and add, and some GPUs' square roots are inexact.

Step = Callable[[int], object]


@hm.kernel
def store_row(i: Any, x: Any, rows: Any, t: Any) -> None:
    rows[t, i] = 2 * x[i]


@hm.kernel
def add_on_odd_steps(i: Any, x: Any, t: Any) -> None:
    if t % 2 == 1:
        x[i] += 1


@hm.kernel
def damp(i: Any, x: Any, force: Any) -> None:
    x[i] = 0.5 * x[i] + force


@hm.kernel
def square_root(i: Any, x: Any, y: Any) -> None:
    y[i] = math.sqrt(x[i])


@hm.kernel
def weigh(i: Any, weights: Any, x: Any, y: Any) -> None:
    y[i] = weights[i % TABLE_ITEMS] * x[i]


@hm.kernel
def restore(i: Any, saved: Any, x: Any) -> None:
    x[i] = saved[i]


_CUDA = "".join(
    f'extern "C" __global__ void {name}(long long n, {parameters}) {{\n'
    f"    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;\n    {body};\n}}\n"
    for name, parameters, body in [
        ("affine", "const float *x, float *y", "if (i < n) y[i] = 2 * x[i] + 1"),
        ("store_row", "const float *x, float *y, long long t", "if (i < n) y[t*n + i] = 2 * x[i]"),
        ("add_on_odd_steps", "float *x, long long t", "if (i < n && t % 2 == 1) x[i] += 1"),
        ("damp", "float *x, float force", "if (i < n) x[i] = 0.5f * x[i] + force"),
        ("square_root", "const float *x, float *y", "if (i < n) y[i] = sqrtf(x[i])"),
    ]
)


def _launch(kernel: Any, count: int, *arguments: Any) -> None:
    kernel(((count + 255) // 256,), (256,), (np.int64(count), *arguments))


class Loop:
    """One library's side of a loop: its arrays, and what they must hold after the last step."""

    def __init__(
        self,
        stack: ExitStack,
        acc: hm.Accelerator,
        library: str,
        steps: int,
        tolerance: float = _TOLERANCE,
    ) -> None:
        self.queue, self.steps, self._tolerance = acc.queue, steps, tolerance
        self.cupy: Any = cupy_on(acc) if library == "cupy" else None
        self._stack, self._acc = stack, acc
        self._restores: list[Callable[[], object]] = []
        self._checks: list[Callable[[], str | None]] = []

    def resident(self, start: Array, end: Array | None = None) -> Any:
        """The library's own kind of array in device memory."""
        if self.cupy:
            return self.cupy_array(start, end)
        buffer, saved = (self._stack.enter_context(hm.Buffer(start.copy())) for _ in range(2))
        # A write on the host would move the buffer there, and change where `auto` puts it.
        launch = start.shape, restore, saved, buffer
        self._restores.append(partial(self.queue.parallel_for, *launch, placement="copy"))
        self._expect(lambda: np.array(buffer), end)
        return buffer

    def cupy_array(self, start: Array, end: Array | None = None) -> Any:
        if not self.cupy and self._acc.backend != "cuda":
            raise hm.UnsupportedError("only the cuda backend takes CuPy's arrays")
        cp = cupy_on(self._acc)
        array = cp.asarray(start)
        self._restores += [partial(array.set, start), cp.cuda.runtime.deviceSynchronize]
        self._expect(array.get, end)
        return array

    def output(self, end: Array) -> Array:
        """An ordinary array that the loop must fill."""
        array = _unwritten(end.shape)
        self._restores.append(partial(array.fill, POISON))
        self._expect(lambda: array, end)
        return array

    def raw(self, name: str) -> Any:
        """CuPy's kernel of this name, if this is CuPy's side."""
        return self.cupy and self.cupy.RawKernel(_CUDA, name)

    def rival(self, step: Step) -> Rival:
        wait = self.cupy.cuda.runtime.deviceSynchronize if self.cupy else self.queue.wait
        steps = range(self.steps)

        def run() -> None:
            for t in steps:
                step(t)
            wait()

        def poison() -> None:
            for put_back in self._restores:
                put_back()
            wait()

        def check() -> str | None:
            return next(filter(None, (check() for check in self._checks)), None)

        poison()
        return Rival(run=run, poison=poison, check=check, warm_ups=4)

    def _expect(self, read: Callable[[], Array], end: Array | None) -> None:
        if end is not None:
            self._checks.append(lambda: difference(read(), end, self._tolerance))


def _unwritten(shape: Any = ITEMS) -> Array:
    return np.full(shape, POISON, np.float32)


def _values(count: int = ITEMS) -> Array:
    return seeded(4 * count)


def step_subscript(loop: Loop) -> Rival:
    queue, values, shape = loop.queue, _values(), (loop.steps, ITEMS)
    x = loop.resident(values)
    rows = loop.resident(_unwritten(shape), np.broadcast_to(2 * values, shape))
    if kernel := loop.raw("store_row"):
        return loop.rival(lambda t: _launch(kernel, ITEMS, x, rows, np.int64(t)))
    return loop.rival(lambda t: queue.parallel_for(ITEMS, store_row, x, rows, t, placement="copy"))


def step_condition(loop: Loop) -> Rival:
    queue, values = loop.queue, np.arange(ITEMS, dtype=np.float32)
    x = loop.resident(values, values + loop.steps // 2)
    if kernel := loop.raw("add_on_odd_steps"):
        return loop.rival(lambda t: _launch(kernel, ITEMS, x, np.int64(t)))
    return loop.rival(lambda t: queue.parallel_for(ITEMS, add_on_odd_steps, x, t, placement="copy"))


def row_view(loop: Loop) -> Rival:
    queue, values, shape = loop.queue, _values(), (loop.steps, ITEMS)
    x = loop.resident(values)
    rows = loop.resident(_unwritten(shape), np.broadcast_to(2 * values + 1, shape))
    if kernel := loop.raw("affine"):
        return loop.rival(lambda t: _launch(kernel, ITEMS, x, rows[t]))
    return loop.rival(lambda t: queue.parallel_for(ITEMS, affine, x, rows[t], placement="copy"))


def new_float(loop: Loop) -> Rival:
    queue, end = loop.queue, _values()
    for t in range(loop.steps):
        end = 0.5 * end + 0.1 * t
    x = loop.resident(_values(), end)
    if kernel := loop.raw("damp"):
        return loop.rival(lambda t: _launch(kernel, ITEMS, x, np.float32(0.1 * t)))
    return loop.rival(lambda t: queue.parallel_for(ITEMS, damp, x, 0.1 * t, placement="copy"))


def new_extent(loop: Loop, shrinks: bool = True) -> Rival:
    queue, values, kernel = loop.queue, _values(), loop.raw("affine")
    x, y = loop.resident(values), loop.resident(_unwritten(), 2 * values + 1)
    if kernel and shrinks:
        return loop.rival(lambda t: _launch(kernel, ITEMS - t, x, y))
    if kernel:
        return loop.rival(lambda _: _launch(kernel, ITEMS, x, y))
    if shrinks:
        return loop.rival(lambda t: queue.parallel_for(ITEMS - t, affine, x, y, placement="copy"))
    return loop.rival(lambda _: queue.parallel_for(ITEMS, affine, x, y, placement="copy"))


def temporary(loop: Loop) -> Rival:
    queue, cp, end = loop.queue, loop.cupy, _values()
    for _ in range(loop.steps):
        end = np.sqrt(2 * end + 1)
    x, first, second = loop.resident(_values(), end), loop.raw("affine"), loop.raw("square_root")

    def with_cupy(_: int) -> None:
        between = cp.empty(ITEMS, "float32")
        _launch(first, ITEMS, x, between)
        _launch(second, ITEMS, between, x)

    def with_hetmem(_: int) -> None:
        with hm.Buffer(shape=ITEMS, dtype="float32") as between:
            queue.parallel_for(ITEMS, affine, x, between)
            queue.parallel_for(ITEMS, square_root, between, x)

    return loop.rival(with_cupy if cp else with_hetmem)


def element_read(loop: Loop) -> Rival:
    queue, values, kernel = loop.queue, _values(), loop.raw("square_root")
    x, y = loop.resident(values), loop.resident(_unwritten(), np.sqrt(values))
    seen = loop.output(np.full(loop.steps, np.sqrt(values[0])))

    def with_cupy(t: int) -> None:
        _launch(kernel, ITEMS, x, y)
        seen[t] = y[0].item()

    def with_hetmem(t: int) -> None:
        queue.parallel_for(ITEMS, square_root, x, y, placement="copy")
        seen[t] = y[0]

    return loop.rival(with_cupy if kernel else with_hetmem)


def fill(loop: Loop) -> Rival:
    queue, kernel = loop.queue, loop.raw("square_root")
    x, y = (loop.resident(_unwritten(), np.full(ITEMS, end, np.float32)) for end in (9, 3))

    def with_cupy(_: int) -> None:
        x.fill(9)
        _launch(kernel, ITEMS, x, y)

    def with_hetmem(_: int) -> None:
        queue.fill(x, 9)
        queue.parallel_for(ITEMS, square_root, x, y, placement="copy")

    return loop.rival(with_cupy if kernel else with_hetmem)


def cupy_arrays(loop: Loop) -> Rival:
    queue, values, kernel = loop.queue, _values(), loop.raw("square_root")
    x, y = loop.cupy_array(values), loop.cupy_array(_unwritten(), np.sqrt(values))
    if not kernel:  # A launch on another library's arrays has ended when the call returns.
        return loop.rival(lambda _: queue.parallel_for(ITEMS, square_root, x, y))
    wait = loop.cupy.cuda.runtime.deviceSynchronize

    def with_cupy(_: int) -> None:
        _launch(kernel, ITEMS, x, y)
        wait()

    return loop.rival(with_cupy)


def new_length(shortest: int, loop: Loop) -> Rival:
    """Each call is one element longer. At 1.5 times the first length, the lengths start again."""
    queue, cp, longest = loop.queue, loop.cupy, shortest + shortest // 2
    x, y = _values(longest), _unwritten(longest)
    lengths: Iterator[int] = itertools.cycle(range(shortest, longest))
    kernel = loop.raw("affine")
    written: list[int] = []

    def with_cupy(_: int) -> None:
        written.append(n := next(lengths))
        there = cp.asarray(x[:n])
        _launch(kernel, n, there, there)
        there.get(out=y[:n])

    def with_hetmem(_: int) -> None:
        written.append(n := next(lengths))
        queue.parallel_for(n, affine, x[:n], y[:n])

    def poison() -> None:
        y.fill(POISON)
        written.clear()

    def check() -> str | None:
        expected = 2 * x + 1
        expected[max(written, default=longest) :] = POISON
        return difference(y, expected)

    rival = loop.rival(with_cupy if cp else with_hetmem)
    return replace(rival, poison=poison, check=check, starts_alone=shortest >= MIB_ITEMS)


def resident_table(loop: Loop) -> Rival:
    queue, cp, x = loop.queue, loop.cupy, _values(MIB_ITEMS)
    table = np.linspace(1, 2, TABLE_ITEMS, dtype=np.float32)
    tiled = np.tile(table, MIB_ITEMS // TABLE_ITEMS)
    y, weights = loop.output(tiled * x), loop.resident(tiled if cp else table)
    if cp:
        rival = loop.rival(lambda _: (cp.asarray(x) * weights).get(out=y))
    else:
        rival = loop.rival(lambda _: queue.parallel_for(MIB_ITEMS, weigh, weights, x, y))
    return replace(rival, starts_alone=True)


LOOPS: dict[str, tuple[Callable[[Loop], Rival], int]] = {
    "step_subscript": (step_subscript, 200),
    "temporary": (temporary, 200),
    "element_read": (element_read, 200),
    "new_length_16KiB": (partial(new_length, ITEMS), 50),
    "new_length_1MiB": (partial(new_length, MIB_ITEMS), 50),
    "fill": (fill, 200),
    "cupy_arrays": (cupy_arrays, 200),
    "row_view": (row_view, 200),
    "new_float": (new_float, 200),
    "resident_table": (resident_table, 20),
    "step_condition": (step_condition, 200),
    "new_extent": (new_extent, 200),
    "exact_repeat": (partial(new_extent, shrinks=False), 200),
}
"""Each loop, and how many of its steps make one sample."""


def prepare(stack: ExitStack, arena: Arena, loop: str) -> Callable[[str], Rival]:
    program, steps = LOOPS[loop]
    return lambda library: program(Loop(stack, arena.acc, library, steps))
