"""Memory on one accelerator."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from hetmem._errors import AccessError
from hetmem._memory.layout import Anchor, Layout, dense_strides
from hetmem._options import CpuAccess, Kind, Mode
from hetmem._runtime import checking, lifetime, residency
from hetmem._runtime.engine import Engine
from hetmem._runtime.job import Job
from hetmem._runtime.operands import Operand
from hetmem._runtime.storage import Residence, Storage, reserve
from hetmem._runtime.views import View
from hetmem.backend import MemoryKind

if TYPE_CHECKING:
    from hetmem._runtime.accelerator import Accelerator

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
        accelerator: Accelerator,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        kind: Kind,
        cpu_access: CpuAccess,
    ) -> None:
        self._accelerator = accelerator
        self._kind = kind
        self._cpu_access = cpu_access
        engine, nbytes = accelerator._engine, prod(shape) * dtype.itemsize
        native = next((k for k in _NATIVE[kind] if k in engine.info.kinds), None)
        residence: Residence = "mirrored"
        owner: object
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
        if native is None:
            owner, address = reserve(nbytes)
        else:
            write_combined = cpu_access == "write" and residence == "in_place"
            owner, address = engine.allocate_pages(nbytes, native, write_combined)
        layout = Layout(address, shape, dense_strides(shape, dtype.itemsize), dtype)
        reserved = nbytes if residence == "device" or native == "shared" else 0
        self._attach(Storage(layout, owner, residence=residence, home=engine, reserved=reserved))

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def cpu_access(self) -> CpuAccess:
        return self._cpu_access

    @property
    def accelerator(self) -> Accelerator:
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
        if mode not in _PERMITTED[self._cpu_access]:
            raise AccessError(
                f"the CPU has no {mode} access to this {self._kind} allocation, whose cpu_access "
                f"is {self._cpu_access!r}. Use queue.copy, or allocate with more cpu_access."
            )

    def _check_engine(self, engine: Engine) -> None:
        if engine is not self._storage.home:
            raise ValueError(
                f"this allocation is on {self._accelerator.id}, so {engine.id} cannot use it. "
                "Copy it with queue.copy, or use a Buffer."
            )

    def _as_array(self) -> np.ndarray[Any, Any]:
        self._check_cpu_access("read")
        storage, writable = self._storage, self._cpu_access == "read_write"
        anchor = Anchor(self._layout, storage.owner, writable)
        if storage.residence == "in_place":
            with self.access("read"):
                pass
        else:
            # While a view lives, the host holds the only lasting copy of the whole allocation.
            whole, job = (
                Operand(storage.layout, storage.region, True, None, storage),
                Job(blocking=True),
            )
            job.use(whole, reads=True, writes=False, drains=True)

            def body(job: Job) -> None:
                residency.untangle(job)
                residency.fetch(job, whole, "a live view mirrors it")
                residency.commit(whole, None, marks=False)
                storage.live_views.add(anchor)

            job.run(body)
        if checking.ENABLED and writable:
            checking.mark(self._operand().region, True)
        return np.asarray(anchor).view(self.dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Allocation belongs to one device, and cannot be pickled. Use a Buffer.")

    def __repr__(self) -> str:
        state = "freed" if self._storage.closed else f"cpu_access={self._cpu_access!r}"
        place = f"{self._kind} on {self._accelerator.id}"
        return f"<hetmem.Allocation {self._describe()}, {place}, {state}>"
