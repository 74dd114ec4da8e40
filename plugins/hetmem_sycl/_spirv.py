"""OpenCL C to SPIR-V, which is all that Level Zero takes, with Intel's `ocloc`."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path

from hetmem.backend import KernelError, is_interrupt

INSTALL = "Install Intel's ocloc (the package intel-ocloc, or on Debian intel-opencl-icd)"
_SECONDS = 300


def find_compiler() -> str | None:
    return shutil.which("ocloc")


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
