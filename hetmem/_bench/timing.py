"""Timing rivals against each other: warmed up, in turns, and with their results checked."""

import gc
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import median
from time import perf_counter, process_time, sleep
from typing import Any, Literal

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.internals import is_interrupt

Tell = Callable[[str], object]
"""Hears the name of each rival as its turn starts."""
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


@dataclass(frozen=True)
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


def writing(run: Callable[[], object], output: Any, expected: Any, **parts: Any) -> Rival:
    """A rival that leaves its result in an ndarray."""
    parts.setdefault("check", partial(arrays.difference, output, expected))
    return Rival(run=run, poison=partial(arrays.fill, output, arrays.POISON), **parts)


def placed(placement: str, **parts: Any) -> Rival:
    """A rival that is one placement of some work."""
    settles = placement in ("auto", "stream")
    return Rival(**parts, warm_ups=SETTLING_RUNS if settles else 1, may_drop=placement != "auto")


@dataclass(frozen=True)
class Decision:
    argument: str
    placement: str
    reason: str


@dataclass
class Timing:
    status: Status = "ok"
    reason: str = ""
    """Why the status is not "ok"."""
    samples: list[float] = field(default_factory=list)
    moved: int | None = None
    """The bytes that one run transfers. This and the rest are known if a run was traced."""
    bytes_to_device: int | None = None
    bytes_to_host: int | None = None
    decisions: tuple[Decision, ...] = ()
    accelerators: tuple[str, ...] = ()

    @property
    def seconds(self) -> float | None:
        """The median, or None if there is no result to trust."""
        return median(self.samples) if self.status == "ok" else None


def explained(error: BaseException) -> str:
    """An error in words. Any but hetmem's own has the last line of the user's that it passed."""
    if isinstance(error, hm.HetmemError):
        return str(error)
    ours = (*sysconfig.get_paths().values(), *hm.__path__, str(Path(__file__).parent), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = "".join(f" ({Path(f.filename).name}, line {f.lineno})" for f in theirs[-1:])
    return f"{type(error).__name__}: {error}{where}"


@contextmanager
def recording_failure(timing: Timing) -> Iterator[None]:
    """Turn an error into a status. What a device cannot do is skipped; the rest has failed."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error):
            raise
        cannot = isinstance(error, hm.UnsupportedError | hm.OutOfMemoryError)
        timing.status, timing.reason = "skipped" if cannot else "failed", explained(error)
        timing.samples.clear()


class Contest:
    """One cell of a scenario. A rival that fails, at any stage, costs the others nothing.

    A scenario is a function `prepare(stack, *arguments)`. It sets the cell up, leaves what must be
    undone on the `ExitStack`, and returns a function from a rival's name to its `Rival`.
    """

    def __init__(self, prepare: Callable[..., Callable[[Any], Rival]], *arguments: Any) -> None:
        self.stack = ExitStack()
        self._prepared = cache(partial(prepare, self.stack, *arguments))
        self._rivals: dict[str, Rival] = {}

    def run(
        self,
        names: Sequence[str],
        budget: float,
        traced: Collection[str] = (),
        skip: Mapping[str, str] = {},
        tell: Tell = lambda _: None,
    ) -> dict[str, Timing]:
        """`skip` gives reasons not to run some. The `traced` run once more, to show what moves."""
        timings = {n: Timing("skipped", skip[n]) if n in skip else Timing() for n in names}
        for name in (name for name in names if name not in skip):
            with recording_failure(timings[name]):
                self._rivals[name] = self._prepared()(name)
        timings |= race(self._rivals, budget, tell)
        for name, timing in timings.items():
            if name in traced and timing.status == "ok":
                with recording_failure(timing):
                    _trace(self._rivals[name], timing)
        return timings

    def once(self, names: Sequence[str], *options: Any) -> dict[str, Timing]:
        """`run`, and then undo the cell. Closing a buffer raises what its launches left behind."""
        timings, whole = {}, Timing()
        with recording_failure(whole), self.stack:
            timings = self.run(names, *options)
        sound = whole.status == "ok"
        return {n: t if (t := timings.get(n)) and (sound or t.reason) else whole for n in names}

    def turn(self, name: str, seconds: float) -> list[float]:
        """More samples of one rival. The first run only wakes the threads and warms the caches."""
        rival, samples, deadline = self._rivals[name], list[float](), perf_counter() + seconds
        with _no_collection():
            while len(samples) < 2 or perf_counter() < deadline:
                samples.append(_timed(rival, rival.reset))
        return samples[1:]


def _trace(rival: Rival, timing: Timing) -> None:
    rival.reset()
    with hm.trace() as seen:
        rival.run()
    timing.moved = sum(transfer.nbytes for transfer in seen.transfers)
    timing.bytes_to_device, timing.bytes_to_host = seen.bytes_to_device, seen.bytes_to_host
    decisions = (Decision(d.argument, d.placement, d.reason) for d in seen.decisions)
    timing.decisions = tuple(dict.fromkeys(decisions))
    timing.accelerators = tuple({getattr(d, "accelerator", ""): 0 for d in seen.decisions})


@contextmanager
def _no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _timed(rival: Rival, before: Callable[[], object]) -> float:
    before()
    start = perf_counter()
    rival.run()
    return perf_counter() - start


def race(
    rivals: Mapping[str, Rival], budget: float = 0.5, tell: Tell = lambda _: None
) -> dict[str, Timing]:
    """Time the rivals in about `budget` seconds, or as long as three rounds take.

    They take turns, so that a slow spell of the machine falls on all alike. The first timed run
    of each is checked, and so is the last if the budget allows seven rounds. A budget of 0 is a
    probe: one round.
    """
    timings = {name: Timing() for name in rivals}
    for name, rival in rivals.items():
        tell(name)
        with recording_failure(timings[name]):
            _warm_up(rival, budget)
    with _no_collection():
        for name, count, checked in _turns(rivals, timings, budget):
            tell(name)
            _turn(rivals[name], timings[name], count, checked)
    return timings


def _warm_up(rival: Rival, budget: float) -> None:
    _timed(rival, rival.reset)  # Compilation is in this run, so it tells nothing of the next.
    deadline = perf_counter() + max(2 * budget, _SETTLING_SECONDS)
    for _ in range(rival.warm_ups - 1 if budget else 0):
        _timed(rival, rival.reset)
        if perf_counter() > deadline:
            break


def _turns(
    rivals: Mapping[str, Rival], timings: Mapping[str, Timing], budget: float
) -> Iterator[tuple[str, int, bool]]:
    """Whose turn is next, its count of runs, and whether it is checked."""
    yield from ((name, 1, True) for name in rivals)
    first = {name: timing.samples[0] for name, timing in timings.items() if timing.status == "ok"}
    if not first or not budget:
        return
    # A first sample under a millisecond may be mostly noise, and more of them cost nothing.
    hopeless = max(3 * min(first.values()), budget / 20, 1e-3)
    first = {name: t for name, t in first.items() if not (rivals[name].may_drop and t > hopeless)}
    most = _MOST_ROUNDS[any(rivals[name].starts_alone for name in first)]
    rounds = min(max(int(budget / sum(first.values())), _LEAST_ROUNDS), most)
    share = budget / rounds / len(first)
    # A rival's turns have equal counts, or a fast spell of the machine would outweigh a slow one.
    turns = [(name, min(int(share / t) or 1, _LONGEST_TURN)) for name, t in first.items()]
    for done in range(1, rounds):
        at, checked = done % len(turns), done == rounds - 1 and rounds >= _RECHECKED
        yield from ((name, count, checked) for name, count in turns[at:] + turns[:at])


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
            _timed(rival, rival.reset)
            if perf_counter() > warm:
                break
        for repeat in range(count):
            checking = checked and not repeat
            timing.samples.append(_timed(rival, rival.poison if checking else rival.reset))
            if checking and (wrong := rival.check()):
                timing.status, timing.reason = "wrong", wrong
                timing.samples.clear()
                break
    if rival.spins_long:
        await_idle(_LONG_SPIN_LOOKS)
