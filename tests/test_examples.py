"""Every example checks itself against NumPy, on every accelerator and in checked mode."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import hetmem as hm

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = [path for path in sorted(FOLDER.glob("*.py")) if path.stem != "dpnp_fft"]
SMALLER = {"first_steps": {"size": 1 << 16}, "out_of_core": {"shape": (512, 64)}}


def run_example(path, acc):
    runpy.run_path(str(path))["main"](acc, **SMALLER.get(path.stem, {}))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_agrees_with_numpy(path, acc, capsys):
    run_example(path, acc)
    assert capsys.readouterr().out.startswith(acc.id)


def test_the_dpnp_example_agrees_with_numpy(acc):
    if not find_spec("dpnp"):
        pytest.skip("needs dpnp")
    hm.accelerator("sycl")
    run_example(FOLDER / "dpnp_fft.py", acc)


def on_the_reference(*arguments, **variables):
    ended = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        env=os.environ | {"HETMEM_ACCELERATOR": "cpu:1"} | variables,
        cwd=FOLDER.parent,
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.splitlines()


def test_an_example_runs_as_a_script():
    assert on_the_reference("examples/explicit_copies.py") == ["cpu:1: 42 in, 43 out"]


def test_checked_mode_reports_nothing_on_the_examples():
    script = (
        "import hetmem as hm\n"
        "from tests.test_examples import EXAMPLES, run_example\n"
        "for path in EXAMPLES: run_example(path, hm.accelerator())"
    )
    assert len(on_the_reference("-c", script, HETMEM_CHECK="1")) == len(EXAMPLES) >= 12
