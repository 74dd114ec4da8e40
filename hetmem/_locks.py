"""Re-entrant locks that no interrupt can leave held, and that are quick in compiled code."""

from __future__ import annotations

import _thread
from typing import Any, Final, cast


def _quickest_get_ident() -> Any:
    try:
        from hetmem._cores._native import get_ident
    except ImportError:
        return _thread.get_ident
    return get_ident


get_ident: Final[Any] = _quickest_get_ident()


class Lock:
    """Compiled code keeps the GIL between calls, so only contention needs the real lock."""

    def __init__(self) -> None:
        self.owner: object = 0  # a thread's number is slow to turn into a compiled int
        self.depth = 0
        self._waiting = 0
        self._blocks = False
        """Whether the real lock is held, by the owner or on its behalf."""
        real = _thread.allocate_lock()
        # Calling these allocates nothing, and so cannot start a collection that drops the GIL.
        self._acquire: Any = real.acquire
        self._release: Any = real.release

    def __enter__(self) -> None:
        me: object = get_ident()
        if self.depth and self.owner == me:
            self.depth += 1
            return
        if self.depth or self._waiting:
            self._contend()
        self.owner, self.depth = me, 1

    def _contend(self) -> None:
        if not self._waiting and not self._blocks:
            self._blocks = self._acquire()  # it is free, and is taken for the owner
        self._waiting += 1
        try:
            self._acquire()
        finally:
            self._waiting -= 1
        self._blocks = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.depth -= 1
        if not self.depth and self._blocks:
            self._blocks = False
            self._release()

    def _is_owned(self) -> bool:
        return self.depth > 0 and bool(self.owner == get_ident())

    def _at_fork_reinit(self) -> None:
        self.depth, self._waiting, self._blocks = 0, 0, False
        real = _thread.allocate_lock()
        self._acquire, self._release = real.acquire, real.release


def is_compiled() -> bool:
    """Whether the launch path is compiled, or runs as Python."""
    return not __file__.endswith(".py")


def new_lock() -> Lock:
    """As Python, the methods above could be interrupted. An `RLock` has the same ones, in C."""
    return Lock() if is_compiled() else cast(Lock, _thread.RLock())


gates: Final[dict[int, Lock]] = {}
"""By thread. Each holds its own while it works inside hetmem."""


def gate() -> Lock:
    me: Any = get_ident()
    return gates.get(me) or gates.setdefault(me, new_lock())


def is_held(lock: Lock) -> bool:
    """By the calling thread."""
    return lock._is_owned()  # noqa: SLF001 - `RLock` has no public name for it


def reset_after_fork(lock: Lock) -> None:
    lock._at_fork_reinit()  # noqa: SLF001 - as above
    gates.clear()
