"""Deciding from trials whether a figure got worse.

A trial compares two fresh processes, so neither a slow spell of the machine nor one process's
unlucky memory layout can decide alone. Trials go on until the votes settle the matter.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Literal

Verdict = Literal["slower", "same", "open", "noisy"]

THRESHOLD = 1.15
"""Halfway to a slowdown of 30%, which must be caught."""
MOST_TRIALS = 16
# A vote against counts double, so noise that fakes one vote in four convicts less than one figure
# in 2,000, while a slowdown that shows in nine trials of ten is missed about one time in 30.
_FOR, _AGAINST, _CONVICTED, _CLEARED = 1, -2, 6, -4


def ratio(base: Sequence[Sequence[float]], head: Sequence[Sequence[float]]) -> float:
    """Head's time over base's, from the samples of each one's turns.

    Noise only adds time, so a turn counts as its fastest sample. Turns that were neighbours in
    time met the same machine, so they are compared in pairs.
    """
    return median(min(new) / min(old) for old, new in zip(base, head, strict=True))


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
