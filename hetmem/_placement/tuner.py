"""Ranking close choices by the timings of the launches that a program makes anyway."""

from __future__ import annotations

from collections import deque
from math import inf

_ANOTHER_TRIAL = (2.5, 1.6)
"""A choice gets one trial, and one more for each of these ratios to the best that it is within."""
_BRIEF, _SECOND_LOOK = 1e-3, 3
"""Brief launches speed up as a program warms up, so close choices then get more trials each."""
_MOST_COLD = 2
_CLEAR_WIN = 0.97
_DRIFT = 1.5
"""If the winner's time stays off by this ratio, the data or the machine's load has changed."""


class Tuner:
    """Picks among choices, of which the model likes the first best.

    The first launches take the model's choice, so a launch that is not repeated never pays for a
    trial. Threads may race on the counts: the worst outcome is an extra trial.
    """

    def __init__(self, choices: int) -> None:
        self._least, self._most = -inf, inf
        self._patience = 2.0
        self._start(choices)

    def _start(self, choices: int) -> None:
        self._timings: list[deque[float]] = [deque(maxlen=5) for _ in range(choices)]
        self._cold, self._trials = [0] * choices, [0] * choices
        self.pick = self._strays = 0
        self.learning = choices > 1

    def time(self, choice: int) -> float | None:
        """A low one of its recent timings, since noise only adds; but of several, not the least."""
        timings = sorted(self._timings[choice])
        return timings[len(timings) // 3] if timings else None

    def record(self, choice: int, seconds: float, cold: bool) -> None:
        """`cold` says that the launch also compiled or grew a pool, which later ones will not."""
        if self.learning:
            self._learn(choice, seconds, cold)
        elif self._least < seconds < self._most:
            self._strays = 0
        else:
            self._strays += 1
            if self._strays >= self._patience:
                self._start(len(self._trials))

    def _learn(self, choice: int, seconds: float, cold: bool) -> None:
        if cold and self._cold[choice] < _MOST_COLD:
            self._cold[choice] += 1
            return
        self._timings[choice].append(seconds)
        self._trials[choice] += 1
        times = [self.time(n) or inf for n in range(len(self._timings))]
        best = min(times)
        due = [1 + sum(time < best * within for within in _ANOTHER_TRIAL) for time in times]
        close = [n for n, count in enumerate(due) if count > len(_ANOTHER_TRIAL)]
        rounds = [*enumerate(due)]
        if best < _BRIEF and len(close) > 1:
            rounds += [(n, due[n] + _SECOND_LOOK) for n in close]
        for number, count in rounds:
            if self._trials[number] < count or times[number] == inf:
                self.pick = number
                return
        self.pick = next(n for n, time in enumerate(times) if time * _CLEAR_WIN <= best)
        self._least, self._most = best / _DRIFT, best * _DRIFT
        # Trials must stay a small share of all launches, however dear and however often called for.
        self._patience = 2 * self._patience + sum(times) / best
        self.learning = False
