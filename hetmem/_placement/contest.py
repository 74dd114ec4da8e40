"""Choosing among accelerators, for the launches of one signature.

Each way to run them has a time: a forecast at first, and then what launches have shown. A way is
judged by a hopeful share of that time until it has been timed often, so close ones get tried.

Buffers stay where they are until the time lost by that, over all the kernels that use them, has
paid for their move. So a loop settles where it is fastest as a whole, and does not bounce.
"""

from __future__ import annotations

from math import inf
from typing import Any, Final

from hetmem._placement.history import History

_HOPES: Final[list[float]] = [0.4, 0.6, 0.75, 0.85, 0.9, 0.95, 1.0]
"""By how often a way has been timed, the share of its time that it may yet turn out to take."""
_TIE: Final = 1e-5
_CLEAR_WIN: Final = 0.97
_CURIOSITY: Final = 0.01
"""The share of all time that may go into trying ways again that were found slower."""
_EAGER_TRIALS: Final = 3
"""A first verdict may be a slow spell's, so that share starts doubled this many times."""
_STALE: Final = 1.5
"""A timing that is faster by this ratio shows that the earlier ones were disturbed."""
_WARM_AFTER: Final = 4e-3
"""For this long after a switch, launches find cold caches and sleeping threads."""
_COLD_FOR: Final = 2.0
"""Compiling and allocating add little to a launch of more seconds."""
_MOST_COLD: Final = 3
_MOST_UNSETTLED: Final = 16
_LONGEST_TRIAL: Final = 400
_BAR: Final = 256
"""For how many launches a way that has refused one is left out."""
_SHORT: Final = 3e-4
"""A launch of fewer seconds says little of a rate."""
_SPLITTING: Final = 2e-4
"""The host's own time for a split."""
_LEAST_SHARE: Final = 0.1
_STEPS: Final = 128
"""Cuts fall on so many places, so that the shares' plans are used again."""
_SPLIT_MARGIN: Final = 1.06
"""A split occupies all its devices, so it has to be faster by this ratio."""


class Rate:
    """How fast one kind of device does one kernel's work. It serves launches of all sizes."""

    known: bool = False
    used: bool = False
    """Whether the kernel has run there, and so is likely to be compiled."""

    def __init__(self, guess: float) -> None:
        self.value = guess

    def learn(self, way: Way, seconds: float, sure: bool) -> None:
        """Unless the timing is `sure`, it can only raise the rate.

        A rate that is too high costs one trial. One that is too low keeps its device from any.
        """
        if sure and seconds > max(_SHORT, 1.5 * way.fixed):
            self.value, self.known = way.work / (seconds - way.fixed), True
        else:  # transfers or the launch itself hide the kernel's time
            self.value = max(self.value, way.work / seconds)
            self.known = self.known or (sure and seconds > _SHORT)


class Way:
    """An accelerator, or a split. Its times are those of a launch whose buffers are there already.

    Threads may race on its fields. The worst outcome is a slower choice.
    """

    ready: bool = False
    """Whether a launch can take it without waiting for a compiler."""
    preparing: bool = False
    watched: bool = False
    """Whether a launch is being timed."""
    tried: bool = False
    barred_until: int = 0
    cold: int = 0
    """How many timings in a row have not counted."""
    shunned: bool = False
    """Whether its device has failed. It is then taken only if no other way is left."""
    samples: int = 0
    unsettled: int = 0
    """How many timings in a row were taken while a placement was tried, or a helper compiled."""
    defeats: int = 0
    """How many trials it has had since it last kept its place."""
    fills: bool = True
    """Whether its launches have enough items to occupy the device, and so show its rate."""
    obscured: int = 0
    """How many of its launches could not be timed, since they moved buffers."""
    untimed: float = 0.0
    """The seconds of the launches since the last one that was timed."""
    credit: float = 0.0
    """What it might have saved since it was last taken."""
    toll: float = 0.0
    """What it costs to bring the present launch's buffers there."""
    setup: float = 0.0
    """What its first launch is taken to spend on starting the device and compiling."""
    hidden: float = 0.0
    """The part of a timed launch that is not spent if nobody waits for it."""
    unknown: float = 0.0
    """The work that it may have besides, in loops whose length the data decides."""
    staging: float = 0.0
    """What its host copies add in a split, where they get only one thread."""
    hardware: object = None
    cuts: Any = None
    """For a split: each engine with the share of the rows at which its part ends."""

    def __init__(self, engine: Any, fixed: float, work: float, rate: Rate) -> None:
        self.engine = engine
        """None for a split."""
        self.fixed, self.work, self.rate = fixed, work, rate
        """Its forecast is `fixed + work / rate`. Units that it leaves idle count as work."""
        self.times: list[float] = []
        self.seconds = self.hope = self.doubt = inf
        """Its likely time; the least that it may turn out to be; and that with `unknown` work."""

    @property
    def learning(self) -> bool:
        return self.samples < len(_HOPES) - 1

    def assess(self) -> None:
        times = self.times
        if times:
            seconds, unknown = _typical(times), 0.0
        else:
            seconds = self.fixed + self.work / self.rate.value
            unknown = 0.0 if self.rate.known else self.unknown / self.rate.value
        seconds = max(seconds - self.hidden, 0.0) * (_SPLIT_MARGIN if self.engine is None else 1.0)
        hope = _HOPES[min(self.samples + self.obscured, len(_HOPES) - 1)]
        if self.engine is None:  # its forecast is the best that it could do
            hope = max(hope, 0.85) if self.times else 1.0
        self.seconds, self.hope, self.doubt = seconds, seconds * hope, seconds + unknown


class Contest:
    """The ways of one signature. `items` is the size of the launch that their times are for."""

    split: Way | None = None
    latest: Way | None = None
    wanted: Way | None = None
    """A way that would be tried if it were `ready`."""
    _trial: int = 0
    """How many more launches `latest` gets, unless they give its timings sooner."""
    _streak: float = 0.0
    """The seconds that have been timed since `latest` changed."""
    _counted: int = 0
    _launches: int = 0

    def __init__(self, ways: list[Way], items: float, splits: bool) -> None:
        self.singles = ways
        self.ways = list(ways)
        self.items = items
        if splits and len({way.hardware for way in ways}) > 1:
            self.split = Way(None, inf, 0.0, Rate(1.0))
            self.split.setup = sum(way.setup for way in ways)
            self.ways.append(self.split)
        self._reassess()

    def _reassess(self) -> None:
        for way in self.singles:
            way.assess()
        split = self.split
        if split is not None:
            if not split.tried:
                self._plan_split(split)
            split.assess()

    def _plan_split(self, split: Way) -> None:
        best: dict[object, Way] = {}
        for way in [way for way in self.singles if not way.shunned] or self.singles[:1]:
            if way.hardware not in best or way.doubt < best[way.hardware].doubt:
                best[way.hardware] = way
        speeds = [(way.engine, 1 / max(way.doubt + way.staging, 1e-6)) for way in best.values()]
        least = _LEAST_SHARE * sum([speed for _, speed in speeds])
        speeds = [pair for pair in speeds if pair[1] >= least]
        split.cuts = cuts_of(speeds)
        total: float = sum([speed for _, speed in speeds])
        split.fixed = 1 / total + _SPLITTING if len(speeds) > 1 else inf

    def follow(self, cuts: Any) -> None:
        """Split where another launch has, if its engines can all run this one."""
        split, ways = self.split, {way.engine: way for way in self.singles if not way.shunned}
        if split is not None and all(engine in ways for engine, _ in cuts):
            split.cuts, longest, start = cuts, 0.0, 0.0
            for engine, end in cuts:
                longest, start = max(longest, (end - start) * ways[engine].doubt), end
            split.fixed = longest + _SPLITTING
            split.assess()

    def shun(self, way: Way, shunned: bool) -> None:
        way.shunned = shunned
        if self.split is not None:
            self.split.times, self.split.samples, self.split.tried = [], 0, False
        self._reassess()

    def might_split(self) -> bool:
        """Whether a split could be the fastest way, leaving tolls aside."""
        split = self.split
        if split is None or split is self.latest:
            return split is not None and split.hope < inf
        for way in self.singles:
            if way.seconds < (split.hope / 2 if split.times else split.hope):
                return False
        return True

    def pick(self, histories: list[History] | None) -> Way:
        """Set each way's `toll` first. `histories` are those of the buffers that stay."""
        self._launches += 1
        latest, stay, least = self.latest, None, inf
        if latest is not None and self._trial and latest.barred_until < self._launches:
            self._trial -= 1
            if latest.toll <= latest.seconds / 10:  # else other kernels want its buffers elsewhere
                return latest
            self._trial = 0
        for way in self.ways:
            cost = way.doubt * (_CLEAR_WIN if way is latest else 1.0) + way.toll
            if way.ready and cost < least and way.barred_until < self._launches:
                stay, least = way, cost
        if stay is None:
            return self._first(histories is not None)
        best, most = stay, 0.0
        for way in self.ways:
            if way is not stay and way.barred_until < self._launches:
                lead = self._lead(stay, way, histories)
                if lead > most:
                    best, most = way, lead
        if best is not stay:
            best.credit, self._trial = 0.0, _trial_of(best) + _MOST_COLD
            best.defeats += bool(best.times) and not 0 < best.unsettled <= _MOST_UNSETTLED
        elif best is latest:
            best.defeats = 0
        for past in histories or _NO_HISTORIES:
            if past.credit is not None:
                past.credit.pop(best.engine, None)
            if best is not stay:  # so that placement moves it at once
                past.rent = max(past.rent, best.toll)
        return best

    def _first(self, has_buffers: bool) -> Way:
        """Compiling takes longer than moving most buffers, but only once."""
        best, least = self.ways[0], inf
        for way in self.ways:
            cost = way.doubt + way.toll + (0.0 if has_buffers and not way.toll else way.setup)
            cost += 1e6 * (way.barred_until >= self._launches)
            if cost < least:
                best, least = way, cost
        return best

    def _lead(self, stay: Way, way: Way, histories: list[History] | None) -> float:
        """By how much a way is now to be preferred to that which costs this launch the least."""
        gain = stay.seconds - way.hope
        gain = gain if abs(gain) >= _TIE else 0.0
        lead = gain + stay.toll - way.toll
        has_the_data = not way.toll and stay.toll > 0
        if histories is not None:
            lead += _account(histories, way.engine, gain)
            if lead <= 0 and has_the_data:  # only a launch that moves nothing can be timed
                lead = 5 * _CURIOSITY * (stay.seconds + stay.toll)
        elif lead <= 0 and way.seconds - stay.seconds > _TIE:
            unproven = way.rate.used and not way.samples
            if unproven or way.seconds < 9 * stay.seconds:
                eagerness = 1 << max(_EAGER_TRIALS - way.defeats, 0) if way.rate.used else 1
                lead = _CURIOSITY * eagerness * stay.seconds - way.toll
        if not lead > 0:
            return 0.0
        way.credit += lead
        if not way.ready and lead < way.setup and not has_the_data:
            is_worth_starting = gain > 0 or histories is not None or way.credit >= way.setup
            self.wanted = way if is_worth_starting else self.wanted
            return 0.0
        loss = way.doubt - stay.doubt
        if gain <= 0:  # it is only curiosity, or the tolls
            loss = max(loss, stay.seconds / 4 * (histories is None))
        return lead if way.credit >= loss * (_trial_of(way) if way.times else 1) else 0.0

    def take(self, way: Way) -> None:
        if way is not self.latest:
            self.latest, self._streak, self._counted = way, 0.0, 0
        way.ready = way.rate.used = True
        way.untimed += way.seconds

    def is_due(self, way: Way, every: float) -> bool:
        """Whether to time this launch. Once a way is known, one in so many seconds is."""
        due = way.learning or self._trial > 0 or way.untimed > every
        return due and not way.watched and len(self.ways) > 1

    def record(
        self, way: Way, seconds: float, scale: float, cold: bool, settled: bool = True
    ) -> None:
        """A timing that does not count may still show a way to be fast.

        `scale` brings it to `items`. A `cold` launch has also compiled, or grown a pool. One that
        is not `settled` stands only until there is a better one, unless they go on so.
        """
        way.cold, way.unsettled = way.cold + 1 if cold else 0, 0 if settled else way.unsettled + 1
        settled = settled or way.unsettled > _MOST_UNSETTLED
        if cold and seconds < _COLD_FOR and way.cold <= _MOST_COLD:
            counts = False
        else:
            # Only a trial is cut short by a slow timing. Any other way goes on being timed.
            self._streak += seconds if self._trial else max(seconds, _WARM_AFTER / 3)
            counts = self._streak > _WARM_AFTER
        if (counts and (settled or not way.times)) or seconds * scale < way.seconds:
            stale = bool(way.times) and _STALE * seconds * scale < _typical(way.times)
            way.times = [seconds * scale] if stale else [*way.times[-4:], seconds * scale]
            if way.engine is not None:
                sure = counts and way.fills and not (cold or way.unsettled)
                way.rate.learn(way, _typical(way.times), sure)
        if counts:
            way.samples, self._counted = way.samples + settled, self._counted + 1
            if self._counted * seconds > _WARM_AFTER or self._counted >= 3:
                self._trial = 0
        self._reassess()

    def record_with_toll(self, way: Way, seconds: float) -> None:
        """A launch that also moved buffers shows only that the way takes no longer."""
        way.obscured += 1
        if seconds < way.seconds:
            way.times = [*way.times[-4:], seconds]
        self._reassess()

    def bar(self, way: Way, for_good: bool = False) -> None:
        way.barred_until = 1 << 60 if for_good else self._launches + _BAR


_NO_HISTORIES: Final[list[History]] = []


def _account(histories: list[History], key: object, gain: float) -> float:
    """Share a gain or a loss among buffers, and give what they had to their credit before."""
    before, each = 0.0, gain / len(histories)
    for past in histories:
        credit = past.credit
        if credit is None:
            if each <= 0:
                continue
            credit = past.credit = {}
        saved = credit.get(key, 0.0)
        before += saved
        credit[key] = max(saved + each, 0.0)
    return before


def cuts_of(speeds: list[tuple[Any, float]]) -> Any:
    """Rows in proportion to the speeds."""
    total: float = sum([speed for _, speed in speeds])
    cuts, reached = [], 0.0
    for engine, speed in speeds:
        reached += speed / total
        cuts.append((engine, round(reached * _STEPS) / _STEPS))
    return (*cuts[:-1], (cuts[-1][0], 1.0))


def rebalanced(cuts: Any, seconds: list[float]) -> Any:
    """Cuts at which parts that took so long would end more nearly together."""
    speeds, start = [], 0.0
    for (engine, end), taken in zip(cuts, seconds, strict=True):
        speeds.append((engine, max(end - start, 0.02) * (max(seconds) / taken) ** 0.7))
        start = end
    return cuts_of(speeds)


def _typical(times: list[float]) -> float:
    """Noise only adds, but the least of several timings may be luck."""
    return sorted(times)[len(times) // 3]


def _trial_of(way: Way) -> int:
    """About how many launches it takes to time a way."""
    return min(int(_WARM_AFTER / max(way.seconds, _TIE)) + 1, _LONGEST_TRIAL)
