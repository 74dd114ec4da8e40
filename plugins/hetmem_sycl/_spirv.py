"""OpenCL C to SPIR-V, which is all that Level Zero takes: by `ocloc`, or by the OpenCL driver."""

from __future__ import annotations

import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hetmem.backend import KernelError, is_interrupt
from hetmem_sycl import _opencl

Compiler = Callable[[str, str, str], bytes]
"""From a kernel's name, its text and the options to a module. It raises `KernelError`."""

INSTALL = (
    "Install the GPU's OpenCL driver (the package intel-opencl-icd), or Intel's ocloc (intel-ocloc)"
)
MAGIC = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")
_SECONDS = 300


def find_compiler(device: Any) -> Compiler | None:
    if (ocloc := shutil.which("ocloc")) is not None:
        return partial(translate, ocloc, doubles=device.has_aspect_fp64)
    compiler = partial(_through_driver, device.name)
    with suppress(KernelError):
        compiler("k", "__kernel void k() {}", "")
        return compiler
    return None


def _through_driver(device: str, name: str, text: str, options: str) -> bytes:
    binary, log = _opencl.compile_object(device, text, options)
    module = module_in(binary)
    if module is None:
        why = "the OpenCL driver gives no SPIR-V" if binary else log
        raise KernelError(f"kernel `{name}` does not build:\n{why}")
    return module


def module_in(binary: bytes) -> bytes | None:
    """The SPIR-V in a driver's object file: all of it, or a section of a 64-bit ELF file."""
    sections = [binary]
    if binary.startswith(b"\x7fELF\x02\x01"):
        with suppress(struct.error, OverflowError):
            table, step, count = struct.unpack_from("<40xQ10xHH", binary)
            for number in range(count):
                start, size = struct.unpack_from("<24xQQ", binary, table + number * step)
                sections.append(binary[start : start + size])
    return next((section for section in sections if section[:4] in MAGIC), None)


def translate(compiler: str, name: str, text: str, options: str, *, doubles: bool) -> bytes:
    # The target decides only which features are allowed. These two are known to every ocloc,
    # even one that is older than the GPU.
    target = "pvc" if doubles else "tgllp"
    with tempfile.TemporaryDirectory(prefix="hetmem-") as folder:
        Path(folder, "kernel.cl").write_text(text, encoding="utf-8")
        command = [compiler, "compile", "-file", "kernel.cl", "-device", target, "-spv_only"]
        try:
            result = subprocess.run(
                [*command, "-options", options],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_SECONDS,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            if is_interrupt(error):
                raise
            raise KernelError(f"kernel `{name}` does not build: {error}") from None
        modules = list(Path(folder).glob("*.spv"))
        if result.returncode or not modules:
            log = (result.stdout + result.stderr).strip()
            raise KernelError(f"kernel `{name}` does not build:\n{log}")
        return modules[0].read_bytes()
