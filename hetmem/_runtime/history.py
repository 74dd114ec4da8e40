"""What placement remembers of a buffer, and what it expects of a new one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hetmem._runtime.engine import Engine

MOVING, PLANNING = 1e-4, 4e-4
"""About what the host itself spends on moving a buffer, and on planning a launch anew."""
HABIT = 2
"""What has happened this many times in a row is expected to happen again."""
_MOST_REPLANNED = 3
_RESPITE = 20 * PLANNING
"""The rent after which a buffer that could not move is tried again."""


class History:
    __slots__ = ("ended", "host_read", "host_wrote", "rent", "replays", "streak", "uses")

    def __init__(self) -> None:
        self.uses = 0
        """How many launches have used it since the host last took it back."""
        self.host_read = self.host_wrote = False
        """Since the last launch, and of a good part of the buffer."""
        self.streak = 0
        self.rent: dict[Engine, float] = {}
        self.replays: dict[Engine, int] = {}
        """How many launches have been planned to repeat with it in place."""
        self.ended = False

    def next_streak(self, writes: bool) -> int:
        """Before how many launches in a row, the next included, the host has taken it back."""
        taken = self.uses and (self.host_wrote or (self.host_read and writes))
        return self.streak + 1 if taken else 0

    def setup(self, engine: Engine) -> float:
        """The host's time for moving it, which undoes the plans that use it in place."""
        return MOVING + PLANNING * min(self.replays.get(engine, 0), _MOST_REPLANNED)


def expected_uses(forebears: Sequence[History]) -> int:
    """How many launches a new buffer will see, by the last that began as it does; 0 if unsure."""
    if len(forebears) < HABIT:
        return 0
    uses = [past.uses for past in forebears]
    if min(uses) > 1:
        return min(uses)
    return int(max(uses) == 1 and all(past.ended for past in forebears))


class Tenant(NamedTuple):
    """A storage in a launch. Leaving it on the host costs `rent`, and its transfers `price`."""

    history: History
    writes: bool
    is_guess: bool
    rent: float
    price: float

    def is_due(self, engine: Engine) -> bool:
        """Whether the next launch must think again about where it belongs."""
        past = self.history
        return not past.next_streak(self.writes) and (
            past.rent.get(engine, 0.0) + self.rent >= self.price + past.setup(engine)
        )

    def charge(self, engine: Engine, measured: float | None = None) -> None:
        past = self.history
        past.streak = past.next_streak(self.writes)
        paid = past.rent.get(engine, 0.0) if self.rent and not past.streak else 0.0
        past.rent[engine] = paid + (
            measured or self.rent if self.is_guess and self.rent else self.rent
        )
        past.uses = 1 if past.streak else past.uses + 1
        past.host_read = past.host_wrote = False
        if not self.rent:
            past.replays.pop(engine, None)

    def note_replay(self, engine: Engine) -> None:
        """Its launch, which has been charged, is planned to repeat with it in place."""
        past = self.history
        if past.rent[engine] >= self.price + past.setup(engine):
            past.rent[engine] = -_RESPITE
        past.replays[engine] = past.replays.get(engine, 0) + 1
