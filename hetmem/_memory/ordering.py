"""Who waits for whom: the last writer of each byte, and its readers since. Call under `LOCK`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from hetmem._memory import regions
from hetmem._memory.regions import Region
from hetmem._memory.tasks import Task

_EVERYWHERE = regions.span(0, 1 << 200)


@dataclass(slots=True, eq=False)
class Access:
    """One task's use of a region."""

    region: Region
    reads: bool
    """Whether the old contents matter."""
    writes: bool
    drains: bool = False
    """A read that also waits for earlier readers, but for open accessors."""
    before: list[Task] = field(default_factory=list)
    """Filled by `look_up`: the unfinished tasks that must end first."""
    writers: list[Task] = field(default_factory=list)
    """Filled by `look_up`: the unfinished or failed tasks that wrote the region last."""


class _Use:
    """A writer, and a linked list of later readers, so that adding a reader copies nothing."""

    __slots__ = ("earlier", "reader", "room", "writer")

    def __init__(
        self, writer: Task | None, reader: Task | None, earlier: _Use | None, room: int
    ) -> None:
        self.writer = writer
        self.reader = reader
        self.earlier = earlier
        self.room = room  # how many more readers until the finished ones are dropped

    def readers(self) -> Iterator[Task]:
        use: _Use | None = self
        while use is not None:
            if use.reader is not None and not use.reader.done:
                yield use.reader
            use = use.earlier

    def pruned(self) -> _Use | None:
        writer = self.writer if self.writer is not None and _matters(self.writer) else None
        readers = list(dict.fromkeys(self.readers()))
        use = _Use(writer, None, None, 8) if writer is not None else None
        for reader in reversed(readers):
            use = _Use(writer, reader, use, len(readers) + 8)
        return use


_uses: list[regions.Segment] = []
_until_sweep = 64


def _matters(writer: Task) -> bool:
    return not writer.done or writer.failure is not None


def look_up(access: Access) -> None:
    try:
        found = regions.values(_uses, access.region, bounded=True)
    except regions.TooIntricateError:
        _sweep()
        access.region, access.reads = regions.hull(access.region), True
        found = regions.values(_uses, access.region)
    uses = [use for use in found if use is not None]
    access.writers = [use.writer for use in uses if use.writer and _matters(use.writer)]
    access.before = [writer for writer in access.writers if not writer.done]
    if access.writes or access.drains:
        readers = (reader for use in uses for reader in use.readers())
        access.before += [r for r in readers if access.writes or r.holder is None]


def record(task: Task, access: Access) -> None:
    global _until_sweep
    _until_sweep -= 1
    if _until_sweep < 0:
        _sweep()
    if access.writes:
        written = _Use(task, None, None, 8)
        regions.paint(_uses, access.region, lambda _: written)
        return
    changed: dict[_Use | None, _Use] = {}

    def add_reader(use: _Use | None) -> _Use:
        if use not in changed:
            kept = use if use is None or use.room else use.pruned()
            writer, room = (kept.writer, kept.room - 1) if kept else (None, 8)
            changed[use] = _Use(writer, task, kept, room)
        return changed[use]

    regions.paint(_uses, access.region, add_reader)


def unspoilt(region: Region, task: Task) -> Region:
    """The part of a region, read by `task`, that holds no failed work's output."""
    failed = [source for source in task.sources or () if source.failure is not None]
    if not failed:
        return region
    return regions.select(_uses, region, lambda use: None if use and use.writer in failed else True)


def forget(region: Region) -> None:
    regions.paint(_uses, region, lambda _: None)


def spoilt(region: Region) -> Region:
    """The part of a region that holds failed work's output."""
    return regions.select(
        _uses, region, lambda use: True if use and use.writer and use.writer.failure else None
    )


def _sweep() -> None:
    """Drop finished work. Sweeps get rarer as more is kept, so that their cost stays flat."""
    global _until_sweep
    kept: dict[_Use | None, _Use | None] = {None: None}

    def prune(use: _Use | None) -> _Use | None:
        if use is not None and use not in kept:
            kept[use] = use.pruned()
        return kept[use]

    _uses[:] = regions.select(_uses, _EVERYWHERE, prune)
    _until_sweep = 64 + 2 * sum(use.room - 7 for use in kept.values() if use is not None)
