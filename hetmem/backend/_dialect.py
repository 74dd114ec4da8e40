"""The table that tells the kernel emitter how to spell one C-family language."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Dialect:
    language: str


OPENCL_C = Dialect(language="opencl-c")
CUDA_C = Dialect(language="cuda-c")
