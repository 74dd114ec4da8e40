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
    writable: bool = False
    users: int = 1
    settled: bool = False
    """False while it is being registered or unregistered, when only the driver knows its state."""


class Registry:
    """Disjoint registered pieces, each kept while any shared range overlaps it.

    The driver counts bytes, not pages, so ranges that only share a page are apart here too.

    A piece is listed before the driver registers it, and until the driver has unregistered it.
    Pages left registered but unlisted would stay mapped for the device after their array had gone.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Guards changes to the pieces, and keeps the driver in step with them."""
        self.pieces: list[Piece] = []

    def acquire(self, pinner: Pinner, address: int, nbytes: int, writable: bool) -> list[Piece]:
        """Have the whole range pinned, or, on any exception, none. The result is for `release`."""
        held: list[Piece] = []
        try:
            with self.lock:
                try:
                    self._hold(pinner, address, address + nbytes, writable, held)
                except BaseException:
                    self.release(pinner, held)  # Before another thread sees an unsettled piece.
                    raise
        except BaseException:
            self.release(pinner, held)  # An interrupt can also come as the lock is released.
            raise
        return held

    def _hold(
        self, pinner: Pinner, position: int, end: int, writable: bool, held: list[Piece]
    ) -> None:
        while position < end:
            piece = self._next(position)
            if piece is not None and piece.start <= position:
                piece.users += 1
                held.append(piece)
            elif (until := pinner.pinned_until(position)) is not None:
                position = until
                continue
            else:
                piece = Piece(position, min(end, piece.start) if piece else end)
                held.append(piece)
                insort(self.pieces, piece, key=_END)
                piece.writable = pinner.register(piece.start, piece.end, writable)
                piece.settled = True
            if not piece.settled:
                raise UnsupportedError("the unpinning of its pages was interrupted")
            if writable and not piece.writable:
                raise UnsupportedError("its pages are read-only")
            position = piece.end

    def release(self, pinner: Pinner, held: list[Piece]) -> None:
        """Give up these pieces, and empty the list. It is safe to call again."""
        with self.lock:
            try:
                self._drop(pinner, held)
            except BaseException:
                self._drop(pinner, held)
                raise

    def _drop(self, pinner: Pinner, held: list[Piece]) -> None:
        while held:
            piece = held[-1]
            if piece.users == 1 and piece in self.pieces:
                if piece.settled or pinner.pinned_until(piece.start) is not None:
                    piece.settled = False
                    pinner.unregister(piece.start)
                self.pieces.remove(piece)
            piece.users -= 1
            del held[-1]

    def holds(self, address: int) -> bool:
        piece = self._next(address)
        return piece is not None and piece.start <= address

    def reach(self, address: int, nbytes: int) -> int:
        """How many of these bytes come before the first edge of a piece."""
        piece = self._next(address)
        if piece is None:
            return nbytes
        return min(nbytes, (piece.start if piece.start > address else piece.end) - address)

    def _next(self, address: int) -> Piece | None:
        """The first piece that ends after `address`."""
        pieces = self.pieces[:]  # Copies ask without the lock, which a slow registration may hold.
        index = bisect_right(pieces, address, key=_END)
        return pieces[index] if index < len(pieces) else None


REGISTRY = Registry()
"""Registration is for the whole process, so all devices share one record of it."""
