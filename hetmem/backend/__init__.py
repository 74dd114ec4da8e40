"""All that a plugin sees: the hook, the device classes, and the records that cross the line."""

from hetmem._errors import (
    AcceleratorNotFoundError,
    DeviceError,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
    is_interrupt,
)
from hetmem.backend._device import Device, Fence, Program, Stream
from hetmem.backend._dialect import CUDA_C, OPENCL_C, Dialect, opencl_options
from hetmem.backend._dlpack import array_at, from_dlpack, to_dlpack
from hetmem.backend._fork import abandon_after_fork
from hetmem.backend._hook import INTERFACE_VERSION, Backend, hookimpl
from hetmem.backend._host import host_bytes
from hetmem.backend._host_stream import HostStream
from hetmem.backend._icd import expose_intel_runtime, opencl_loader_faults
from hetmem.backend._pages import SharedPages
from hetmem.backend._records import (
    Argument,
    DeviceArray,
    DeviceInfo,
    DeviceType,
    Limits,
    LocalBytes,
    Location,
    Memory,
    MemoryKind,
    Parameter,
    Source,
    Span,
    Texture,
    Triple,
)
from hetmem.backend._worker import WorkerStream

__all__ = [
    "CUDA_C",
    "INTERFACE_VERSION",
    "OPENCL_C",
    "AcceleratorNotFoundError",
    "Argument",
    "Backend",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "DeviceType",
    "Dialect",
    "Fence",
    "HostStream",
    "KernelError",
    "Limits",
    "LocalBytes",
    "Location",
    "Memory",
    "MemoryKind",
    "OutOfMemoryError",
    "Parameter",
    "Program",
    "SharedPages",
    "Source",
    "Span",
    "Stream",
    "Texture",
    "Triple",
    "UnsupportedError",
    "WorkerStream",
    "abandon_after_fork",
    "array_at",
    "expose_intel_runtime",
    "from_dlpack",
    "hookimpl",
    "host_bytes",
    "is_interrupt",
    "opencl_loader_faults",
    "opencl_options",
    "to_dlpack",
]
