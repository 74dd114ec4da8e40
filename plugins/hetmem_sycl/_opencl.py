"""What dpctl does not tell, asked of the OpenCL driver of the same hardware."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from hetmem.backend import is_interrupt

SINGLE_FP_CONFIG = 0x101B
CONSTANT_BUFFER_SIZE = 0x1020
HOST_UNIFIED_MEMORY = 0x1035
_NAME = 0x102B
_BUILD_LOG = 0x1183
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


def build_log(name: str, text: str, options: str) -> str:
    """Build the source again, on the OpenCL device with this name, to get the compiler's words."""
    cl, device = loader(), _twin(name)
    if device is None:
        return ""
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    if not context:
        return ""
    code = ctypes.c_char_p(text.encode())
    program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(code), None, None))
    log = b""
    if program:
        cl.clBuildProgram(program, 1, byref(device), options.encode(), None, None)
        log = _ask(cl.clGetProgramBuildInfo, program, device, _BUILD_LOG)
        cl.clReleaseProgram(program)
    cl.clReleaseContext(context)
    return _text(log)
