"""dpctl's C interface, for the commands of a stream.

Its Python methods take only USM objects. These take any pointer, which is what lets a kernel use
ordinary host memory, and they take arguments that were packed beforehand.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import dpctl

UINT64, POINTER, LOCAL_ACCESSOR, RAW_BYTES = 7, 10, 11, 13  # Of DPCTLKernelArgType.
COMPLETE = 3  # Of DPCTLSyclEventStatusType.
USM_HOST = 3  # Of DPCTLSyclUSMType.


class LocalAccessor(ctypes.Structure):
    """MDLocalAccessor."""

    _fields_ = (("ndim", c_size_t), ("type", c_int), ("shape", c_size_t * 3))


_files = sorted(Path(dpctl.__file__).parent.glob("*DPCTLSyclInterface.[sd][ol]*"))
if not _files:
    raise ImportError(f"dpctl {dpctl.__version__} has no DPCTLSyclInterface library")
_library = ctypes.CDLL(str(_files[0]))


def _function(name: str, result: Any, *parameters: Any) -> Any:
    function = _library[name]
    function.restype, function.argtypes = result, parameters
    return function


def size(value: int) -> Any:
    """A `size_t` that does not change, in the form that ctypes passes with no conversion."""
    return c_size_t.from_param(value)


def pointer(value: int) -> Any:
    """The same for a pointer."""
    return c_void_p.from_param(value)


_p, _n = c_void_p, c_size_t
# Each of these three returns a new event, or None if it failed. The first is given only arguments
# that need no conversion.
submit = _function("DPCTLQueue_SubmitNDRange", _p)
memcpy = _function("DPCTLQueue_Memcpy", _p, _p, _p, _p, _n)
barrier = _function("DPCTLQueue_SubmitBarrierForEvents", _p, _p, _p, _n)

event_status = _function("DPCTLEvent_GetCommandExecutionStatus", c_int, _p)
event_wait = _function("DPCTLEvent_Wait", None, _p)
event_delete = _function("DPCTLEvent_Delete", None, _p)
pointer_type = _function("DPCTLUSM_GetPointerType", c_int, _p, _p)
queue_wait = _function("DPCTLQueue_Wait", None, _p)
_device_platform = _function("DPCTLDevice_GetPlatform", _p, _p)
_platform_delete = _function("DPCTLPlatform_Delete", None, _p)


def _get_native(kind: str) -> Any:
    """SYCL's `getNative` for one class, which dpctl does not offer; None if it cannot be found."""
    library, name = _library, f"_ZNK4sycl3_V1{len(kind)}{kind}9getNativeEv"
    if sys.platform == "win32":  # Here a library does not show the names of those that it loads.
        loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        files = [file for major in range(8, 20) if loaded(file := f"sycl{major}.dll")]
        library = ctypes.CDLL(files[0]) if files else _library
        name = f"?getNative@{kind}@_V1@sycl@@AEBA_KXZ"
    if not hasattr(library, name):
        return None
    function = library[name]
    function.restype, function.argtypes = _p, [_p]
    return function


# Each takes dpctl's reference to an object, and gives the handle of the driver under SYCL.
native_kernel, native_event, native_device, native_context, _native_platform = map(
    _get_native, ("kernel", "event", "device", "context", "platform")
)
HAS_NATIVE = all((native_event, native_device, native_context, _native_platform))


def native_platform(device: Any) -> c_void_p:
    platform = _device_platform(device.addressof_ref())
    try:
        return c_void_p(_native_platform(platform))
    finally:
        _platform_delete(platform)
