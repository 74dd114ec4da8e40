"""Results and filled buffers that have been dropped, kept open for the next of their shape.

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
from hetmem._memory import tracker
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.storage import EXCLUSIVE, Replica, Storage
from hetmem._placement.history import History

_MOST: Final = 16
_LARGEST: Final = 1 << 20
"""The work on a larger result hides the cost of making it, where a pool has its memory."""
_MOST_ON_THE_HOST: Final = 256 << 20
"""In all. There a new result has new pages, whose faults cost more than a light kernel does."""
_ENGINES: Final[list[Engine]] = lifetime.engines
_ref: Final[Any] = weakref.ref


def take(engine: Engine, user: object, shape: Any, dtype: Any, lease: object) -> Operand:
    """A storage that is to be overwritten whole, and is given up when `lease` is collected.

    Only one `user` gets it again, so that it makes no queue wait for another's work.
    """
    with LOCK:
        found = _pop(engine, user, shape, dtype, None)
    storage = None if found is None else found.storage
    if found is None or storage is None or storage.closed:
        storage = lifetime.new_output(engine, shape, dtype)
        found = lifetime.open_storage(storage, lease)
        largest = _MOST_ON_THE_HOST if engine.unified else _LARGEST
        if CHECKED or storage.nbytes > largest or _is_limited(engine):
            return found
        storage.reusable = True
    storage.watcher = _ref(lease, partial(_dropped, engine, user, found))
    return found


def refill(operand: Operand, element: bytes) -> bool:
    """Have what `take` gave start with one element throughout, if that needs no command now.

    It pays only if the next use is a launch that writes the whole operand.
    """
    storage = operand.storage
    with LOCK:
        if storage is None or not _can_refill(storage, element):
            return False
        tracker.start_as(storage, element)
        return True


def take_filled(shape: Any, dtype: Any, element: bytes, lease: object) -> Operand:
    """A buffer's storage, with this element throughout. It has no work that another could await."""
    found: Operand | None = None
    if not (STATE.forked or STATE.exiting):
        with LOCK:
            for engine in _ENGINES:
                found = _pop(engine, None, shape, dtype, element) if found is None else found
            if found is not None and found.storage is not None:
                found.storage.watcher = _ref(lease, partial(_dropped, None, None, found))
                found.storage.history = History()
                tracker.start_as(found.storage, element)
                return found
    storage = lifetime.new_storage(shape, dtype, "follows")
    found = lifetime.open_storage(storage, lease)
    lifetime.start_as(storage, element)
    if not CHECKED and storage.nbytes <= _LARGEST and _is_a_word(element):
        storage.reusable = True
        storage.watcher = _ref(lease, partial(_dropped, None, None, found))
    return found


def _pop(
    engine: Engine, user: object, shape: Any, dtype: Any, element: bytes | None
) -> Operand | None:
    """The newest that fits. With an `element`, it must be able to take that at once."""
    spares, at = engine.spares, len(engine.spares)
    while at:
        at -= 1
        theirs, operand = spares[at]
        if operand.dtype is dtype and theirs == user and operand.shape == shape:
            storage = operand.storage
            if element is None or (storage is not None and _can_refill(storage, element)):
                return spares.pop(at)[1]
    return None


def _is_a_word(element: bytes) -> bool:
    size = len(element)
    return size <= 8 and not size & (size - 1)


def _is_limited(engine: Engine) -> bool:
    return engine.pool.limit < engine.info.limits.memory


def _can_refill(storage: Storage, element: bytes) -> bool:
    """Whether it lies on a device, and all its work has ended well."""
    site, last = storage.resident, storage.frontier.last
    if site is None or not site.on_device or not _is_as_left(storage):
        return False
    return (last is None or last.done) and _is_a_word(element)


def _dropped(engine: Engine | None, user: object, operand: Operand, _: object) -> None:
    """With no `engine`, it is kept by the one whose device it is on, if any."""
    storage = operand.storage
    closing = [storage]
    if storage is not None and not (STATE.forked or STATE.exiting or is_held(LOCK)):
        with LOCK:
            site = storage.resident
            if engine is None and isinstance(site, Replica) and isinstance(site.space, Engine):
                engine = None if _is_limited(site.space) else site.space
            if engine is not None and _is_as_left(storage) and storage.sites[0].pool is engine.pool:
                storage.history.ended = storage.history.ended or user is None
                engine.spares.append((user, operand))
                closing = _surplus(engine.spares, operand.nbytes > _LARGEST)
    for each in closing:
        if each is not None:
            lifetime.collected(each, None)


def _surplus(spares: list[tuple[object, Operand]], weighs: bool) -> list[Storage | None]:
    """Take out the oldest, until the rest are few enough and, if it `weighs` them, small enough."""
    excess = sum([each.nbytes for _, each in spares]) - _MOST_ON_THE_HOST if weighs else 0
    taken: list[Storage | None] = []
    while len(spares) > _MOST or excess > 0:
        oldest = spares.pop(0)[1]
        excess -= oldest.nbytes
        taken.append(oldest.storage)
    return taken


def _is_as_left(storage: Storage) -> bool:
    """Whether nobody can see its memory, and a launch could overwrite it at its one site."""
    if not storage.reusable or storage.closed or storage.exposed or storage.standing != EXCLUSIVE:
        return False
    return not storage.unissued and not storage.frontier.others and len(storage.sites) == 1


def release(engine: Engine) -> None:
    """Close them all, as if they had never been kept."""
    with LOCK:
        spares, engine.spares = engine.spares, []
    for _, operand in spares:
        lifetime.close(operand.storage)
