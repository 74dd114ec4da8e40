"""Making USM host memory of an ordinary array's pages, for a GPU that takes no system pointer."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from typing import Any

from hetmem.backend import SharedPages, UnsupportedError
from hetmem_sycl import _level_zero, _library, _opencl
from hetmem_sycl._abilities import abilities_of

_Allocate = Callable[[int, int], int | None]
_Free = Callable[[int], object]
_probed: list[mmap.mmap] = []
"""Pages that a driver may have kept, and that must therefore stay mapped."""


def _route(context: Any) -> tuple[_Allocate, _Free] | None:
    devices = context.get_devices()
    level_zero = _level_zero.drives(devices[0])
    if not (level_zero or (devices[0].backend.name == "opencl" and _library.HAS_NATIVE)):
        return None
    platform = _library.native_platform(devices[0])
    native = ctypes.c_void_p(_library.native_context(context.addressof_ref()))
    if level_zero and _level_zero.MAPS_SYSTEM_MEMORY in _level_zero.extensions(platform):
        return _level_zero.host_allocator(native, by_extension=True)
    # With a discrete GPU in the context, the older routes round a large range up to 2 MiB in some
    # drivers, which takes in pages that are not the array's.
    if any(abilities_of(device).type != "integrated_gpu" for device in devices):
        return None
    if level_zero:
        return _level_zero.host_allocator(native, by_extension=False)
    return _opencl.host_allocator(platform, native)


def _map(allocate: _Allocate, free: _Free, address: int, nbytes: int) -> bool:
    """A driver that ignores the request gives new memory."""
    pointer = allocate(address, nbytes)
    if pointer and pointer != address:
        free(pointer)
    return pointer == address


def works(allocate: _Allocate, free: _Free) -> bool:
    """Whether the driver maps the pages that it is given, and lets go of them when they are freed.

    Some versions keep freed memory for reuse, and would hand a user's pages out again. They
    answer the second request with the first page.
    """
    _probed.append(pages := mmap.mmap(-1, 2 * mmap.PAGESIZE, access=mmap.ACCESS_COPY))
    first = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for address in (first, first + mmap.PAGESIZE):
        if not _map(allocate, free, address, mmap.PAGESIZE):
            return False
        free(address)
    return True


@cache
def pages_of(context: Any) -> SharedPages | None:
    """What a context's devices share, or None if their driver has no route."""
    route = _route(context)
    if route is None or not works(*route):
        return None
    (allocate, free), reference = route, context.addressof_ref()
    ours: set[int] = set()

    def register(address: int, nbytes: int) -> bool:
        is_usm = [_library.pointer_type(end, reference) for end in (address, address + nbytes - 1)]
        if all(is_usm):  # They are another library's, which will free them.
            return True
        if not any(is_usm):
            ours.add(address)
            if _map(allocate, free, address, nbytes):
                return True
        raise UnsupportedError("the driver refuses to map its pages; use an hm.empty array")

    def unregister(address: int, _handle: object) -> None:
        if address in ours and _library.pointer_type(address, reference):
            free(address)
        ours.discard(address)

    return SharedPages(register, unregister)
