"""CUDA C to machine code, with NVRTC. It needs no GPU."""

from __future__ import annotations

import re
from typing import Any

from cuda.bindings import nvrtc

from hetmem.backend import DeviceError, KernelError, Source
from hetmem_cuda._packing import Slot

# As in `.param .u64 .ptr .align 1 x` or `.param .align 8 .b8 s[24]`. Only the second aligns itself.
_PARAMETER = re.compile(rb"\.param\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?")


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


def build(source: Source, target: str) -> tuple[bytes, bytes]:
    """The kernel's symbol, and the image of its module."""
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
        if target.startswith("sm_"):
            return symbol, _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return symbol, _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def parameter_slots(source: Source, target: str) -> list[Slot]:
    """Where the kernel keeps its parameters, read from its PTX, for a driver that cannot say."""
    symbol, ptx = build(source, target.replace("sm_", "compute_"))
    entry = re.search(rb"\.entry\s+" + re.escape(symbol) + rb"\s*\(([^)]*)\)", ptx)
    slots, end = [], 0
    for alignment, bits, count in _PARAMETER.findall(entry[1] if entry else b""):
        element = int(bits) // 8
        slots.append(Slot(end + -end % int(alignment or element), element * int(count or 1)))
        end = sum(slots[-1])
    return slots
