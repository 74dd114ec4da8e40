"""With HETMEM_CHECK=1, a program's mistakes are reported with the user's line."""

import json
import re
from functools import cache
from pathlib import Path

import pytest

from tests.conformance.programs import conforming, python

PROGRAM = Path(__file__).with_name("mistakes.py")
EVERYWHERE = {
    "out_of_bounds": ("KernelError", "out of bounds"),
    "forgotten_refresh": ("AccessError", "refresh()"),
}
ON_THE_REFERENCE = {
    "missing_barrier": ("KernelError", "barrier"),
    "divergent_barrier": ("KernelError", "barrier"),
    "write_race": ("KernelError", "race"),
    "uninitialised_read": ("KernelError", "written"),
}


@cache
def reports(accelerator, check="1"):
    # A divergent barrier could hang a real device, so only the reference is given one.
    names = [
        *EVERYWHERE,
        *(ON_THE_REFERENCE if accelerator.startswith("cpu") else ()),
        "no_mistake",
    ]
    ended = python(PROGRAM, accelerator, *names, HETMEM_CHECK=check)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def check_report(accelerator, mistake):
    report = reports(accelerator)[mistake]
    error, words = (EVERYWHERE | ON_THE_REFERENCE)[mistake]
    lines = PROGRAM.read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {mistake}"))
    assert report is not None and report.startswith(error)
    assert words in report
    assert re.search(rf'{re.escape(str(PROGRAM))}(:|", line ){number}\b', report)


@pytest.mark.parametrize("mistake", EVERYWHERE)
def test_every_backend_reports(acc, mistake):
    check_report(acc.id, mistake)


@pytest.mark.parametrize("mistake", ON_THE_REFERENCE)
@pytest.mark.parametrize("reference", ["cpu:0", "cpu:1"])
def test_the_reference_reports(reference, mistake):
    check_report(reference, mistake)


def test_a_right_program_runs_after_the_reports(acc):
    assert reports(acc.id)["no_mistake"] is None


def test_without_the_variable_only_the_reference_checks_bounds():
    found = reports("cpu:1", check="0")
    assert "out of bounds" in found["out_of_bounds"]
    assert found["write_race"] is found["forgotten_refresh"] is None


def test_nothing_is_reported_of_the_conformance_programs():
    areas = ("allocation", "buffer", "accessor", "queue", "placement", "kernel")
    rules = [f"--rule={area}.*" for area in areas]
    assert "kernel.barriers" in conforming("cpu:1", *rules, HETMEM_CHECK="1")
