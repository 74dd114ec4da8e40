"""Timing rivals against each other: warmed up, in turns, and with their results checked."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter, process_time, sleep
from typing import Literal

from hetmem._errors import HetmemError, OutOfMemoryError, UnsupportedError

Status = Literal["ok", "skipped", "wrong", "failed"]

SETTLING_RUNS = 32
"""`auto` and `stream` try their close choices within this many repeats of a launch."""

_SETTLING_SECONDS = 0.6
_LEAST_ROUNDS, _RECHECKED = 3, 7
_MOST_ROUNDS = {False: 21, True: 11}
"""By whether turns start alone, which makes each cost a pause."""
_LONGEST_TURN = 15
_LONG_SPIN_LOOKS = 25  # Intel's OpenMP spins for 0.2 s, and OpenBLAS for about 0.1 s.
_SLOW_RUN = {False: 0.001, True: 0.05}


@dataclass(frozen=True, kw_only=True)
class Rival:
    run: Callable[[], object]
    """What is timed. It returns only when the device has finished."""
    poison: Callable[[], object]
    """Stands in for `reset` before a checked run, and also spoils the output."""
    check: Callable[[], str | None]
    """Says what is wrong with the output, if anything is."""
    reset: Callable[[], object] = lambda: None
    warm_ups: int = 1
    starts_alone: bool = False
    """Whether each turn waits for other rivals' spinning threads to stop, then wakes its own."""
    spins_long: bool = False
    """Whether its threads may spin for a good part of a second. Its turn then ends with a wait."""
    may_drop: bool = False
    """Whether one timing is enough if it is slow, and far behind the fastest rival."""


@dataclass
class Timing:
    status: Status = "ok"
    reason: str = ""
    """Why the status is not "ok"."""
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float | None:
        """The median, or None if there is no result to trust."""
        return median(self.samples) if self.status == "ok" else None


@contextmanager
def recording_failure(timing: Timing) -> Iterator[None]:
    """Turn an error into a status. What a device cannot do is skipped; the rest has failed."""
    try:
        yield
    except HetmemError as error:
        cannot = isinstance(error, UnsupportedError | OutOfMemoryError)
        timing.status, timing.reason = "skipped" if cannot else "failed", str(error)
        timing.samples.clear()


def race(rivals: Mapping[str, Rival], budget: float = 0.5) -> dict[str, Timing]:
    """Time the rivals in about `budget` seconds, or as long as three rounds take.

    They take turns, so that a slow spell of the machine falls on all alike. The first timed run
    of each is checked, and so is the last if the budget allows seven rounds. A budget of 0 is a
    probe: one round.
    """
    timings = {name: Timing() for name in rivals}
    for name, rival in rivals.items():
        with recording_failure(timings[name]):
            _warm_up(rival, budget)
    collecting = gc.isenabled()
    gc.disable()
    try:
        _take_turns([(rivals[name], timings[name]) for name in rivals], budget)
    finally:
        if collecting:
            gc.enable()
    return timings


def _warm_up(rival: Rival, budget: float) -> None:
    rival.reset()
    rival.run()  # Compilation is in this run, so it tells nothing of the cost of the next.
    deadline = perf_counter() + max(2 * budget, _SETTLING_SECONDS)
    for _ in range(rival.warm_ups - 1 if budget else 0):
        rival.reset()
        rival.run()
        if perf_counter() > deadline:
            break


def _take_turns(entries: list[tuple[Rival, Timing]], budget: float) -> None:
    for rival, timing in entries:
        _turn(rival, timing, 1, checked=True)
    entries = [(rival, timing) for rival, timing in entries if timing.status == "ok"]
    if not entries or not budget:
        return
    # A first sample under a millisecond may be mostly noise, and more of them cost nothing.
    hopeless = max(3 * min(timing.samples[0] for _, timing in entries), budget / 20, 1e-3)
    entries = [(r, t) for r, t in entries if not (r.may_drop and t.samples[0] > hopeless)]
    one_round = sum(timing.samples[0] for _, timing in entries)
    most = _MOST_ROUNDS[any(rival.starts_alone for rival, _ in entries)]
    rounds = min(max(int(budget / one_round), _LEAST_ROUNDS), most)
    share = budget / rounds / len(entries)
    # A rival's turns have equal counts, or a fast spell of the machine would outweigh a slow one.
    turns = [(r, t, min(int(share / t.samples[0]) or 1, _LONGEST_TURN)) for r, t in entries]
    for done in range(1, rounds):
        first = done % len(turns)
        for rival, timing, count in turns[first:] + turns[:first]:
            _turn(rival, timing, count, checked=done == rounds - 1 and rounds >= _RECHECKED)


def await_idle(looks: int = 4) -> None:
    """Wait, for 12 ms a look at most, until no thread of this process is using a CPU."""
    # Some systems count CPU time in ticks of 10 ms, so a shorter look could miss a busy thread.
    for _ in range(looks):
        used = process_time()
        sleep(0.012)
        if process_time() - used < 0.002:
            return


def _turn(rival: Rival, timing: Timing, count: int, checked: bool) -> None:
    if timing.status != "ok":
        return
    with recording_failure(timing):
        if rival.starts_alone:
            await_idle()
        # The rival before has left the data elsewhere and the caches cold, and cores that have
        # slept are slow for a millisecond or two. To a slow run that is nothing.
        warm, slow = perf_counter() + 0.002 * rival.starts_alone, _SLOW_RUN[rival.starts_alone]
        while (timing.samples or rival.starts_alone) and min(timing.samples, default=0) < slow:
            rival.reset()
            rival.run()
            if perf_counter() > warm:
                break
        for repeat in range(count):
            checking = checked and not repeat
            (rival.poison if checking else rival.reset)()
            start = perf_counter()
            rival.run()
            end = perf_counter()
            timing.samples.append(end - start)
            if checking and (wrong := rival.check()):
                timing.status, timing.reason = "wrong", wrong
                timing.samples.clear()
                break
    if rival.spins_long:
        await_idle(_LONG_SPIN_LOOKS)
