"""Which host memory is registered with the driver, which refuses to register any byte twice."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from hetmem.backend import UnsupportedError

_END = attrgetter("end")


class Pinner(Protocol):
    """The driver's side of registration."""

    def pinned_until(self, address: int) -> int | None:
        """The end of the pinned allocation that holds `address`, if there is one."""

    def register(self, start: int, end: int, writable: bool) -> bool:
        """Pin a range, and say whether kernels may write it, or raise `UnsupportedError`."""

    def unregister(self, start: int) -> None: ...


@dataclass(eq=False)
class Piece:
    start: int
    end: int
    writable: bool
    users: int = 0


class Registry:
    """Disjoint registered pieces, each kept while any shared range overlaps it.

    The driver counts bytes, not pages, so ranges that only share a page are apart here too.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Guards the pieces, and keeps the driver in step with them.
        self.pieces: list[Piece] = []

    def acquire(self, pinner: Pinner, address: int, nbytes: int, writable: bool) -> list[Piece]:
        """Have the whole range pinned. The result is for `release`."""
        position, end = address, address + nbytes
        held: list[Piece] = []
        with self._lock:
            try:
                while position < end:
                    piece = self._next(position)
                    if piece is None or piece.start > position:
                        if (until := pinner.pinned_until(position)) is not None:
                            position = until
                            continue
                        stop = min(end, piece.start) if piece else end
                        piece = Piece(position, stop, pinner.register(position, stop, writable))
                        insort(self.pieces, piece, key=_END)
                    piece.users += 1
                    held.append(piece)
                    if writable and not piece.writable:
                        raise UnsupportedError("its pages are read-only")
                    position = piece.end
            except BaseException:
                self.release(pinner, held)
                raise
        return held

    def release(self, pinner: Pinner, held: list[Piece]) -> None:
        with self._lock:
            for piece in held:
                piece.users -= 1
                if not piece.users:
                    del self.pieces[bisect_right(self.pieces, piece.start, key=_END)]
                    pinner.unregister(piece.start)

    def reach(self, address: int, nbytes: int) -> int:
        """How many of these bytes come before the first edge of a piece."""
        with self._lock:
            piece = self._next(address)
        if piece is None:
            return nbytes
        return min(nbytes, (piece.start if piece.start > address else piece.end) - address)

    def _next(self, address: int) -> Piece | None:
        """The first piece that ends after `address`."""
        index = bisect_right(self.pieces, address, key=_END)
        return self.pieces[index] if index < len(self.pieces) else None


REGISTRY = Registry()
"""Registration is for the whole process, so all devices share one record of it."""
