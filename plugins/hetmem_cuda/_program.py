"""Loading CUDA kernels, and packing their arguments."""

from __future__ import annotations

import threading
import weakref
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
from hetmem_cuda._packing import write_bind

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


class Modules:
    """A context's loaded modules. Those that nothing uses are unloaded as the next one loads."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._loaded: dict[weakref.ref[Module], Any] = {}

    def load(self, image: bytes) -> Module:
        for unused in [each for each in list(self._loaded) if each() is None]:
            if (handle := self._loaded.pop(unused, None)) is not None:
                self.context.attempt(cu.cuModuleUnload, handle)
        module = Module(self.context.call(cu.cuModuleLoadData, image))
        self._loaded[weakref.ref(module)] = module.handle
        return module


class Module:
    """A program holds it, and so does each launch that the program has bound."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class CudaProgram(Program):
    def __init__(
        self, modules: Modules, target: str, local_limit: int, source: Source, binary: bytes | None
    ) -> None:
        self._context = context = modules.context
        self._name = source.name
        built, module = _compiler.Binary.loads(binary or b""), None
        if built is not None:
            with suppress(DeviceError):
                module = modules.load(built.image)
        if built is None or module is None:
            built = _compiler.build(source, target)
            module = modules.load(built.image)
        self.binary = built.dumps()
        missing, self._function = context.attempt(
            cu.cuModuleGetFunction, module.handle, built.symbol
        )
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
                unused, pointer, size = context.attempt(cu.cuModuleGetGlobal, module.handle, name)
                if not unused:
                    self._symbols.append((position, int(pointer), size))
        self._symbols_lock = threading.Lock()
        self._symbols_unused = context.create_event() if self._symbols else 0

        self._bind = write_bind(
            source.name,
            int(self._function),
            module,
            source.parameters,
            slots,
            self._allow_local,
            self._constants if self._symbols else None,
        )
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

    def _constants(self, arguments: Sequence[Argument]) -> Constants:
        uploads = []
        for position, symbol, size in self._symbols:
            span = arguments[position]
            assert isinstance(span, Span)
            memory = span.memory
            uploads.append((memory.address or memory.handle, symbol, min(size, memory.nbytes)))
        return Constants(uploads, self._symbols_lock, self._symbols_unused)

    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        return self._bind(groups, group, arguments)
