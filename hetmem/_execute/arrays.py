"""Describing the arrays that users pass: ndarrays, whatever can be one, and other libraries'."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from hetmem._errors import UnsupportedError
from hetmem._execute import columns, host
from hetmem._execute.engine import Engine
from hetmem._execute.host_arrays import host_array, is_on_a_device
from hetmem._memory.operand import Operand
from hetmem._memory.pool import LEAST_FOUND, Site
from hetmem._memory.process import call_driver
from hetmem._options import MAX_RANK, as_dtype, check_rank
from hetmem.backend import Span

_FOREIGN_ADDRESSES: Final = 1 << 61
_NUMERIC: Final[set[object]] = {np.dtype(code) for code in "?bhilqBHILQefdFD"}
_NDARRAY: Final[Any] = np.ndarray
FOREIGN_TYPES: Final[set[object]] = set()
"""The types that have been seen to be device arrays."""
_MOST_KNOWN: Final = 256
_by_layout: Final[dict[object, Operand]] = {}
_address: Final[Any] = host.address
_layout_key: Final[Any] = host.layout_key


def _is_simple(array: Any) -> bool:
    """Whether an ndarray needs no closer look."""
    return array.dtype in _NUMERIC and bool(array.ndim <= MAX_RANK)


def plain(array: Any) -> Operand:
    flags, address = array.flags, _address(array)
    operand = Operand(
        address, array.shape, array.strides, array.dtype, None, array, "plain", flags.writeable
    )
    operand.borrowed = operand.nbytes >= LEAST_FOUND and host.is_borrowed(array)
    return operand


def unowned(array: Any) -> Operand | None:
    """A simple ndarray's operand, which has no `owner`, and so can serve the next one like it."""
    key: object = _layout_key(array)
    known = _by_layout.get(key)
    if known is not None or not _is_simple(array):
        return known
    if len(_by_layout) >= _MOST_KNOWN:
        _by_layout.clear()
    known = plain(array)
    known.owner = None
    _by_layout[key] = known
    return known


class Foreign:
    """The owner of another library's device array: the user's object, and what the plugin made."""

    def __init__(self, value: object, found: object) -> None:
        self.value = value
        self.found = found


def foreign(value: Any, engine: Engine) -> Operand | None:
    found = call_driver(engine.device.import_array, value)
    if found is None:
        return None
    (memory, offset), dtype, shape = found.start, found.dtype, found.shape
    if dtype not in _NUMERIC or len(shape) > MAX_RANK:
        check_rank(len(shape))
        as_dtype(dtype)
    identity: int = found.identity
    start, owner = _FOREIGN_ADDRESSES + identity + offset, Foreign(value, found)
    operand = Operand(
        start, shape, found.strides, dtype, None, owner, "foreign", not found.readonly
    )
    # A bare pointer keeps nothing alive, so its site can last, and frames that name it with it.
    handle = memory.handle
    key: object = (identity, handle, memory.nbytes, memory.address) if type(handle) is int else None
    site = engine.foreign_sites.get(key)
    if site is None:
        site = Site(engine.pool, Span(memory), identity, None if key else found)
        site.on_device = True
        if key is not None:
            if len(engine.foreign_sites) >= _MOST_KNOWN:
                engine.foreign_sites = {}
            engine.foreign_sites[key] = site
    operand.site, operand.offset = site, offset
    return operand


def operand_of(value: Any, engine: Engine, name: object) -> Operand:
    """`name` is for messages."""
    if type(value) is _NDARRAY and _is_simple(value):
        return plain(value)
    ours = getattr(value, "__hetmem__", None)
    if isinstance(ours, Operand):
        if ours.traits.mode:
            raise TypeError(
                f"{name} is a {type(value).__name__}, which only a kernel takes. "
                "Pass an ndarray, a Buffer or an Allocation."
            )
        return ours
    on_host = isinstance(value, _NDARRAY) or columns.is_arrow(value)
    theirs = None if on_host else foreign(value, engine)
    if theirs is not None:
        FOREIGN_TYPES.add(type(value))
        return theirs
    if not isinstance(value, _NDARRAY) and is_on_a_device(value):
        raise UnsupportedError(
            f"{name} is a {type(value).__name__} on a device that {engine.id} cannot reach. "
            "Use the accelerator that holds it, or copy it to the host."
        )
    return plain(host_array(value, str(name)))
