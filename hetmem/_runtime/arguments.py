"""The special arguments of a launch: local and constant memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hetmem._options import ShapeLike, as_dtype, as_shape
from hetmem._runtime.buffer import Buffer
from hetmem._runtime.operands import host_array


class Local:
    """An argument that gives each work-group an array in local memory, sized at launch."""

    def __init__(self, shape: ShapeLike, dtype: DTypeLike) -> None:
        self._shape = as_shape(shape)
        self._dtype = as_dtype(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, (self._shape, self._dtype)

    def __repr__(self) -> str:
        return f"hetmem.Local({self._shape}, {str(self._dtype)!r})"


class Constant:
    """An argument that puts a snapshot of an array, taken now, in constant memory."""

    def __init__(self, array: ArrayLike) -> None:
        values = np.array(array) if isinstance(array, list | tuple | Buffer) else array
        values = host_array(values, "a constant's array")
        self._buffer = Buffer(shape=values.shape, dtype=values.dtype)
        self._buffer[...] = values
        self._buffer._storage.writable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (np.array(self._buffer),)

    def __repr__(self) -> str:
        return f"<hetmem.Constant {self._buffer._describe()}>"
