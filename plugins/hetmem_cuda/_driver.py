"""Calling the CUDA driver: its status codes, and a device's primary context.

Nothing in this plugin calls the driver from a finaliser, so a forked child never does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from ctypes import addressof, c_void_p
from typing import Any, TypeVar

from cuda.bindings import driver as cu

from hetmem.backend import DeviceError, OutOfMemoryError
from hetmem_cuda._direct import EntryPoints, Function

Status = cu.CUresult
_Result = TypeVar("_Result")
_unread = c_void_p()
_POPPED = addressof(_unread)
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
    status = Status(status)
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
        self.direct = EntryPoints()
        self.handle = 0
        """The driver's, once it has started."""
        self._device = device
        self._lock = threading.Lock()  # Guards the retaining of the context.

    def attempt(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Make a call in this context, and give the thread its own context back."""
        if not self.handle:
            with self._lock:
                if not self.handle:
                    self.handle = int(checked(cu.cuDevicePrimaryCtxRetain(self._device)))
        # No signal handler can run between the start of either block and its first call.
        status = 0
        try:
            if status := self.direct.push_context(self.handle):
                raise failure(status)
            return function(*arguments)
        finally:
            if not status:
                self.direct.pop_context(_POPPED)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The value of a call through cuda-bindings, which must succeed."""
        return checked(self.attempt(function, *arguments))

    def call_direct(self, function: Function, *arguments: Any) -> None:
        """Make a direct call, which must succeed."""
        if status := self.attempt(function, *arguments):
            raise failure(status)

    def create_event(self) -> int:
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return int(self.call(cu.cuEventCreate, int(flags)))
