"""NumPy arrays in memory that an accelerator reaches at full speed."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hetmem._api.accelerator import Accelerator
from hetmem._api.discovery import accelerator
from hetmem._api.handle import engine_of
from hetmem._errors import OutOfMemoryError
from hetmem._execute.engine import Engine
from hetmem._execute.lifetime import reserve
from hetmem._locks import gate
from hetmem._memory import process
from hetmem._memory.layout import Layout, as_ndarray, dense_strides
from hetmem._options import ShapeLike, as_dtype, as_shape

_LEAST_UNSTATED_CAP = 2 << 30
"""A driver that allows larger blocks on the device may still cap a host block at 2 or 4 GiB."""


def _pinned(engine: Engine, nbytes: int) -> tuple[object, int] | None:
    """The driver is always asked, since some pin more than one block of the device may hold."""
    if engine.staging is None:
        return None
    try:
        return engine.allocate_pages(nbytes, engine.staging)
    except OutOfMemoryError:
        # A block may need a page more, to be aligned.
        if nbytes + 4096 <= min(engine.info.limits.max_allocation, _LEAST_UNSTATED_CAP):
            raise
        return None


def empty(
    shape: ShapeLike, dtype: DTypeLike = float, on: Accelerator | None = None
) -> np.ndarray[Any, Any]:
    """An uninitialised ndarray in pooled, page-aligned memory, pinned for an accelerator.

    One that is too large for a block of the driver's is in ordinary memory.
    """
    process.check()
    lengths, element = as_shape(shape), as_dtype(dtype)
    engine = engine_of(accelerator() if on is None else on)
    nbytes = -(-prod(lengths) * element.itemsize // 64) * 64
    with gate():
        owner, address = _pinned(engine, nbytes) or reserve(nbytes)
    return as_ndarray(
        Layout(address, lengths, dense_strides(lengths, element.itemsize), element), owner
    )


def empty_like(a: Any, on: Accelerator | None = None) -> np.ndarray[Any, Any]:
    """`empty` with the shape and dtype of `a`."""
    a = a if hasattr(a, "shape") and hasattr(a, "dtype") else np.asarray(a)
    return empty(a.shape, a.dtype, on)
