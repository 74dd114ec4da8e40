"""Loading CUDA kernels, and packing their arguments."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from struct import Struct
from typing import Any

from cuda.bindings import driver as cu

from hetmem.backend import (
    Argument,
    KernelError,
    LocalBytes,
    Program,
    Source,
    Span,
    Triple,
    UnsupportedError,
)
from hetmem_cuda import _compiler
from hetmem_cuda._driver import Context, checked

_ATTRIBUTE = cu.CUfunction_attribute
_SHARED_WITHOUT_ASKING = 48 << 10
_pack_pointer = Struct("Q").pack
_launch = cu.cuLaunchKernel


class CudaProgram(Program):
    def __init__(
        self, context: Context, target: str, local_limit: int, source: Source, binary: bytes | None
    ) -> None:
        self._context = context
        self._name = source.name
        loaded = None
        if binary:
            symbol, _, image = binary.partition(b"\0")
            loaded = context.attempt(cu.cuModuleLoadData, image)
        if loaded is None or loaded[0]:
            symbol, image = _compiler.build(source, target)
            binary = symbol + b"\0" + image
            loaded = context.attempt(cu.cuModuleLoadData, image)
        self.binary = binary
        module = checked(loaded)
        missing, self._function = context.attempt(cu.cuModuleGetFunction, module, symbol)
        if missing:
            raise KernelError(f"the source has no kernel named `{source.name}`")

        self._sizes = self._parameter_sizes()
        given = sum(parameter != "local" for parameter in source.parameters)
        if len(self._sizes) != given:
            raise KernelError(
                f"kernel `{source.name}` has {len(self._sizes)} parameters, "
                f"and was given {given} arguments"
            )
        self._offsets = list(accumulate(self._sizes, initial=0))[:-1]
        self.max_group_size = self._attribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self._static_local = self._attribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        self._local_limit = local_limit
        self._local_allowed = _SHARED_WITHOUT_ASKING

        self._symbols: list[tuple[int, int, int]] = []
        for position, parameter in enumerate(source.parameters):
            if parameter == "constant" and not source.native:
                name = f"hm_constant_{position}".encode()
                unused, pointer, size = context.attempt(cu.cuModuleGetGlobal, module, name)
                if not unused:
                    self._symbols.append((position, int(pointer), size))
        self.symbols_lock = threading.Lock()
        """Guards the symbols from an upload until `symbols_free` is recorded behind its launch."""
        self.symbols_free = None
        if self._symbols:
            flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.symbols_free = context.call(cu.cuEventCreate, int(flags))

    def _attribute(self, attribute: Any) -> int:
        return int(self._context.call(cu.cuFuncGetAttribute, attribute, self._function))

    def _parameter_sizes(self) -> list[int]:
        sizes: list[int] = []
        while True:
            past, _, size = self._context.attempt(cu.cuFuncGetParamInfo, self._function, len(sizes))
            if past:
                return sizes
            sizes.append(size)

    def _allow_local(self, nbytes: int) -> None:
        if nbytes > self._local_limit:
            raise UnsupportedError(
                f"kernel `{self._name}` needs {nbytes} bytes of local memory, and the device has "
                f"{self._local_limit}. Use smaller local arrays."
            )
        self._context.call(
            cu.cuFuncSetAttribute,
            self._function,
            _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            self._local_limit - self._static_local,
        )
        self._local_allowed = self._local_limit

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        values = []
        local = 0
        for argument in arguments:
            if isinstance(argument, Span):
                values.append(_pack_pointer(argument[0].handle + argument[1]))
            elif isinstance(argument, LocalBytes):
                local += argument.nbytes
            else:
                values.append(argument)
        if (sizes := list(map(len, values))) != self._sizes:
            raise KernelError(
                f"kernel `{self._name}` has parameters of {self._sizes} bytes, "
                f"and was given arguments of {sizes}"
            )
        if local + self._static_local > self._local_allowed:
            self._allow_local(local + self._static_local)
        data = array("B", b"".join(values))
        base = data.buffer_info()[0]
        table = array("Q", [base + offset for offset in self._offsets])
        uploads = []
        for position, symbol, size in self._symbols:
            span = arguments[position]
            assert isinstance(span, Span)
            uploads.append(
                (symbol, span.memory.address or span.memory.handle, min(size, span.memory.nbytes))
            )
        # A plain tuple, as it is taken apart on every launch. Its last item keeps the table valid.
        start = partial(_launch, self._function, *groups, *group, local)
        return start, table.buffer_info()[0], uploads, (self, data, table)
