"""Checked mode's record of memory: what hetmem last saw there, and what was ever written."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from hetmem._errors import AccessError
from hetmem._execute.host import address
from hetmem._memory import regions, tracker
from hetmem._memory.layout import Layout, as_ndarray, boxes
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.storage import Storage

ENABLED = os.environ.get("HETMEM_CHECK", "") not in ("", "0")

Bytes = np.ndarray[Any, Any]


class Shadow:
    """Two arrays with an element for each byte that a storage spans."""

    def __init__(self, storage: Storage) -> None:
        self._start = storage.start
        length = storage.stop - storage.start
        self.seen = np.zeros(length if storage.wraps else 0, np.uint8)
        self.written = np.full(length, storage.wraps)

    def view(self, array: Bytes, layout: Layout) -> Bytes:
        start = address(array) + layout.address - self._start
        return as_ndarray(Layout(start, layout.shape, layout.strides, array.dtype), array)


def watch(storage: Storage) -> None:
    if ENABLED:
        storage.shadow = Shadow(storage)
        for box in boxes(storage.region) if storage.wraps else ():
            piece = box.as_bytes()
            storage.shadow.view(storage.shadow.seen, piece)[...] = as_ndarray(piece)


def _pieces(region: Region) -> Iterator[tuple[Storage, Shadow, Layout]]:
    with LOCK:
        found = [(storage, storage.shadow, storage.owner) for storage in tracker.live]
    for storage, shadow, _owner in found:
        if shadow is not None:
            for box in boxes(regions.select(storage.region, region, lambda inside: inside)):
                yield storage, shadow, box.as_bytes()


def accept(region: Region) -> None:
    """The host's bytes have changed with hetmem's knowledge."""
    for storage, shadow, piece in _pieces(region):
        if storage.wraps:
            shadow.view(shadow.seen, piece)[...] = as_ndarray(piece)


def verify(region: Region, line: str) -> None:
    for storage, shadow, piece in _pieces(region):
        if storage.wraps and not np.array_equal(shadow.view(shadow.seen, piece), as_ndarray(piece)):
            accept(region)
            raise AccessError(
                f"{line}: the array that this buffer wraps was changed without refresh(). "
                "Call synchronize(), change the array, then call refresh()."
            )


def mark(region: Region, written: bool) -> None:
    for _, shadow, piece in _pieces(region):
        shadow.view(shadow.written, piece)[...] = written


def written_mask(storage: Storage | None, layout: Layout) -> Any:
    """For the interpreter: which elements have been written, or None if all have."""
    if storage is None or storage.shadow is None:
        return None
    mask = storage.shadow.view(storage.shadow.written, layout)
    return None if mask.all() else mask


def users_line() -> str:
    """The innermost line outside hetmem's private modules."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("hetmem._"):
        frame = frame.f_back
    return "unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
