"""The driver's entry points as bare C functions, for calls that must be quick or interrupt-safe.

cuda-bindings converts each argument and result, which costs more than many calls do, and it runs
Python code, where a signal handler can raise. These run none. Each takes ints, releases the GIL,
and returns the status as an int.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_uint64
from typing import Any

from cuda.bindings import driver as cu

Function = Callable[..., int]
_NOT_SUPPORTED = 801

try:
    from hetmem_cuda._calls import function as _compiled
    from hetmem_cuda._calls import launcher as _launcher
except ImportError:  # There was no C compiler.
    _compiled = None  # type: ignore[assignment]


def _find(name: str, parameters: int, version: int = 12000) -> Function:
    """The function, with the signature that it has in that version of CUDA."""
    failed, address, _ = cu.cuGetProcAddress(name.encode(), version, 0)
    if failed or not address:
        return lambda *arguments: _NOT_SUPPORTED
    wrap = CFUNCTYPE(c_int, *[c_uint64] * parameters) if _compiled is None else _compiled
    function: Function = wrap(int(address))
    return function


def launcher(stream: int, otherwise: Callable[[Any], None]) -> Callable[[Any], None]:
    """A stream's `launch`, which runs no Python for a plain launch that the driver takes."""
    failed, address, _ = cu.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0)
    if _compiled is None or failed or not address:
        return otherwise
    return _launcher(int(address), stream, otherwise)


class EntryPoints:
    def __init__(self) -> None:
        self.push_context = _find("cuCtxPushCurrent", 1)
        self.pop_context = _find("cuCtxPopCurrent", 1)
        self.synchronize_context = _find("cuCtxSynchronize", 1, 13000)
        self.allocate = _find("cuMemAlloc", 2)
        self.allocate_host = _find("cuMemHostAlloc", 3)
        self.free = _find("cuMemFree", 1)
        self.free_host = _find("cuMemFreeHost", 1)
        self.pointer_attribute = _find("cuPointerGetAttribute", 3)
        self.pointer_attributes = _find("cuPointerGetAttributes", 4)
        self.copy = _find("cuMemcpyAsync", 4)
        self.launch = _find("cuLaunchKernelEx", 4)
        self.record_event = _find("cuEventRecord", 2)
        self.query_event = _find("cuEventQuery", 1)
        self.synchronize_event = _find("cuEventSynchronize", 1)
        self.wait_event = _find("cuStreamWaitEvent", 3)
        self.unload_module = _find("cuModuleUnload", 1)
        self.create_graph = _find("cuGraphCreate", 2)
        self.destroy_graph = _find("cuGraphDestroy", 1)
        self.instantiate = _find("cuGraphInstantiateWithFlags", 3)
        self.destroy_executable = _find("cuGraphExecDestroy", 1)
        self.launch_graph = _find("cuGraphLaunch", 2)
        self.create_texture = _find("cuTexObjectCreate", 4)
        self.destroy_texture = _find("cuTexObjectDestroy", 1)
