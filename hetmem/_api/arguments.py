"""The special arguments of a launch: local and constant memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hetmem._api.buffer import Buffer
from hetmem._execute.host_arrays import host_array
from hetmem._options import ShapeLike, as_dtype, as_shape
from hetmem._plan.frame import LocalArray


class Local:
    """An argument that gives each work-group an array in local memory, sized at launch."""

    def __init__(self, shape: ShapeLike, dtype: DTypeLike) -> None:
        self.__hetmem__ = LocalArray(as_shape(shape), as_dtype(dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, tuple(self.__hetmem__)

    def __repr__(self) -> str:
        return f"hetmem.Local({self.__hetmem__.shape}, {str(self.__hetmem__.dtype)!r})"


class Constant:
    """An argument that puts a snapshot of an array, taken now, in constant memory."""

    def __init__(self, array: ArrayLike) -> None:
        values = np.array(array) if isinstance(array, list | tuple | Buffer) else array
        values = host_array(values, "a constant's array")
        self._buffer = Buffer(shape=values.shape, dtype=values.dtype)
        self._buffer[...] = values
        whole = self._buffer.__hetmem__
        assert whole.storage is not None
        whole.storage.writable = False
        self.__hetmem__ = whole.but("constant", "copy")

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (np.array(self._buffer),)

    def __repr__(self) -> str:
        return f"<hetmem.Constant {self._buffer.dtype}{list(self._buffer.shape)}>"


Local.__module__ = Constant.__module__ = "hetmem._runtime.arguments"  # as their pickles have it
