"""What dpctl does not tell, asked of the OpenCL driver of the same hardware."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from hetmem.backend import is_interrupt

SINGLE_FP_CONFIG = 0x101B
CONSTANT_BUFFER_SIZE = 0x1020
HOST_UNIFIED_MEMORY = 0x1035
HOST_MEMORY_CAPABILITIES = 0x4190
FLOAT_ATOMIC_CAPABILITIES = (0x4231, 0x4232)
_NAME = 0x102B
_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_ALLOCATE_OVER = 0x1000F  # CL_MEM_ALLOC_USE_HOST_PTR_INTEL
_ALL_TYPES = c_uint64(0xFFFFFFFF)
_MOST = 64


@cache
def loader() -> Any:
    try:
        library = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")
    except OSError as error:
        if is_interrupt(error):
            raise
        return None
    library.clCreateContext.restype = library.clCreateProgramWithSource.restype = c_void_p
    library.clGetExtensionFunctionAddressForPlatform.restype = c_void_p
    return library


def _handles(call: Any, *arguments: object) -> list[c_void_p]:
    handles, count = (c_void_p * _MOST)(), c_uint()
    if call(*arguments, _MOST, handles, byref(count)):
        return []
    return [c_void_p(handle) for handle in handles[: count.value]]


def _ask(call: Any, *arguments: object) -> bytes:
    size = c_size_t()
    if call(*arguments, c_size_t(0), None, byref(size)):
        return b""
    answer = ctypes.create_string_buffer(size.value)
    return b"" if call(*arguments, size, answer, None) else answer.raw


def _text(answer: bytes) -> str:
    return answer.rstrip(b"\0").decode(errors="replace").strip()


@cache
def _twin(name: str) -> c_void_p | None:
    if (cl := loader()) is not None:
        for platform in _handles(cl.clGetPlatformIDs):
            for device in _handles(cl.clGetDeviceIDs, platform, _ALL_TYPES):
                if _text(_ask(cl.clGetDeviceInfo, device, _NAME)) == name.strip():
                    return device
    return None


def device_number(name: str, key: int, default: int) -> int:
    """A numeric property of the OpenCL device with this name, if there is one."""
    device = _twin(name)
    answer = b"" if device is None else _ask(loader().clGetDeviceInfo, device, key)
    return int.from_bytes(answer, sys.byteorder) if answer else default


@contextmanager
def _program(name: str, text: str) -> Iterator[tuple[c_void_p, c_void_p] | None]:
    """A program that is not built yet, and the OpenCL device with this name."""
    cl, device = loader(), _twin(name)
    context = device and c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    if device is None or not context:
        yield None
        return
    code = ctypes.c_char_p(text.encode())
    program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(code), None, None))
    try:
        yield (program, device) if program else None
    finally:
        if program:
            cl.clReleaseProgram(program)
        cl.clReleaseContext(context)


def build_log(name: str, text: str, options: str) -> str:
    """Build the source again, on the OpenCL device with this name, to get the compiler's words."""
    with _program(name, text) as made:
        if made is None:
            return ""
        cl, (program, device) = loader(), made
        cl.clBuildProgram(program, 1, byref(device), options.encode(), None, None)
        return _text(_ask(cl.clGetProgramBuildInfo, program, device, _BUILD_LOG))


def compile_object(name: str, text: str, options: str) -> tuple[bytes, str]:
    """The object file that the OpenCL device with this name makes of a source, and its log."""
    with _program(name, text) as made:
        if made is None:
            return b"", f"OpenCL does not list {name}"
        cl, (program, device) = loader(), made
        flags = options.encode()
        failed = cl.clCompileProgram(program, 1, byref(device), flags, 0, None, None, None, None)
        log = _text(_ask(cl.clGetProgramBuildInfo, program, device, _BUILD_LOG))
        size = int.from_bytes(_ask(cl.clGetProgramInfo, program, _BINARY_SIZES), sys.byteorder)
        binary = ctypes.create_string_buffer(size)
        places = (c_void_p * 1)(ctypes.addressof(binary))
        length = c_size_t(ctypes.sizeof(places))
        failed = failed or cl.clGetProgramInfo(program, _BINARIES, length, places, None)
        return (b"" if failed else binary.raw), log


def host_allocator(
    platform: c_void_p, context: c_void_p
) -> tuple[Callable[[int, int], int | None], Callable[[int], object]] | None:
    """Functions that make USM host memory of existing pages, and free it."""
    if (cl := loader()) is None:
        return None
    find = cl.clGetExtensionFunctionAddressForPlatform
    found = find(platform, b"clHostMemAllocINTEL"), find(platform, b"clMemBlockingFreeINTEL")
    if not all(found):
        return None
    allocate = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t, c_uint, c_void_p)(found[0])
    free = CFUNCTYPE(c_int, c_void_p, c_void_p)(found[1])
    return (
        lambda at, size: allocate(context, (c_uint64 * 3)(_ALLOCATE_OVER, at, 0), size, 0, None),
        lambda at: free(context, at),
    )
