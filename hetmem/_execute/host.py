"""Strided copies between host addresses, in parallel: by the C helper, or else by NumPy."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hetmem._cores import usable_cpus as usable_cpus
from hetmem._memory.layout import Layout, as_ndarray
from hetmem._plan.patterns import Pattern, Steps
from hetmem._threads import Helpers

_LEAST_PART = 1 << 20
_helpers = Helpers(15)


def most_threads() -> int:
    """A large team leaves one CPU to the driver's own threads."""
    cpus = usable_cpus()
    return min(cpus - 1 if cpus > 4 else cpus, 32)


def _copy_with_numpy(
    target: int, source: int, run: int, axes: Steps, threads: int, _bypass: bool, _spin: int, /
) -> None:
    unit = min(run & -run, 8)
    shape, target_steps, source_steps = zip(*axes, (run // unit, unit, unit), strict=True)
    dtype = np.dtype(f"u{unit}")
    into = as_ndarray(Layout(target, shape, target_steps, dtype))
    out_of = as_ndarray(Layout(source, shape, source_steps, dtype))
    parts = max(1, min(threads, into.nbytes // _LEAST_PART, shape[0]))
    open_parts = dict.fromkeys(range(parts))
    locks = [threading.Lock() for _ in range(parts)]

    def copy_part(part: int) -> None:
        with locks[part]:
            if part in open_parts:
                rows = slice(shape[0] * part // parts, shape[0] * (part + 1) // parts)
                into[rows] = out_of[rows]
                open_parts.pop(part, None)

    try:
        for part in range(1, parts):
            _helpers.submit(partial(copy_part, part))
        for part in range(parts):
            copy_part(part)
    finally:
        # Nothing here owns the memory, so no part may outlive the call.
        open_parts = {}
        for lock in locks:
            with lock:
                pass


def _address_with_numpy(array: Any, /) -> int:
    array = array if isinstance(array, np.ndarray) else np.frombuffer(array, np.uint8)
    return int(array.__array_interface__["data"][0])


def is_borrowed(array: Any) -> bool:
    """Whether an ndarray's memory is not NumPy's own."""
    base = array.base
    return not array.flags.owndata and (type(base) is not np.ndarray or not base.flags.owndata)


def _layout_key_with_numpy(array: Any, /) -> object:
    """Equal for ndarrays that lie alike, for as long as the first one's dtype lives."""
    place = _address_with_numpy(array), array.shape, array.strides
    return place, id(array.dtype), array.flags.writeable, is_borrowed(array)


layout_key: Callable[[Any], object]
try:
    from hetmem._cores import _native

    address, copy, COMPILED = _native.address, _native.copy, True
    layout_key = _native.layout_key
except ImportError:
    layout_key = _layout_key_with_numpy
    address, copy, COMPILED = _address_with_numpy, _copy_with_numpy, False


class Copier:
    """The host copy, as tuned for one accelerator."""

    def __init__(self, spins: bool) -> None:
        self.threads = most_threads()
        # Between chunks, waking a thread costs more than its copy. But a spinning thread would
        # take a core from a device that runs on the CPU.
        self.spin = 1000 if spins else 0
        self.bypass_from = max(self.threads, 4) << 18
        """The size from which a copy into the user's memory would crowd the team's caches."""

    def run(self, target: int, source: int, pattern: Pattern, bypass_cache: bool = False) -> None:
        run, axes, target_shift, source_shift = pattern
        target, source = target + target_shift, source + source_shift
        copy(target, source, run, axes, self.threads, bypass_cache, self.spin)


def set_aside(cores: int) -> None:
    """Have the host's kernels leave so many cores to other threads, until it is called again."""
    if COMPILED:
        _native.set_aside(cores)
