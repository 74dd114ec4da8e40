"""Memory on one accelerator."""

from __future__ import annotations

from math import prod
from typing import Any, NoReturn, Self

import numpy as np

from hetmem._api.handle import Handle, engine_of
from hetmem._api.views import View
from hetmem._errors import AccessError
from hetmem._execute import access, lifetime
from hetmem._memory.process import LOCK
from hetmem._memory.storage import Replica, Residence
from hetmem._options import CpuAccess, Kind, Mode
from hetmem.backend import MemoryKind

_NATIVE: dict[Kind, tuple[MemoryKind, ...]] = {
    "device": ("shared", "host"),
    "host": ("host",),
    "shared": ("shared",),
}
_PERMITTED: dict[CpuAccess, tuple[Mode, ...]] = {
    "none": (),
    "read": ("read",),
    "write": ("write", "discard_write"),
    "read_write": ("read", "write", "discard_write", "read_write"),
}


class Allocation(View):
    """Made by `Accelerator.allocate`."""

    def __init__(
        self,
        accelerator: Handle,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        kind: Kind,
        cpu_access: CpuAccess,
    ) -> None:
        self._accelerator, self._kind, self._cpu_access = accelerator, kind, cpu_access
        engine, nbytes = engine_of(accelerator), prod(shape) * dtype.itemsize
        native = next((k for k in _NATIVE[kind] if k in engine.info.kinds), None)
        residence: Residence = "mirrored"
        if kind == "device" and cpu_access == "none":
            residence, native = "device", None
        elif (
            native is not None
            or kind == "device"
            or (engine.unified and engine.info.shares_host_memory)
        ):
            residence = "in_place"
        else:
            native = engine.staging
        pages = None
        if native is not None:
            write_combined = cpu_access == "write" and residence == "in_place"
            pages = engine.allocate_pages(nbytes, native, write_combined)
        storage = lifetime.new_storage(shape, dtype, residence, pages)
        storage.home = engine
        storage.sites = [Replica(storage, engine, None)] if residence == "device" else []
        self.__hetmem__ = lifetime.open_storage(storage, self)
        with LOCK:
            storage.reserved = nbytes if residence == "device" or native == "shared" else 0
            engine.reserved += storage.reserved

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def cpu_access(self) -> CpuAccess:
        return self._cpu_access

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    def free(self) -> None:
        """Give up the whole allocation. Queued work and ndarray views keep it until they end."""
        lifetime.close(self._storage)

    def __enter__(self) -> Self:
        self._storage.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def _check_cpu_access(self, mode: Mode) -> None:
        self._storage.check_open()
        if mode not in _PERMITTED[self.cpu_access]:
            raise AccessError(
                f"the CPU has no {mode} access to this {self.kind} allocation, whose cpu_access "
                f"is {self.cpu_access!r}. Use queue.copy, or allocate with more cpu_access."
            )

    def _as_array(self) -> np.ndarray[Any, Any]:
        self._check_cpu_access("read")
        return access.live_view(self.__hetmem__, self.cpu_access == "read_write")

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Allocation belongs to one device, and cannot be pickled. Use a Buffer.")

    def __repr__(self) -> str:
        state = "freed" if self._storage.closed else f"cpu_access={self.cpu_access!r}"
        place = f"{self.kind} on {self.accelerator.id}"
        return f"<hetmem.Allocation {self._describe()}, {place}, {state}>"
