"""Targets for functions of whole arrays: `hetmem.ops`, `hm.vectorize` and `hm.pinned_arrays`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import hetmem as hm
from hetmem import ops as hm_ops
from hetmem._bench import arrays, kernels
from hetmem._bench.case import Arena
from hetmem._bench.scenarios.everyday import Loop
from hetmem._bench.scenarios.peers import cupy_on, round_trip, torch_on
from hetmem._bench.timing import SETTLING_RUNS, Rival, writing
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import GiB, MiB, Sheet, ratio

ITEMS, CALLS = 1024, 1000


@hm.vectorize
def affine(x):
    return 2 * x + 1


@hm.kernel
def total(i, x, s):
    s[0] += x[i]


def giving(call: Callable[[], Any], read: Callable, expected: Any, **parts: Any) -> Rival:
    """A rival that returns a new result. The last is dropped before the clock starts."""
    results: list[Any] = []

    def check() -> str | None:
        found = read(results[-1])
        right = np.size(found) == np.size(expected) and np.allclose(found, expected, 1e-4, 0)
        return None if right else "the result differs from NumPy's"

    def run() -> None:
        results.append(call())

    return Rival(run=run, poison=results.clear, reset=results.clear, check=check, **parts)


def ops(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """On data that is in device memory already, beside CuPy; on a CPU, beside NumPy."""
    acc, on_gpu = arena.acc, arena.acc.type == "discrete_gpu"
    for size in options.sizes or [256 * MiB]:
        x = arena.values(size)
        matrix = x.reshape(-1, min(1 << x.size.bit_length() // 2, x.size & -x.size))
        cases = {
            "sum": (0.9, "sum", [x], {}),
            "max": (0.9, "max", [x], {}),
            "argmax": (0.9, "argmax", [x], {}),
            "dot": (0.9, "dot", [x, x[::-1].copy()], {}),
            "+= kernel": (0.9, "sum", [x], {}),
            "cumsum": (0.7, "cumsum", [x], {}),
            "bincount": (0.7, "bincount", [(x * 256).astype(np.int32)], {}),
            "sum of each column": (0.7, "sum", [matrix], {"axis": 0}),
            "sum of each row": (0.7, "sum", [matrix], {"axis": 1}),
        }
        for case, (share, name, inputs, named) in cases.items():
            exact = getattr(np, name)(
                *(a if a.dtype.kind == "i" else np.float64(a) for a in inputs), **named
            )
            ours = by_kernel if case == "+= kernel" else partial(getattr(hm_ops, name), **named)
            makers = {
                "hetmem": partial(on_buffers, acc, ours, inputs, exact),
                "CuPy": partial(with_cupy, acc, name, inputs, named, exact),
                "NumPy": partial(with_numpy, name, inputs, named),
            }
            label = f"{case}, {size_text(size)}"
            times = sheet.contest(label, makers, options.effort)
            speed = ratio(times["CuPy"], times["hetmem"])
            sheet.judge(f"CuPy / hetmem, {label}", speed, ">=", share, applies=on_gpu)
            sheet.state(f"NumPy / hetmem, {label}", ratio(times["NumPy"], times["hetmem"]))
    sheet.lines.sort(key=lambda line: line.label.split(",")[0])


def by_kernel(x: hm.Buffer, queue: hm.Queue) -> hm.Buffer:
    s = hm.Buffer(shape=1, dtype=x.dtype, fill=0)
    queue.parallel_for(x.shape, total, x, s)
    return s


def on_buffers(acc: hm.Accelerator, function, inputs, expected, stack: ExitStack) -> Rival:
    queue, buffers = acc.queue, []
    for array in inputs:
        buffers.append(stack.enter_context(hm.Buffer(shape=array.shape, dtype=array.dtype)))
        queue.copy(array, buffers[-1])
        if acc.type == "discrete_gpu":
            queue.parallel_for(array.shape, kernels.rewrite, buffers[-1], placement="copy")

    def call() -> hm.Buffer:
        result = function(*buffers, queue=queue)
        queue.wait()
        return result

    return giving(call, np.array, expected, warm_ups=4, starts_alone=True)


def with_cupy(acc: hm.Accelerator, name, inputs, named, expected, _) -> Rival:
    cp = cupy_on(acc)
    function, there = getattr(cp, name), [cp.asarray(array) for array in inputs]

    def call() -> Any:
        result = function(*there, **named)
        cp.cuda.runtime.deviceSynchronize()
        return result

    return giving(call, cp.asnumpy, expected, warm_ups=4)


def with_numpy(name, inputs, named, _) -> Rival:
    """It is checked against itself, since its running sums of float32 stop growing at 2**24."""
    call = partial(getattr(np, name), *inputs, **named)
    return giving(call, np.asarray, call(), starts_alone=True, spins_long=name == "dot")


def vectorize(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """y = f(x) from an ordinary array to a new one, and a call on small buffers."""
    acc, on_gpu = arena.acc, arena.acc.type == "discrete_gpu"
    names = ["hetmem", "numpy", "cupy", "torch", "torch_streams", "limit"]
    for size in sorted(options.sizes or (16 * MiB, 64 * MiB, 256 * MiB, GiB)):
        trip = partial(to_a_new_array, arena=arena, size=size)
        times = sheet.race(size_text(size), trip, names, options.effort)

        def judge(
            label: str, figure: float | None, relation: str, target: float, size=size
        ) -> None:
            sheet.judge(f"{label}, {size_text(size)}", figure, relation, target, applies=on_gpu)

        for peer, lead in (("cupy", 3), ("torch", 3), ("torch_streams", 1)):
            judge(f"{peer} / hetmem", ratio(times[peer], times["hetmem"]), ">=", lead)
        sheet.state(f"numpy / hetmem, {size_text(size)}", ratio(times["numpy"], times["hetmem"]))
        if size == 256 * MiB:
            judge("hetmem / limit", ratio(times["hetmem"], times["limit"]), "<=", 1.25)
    sheet.lines.sort(key=lambda line: line.label.split(",")[0])
    sheet.note("The pipeline and the limit write to an output that they keep; the rest make one.")

    for case in ("new results", "out="):
        makers = {
            n: partial(small_calls, acc, n, case == "out=") for n in ("hetmem", "cupy", "launch")
        }
        times = sheet.contest(f"{CALLS} calls, {case}", makers, options.effort, CALLS)
        slower = ratio(times["hetmem"], times["cupy"])
        sheet.judge(f"hetmem / ElementwiseKernel, {case}", slower, "<=", 1.5)
        sheet.state(f"hetmem / a plain launch, {case}", ratio(times["hetmem"], times["launch"]))


def to_a_new_array(stack: ExitStack, arena: Arena, size: int) -> Callable[[str], Rival]:
    acc, problem = arena.acc, arena.problem(WORKLOADS["touch_once"], size)
    x, kept = problem.inputs[0], round_trip(stack, arena, size)

    def with_cupy() -> Callable[[], Any]:
        cp = cupy_on(acc)
        function = cp.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x + 1", "affine")
        return lambda: function(cp.asarray(x)).get()

    def with_torch() -> Callable[[], Any]:
        torch, device = torch_on(acc)
        one = torch.ones((), device=device)
        return lambda: torch.add(one, torch.from_numpy(x).to(device), alpha=2).cpu().numpy()

    calls = {
        "hetmem": lambda: partial(affine, x, queue=acc.queue),
        "numpy": lambda: partial(affine.__wrapped__, x),
        "cupy": with_cupy,
        "torch": with_torch,
    }

    def rival(name: str) -> Rival:
        if name not in calls:
            return kept(name)
        warm_ups = SETTLING_RUNS if name == "hetmem" else 1
        made = giving(calls[name](), np.asarray, problem.expected, warm_ups=warm_ups)
        return replace(made, starts_alone=True)

    return rival


def small_calls(acc: hm.Accelerator, name: str, keeps: bool, stack: ExitStack) -> Rival:
    """A `launch` is `parallel_for` on the same buffers: the least that a call could cost."""
    loop, queue, start = Loop(stack, acc, name, CALLS), acc.queue, np.ones(ITEMS, np.float32)
    x, y = loop.resident(start), loop.resident(start, 2 * start + 1)
    if name == "launch":
        return loop.rival(lambda _: queue.parallel_for(ITEMS, kernels.affine, x, y))
    if loop.cupy:
        function = loop.cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x + 1", "affine")
        return loop.rival(lambda t: function(x, y) if keeps or t == CALLS - 1 else function(x))
    return loop.rival(lambda t: affine(x, out=y if keeps or t == CALLS - 1 else None, queue=queue))


def pinned_arrays(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """The round trip of an unchanged program, inside the block and outside it."""
    acc = arena.acc

    def trip(stack: ExitStack, size: int) -> Callable[[str], Rival]:
        peers, problem = (
            round_trip(stack, arena, size),
            arena.problem(WORKLOADS["touch_once"], size),
        )

        def rival(name: str) -> Rival:
            if name != "pinned_arrays":
                return peers(name)
            with hm.pinned_arrays(acc):
                x = np.ones(size // 4, np.float32)
                y = np.empty_like(x)
            arrays.copy(problem.inputs[0], x)
            run = partial(acc.queue.parallel_for, x.shape, kernels.affine, x, y)
            return writing(run, y, problem.expected, warm_ups=SETTLING_RUNS, starts_alone=True)

        return rival

    for size in sorted(options.sizes or (16 * MiB, 64 * MiB, 256 * MiB, GiB)):
        label, names = size_text(size), ["pinned_arrays", "auto", "limit"]
        inside, outside, limit = sheet.race(
            label, partial(trip, size=size), names, options.effort
        ).values()
        on_gpu = acc.type == "discrete_gpu"
        sheet.judge(f"inside / limit, {label}", ratio(inside, limit), "<=", 1.1, applies=on_gpu)
        sheet.state(f"outside / inside, {label}", ratio(outside, inside))
