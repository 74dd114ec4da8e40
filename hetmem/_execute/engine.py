"""All that the runtime keeps for one device."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from time import perf_counter
from typing import Any, Final

from hetmem._errors import DeviceError, OutOfMemoryError
from hetmem._execute import checking
from hetmem._execute.host import Copier
from hetmem._execute.mover import Mover
from hetmem._execute.reports import Reports
from hetmem._kernel.forms import Form
from hetmem._kernel.programs import Programs
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Pool, Site
from hetmem._memory.storage import Space
from hetmem._memory.timeline import Timelines
from hetmem._placement.profile import first_guess
from hetmem._plan.kernels import Target
from hetmem.backend import Device, DeviceInfo, MemoryKind, Span

_SHORTAGE: Final = 10.0
ADDRESS_SPACE: Final = (4096, 1 << 57)
"""Its first address, and its size."""


class Engine(Space):
    def __init__(
        self, backend: str, index: int, device: Device, on_new_stream: Callable[[], None]
    ) -> None:
        name, timelines = f"{backend}:{index}", Timelines(device, on_new_stream)
        super().__init__(name, Pool(name, device, timelines), timelines)
        self.backend = backend
        self.device = device
        info: Any = device.info  # untyped, so that a plugin's 1 will do for True
        self.info: DeviceInfo = info
        self.shares = bool(info.shares_host_memory)
        self.reaches_host = self.shares or bool(info.kinds & {"host", "shared"})
        self.unified: bool = self.reaches_host and info.type in ("cpu", "integrated_gpu")
        self.staging: MemoryKind | None = (
            "host" if "host" in info.kinds else "pinned" if "pinned" in info.kinds else None
        )
        self.programs = Programs(backend, device)
        self.target: Any = Target(
            name,
            info,
            self.programs.get,
            self.unified,
            self.staging,
            checking.ENABLED,
            device.texture_limit,
        )
        self.copier: Any = Copier(spins=info.type == "discrete_gpu")
        self.mover = Mover(self.target, self.pool, self.copier)
        self.profile: Any = first_guess(info.type, self.unified)
        self.everywhere: Site | None = None
        """All host memory as one block, in which launches on plain arrays need no sharing."""
        if self.shares and info.shares_all_memory and info.type == "cpu":
            whole = device.share(*ADDRESS_SPACE, True)
            self.everywhere = Site(self.pool, Span(whole), whole.address or 0, None)
        self.foreign_sites: dict[object, Site] = {}
        self.trials = 0
        """How many of its launches have been trials of a placement."""
        self.spares: list[tuple[object, Operand]] = []
        """Dropped results that `spares` keeps, the oldest first. `LOCK` guards it."""
        self.calibrated = False
        self.calibrating = False
        self.shunned_until = 0.0
        """Until then, a queue that has other accelerators avoids it."""
        self.sought = False
        """Whether a stored profile has been looked for."""
        self.reports = Reports(device, self.pool)
        self.forms: set[Any] = set()
        """Weak references to the kernels that have recipes for it."""
        self.graphs: dict[object, Any] = {}
        """The plans of the latest graphs, by their form."""
        self.chains: Any = Form(())
        """Holds the recipes of their chains, as a kernel holds its own."""

    def note_failure(self, kind: type[BaseException]) -> None:
        """A driver's fault tends to last, while a shortage of memory may pass."""
        if issubclass(kind, DeviceError):
            self.shunned_until = inf
        elif issubclass(kind, OutOfMemoryError):
            self.shunned_until = max(self.shunned_until, perf_counter() + _SHORTAGE)

    @property
    def started(self) -> bool:
        """Whether the driver has had to start the device, which can take a second."""
        return bool(self.timelines.every) or self.pool.grown > 0

    def reachable(self, start: int, stop: int) -> Site | None:
        """Host memory that kernels can use as it is, because it is pinned and mapped already."""
        site = self.pool.pinned(start, stop)
        return site if site is not None and site.mapped else None

    def allocate_pages(
        self, nbytes: int, kind: MemoryKind, write_combined: bool = False
    ) -> tuple[Site, int]:
        """Host-visible memory, and a page-aligned address in it."""
        site = self.pool.allocate(nbytes, kind, write_combined)
        if site.origin % 4096:
            site = self.pool.allocate(nbytes + 4096, kind, write_combined)
        return site, -(-site.origin // 4096) * 4096
