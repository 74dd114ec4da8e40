"""All that a plugin sees: the hook, the device classes, and the records that cross the line."""

from hetmem._errors import (
    AcceleratorNotFoundError,
    DeviceError,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
)
from hetmem.backend._device import Device, Fence, Program, Stream
from hetmem.backend._dialect import CUDA_C, OPENCL_C, Dialect
from hetmem.backend._hook import INTERFACE_VERSION, Backend, hookimpl
from hetmem.backend._records import (
    Argument,
    DeviceArray,
    DeviceInfo,
    Limits,
    LocalBytes,
    Location,
    Memory,
    MemoryKind,
    Source,
    Span,
    Triple,
)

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
    "Dialect",
    "Fence",
    "KernelError",
    "Limits",
    "LocalBytes",
    "Location",
    "Memory",
    "MemoryKind",
    "OutOfMemoryError",
    "Program",
    "Source",
    "Span",
    "Stream",
    "Triple",
    "UnsupportedError",
    "hookimpl",
]
