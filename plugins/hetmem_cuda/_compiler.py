"""CUDA C to machine code, with NVRTC. It needs no GPU."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from hetmem.backend import DeviceError, KernelError, Source
from hetmem_cuda._packing import Slot

# As in `.param .u64 .ptr .align 1 x` or `.param .align 8 .b8 s[24]`. Only the second aligns itself.
_PARAMETER = re.compile(rb"\.param\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?")
_BEFORE_PARAMETERS = b"\0parameters("


class Binary(NamedTuple):
    """A built kernel."""

    symbol: bytes
    image: bytes
    """Its module, as machine code or PTX."""
    parameters: bytes
    """As PTX declares them. Asking the driver would fail at the last, which debuggers report."""

    def dumps(self) -> bytes:
        return self.symbol + b"\0" + self.image + _BEFORE_PARAMETERS + self.parameters + b")"

    @classmethod
    def loads(cls, data: bytes) -> Binary | None:
        rest, found, parameters = data.rpartition(_BEFORE_PARAMETERS)
        symbol, _, image = rest.partition(b"\0")
        return cls(symbol, image, parameters[:-1]) if found and parameters.endswith(b")") else None

    def slots(self) -> list[Slot]:
        slots, end = [], 0
        for alignment, bits, count in _PARAMETER.findall(self.parameters):
            element = int(bits) // 8
            slots.append(Slot(end + -end % int(alignment or element), element * int(count or 1)))
            end = sum(slots[-1])
        return slots


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC: {result[0].name}")
    return result[-1]


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def target_for(capability: int) -> str | None:
    """What to compile for, given a compute capability such as 90. None if the GPU is too old."""
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if capability in known:
        return f"sm_{capability}"
    # A GPU that is newer than NVRTC has a newer driver too, which can finish the job from PTX.
    older = [architecture for architecture in known if architecture < capability]
    return f"compute_{max(older)}" if older else None


def _fetch(program: Any, size_of: Any, get: Any) -> bytes:
    data = bytearray(_checked(size_of(program)))
    _checked(get(program, data))
    return bytes(data)


def build(source: Source, target: str) -> Binary:
    text = source.text if isinstance(source.text, bytes) else source.text.encode()
    name = source.name.encode()
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17", b"--disable-warnings"]
    if not source.native:
        options.append(b"--fmad=false")
    program = _checked(nvrtc.nvrtcCreateProgram(text, b"kernel.cu", 0, [], []))
    try:
        # This finds the kernel whether or not it is declared extern "C".
        _checked(nvrtc.nvrtcAddNameExpression(program, name))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            words = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
            raise KernelError(f"kernel `{source.name}` does not build:\n{words}")
        symbol = bytes(_checked(nvrtc.nvrtcGetLoweredName(program, name)))
        image = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        entry = re.search(rb"\.entry\s+" + re.escape(symbol) + rb"\s*\(([^)]*)\)", image)
        if target.startswith("sm_"):
            image = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Binary(symbol, image, entry[1] if entry else b"")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
