"""The driver's objects, each freed once, wherever an interrupt lands."""

from __future__ import annotations

from ctypes import addressof, c_void_p
from weakref import ref

from hetmem_cuda._direct import Function
from hetmem_cuda._driver import Context


class Handle:
    """The driver writes the pointer to `place` itself, so that an interrupt cannot lose it."""

    def __init__(self, free: Function) -> None:
        self.pointer = c_void_p()
        self.place = addressof(self.pointer)
        self._free = free

    @property
    def value(self) -> int:
        return self.pointer.value or 0

    def free(self) -> int:
        """Free it, in its context, if that is yet to be done."""
        taken, self.pointer.value = self.pointer.value, None
        return self._free(taken) if taken else 0


class Owner:
    """Whatever uses a handle holds its owner."""


class Handles:
    """Handles that last as long as their owners. No finaliser frees them, but `collect` does."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: dict[ref[Owner], tuple[Handle, object]] = {}
        self._dropped: set[ref[Owner]] = set()

    def __len__(self) -> int:
        return len(self._held)

    def add(self, handle: Handle, needs: object = None) -> Owner:
        """`needs` is kept until the handle is freed."""
        owner = Owner()
        self._held[ref(owner, self._dropped.add)] = handle, needs
        return owner

    def collect(self) -> None:
        for dropped in list(self._dropped):
            if (held := self._held.get(dropped)) is not None:
                self._context.attempt(held[0].free)
            self._held.pop(dropped, None)
            self._dropped.discard(dropped)
