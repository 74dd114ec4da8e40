"""Cached allocation from a device, under its memory limit."""

from __future__ import annotations

import ctypes
import gc
import mmap
import weakref
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Final

from hetmem._errors import HetmemError, OutOfMemoryError, is_interrupt
from hetmem._memory import pages
from hetmem._memory.process import LOCK, STATE, call_driver
from hetmem._memory.stats import MemoryStats
from hetmem._memory.tasks import Task
from hetmem._memory.timeline import Timelines
from hetmem._units import size_text
from hetmem.backend import Device, Memory, MemoryKind, Span

_MOST_CACHED_ON_HOST: Final = 4 << 30
LEAST_FOUND: Final = 1 << 16
"""Staging less than this costs less than asking the driver whether it is pinned."""
_KINDS: Final[dict[str, int]] = {"device": 0, "host": 2, "pinned": 4, "shared": 6}
_ONE_BYTE: Final = ctypes.c_char()


def array_capacity(nbytes: int) -> int:
    """The size of the block that `Pool.allocate_for_array` gives for so many bytes."""
    step = max(mmap.PAGESIZE, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // step) * step


class Site:
    """A block as commands use it. Host address `origin` corresponds to its first byte."""

    on_device: bool = False
    mapped: bool = True
    """False for pinned memory that is only for copies."""
    upload: Task | None = None
    """The last upload into it, which counts as valid while it is still on its way."""
    stop: int = 0
    """The host address after its block, in the pool's table of those that the host sees."""

    def __init__(self, pool: Pool, span: Any, origin: int, keep: object) -> None:
        self.pool = pool
        self.span = span
        self.origin = origin
        self.alignment = 1 if origin & 1 else 2 if origin & 2 else 4 if origin & 4 else 8
        self.keep = keep
        """What keeps the memory from going back."""


class Shelf:
    """The free blocks of one kind and size."""

    def __init__(self, kind: MemoryKind | None, write_combined: bool, nbytes: int) -> None:
        self.kind = kind
        """None for the process's own pages, which the driver is only lent."""
        self.capped = False
        """Whether they are for NumPy's arrays, and count towards `pinned_limit`."""
        self.write_combined = write_combined
        self.nbytes = nbytes
        self.counted = kind in ("device", "shared")
        """Whether they count as device bytes."""
        self.free: list[Block] = []


class Block:
    """What the driver allocated, or with no shelf, host memory of `owner` that it was given."""

    def __init__(self, pool: Pool, memory: Memory, shelf: Shelf | None, owner: object) -> None:
        self.site = Site(pool, Span(memory), memory.address or 0, None)
        self.site.stop = self.site.origin + memory.nbytes
        self.site.mapped = shelf is None or shelf.kind != "pinned"
        self.shelf = shelf
        self.owner = owner
        self.watcher: object = None


class Pool:
    """The blocks of one device. One on loan goes back when the last holder lets go of its site."""

    def __init__(self, name: str, device: Device, timelines: Timelines) -> None:
        self._name = name
        self._device = device
        self._timelines = timelines
        self._limits = device.info.limits
        self._most_cached: int = self._limits.memory // 2
        self.limit: int = self._limits.memory
        self.evict: Callable[[], bool] = lambda: False
        """Moves something out of the device, and says whether there was anything."""
        self._shares_all = device.info.type == "cpu" and device.info.shares_host_memory
        self.held = 0
        self.peak = 0
        self.cached = 0
        self.grown = 0
        self._cached_on_host = 0
        self.pinned_limit: int = pages.default_pinned_limit()
        self._capped = 0
        """The bytes on capped shelves, free or on loan."""
        self._array_shelves: dict[object, Shelf] = {}
        self._shelves: dict[object, Shelf] = {}
        self._loans: dict[object, Block] = {}
        """By the `id` of the weak reference that watches each."""
        self._returned: list[object] = []
        # A method written in C runs no Python, in which an interrupt would be dropped.
        self._give_back = self._returned.append
        self._parked: tuple[Site, int, str] | None = None
        """A loan that has ended, with the size and kind that it was asked for."""
        self._on_host: tuple[list[int], list[Site]] = ([], [])
        """Its host-visible blocks, by address. It is replaced whole, so reading needs no lock."""
        self._unshared: list[Block] = []
        self._owners: dict[object, object] = {}
        """Host memory that the driver may still have. After an interrupt it is never let go."""

    def allocate(
        self, nbytes: int, kind: MemoryKind, write_combined: bool = False, evicts: bool = True
    ) -> Site:
        if self._parked is not None and (parked := self._unpark(nbytes, kind, write_combined)):
            return parked
        step = 256 if nbytes < 4096 else 1 << (nbytes.bit_length() - 4)
        shelf = self._shelf(kind, write_combined, -(-nbytes // step) * step or step)
        site = self._reuse(shelf) if shelf.free else None
        if site is None and not self._returned:
            self._timelines.poll()
        if site is None and self._returned:
            self.collect()
            site = self._reuse(shelf)
        return site or self._grow(nbytes, shelf, evicts)

    def park(self, site: Site, nbytes: int, kind: MemoryKind) -> None:
        """Give back a loan that nothing uses. If it is the next one asked for, it just goes on."""
        self._parked = site, nbytes, kind

    def _unpark(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Site | None:
        with LOCK:
            parked, self._parked = self._parked, None
        if parked is None or parked[1] != nbytes or parked[2] != kind or write_combined:
            return None
        return parked[0]

    def allocate_for_array(self, nbytes: int, kind: MemoryKind | None) -> Site | None:
        """Page-aligned host memory within `pinned_limit`, or None. It waits for no work.

        With no `kind` it is ordinary memory that the driver has pinned, so it outlasts the driver.
        """
        nbytes = array_capacity(nbytes)
        if nbytes > min(self.pinned_limit, self._limits.max_allocation):
            return None
        shelf = self._array_shelves.get((kind, nbytes))
        if shelf is None:
            shelf = Shelf(kind, False, nbytes)
            shelf.capped = True
            shelf = self._array_shelves.setdefault((kind, nbytes), shelf)
        self.collect()
        site = self._reuse(shelf)
        if site is None:
            self._release_capped(self.pinned_limit - nbytes)
            try:
                site = self._fresh(shelf)
            except HetmemError:
                return None
        return None if site.origin % 4096 else site

    def set_pinned_limit(self, limit: int) -> None:
        self.pinned_limit = limit
        self.collect()

    def pinned(self, start: int, stop: int, borrowed: bool = True) -> Site | None:
        """The pool's block that holds a range. With `borrowed`, another library's will do."""
        starts, sites = self._on_host
        at, end = 0, len(starts)
        while at < end:  # compiled, this is quicker than `bisect`
            middle = (at + end) >> 1
            at, end = (at, middle) if start < starts[middle] else (middle + 1, end)
        if at and stop <= sites[at - 1].stop:
            return sites[at - 1]
        if not borrowed or stop - start < LEAST_FOUND or self._shares_all:
            return None
        memory = call_driver(self._device.find_pinned, start, stop - start)
        return None if memory is None else Site(self, Span(memory), memory.address or 0, None)

    def share(self, start: int, stop: int, writable: bool, owner: object) -> Site:
        """Let kernels use host memory in place. `owner` is held until the driver lets go."""
        self._owners[key := object()] = owner
        try:
            memory = call_driver(self._device.share, start, stop - start, writable)
        except HetmemError:
            del self._owners[key]
            raise
        site = self._lend(Block(self, memory, None, owner))
        del self._owners[key]
        return site

    def collect(self) -> None:
        """Shelve the blocks that came back, and end the sharing of host memory."""
        if STATE.forked:
            return
        self._parked = None
        with LOCK:
            while self._returned:
                key = id(self._returned[0])
                block = self._loans.get(key)
                del self._returned[0]
                if block is None:  # an interrupt came before it was lent
                    continue
                del self._loans[key]
                if block.shelf is None:
                    self._unshared.append(block)
                    continue
                if block.shelf.counted:
                    self.cached += block.shelf.nbytes
                else:
                    self._cached_on_host += block.shelf.nbytes
                block.shelf.free.append(block)
        while self._unshared:
            self._unshare()
        if self.cached > self._most_cached:
            self._release(True, self._most_cached)
        if self._cached_on_host > _MOST_CACHED_ON_HOST:
            self._release(False, _MOST_CACHED_ON_HOST)
        if self._capped > self.pinned_limit:
            self._release_capped(self.pinned_limit)

    def _unshare(self) -> None:
        with LOCK:
            if not self._unshared:
                return
            self._owners[block := self._unshared[-1]] = None
            del self._unshared[-1]
        self._free(block)
        del self._owners[block]

    def stats(self) -> MemoryStats:
        self.collect()
        with LOCK:
            return MemoryStats(self.held - self.cached, self.cached, self.peak)

    def trim(self) -> None:
        self.collect()
        self._release(True, 0)
        self._release(False, 0)

    def set_limit(self, limit: int) -> None:
        """Come under a new limit. The peak starts again from there."""
        more = True
        while self.held > limit:
            if not more:
                raise OutOfMemoryError(
                    f"{self._name} holds {size_text(self.held)} that cannot be moved out, which "
                    f"is above a memory_limit of {size_text(limit)}. Free allocations first."
                )
            self._timelines.drain()
            self.trim()
            more = self.held <= limit or self.evict()
            if not more:
                gc.collect()
                self.trim()
        self.limit, self.peak = limit, self.held

    def _shelf(self, kind: MemoryKind, write_combined: bool, nbytes: int) -> Shelf:
        key: object = nbytes * 8 + _KINDS[kind] + write_combined
        return self._shelves.get(key) or self._shelves.setdefault(
            key, Shelf(kind, write_combined, nbytes)
        )

    def _lend(self, block: Block, shelf: Shelf | None = None) -> Site:
        """Lend a new block, or the last one on a shelf."""
        loan: set[None] = set()  # the quickest object to make that can be weakly referenced
        site = Site(self, block.site.span, block.site.origin, loan)
        watcher = weakref.ref(loan, self._give_back)
        key = id(watcher)
        if shelf is not None:
            self._take(shelf)
        self._loans[key], block.watcher = block, watcher
        return site

    def _take(self, shelf: Shelf) -> None:
        """This and what its caller does next are one step, as a return runs no signal handler."""
        del shelf.free[-1]
        if shelf.counted:
            self.cached -= shelf.nbytes
        else:
            self._cached_on_host -= shelf.nbytes

    def _reuse(self, shelf: Shelf) -> Site | None:
        with LOCK:
            return self._lend(shelf.free[-1], shelf) if shelf.free else None

    def _grow(self, nbytes: int, shelf: Shelf, evicts: bool) -> Site:
        assert shelf.kind is not None
        counted, cap = shelf.counted, self._limits.max_allocation
        if counted and nbytes > cap:
            raise OutOfMemoryError(
                f"{size_text(nbytes)} is above the largest allocation on {self._name}, "
                f"{size_text(cap)}. Split the data, or stream it."
            )
        exact = self._shelf(shelf.kind, shelf.write_combined, -(-max(nbytes, 1) // 64) * 64)
        if shelf.nbytes > cap or (counted and shelf.nbytes * 16 > self.limit < self._limits.memory):
            shelf = exact  # rounding up must not be what breaks a limit
        cause, drained, more = "", False, True
        while not counted or nbytes <= self.limit:
            try:
                return self._reuse(shelf) or self._reuse(exact) or self._fresh(shelf)
            except OutOfMemoryError as error:
                cause = str(error)
            shelf = exact
            if not (self.cached if counted else self._cached_on_host):
                if not more or (drained and not evicts):
                    break
                self._timelines.drain()
                more = not drained or (counted and self.evict())
                drained = True
                if not more:
                    gc.collect()
                self.collect()
                if (site := self._reuse(shelf)) is not None:
                    return site
            self._release(counted, 0)
        raise OutOfMemoryError(
            f"{self._name} cannot allocate {size_text(nbytes)} of {shelf.kind} memory: "
            f"{size_text(self.held)} is in use, and the limit is {size_text(self.limit)}"
            f"{f' ({cause})' if cause else ''}. Free memory, raise memory_limit, or stream."
        )

    def _fresh(self, shelf: Shelf) -> Site:
        charge = pinning = 0
        block: Block | None = None
        try:
            with LOCK:
                if shelf.counted:
                    if self.held + shelf.nbytes > self.limit:
                        raise OutOfMemoryError
                    charge = shelf.nbytes
                    self.held += charge
                elif shelf.capped:
                    if self._capped + shelf.nbytes > self.pinned_limit:
                        raise OutOfMemoryError
                    pinning = shelf.nbytes
                    self._capped += pinning
            kind, nbytes = shelf.kind, shelf.nbytes
            if kind is None:
                block = self._pin(shelf)
            else:
                memory = call_driver(self._device.allocate, nbytes, kind, shelf.write_combined)
                block = Block(self, memory, shelf, None)
            if kind == "device" and self._device.info.type.endswith("gpu"):
                self._prove(block.site.span.memory)
            self.peak = max(self.peak, self.held)
            self.grown += 1
            self._list(block.site, True)
            return self._lend(block)
        except BaseException as error:
            if block is None or block.watcher is None:
                with LOCK:
                    self.held -= charge
                    self._capped -= pinning
                if block is not None and not is_interrupt(error):  # or it may still be in use
                    self._free(block)
            raise

    def _pin(self, shelf: Shelf) -> Block:
        """The pages stay in `_owners` for as long as the driver may have them."""
        owner, address = pages.map_pages(shelf.nbytes)
        self._owners[owner] = None
        try:
            memory = call_driver(self._device.share, address, shelf.nbytes, True)
        except HetmemError:
            del self._owners[owner]
            raise
        pages.keep_across_forks(owner)
        return Block(self, memory, shelf, owner)

    def _prove(self, memory: Memory) -> None:
        """Use a new block once. Some drivers find only then that they have no room for it."""
        task, timeline = Task(), self._timelines.borrow()
        task.begin(timeline)
        try:
            task.call(
                timeline.stream.copy,
                ctypes.addressof(_ONE_BYTE),
                Span(memory, memory.nbytes - 1),
                1,
            )
            task.sync()
        finally:
            self._timelines.spare.append(timeline)

    def _release(self, counted: bool, keep: int) -> None:
        """Free cached blocks, those of the oldest sizes first, until `keep` bytes are left."""
        for shelf in [*self._shelves.values(), *self._array_shelves.values()]:
            while shelf.counted == counted and (block := self._retire(shelf, keep)) is not None:
                self._free(block)

    def _release_capped(self, keep: int) -> None:
        for shelf in list(self._array_shelves.values()):
            while self._capped > keep and (block := self._retire(shelf, 0)) is not None:
                self._free(block)

    def _retire(self, shelf: Shelf, keep: int) -> Block | None:
        with LOCK:
            if not shelf.free or (self.cached if shelf.counted else self._cached_on_host) <= keep:
                return None
            block = shelf.free[-1]
            self._take(shelf)
            self.held -= shelf.nbytes if shelf.counted else 0
            self._capped -= shelf.nbytes if shelf.capped else 0
        return block

    def _list(self, site: Site, present: bool) -> None:
        """Enter a block in the table of host-visible ones, or take it out."""
        if site.origin:
            with LOCK:
                starts, sites = self._on_host
                at: int = bisect_right(starts, site.origin)
                first = at - (at > 0 and sites[at - 1] is site)
                self._on_host = (
                    starts[:first] + [site.origin] * present + starts[at:],
                    sites[:first] + [site] * present + sites[at:],
                )

    def _free(self, block: Block) -> None:
        memory = block.site.span.memory
        if block.shelf is not None:
            self._list(block.site, False)
        try:  # noqa: SIM105 - this is quicker
            call_driver(self._device.free, memory)
        except HetmemError:  # a lost device has nothing left to free
            pass
        if block.shelf is not None and block.owner is not None:
            del self._owners[block.owner]
