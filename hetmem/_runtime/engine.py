"""All that the runtime keeps for one device."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from hetmem._kernel.programs import Programs
from hetmem._kernel.recipe import Cookbook
from hetmem._memory.lanes import Lanes
from hetmem._memory.pool import Block, Known, Pool
from hetmem._placement.profile import SHARED_MEMORY, Profile
from hetmem._runtime.history import HABIT, History
from hetmem._transfer.host import Copier
from hetmem._transfer.mover import Mover, staging_kind
from hetmem.backend import Device, MemoryKind

if TYPE_CHECKING:
    from hetmem._runtime.storage import Replica

engines: WeakSet[Engine] = WeakSet()


class Engine:
    def __init__(
        self, backend: str, index: int, device: Device, relieve: Callable[[Engine, bool], bool]
    ) -> None:
        self.backend = backend
        self.id = f"{backend}:{index}"
        self.device = device
        self.info = info = device.info
        self.reaches_host = info.shares_host_memory or bool(info.kinds & {"host", "shared"})
        self.unified = self.reaches_host and info.type in ("cpu", "integrated_gpu")
        self.staging: MemoryKind | None = staging_kind(info)
        self.lanes = Lanes(device)
        self.pool = Pool(self.id, device, lambda evict: relieve(self, evict))
        self.programs = Programs(backend, device)
        self.cookbook = Cookbook(self.id, self.programs)
        self.copier = Copier(spins=info.type == "discrete_gpu")
        self.mover = Mover(info, self.pool, self.cookbook, self.copier)
        self.replicas: dict[Replica, None] = {}
        """Those that can be evicted, the least recently used first. Guarded by `LOCK`."""
        self.reserved = 0
        """The device bytes of allocations, which cannot be. Guarded by `LOCK`."""
        self.profile = SHARED_MEMORY if self.unified else Profile()
        self.calibrated = False
        self.calibrating = threading.Lock()
        self.plans: Callable[..., list[Any]] = lru_cache(512)(lambda *key: [])
        """A place to keep a launch's plan, by all that it depends on."""
        self.forebears: Callable[..., deque[History]] = lru_cache(1024)(
            lambda *key: deque(maxlen=HABIT)
        )
        """By recipe and position, the last buffers whose first launch that was. Under `LOCK`."""
        engines.add(self)

    @property
    def room(self) -> int:
        return max(0, self.pool.limit - self.reserved)

    def uses_in_place(self, known: Known | None) -> bool:
        return known is not None and known.pool is self.pool and known.kind in ("host", "shared")

    def allocate_pages(
        self, nbytes: int, kind: MemoryKind, write_combined: bool = False
    ) -> tuple[Block, int]:
        """Host-visible memory, and a page-aligned address in it."""
        for padding in (0, 4096):
            block = self.pool.allocate(nbytes + padding, kind, write_combined)
            address = block.memory.address or 0
            if address % 4096 == 0:
                break
        return block, -(-address // 4096) * 4096
