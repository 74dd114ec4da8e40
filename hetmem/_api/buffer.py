"""Data that follows the work."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from hetmem._api.event import Event
from hetmem._api.queue import Queue
from hetmem._api.views import View
from hetmem._execute import access, copying, lifetime, spares
from hetmem._execute.host_arrays import host_array
from hetmem._options import ShapeLike, as_dtype, as_shape

PICKLE_VERSION = 1


class Buffer(View):
    """An array that any accelerator can use, kept coherent with the host array that it wraps.

    `Buffer(array)` wraps host memory without copying it. `Buffer(shape=..., dtype=...)` starts
    with no contents, or with `fill` in every element. A fill is made where it is first needed,
    so it is never transferred.
    """

    def __init__(
        self,
        array: Any = None,
        *,
        shape: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        fill: Any = None,
    ) -> None:
        if (array is None) == (shape is None) or (array is not None and dtype is not None):
            raise TypeError("Buffer takes either an array, or shape= and dtype=")
        if array is not None and fill is not None:
            raise TypeError("fill= goes with shape=. To fill a wrapped array, use queue.fill.")
        if array is None:
            shape, dtype = as_shape(shape), as_dtype(dtype)
            if fill is not None:
                element = copying.element_bytes(dtype, fill)
                self.__hetmem__ = spares.take_filled(shape, dtype, element, self)
                return
            storage = lifetime.new_storage(shape, dtype, "follows")
        elif isinstance(array, Buffer):
            self.__dict__.update(array.__dict__, _base=array)
            self._storage.check_open()
            return
        elif isinstance(array, int | tuple):
            raise TypeError(
                f"Buffer wraps an array. For an empty one, use Buffer(shape={array!r})."
            )
        else:
            storage = lifetime.wrap(host_array(array, "a buffer's array"))
        self.__hetmem__ = lifetime.open_storage(storage, self)

    def synchronize(self) -> None:
        """Wait for the work on this view, and write it back to the host array."""
        access.synchronize(self.__hetmem__, blocking=True)

    def synchronize_async(self) -> Event:
        return Event(access.synchronize(self.__hetmem__, blocking=False))

    def refresh(self) -> None:
        """Say that the host array was changed directly. The devices' copies are dropped."""
        access.refresh(self.__hetmem__)

    def discard(self) -> None:
        """Say that the contents no longer matter, so that they are not moved again."""
        access.discard(self.__hetmem__)

    def close(self) -> None:
        """Write back and release the whole buffer, with all its views."""
        lifetime.close(self.__hetmem__.storage)

    def __enter__(self) -> Self:
        self.__hetmem__.check_open()
        return self

    def __exit__(self, _: object = None, error: BaseException | None = None, *__: object) -> None:
        if error is None or not lifetime.is_second_interrupt(error):
            self.close()

    def _as_array(self) -> np.ndarray[Any, Any]:
        array: np.ndarray[Any, Any] = access.use(self.__hetmem__, "read", self._expose)
        return array

    def _expose(self, array: Any) -> Any:
        self._storage.exposed = True
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (PICKLE_VERSION, np.array(self))

    def __repr__(self) -> str:
        return f"<hetmem.Buffer {self._describe()}{', closed' * self._storage.closed}>"


def new_result(queue: Queue, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    """A buffer that this queue's next work on it is to overwrite."""
    buffer = object.__new__(Buffer)
    buffer.__hetmem__ = spares.take(queue.__hetmem__.latest(), id(queue), shape, dtype, buffer)
    return buffer


def _restore(version: int, array: np.ndarray[Any, Any]) -> Buffer:
    """Pickles name this function."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this Buffer was pickled in format {version}. Upgrade hetmem to load it.")
    return Buffer(array if array.flags.writeable else array.copy())


_restore.__module__ = "hetmem._runtime.buffer"  # as format 1 has it
