"""One memory model for every accelerator."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from hetmem._api.accelerator import Accelerator
    from hetmem._api.accessor import Accessor
    from hetmem._api.allocation import Allocation
    from hetmem._api.arguments import Constant, Local
    from hetmem._api.buffer import Buffer
    from hetmem._api.discovery import accelerator, accelerators
    from hetmem._api.event import Event
    from hetmem._api.pinned import empty, empty_like
    from hetmem._api.queue import Queue
    from hetmem._errors import (
        AcceleratorNotFoundError,
        AccessError,
        DeviceError,
        HetmemError,
        KernelError,
        KernelWarning,
        OutOfMemoryError,
        UnsupportedError,
    )
    from hetmem._execute.tracing import trace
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
    "KernelWarning",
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
        "HetmemError KernelError KernelWarning OutOfMemoryError UnsupportedError"
    ),
    "_kernel.language": (
        "atomic_add atomic_max atomic_min barrier function group_id "
        "group_size kernel local local_id num_groups private"
    ),
    "_kernel.native": "NativeKernel",
    "_api.accelerator": "Accelerator",
    "_api.accessor": "Accessor",
    "_api.allocation": "Allocation",
    "_api.arguments": "Constant Local",
    "_api.buffer": "Buffer",
    "_api.discovery": "accelerator accelerators",
    "_api.event": "Event",
    "_api.pinned": "empty empty_like",
    "_api.queue": "Queue",
    "_execute.tracing": "trace",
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
