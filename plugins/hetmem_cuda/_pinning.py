"""Pinning host memory, and finding what other libraries have pinned."""

from __future__ import annotations

from ctypes import addressof, c_int, c_uint64, c_void_p
from functools import partial
from typing import NamedTuple

from cuda.bindings import driver as cu

from hetmem.backend import Memory, UnsupportedError
from hetmem_cuda._driver import Context, explain
from hetmem_cuda._pages import REGISTRY

_KEYS = cu.CUpointer_attribute
_ATTRIBUTES = (c_int * 6)(
    int(_KEYS.CU_POINTER_ATTRIBUTE_MEMORY_TYPE),
    int(_KEYS.CU_POINTER_ATTRIBUTE_IS_MANAGED),
    int(_KEYS.CU_POINTER_ATTRIBUTE_ACCESS_FLAGS),
    int(_KEYS.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR),
    int(_KEYS.CU_POINTER_ATTRIBUTE_RANGE_SIZE),
    int(_KEYS.CU_POINTER_ATTRIBUTE_DEVICE_POINTER),
)
_HOST, _READ_WRITE = 1, 3
_UNMAPPED = "another library pinned it without mapping it for this GPU"
_ASKED, _COUNT = addressof(_ATTRIBUTES), len(_ATTRIBUTES)


class _Pointer(NamedTuple):
    """What the driver knows of an address, in the order of `_ATTRIBUTES`."""

    kind: int
    managed: int
    access: int
    start: int
    size: int
    mapped: int


class _Query:
    """Room for the driver's answers about a pointer."""

    def __init__(self) -> None:
        self.answers = memoryview(storage := (c_uint64 * _COUNT)()).cast("B").cast("Q")
        first = addressof(storage)
        self._table = (c_void_p * _COUNT)(*range(first, first + 8 * _COUNT, 8))
        self.places = addressof(self._table)


class Pinner:
    """The driver's side of the registry of pages."""

    def __init__(self, context: Context, same_address: bool) -> None:
        self._context = context
        self._same_address = same_address
        """Whether kernels find registered memory at its host address."""
        self._idle: list[_Query] = []

    def _is_ordinary(self, address: int) -> bool:
        """Ordinary memory has no type, and that first answer needs no context."""
        query = self._idle.pop() if self._idle else _Query()
        failed = self._context.direct.pointer_attributes(1, _ASKED, query.places, address)
        ordinary = not failed and not query.answers[0]
        self._idle.append(query)
        return ordinary

    def _describe(self, address: int) -> _Pointer | None:
        """Asking for one attribute of ordinary memory is an error, which debuggers would report."""
        query = self._idle.pop() if self._idle else _Query()
        ask = self._context.direct.pointer_attributes
        failed = self._context.attempt(ask, _COUNT, _ASKED, query.places, address)
        found = _Pointer._make(query.answers)
        self._idle.append(query)
        return None if failed or not found.kind else found

    def find(self, address: int, nbytes: int) -> Memory | None:
        """The range as a block, if one writable allocation that the registry lacks holds it."""
        if self._is_ordinary(address):
            return None
        with REGISTRY.lock:
            found = None if REGISTRY.holds(address) else self._describe(address)
        if found is None or found[:3] != (_HOST, 0, _READ_WRITE) or not found.mapped:
            return None
        inside = found.start <= address <= found.start + found.size - nbytes
        return Memory(found.mapped, nbytes, address) if inside else None

    def pinned_until(self, address: int) -> int | None:
        found = self._describe(address)
        if found is None:
            return None
        if found.mapped == address or (found.mapped and not self._same_address):
            # CUDA does not say by which of its two addresses it gives the start.
            for offset in (address - found.start, found.mapped - found.start):
                if 0 <= offset < found.size:
                    return address - offset + found.size
        raise UnsupportedError(_UNMAPPED)

    def _mapped(self, address: int) -> int:
        found = self._describe(address)
        if found is None or not found.mapped:
            raise UnsupportedError(_UNMAPPED)
        return found.mapped

    def device_pointer(self, address: int, nbytes: int) -> int:
        """Where kernels find a range that is wholly pinned, perhaps in several pieces."""
        if self._same_address:
            return address
        first, position = self._mapped(address), address
        while (position := self.pinned_until(position) or 0) < address + nbytes:
            if not position or self._mapped(position) - first != position - address:
                raise UnsupportedError(
                    "it partly overlaps memory that is pinned already, and this driver maps the "
                    "two parts apart"
                )
        return first

    def register(self, start: int, end: int, writable: bool) -> bool:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        register = partial(self._context.attempt, cu.cuMemHostRegister, start, end - start)
        # Writable if the pages allow it, since a later range that overlaps this one may be written.
        (status,) = register(flags)
        if not status:
            return True
        if not writable and not register(flags | cu.CU_MEMHOSTREGISTER_READ_ONLY)[0]:
            return False
        raise UnsupportedError(f"the driver will not pin its pages: {explain(status)}")

    def unregister(self, start: int) -> None:
        # It fails only when the context is lost, and the registration has gone with that.
        self._context.attempt(cu.cuMemHostUnregister, start)
