"""The accelerators here that are much like another, so that not every test need run on both."""

from functools import cache

import hetmem as hm


def _cpu_drivers():
    found = (acc for acc in hm.accelerators() if acc.backend == "opencl" and acc.type == "cpu")
    return {acc.id: acc.__hetmem__.device.info.driver for acc in found}


@cache
def with_another_s_compiler():
    """SYCL builds with the driver of Intel's OpenCL."""
    if not any(acc.backend == "sycl" and acc.type == "cpu" for acc in hm.accelerators()):
        return set()
    return {name for name, driver in _cpu_drivers().items() if driver.startswith("Intel")}


@cache
def with_another_s_plugin():
    """OpenCL's CPU drivers but the first. PoCL is among them, and is the slowest to compile."""
    return set(list(_cpu_drivers())[1:])


@cache
def beyond_one_driver():
    """All on the CPU but one reference, `multicore` and the first OpenCL driver."""
    kept = {"cpu:0", "multicore:0", *list(_cpu_drivers())[:1]}
    return {acc.id for acc in hm.accelerators() if not acc.type.endswith("gpu")} - kept
