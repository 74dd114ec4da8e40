"""Small results that have been dropped, kept open to take the next result of their shape.

Such a storage is still where the last launch left it, and that launch's frame still names it. So a
loop that makes and drops results costs about as much as one that passes `out=`.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Final

from hetmem._execute import lifetime
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED
from hetmem._locks import is_held
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.storage import EXCLUSIVE, Storage

_MOST: Final = 16
_LARGEST: Final = 1 << 20
"""The work on a larger result hides the cost of making it."""


def take(engine: Engine, user: int, shape: Any, dtype: Any, lease: object) -> Operand:
    """A storage that is to be overwritten whole, and is given up when `lease` is collected.

    Only one `user` gets it again, so that it makes no queue wait for another's work.
    """
    found: Operand | None = None
    with LOCK:
        spares, at = engine.spares, len(engine.spares)
        while at and found is None:
            at -= 1
            theirs, operand = spares[at]
            if theirs == user and operand.dtype is dtype and operand.shape == shape:
                found = spares.pop(at)[1]
    storage = None if found is None else found.storage
    if found is None or storage is None or storage.closed:
        storage = lifetime.new_output(engine, shape, dtype)
        found = lifetime.open_storage(storage, lease)
        if CHECKED or storage.nbytes > _LARGEST or engine.pool.limit < engine.info.limits.memory:
            return found
        storage.reusable = True
    storage.watcher = weakref.ref(lease, partial(_dropped, engine, user, found))
    return found


def _dropped(engine: Engine, user: int, operand: Operand, _: object) -> None:
    storage: Storage | None = operand.storage
    if not (STATE.forked or STATE.exiting or is_held(LOCK)):
        with LOCK:
            if storage is not None and _is_as_left(storage, engine):
                engine.spares.append((user, operand))
                storage = engine.spares.pop(0)[1].storage if len(engine.spares) > _MOST else None
    if storage is not None:
        lifetime.collected(storage, None)


def _is_as_left(storage: Storage, engine: Engine) -> bool:
    """Whether nobody can see its memory, and a launch here could overwrite it at once."""
    if not storage.reusable or storage.closed or storage.exposed or storage.standing != EXCLUSIVE:
        return False
    waits = storage.unissued or storage.frontier.others
    return not waits and len(storage.sites) == 1 and storage.sites[0].pool is engine.pool


def release(engine: Engine) -> None:
    """Close them all, as if they had never been kept."""
    with LOCK:
        spares, engine.spares = engine.spares, []
    for _, operand in spares:
        lifetime.close(operand.storage)
