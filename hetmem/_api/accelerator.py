"""A device, as the user sees it."""

from __future__ import annotations

import operator
from functools import partial
from typing import Literal, NoReturn

from numpy.typing import DTypeLike

from hetmem._api.allocation import Allocation
from hetmem._api.handle import Handle
from hetmem._api.queue import Queue
from hetmem._errors import AccessError, OutOfMemoryError, UnsupportedError
from hetmem._execute import lifetime, residency, spares
from hetmem._execute.engine import Engine
from hetmem._execute.executor import alone
from hetmem._locks import gate
from hetmem._memory import pages, process
from hetmem._memory.process import LOCK
from hetmem._memory.stats import MemoryStats
from hetmem._options import CpuAccess, Kind, ShapeLike, as_dtype, as_shape, check_option
from hetmem.backend import Device, Limits


class Accelerator(Handle):
    """Get one from `hm.accelerator` or `hm.accelerators`."""

    def __init__(self, backend: str, index: int, device: Device) -> None:
        process.STATE.started = True
        self.__hetmem__ = self._engine = Engine(backend, index, device, lifetime.run_at_exit)
        self._engine.pool.evict = partial(residency.evict, self._engine)
        lifetime.engines.append(self._engine)
        self._queue = Queue(self)
        self._default_cpu_access: CpuAccess = "read_write" if self._engine.unified else "none"
        self._default_is_final = False
        lifetime.run_at_exit()

    @property
    def id(self) -> str:
        return self._engine.id

    @property
    def backend(self) -> str:
        return self._engine.backend

    @property
    def name(self) -> str:
        return self._engine.info.name

    @property
    def type(self) -> Literal["cpu", "integrated_gpu", "discrete_gpu", "other"]:
        return self._engine.info.type

    @property
    def limits(self) -> Limits:
        return self._engine.info.limits

    @property
    def queue(self) -> Queue:
        return self._queue

    @property
    def supports_cpu_shared_memory(self) -> bool:
        """Whether a kernel can use memory that the CPU sees, with no copy at all."""
        return self._engine.reaches_host

    @property
    def default_cpu_access(self) -> CpuAccess:
        """What `cpu_access="auto"` means for `device` allocations."""
        return self._default_cpu_access

    @default_cpu_access.setter
    def default_cpu_access(self, access: CpuAccess) -> None:
        check_option("default_cpu_access", access, CpuAccess)
        with LOCK:
            if self._default_is_final and access != self._default_cpu_access:
                raise AccessError(
                    f"an allocation on {self.id} has relied on default_cpu_access, which stays "
                    f"{self._default_cpu_access!r}. Pass cpu_access to allocate() instead."
                )
            self._check_shares(access)
            self._default_cpu_access = access

    def allocate(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = float,
        kind: Kind = "device",
        cpu_access: CpuAccess | Literal["auto"] = "auto",
    ) -> Allocation:
        """Uninitialised memory of one kind on this accelerator."""
        process.check()
        lengths, element = as_shape(shape), as_dtype(dtype)
        check_option("kind", kind, Kind)
        check_option("cpu_access", cpu_access, CpuAccess, "auto")
        relies = cpu_access == "auto" and kind == "device"
        if cpu_access == "auto":
            cpu_access = self._default_cpu_access if relies else "read_write"
        if kind == "device":
            self._check_shares(cpu_access)
        attempt = partial(Allocation, self, lengths, element, kind, cpu_access)
        with gate():
            try:
                allocation = attempt()
            except OutOfMemoryError:
                allocation = alone(attempt)
        self._default_is_final |= relies
        return allocation

    def _check_shares(self, access: CpuAccess) -> None:
        if access != "none" and not self.supports_cpu_shared_memory:
            raise UnsupportedError(
                f"{self.id} shares no memory with the CPU, so a device allocation cannot have "
                f'cpu_access={access!r}. Use kind="shared", or queue.copy.'
            )

    @property
    def memory_limit(self) -> int:
        """The cap on device bytes, cached ones included. Set None to lift it."""
        return self._engine.pool.limit

    @memory_limit.setter
    def memory_limit(self, nbytes: int | None) -> None:
        limit = _as_limit("memory_limit", nbytes, self.limits.memory)
        with gate():
            spares.release(self._engine)
            alone(lambda: self._engine.pool.set_limit(min(limit, self.limits.memory)))

    @property
    def pinned_limit(self) -> int:
        """The cap on pinned host bytes for functions' results and `hm.pinned_arrays`.

        Past it they are ordinary arrays. Set None for the default: a quarter of the memory that
        the process may use.
        """
        return self._engine.pool.pinned_limit

    @pinned_limit.setter
    def pinned_limit(self, nbytes: int | None) -> None:
        limit = _as_limit("pinned_limit", nbytes, pages.default_pinned_limit())
        with gate():
            self._engine.pool.set_pinned_limit(limit)

    def memory_stats(self) -> MemoryStats:
        """Device bytes: `.in_use`, `.cached`, and the `.peak` since `memory_limit` was last set."""
        with gate():
            spares.release(self._engine)
            self._engine.timelines.poll(flushes=True)
            return self._engine.pool.stats()

    def trim(self) -> None:
        """Give cached device and pinned memory back to the driver."""
        with gate():
            spares.release(self._engine)
            self._engine.timelines.poll(flushes=True)
            self._engine.pool.trim()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Accelerator cannot be pickled. Pass its id to hm.accelerator().")

    def __repr__(self) -> str:
        return f"<hetmem.Accelerator {self.id}: {self.name} ({self.type})>"


def _as_limit(name: str, nbytes: int | None, default: int) -> int:
    if nbytes is not None and not hasattr(nbytes, "__index__"):
        raise TypeError(f"{name} is a whole number of bytes, or None, not {nbytes!r}")
    limit = default if nbytes is None else operator.index(nbytes)
    if limit < 0:
        raise ValueError(f"{name} is a number of bytes, and cannot be {limit}")
    return limit
