"""Listing CUDA devices, and saying why any are missing."""

from __future__ import annotations

import os

from cuda.bindings import driver as cu

from hetmem.backend import AcceleratorNotFoundError, is_interrupt
from hetmem_cuda import _compiler
from hetmem_cuda._device import CudaDevice, attribute, name_of
from hetmem_cuda._driver import Status, checked, explain

_FIRST_DRIVER = 12
# With both installed, cuda-bindings 12 loads the newer NVRTC.
_USE_CUDA_12 = 'In a clone of hetmem, run: pip uninstall nvidia-cuda-nvrtc; pip install ".[cuda12]"'


def _start_driver() -> int:
    """Start the driver, and return its CUDA version, as 13000 for 13.0."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        if is_interrupt(error):
            raise
        raise AcceleratorNotFoundError(
            "NVIDIA's driver library (libcuda) does not load. If this machine has an NVIDIA GPU, "
            "install its driver, and in a container pass the GPU through."
        ) from None
    if status == Status.CUDA_ERROR_NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "Check nvidia-smi."
        if visible is not None:
            fix = f"CUDA_VISIBLE_DEVICES is {visible!r}; correct or unset it."
        raise AcceleratorNotFoundError(f"NVIDIA's driver finds no GPU. {fix}")
    if status:
        raise AcceleratorNotFoundError(
            f"NVIDIA's driver does not start: {explain(status)}. Check nvidia-smi. If this process "
            "was forked from one that used CUDA, start it with `spawn` instead."
        )
    return int(checked(cu.cuDriverGetVersion()))


def find_devices(notes: list[str]) -> list[CudaDevice]:
    """List the devices in CUDA's own order, fastest first, and add advice to `notes`."""
    version = _start_driver()
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version // 1000 < _FIRST_DRIVER:
        raise AcceleratorNotFoundError(
            f"NVIDIA's driver runs {driver}, and this backend needs CUDA {_FIRST_DRIVER}. "
            "Update the driver, or use the opencl backend."
        )
    try:
        major, minor = _compiler.version()
    except (RuntimeError, OSError) as error:
        if is_interrupt(error):
            raise
        extra = "cuda12" if version // 1000 == _FIRST_DRIVER else "cuda"
        raise AcceleratorNotFoundError(
            f'NVRTC does not load. In a clone of hetmem, run: pip install ".[{extra}]"'
        ) from None
    if version // 1000 < major:
        raise AcceleratorNotFoundError(
            f"NVIDIA's driver runs {driver}, and NVRTC compiles for CUDA {major}. "
            f"Update the driver, or use CUDA 12's NVRTC. {_USE_CUDA_12}"
        )
    devices = []
    for ordinal in range(checked(cu.cuDeviceGetCount())):
        device = checked(cu.cuDeviceGet(ordinal))
        capability = 10 * attribute(device, "COMPUTE_CAPABILITY_MAJOR")
        capability += attribute(device, "COMPUTE_CAPABILITY_MINOR")
        if (target := _compiler.target_for(capability)) is None:
            fix = _USE_CUDA_12 if major > _FIRST_DRIVER else "Use the opencl backend for it."
            notes.append(f"{name_of(device)} (sm_{capability}) is too old for NVRTC {major}. {fix}")
        else:
            devices.append(CudaDevice(ordinal, target, f"{driver}, NVRTC {major}.{minor}"))
    if not devices:
        raise AcceleratorNotFoundError(" ".join(notes) or "NVIDIA's driver finds no GPU.")
    return devices
