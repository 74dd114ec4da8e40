"""The memory behind a buffer or an allocation: a host range, and its replicas on devices.

Everything has a host address, which is the name that ordering and validity know its bytes by.
Where no host array exists, address space is reserved for one, and costs nothing until touched.
"""

from __future__ import annotations

import mmap
import sys
from itertools import count
from typing import TYPE_CHECKING, Literal
from weakref import WeakSet

import numpy as np

from hetmem._errors import AccessError, OutOfMemoryError
from hetmem._memory import ordering, process, regions, validity
from hetmem._memory.layout import Anchor, Box, Layout, footprint, region_of
from hetmem._memory.pool import Block
from hetmem._memory.process import LOCK
from hetmem._memory.tasks import Task
from hetmem._runtime.engine import Engine
from hetmem._runtime.history import History
from hetmem._transfer.host import address
from hetmem._units import size_text

if TYPE_CHECKING:
    from hetmem._runtime.checking import Shadow

Residence = Literal["follows", "device", "in_place", "mirrored"]
"""A buffer `follows` the work. An allocation is on its `device`, or in host-visible memory that
kernels use `in_place`, or `mirrored` between the two."""

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_serials = count()
_owners: list[regions.Segment] = []
"""How many storages span each address."""
live: dict[Storage, None] = {}


class Replica:
    """A packed copy of a box of host addresses on one device. It is a place for `validity`."""

    __slots__ = ("block", "box", "engine", "fills", "pins", "region", "storage")

    def __init__(self, storage: Storage, engine: Engine, box: Box) -> None:
        self.block: Block | None = engine.pool.allocate(box.nbytes, "device")
        self.storage = storage
        self.engine = engine
        self.box = box
        self.region = region_of(box.as_bytes()) if box.axes else regions.span(box.start, box.stop)
        self.pins = 0
        """While above 0, it is not evicted."""
        self.fills: list[Task] = []
        """The uploads that may still be on their way."""

    def note_use(self) -> None:
        """Put it last in line for eviction, if it is in line. Call under `LOCK`."""
        if self.engine.replicas.pop(self, True) is None:
            self.engine.replicas[self] = None

    def remove(self) -> None:
        """Call under `LOCK`. Commands and exported views keep the block while they need it."""
        validity.drop(self.region, self)
        self.storage.replicas.pop((self.engine, self.box), None)
        self.engine.replicas.pop(self, None)
        self.unpin(0)

    def unpin(self, count: int = 1) -> None:
        """Call under `LOCK`. One that is removed while a job draws on it lasts until that ends."""
        self.pins -= count
        if not self.pins and self.storage.replicas.get((self.engine, self.box)) is not self:
            self.block = None


class Storage:
    """Mutable fields are guarded by `LOCK`."""

    def __init__(
        self,
        layout: Layout,
        owner: object,
        *,
        writable: bool = True,
        wraps: bool = False,
        residence: Residence = "follows",
        home: Engine | None = None,
        reserved: int = 0,
    ) -> None:
        self.serial = next(_serials)
        self.layout = layout
        self.region = region_of(layout)
        self.box = footprint(layout) if self.region else Box(layout.address, 0)
        self.owner = owner
        """What keeps the host memory alive."""
        self.writable = writable
        self.wraps = wraps
        self.exposed = wraps
        """Whether the user can see the host array, so that closing must write back."""
        self.residence = residence
        self.home = home
        self.closed = False
        self.replicas: dict[tuple[Engine, Box], Replica] = {}
        self.shares: dict[Engine, Block] = {}
        self.live_views: WeakSet[Anchor] = WeakSet()
        self.history = History()
        self.shadow: Shadow | None = None
        self._reserved = reserved
        if residence == "device" and home is not None:
            self.replicas[home, self.box] = Replica(self, home, self.box)
        with LOCK:
            live[self] = None
            regions.paint(_owners, regions.hull(self.region), lambda n: (n or 0) + 1)
            if home is not None:
                home.reserved += reserved
            process.new_epoch()
            if not wraps:
                validity.write(self.region, validity.HOST if residence == "in_place" else None)

    def check_open(self) -> None:
        if self.closed:
            what = "buffer is closed" if self.home is None else "allocation has been freed"
            raise AccessError(f"this {what}. Use it before that, or make a new one.")

    def note_host_access(self, layout: Layout, writes: bool) -> None:
        if 4 * layout.nbytes >= self.layout.nbytes:
            self.history.host_read = True
            self.history.host_wrote |= writes

    def release(self) -> None:
        """Give up all memory. Every task that uses it has been issued."""
        with LOCK:
            if live.pop(self, True):
                return
            self.history.ended = True
            for replica in list(self.replicas.values()):
                replica.remove()
            span = regions.hull(self.region)
            regions.paint(_owners, span, lambda n: n - 1 or None)
            unowned = regions.select(_owners, span, lambda n: None if n else True)
            ordering.forget(unowned)
            validity.write(unowned, validity.HOST)
            if regions.touches(_owners, self.box.start, self.box.stop):
                hand_back(self.region)
            if self.home is not None:
                self.home.reserved -= self._reserved
                process.new_epoch()
            shared_with = list(self.shares)
            self.shares.clear()
            owner, self.owner, self.shadow = self.owner, None, None
        del owner  # outside the lock, since dropping a user's object can run any code
        for engine in shared_with:
            engine.pool.collect()


def hand_back(region: regions.Region) -> None:
    """Bytes that no storage has are the user's again: forget that they were discarded or spoilt.

    Call under `LOCK`.
    """
    validity.write(validity.empty(region), validity.HOST)
    spoilt = list(ordering.spoilt(region))
    for storage in live if spoilt else ():
        if regions.touches(spoilt, storage.box.start, storage.box.stop):
            regions.paint(spoilt, storage.region, lambda _: None)
    ordering.forget(spoilt)


def is_owned(start: int, stop: int) -> bool:
    """Whether a live buffer or allocation may cover some of this host range."""
    if not _owners:
        return False
    with LOCK:
        return regions.touches(_owners, start, stop)


def reserve(nbytes: int) -> tuple[object, int]:
    """Page-aligned host memory whose pages appear when first touched: its owner and address."""
    try:
        if nbytes < 1 << 16 or sys.platform == "win32":
            array = np.empty(nbytes + 4096 + 64, np.uint8)
            return array, -(-address(array) // 4096) * 4096
        pages = mmap.mmap(-1, nbytes + 64, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, MemoryError, OverflowError, ValueError) as error:
        raise OutOfMemoryError(f"the host cannot map {size_text(nbytes)}: {error}") from None
    return pages, address(np.frombuffer(pages, np.uint8))
