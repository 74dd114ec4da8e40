"""These tests run only under simulator.py. `gpus` names those of its GPUs that a test is for."""

from functools import cache

import pytest

import hetmem as hm
from tests.intel.simulator import GPU

collect_ignore_glob = [] if GPU else ["test_*.py"]


def pytest_collection_modifyitems(items):
    if GPU:
        marks = [item.get_closest_marker("gpus") for item in items]
        items[:] = [i for i, mark in zip(items, marks, strict=True) if not mark or GPU in mark.args]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpus(*names): the simulated GPUs that a test is for")


@cache
def _accelerator(route):
    """A route whose driver does not list the GPU is an error."""
    import dpctl

    hm.accelerator("sycl")
    with pytest.MonkeyPatch.context() as patch:
        if route == "sycl-opencl":
            from hetmem_sycl._discovery import find_devices

            patch.setattr(dpctl, "get_devices", lambda: [dpctl.SyclDevice("opencl:gpu")])
            acc = hm.Accelerator("sycl", 9, find_devices([])[0])
        else:
            # No kernel runs, so this stands in for the probe, which the hardware passes.
            patch.setattr("hetmem_opencl._memory.is_in_place", lambda address, repeat: True)
            acc = hm.accelerator(route)
    assert acc.type.endswith("gpu")
    assert ("level_zero" in acc._engine.info.driver) == (route == "sycl")
    return acc


@pytest.fixture(params=["sycl", "sycl-opencl", "opencl"])
def acc(request):
    return _accelerator(request.param)


@pytest.fixture
def level_zero():
    return _accelerator("sycl")


@pytest.fixture(autouse=True)
def _started():
    """Before any test can start the `opencl` backend with the real probe."""
    _accelerator("opencl")
