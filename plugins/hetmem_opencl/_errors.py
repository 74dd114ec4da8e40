"""OpenCL status codes as hetmem's errors."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from hetmem.backend import DeviceError, OutOfMemoryError

_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def translate(error: Any) -> Exception:
    """The error to raise for a `pyopencl.Error`."""
    # Errors that PyOpenCL raises itself hold a message and no code.
    code = getattr(error.args[0], "code", lambda: None)() if error.args else None
    return (OutOfMemoryError if code in _NO_MEMORY else DeviceError)(f"OpenCL: {error}")
