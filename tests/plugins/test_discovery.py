"""What a plugin says when its driver is missing, broken or already started."""

import importlib.metadata
import os

import pytest

from hetmem.backend import expose_intel_runtime, opencl_loader_faults
from tests.plugins.drivers import devices, missing, run

DISCOVER = """
import hetmem_{0}
from hetmem.backend import AcceleratorNotFoundError
backend = hetmem_{0}.hetmem_backend()
try:
    print([device.info.driver for device in backend.discover()], backend.notes())
except AcceleratorNotFoundError as error:
    print("not found:", error)
"""


def discover(backend, before="", **variables):
    result = run(before + DISCOVER.format(backend), **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def runtime():
    if (library := expose_intel_runtime()) is None:
        missing("sycl", "intel-opencl-rt is not installed")
    return library


def test_describing_a_backend_imports_no_driver():
    result = run("""
        import sys, hetmem_cpu, hetmem_cuda, hetmem_opencl, hetmem_sycl
        plugins = (hetmem_cuda, hetmem_sycl, hetmem_opencl, hetmem_cpu)
        print([plugin.hetmem_backend().priority for plugin in plugins])
        print({"pyopencl", "dpctl", "cuda.bindings"} & set(sys.modules))
    """)
    assert result.stdout.splitlines() == ["[10, 10, 0, -10]", "set()"]


@pytest.mark.parametrize(
    ("backend", "module"), [("opencl", "pyopencl"), ("sycl", "dpctl"), ("cuda", "cuda.bindings")]
)
def test_a_missing_package_names_its_extra(backend, module):
    said = discover(backend, f"import sys; sys.modules[{module!r}] = None")
    assert said.startswith("not found")
    assert f'pip install ".[{backend}]"' in said


def test_cuda_with_no_gpu_gives_the_cause():
    pytest.importorskip("cuda.bindings")
    said = discover("cuda", CUDA_VISIBLE_DEVICES="")
    assert "libcuda" in said or "CUDA_VISIBLE_DEVICES" in said


def test_intels_runtime_is_found_beside_the_systems_drivers(runtime):
    devices("opencl")
    system = run("import pyopencl as cl\nfor p in cl.get_platforms(): print(p.name)")
    said = discover("opencl")
    assert said.count("Intel(R) OpenCL") == 1
    if "Portable Computing Language" in system.stdout:
        assert said.index("Intel(R) OpenCL") < said.index("Portable Computing Language")


def test_a_driver_registered_twice_is_listed_once(runtime, tmp_path):
    devices("opencl")
    (tmp_path / "intel.icd").write_text(runtime)
    assert discover("opencl", OCL_ICD_VENDORS=str(tmp_path)).count("Intel(R) OpenCL") == 1


def test_exposing_the_runtime_keeps_the_users_entries_and_adds_it_once(runtime, monkeypatch):
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libtheirs.so")
    expose_intel_runtime()
    expose_intel_runtime()
    assert os.environ["OCL_ICD_FILENAMES"].split(os.pathsep) == ["libtheirs.so", runtime]


def test_without_the_wheel_nothing_is_exposed(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "files", absent)
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    assert expose_intel_runtime() is None
    assert "OCL_ICD_FILENAMES" not in os.environ


@pytest.mark.parametrize(
    ("backend", "before"),
    [
        ("sycl", "import dpctl; dpctl.get_devices()"),
        ("opencl", "import pyopencl as cl\ntry: cl.get_platforms()\nexcept cl.Error: pass"),
    ],
)
def test_enumerating_before_hetmem_is_explained(runtime, tmp_path, backend, before):
    devices(backend)
    said = discover(backend, before, OCL_ICD_VENDORS=str(tmp_path))
    assert "before hetmem" in said
    assert f"OCL_ICD_FILENAMES={runtime}" in said


def test_a_loader_file_that_points_nowhere_is_named(tmp_path):
    devices("opencl")
    (tmp_path / "gone.icd").write_text("/nowhere/libgone.so\n")
    said = discover("opencl", OCL_ICD_VENDORS=str(tmp_path))
    assert f"{tmp_path / 'gone.icd'} points to /nowhere/libgone.so, which does not exist" in said


def test_every_sort_of_broken_loader_entry_is_described(tmp_path, monkeypatch):
    (tmp_path / "a.icd").write_text("")
    (tmp_path / "b.icd").write_text("libhetmem-no-such-driver.so")
    (tmp_path / "c.icd").mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("OCL_ICD_FILENAMES", str(tmp_path / "moved.so"))
    variable, empty, unloadable, unreadable = opencl_loader_faults()
    assert "OCL_ICD_FILENAMES" in variable
    assert "points to nothing" in empty
    assert "does not load" in unloadable
    assert "cannot be read" in unreadable
