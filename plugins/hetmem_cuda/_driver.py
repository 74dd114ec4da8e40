"""Calling the CUDA driver: its status codes, and a device's primary context.

Nothing in this plugin calls the driver from a finaliser, so a forked child never does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from hetmem.backend import DeviceError, OutOfMemoryError

Status = cu.CUresult
_FATAL = (
    Status.CUDA_ERROR_ILLEGAL_ADDRESS,
    Status.CUDA_ERROR_MISALIGNED_ADDRESS,
    Status.CUDA_ERROR_ILLEGAL_INSTRUCTION,
    Status.CUDA_ERROR_LAUNCH_FAILED,
    Status.CUDA_ERROR_ASSERT,
)


def explain(status: Any) -> str:
    failed, text = cu.cuGetErrorString(status)
    return str(status.name) if failed else f"{text.decode()} ({status.name})"


def failure(status: Any) -> Exception:
    """The error to raise for a status other than success."""
    message = f"CUDA: {explain(status)}"
    if status == Status.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    if status in _FATAL:
        message += (
            ". A kernel faulted, and this process cannot use the GPU again. "
            "Run it with HETMEM_CHECK=1 to find the line."
        )
    return DeviceError(message)


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        raise failure(result[0])
    return result[-1]


class Context:
    """A device's primary context, which CuPy and PyTorch share. It starts at first use."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._lock = threading.Lock()  # Guards the retaining of the context.
        self._handle: Any = None

    def attempt(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        """Make a call in this context, and give the thread its own context back."""
        if self._handle is None:
            with self._lock:
                if self._handle is None:
                    self._handle = checked(cu.cuDevicePrimaryCtxRetain(self._device))
        checked(cu.cuCtxPushCurrent(self._handle))
        try:
            result: tuple[Any, ...] = function(*arguments)
            return result
        finally:
            cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return checked(self.attempt(function, *arguments))
