"""Everyday launches stay cheap. Counting Python calls guards that with no timing."""

import sys
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem._kernel.symbolic import Trace
from tests.runtime import doubles
from tests.runtime.work import f, ints

pytestmark = pytest.mark.interpreted

N, STEPS = 4096, 60


@hm.kernel
def record(i, x, log, t):
    log[t, i] = x[i] + t


@hm.kernel
def from_step(i, x, y, t):
    if i >= t:
        y[i] = x[i]


@hm.kernel
def scale(i, x, y, a):
    y[i] = x[i] * a


def temporary(queue, x, y, log, t):
    with hm.Buffer(shape=N, dtype="i4") as between:
        queue.parallel_for(N, f, x, between)
        queue.parallel_for(N, f, between, y)


PLAIN = ints(2 * N), ints(2 * N)
STEPS_AND_BUDGETS = {
    "an exact repeat": (lambda q, x, y, log, t: q.parallel_for(N, f, x, y), 46),
    "a new view": (lambda q, x, y, log, t: q.parallel_for(N, f, x, log[t]), 62),
    "a new extent": (lambda q, x, y, log, t: q.parallel_for(N - 1 - t, f, x, y), 55),
    "a new subscript": (lambda q, x, y, log, t: q.parallel_for(N, record, x, log, t), 55),
    "a new bound": (lambda q, x, y, log, t: q.parallel_for(N, from_step, x, y, t + 64), 55),
    "a new float": (lambda q, x, y, log, t: q.parallel_for(N, scale, x, y, t / 7), 55),
    "after an event": (lambda q, x, y, log, t: q.parallel_for(N, f, x, y, after=q.fill(y, t)), 195),
    "an element read": (lambda q, x, y, log, t: (q.parallel_for(N, f, x, y), y[t]), 115),
    "a temporary": (temporary, 180),
    "a new length of plain arrays": (
        lambda q, x, y, log, t: q.parallel_for(N + t, f, *(a[: N + t] for a in PLAIN)),
        115,
    ),
}


def calls_of(action):
    """How many functions of hetmem's core start during an action."""
    calls = count()

    def profiler(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("hetmem._"):
            next(calls)

    sys.setprofile(profiler)
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.fixture(params=["in place", "discrete"])
def loop(request):
    gpu = doubles.named("discrete-compiled")
    acc = gpu if request.param == "discrete" else doubles._compiled()
    if acc._engine.info.dialect is None:
        pytest.skip("needs an accelerator that compiles")
    queue = hm.Queue(acc)
    with hm.Buffer(ints(N)) as x, hm.Buffer(ints(N)) as y:
        with hm.Buffer(shape=(STEPS, N), dtype="i4") as log:
            queue.parallel_for(log.shape, f, log, log)
            yield queue, x, y, log
        assert_array_equal(x, ints(N))


@pytest.mark.parametrize("kind", STEPS_AND_BUDGETS)
def test_a_step_keeps_to_its_budget_and_is_seldom_traced(loop, kind, monkeypatch):
    (step, budget), traces, real = STEPS_AND_BUDGETS[kind], [], Trace.compile
    monkeypatch.setattr(Trace, "compile", lambda *a: traces.append(1) or real(*a))
    calls = []
    for t in range(STEPS):
        calls.append(calls_of(lambda t=t: step(*loop, t)))
        loop[0].wait()
    # The machine's load decides which steps also fence or poll, and the first steps plan.
    assert sorted(calls)[STEPS // 4] <= budget
    assert len(traces) <= 10


def test_chains_that_join_stay_on_one_stream():
    acc, device = doubles.wrap(doubles.named("discrete-compiled"))
    queue, waits, create_stream = acc.queue, [], device.create_stream

    def counting_stream():
        stream = create_stream()
        wait_for = stream.wait_for
        stream.wait_for = lambda fence: (waits.append(1), wait_for(fence))
        return stream

    device.create_stream = counting_stream
    x, a, b = (hm.Buffer(np.zeros(8, "i4")) for _ in range(3))
    for step in range(200):
        if step == 100:
            waits.clear()
        for total in (a, b):
            queue.fill(total, 0)
            queue.parallel_for(8, scale, x, total, 0, placement="copy")
        queue.parallel_for(8, f, a, x, placement="copy")
        queue.parallel_for(8, f, b, x, placement="copy")
    assert x[0] == 1
    assert len(waits) < 50
