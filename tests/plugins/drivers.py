"""Reaching a plugin's devices, here or in a fresh process."""

import importlib
import os
import subprocess
import sys
import textwrap
from functools import cache

import pytest

from hetmem.backend import AcceleratorNotFoundError, Span

SCALE = """
__kernel void scale(__global const float *x, __global float *y, float a) {
    y[get_global_id(0)] = a * x[get_global_id(0)] + 1;
}"""
SCALE_PARAMETERS = ("global", "global", "value")


def missing(backend, why):
    """Skip, unless this machine is expected to have the backend."""
    if backend in os.environ.get("HETMEM_EXPECT", "").split(","):
        pytest.fail(f"{backend} is expected here: {why}")
    pytest.skip(why)


@cache
def _discover(backend):
    try:
        return importlib.import_module(f"hetmem_{backend}").hetmem_backend().discover()
    except AcceleratorNotFoundError as error:
        return str(error)


def devices(backend):
    found = _discover(backend)
    if isinstance(found, str):
        missing(backend, found)
    return found


def shared(device, array):
    """The position of an array's first byte in a block that the device uses in place."""
    memory = device.share(array.ctypes.data, array.nbytes, array.flags.writeable)
    return Span(memory, array.ctypes.data - memory.address)


def run(script, *, prefix=(), **variables):
    """Run a script in a process that has not inherited Intel's runtime from this one."""
    environment = {k: v for k, v in os.environ.items() if k != "OCL_ICD_FILENAMES"}
    return subprocess.run(
        [
            *prefix,
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            textwrap.dedent(script),
        ],
        env={**environment, **variables},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
