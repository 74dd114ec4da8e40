"""Rules for atomics and local memory, with enough work-items that threads really collide."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from hetmem.testing import _kernels
from hetmem.testing._kernels import CELL_STRIDE
from hetmem.testing._local_memory import LocalWatch
from hetmem.testing._rule import Violation, expect_none, rule
from hetmem.testing._subject import Subject, rounds_to_be_slow

_Space = Literal["global", "local"]
_OPERATIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}

# A CPU's threads need a long launch to meet. A GPU's meet at once, and its time in a loop of
# exchanges grows with the square of their number.
_CPU_ITEMS, _OTHER_ITEMS = 1 << 16, 1 << 12
_ENOUGH_COLLISIONS = 20_000
_LAUNCHES_TO_SEE_THREADS = 12
_PATIENCE = 8


def _scale(dtype: np.dtype[Any], count: int) -> Any:
    """The start of each cell, and the step. Every cell crosses the point where the top bit
    changes, and 64-bit ones change in both halves."""
    step = (1 << 32) + 1 if dtype.itemsize == 8 else 1
    middle = 1 << 8 * dtype.itemsize - 1 if dtype.kind == "u" else 0
    low, high = middle - count // 2 * step, middle + count // 2 * step
    return np.array([low, high, low, step], dtype)


def _spelling(s: Subject, operation: str, space: _Space, dtype: np.dtype[Any]) -> str:
    """Where the plugin's author should look."""
    dialect, macro = s.info.dialect, f"hm_atomic_{operation}_{space}_{dtype}"
    if dialect is None:
        return "hetmem's interpreter"
    exchange = f"the compare-and-swap `{dialect.compare_exchange[dtype.itemsize // 8]}`"
    return f"`{macro}` if that is defined, or {exchange}" if macro in dialect.prelude else exchange


def _lost_updates(s: Subject, space: _Space, tickets: Any, arrays: Any) -> Iterator[Violation]:
    """If updates are atomic, each value that a cell takes is the old value of just one update, or
    is its last. `tickets` has a row for each set of cells."""
    scale, cells, olds = arrays
    steps = (tickets + 1).astype(scale.dtype) * scale[3]
    operands = (scale[3], scale[1] - steps, scale[2] + steps)
    for k, (operation, function) in enumerate(_OPERATIONS.items()):
        old, last = olds[k].reshape(tickets.shape), cells[:, k * CELL_STRIDE, None]
        taken = np.sort(np.hstack([np.full_like(last, scale[k]), function(old, operands[k])]))
        seen = np.sort(np.hstack([old, last]))
        if (wrong := taken != seen).any():
            row, at = np.argwhere(wrong)[0]
            around = slice(max(at - 1, 0), at + 3)
            yield Violation(
                f"hm.atomic_{operation} on {scale.dtype} in {space} memory, through "
                f"{_spelling(s, operation, space, scale.dtype)}, is wrong or not atomic. "
                f"The old values that {tickets.shape[1]} updates of one element gave, sorted",
                f"... {taken[row, around].tolist()} ..., the values that they stored",
                f"... {seen[row, around].tolist()} ...",
            )


def _contend(s: Subject, space: _Space, items: int, size: int) -> int:
    """Check one launch. Gives how often another group took a ticket between two of one group's."""
    sets = items // size if space == "local" else 1
    wide = ["i8", "u8", *["f8"] * s.info.doubles] * s.info.wide_atomics
    arrays: list[Any] = []
    for dtype in map(np.dtype, ["i4", "u4", "f4", *wide]):
        scale, cells = _scale(dtype, items // sets), np.zeros((sets, 3 * CELL_STRIDE), dtype)
        cells[:, ::CELL_STRIDE] = scale[:3]
        arrays.append((scale, cells, np.zeros((3, items), dtype)))
    counter, tickets = np.zeros(1, "i4"), np.zeros(items, "i4")
    given = (*arrays, None, None, None)[:6]
    s.run(items, _kernels.contend, space, counter, tickets, given, group=size)
    rows = tickets.reshape(sets, -1)
    expect_none([lost for each in arrays for lost in _lost_updates(s, space, rows, each)])
    return int((np.diff(np.sort(tickets.reshape(-1, size))) != 1).sum())


@rule("contention.atomics")
def atomics(s: Subject) -> None:
    """Each atomic on each dtype, and the compare-and-swap behind it, loses no update while all
    groups update one element of global memory."""

    def check(size: int) -> None:
        if s.info.type != "cpu" or s.info.dialect is None:
            _contend(s, "global", _OTHER_ITEMS, size)
            return
        # On a busy machine threads may only take turns, so go on until they have run side by side.
        collisions, launches = _contend(s, "global", _CPU_ITEMS, size), 1
        deadline = time.monotonic() + _PATIENCE
        while collisions < _ENOUGH_COLLISIONS and time.monotonic() < deadline:
            if not collisions and launches == _LAUNCHES_TO_SEE_THREADS:
                return
            collisions += _contend(s, "global", _CPU_ITEMS, size)
            launches += 1

    s.in_groups(check)


@rule("contention.local-atomics")
def local_atomics(s: Subject) -> None:
    """Each atomic on each dtype loses no update while a whole group updates one element of local
    memory."""
    s.in_groups(lambda size: _contend(s, "local", _OTHER_ITEMS, size))


@rule("contention.local-memory")
def local_memory(s: Subject) -> None:
    """Groups that run at once, in one launch or on two streams, do not share local memory, whether
    or not the kernel has a barrier."""
    for probe in ("share", "keep"):
        watch = LocalWatch(s, probe, groups=1024, words=min(256, s.info.limits.local_memory // 8))
        watch.run(rounds_to_be_slow(watch.run), s.device.create_stream())
        watch.check()
