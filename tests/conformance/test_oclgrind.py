"""The code that hetmem emits has no race and no stray access under the Oclgrind simulator."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conformance.programs import python

pytestmark = pytest.mark.skipif(
    not (shutil.which("oclgrind") and find_spec("pyopencl")), reason="needs Oclgrind and PyOpenCL"
)

# The simulator lacks some of the instructions that its optimiser introduces.
OPTIONS = ["--data-races", "--uniform-writes", "--build-options", "-cl-opt-disable"]
START = """
import hetmem as hm
from hetmem._api.discovery import find
(acc,) = (a for a in find("opencl").accelerators if "Oclgrind" in a.name)
"""
KERNEL_RULES = """
from hetmem.testing._rules import RULES
from hetmem.testing._subject import Subject
subject = Subject(acc)
for name, rule in RULES.items():
    chosen = name.startswith(("kernel.", "placement.layouts", "reduction.axes"))
    if chosen and name != "kernel.failure":
        rule.check(subject)

import numpy as np
from hetmem.testing import _kernels
x, y = np.ones((2, 33, 20), "f4")
for placement in ("copy", "stream"):
    acc.queue.parallel_for(x.shape, _kernels.smooth, x, x[0, :3].copy(), y, placement=placement)
acc.queue.parallel_for(20, _kernels.slow_affine, x[0], y[0], 3, placement="copy")
assert (y == 3).all()
"""
WORKLOADS = """
import numpy as np
from hetmem._bench.case import Arena, Case
from hetmem._bench.workloads import WORKLOADS
for workload in WORKLOADS.values():
    with Case(Arena(acc), workload.pose(np.linspace(0, 1, 1024, dtype="f4"))) as case:
        case.reset()
        case.run("copy")
"""


def simulate(code, folder):
    """Oclgrind exits with 0 whatever it finds, so its log is the verdict."""
    log = folder / "oclgrind.log"
    ended = python(
        "-c",
        START + code,
        launcher=["oclgrind", *OPTIONS, "--log", str(log)],
        path=[Path(__file__).parents[2]],
        HETMEM_CACHE_DIR=str(folder),
        HETMEM_CHECK="0",
    )
    assert ended.returncode == 0, ended.stderr
    return log.read_text()


def test_the_conformance_kernels_are_clean(tmp_path):
    assert simulate(KERNEL_RULES, tmp_path) == ""


def test_a_planted_race_is_logged(tmp_path):
    code = "from tests.conformance.mistakes import missing_barrier; missing_barrier(acc.queue)"
    assert "data race" in simulate(code, tmp_path)


def test_the_workloads_are_clean(tmp_path):
    assert simulate(WORKLOADS, tmp_path) == ""


FAULTS = """
import numpy as np, pytest
from tests.runtime import test_bounds as bounds
x, where, y = np.ones(64, "f4"), np.arange(64) * 99 - 3000, np.ones(64, "f4")
for placement in ("copy", "stream"):
    for kernel in (bounds.gather, bounds.scatter):
        with pytest.raises(hm.KernelError):
            acc.queue.parallel_for(64, kernel, x, where, y, placement=placement)
for last, line in (((0, 5), "while x"), ((1, 0), "while y")):
    bounds.test_an_item_that_faults_leaves_its_loops_and_reaches_its_barriers(acc, last, line)
bounds.test_checks_that_are_hoisted_out_of_a_loop_still_hold(acc, [0, 2, 2**62], "values")
"""


def test_a_kernel_with_bad_subscripts_touches_nothing_outside_its_arrays(tmp_path):
    assert simulate(FAULTS, tmp_path) == ""


REDUCTIONS = """
from tests.kernel.reducing import Case
from tests.runtime.doubles import wrap
for kind in ("discrete_gpu", "cpu"):
    queue = wrap(acc, type=kind)[0].queue
    for seed in range(%d):
        Case(seed, most_items=2400).check(queue, "copy")
"""


@pytest.mark.parametrize("count", [3, pytest.param(40, marks=pytest.mark.long)])
def test_reductions_are_clean(count, tmp_path):
    assert simulate(REDUCTIONS % count, tmp_path) == ""
