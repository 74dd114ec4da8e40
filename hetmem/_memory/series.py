"""Driver launches that go together, and may pass values through their timeline's scratch memory."""

from __future__ import annotations

from typing import Any, Final

from hetmem._errors import HetmemError
from hetmem._memory.process import call_driver
from hetmem._memory.timeline import Timeline

REPLAYED_FROM: Final = 4
"""Binding a sequence costs about as much as the runs before this one could have saved."""
_FEWEST_REPLAYED: Final = 2


class _Bound:
    def __init__(self, launches: list[Any]) -> None:
        self.launches = launches
        self.runs = 0


class Series:
    """Each launch is as a formula gave it, with None for the scratch memory.

    No other command may come between them, since all the timeline's series use the same memory.
    A series that keeps being run becomes one launch, if the device can bind it as a sequence.
    """

    def __init__(self, launches: list[Any], nbytes: int) -> None:
        self._launches = launches
        self._nbytes = nbytes
        self._bound: dict[Timeline | None, _Bound] = {}
        """If it uses no scratch memory, all timelines share the entry for None."""

    def next_run(self, timeline: Timeline) -> list[Any]:
        """What the timeline's stream is to launch, in order."""
        key = timeline if self._nbytes else None
        bound = self._bound.get(key)
        if bound is None:
            bound = self._bound[key] = _Bound(self._bind(timeline))
        bound.runs += 1
        if bound.runs == REPLAYED_FROM and len(bound.launches) >= _FEWEST_REPLAYED:
            try:  # noqa: SIM105 - mypyc compiles this
                bound.launches = [call_driver(timeline.device.bind_sequence, bound.launches)]
            except HetmemError:
                pass  # They still run singly, and so report a device that has failed.
        return bound.launches

    def _bind(self, timeline: Timeline) -> list[Any]:
        scratch, bound = timeline.scratch(self._nbytes) if self._nbytes else None, []
        for compiled, groups, group, given in self._launches:
            arguments = tuple([scratch if each is None else each for each in given])
            bound.append(call_driver(compiled[0].bind, groups, group, arguments))
        return bound
