"""Building SYCL kernels from OpenCL C or SPIR-V, and packing their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from ctypes import addressof, c_int, c_size_t, c_void_p
from typing import Any

import dpctl
from dpctl.program import (
    SyclProgramCompilationError,
    create_program_from_source,
    create_program_from_spirv,
)

from hetmem.backend import (
    Argument,
    KernelError,
    LocalBytes,
    Program,
    Source,
    Span,
    Triple,
    UnsupportedError,
    abandon_after_fork,
)
from hetmem_sycl import _library, _opencl, _spirv

_EXACT = "#pragma OPENCL FP_CONTRACT OFF\n#line 1\n"
_ROUNDS_CORRECTLY = 1 << 7
_SPIRV_MAGIC = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")


def _build(
    queue: Any, compiler: str | None, source: Source, binary: bytes | None
) -> tuple[Any, bytes | None]:
    """The program, and the SPIR-V to cache if it took a compiler to make it."""
    device = queue.sycl_device
    # Every Level Zero GPU rounds correctly on request, whether or not OpenCL is there to say so.
    floats = _opencl.device_number(device.name, _opencl.SINGLE_FP_CONFIG, _ROUNDS_CORRECTLY)
    exact = not source.native and floats & _ROUNDS_CORRECTLY
    options = "-cl-fp32-correctly-rounded-divide-sqrt" if exact else ""
    code = source.text if isinstance(source.text, bytes) else source.text.encode()
    log = "the driver refuses the SPIR-V module, and gives no log"
    with suppress(SyclProgramCompilationError):
        if source.language == "spirv":
            if code[:4] not in _SPIRV_MAGIC or len(code) % 4:
                raise KernelError(f"the source of kernel `{source.name}` is not a SPIR-V module")
            return create_program_from_spirv(queue, code, options), None
        text = ("" if source.native else _EXACT) + code.decode()
        if compiler is None:
            try:
                return create_program_from_source(queue, text, f"-w {options}"), None
            except SyclProgramCompilationError:
                log = _opencl.build_log(device.name, text, f"-w {options}") or "there is no log"
                raise
        if binary:
            with suppress(SyclProgramCompilationError):
                return create_program_from_spirv(queue, binary, options), binary
        module = _spirv.translate(
            compiler, source.name, text, f"-w {options}", doubles=device.has_aspect_fp64
        )
        return create_program_from_spirv(queue, module, options), module
    raise KernelError(f"kernel `{source.name}` does not build:\n{log}")


class SyclProgram(Program):
    def __init__(
        self, queue: Any, compiler: str | None, source: Source, binary: bytes | None
    ) -> None:
        self.name = source.name
        self._program, self.binary = _build(queue, compiler, source, binary)
        # Asking for a kernel that is not there does not raise. It crashes later.
        if not self._program.has_sycl_kernel(source.name):
            raise KernelError(f"the source has no kernel named `{source.name}`")
        self._kernel = self._program.get_sycl_kernel(source.name)
        if self._kernel.num_args != len(source.parameters):
            raise KernelError(
                f"kernel `{source.name}` has {self._kernel.num_args} parameters, "
                f"and was given {len(source.parameters)} arguments"
            )
        self.max_group_size = self._kernel.work_group_size
        self.kernel = c_void_p(self._kernel.addressof_ref())
        self._local_limit = queue.sycl_device.local_mem_size
        abandon_after_fork(self)

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        local = sum(a.nbytes for a in arguments if isinstance(a, LocalBytes))
        if local > self._local_limit:
            raise UnsupportedError(
                f"kernel `{self.name}` needs {local} bytes of local memory, and the device has "
                f"{self._local_limit}. Use smaller local arrays."
            )
        return Launch(self, groups, group, arguments)


class Launch:
    """A program, with its range and arguments as `DPCTLQueue_SubmitNDRange` takes them."""

    def __init__(
        self, program: SyclProgram, groups: Triple, group: Triple, arguments: Sequence[Argument]
    ) -> None:
        self.program = program
        self.label = f"kernel `{program.name}`"
        self._wrappers: list[Any] = []
        count = len(arguments)
        values, types = (c_void_p * count)(), (c_int * count)()
        for position, argument in enumerate(arguments):
            values[position], types[position] = self._pack(argument)
        # SYCL lists the fastest axis last.
        items = (c_size_t * 3)(groups[2] * group[2], groups[1] * group[1], groups[0] * group[0])
        self.packed = (values, types, count, items, (c_size_t * 3)(*group[::-1]), 3, None, 0)

    def _pack(self, argument: Argument) -> tuple[int, int]:
        if isinstance(argument, Span):
            return argument.memory.handle + argument.offset, _library.POINTER
        if isinstance(argument, LocalBytes):
            words = -(-argument.nbytes // 8)
            self._wrappers.append(_library.LocalAccessor(1, _library.UINT64, (words, 1, 1)))
            return addressof(self._wrappers[-1]), _library.LOCAL_ACCESSOR
        self._wrappers.append(dpctl.RawKernelArg(argument))
        return self._wrappers[-1]._ref, _library.RAW_BYTES
