"""Pinning host memory, and finding what other libraries have pinned."""

from __future__ import annotations

from ctypes import addressof, byref, c_int, c_uint64, c_void_p
from functools import partial

from cuda.bindings import driver as cu

from hetmem.backend import Memory, UnsupportedError
from hetmem_cuda._direct import wide
from hetmem_cuda._driver import Context, checked, explain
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
_ASKED, _COUNT = byref(_ATTRIBUTES), len(_ATTRIBUTES)


class _Query:
    """Room for the driver's answers about a pointer."""

    def __init__(self) -> None:
        self.answers = memoryview(storage := (c_uint64 * _COUNT)()).cast("B").cast("Q")
        first = addressof(storage)
        self._table = (c_void_p * _COUNT)(*range(first, first + 8 * _COUNT, 8))
        self.places = byref(self._table)


class Pinner:
    """The driver's side of the registry of pages."""

    def __init__(self, context: Context, same_address: bool) -> None:
        self._context = context
        self._same_address = same_address
        """Whether kernels find registered memory at its host address."""
        self._idle: list[_Query] = []

    def find(self, address: int, nbytes: int) -> Memory | None:
        """The range as a block, if one writable allocation that the registry lacks holds it."""
        query = self._idle.pop() if self._idle else _Query()
        ask, pointer = self._context.direct.pointer_attributes, wide(address)
        # Ordinary memory has no type, and that first answer needs no context.
        if not ask(1, _ASKED, query.places, pointer) and not query.answers[0]:
            self._idle.append(query)
            return None
        with REGISTRY.lock:
            if REGISTRY.holds(address):
                failed = 1
            else:
                failed = self._context.attempt(ask, _COUNT, _ASKED, query.places, pointer)
        kind, managed, access, start, size, mapped = query.answers
        self._idle.append(query)
        if failed or (kind, managed, access) != (_HOST, 0, _READ_WRITE) or not mapped:
            return None
        return (
            Memory(mapped, nbytes, address) if start <= address <= start + size - nbytes else None
        )

    def pinned_until(self, address: int) -> int | None:
        ask, keys = partial(self._context.attempt, cu.cuPointerGetAttribute), cu.CUpointer_attribute
        unknown, start = ask(keys.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address)
        if unknown:
            return None
        size = int(checked(ask(keys.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)))
        mapped = self._mapped(address)
        if mapped == address or not self._same_address:
            # CUDA does not say by which of its two addresses it gives the start.
            for offset in (address - int(start), mapped - int(start)):
                if 0 <= offset < size:
                    return address - offset + size
        raise UnsupportedError(_UNMAPPED)

    def _mapped(self, address: int) -> int:
        key = _KEYS.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        unmapped, pointer = self._context.attempt(cu.cuPointerGetAttribute, key, address)
        if unmapped:
            raise UnsupportedError(_UNMAPPED)
        return int(pointer)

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
