"""Listing SYCL devices, best first, each with a way to build kernels for it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import dpctl

from hetmem.backend import AcceleratorNotFoundError, expose_intel_runtime, opencl_loader_faults
from hetmem_sycl import _spirv
from hetmem_sycl._device import SyclDevice

# For tests: it sends every device down the route that Level Zero needs.
_FORCE_SPIRV = "_HETMEM_SYCL_SPIRV"
_ORDER = ("discrete_gpu", "integrated_gpu", "cpu", "other")
Route = tuple[Any, _spirv.Compiler | None]


def choose_routes(
    devices: Sequence[Any],
    find_compiler: Callable[[Any], _spirv.Compiler | None],
    notes: list[str],
) -> list[Route]:
    """Pick one driver for each piece of hardware, with the SPIR-V compiler if it needs one.

    Level Zero comes first, since dpnp's arrays are there by default.
    """
    usable = [device for device in devices if device.has_aspect_usm_device_allocations]
    level_zero = [(d, find_compiler(d)) for d in usable if d.backend.name == "level_zero"]
    opencl = [device for device in usable if device.backend.name == "opencl"]
    for name in dict.fromkeys(device.name for device, compiler in level_zero if compiler is None):
        if any(device.name == name for device in opencl):
            outcome = "is used through SYCL's OpenCL backend, apart from dpnp's default device"
        else:
            outcome = "is left out"
        notes.append(
            f"{name} {outcome}, because Level Zero needs a SPIR-V compiler. {_spirv.INSTALL}."
        )
    routes: list[Route] = [route for route in level_zero if route[1] is not None]
    taken = {device.name for device, _ in routes}
    return routes + [(device, None) for device in opencl if device.name not in taken]


def _why_no_cpu(runtime: str | None) -> str:
    if runtime is None:
        return (
            "Intel's CPU runtime is not installed. "
            'In a clone of hetmem, run: pip install ".[sycl]"'
        )
    if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        return f"ONEAPI_DEVICE_SELECTOR={selector} may hide Intel's CPU runtime. Unset it."
    return (
        "Intel's CPU runtime is installed, but SYCL does not list it. That happens when the "
        "program enumerated SYCL devices before hetmem did. Call hetmem.accelerators() before "
        f"using dpctl or dpnp, or set OCL_ICD_FILENAMES={runtime}"
    )


def find_devices(notes: list[str]) -> list[SyclDevice]:
    """List the devices, and add advice to `notes`."""
    runtime = expose_intel_runtime()
    routes = choose_routes(dpctl.get_devices(), _spirv.find_compiler, notes)
    if os.environ.get(_FORCE_SPIRV):
        routes = [(device, _spirv.find_compiler(device)) for device, _ in routes]
        if not all(compiler for _, compiler in routes):
            raise AcceleratorNotFoundError(f"{_FORCE_SPIRV} is set. {_spirv.INSTALL}.")
    if not any(device.is_cpu for device, _ in routes):
        notes += [*opencl_loader_faults(), _why_no_cpu(runtime)]
    if not routes:
        raise AcceleratorNotFoundError(" ".join(["SYCL lists no usable device.", *notes]))
    if any(device.is_gpu for device, _ in routes):
        # A GPU's driver migrates shared memory by catching page faults. The CPU runtime would put
        # its own handler in front, and report the first of them as a crash.
        os.environ.setdefault("CL_DISABLE_STACK_TRACE", "1")
    devices = [SyclDevice(device, route) for device, route in routes]
    for info in (device.info for device in devices if not device.info.shares_host_memory):
        notes.append(
            f"{info.name} copies ordinary arrays, since its driver offers SYCL no way to use them "
            "in place. Arrays from hm.empty() are used in place."
            + " The opencl backend may take ordinary ones too: see `hetmem devices`."
            * (info.type == "integrated_gpu")
        )
    return sorted(devices, key=lambda device: _ORDER.index(device.info.type))
