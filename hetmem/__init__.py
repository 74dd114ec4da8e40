"""One memory model for every accelerator."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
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

# Each name loads at its first use, so that importing hetmem costs nothing.
_MODULES = {
    "_errors": (
        "AcceleratorNotFoundError AccessError DeviceError "
        "HetmemError KernelError OutOfMemoryError UnsupportedError"
    ),
    "_kernel.language": (
        "atomic_add atomic_max atomic_min barrier function group_id "
        "group_size kernel local local_id num_groups private"
    ),
    "_kernel.native": "NativeKernel",
    "_runtime.accelerator": "Accelerator",
    "_runtime.accessor": "Accessor",
    "_runtime.allocation": "Allocation",
    "_runtime.arguments": "Constant Local",
    "_runtime.buffer": "Buffer",
    "_runtime.discovery": "accelerator accelerators",
    "_runtime.event": "Event",
    "_runtime.pinned": "empty empty_like",
    "_runtime.queue": "Queue",
    "_runtime.tracing": "trace",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                value = globals()[name] = getattr(
                    _importlib.import_module(f"hetmem.{module}"), name
                )
                return value
        raise AttributeError(f"module 'hetmem' has no attribute {name!r}")
