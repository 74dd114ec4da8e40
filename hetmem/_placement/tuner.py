"""Ranking close choices by the timings of the launches that a program makes anyway."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from math import inf

from hetmem._placement.tuning import (
    ANOTHER_TRIAL,
    BRIEF,
    CLEAR_WIN,
    DRIFT,
    MOST_COLD,
    SECOND_LOOK,
    TRIAL_SHARE,
)


class Tuner:
    """Picks among choices, of which the model likes the first best.

    The first launches take the model's choice. Given what each choice's first trial may cost, a
    trial waits until the launches so far have earned that much. Threads may race on the counts:
    the worst outcome is an extra trial.
    """

    def __init__(self, choices: int, first_costs: Sequence[float] = ()) -> None:
        self._least, self._most = -inf, inf
        self._patience = 2.0
        self._first_costs = list(first_costs) or [0.0] * choices
        self._earned = 0.0 if first_costs else inf
        self._start(choices)

    def _start(self, choices: int) -> None:
        self._timings: list[deque[float]] = [deque(maxlen=5) for _ in range(choices)]
        self._cold, self._trials = [0] * choices, [0] * choices
        self.pick = self.fastest = self._strays = 0
        self._due = self._best = 0.0
        self.learning = choices > 1

    @property
    def trying(self) -> bool:
        """Whether the next launch is a trial, and does not just earn one."""
        return self.learning and self._earned >= self._due

    def time(self, choice: int) -> float | None:
        """A low one of its recent timings, since noise only adds; but of several, not the least."""
        timings = sorted(self._timings[choice])
        return timings[len(timings) // 3] if timings else None

    def record(self, choice: int, seconds: float, cold: bool) -> None:
        """`cold` says that the launch also compiled or grew a pool, which later ones will not."""
        if not self.learning:
            self._strays = 0 if self._least < seconds < self._most else self._strays + 1
            if self._strays >= self._patience:
                self._start(len(self._trials))
        elif not self.trying:
            self._earned += 0.0 if cold else TRIAL_SHARE * seconds
            self._timings[choice].append(seconds)
        else:
            self._learn(choice, seconds, cold)

    def _learn(self, choice: int, seconds: float, cold: bool) -> None:
        self._first_costs[choice] = self._due = 0.0
        if choice and self._best:
            self._earned -= max(seconds - self._best, 0.0)
            self._due = -inf  # a trial that has begun is finished
        if cold and self._cold[choice] < MOST_COLD:
            self._cold[choice] += 1
            self._due = -inf
            return
        self._earned += TRIAL_SHARE * seconds
        self._timings[choice].append(seconds)
        self._trials[choice] += 1
        times = [self.time(n) or inf for n in range(len(self._timings))]
        self._best = best = min(times)
        self.fastest = next(n for n, time in enumerate(times) if time * CLEAR_WIN <= best)
        self.pick = self.fastest
        due = [1 + sum(time < best * within for within in ANOTHER_TRIAL) for time in times]
        close = [n for n, count in enumerate(due) if count > len(ANOTHER_TRIAL)]
        rounds = [*enumerate(due)]
        if best < BRIEF and len(close) > 1:
            rounds += [(n, due[n] + SECOND_LOOK) for n in close]
        for number, count in rounds:
            if self._trials[number] < count or times[number] == inf:
                self._due = self._first_costs[number] if number != self.pick else -inf
                if self._earned >= self._due:
                    self.pick = number
                return
        self._least, self._most = best / DRIFT, best * DRIFT
        # Trials must stay a small share of all launches, however dear and however often called for.
        self._patience = 2 * self._patience + sum(times) / best
        self.learning = False
