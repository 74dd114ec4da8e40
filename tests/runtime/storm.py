"""Interrupts at random moments of every kind of submission, with the data checked after each.

It owns the process's SIGALRM, and ends the process on a hang, so it runs as a program:
`python -m tests.runtime.storm ACCELERATOR COUNT [SEED [KIND ...]]`. The seed fixes the actions,
but not the moments at which the signals arrive.
"""

import faulthandler
import gc
import itertools
import os
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from random import Random

import numpy as np

import hetmem as hm
from hetmem._memory import tracker
from tests.runtime.submissions import (
    ACTIONS,
    ALLOCATIONS,
    BUFFERS,
    HOST_ARRAYS,
    LARGE,
    PINNED,
    PLAIN,
    SMALL,
    Workbench,
)

EARLIEST, HANG_SECONDS = 5e-6, 30


class Cancelled(Exception):
    """An exception that hetmem cannot know."""


def _armed(calls, results, delay):
    """The only code that `Alarm` interrupts, so the storm's own records are always whole."""
    signal.setitimer(signal.ITIMER_REAL, delay)
    for call in calls:
        results.append(call.run())


def _place(frames):
    return " < ".join(f"{os.path.basename(f.f_code.co_filename)}:{line}" for f, line in frames)


class Alarm:
    """Runs calls under a timer whose handler raises, and judges what reached the caller."""

    def __init__(self):
        self._types = itertools.cycle((KeyboardInterrupt, TimeoutError, Cancelled))
        self._raised, self._unraisable, self._caught, self._gap = [], [], None, None
        self.places = []
        """Where each interrupt of the last `strike` landed."""
        self.dropped, self.faults = Counter(), Counter()
        signal.signal(signal.SIGALRM, self._handle)
        sys.unraisablehook = self._unraisable.append  # A hook in Python could be interrupted too.

    def _handle(self, *_):
        frames = list(traceback.walk_stack(sys._getframe(1)))
        codes = [frame.f_code for frame, _ in frames]
        if _armed.__code__ not in codes:
            return
        if self._handle.__code__ in codes:  # The first interrupt has not been raised yet.
            self._wait *= 2
            signal.setitimer(signal.ITIMER_REAL, self._wait)
            return
        self.places.append(_place(frames[: min(codes.index(_armed.__code__) + 1, 6)]))
        self._raised.append(next(self._types)())
        if self._gap:
            self._wait, self._gap = self._gap, None
            signal.setitimer(signal.ITIMER_REAL, self._wait)
        raise self._raised[-1]

    def strike(self, calls, delay, gap):
        """The results of the calls that returned. A `gap` asks for a second interrupt."""
        results, self.places, self._gap = [], [], gap
        try:
            _armed(calls, results, delay)
        except BaseException as error:
            self._caught = error
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            self._judge()
        finally:
            # An exception keeps its frames alive, and they may hold an open accessor.
            self._caught = None
            self._raised.clear()
        return results

    def _judge(self):
        if self._caught is not None and not self._raised:
            raise self._caught
        due, lost = [], [r.exc_value for r in self._unraisable if r.exc_value in self._raised]
        for error, place in zip(self._raised, self.places, strict=True):
            if error in lost:
                self.dropped[place] += 1
            elif any(second.__context__ is error for second in lost):
                self.dropped[f"replaced there by a second: {place}"] += 1
            else:
                due.append((error, place))
        lost.clear()
        self.check_finalisers()
        # Of two interrupts, only one can reach the caller.
        if any(self._caught is error for error, _ in due):
            return
        if due:
            error, place = due[-1]
            fate = "was lost" if self._caught is None else f"became {self._caught!r:.150}"
            self.faults[f"{type(error).__name__} at {place} {fate}"] += 1
        elif self._caught is not None:
            raise self._caught

    def check_finalisers(self):
        for report in self._unraisable:
            if not any(report.exc_value is error for error in self._raised):
                self.faults[f"{report.exc_value!r:.150} in the finaliser {report.object}"] += 1
        self._unraisable.clear()


class Storm:
    """Between rounds, `model` has what every array holds, and no failure is pending."""

    def __init__(self, acc, seed):
        self.acc, self.seed, self.random = acc, seed, Random(seed)
        self.alarm, self.counts = Alarm(), Counter()
        self.hits, self.poisoned = Counter(), Counter()
        self.story, self._seconds = [], {}
        self.bench = Workbench(acc, self.random)
        self._allocated = acc.memory_stats().in_use
        self.model = {name: np.zeros(len(a), "i4") for name, a in self.bench.arrays.items()}
        for name in self.model:
            self.perform(self.bench.overwrite(name))

    def perform(self, call):
        self.story.append(call.text)
        self.accept(call, call.run())

    def accept(self, call, result):
        if call.values and not call.writes:
            assert np.array_equal(result, call.values(self.model)), f"{call.text} gave wrong data"
        self.model = call.after(self.model)

    def round(self, number, kind, interrupted=True):
        random = self.random
        random.seed(f"{self.seed} {number}")
        traced, tight = random.random() < 0.25, random.random() < 0.25
        self.story = [f"round {number} of seed {self.seed}: {kind}, {traced=}, {tight=}"]
        calls, live = ACTIONS[kind](self.bench), set(tracker.live)
        if tight:
            # Three of the four small buffers fit, or a quarter of a large array.
            room = LARGE if kind.startswith("large") else 3 * 4 * SMALL
            self.acc.memory_limit = self._allocated + room
        gc.freeze()  # The collection below then walks over only what this round made.
        with hm.trace() if traced else nullcontext():
            for _ in range(random.randrange(3)):
                self.perform(self.bench.stir())
            results = self.attempt(calls, (kind, traced, tight), interrupted)
        for call, result in zip(calls, results, strict=False):
            self.accept(call, result)
        done = len(results)
        del results
        if self.alarm.places and any(call.has_block for call in calls):
            gc.collect()  # This closes what a skipped `__exit__` left open.
            # After a second interrupt, a buffer may still be closing on another thread.
            while len(self.alarm.places) > 1 and any(s.wraps for s in set(tracker.live) - live):
                gc.collect()
        gc.unfreeze()
        if self.alarm.places:
            self.hits[kind] += len(self.alarm.places)
            self.counts.update(
                {
                    "under a trace": traced,
                    "under a limit": tight,
                    "twice": len(self.alarm.places) > 1,
                }
            )
            self.story.append(f"{done} calls returned; interrupted at {self.alarm.places}")
            if tight and kind.startswith("large"):
                self.acc.memory_limit = None  # The checks put whole arrays on the device.
            self.recover(kind, calls[:done], calls[done] if done < len(calls) else None)
        if tight:
            self.acc.memory_limit = None
        for name in PLAIN + PINNED:
            assert np.array_equal(self.bench.arrays[name], self.model[name]), f"{name} is wrong"

    def attempt(self, calls, key, interrupted):
        random, longest = self.random, self._seconds.get(key) or self._seconds.get(key[0], 1e-3)
        # On a logarithmic scale alone, the last calls of an action would seldom be hit.
        share = random.random()
        delay = EARLIEST * (longest / EARLIEST) ** share
        if random.random() < 0.3:
            delay = EARLIEST + share * longest
        gap = EARLIEST * 40 ** random.random() if random.random() < 0.2 else None
        self.story += [f"then, under the timer: {call.text}" for call in calls]
        start = time.perf_counter()
        results = self.alarm.strike(calls, delay if interrupted else 0, gap)
        if self.alarm.places:
            self._seconds[key] = 1.1 * longest  # It grows until an action is seen to its end.
        else:
            took = max(time.perf_counter() - start, 2 * EARLIEST)
            self._seconds[key] = self._seconds[key[0]] = took
        return results

    def recover(self, kind, returned, cut_short):
        """The calls that returned have taken effect. The next has done so wholly or not at all."""
        calls = [*returned, *filter(None, [cut_short])]
        written = dict.fromkeys(call.writes for call in calls if call.writes)
        used = dict.fromkeys(name for call in calls for name in call.uses)
        finished = cut_short.after(self.model) if cut_short else self.model
        # A second interrupt ends the call's wait for the kernel that uses its plain arrays.
        if self.random.random() < 0.5 or len(self.alarm.places) > 1:
            self.drain()
        for name in used | dict.fromkeys(BUFFERS + ALLOCATIONS):
            states = self.model[name], finished[name]
            if name in HOST_ARRAYS:
                array = self.bench.arrays[name]
                assert ((array == states[0]) | (array == states[1])).all(), f"{name} is wrong"
            elif not self.check(name, states, both_ways=name in used, may_raise=name in written):
                self.poisoned[kind] += 1
        for name in written:
            self.perform(self.bench.overwrite(name))
        self.drain()
        if self.counts["recoveries"] % 128 == 16:
            self.story.append("20 ms later")
            time.sleep(0.02)  # Work that was abandoned but still runs would write by now.
        self.counts["recoveries"] += 1
        for name in written:
            self.check(name, [self.model[name]])

    def check(self, name, states, both_ways=True, may_raise=False):
        """Whether it could be read. Whatever can be read must be one and the same of `states`."""
        ways = [self.bench.on_host, self.bench.through_a_kernel]
        if name in HOST_ARRAYS:
            ways.pop()
        self.random.shuffle(ways)
        readable = True
        for read in ways if both_ways else ways[:1]:
            try:
                values = read(name)
            except hm.DeviceError as error:
                if not may_raise:
                    error.add_note(f"reading {name} {read.__name__}, which should be intact")
                    raise
                readable = False
                continue
            matches = [state for state in states if np.array_equal(values, state)]
            assert matches, (
                f"{name}, read {read.__name__}, differs from its possible states in "
                f"{[int((values != state).sum()) for state in states]} of {len(values)} elements"
            )
            states = matches
        return readable

    def drain(self):
        """A wait may report work that was cut short, but only once for each call."""
        for queue in self.bench.queues:
            for remaining in reversed(range(16)):
                try:
                    queue.wait()
                    break
                except hm.DeviceError:
                    if not remaining:
                        raise

    def finish(self):
        self.story = ["at the end"]
        for queue in self.bench.queues:
            queue.wait()
        for name, values in self.model.items():
            self.check(name, [values])
        self.bench.close()
        gc.collect()
        self.alarm.check_finalisers()

    def report(self):
        print(f"{'kind':24}{'interrupts':>11}{'left to raise':>15}")
        for kind, count in sorted(self.hits.items()):
            print(f"{kind:24}{count:11}{self.poisoned[kind]:15}")
        print(", ".join(f"{name}: {count}" for name, count in self.counts.items()))
        for title, counts in [
            ("dropped by Python in a finaliser", self.alarm.dropped),
            ("FAULTS", self.alarm.faults),
        ]:
            print(f"{title}: {counts.total()}")
            for text, count in counts.most_common(20):
                print(f"{count:7}  {text}")


def _in_use(acc):
    gc.collect()
    acc.trim()
    return acc.memory_stats().in_use


def run(acc, count, seed=0, kinds=tuple(ACTIONS)):
    start = watched = time.monotonic()
    faulthandler.dump_traceback_later(4 * HANG_SECONDS, exit=True)  # Kernels compile first.
    in_use = _in_use(acc)
    storm = Storm(acc, seed)
    try:
        # A temporary whose launch was cut short warns if it is collected instead of closed.
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", RuntimeWarning)
            for number, kind in enumerate(kinds):
                storm.round(-1 - number, kind, interrupted=False)
            for number, kind in enumerate(itertools.cycle(kinds)):
                if storm.hits.total() >= count and len(storm.hits) == len(kinds):
                    break
                assert number < 20 * max(count, len(kinds)), "the timer seldom interrupts anything"
                if time.monotonic() > watched + 1:
                    watched = time.monotonic()
                    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                storm.round(number, kind)
            storm.finish()
        storm.counts["warnings"] = len(warned)
    except BaseException as error:
        error.add_note("\n  ".join(storm.story))
        raise
    finally:
        storm.report()
        sys.stdout.flush()
    assert not storm.alarm.faults, "an interrupt did not reach the caller as itself"
    deadline = time.monotonic() + 5
    while (leaked := _in_use(acc) - in_use) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not leaked, f"{leaked} bytes of device memory are still in use"
    print(f"{storm.hits.total()} interrupts on {acc.id} in {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    selector, *numbers = sys.argv[1:4]
    run(hm.accelerator(selector), *map(int, numbers), kinds=sys.argv[4:] or tuple(ACTIONS))
