"""Building OpenCL kernels, and launching them safely from any thread."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from hetmem.backend import (
    Argument,
    KernelError,
    Program,
    Source,
    Texture,
    Triple,
    UnsupportedError,
    abandon_after_fork,
    opencl_options,
)
from hetmem_opencl._errors import translate
from hetmem_opencl._memory import Block, SharedBlock
from hetmem_opencl._textures import BoundTexture

# `pyopencl.Program.build` would keep a second disk cache, and turn build logs into warnings.
_Program = cl._cl._Program  # noqa: SLF001
_build_program = _Program._build  # noqa: SLF001
# `Kernel.set_arg` reaches bytes only after it has failed to read them as each other sort of value.
_set_bytes = cl.Kernel._set_arg_buf  # noqa: SLF001

_EXACT = "#pragma OPENCL FP_CONTRACT OFF\n#line 1\n"
_NOTHING = object()
_CHANGING = {SharedBlock, BoundTexture}
"""Their driver objects can change between launches, so their bindings are never kept loaded."""
_GetDeviceInfo = CFUNCTYPE(c_int, c_void_p, c_uint, c_size_t, c_void_p, c_void_p)
_GET_DEVICE_INFO, _SINGLE_ATOMICS, _DOUBLE_ATOMICS = 3, 0x4231, 0x4232


def _float_atomics(device: Any) -> tuple[int, int]:
    """PyOpenCL does not know these queries, so they go through the driver's table of functions."""
    if not (
        "cl_ext_float_atomics" in device.extensions.split()
        and "cl_khr_icd" in device.platform.extensions.split()
    ):
        return 0, 0
    ask = POINTER(_GetDeviceInfo).from_address(device.int_ptr)[_GET_DEVICE_INFO]
    single, double = c_uint64(), c_uint64()
    ask(device.int_ptr, _SINGLE_ATOMICS, 8, byref(single), None)
    ask(device.int_ptr, _DOUBLE_ATOMICS, 8, byref(double), None)
    return single.value, double.value


def _options(device: Any, source: Source) -> bytes:
    quiet = b"-w "  # Some compilers print warnings straight to stderr.
    if source.native:
        return quiet
    rounds = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = opencl_options(
        str(source.text),
        rounds=bool(rounds),
        float_atomics=_float_atomics(device),
        version="2.0" if device.version.startswith("OpenCL 2.") else "3.0",
        sub_groups="cl_intel_subgroups" in device.extensions.split(),
    )
    return quiet + options.encode()


def _build(context: Any, device: Any, source: Source, binary: bytes | None) -> Any:
    options = _options(device, source)
    if binary:
        with suppress(cl.Error):
            program = _Program(context, [device], [binary])
            _build_program(program, options, [device])
            return program
    text = source.text if isinstance(source.text, bytes) else source.text.encode()
    log = ""
    try:
        if source.language == "spirv":
            program = cl._cl._create_program_with_il(context, text)  # noqa: SLF001
        else:
            program = _Program(context, ("" if source.native else _EXACT) + text.decode())
        try:
            _build_program(program, options, [device])
        except cl.Error:
            log = program.get_build_info(device, cl.program_build_info.LOG).strip()
            raise
    except cl.Error as error:
        raise KernelError(f"kernel `{source.name}` does not build:\n{log or error}") from None
    return program


class OpenCLProgram(Program):
    def __init__(self, context: Any, device: Any, source: Source, binary: bytes | None) -> None:
        self._name = source.name
        self._parameters = source.parameters
        program = _build(context, device, source, binary)
        try:
            self._kernel = cl.Kernel(program, source.name)
            count = self._kernel.num_args
        except cl.Error:
            raise KernelError(f"the source has no kernel named `{source.name}`") from None
        if count != len(source.parameters):
            raise KernelError(
                f"kernel `{source.name}` has {count} parameters, "
                f"and was given {len(source.parameters)} arguments"
            )
        ask = cl.kernel_work_group_info
        self.max_group_size = self._kernel.get_work_group_info(ask.WORK_GROUP_SIZE, device)
        self._static_local = self._kernel.get_work_group_info(ask.LOCAL_MEM_SIZE, device)
        self._local_limit = device.local_mem_size
        with suppress(cl.Error):
            image = program.get_info(cl.program_info.BINARIES)[0]
            self.binary = image or None
        self._lock = threading.Lock()  # Guards the kernel's arguments, from set to enqueue.
        self._loaded: object = _NOTHING  # Stands for the binding whose arguments the kernel has.
        abandon_after_fork(self)

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument | Texture]) -> Any:
        """The program, and the arguments of its `enqueue`."""
        values, local = [], self._static_local
        argument: Any
        try:
            for position, parameter in enumerate(self._parameters):
                argument = arguments[position]
                if parameter == "value":
                    values.append(argument)
                elif parameter == "local":
                    local += argument.nbytes
                    values.append(cl.LocalMemory(argument.nbytes))
                elif parameter == "texture":
                    values.append(BoundTexture(argument))
                else:
                    # The block, not its buffer, so that a kept binding does not keep freed memory.
                    block = argument.memory.handle
                    values.append(block.part(argument.offset) if argument.offset else block)
        except cl.Error as error:
            raise translate(error) from None
        if local > self._local_limit:
            raise UnsupportedError(
                f"kernel `{self._name}` needs {local} bytes of local memory, and the device has "
                f"{self._local_limit}. Use smaller local arrays."
            )
        items = (groups[0] * group[0], groups[1] * group[1], groups[2] * group[2])
        token = object() if _CHANGING.isdisjoint(map(type, values)) else None
        return self, token, values, items, group

    def enqueue(
        self, queue: Any, token: object, values: list[Any], items: Triple, group: Triple
    ) -> Any:
        kernel = self._kernel
        if token is None:
            values = [v.image_on(queue) if type(v) is BoundTexture else v for v in values]
        with self._lock:
            if self._loaded is not token:
                self._loaded = _NOTHING
                for position, value in enumerate(values):
                    try:
                        if type(value) is bytes:
                            _set_bytes(kernel, position, value)
                        else:
                            kernel.set_arg(
                                position, value.buffer if isinstance(value, Block) else value
                            )
                    except cl.LogicError as error:
                        raise KernelError(
                            f"argument {position} does not suit kernel `{self._name}`: {error}"
                        ) from None
                self._loaded = token or _NOTHING
            return cl.enqueue_nd_range_kernel(queue, kernel, items, group)
