"""Remembers who touched each element, to find data races.

Two accesses race if different work-items make them, they are not both loads or both atomics, and
no barrier lies between them. Only work-items of one group can have a barrier between them.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Access = Literal["reads", "writes", "atomically updates", "reduces into"]
_CONFLICTS: dict[Access, tuple[Access, ...]] = {
    "reads": ("writes", "atomically updates"),
    "writes": ("writes", "atomically updates", "reads"),
    "atomically updates": ("writes", "reads"),
}
_ALONE, _SAME_GROUP, _OTHER_GROUP = 0, 1, 2


class Visitors(NamedTuple):
    """The lanes that make one access. Items count from 1, and so 0 is nobody."""

    keys: Array
    items: Array
    epochs: Array
    """How many barriers each one's group has passed."""


class Race(NamedTuple):
    lane: int
    """A position among the visitors."""
    other: Access
    site: int
    same_group: bool


class _Log:
    """The accesses of one kind. For each element: the latest, and who else came, at worst."""

    def __init__(self, size: int) -> None:
        # Zeros cost no memory until they are touched, so a sparse kernel pays little.
        self.item = np.zeros(size, np.int64)
        self.epoch = np.zeros(size, np.int32)
        self.site = np.zeros(size, np.int32)
        self.company = np.zeros(size, np.uint8)


class History:
    """The accesses to one field of one array."""

    def __init__(self, size: int, group_size: int) -> None:
        self._size = size
        self._group_size = group_size
        self._logs: dict[Access, _Log] = {}

    def _apart(self, a: Array, b: Array) -> Array:
        """Whether two items are of different groups."""
        apart: Array = (a - 1) // self._group_size != (b - 1) // self._group_size
        return apart

    def _unordered(self, log: _Log, visitors: Visitors) -> Array:
        """For each visitor, the furthest stranger whose logged access no barrier has ordered."""
        keys, items, epochs = visitors
        last, company = log.item[keys], log.company[keys]
        far = (company == _OTHER_GROUP) | self._apart(last, items)
        near = ((company == _SAME_GROUP) | (last != items)) & (log.epoch[keys] == epochs)
        return np.where(last == 0, _ALONE, np.where(far, _OTHER_GROUP, near))

    def visit(self, access: Access, visitors: Visitors, site: int) -> Race | None:
        """Log an access, unless it races."""
        keys, items, epochs = visitors
        for other in _CONFLICTS[access]:
            if (log := self._logs.get(other)) is not None:
                found = self._unordered(log, visitors)
                if found.any():
                    lane = int(found.argmax())
                    return Race(lane, other, int(log.site[keys[lane]]), found[lane] == _SAME_GROUP)
        if access not in self._logs:
            self._logs[access] = _Log(self._size)
        log = self._logs[access]
        earlier = self._unordered(log, visitors)
        log.item[keys], log.epoch[keys], log.site[keys] = items, epochs, site
        last = log.item[keys]  # of several lanes with one key, only one is left
        company = np.maximum(
            earlier, np.where(self._apart(last, items), _OTHER_GROUP, last != items)
        )
        if access == "writes" and company.any():
            lane = int(company.argmax())
            return Race(lane, access, site, company[lane] == _SAME_GROUP)
        log.company[keys] = _ALONE
        for level in (_SAME_GROUP, _OTHER_GROUP):
            log.company[keys[company == level]] = level
        return None
