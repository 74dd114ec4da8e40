"""Rules for atomics and local memory, with enough work-items that threads really collide."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hetmem.testing import _kernels
from hetmem.testing._kernels import CELL_STRIDE, CELLS
from hetmem.testing._local_memory import LocalWatch
from hetmem.testing._rule import Violation, expect_none, rule
from hetmem.testing._subject import Subject, rounds_to_be_slow

# A CPU's threads need a long launch to meet. A GPU's meet at once, and its time in a loop of
# exchanges grows with the square of their number.
_CPU_ITEMS, _OTHER_ITEMS, _ROUNDS = 1 << 16, 1 << 12, 4
_ENOUGH_COLLISIONS = 20_000
_LAUNCHES_TO_SEE_THREADS = 6
_PATIENCE = 8


class _Cells(NamedTuple):
    """The elements of one dtype that work-items contend for."""

    scale: Any
    """The first values of the sum, the minimum and the maximum; and the step of each update."""
    cells: Any
    """Those three elements, and three more that start as the sum does, CELL_STRIDE apart. In local
    memory, each group has a row."""
    sums: Any
    """For each item: how far its old values of the sum were from the first, and how far it moved
    each of the other elements."""


def _cells(s: Subject, items: int, rows: int, updates: int) -> tuple[_Cells | None, ...]:
    """Each element crosses the point where its top bit changes. Wide ones change in both halves."""
    found: list[_Cells | None] = []
    for dtype in map(np.dtype, ("i4", "u4", "f4", "i8", "u8", "f8")):
        wide = dtype.itemsize == 8
        if (wide and not s.info.wide_atomics) or (dtype == "f8" and not s.info.doubles):
            found.append(None)
            continue
        step = (1 << 32) + 1 if wide else 1
        middle = 1 << 8 * dtype.itemsize - 1 if dtype.kind == "u" else 0
        low, high = middle - updates // 2 * step, middle + updates // 2 * step
        scale = np.array([low, high, low, step], dtype)
        cells = np.zeros((rows, CELLS * CELL_STRIDE), dtype)
        cells[:, ::CELL_STRIDE] = scale[[0, 1, 2, 0, 0, 0]]
        found.append(_Cells(scale, cells, np.zeros((CELLS, items), dtype)))
    return tuple(found)


def _spelling(s: Subject, operation: str, space: str, dtype: np.dtype[Any]) -> str:
    """Where the plugin's author should look."""
    dialect, macro = s.info.dialect, f"hm_atomic_{operation}_{space}_{dtype}"
    if dialect is None:
        return "hetmem's interpreter"
    exchange = f"the compare-and-swap `{dialect.compare_exchange[dtype.itemsize // 8]}`"
    return f"`{macro}` (if defined, else {exchange})" if macro in dialect.prelude else exchange


def _lost_updates(s: Subject, space: str, updates: int, each: _Cells) -> Iterator[Violation]:
    """Two updates that see the same old value count one change twice, so their sums show it."""
    dtype, (low, high, _, step) = each.scale.dtype, each.scale
    # Sums of integers wrap. In steps, those of floats are exact.
    unit, held = (step, np.int64) if dtype.kind == "f" else (dtype.type(1), dtype)
    sums = (each.sums // unit).astype(held).reshape(CELLS, len(each.cells), -1).sum(2, held)
    moved = np.full(1, updates, held) * (step // unit).astype(held)
    olds = np.arange(updates).astype(held).sum(keepdims=True, dtype=held) * (moved // updates)
    ends = {"add": (high, olds[0]), "min": (low, moved[0]), "max": (high, moved[0])}
    for k, (operation, (last, total)) in enumerate(ends.items()):
        lasts = each.cells[:, k * CELL_STRIDE]
        for row in np.flatnonzero((lasts != last) | (sums[k] != total))[:1]:
            summed = "old values, each less the first" if operation == "add" else "changes"
            yield Violation(
                f"hm.atomic_{operation} on {dtype} in {space} memory, through "
                f"{_spelling(s, operation, space, dtype)}, is wrong or not atomic. "
                f"After {updates} updates of one element",
                f"{last}, and {total} as the sum of their {summed}",
                f"{lasts[row]}, and {sums[k, row]}",
            )
    # Where these end depends on the order of the updates, but their changes must add up to it.
    for k, operations in enumerate((["exchange"], ["xor"], ["or", "and"]), len(ends)):
        net = ((each.cells[:, k * CELL_STRIDE] - low) // unit).astype(held)
        for row in np.flatnonzero(sums[k] != net)[:1]:
            names = " or ".join(f"hm.atomic_{name}" for name in operations)
            ways = " or ".join(dict.fromkeys(_spelling(s, n, space, dtype) for n in operations))
            yield Violation(
                f"{names} on {dtype} in {space} memory, through {ways}, is wrong or not atomic. "
                f"After {updates} updates of one element",
                f"{net[row]}, its whole change, as the sum of their changes",
                sums[k, row],
            )


def _check(s: Subject, space: str, updates: int, by_dtype: tuple[_Cells | None, ...]) -> None:
    present = filter(None, by_dtype)
    expect_none([lost for each in present for lost in _lost_updates(s, space, updates, each)])


def _contend(s: Subject, items: int) -> int:
    """Check one launch. Gives how often another item's update came between two of one item's."""
    updates = items * _ROUNDS
    by_dtype, collisions = _cells(s, items, 1, updates), np.zeros(items, "i4")
    s.run(items, _kernels.contend, by_dtype, _ROUNDS, counter := np.zeros(1, "i4"), collisions)
    if counter[0] != updates:
        # Minima and maxima are made from its tickets, so they would be blamed too.
        spelling = _spelling(s, "add", "global", counter.dtype)
        what = (
            f"hm.atomic_add on int32 in global memory, through {spelling}, is wrong or not atomic"
        )
        raise Violation(f"{what}. After {updates} additions of 1", updates, counter[0])
    _check(s, "global", updates, by_dtype)
    return int(collisions.sum())


@rule("contention.atomics")
def atomics(s: Subject) -> None:
    """Each atomic on each dtype, and the compare-and-swap behind it, loses no update while all
    work-items update one element of global memory."""
    items = _CPU_ITEMS if s.info.type == "cpu" and s.info.dialect else _OTHER_ITEMS
    # On a busy machine threads may only take turns, so go on until they have run side by side.
    collisions, launches = _contend(s, items), 1
    deadline = time.monotonic() + _PATIENCE
    while collisions < _ENOUGH_COLLISIONS and time.monotonic() < deadline:
        if not collisions and launches == _LAUNCHES_TO_SEE_THREADS:
            return  # The device runs one item at a time.
        collisions += _contend(s, items)
        launches += 1


@rule("contention.local-atomics")
def local_atomics(s: Subject) -> None:
    """Each atomic on each dtype loses no update while a whole group updates one element of local
    memory."""

    def check(size: int) -> None:
        by_dtype = _cells(s, _OTHER_ITEMS, _OTHER_ITEMS // size, size)
        s.run(_OTHER_ITEMS, _kernels.contend_locally, by_dtype, group=size)
        _check(s, "local", size, by_dtype)

    s.in_groups(check)


@rule("contention.local-memory")
def local_memory(s: Subject) -> None:
    """Groups that run at once, in one launch or on two streams, do not share local memory, whether
    or not the kernel has a barrier."""
    for probe in ("share", "keep"):
        watch = LocalWatch(s, probe, groups=1024, words=min(256, s.info.limits.local_memory // 8))
        watch.run(rounds_to_be_slow(watch.run), s.device.create_stream())
        watch.check()
