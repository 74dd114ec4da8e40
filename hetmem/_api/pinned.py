"""NumPy arrays in memory that an accelerator reaches at full speed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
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
from hetmem._locks import gate, is_held
from hetmem._memory import process
from hetmem._memory.layout import Layout, as_ndarray, dense_strides
from hetmem._memory.pool import LEAST_FOUND, array_capacity
from hetmem._memory.process import LOCK, STATE
from hetmem._options import ShapeLike, as_dtype, as_shape

try:
    from hetmem._memory import _allocator

    HOOKED = True
except ImportError:  # no C compiler built it, so NumPy's arrays stay ordinary
    HOOKED = False

_LEAST_RESULT = 1 << 20
"""A smaller result is staged in about the time that the pool takes."""
_LEAST_RESULT_ON_A_CPU = 32 << 20
"""There the pool only spares page faults, and `malloc` reuses smaller blocks itself."""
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


def _take(engine: Engine, from_driver: bool, nbytes: int) -> tuple[object, int, int] | None:
    """What NumPy's allocator calls: an owner, address and capacity, or None for ordinary memory.

    `from_driver` allows the driver's own memory, where it cannot pin the process's.
    """
    # hetmem's own arrays, and those of a finaliser in the midst of its work, are ordinary.
    if STATE.forked or STATE.exiting or is_held(gate()) or is_held(LOCK):
        return None
    if not engine.shares and not (from_driver and engine.staging):
        return None
    with gate():
        site = engine.pool.allocate_for_array(nbytes, None if engine.shares else engine.staging)
    return None if site is None else (site, site.origin, array_capacity(nbytes))


def result(
    engine: Engine,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: tuple[int, ...] | None,
    in_place: bool,
) -> np.ndarray[Any, Any]:
    """A dense array that owns its data, which is pooled where that is faster.

    `in_place` says that kernels must be able to use it with no copy.
    """
    least = _LEAST_RESULT_ON_A_CPU if engine.info.type == "cpu" else _LEAST_RESULT
    forced = in_place and not engine.shares
    if not HOOKED or not (forced or (engine.shares and prod(shape) * dtype.itemsize >= least)):
        return np.ndarray(shape, dtype, strides=strides)
    handler = _allocator.handler(partial(_take, engine, forced), 1)
    array: np.ndarray[Any, Any] = _allocator.call_with(
        handler, np.ndarray, (shape, dtype, None, 0, strides)
    )
    return array


@contextmanager
def _allocating(engine: Engine) -> Iterator[None]:
    if not HOOKED or engine.everywhere is not None:  # a CPU uses any memory at full speed
        yield
        return
    before = _allocator.swap(_allocator.handler(partial(_take, engine, True), LEAST_FOUND))
    try:
        yield
    finally:
        _allocator.swap(before)


def pinned_arrays(on: Accelerator | None = None) -> AbstractContextManager[None]:
    """In this block, the large arrays that NumPy makes are pinned for an accelerator.

    That holds for this thread, and within `pinned_limit`. They stay valid after the block.
    """
    process.check()
    return _allocating(engine_of(accelerator() if on is None else on))
