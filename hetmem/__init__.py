"""One memory model for every accelerator."""

from hetmem._errors import (
    AcceleratorNotFoundError,
    AccessError,
    DeviceError,
    HetmemError,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
)
from hetmem._kernel.language import (
    atomic_add,
    atomic_max,
    atomic_min,
    barrier,
    function,
    group_id,
    group_size,
    kernel,
    local,
    local_id,
    num_groups,
    private,
)
from hetmem._kernel.native import NativeKernel
from hetmem._runtime.accelerator import Accelerator
from hetmem._runtime.accessor import Accessor
from hetmem._runtime.allocation import Allocation
from hetmem._runtime.arguments import Constant, Local
from hetmem._runtime.buffer import Buffer
from hetmem._runtime.discovery import accelerator, accelerators
from hetmem._runtime.event import Event
from hetmem._runtime.pinned import empty, empty_like
from hetmem._runtime.queue import Queue
from hetmem._runtime.tracing import trace

__all__ = [
    "Accelerator",
    "AcceleratorNotFoundError",
    "AccessError",
    "Accessor",
    "Allocation",
    "Buffer",
    "Constant",
    "DeviceError",
    "Event",
    "HetmemError",
    "KernelError",
    "Local",
    "NativeKernel",
    "OutOfMemoryError",
    "Queue",
    "UnsupportedError",
    "accelerator",
    "accelerators",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "barrier",
    "empty",
    "empty_like",
    "function",
    "group_id",
    "group_size",
    "kernel",
    "local",
    "local_id",
    "num_groups",
    "private",
    "trace",
]
