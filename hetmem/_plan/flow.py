"""How data flows through a graph: its distinct views, and which calls must keep their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from hetmem._memory.operand import Operand
from hetmem._memory.tracker import READS, WRITES
from hetmem._plan.nodes import Node, is_temporary
from hetmem._plan.slots import overlap

LONGEST = 128
"""Kernels in a chain. No interrupt can stop a chunk between two of them."""
TOO_LONG = f"a stage has at most {LONGEST} kernels"
_LOOK_AHEAD = 64
"""How many calls a run of calls may pass over, to take in a later one."""
_PRINTS = 1
"""The bit that stands for the standard output. View n has the bit n + 1."""


class Use(NamedTuple):
    """A call's views by number, each in a mode."""

    views: Sequence[int]
    modes: Sequence[int]
    touched: int
    """A bit for each of its views."""
    changed: int
    """A bit for each view that meets one that it writes."""

    def conflicts(self, other: Use) -> bool:
        return bool(self.changed & other.touched or other.changed & self.touched)


class Flow:
    """Which of a graph's views share bytes."""

    def __init__(self, views: Sequence[Operand]) -> None:
        self.views = views
        self._meets = [2 << number for number in range(len(views))]
        reaching: list[int] = []
        for number in sorted(range(len(views)), key=lambda number: views[number].start):
            reaching = [other for other in reaching if views[other].stop > views[number].start]
            for other in reaching:
                if overlap(views[other], views[number]):
                    self._meets[number] |= 2 << other
                    self._meets[other] |= 2 << number
            reaching.append(number)

    def meets(self, a: int, b: int) -> bool:
        """Whether two views are the same, or share a byte."""
        return bool(self._meets[a] >> b & 2)

    def is_met(self, view: int, use: Use) -> bool:
        """Whether a use touches any byte of a view."""
        return bool(self._meets[view] & use.touched)

    def use(self, node: Node, views: Sequence[int]) -> Use:
        touched = changed = _PRINTS if node.form is not None and node.form.prints else 0
        for view, mode in zip(views, node.modes, strict=True):
            touched |= 2 << view
            changed |= self._meets[view] if mode & WRITES else 0
        return Use(views, node.modes, touched, changed)

    def is_local(self, view: int, order: Sequence[Use], start: int, stop: int) -> bool:
        """Whether a view is of a temporary whose contents matter only in `order[start:stop]`."""
        operand = self.views[view]
        return (
            is_temporary(operand)
            and operand.nbytes > 0
            and self._is_dead(view, order, start)
            and self._is_dead(view, order, stop)
        )

    def _is_dead(self, view: int, order: Sequence[Use], at: int) -> bool:
        """Whether nothing from this call on can read what the earlier ones left in a view."""
        if not any(order[k].changed >> view & 2 for k in range(at - 1, -1, -1)):
            return True
        for k in range(at, len(order)):
            if (use := order[k]).touched & self._meets[view]:
                met = [p for p in zip(use.views, use.modes, strict=True) if self.meets(view, p[0])]
                if any(mode & READS for _, mode in met):
                    return False
                if any(other == view or self.views[other].whole for other, _ in met):
                    return True
        return True


Obstacle = Callable[[list[int]], str | None]
"""Why some calls cannot run together, or None if they can."""


def gather(
    calls: Sequence[int], uses: Sequence[Use], obstacle: Obstacle, strangers: bool = False
) -> Iterator[tuple[list[int], str | None]]:
    """Put calls in runs, in an order that gives the same result as their own.

    Each run comes with the obstacle that kept out the first call that had to follow it. Calls that
    share no array are put together only with `strangers`.
    """
    waiting = list(calls)
    while waiting:
        opening = _opening(waiting, uses, obstacle, strangers)
        run, early, late = waiting[:opening], list[int](), list[int]()
        ended, held, passed = None, together(run, uses), _NO_USE
        for count, call in enumerate(waiting[opening:], opening):
            use = uses[call]
            if len(late) + len(early) >= _LOOK_AHEAD:
                late += waiting[count:]
                break
            if not use.conflicts(passed):
                follows = use.conflicts(held)
                related = strangers or follows or use.touched & held.touched
                found = obstacle([*run, call]) if related else None
                if related and found is None:
                    run.append(call)
                    # What was passed over as unrelated may now turn out to feed the run.
                    for part in _feeding(use, early, uses):
                        if obstacle(sorted(run + part)) is None:
                            run, early = sorted(run + part), [k for k in early if k not in part]
                    held = together(run, uses)
                    continue
                if not follows:
                    early.append(call)
                    continue
                ended = ended or found
            late.append(call)
            passed = _both(passed, use)
        first: list[int] = []
        for call in reversed(early):
            if uses[call].conflicts(held):
                first.insert(0, call)
                held = _both(held, uses[call])
            else:
                late.append(call)
        yield from gather(first, uses, obstacle, strangers)
        yield run, ended
        waiting = sorted(late)


def _opening(calls: list[int], uses: Sequence[Use], obstacle: Obstacle, strangers: bool) -> int:
    """How many of the first calls can run together. It searches, since each question is costly."""
    most, held = 1, uses[calls[0]]
    for call in calls[1:LONGEST]:
        if not (strangers or uses[call].touched & held.touched or uses[call].conflicts(held)):
            break
        most, held = most + 1, _both(held, uses[call])
    good = 1
    while good < most:
        trial = min(2 * good, most)
        if obstacle(calls[:trial]) is not None:
            break
        good = trial
    else:
        return good
    while trial - good > 1:
        middle = (good + trial) // 2
        good, trial = (middle, trial) if obstacle(calls[:middle]) is None else (good, middle)
    return good


_NO_USE = Use((), (), 0, 0)


def _both(a: Use, b: Use) -> Use:
    return Use((), (), a.touched | b.touched, a.changed | b.changed)


def together(calls: Sequence[int], uses: Sequence[Use]) -> Use:
    return reduce(_both, (uses[call] for call in calls), _NO_USE)


def _feeding(use: Use, calls: Sequence[int], uses: Sequence[Use]) -> list[list[int]]:
    """Of the sets of these calls that are independent of each other, those that a use follows."""
    parts: list[list[int]] = []
    for call in calls:
        met = [part for part in parts if uses[call].conflicts(together(part, uses))]
        parts = [part for part in parts if part not in met]
        parts.append([*(other for part in met for other in part), call])
    return [part for part in parts if use.conflicts(together(part, uses))]
