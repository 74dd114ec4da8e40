"""Data that follows the work."""

from __future__ import annotations

from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from hetmem._memory import process, validity
from hetmem._memory.layout import Layout, as_ndarray, dense_strides
from hetmem._memory.process import LOCK
from hetmem._options import ShapeLike, as_dtype, as_shape
from hetmem._runtime import checking, lifetime, residency
from hetmem._runtime.event import Event
from hetmem._runtime.job import Job
from hetmem._runtime.operands import host_array
from hetmem._runtime.storage import Storage, reserve
from hetmem._runtime.views import View
from hetmem._transfer.host import layout_of

PICKLE_VERSION = 1


class Buffer(View):
    """An array that any accelerator can use, kept coherent with the host array that it wraps.

    `Buffer(array)` wraps host memory without copying it. `Buffer(shape=..., dtype=...)` starts
    with no contents.
    """

    def __init__(
        self, array: Any = None, *, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
    ) -> None:
        process.check_not_forked()
        if (array is None) == (shape is None) or (array is not None and dtype is not None):
            raise TypeError("Buffer takes either an array, or shape= and dtype=")
        if isinstance(array, int | tuple):
            raise TypeError(
                f"Buffer wraps an array. For an empty one, use Buffer(shape={array!r})."
            )
        if isinstance(array, Buffer):
            array._storage.check_open()
            self.__dict__.update(array.__dict__)
        elif array is not None:
            array = host_array(array, "a buffer's array")
            self._attach(
                Storage(layout_of(array), array, writable=array.flags.writeable, wraps=True)
            )
        else:
            lengths, kind = as_shape(shape), as_dtype(dtype)
            owner, address = reserve(prod(lengths) * kind.itemsize)
            layout = Layout(address, lengths, dense_strides(lengths, kind.itemsize), kind)
            self._attach(Storage(layout, owner))

    def synchronize(self) -> None:
        """Wait for the work on this view, and write it back to the host array."""
        lifetime.write_back_job(self._operand(), blocking=True).run(lifetime.write_back)

    def synchronize_async(self) -> Event:
        def body(job: Job) -> None:
            job.will_wait()
            lifetime.write_back(job)

        return lifetime.write_back_job(self._operand(), blocking=False).run(body)

    def refresh(self) -> None:
        """Say that the host array was changed directly. The devices' copies are dropped."""
        operand, job = self._operand(), Job(blocking=True)
        job.use(operand, reads=False, writes=True)

        def body(job: Job) -> None:
            job.wait_for_all()
            residency.commit(operand, None)
            self._storage.note_host_access(operand.layout, writes=True)

        job.run(body)

    def discard(self) -> None:
        """Say that the contents no longer matter, so that they are not moved again."""
        operand, job = self._operand(), Job(blocking=False)
        job.use(operand, reads=False, writes=True)

        def body(job: Job) -> None:
            job.wait_for_all()
            residency.untangle(job)
            with LOCK:
                validity.write(operand.region, None)
            if checking.ENABLED:
                checking.mark(operand.region, False)

        job.run(body)

    def close(self) -> None:
        """Write back and release the whole buffer, with all its views."""
        lifetime.close(self._storage)

    def __enter__(self) -> Self:
        self._storage.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _as_array(self) -> np.ndarray[Any, Any]:
        with self.access("read"):
            self._storage.exposed = True
            return as_ndarray(self._layout, self._storage.owner, writable=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (PICKLE_VERSION, np.array(self))

    def __repr__(self) -> str:
        return f"<hetmem.Buffer {self._describe()}{', closed' * self._storage.closed}>"


def _restore(version: int, array: np.ndarray[Any, Any]) -> Buffer:
    """Pickles name this function."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this Buffer was pickled in format {version}. Upgrade hetmem to load it.")
    return Buffer(array if array.flags.writeable else array.copy())
