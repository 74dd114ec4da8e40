"""Rules for passing memory to other libraries and taking theirs."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import numpy as np

from hetmem.backend import DeviceArray, Memory, Span, UnsupportedError, from_dlpack
from hetmem.testing._rule import NotApplicable, equal, expect, needs, rule, same
from hetmem.testing._subject import Subject, noise

_WORDS = 256


class _Owner:
    pass


def _export(s: Subject, block: Memory, first: int = 64, count: int = 32, **more: Any) -> Any:
    """Export `count` words of a block, from word `first`."""
    layout: dict[str, Any] = {"shape": (count,), "strides": (4,), **more}
    array = DeviceArray(start=Span(block, 4 * first), dtype=np.dtype(np.uint32), **layout)
    try:
        return s.device.export_array(array)
    except UnsupportedError as error:
        raise NotApplicable(str(error)) from None


def _import(s: Subject, foreign: object) -> DeviceArray:
    array = s.device.import_array(foreign)
    if array is None:
        raise NotApplicable("the device does not import the arrays that it exports")
    return array


def _read(s: Subject, foreign: Any) -> Any:
    """The words of a contiguous export, by whichever route reaches them."""
    if foreign.__dlpack_device__()[0] == 1:
        return np.from_dlpack(foreign).copy()
    array = _import(s, foreign)
    words = np.zeros(array.shape, np.uint32)
    s.stream.copy(array.start, s.address(words), words.nbytes)
    s.drain()
    return words


@rule("export.layout")
def export_layout(s: Subject) -> None:
    """An export speaks DLPack, with the array's shape, strides, dtype and read-only mark."""
    block = s.put(noise(_WORDS, np.uint32))
    for readonly in (False, True):
        foreign = _export(s, block, shape=(3, 5), strides=(64, 8), readonly=readonly)
        found = from_dlpack(foreign)
        same(
            "the exported shape, strides, dtype and read-only mark",
            (found.shape, found.strides, found.dtype, found.readonly),
            ((3, 5), (64, 8), np.dtype(np.uint32), readonly),
        )


@rule("export.in-place")
def export_in_place(s: Subject) -> None:
    """An export is the block's own memory, from the span's offset: never a copy."""
    block = s.put(data := noise(_WORDS, np.uint32))
    foreign = _export(s, block)
    equal("an export of words 64 to 96", _read(s, foreign), data[64:96])
    s.stream.launch(s.add(Span(block), Span(block), 1, _WORDS))
    s.drain()
    equal("the export, after a kernel added 1 to its block", _read(s, foreign), data[64:96] + 1)


@rule("export.owner")
def export_owner(s: Subject) -> None:
    """An export, and a capsule made from it, hold the array's owner for just as long as they
    live."""
    owner = _Owner()
    alive = weakref.ref(owner)
    holder = _export(s, s.put(noise(_WORDS, np.uint32)), owner=owner)
    del owner
    gc.collect()
    expect(alive(), "the owner, while the export lives", "alive", "collected")
    holder = holder.__dlpack__()
    gc.collect()
    expect(alive(), "the owner, while a capsule lives", "alive", "collected")
    del holder
    gc.collect()
    expect(not alive(), "the owner, after the export and its capsule", "collected", "alive")


@rule("import.unknown")
def import_unknown(s: Subject) -> None:
    """`import_array` returns None for an object of a sort that the driver does not know."""
    for stranger in (object(), "text", [1, 2], 3.5):
        same(f"import_array({stranger!r})", s.device.import_array(stranger), None)


@rule("import.in-place")
def import_in_place(s: Subject) -> None:
    """An import describes the other library's own memory, keeps it alive, and numbers its bytes
    so that overlaps show."""
    block = s.put(data := noise(_WORDS, np.uint32))
    array = _import(s, _export(s, block, shape=(3, 5), strides=(64, 8)))
    same(
        "the imported shape, strides and dtype",
        (array.shape, array.strides, array.dtype),
        ((3, 5), (64, 8), np.dtype(np.uint32)),
    )
    owner = _Owner()
    alive = weakref.ref(owner)
    later = _import(s, _export(s, block, first=80, owner=owner))
    del owner
    gc.collect()
    expect(alive(), "the memory's owner, while only the import lives", "alive", "collected")
    distance = (later.identity + later.start.offset) - (array.identity + array.start.offset)
    same("the distance by identity between imports that start 64 bytes apart", distance, 64)
    s.stream.copy(s.address(np.zeros(4, np.uint32)), later.start, 16)
    data[80:84] = 0
    equal("a block after a copy into an import of it", s.get(block, _WORDS, np.uint32), data)


@rule("stream.follow")
def stream_follow(s: Subject) -> None:
    """`follow` holds later commands until the other library's work on an array has ended."""
    count = 1 << 20
    block = s.put(np.zeros(count, np.uint32))
    foreign = _export(s, block, 0, count)
    s.stream.follow(foreign)
    equal("a block that was exported and followed", s.get(block, count, np.uint32), 0)
    needs(hasattr(foreign, "__iadd__"), "an export has no arithmetic with which to queue work")
    for _ in range(20):
        foreign += 1
    s.stream.follow(foreign)
    equal("a block after its export had 1 added 20 times", s.get(block, count, np.uint32), 20)


@rule("stream.follow-all")
def stream_follow_all(s: Subject) -> None:
    """A `follow` that returns True has also waited for other libraries' work on other arrays."""
    count = 1 << 20
    followed, block = s.put(np.zeros(_WORDS, np.uint32)), s.put(np.zeros(count, np.uint32))
    one, other = _export(s, followed), _export(s, block, 0, count)
    needs(s.stream.follow(one), "`follow` covers one array at a time")
    needs(hasattr(other, "__iadd__"), "an export has no arithmetic with which to queue work")
    for _ in range(20):
        other += 1
    s.stream.follow(one)
    found = s.get(block, count, np.uint32)
    equal("a block whose export had 1 added 20 times, after following another", found, 20)
