"""An exception from a signal handler leaves hetmem usable, and Ctrl-C can always end a process."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import hetmem as hm
from hetmem._api import discovery
from tests.runtime.work import finish_program, start_program

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PROMPTLY = 10
"""Seconds. It allows for a busy machine: `benchmarks.targets interrupt` measures the real time."""


def storm(tmp_path, acc, count, timeout):
    program = f"from tests.runtime import storm\nstorm.run(acc, {count})"
    with start_program(tmp_path, acc, program) as process:
        try:
            out, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0 and not errors, out + errors
    return out


def test_interrupts_at_random_moments_leave_every_buffer_right_or_raising(tmp_path, acc):
    print(storm(tmp_path, acc, 200, timeout=200))


@pytest.mark.long
@pytest.mark.timeout(0)  # The storm has a watchdog of its own.
def test_many_thousands_of_interrupts(tmp_path, acc, capsys):
    out = storm(tmp_path, acc, int(os.environ.get("HETMEM_TEST_INTERRUPTS", 20_000)), timeout=None)
    with capsys.disabled():
        print(f"\n{out}")


@contextmanager
def running(tmp_path, acc, body):
    """A program that has printed "ready". Background jobs ignore SIGINT, so it sets the handler."""
    start = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with start_program(tmp_path, acc, start + textwrap.dedent(body)) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            if process.stdout.readline() != "ready\n":
                process.kill()
                pytest.fail(f"the program did not get ready:\n{process.stderr.read()}")
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def assert_ends_by_ctrl_c(process):
    try:
        _, errors = process.communicate(timeout=PROMPTLY)
    except subprocess.TimeoutExpired:
        pytest.fail(f"the process still runs {PROMPTLY} s after Ctrl-C")
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT), errors
    return errors


def test_ctrl_c_ends_a_loop_that_never_waits(tmp_path, acc):
    program = """
        rounds = max(delay(acc, 0.005), np.int32(1))
        with hm.Buffer(ints()) as x, hm.Buffer(ints()) as y:
            acc.queue.parallel_for(8, slow_copy, x, y, rounds, placement="copy").wait()
            print("ready", flush=True)
            while True:
                acc.queue.parallel_for(8, slow_copy, x, y, rounds, placement="copy")
        """
    with running(tmp_path, acc, program) as process:
        time.sleep(0.3)  # Long enough to queue a minute of work, if nothing held the loop back.
        process.send_signal(signal.SIGINT)
        assert assert_ends_by_ctrl_c(process).endswith("KeyboardInterrupt\n")


ENDLESS = """
import os

def interrupt(*_):
    os.write(1, b"interrupted\\n")
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, interrupt)

@hm.kernel
def orbit(i, x, y):
    state = x[i]
    while state != 0:  # A xorshift never reaches 0 from another value.
        state ^= state << np.uint32(13)
        state ^= state >> np.uint32(17)
        state ^= state << np.uint32(5)
        hm.atomic_add(y, i, state)  # A compiler may remove an endless loop with plain stores.

def launch(x, y):
    acc.queue.parallel_for(1, orbit, x, y)

ending, endless, out = np.zeros(1, "u4"), np.ones(1, "u4"), np.zeros(1, "u4")
"""

ON_PLAIN_ARRAYS = """
launch(ending, out)
print("ready", flush=True)
launch(endless, out)
"""

ON_BUFFERS = """
with hm.Buffer(ending) as x, hm.Buffer(out) as y:
    launch(x, y)
with hm.Buffer(endless) as x, hm.Buffer(out) as y:
    print("ready", flush=True)
    launch(x, y)
    acc.queue.wait()
"""


@pytest.mark.parametrize("program", [ON_PLAIN_ARRAYS, ON_BUFFERS], ids=["plain", "buffers"])
def test_a_second_ctrl_c_ends_the_process_when_a_kernel_never_ends(tmp_path, acc, program):
    with running(tmp_path, acc, ENDLESS + program) as process:
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        # Python takes two signals for one if the second comes before it has handled the first.
        assert process.stdout.readline() == "interrupted\n"
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        # If the first Ctrl-C was enough, the second may have met the interpreter as it shut down.
        assert_ends_by_ctrl_c(process)


def test_a_signal_that_does_not_wake_the_main_thread_still_ends_its_wait():
    """Another thread may get it, or it may come between two sleeps."""
    buffer, opened, ended = hm.Buffer(shape=4, dtype="i4"), threading.Event(), threading.Event()
    in_time = []

    def hold():
        with buffer.access("write"):
            opened.set()
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
            in_time.append(ended.wait(PROMPTLY))

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    (holder := threading.Thread(target=hold)).start()
    try:
        opened.wait()
        with pytest.raises(KeyboardInterrupt):
            buffer.synchronize()
    finally:
        ended.set()
        holder.join()
        signal.signal(signal.SIGUSR1, previous)
    assert in_time == [True]


def test_daemon_threads_that_are_launching_do_not_break_exit(tmp_path, acc):
    program = """
        import threading, time

        def keep_launching(y, started):
            while True:
                acc.queue.parallel_for(len(y), increment, y)
                started.set()

        for y in (np.zeros(1 << 18, "f4"), hm.Buffer(np.zeros(4096, "f4"))):
            started = threading.Event()
            threading.Thread(target=keep_launching, args=(y, started), daemon=True).start()
            assert started.wait(60)
        time.sleep(0.05)
        """
    finish_program(start_program(tmp_path, acc, program))


def test_an_interrupted_launch_does_not_write_a_plain_array_later(tmp_path, acc):
    if not acc.supports_cpu_shared_memory:
        pytest.skip("it shares no memory with the CPU")
    program = """
        import signal, time

        x, y = (hm.empty(8, "i4", on=acc) for _ in "xy")
        x[:], rounds = 1, delay(acc, 0.4)
        acc.queue.parallel_for(8, slow_copy, x, y, rounds, placement="zero_copy")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            acc.queue.parallel_for(8, slow_copy, x, y, rounds, placement="zero_copy")
            time.sleep(5)
        except KeyboardInterrupt:
            y[:] = 7
        acc.queue.wait()
        assert (y == 7).all()
        """
    finish_program(start_program(tmp_path, acc, program))


def test_a_daemon_thread_that_finds_its_buffer_closed_by_exit_ends_quietly(tmp_path):
    program = """
        import atexit, threading
        from hetmem._execute import lifetime

        y, closed = hm.Buffer(ints()), threading.Event()
        launch = lambda: closed.wait() and acc.queue.parallel_for(8, increment, y)
        thread = threading.Thread(target=launch, daemon=True)
        thread.start()
        atexit.register(lambda: (closed.set(), thread.join()))
        lifetime.run_at_exit()  # which puts hetmem's handler first
        """
    finish_program(start_program(tmp_path, hm.accelerator("cpu:0"), program))


@contextmanager
def raised_by_a_handler(kind):
    """Gives a function that makes a handler raise, and checks that the block ends with that."""
    error = kind("from a handler")

    def handler(*_):
        raise error

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind) as caught:
            yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert caught.value is error


@pytest.mark.parametrize("kind", [TimeoutError, SystemExit])
def test_a_handlers_error_while_a_backend_starts_does_not_mark_it_broken(monkeypatch, kind):
    monkeypatch.setattr(discovery, "_findings", {})
    with monkeypatch.context() as patch, raised_by_a_handler(kind) as interrupt:
        patch.setattr(discovery, "_describe", interrupt)
        hm.accelerator("cpu")
    assert hm.accelerator("cpu").id == "cpu:0"


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_a_handlers_error_is_not_taken_for_a_wrong_shape(kind):
    for use in (hm.empty, hm.Buffer(np.ones(4)).reshape):
        with raised_by_a_handler(kind) as interrupt:
            calls = iter([interrupt, lambda: None])
            use((type("Length", (), {"__index__": lambda _, c=calls: next(c)() or 4})(),))
