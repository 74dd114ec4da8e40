"""Deciding from trials whether a figure got worse.

A trial compares two fresh processes, so neither a slow spell of the machine nor one process's
unlucky memory layout can decide alone. Trials go on until the votes settle the matter.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

Verdict = Literal["slower", "same", "open", "noisy"]

THRESHOLD = 1.15
"""Halfway to a slowdown of 30%, which must be caught."""
MOST_TRIALS = 16
_LEAD, _MOST_PAIRS = 5, 41
# A vote against counts double, so noise that fakes one vote in four convicts less than one figure
# in 2,000, while a slowdown that shows in nine trials of ten is missed about one time in 30.
_FOR, _AGAINST, _CONVICTED, _CLEARED = 1, -2, 6, -4


def enough(pairs: Sequence[float], threshold: float = THRESHOLD) -> bool:
    """Whether a trial may end: its pairs of turns clearly lean one way. Noise makes it longer."""
    lead = sum(1 if found > threshold else -1 for found in pairs)
    return abs(lead) >= _LEAD or len(pairs) >= _MOST_PAIRS


def judge(ratios: Sequence[float], threshold: float = THRESHOLD) -> Verdict:
    score = sum(_FOR if found > threshold else _AGAINST for found in ratios)
    if score >= _CONVICTED:
        return "slower"
    if score <= _CLEARED:
        return "same"
    return "open" if len(ratios) < MOST_TRIALS else "noisy"


def moves_more(name: str, base: Mapping[str, int], head: int) -> bool:
    """`auto` may choose otherwise in each process, so it may move as much as any placement did."""
    return head > (max(base.values()) if name == "auto" else base[name])
