"""Cached allocation from a device, under its memory limit."""

from __future__ import annotations

import ctypes
import gc
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from hetmem._errors import HetmemError, OutOfMemoryError
from hetmem._memory import process, regions
from hetmem._memory.process import LOCK, driver_call
from hetmem._units import size_text
from hetmem.backend import Device, Memory, MemoryKind, Span, Stream

_COUNTED = ("device", "shared")
_MOST_CACHED_ON_HOST = 4 << 30

_ONE_BYTE = ctypes.c_char()

_Shelf = tuple[MemoryKind, bool, int]
Needs = tuple[tuple[int, MemoryKind], ...]


@dataclass(frozen=True)
class MemoryStats:
    """Device bytes."""

    in_use: int
    cached: int
    peak: int


class Known(NamedTuple):
    """Host-visible memory that a pool allocated."""

    pool: Pool
    memory: Memory
    kind: MemoryKind


_known: list[regions.Segment] = []


def recognise(start: int, stop: int) -> Known | None:
    """The pooled block that holds this host range, if one does."""
    if not _known:
        return None
    with LOCK:
        found: Known | None = regions.covering(_known, start, stop)
    return found


class Block:
    """Memory on loan. It goes back when the last command, view or replica lets go of it."""

    __slots__ = ("_keep", "_returned", "_shelf", "memory")

    def __init__(self, pool: Pool, memory: Memory, shelf: _Shelf | None, keep: object) -> None:
        self.memory = memory
        self._returned = pool.returned
        self._shelf = shelf
        self._keep = keep

    def __del__(self) -> None:
        # This can run anywhere, so it takes no lock and calls no driver.
        self._returned.append((self.memory, self._shelf, self._keep))


class Loan(NamedTuple):
    needs: Needs
    blocks: list[Block]
    memories: list[Memory]


class Pool:
    """The blocks of one device."""

    def __init__(self, name: str, device: Device, relieve: Callable[[bool], bool]) -> None:
        """`relieve(evict)` makes others let go of blocks, and says whether to ask it again."""
        self._name = name
        self._device = device
        self._relieve = relieve
        self.limit = device.info.limits.memory
        self.returned: deque[tuple[Memory, _Shelf | None, object]] = deque()
        self.parked: deque[Loan] = deque(maxlen=1)
        """The last launch's blocks, kept together for its repeat until anything else needs any."""
        self._lock = threading.Lock()  # guards the shelves and the counts
        self._shelves: dict[_Shelf, list[Memory]] = {}
        self._held = self._peak = 0
        self._provers: list[Stream] = []
        self.grown = 0
        self._cached = {True: 0, False: 0}  # by whether the kind counts as device bytes

    def allocate(
        self, nbytes: int, kind: MemoryKind, write_combined: bool = False, *, evicts: bool = True
    ) -> Block:
        step = 256 if nbytes < 4096 else 1 << (nbytes.bit_length() - 4)
        shelf = (kind, write_combined, -(-nbytes // step) * step or step)
        if self.returned or self.parked:
            self.collect()
        return self._reuse(shelf) or self._grow(nbytes, shelf, evicts)

    def lend(self, needs: Needs) -> Loan:
        """Blocks for one launch, which may put them in `parked` when its commands have ended."""
        try:
            if (loan := self.parked.pop()).needs == needs:
                return loan
            del loan
        except IndexError:
            pass
        blocks = [self.allocate(nbytes, kind) for nbytes, kind in needs]
        return Loan(needs, blocks, [block.memory for block in blocks])

    def share(self, start: int, stop: int, writable: bool, owner: object) -> Block:
        """Let kernels use host memory in place. `owner` is held until the driver lets go."""
        with driver_call:
            return Block(self, self._device.share(start, stop - start, writable), None, owner)

    def collect(self) -> None:
        """Shelve the blocks that came back, and end the sharing of host memory."""
        self.parked.clear()
        while self.returned and not process.forked:
            try:
                memory, shelf, _owner = self.returned.popleft()
            except IndexError:
                return
            if shelf is None:
                self._free(memory, None)
                continue
            counted = shelf[0] in _COUNTED
            most = self._device.info.limits.memory // 2 if counted else _MOST_CACHED_ON_HOST
            with self._lock:
                self._shelves.setdefault(shelf, []).append(memory)
                self._cached[counted] += shelf[2]
            if self._cached[counted] > most:
                self._release(counted, most)

    def stats(self) -> MemoryStats:
        self.collect()
        with self._lock:
            return MemoryStats(self._held - self._cached[True], self._cached[True], self._peak)

    def trim(self) -> None:
        self.collect()
        self._release(True, 0)
        self._release(False, 0)

    def set_limit(self, limit: int) -> None:
        """Come under a new limit. The peak starts again from there."""
        before, self.limit = self.limit, limit
        process.new_epoch()
        while self._held > limit:
            more = self._relieve(self.stats().in_use > limit)
            self.trim()
            if self._held > limit and not more:
                self.limit = before
                process.new_epoch()
                raise OutOfMemoryError(
                    f"{self._name} holds {size_text(self._held)} that cannot be moved out, which "
                    f"is above a memory_limit of {size_text(limit)}. Free allocations first."
                )
        self._peak = self._held

    def _reuse(self, shelf: _Shelf) -> Block | None:
        with self._lock:
            free = self._shelves.get(shelf)
            if not free:
                return None
            self._cached[shelf[0] in _COUNTED] -= shelf[2]
            memory = free.pop()
        return Block(self, memory, shelf, None)

    def _grow(self, nbytes: int, shelf: _Shelf, evicts: bool) -> Block:
        counted = shelf[0] in _COUNTED
        cap = self._device.info.limits.max_allocation
        if counted and nbytes > cap:
            raise OutOfMemoryError(
                f"{size_text(nbytes)} is above the largest allocation on {self._name}, "
                f"{size_text(cap)}. Split the data, or stream it."
            )
        exact = (*shelf[:2], -(-max(nbytes, 1) // 64) * 64)
        if shelf[2] > cap or (counted and shelf[2] * 16 > self.limit < self._device_memory):
            shelf = exact  # rounding up must not be what breaks a limit
        cause = ""
        evict, more = False, True
        while not counted or nbytes <= self.limit:
            try:
                return self._reuse(shelf) or self._reuse(exact) or self._fresh(shelf, counted)
            except OutOfMemoryError as error:
                cause = str(error)
            shelf = exact
            if not self._cached[counted]:
                if not more or (evict and not evicts):
                    break
                more = (self._relieve(evict and counted) and counted) or not evict
                evict = True
                if not more:
                    gc.collect()
                self.collect()
                block = self._reuse(shelf)
                if block is not None:
                    return block
            self._release(counted, 0)
        raise OutOfMemoryError(
            f"{self._name} cannot allocate {size_text(nbytes)} of {shelf[0]} memory: "
            f"{size_text(self._held)} is in use, and the limit is {size_text(self.limit)}"
            f"{f' ({cause})' if cause else ''}. Free memory, raise memory_limit, or stream."
        )

    @property
    def _device_memory(self) -> int:
        return self._device.info.limits.memory

    def _fresh(self, shelf: _Shelf, counted: bool) -> Block:
        kind, write_combined, nbytes = shelf
        charge = nbytes if counted else 0
        with self._lock:
            if charge and self._held + charge > self.limit:
                raise OutOfMemoryError
            self._held += charge
        try:
            with driver_call:
                memory = self._device.allocate(nbytes, kind, write_combined)
                if kind == "device" and self._device.info.type.endswith("gpu"):
                    self._prove(memory)
        except BaseException:
            with self._lock:
                self._held -= charge
            raise
        self._peak = max(self._peak, self._held)
        self.grown += 1
        _remember(memory, Known(self, memory, kind))
        return Block(self, memory, shelf, None)

    def _prove(self, memory: Memory) -> None:
        """Use a new block once. Some drivers find only then that they have no room for it."""
        try:
            try:
                stream = self._provers.pop()
            except IndexError:
                stream = self._device.create_stream()
            try:
                stream.copy(ctypes.addressof(_ONE_BYTE), Span(memory, memory.nbytes - 1), 1)
                stream.fence().wait()
            finally:
                self._provers.append(stream)
        except Exception:
            self._free(memory, None)
            raise

    def _release(self, counted: bool, keep: int) -> None:
        """Free cached blocks, those of the oldest sizes first, until `keep` bytes are left."""
        while True:
            with self._lock:
                shelves = (s for s, free in self._shelves.items() if free)
                shelf = next((s for s in shelves if (s[0] in _COUNTED) == counted), None)
                if shelf is None or self._cached[counted] <= keep:
                    return
                memory = self._shelves[shelf].pop()
                if not self._shelves[shelf]:
                    del self._shelves[shelf]
                self._cached[counted] -= shelf[2]
            self._free(memory, shelf)

    def _free(self, memory: Memory, shelf: _Shelf | None) -> None:
        if shelf is not None:
            _remember(memory, None)
        with suppress(HetmemError), driver_call:  # a lost device has nothing left to free
            self._device.free(memory)
        if shelf is not None and shelf[0] in _COUNTED:
            with self._lock:
                self._held -= shelf[2]


def _remember(memory: Memory, known: Known | None) -> None:
    if memory.address is not None:
        with LOCK:
            region = regions.span(memory.address, memory.address + memory.nbytes)
            regions.paint(_known, region, lambda _: known)
            process.new_epoch()
