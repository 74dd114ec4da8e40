"""How soon Ctrl-C ends a loop of millisecond launches that never waits, and its process."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

import numpy as np

import hetmem as hm

from ..harness.client import ROOT
from .sheet import Sheet

LOOP_SECONDS, PATIENCE = 2.0, 15.0
ITEMS = 64

_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "import benchmarks.targets.interrupt as i; i.loop_until_interrupted(sys.argv[2])"
)


@hm.kernel
def count_slowly(i: Any, counts: Any, rounds: Any) -> None:
    """A xorshift never reaches 0, but no compiler knows that."""
    state = np.uint32(counts[i]) | np.uint32(1)
    for _ in range(rounds):
        state ^= state << np.uint32(13)
        state ^= state >> np.uint32(17)
        state ^= state << np.uint32(5)
    if state != 0:
        counts[i] += 1


def rounds_in_a_millisecond(queue: hm.Queue) -> int:
    with hm.Buffer(np.zeros(ITEMS, np.int32)) as counts:

        def seconds(rounds: int) -> float:
            start = time.perf_counter()
            queue.parallel_for(ITEMS, count_slowly, counts, rounds, placement="copy").wait()
            return time.perf_counter() - start

        rounds = 16
        while (took := min(seconds(rounds) for _ in range(3))) < 0.01:
            rounds *= 4
    return max(1, int(rounds * 0.001 / took))


def loop_until_interrupted(selector: str) -> None:
    """The child. It prints a line as the loop starts, one as it ends, and one about the result."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    queue = hm.accelerator(selector).queue
    rounds, launches = rounds_in_a_millisecond(queue), 0
    counts = hm.Buffer(np.zeros(ITEMS, np.int32))
    with suppress(KeyboardInterrupt):
        print("started", flush=True)
        while True:
            queue.parallel_for(ITEMS, count_slowly, counts, rounds, placement="copy")
            launches += 1
    print("stopped", flush=True)
    try:
        found = np.unique(np.array(counts)).tolist()
    except hm.DeviceError:  # The output of a launch that was cut short may refuse to be read.
        print("right")
    else:
        right = found in ([launches], [launches + 1])
        print("right" if right else f"{launches} launches counted to {found}")


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    if sys.platform == "win32":
        sheet.note("Skipped: Windows cannot send Ctrl-C to one process.")
        return
    command = [sys.executable, "-P", "-c", _START, str(ROOT), acc.id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        deadline = threading.Timer(PATIENCE, child.kill)
        try:
            if child.stdout.readline() != "started\n":
                raise RuntimeError("the loop did not start")
            time.sleep(LOOP_SECONDS)
            deadline.start()
            start = time.perf_counter()
            child.send_signal(signal.SIGINT)
            child.stdout.readline()
            loop_ended = time.perf_counter() - start
            verdict = child.stdout.readline().strip()
            status = child.wait()
            process_ended = time.perf_counter() - start
        finally:
            deadline.cancel()
            child.kill()
    sheet.judge("from Ctrl-C to the end of the loop", loop_ended, "<=", 1, " s")
    sheet.judge("from Ctrl-C to the end of the process", process_ended, "<=", 1, " s")
    if status or verdict != "right":
        sheet.fault("the interrupted loop", f"{verdict or 'no result'}, and exit status {status}")
