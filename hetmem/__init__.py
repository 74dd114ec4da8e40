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
    from hetmem._api.graph import Graph
    from hetmem._api.hardware import default_queue
    from hetmem._api.image import Image
    from hetmem._api.pinned import empty, empty_like, pinned_arrays
    from hetmem._api.queue import Queue
    from hetmem._api.vectorized import vectorize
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
        atomic_and,
        atomic_cas,
        atomic_exchange,
        atomic_max,
        atomic_min,
        atomic_or,
        atomic_xor,
        barrier,
        function,
        group_cumsum,
        group_id,
        group_max,
        group_min,
        group_size,
        group_sum,
        kernel,
        local,
        local_id,
        num_groups,
        private,
        rng,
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
    "Graph",
    "HetmemError",
    "Image",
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
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier",
    "default_queue",
    "empty",
    "empty_like",
    "function",
    "group_cumsum",
    "group_id",
    "group_max",
    "group_min",
    "group_size",
    "group_sum",
    "kernel",
    "local",
    "local_id",
    "num_groups",
    "pinned_arrays",
    "private",
    "rng",
    "trace",
    "vectorize",
]

# Each name loads at its first use, so that importing hetmem costs nothing.
_MODULES = {
    "_errors": (
        "AcceleratorNotFoundError AccessError DeviceError "
        "HetmemError KernelError KernelWarning OutOfMemoryError UnsupportedError"
    ),
    "_kernel.language": (
        "atomic_add atomic_and atomic_cas atomic_exchange atomic_max atomic_min atomic_or "
        "atomic_xor barrier function group_cumsum group_id group_max group_min group_size "
        "group_sum kernel local local_id num_groups private rng"
    ),
    "_kernel.native": "NativeKernel",
    "_api.accelerator": "Accelerator",
    "_api.accessor": "Accessor",
    "_api.allocation": "Allocation",
    "_api.arguments": "Constant Local",
    "_api.buffer": "Buffer",
    "_api.discovery": "accelerator accelerators",
    "_api.event": "Event",
    "_api.graph": "Graph",
    "_api.image": "Image",
    "_api.pinned": "empty empty_like pinned_arrays",
    "_api.hardware": "default_queue",
    "_api.queue": "Queue",
    "_api.vectorized": "vectorize",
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
