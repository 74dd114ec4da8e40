"""Targets for hetmem's own overhead: launches, everyday loops, a solver, and many live objects."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter

import numpy as np

import hetmem as hm
from hetmem._bench.case import Arena
from hetmem._bench.scenarios import cg as solver
from hetmem._bench.scenarios.everyday import LOOPS, Loop, prepare
from hetmem._bench.scenarios.parts import count as increment
from hetmem._bench.timing import Rival

from .sheet import Sheet, print_row, ratio, shown

ITEMS, LAUNCHES = 1024, 1000
PATTERNS = {"same": "x -> y again and again", "ping-pong": "x -> y, y -> x"}

CUDA = """
extern "C" __global__ void advance(const float *x, float *y, float a) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] + a;
}
"""
BOUND_BY_TRANSFER = ("new_length_1MiB", "resident_table")
WITHOUT_TARGET = ("step_condition", "new_extent", "exact_repeat")
BOUND_BY_OVERHEAD = [loop for loop in LOOPS if loop not in BOUND_BY_TRANSFER + WITHOUT_TARGET]
NEAR_REPEATS = ("row_view", "new_extent", "step_subscript", "step_condition")
COUNTS = (1_000, 10_000)
WIDTH, READS = 16, 200
FLAT = 1.5
"""A cost that grew with the count would be 10 times as high."""


@hm.kernel
def advance(i, x, y, a):
    y[i] = x[i] + a


def launch(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """What a repeated launch on resident buffers costs, beside a CuPy RawKernel launch."""
    for pattern, meaning in PATTERNS.items():
        makers = {n: partial(launches, arena.acc, n, pattern != "same") for n in ("hetmem", "cupy")}
        times = sheet.contest(f"{LAUNCHES} launches, {pattern}", makers, options.effort, LAUNCHES)
        sheet.judge(f"hetmem / CuPy, {meaning}", ratio(*times.values()), "<=", 2)
    sheet.note(f"Each time is that of {LAUNCHES} launches and one wait, divided by {LAUNCHES}.")


def launches(acc: hm.Accelerator, library: str, swap: bool, stack) -> Rival:
    loop, zeros = Loop(stack, acc, library, 1, tolerance=0), np.zeros(ITEMS, np.float32)
    x, y = loop.resident(zeros), loop.resident(zeros, zeros + (LAUNCHES - 1 if swap else 1))
    u, v = (y, x) if swap else (x, y)
    queue, extent, kernel = acc.queue, (ITEMS,), loop.cupy and loop.cupy.RawKernel(CUDA, "advance")
    grid, block, one = (ITEMS // 256,), (256,), np.float32(1)

    def with_hetmem(_: int) -> None:
        for _ in range(LAUNCHES // 2):
            queue.parallel_for(extent, advance, x, y, 1.0)
            queue.parallel_for(extent, advance, u, v, 1.0)

    def with_cupy(_: int) -> None:
        for _ in range(LAUNCHES // 2):
            kernel(grid, block, (x, y, one))
            kernel(grid, block, (u, v, one))

    rival = loop.rival(with_cupy if loop.cupy else with_hetmem)
    return replace(rival, reset=rival.poison)


def everyday(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Loops in which something changes at each step, beside CuPy and beside an exact repeat."""
    backend, budget, ratios = arena.acc.backend, 0.4 * options.effort, {}
    for loop, (_, count) in LOOPS.items():
        libraries = ("hetmem", "cupy") if backend == "cuda" else ("hetmem",)
        scenario = partial(prepare, arena=arena, loop=loop)
        times = sheet.race(loop, scenario, libraries, budget, per=count)
        ratios[loop] = ratio(times["hetmem"], times.get("cupy"))
    if backend == "cuda":
        judge_beside_cupy(ratios, sheet)

    def ours(stack):
        return lambda loop: prepare(stack, arena, loop)("hetmem")

    times = sheet.race("beside an exact repeat", ours, ("exact_repeat", *NEAR_REPEATS), budget)
    steps = {loop: ratio(seconds, LOOPS[loop][1]) for loop, seconds in times.items()}
    for loop in NEAR_REPEATS:
        cost = ratio(steps[loop], steps["exact_repeat"])
        sheet.judge(f"{loop} / an exact repeat", cost, "<=", 3, applies=backend == "sycl")


def judge_beside_cupy(ratios: Mapping[str, float | None], sheet: Sheet) -> None:
    """`ratios` has hetmem's time over CuPy's, for each loop."""
    for loop in BOUND_BY_TRANSFER:
        sheet.judge(f"CuPy / hetmem, {loop}", ratio(1, ratios[loop]), ">=", 2)
    for loop in BOUND_BY_OVERHEAD:
        sheet.judge(f"hetmem / CuPy, {loop}", ratios[loop], "<=", 2)
    found = [figure for loop in BOUND_BY_OVERHEAD if (figure := ratios[loop])]
    mean = geometric_mean(found) if len(found) == len(BOUND_BY_OVERHEAD) else None
    label = f"hetmem / CuPy, geometric mean of those {len(BOUND_BY_OVERHEAD)}"
    sheet.judge(label, mean, "<=", 1.35)
    for loop in WITHOUT_TARGET:
        sheet.state(f"hetmem / CuPy, {loop}", ratios[loop])


def cg(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """Conjugate gradient written with buffers and default placement, beside CuPy's and SciPy's."""
    case, scenario = f"{solver.SIDE**2} unknowns", partial(solver.prepare, arena=arena)
    times = sheet.race(case, scenario, ("hetmem", "cupy", "scipy"), 1.5 * options.effort)
    lead = ratio(times["cupy"], times["hetmem"])
    sheet.judge("CuPy / hetmem", lead, ">=", 2, applies=arena.acc.backend == "cuda")
    sheet.state("SciPy on the host / hetmem", ratio(times["scipy"], times["hetmem"]))
    sheet.note(f"In float64, to a relative residual of {solver.TOLERANCE:g}, with every copy.")
    for library in filter(times.get, times):
        steps = solver.count_steps(arena.acc, library)
        sheet.note(f"{library} takes {steps} steps of {shown(times[library] / steps)}.")


@hm.kernel
def dawdle(i, x, state, steps):
    value = state[0]
    for _ in range(steps):
        value = value * 0.999 + 0.5
    state[0] = value
    x[0] += 0


def flat(arena: Arena, options: Namespace, sheet: Sheet) -> None:
    """The cost of an operation, among 1,000 and among 10,000 live views or queued launches."""
    scenarios = {
        "views as slices": partial(among_views, columns=False),
        "views as columns": partial(among_views, columns=True),
        "launches queued on the device": partial(on_the_device, sheet=sheet),
        "launches behind an accessor": behind_an_accessor,
    }
    print_row("", *map(str, COUNTS))
    for name, scenario in scenarios.items():
        scenario(arena.acc.queue, 5)
        samples = {count: [] for count in COUNTS}
        deadline = perf_counter() + 1.5 * options.effort
        while perf_counter() < deadline or not samples[COUNTS[0]]:
            for count in COUNTS:
                samples[count].append(scenario(arena.acc.queue, count) / count)
        few, many = map(median, samples.values())
        sheet.measurements += [{"case": name, "count": n, "samples": s} for n, s in samples.items()]
        print_row(name, shown(few), shown(many))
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
