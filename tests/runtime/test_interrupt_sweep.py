"""An interrupt at each point where Python could run a signal handler, one after another."""

import gc
import signal
import sys
from contextlib import suppress
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem._execute import executor
from hetmem._memory import tracker
from tests.runtime import doubles
from tests.runtime.work import f, increment, ints

pytestmark = pytest.mark.interpreted

PACKAGES = tuple(f"hetmem.{name}" for name in ("_api", "_execute", "_memory", "_threads"))
FINALISERS = ("_collected", "__exit__", "<genexpr>")
"""Python itself gives these no second chance, if they have not begun."""


def interrupt_at(nth, action):
    """Raise at the nth start of a function of the runtime, or return from C to one."""
    points, raised = count(), TimeoutError()

    def handler(_, frame):
        raise raised

    def profiler(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith(PACKAGES)
        starts = event == "call" and frame.f_code.co_name not in FINALISERS
        if ours and (starts or event == "c_return") and next(points) == nth:
            handler(signal.SIGINT, sys._getframe())

    gc.disable()
    try:
        sys.setprofile(profiler)
        action()
    except TimeoutError as error:
        assert error is raised
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert next(points) <= nth, "the interrupt was lost"
    return False


def temporary(s):
    with hm.Buffer(shape=8, dtype="i4") as t:
        s.queue.fill(t, 0)
        s.queue.parallel_for(8, f, t, s.b)


def accessor(s):
    with s.b.access() as array:
        array[:] = 1


@hm.kernel
def count_first_row(i, b):
    b[i[1]] += i[0] == 0


def evicting(s):
    s.acc.memory_limit = s.acc.memory_stats().in_use
    s.queue.parallel_for(8, increment, s.other, placement="copy")


ACTIONS = {
    "launch": lambda s: s.queue.parallel_for(8, increment, s.b, placement="copy"),
    "overwrite": lambda s: s.queue.parallel_for(8, f, s.other, s.b, placement="copy"),
    "stream": lambda s: s.queue.parallel_for(8, f, ints() * 0, s.b, placement="stream"),
    "copy": lambda s: s.queue.copy(ints() * 0 + 1, s.b),
    "fill": lambda s: s.queue.fill(s.b, 1),
    "element": lambda s: s.b[2],
    "read": lambda s: np.array(s.b),
    "write": lambda s: s.b.__setitem__(..., 1),
    "wait": lambda s: (s.queue.parallel_for(8, increment, s.b), s.queue.wait()),
    "temporary": temporary,
    "accessor": accessor,
    "evict": evicting,
}


def sweep(acc, doing, resident):
    """Each action leaves `b` all zeros or all ones. Gives the number of points."""
    queue = hm.Queue(acc)
    for nth in count(-1):
        with hm.Buffer(ints() * 0 - 1) as b, hm.Buffer(ints() * 0) as other:
            queue.parallel_for(8, increment, b, placement="copy")
            if not resident:
                b[4:] = 0
            queue.wait()
            state = SimpleNamespace(acc=acc, queue=queue, b=b, other=other)
            interrupted = interrupt_at(nth % (1 << 30), partial(ACTIONS[doing], state))
            acc.memory_limit = None
            on_device = ints()
            with suppress(hm.DeviceError):
                queue.parallel_for(8, f, b, on_device, placement="copy")
                assert set(np.array(b)) in ({0}, {1}), nth
                assert_array_equal(on_device, 2 * np.array(b) + 1)
            b[:] = other[:] = 5
            queue.parallel_for(8, increment, b)
            with suppress(hm.DeviceError):
                queue.wait()
            assert_array_equal(b, 6)
        assert not tracker.issuing and not tracker.holders
        if nth >= 0 and not interrupted:
            gc.collect()
            acc.trim()
            assert acc.memory_stats().in_use == 0
            return nth


# Most of an action's code is the same from either start, so the second start is `long`.
ON_RESIDENT_DATA = ("launch", "element", "read", "write", "wait", "evict")


@pytest.mark.parametrize(
    "base, resident, doing",
    [
        pytest.param(
            *start, doing, marks=[pytest.mark.long] * (start[1] != (doing in ON_RESIDENT_DATA))
        )
        for start in [("cpu:1", False), ("discrete-compiled", True)]
        for doing in ACTIONS
    ],
)
def test_it_leaves_old_or_new_data_or_an_error(base, resident, doing):
    acc, device = doubles.wrap(doubles.named(base))
    assert sweep(acc, doing, resident) > 20
    assert not device.misuses


def test_it_leaves_no_half_of_a_reduction(monkeypatch):
    def reduce(s):
        s.queue.parallel_for((5000, 8), count_first_row, s.b, placement="copy")

    monkeypatch.setitem(ACTIONS, "reduce", reduce)
    assert sweep(doubles.wrap(doubles.named("discrete-compiled"))[0], "reduce", True) > 20


@hm.kernel
def count_and_copy(i, source, copied, counts):
    copied[i] = source[i]
    counts[i] += 1


@pytest.mark.parametrize("reduces", [pytest.param(False, marks=pytest.mark.long), True])
def test_it_leaves_a_reused_buffer_its_fill_or_the_result_or_an_error(reduces):
    acc, device = doubles.wrap(doubles.named("discrete-compiled"))
    source, copied = hm.Buffer(ints()), hm.Buffer(ints())

    def launch(b):
        given = ((5000, 8), count_first_row) if reduces else (8, count_and_copy, source, copied)
        acc.queue.parallel_for(*given, b, placement="copy")

    for nth in count():
        with doubles.no_other_spares():
            b = hm.Buffer(shape=8, dtype="i4", fill=70)
            copied[:] = 0
            acc.queue.parallel_for(8, count_and_copy, copied, source, b, placement="copy").wait()
            del b
            b = hm.Buffer(shape=8, dtype="i4", fill=5)
        assert b._storage.pending
        interrupted = interrupt_at(nth, partial(launch, b))
        with suppress(hm.DeviceError):
            assert set(np.array(b)) in ({5}, {6}), nth
        b[:] = 0
        b.close()
        with suppress(hm.DeviceError):
            acc.queue.wait()
        if not interrupted:
            break
    assert nth > 20 and not device.misuses


def test_a_launch_on_resident_data_is_never_left_raising():
    queue = hm.Queue(doubles.named("discrete-compiled"))
    b = hm.Buffer(ints() * 0)
    launch = partial(queue.parallel_for, 8, increment, b, placement="copy")
    for nth in count():
        b[:] = 0
        launch()
        interrupted = interrupt_at(nth, launch)
        assert set(np.array(b)) in ({1}, {2})
        if not interrupted:
            break


def test_the_sweep_finds_a_recovery_that_spoils_nothing(monkeypatch):
    def recover(job, *arguments, real=executor._recover):
        job.wrote = job.atomic = False
        real(job, *arguments)

    monkeypatch.setattr(executor, "_recover", recover)
    with pytest.raises(AssertionError):
        sweep(doubles.wrap(hm.accelerator("cpu:1"))[0], "launch", resident=False)
