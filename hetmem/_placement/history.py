"""What placement remembers of a buffer, and what it expects of a new one."""

from __future__ import annotations

from collections.abc import Sequence

from hetmem._placement.tuning import HABIT


class History:
    uses: int = 0
    """How many launches have used it since the host last took it back."""
    host_read: bool = False
    """Since the last launch, and of a good part of the buffer. So too for `host_wrote`."""
    host_wrote: bool = False
    streak: int = 0
    rent: float = 0.0
    """The seconds that launches have lost by using it in host memory."""
    retry_at: float = 0.0
    """The rent at which a buffer that could not move is tried again."""
    ended: bool = False
    credit: dict[object, float] | None = None
    """By another accelerator of its queue: what launches would have gained, had it been there."""
    cuts: object = None
    """Where its last launch was split, if it was."""

    def next_streak(self, writes: bool) -> int:
        """How many launches in a row were preceded by a host access, counting the coming one."""
        taken = self.uses and (self.host_wrote or (self.host_read and writes))
        return self.streak + 1 if taken else 0

    def charge(self, writes: bool, rent: float) -> None:
        self.streak = self.next_streak(writes)
        self.rent = rent + (self.rent if rent and not self.streak else 0.0)
        self.uses = 1 if self.streak else self.uses + 1
        self.host_read = self.host_wrote = False


def expected_uses(earlier: Sequence[History]) -> int:
    """How many launches a new buffer will see, by the last that began as it does; 0 if unsure."""
    if len(earlier) < HABIT:
        return 0
    uses = [past.uses for past in earlier]
    if min(uses) > 1:
        return min(uses)
    return int(max(uses) == 1 and all(past.ended for past in earlier))
