"""Our backends and the example pass the suite that any author runs."""

import shutil
import tomllib

import pytest

import hetmem as hm
from hetmem.testing import conformance_tests
from tests import twins
from tests.conformance.programs import EXAMPLE, conforming, hetmem, install

# A backend that is expected and missing fails the whole run, in conftest.py.
FOUND = {acc.backend for acc in hm.accelerators()}

# These rules test a compiler, and take a third of a suite's time. Each compiler meets them once,
# and so does the interpreter that the two references share.
COMPILER_RULES = ("math.", "contention.", "limit.private-memory", "kernel.random", "reduction.")
TWINS = {"cpu:0"} | twins.with_another_s_compiler()


@pytest.fixture(autouse=True)
def once_for_each_compiler(request):
    given = request.node.callspec.params if request.cls else {}
    if given.get("accelerator_id") in TWINS and given["rule"].startswith(COMPILER_RULES):
        pytest.skip("another accelerator with this compiler runs it")


TestReference = conformance_tests("cpu")
if "multicore" in FOUND:
    TestMulticore = conformance_tests("multicore")
if "opencl" in FOUND:
    TestOpenCL = conformance_tests("opencl")
if "sycl" in FOUND:
    TestSycl = conformance_tests("sycl")
if "cuda" in FOUND:
    TestCuda = conformance_tests("cuda")


@pytest.mark.skipif("sycl" not in FOUND or not shutil.which("ocloc"), reason="needs SYCL and ocloc")
@pytest.mark.parametrize(
    "rules",
    # The route changes only how a kernel is built, so by default a few sorts of kernel will do.
    [
        "compile.* launch.group kernel.atomics kernel.native math.float32",
        pytest.param("*", marks=pytest.mark.long),
    ],
    ids=["some", "all"],
)
def test_sycl_conforms_through_the_route_that_level_zero_needs(rules):
    held = conforming("sycl", *(f"--rule={each}" for each in rules.split()), _HETMEM_SYCL_SPIRV="1")
    assert {"launch.group", "kernel.atomics", "math.float32"} <= held


@pytest.fixture
def example(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(tmp_path, "hetmem_c", project["entry-points"]["hetmem"])
    return {"path": [tmp_path, EXAMPLE], "HETMEM_DISABLE": "cuda,opencl,sycl"}


def test_the_example_conforms(example):
    assert {"zero-copy.shared", "kernel.barriers"} <= conforming("c", **example)


def test_the_example_is_listed_and_compared(example):
    assert "c:0" in hetmem("devices", "--json", **example).stdout
    compared = hetmem("compare", "--accelerator", "c", "--size", "64KiB", "--json", **example)
    assert compared.returncode == 0, compared.stderr
    assert "c:0" in compared.stdout


def test_the_example_is_under_200_lines():
    assert len((EXAMPLE / "hetmem_c.py").read_text().splitlines()) < 200
