"""Loading CUDA kernels, and packing their arguments."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from hetmem.backend import (
    Argument,
    DeviceError,
    KernelError,
    Program,
    Source,
    Span,
    Triple,
    UnsupportedError,
)
from hetmem_cuda import _compiler
from hetmem_cuda._driver import Context
from hetmem_cuda._handles import Handle, Handles, Owner
from hetmem_cuda._packing import write_bind
from hetmem_cuda._textures import Rectangle, Textures

_ATTRIBUTE = cu.CUfunction_attribute
_SHARED_WITHOUT_ASKING = 48 << 10


class Constants(NamedTuple):
    """What a launch first copies to its module's `__constant__` symbols."""

    uploads: list[tuple[int, int, int]]
    """The source, the symbol and the size of each."""
    lock: threading.Lock
    """Guards the symbols from an upload until `unused` is recorded behind its launch."""
    unused: int
    """The event that the symbols' last user has ended."""


class Inputs(NamedTuple):
    """The copies that must come before each launch of a binding."""

    constants: Constants | None
    textures: Sequence[Rectangle] = ()


def _load(context: Context, modules: Handles, image: bytes) -> tuple[Any, Owner]:
    """A program holds the module's owner, and so does each launch that the program has bound."""
    modules.collect()
    owner = modules.add(handle := Handle(context.direct.unload_module))
    module = context.call(cu.cuModuleLoadData, image)
    handle.pointer.value = int(module)
    return module, owner


class CudaProgram(Program):
    def __init__(
        self,
        context: Context,
        modules: Handles,
        textures: Textures,
        target: str,
        local_limit: int,
        source: Source,
        binary: bytes | None,
    ) -> None:
        self._context = context
        self._name = source.name
        built, module = _compiler.Binary.loads(binary or b""), None
        if built is not None:
            with suppress(DeviceError):
                module, owner = _load(context, modules, built.image)
        if built is None or module is None:
            built = _compiler.build(source, target)
            module, owner = _load(context, modules, built.image)
        self.binary = built.dumps()
        missing, self._function = context.attempt(cu.cuModuleGetFunction, module, built.symbol)
        if missing:
            raise KernelError(f"the source has no kernel named `{source.name}`")

        slots = built.slots()
        given = sum(parameter != "local" for parameter in source.parameters)
        if len(slots) != given:
            raise KernelError(
                f"kernel `{source.name}` has {len(slots)} parameters, "
                f"and was given {given} arguments"
            )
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
        self._symbols_lock = threading.Lock()
        self._symbols_unused = context.create_event() if self._symbols else 0

        self._bind = write_bind(
            source.name,
            int(self._function),
            owner,
            source.parameters,
            slots,
            self._allow_local,
            self._constants if self._symbols else None,
        )
        self._textures = textures
        self._sampled = [k for k, each in enumerate(source.parameters) if each == "texture"]
        if not self._sampled:
            self.bind = self._bind  # type: ignore[method-assign,assignment]  # It saves a call.

    def _attribute(self, attribute: Any) -> int:
        return int(self._context.call(cu.cuFuncGetAttribute, attribute, self._function))

    def _allow_local(self, dynamic: int) -> int:
        nbytes = dynamic + self._static_local
        if nbytes <= self._local_allowed:
            return dynamic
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
        return dynamic

    def _constants(self, arguments: Sequence[Argument]) -> Inputs:
        uploads = []
        for position, symbol, size in self._symbols:
            span = arguments[position]
            assert isinstance(span, Span)
            memory = span.memory
            uploads.append((memory.address or memory.handle, symbol, min(size, memory.nbytes)))
        return Inputs(Constants(uploads, self._symbols_lock, self._symbols_unused))

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        given: list[Any] = list(arguments)
        owners, copies = [], []
        for position in self._sampled:
            texture, owner = self._textures.find(given[position])
            given[position] = bytes(texture.handle.pointer)
            owners.append(owner)
            if texture.refresh is not None:
                copies.append(texture.refresh)
        function, packed, inputs, module = self._bind(groups, group, given)
        if copies:
            inputs = Inputs(inputs and inputs.constants, copies)
        return function, packed, inputs, (module, owners)
