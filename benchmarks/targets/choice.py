"""Targets for the default queue: its choice of processor, and its splits."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf, prod
from time import perf_counter

import numpy as np

import hetmem as hm
from hetmem._api.hardware import one_for_each_device, selected
from hetmem._bench import arrays
from hetmem._bench.case import Arena
from hetmem._bench.scenarios.peers import cupy_on
from hetmem._bench.timing import Contest, Rival
from hetmem._units import size_text

from .held_out import HELD_OUT
from .problems import PROBLEMS, Problem
from .sheet import GiB, KiB, MiB, Sheet, ratio
from .textbook import with_numba

TIE, LEVEL = 15e-6, 1.35
PEERS = ("NumPy", "Numba", "CuPy")
_numba = cache(lambda kernel, rank, count: with_numba(kernel, (0,) * rank, count).func)


def settle(run: Callable[[], object]) -> list[float]:
    """The times of a program's first calls: 150 or more, for 0.2 s or more, within 1.5 s."""
    times, began = [], perf_counter()
    while len(times) < 4 or perf_counter() - began < (0.2 if len(times) >= 150 else 1.5):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return times


def rival(run, out, expected, exactly: bool, **parts) -> Rival:
    """A peer may fuse multiplications, and so get another count for a point on an edge."""

    def check() -> str | None:
        if out.dtype.kind == "f" or exactly:
            return arrays.mismatch("out", out, expected, "the first accelerator")
        wrong = sum(arrays.in_blocks(out, lambda part: int((out[part] != expected[part]).sum())))
        return f"{wrong} elements differ" if wrong > out.size // 500 else None

    poison = partial(arrays.fill, out, -1)
    return Rival(run=run, poison=poison, check=check, starts_alone=True, **parts)


def with_cupy(acc, problem: Problem, extent, inputs, out) -> Callable[[], object]:
    cp, names = cupy_on(acc), list(inspect.signature(problem.kernel.__wrapped__).parameters)[1:]
    declared = [f"raw {a.dtype} {name}" for a, name in zip([*inputs, out], names, strict=True)]
    function = cp.ElementwiseKernel(", ".join(declared[:-1]), declared[-1], problem.cuda, "peer")
    flat = [array.reshape(-1) for array in inputs]
    result, target = cp.empty(out.size, out.dtype), out.reshape(-1)
    return lambda: function(*map(cp.asarray, flat), result, size=prod(extent)).get(out=target)


def cell(acc, problem: Problem, singles, size: int, effort: float, skip: dict) -> tuple:
    """The timings, and the default queue's first calls and last choice."""
    extent, inputs, out = problem.pose(size)
    expected, firsts = np.empty_like(out), []
    queues = {"default": hm.default_queue(), **{each.id: each.queue for each in singles}}
    singles[0].queue.parallel_for(extent, problem.kernel, *inputs, expected)
    arrays.fill(out, 0)

    def make(name: str) -> Rival:
        if name in queues:
            run = partial(queues[name].parallel_for, extent, problem.kernel, *inputs, out)
            firsts.extend(settle(run) if name == "default" else ())
            return rival(
                run,
                out,
                expected,
                True,
                warm_ups=1 if name == "default" else 32,
                may_drop=name != "default",
            )
        if name == "Numba":
            run = partial(
                _numba(problem.kernel, len(extent), len(inputs) + 1), extent, *inputs, out
            )
        elif name == "CuPy":
            run = with_cupy(acc, problem, extent, inputs, out)
        else:
            run = partial(problem.numpy, *inputs, out)
        return rival(run, out, expected, False, spins_long=name == "Numba", may_drop=True)

    timings = Contest(lambda _: make).once([*queues, *PEERS], 0.3 * effort, (), skip)
    return timings, firsts, where(queues["default"], extent, problem.kernel, *inputs, out)


def where(queue, *launch) -> str:
    with hm.trace() as seen:
        queue.parallel_for(*launch)
    return " + ".join(dict.fromkeys(decision.accelerator for decision in seen.decisions))


def behind(ours: float | None, others: Sequence[float | None]) -> float | None:
    best = min(filter(None, others), default=None)
    return 1.0 if ours and best and 0 < ours - best < TIE else ratio(ours, best)


def grid_of(problems: Sequence[Problem], arena: Arena, options: Namespace, sheet: Sheet) -> None:
    singles, cells = one_for_each_device(selected())[0], {}
    sizes = sorted(options.sizes or (4 * KiB, 64 * KiB, MiB, 16 * MiB, 256 * MiB, GiB))
    for problem in problems:
        skip: dict[str, str] = {}
        for size in sizes:
            label = f"{problem.kernel.__name__}, {size_text(size)}"
            timings, firsts, chosen = cell(arena.acc, problem, singles, size, options.effort, skip)
            times = sheet.record(label, timings)
            ours, best = times["default"], min(filter(None, times.values()))
            cells[label] = (
                behind(ours, [times[name] for name in PEERS]),
                behind(ours, [times[each.id] for each in singles]),
                ratio(sum(firsts[1:32]) / len(firsts[1:32]), ours) if firsts else None,
            )
            print(f"{'':32}on {chosen}; " + ", ".join(f"{x or 0:.2f}x" for x in cells[label]))
            kept = "default", min(PEERS, key=lambda name: times[name] or inf)
            for name, seconds in times.items():
                if name not in kept and seconds and seconds > max(8 * best, 0.02):
                    skip[name] = "at a smaller size it took over 20 ms, and 8 times the best"
            options.save()
    to_peers, to_singles, learning = (
        {label: figures[k] for label, figures in cells.items() if figures[k]} for k in range(3)
    )
    on_gpu = arena.acc.type == "discrete_gpu"
    for label in sorted(to_peers, key=to_peers.get, reverse=True):
        if label == max(to_peers, key=to_peers.get) or to_peers[label] > 1.25:
            sheet.judge(
                f"default / best peer, {label}", to_peers[label], "<=", 1.25, applies=on_gpu
            )
    sheet.state("default / best peer, geometric mean", _mean(to_peers.values()))
    close = 100 * sum(figure <= 1.1 for figure in to_singles.values()) / len(cells)
    sheet.judge("cells within 10% of the best accelerator", close, ">=", 90, "%")
    sheet.state("default / best accelerator, worst", max(to_singles.values()))
    sheet.state("calls 2 to 32 / later calls, geometric mean", _mean(learning.values()))
    sheet.note("Each row ends with the time over the best peer's and the best accelerator's,")
    sheet.note("and that of calls 2 to 32 over the later ones'. Under 15 us apart is a tie.")


def _mean(figures) -> float:
    return float(np.exp(np.log(list(figures)).mean()))


def default_queue(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """The textbook kernels and y = 2x + 1 on ordinary arrays. A size is that of all the arrays."""
    grid_of(PROBLEMS, arena, options, sheet)


def held_out(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """The same, for kernels that were written once the choice was tuned. Tune nothing to them."""
    grid_of(HELD_OUT, arena, options, sheet)


def split(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """On pinned arrays: the default queue, beside the GPU alone and the host's cores alone."""
    singles, gains = one_for_each_device(selected())[0], {}
    queues = {"default": hm.default_queue(), **{each.id: each.queue for each in singles}}
    chosen = [p for p in PROBLEMS if p.kernel.__name__ in ("black_scholes", "k_means", "affine")]
    for problem in chosen if len(singles) > 1 else ():
        for size in options.sizes or (64 * MiB, 256 * MiB, GiB):
            extent, ordinary, expected = problem.pose(size)
            *inputs, out = (hm.empty_like(a, on=arena.acc) for a in (*ordinary, expected))
            for source, target in zip(ordinary, inputs, strict=True):
                arrays.copy(source, target)
            singles[0].queue.parallel_for(extent, problem.kernel, *ordinary, expected)
            launch, makers = (extent, problem.kernel, *inputs, out), {}
            for name, queue in reversed(queues.items()):
                settle(run := partial(queue.parallel_for, *launch))
                makers[name] = lambda _, run=run, ends=(out, expected): rival(run, *ends, True)
            label = f"{problem.kernel.__name__}, {size_text(size)}"
            *alone, ours = sheet.contest(label, makers, options.effort).values()
            apart = max(alone) / min(alone)
            gains[f"{label}, on {where(queues['default'], *launch)}"] = apart, min(alone) / ours
    level = {label: gain for label, (apart, gain) in gains.items() if apart <= LEVEL}
    for label, (apart, gain) in gains.items():
        sheet.state(f"slower alone / faster alone, {label}", apart)
        sheet.state(f"faster alone / default, {label}", gain)
    sheet.judge("the best gain where they are level", max(level.values(), default=None), ">=", 1.3)
    sheet.note(f"They are level if within {LEVEL}x. Where memory bounds both, less is gained.")
