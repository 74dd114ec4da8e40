"""Building SYCL kernels from OpenCL C or SPIR-V, and packing their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from ctypes import addressof
from struct import Struct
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
    Program,
    Source,
    Triple,
    UnsupportedError,
    abandon_after_fork,
    opencl_options,
)
from hetmem_sycl import _library, _opencl, _spirv
from hetmem_sycl._abilities import Abilities
from hetmem_sycl._references import References
from hetmem_sycl._spirv import Compiler

_EXACT = "#pragma OPENCL FP_CONTRACT OFF\n#line 1\n"
_TYPES = {
    "global": _library.POINTER,
    "constant": _library.POINTER,
    "local": _library.LOCAL_ACCESSOR,
    "value": _library.RAW_BYTES,
}
_pack_range = Struct("3N").pack


def _build(
    queue: Any,
    compiler: Compiler | None,
    abilities: Abilities,
    source: Source,
    binary: bytes | None,
) -> tuple[Any, bytes | None]:
    """The program, and the SPIR-V to cache if it took a compiler to make it."""
    device = queue.sycl_device
    code = source.text if isinstance(source.text, bytes) else source.text.encode()
    # A module is built from SPIR-V with `options`, and a text with `text_options`.
    options, text_options = "", "-w"
    if not source.native:
        options = opencl_options("", rounds=abilities.rounds)
        text_options += " " + opencl_options(
            str(source.text),
            rounds=abilities.rounds,
            float_atomics=abilities.float_atomics,
            sub_groups=device.vendor.startswith("Intel"),
        )
    # Relaxed limits raise the largest allocation, and leave kernels with 32-bit offsets.
    if device.backend.name == "level_zero" and device.max_mem_alloc_size > 1 << 32:
        options += " -ze-opt-greater-than-4GB-buffer-required"
    log = "the driver refuses the SPIR-V module, and gives no log"
    with suppress(SyclProgramCompilationError):
        if source.language == "spirv":
            if code[:4] not in _spirv.MAGIC or len(code) % 4:
                raise KernelError(f"the source of kernel `{source.name}` is not a SPIR-V module")
            return create_program_from_spirv(queue, code, options), None
        text = ("" if source.native else _EXACT) + code.decode()
        if compiler is None:
            try:
                return create_program_from_source(queue, text, text_options), None
            except SyclProgramCompilationError:
                log = _opencl.build_log(device.name, text, text_options) or "there is no log"
                raise
        if binary:
            with suppress(SyclProgramCompilationError):
                return create_program_from_spirv(queue, binary, options), binary
        module = compiler(source.name, text, text_options)
        return create_program_from_spirv(queue, module, options), module
    raise KernelError(f"kernel `{source.name}` does not build:\n{log}")


def references_for(queue: Any, compiler: Compiler | None) -> References | None:
    """None unless dpctl builds from source, through OpenCL."""
    if compiler is not None or queue.sycl_device.backend != dpctl.backend_type.opencl:
        return None
    return References(
        lambda: create_program_from_source(queue, "__kernel void k() {}").get_sycl_kernel("k")
    )


class SyclProgram(Program):
    def __init__(
        self,
        queue: Any,
        compiler: Compiler | None,
        abilities: Abilities,
        source: Source,
        binary: bytes | None,
        references: References | None,
    ) -> None:
        self.name = source.name
        self._program, self.binary = _build(queue, compiler, abilities, source, binary)
        # Asking for a kernel that is not there does not raise. It crashes later.
        # The question itself keeps the program for good, so hetmem's own sources are spared it.
        defines = not source.native and f" {source.name}(\n" in str(source.text)
        if not (defines or self._program.has_sycl_kernel(source.name)):
            raise KernelError(f"the source has no kernel named `{source.name}`")
        self._kernel = self._program.get_sycl_kernel(source.name)
        if defines and references is not None:
            references.add(self._kernel)
        if self._kernel.num_args != len(source.parameters):
            raise KernelError(
                f"kernel `{source.name}` has {self._kernel.num_args} parameters, "
                f"and was given {len(source.parameters)} arguments"
            )
        self.max_group_size = self._kernel.work_group_size
        self._local_limit = queue.sycl_device.local_mem_size
        self._parameters = parameters = source.parameters
        self._pack_values = Struct(f"{len(parameters)}P").pack
        self.kernel = _library.pointer(self._kernel.addressof_ref())
        self.types = Struct(f"{len(parameters)}i").pack(*map(_TYPES.get, parameters))
        self.count = _library.size(len(parameters))
        abandon_after_fork(self)

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        """The program, the arrays that `DPCTLQueue_SubmitNDRange` takes, and what they point to."""
        values, wrappers, local = [], [], 0
        argument: Any
        for position, parameter in enumerate(self._parameters):
            argument = arguments[position]
            if parameter == "value":
                wrappers.append(wrapper := dpctl.RawKernelArg(argument))
                # dpctl gives the handle no other name.
                values.append(wrapper._ref)  # noqa: SLF001
            elif parameter == "local":
                local += argument.nbytes
                words = -(-argument.nbytes // 8)
                wrappers.append(_library.LocalAccessor(1, _library.UINT64, (words, 1, 1)))
                values.append(addressof(wrappers[-1]))
            else:
                values.append(argument.memory.handle + argument.offset)
        if local > self._local_limit:
            raise UnsupportedError(
                f"kernel `{self.name}` needs {local} bytes of local memory, and the device has "
                f"{self._local_limit}. Use smaller local arrays."
            )
        # SYCL lists the fastest axis last.
        x, y, z = group
        items = _pack_range(groups[2] * z, groups[1] * y, groups[0] * x)
        return self, self._pack_values(*values), items, _pack_range(z, y, x), wrappers
