"""Driver launches that go together, and may pass values through their timeline's scratch memory."""

from __future__ import annotations

from typing import Any

from hetmem._memory.process import call_driver
from hetmem._memory.timeline import Timeline


class Series:
    """Each launch is as a formula gave it, with None for the scratch memory.

    No other command may come between them, since all the timeline's series use the same memory.
    """

    def __init__(self, launches: list[Any], nbytes: int) -> None:
        self._launches = launches
        self._nbytes = nbytes
        self._bound: dict[Timeline, list[Any]] = {}

    def bound_on(self, timeline: Timeline) -> list[Any]:
        bound = self._bound.get(timeline)
        if bound is None:
            scratch, bound = timeline.scratch(self._nbytes) if self._nbytes else None, []
            for compiled, groups, group, given in self._launches:
                arguments = tuple([scratch if each is None else each for each in given])
                bound.append(call_driver(compiled[0].bind, groups, group, arguments))
            self._bound[timeline] = bound
        return bound
