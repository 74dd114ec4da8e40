"""The driver's entry points as bare C functions, for calls that must be quick or interrupt-safe.

cuda-bindings converts each argument and result, which costs more than many calls do, and it runs
Python code, where a signal handler can raise. These run none. Each releases the GIL and returns
the status as an int. They declare no parameter types: an int is passed as 32 bits, so pass
anything wider through `wide`.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_uint64

from cuda.bindings import driver as cu

Function = Callable[..., int]
_NOT_SUPPORTED = 801
_prototype = CFUNCTYPE(c_int)
wide = c_uint64.from_param
"""A pointer or a size, in the form that ctypes passes with no conversion."""


def _find(name: str, version: int = 12000) -> Function:
    """The function, with the signature that it has in that version of CUDA."""
    failed, address, _ = cu.cuGetProcAddress(name.encode(), version, 0)
    if failed or not address:
        return lambda *arguments: _NOT_SUPPORTED
    function: Function = _prototype(int(address))
    return function


class EntryPoints:
    def __init__(self) -> None:
        self.push_context = _find("cuCtxPushCurrent")
        self.pop_context = _find("cuCtxPopCurrent")
        self.synchronize_context = _find("cuCtxSynchronize", 13000)
        self.allocate = _find("cuMemAlloc")
        self.allocate_host = _find("cuMemHostAlloc")
        self.free = _find("cuMemFree")
        self.free_host = _find("cuMemFreeHost")
        self.pointer_attribute = _find("cuPointerGetAttribute")
        self.pointer_attributes = _find("cuPointerGetAttributes")
        self.copy = _find("cuMemcpyAsync")
        self.launch = _find("cuLaunchKernelEx")
        self.record_event = _find("cuEventRecord")
        self.query_event = _find("cuEventQuery")
        self.synchronize_event = _find("cuEventSynchronize")
        self.wait_event = _find("cuStreamWaitEvent")
