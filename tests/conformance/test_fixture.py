"""The fixture `accelerator` runs a user's test on each accelerator that is chosen."""

import re

import pytest

from tests.conformance.programs import python

TESTS = """
import pytest

pytest_plugins = ["hetmem.testing"]

def test_each(accelerator, request):
    assert request.node.name == f"test_each[{accelerator.id}]"

@pytest.mark.parametrize("accelerator", ["cpu:1"], indirect=True)
def test_one(accelerator):
    assert accelerator.id == "cpu:1"
"""


def run(folder, *options, chosen=""):
    (folder / "test_user.py").write_text(TESTS)
    variables = {"HETMEM_DISABLE": "cuda,multicore,opencl,sycl", "HETMEM_TEST_ACCELERATORS": chosen}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    return python("-m", "pytest", "-v", "-p", "hetmem.testing", *options, cwd=folder, **variables)


@pytest.mark.parametrize(
    ("options", "chosen", "expected"),
    [
        ([], "", ["cpu:0", "cpu:1"]),
        ([], "cpu:1, cpu", ["cpu:1", "cpu:0"]),
        (["--hetmem-accelerators=cpu:0"], "cpu:1", ["cpu:0"]),
    ],
)
def test_the_list_is_narrowed_by_option_or_variable(tmp_path, options, chosen, expected):
    ended = run(tmp_path, *options, chosen=chosen)
    assert ended.returncode == 0, ended.stdout
    assert re.findall(r"test_each\[(.*)\] PASSED", ended.stdout) == expected
    assert "test_one[cpu:1] PASSED" in ended.stdout


def test_a_missing_accelerator_is_an_error_and_not_a_skip(tmp_path):
    ended = run(tmp_path, chosen="nonesuch")
    assert ended.returncode != 0 and "AcceleratorNotFoundError" in ended.stdout
