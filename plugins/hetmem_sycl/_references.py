"""Gives back the references that dpctl takes on an OpenCL program and its kernel, and never frees.

Without this, each program that was ever built keeps its memory. How many there are depends on the
versions of dpctl and SYCL, so they are counted on a program that is built for the purpose.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p, sizeof
from typing import Any, NamedTuple

from hetmem_sycl import _library, _opencl

_KERNEL_COUNT, _KERNEL_PROGRAM, _PROGRAM_COUNT = 0x1192, 0x1194, 0x1160
_BATCH = 16
"""A process that builds fewer programs than this need not pay for the counting."""


class _Handles(NamedTuple):
    kernel: c_void_p
    program: c_void_p


def _ask(function: Any, handle: c_void_p, key: int, answer: Any) -> Any:
    failed = function(handle, key, c_size_t(sizeof(answer)), byref(answer), None)
    return None if failed else answer.value


def _retain(kernel: Any) -> _Handles | None:
    """The OpenCL objects behind a `SyclKernel`, with a reference on each."""
    cl = _opencl.loader()
    if cl is None or _library.native_kernel is None:
        return None
    native = c_void_p(_library.native_kernel(kernel.addressof_ref()))
    program = c_void_p(_ask(cl.clGetKernelInfo, native, _KERNEL_PROGRAM, c_void_p()))
    if not program or cl.clRetainKernel(native) or cl.clRetainProgram(program):
        return None
    return _Handles(native, program)


class References:
    """`build` makes a kernel that is never launched, by the very calls that make the others."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._lock = threading.Lock()  # Guards the two below.
        self._held: list[_Handles] = []
        self._spare: tuple[int, int] | None = None

    def add(self, kernel: Any) -> None:
        """After this, the kernel's program lasts just as long as SYCL uses it."""
        if (handles := _retain(kernel)) is None:
            return
        with self._lock:
            self._held.append(handles)
            if self._spare is None and len(self._held) >= _BATCH:
                self._spare = self._count()
            while self._spare is not None and self._held:
                _release(self._held.pop(), *self._spare)

    def _count(self) -> tuple[int, int]:
        """The references on a kernel, and on its program, that remain once SYCL has let go."""
        cl, handles = _opencl.loader(), _retain(self._build())
        if handles is None:
            return 0, 0
        on_kernel = _ask(cl.clGetKernelInfo, handles.kernel, _KERNEL_COUNT, c_uint()) or 0
        _release(handles, on_kernel, 0)
        on_program = _ask(cl.clGetProgramInfo, handles.program, _PROGRAM_COUNT, c_uint()) or 0
        _release(handles, 0, on_program)
        return on_kernel, on_program


def _release(handles: _Handles, on_kernel: int, on_program: int) -> None:
    cl = _opencl.loader()
    for _ in range(on_kernel):
        cl.clReleaseKernel(handles.kernel)
    for _ in range(on_program):
        cl.clReleaseProgram(handles.program)
