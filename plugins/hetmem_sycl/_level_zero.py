"""What dpctl does not tell or do, asked of the Level Zero driver under it."""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from collections.abc import Callable
from ctypes import addressof, byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

from hetmem.backend import is_interrupt
from hetmem_sycl import _library

NOT_READY = 1
MAPS_SYSTEM_MEMORY = "ZE_extension_external_memmap_sysmem"

# Of ze_structure_type_t.
_DEVICE, _MODULE, _MEMORY_ACCESS, _HOST_ALLOCATION = 0x3, 0x5, 0x8, 0x16
_FLOAT_ATOMICS, _SYSTEM_MEMORY = 0x10003, 0x20037
_INTEGRATED, _ATOMIC, _ROUNDED_DIVIDE_SQRT = 1 << 0, 1 << 1, 1 << 6
_USE_HOST_POINTER = 1 << 30  # ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR
_HEADER = struct.Struct("IP")
_EXTENSION = struct.Struct("256sI")


class Properties(NamedTuple):
    integrated: bool
    host_atomics: bool
    rounds: bool
    float_atomics: tuple[int, int]


@cache
def _loader() -> Any:
    try:
        return ctypes.CDLL("ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1")
    except OSError as error:
        if is_interrupt(error):
            raise
        return None


def drives(device: Any) -> bool:
    """Whether a dpctl device is Level Zero's, and the functions below can reach its driver."""
    return device.backend.name == "level_zero" and _library.HAS_NATIVE and _loader() is not None


def _structure(kind: int, extension: Any = None, fields: bytes = b"") -> Any:
    """Every structure starts with its type and its extension's address. This has room for any."""
    header = _HEADER.pack(kind, 0 if extension is None else addressof(extension))
    return ctypes.create_string_buffer(header + fields, 1024)


def _word(structure: Any, number: int) -> int:
    return int(struct.unpack_from("I", structure, _HEADER.size + 4 * number)[0])


def properties(device: Any) -> Properties:
    """A query that fails leaves zeros, which claim nothing."""
    ze, handle = _loader(), c_void_p(_library.native_device(device.addressof_ref()))
    atomics = _structure(_FLOAT_ATOMICS)
    ze.zeDeviceGetProperties(handle, general := _structure(_DEVICE))
    ze.zeDeviceGetMemoryAccessProperties(handle, access := _structure(_MEMORY_ACCESS))
    ze.zeDeviceGetModuleProperties(handle, module := _structure(_MODULE, atomics))
    return Properties(
        integrated=bool(_word(general, 3) & _INTEGRATED),
        host_atomics=bool(_word(access, 0) & _ATOMIC),
        rounds=bool(_word(module, 3) & _ROUNDED_DIVIDE_SQRT),
        float_atomics=(_word(atomics, 1), _word(atomics, 2)),
    )


def extensions(driver: c_void_p) -> set[str]:
    ask, count = _loader().zeDriverGetExtensionProperties, c_uint()
    ask(driver, byref(count), None)
    ask(driver, byref(count), listed := ctypes.create_string_buffer(count.value * _EXTENSION.size))
    return {name.partition(b"\0")[0].decode() for name, _ in _EXTENSION.iter_unpack(listed.raw)}


def host_allocator(
    context: c_void_p, by_extension: bool
) -> tuple[Callable[[int, int], int | None], Callable[[int], object]]:
    """Functions that make USM host memory of existing pages, and free it.

    Drivers that are older than `MAPS_SYSTEM_MEMORY` do the same for a flag of Intel's.
    """
    ze = _loader()

    def allocate(address: int, nbytes: int) -> int | None:
        if by_extension:
            pages = _structure(_SYSTEM_MEMORY, None, struct.pack("PQ", address, nbytes))
            request, result = _structure(_HOST_ALLOCATION, pages), c_void_p()
        else:
            request = _structure(_HOST_ALLOCATION, None, struct.pack("I", _USE_HOST_POINTER))
            result = c_void_p(address)
        sizes = c_size_t(nbytes), c_size_t(mmap.PAGESIZE)
        return None if ze.zeMemAllocHost(context, request, *sizes, byref(result)) else result.value

    return allocate, lambda address: ze.zeMemFree(context, c_void_p(address))


def wait(event: c_void_p, seconds: float) -> int:
    """Wait for dpctl's event. Gives 0, `NOT_READY`, or the code of the driver's error."""
    native = c_void_p(_library.native_event(event))
    return int(_loader().zeEventHostSynchronize(native, c_uint64(int(seconds * 1e9))))
