"""The memory behind a buffer or an allocation: a host range, and its replicas on devices.

Everything has a host address, which is the name that the tracker knows its bytes by. Where no
host array exists, address space is reserved for one, and costs nothing until it is touched.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Final, Literal

from hetmem._errors import AccessError
from hetmem._memory import process, regions
from hetmem._memory.layout import Box, Layout, footprint, region_of
from hetmem._memory.pool import Pool, Site
from hetmem._memory.regions import Region
from hetmem._memory.tasks import Task
from hetmem._memory.timeline import Timelines
from hetmem._placement.history import History

Residence = Literal["follows", "device", "in_place", "mirrored"]
"""A buffer `follows` the work. An allocation is on its `device`, or in host-visible memory that
kernels use `in_place`, or `mirrored` between the two."""

UNKNOWN: Final = 0
CURRENT: Final = 1
"""A site holds all of some bytes that have contents."""
EXCLUSIVE: Final = 2
"""A site holds all of some bytes, and no other does. Writing them there changes no validity."""


class Space:
    """One device's memory, and the timelines that use it."""

    def __init__(self, name: str, pool: Pool, timelines: Timelines) -> None:
        self.id = name
        self.pool = pool
        self.timelines = timelines
        self.replicas: dict[Replica, None] = {}
        """Those that can be evicted."""
        self.reserved = 0
        """The device bytes of allocations, which cannot be."""

    @property
    def room(self) -> int:
        return max(0, self.pool.limit - self.reserved)


class Replica(Site):
    """A packed copy of a box of host addresses on one device. It is a place for `validity`."""

    on_device = True

    def __init__(self, storage: Storage, space: Space, box: Box | None) -> None:
        """With no `box`, it is of the whole storage."""
        site = space.pool.allocate(storage.packed_bytes if box is None else box.nbytes, "device")
        super().__init__(space.pool, site.span, 0, site.keep)
        self.storage = storage
        self.space = space
        self.part = box

    @property
    def box(self) -> Box:
        return self.part or self.storage.box

    @property
    def region(self) -> Region:
        box = self.box
        return region_of(box.as_bytes()) if box.axes else regions.span(box.start, box.stop)


class Frontier:
    """The newest work on storages whose address ranges meet. Most storages have one to themselves.

    All unfinished work on them ends no later than `last`, or than one of `others`.
    """

    last: Task | None = None
    others: OrderedDict[Task, None] | None = None
    """Tasks that are not issued yet, run on another timeline, or have failed."""
    storages: list[Storage] | None = None
    """Those that the tracker's maps know."""
    fetched: list[tuple[int, int]] | None = None
    """Ranges that the host has fetched since the last write, of which `validity` may not know."""

    def hold(self, task: Task) -> None:
        if self.others is None:
            self.others = OrderedDict()
        self.others[task] = None


class Storage:
    """Mutable fields are guarded by `LOCK`."""

    closed: bool = False
    released: bool = False
    is_temporary: bool = False
    """Whether it only names the bytes of a graph's temporary. It is `closed` to all other work."""
    mapped: bool = False
    """Whether the tracker's maps know it. Until they do, nothing else can overlap it, and it has
    no contents unless it is `EXCLUSIVE` where it is `resident`."""
    wraps: bool = False
    exposed: bool = False
    """Whether the user can see the host array, so that closing must write back."""
    reusable: bool = False
    """Whether `spares` may keep it: it is not too large, and no accessor gave out its memory."""
    pending: bytes | None = None
    """An element that is now all its contents, which neither the maps nor any site know yet. Its
    standing is `UNKNOWN`. If it is `resident`, that replica held the only copy of the old ones."""
    home: Space | None = None
    reserved: int = 0
    resident: Site | None = None
    """The site where kernels last used it. What the maps say of that site is kept below."""
    standing: int = UNKNOWN
    """Of the whole storage."""
    standings: dict[object, int] | None = None
    """Of some of its views."""
    used: int = 0
    """When a device last used it, for eviction."""
    unissued: dict[Task, None] | None = None
    """The tasks that a release must wait for."""
    live_views: set[Any] | None = None
    """Weak references to the ndarrays through which the user may change it at any time."""
    shadow: Any = None
    watcher: object = None

    def __init__(
        self,
        address: int,
        shape: Any,
        strides: Any,
        dtype: Any,
        nbytes: int,
        owner: object,
        residence: Residence,
    ) -> None:
        """It is taken to be in C order, until `measure` is called."""
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.nbytes = self.packed_bytes = nbytes
        self.start = address
        self.stop = address + nbytes
        self.has_gaps = False
        self.writable = True
        self.owner = owner
        """What keeps the host memory alive."""
        self.residence = residence
        self.frontier = Frontier()
        self.history = History()
        self.sites: list[Site] = []
        """Its replicas, and its host memory as each device that uses it in place sees it."""

    def measure(self) -> None:
        if self.nbytes:
            box = self.box
            self.start, self.stop, self.packed_bytes = box.start, box.stop, box.nbytes
            self.has_gaps = bool(box.axes)

    @property
    def layout(self) -> Layout:
        return Layout(self.address, self.shape, self.strides, self.dtype)

    @property
    def box(self) -> Box:
        return footprint(self.layout) if self.nbytes else Box(self.start, 0)

    @property
    def region(self) -> Region:
        return region_of(self.layout)

    def check_open(self) -> None:
        if self.is_temporary:
            raise AccessError(
                "this is a graph's temporary, which exists only while that graph runs. To keep "
                "its contents, have the graph write or copy them to an array or a Buffer."
            )
        if self.closed:
            if process.STATE.exiting:
                process.check()  # exit has closed it under a daemon thread, which ends quietly
            what = "buffer is closed" if self.home is None else "allocation has been freed"
            raise AccessError(f"this {what}. Use it before that, or make a new one.")
