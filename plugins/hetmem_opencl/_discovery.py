"""Listing OpenCL devices, best first, and saying why any are missing."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from hetmem.backend import (
    AcceleratorNotFoundError,
    DeviceError,
    expose_intel_runtime,
    opencl_loader_faults,
)
from hetmem_opencl._device import OpenCLDevice

_ORDER = ("discrete_gpu", "integrated_gpu", "cpu", "other")
_NO_DEVICE = (
    "No OpenCL driver offers a device. Install your GPU's driver, or one for the CPU: "
    'pip install intel-opencl-rt, pip install "pyopencl[pocl]", or apt install pocl-opencl-icd.'
)


def _driver_devices() -> list[Any]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found = []
    # A driver that is registered twice, or installed by both pip and the system, is listed twice.
    seen = set()
    for platform in platforms:
        try:
            devices = platform.get_devices()
        except cl.Error:
            continue
        found += [device for device in devices if (platform.name, device.name) not in seen]
        seen |= {(platform.name, device.name) for device in devices}
    return [device for device in found if device.available and device.compiler_available]


def _is_intel(device: Any) -> bool:
    return "Intel" in device.platform.name


def find_devices(notes: list[str]) -> list[OpenCLDevice]:
    """List the devices, and add advice to `notes`."""
    runtime = expose_intel_runtime()
    found = _driver_devices()
    notes += opencl_loader_faults()
    simulated = any(device.platform.name == "Oclgrind" for device in found)  # It hides all others.
    if (
        runtime
        and not simulated
        and not any(_is_intel(d) and d.type & cl.device_type.CPU for d in found)
    ):
        notes.append(
            "Intel's CPU runtime is installed, but OpenCL does not list it. That happens when the "
            "program enumerated OpenCL platforms before hetmem did. Call hetmem.accelerators() "
            f"first, or set OCL_ICD_FILENAMES={runtime}"
        )
    devices = []
    for device in found:
        try:
            devices.append(OpenCLDevice(device))
        except (cl.Error, DeviceError) as error:
            notes.append(f"{device.name} does not start ({error}). Reinstall its driver.")
    if not devices:
        raise AcceleratorNotFoundError(" ".join([*notes, _NO_DEVICE]))
    return sorted(devices, key=lambda d: (_ORDER.index(d.info.type), not _is_intel(d.device)))
