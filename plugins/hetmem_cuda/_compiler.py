"""CUDA C to machine code, with NVRTC. It needs no GPU."""

from __future__ import annotations

from typing import Any

from cuda.bindings import nvrtc

from hetmem.backend import DeviceError, KernelError, Source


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
