"""dpctl's C interface, for the commands of a stream.

Its Python methods take only USM objects. These take any pointer, which is what lets a kernel use
ordinary host memory, and they take arguments that were packed beforehand.
"""

from __future__ import annotations

import ctypes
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

# SYCL's `kernel::getNative`, which dpctl does not offer. Another C++ compiler names it otherwise.
_GET_NATIVE = "_ZNK4sycl3_V16kernel9getNativeEv"
native_kernel = _function(_GET_NATIVE, _p, _p) if hasattr(_library, _GET_NATIVE) else None
