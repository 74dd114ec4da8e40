"""Rules for the order of commands, for fences, and for threads."""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmem.backend import Fence, KernelError, Source, Span, Stream, Triple
from hetmem.testing._rule import equal, expect, needs, raises, rule, same
from hetmem.testing._subject import SLOW_SECONDS, Subject, in_threads, noise

_PATIENCE = 10


def _slow_seven(s: Subject, stream: Stream) -> Span:
    """Queue a slow kernel that turns a zero word into 7."""
    rounds, word = s.slow, Span(s.put(np.zeros(16, np.uint32)))
    stream.launch(s.add(word, word, 7, rounds=rounds))
    return word


def _delivery(s: Subject) -> tuple[Fence, Any]:
    """A fence after slow work, and a host word that this work turns from 0 to 7."""
    location, word = s.mailbox()
    s.stream.copy(_slow_seven(s, s.stream), location, 4)
    return s.stream.fence(), word


@rule("fence.wait")
def fence_wait(s: Subject) -> None:
    """`wait` returns only when every earlier command has ended, in each thread that calls it."""
    fence, word = _delivery(s)

    def wait(_: int) -> None:
        fence.wait()
        same("a slow kernel's result, when wait() returned", int(word[0]), 7)
        same("done() after wait()", fence.done(), True)

    in_threads(3, wait)
    wait(0)
    # A second fence with no command of its own stands for the same work.
    _, word = _delivery(s)
    fence = s.stream.fence()
    wait(0)
    s.device.create_stream().fence().wait()


@rule("fence.done")
def fence_done(s: Subject) -> None:
    """`done` turns true with no call to `wait`, and not before the commands have ended."""
    for _ in range(2):
        fence, word = _delivery(s)
        deadline = time.monotonic() + _PATIENCE
        while not fence.done():
            expect(time.monotonic() < deadline, f"done() after {_PATIENCE} s", True, False)
            time.sleep(0.001)
        same("a slow kernel's result, when done() turned true", int(word[0]), 7)
        fence.wait()


@rule("fence.releases-gil")
def fence_releases_gil(s: Subject) -> None:
    """Other Python threads run while one queues slow work and waits for it."""
    ticks: list[float] = []
    stop = threading.Event()

    def tick() -> None:
        while not stop.wait(0.001):
            ticks.append(time.perf_counter())

    rounds, word = s.slow, Span(s.put(np.zeros(16, np.uint32)))
    bound = s.add(word, word, 1, rounds=rounds)
    threading.Thread(target=tick, daemon=True).start()
    try:
        # A busy machine can starve the other thread too, but not every time.
        for _ in range(8):
            start = time.perf_counter()
            s.stream.launch(bound)
            s.drain()
            end = time.perf_counter()
            pause = np.diff([start, *(t for t in ticks if start < t < end), end]).max()
            if pause < SLOW_SECONDS / 2:
                return
    finally:
        stop.set()
    what = f"another thread's longest pause during a wait of {end - start:.3f} s"
    expect(False, what, "a few milliseconds", f"{pause:.3f} s")


@rule("stream.order")
def stream_order(s: Subject) -> None:
    """The commands of one stream run in the order in which they were given."""
    for _ in range(2):
        other, hundred = s.put(np.zeros(16, np.uint32)), np.full(1, 100, np.uint32)
        word = _slow_seven(s, s.stream)
        s.stream.copy(word, Span(other), 4)
        s.stream.launch(s.add(Span(other), Span(other), 1))
        s.stream.copy(s.address(hundred), word, 4)
        s.drain()
        found = [s.get(block, 1, np.uint32)[0] for block in (other, word.memory)]
        equal("[b, a] after a = 7 (slowly), b = a, b += 1 and a = 100", found, [8, 100])


@rule("stream.wait-for")
def stream_wait_for(s: Subject) -> None:
    """`wait_for` holds a stream's later commands, and its later fences, until another stream's
    fence is reached."""
    first, second, third = (s.device.create_stream() for _ in range(3))
    for through in ([second], [second, third]):
        result = s.put(np.zeros(16, np.uint32))
        word = _slow_seven(s, first)
        fence = start = first.fence()
        for stream in through:
            stream.wait_for(fence)
            if stream is through[-1]:
                stream.launch(s.add(word, Span(result), 1))
            fence = stream.fence()
        fence.wait()
        start.wait()
        what = f"b after a = 7 (slowly), and b = a + 1 behind a chain of {len(through)} wait_for"
        equal(what, s.get(result, 1, np.uint32), 8)
    second.wait_for(start)
    second.fence().wait()


@rule("fence.failure")
def fence_failure(s: Subject) -> None:
    """A command's error is raised by every wait on the next fence, and by no other fence. Later
    commands still run."""
    needs(s.info.dialect is None, "a compiled kernel cannot be made to fail safely")

    def fail(groups: Triple, group: Triple, arguments: Sequence[Any]) -> None:
        raise KernelError("planted")

    source = Source(name="hm_fail", language="python", parameters=(), function=fail)
    word, other = Span(s.put(np.zeros(16, np.uint32))), s.device.create_stream()
    s.stream.launch(s.device.compile(source, None).bind((1, 1, 1), (1, 1, 1), []))
    s.stream.launch(s.add(word, word, 7))
    fence = s.stream.fence()
    other.wait_for(fence)
    other.fence().wait()
    for _ in range(2):
        with raises("waiting for a kernel that raised", KernelError, "planted"):
            fence.wait()
    same("done() of a failed fence", fence.done(), True)
    equal("the result of the command after the failure", s.get(word.memory, 1, np.uint32), 7)


@rule("device.threads")
def device_threads(s: Subject) -> None:
    """Threads may allocate, bind and launch one program, copy and free, all at once."""
    s.program("add")
    interval = sys.getswitchinterval()

    def work(number: int) -> None:
        stream, data = s.device.create_stream(), noise(64, np.uint32, number)
        for _ in range(5):
            block = Span(s.device.allocate(data.nbytes, "device", False))
            back = np.zeros_like(data)
            stream.copy(s.address(data), block, data.nbytes)
            for _ in range(20):
                stream.launch(s.add(block, block, number + 1, 64))
            stream.copy(block, s.address(back), data.nbytes)
            stream.fence().wait()
            equal(f"thread {number}'s block after 20 launches", back, data + 20 * (number + 1))
            s.device.free(block.memory)

    sys.setswitchinterval(1e-5)
    try:
        in_threads(4, work)
    finally:
        sys.setswitchinterval(interval)


@rule("stream.forgets")
def stream_forgets(s: Subject) -> None:
    """A stream keeps nothing for commands and fences that have ended."""
    word, back = Span(s.put(np.zeros(16, np.uint32))), np.zeros(1, np.uint32)
    bound, address = s.add(word, word, 1), s.address(back)

    def objects_after(commands: int) -> int:
        for count in range(1, commands + 1):
            s.stream.launch(bound)
            s.stream.copy(word, address, 4)
            fence = s.stream.fence()
            if count % 50 == 0:
                fence.wait()
        # A stream may let go of ended commands only when it is given the next one.
        s.stream.copy(word, address, 4)
        s.drain()
        gc.collect()
        return sys.getallocatedblocks()

    before = objects_after(100)
    grown = objects_after(400) - before
    expect(grown < 300, "new Python objects after 400 launches, copies and fences", "none", grown)
    equal("a word after 500 launches that add 1", back, 500)
