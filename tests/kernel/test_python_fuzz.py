"""A random function gives the same result as a kernel and as a plain Python loop."""

import os
import warnings

import numpy as np
import pytest

import hetmem as hm
from tests.kernel import python_programs
from tests.kernel.python_programs import OUTSIDE, PARAMETERS, ROWS, Writer
from tests.kernel.random_programs import define

pytestmark = pytest.mark.one_compiler


def differs(acc, source, seed):
    """Why the kernel differs from the loop, if it does."""
    function = define(source, **OUTSIDE)
    expected, found = python_programs.arguments(seed), python_programs.arguments(seed)
    with np.errstate(all="ignore"):
        for i in range(ROWS):
            function(i, *expected)
    try:
        with warnings.catch_warnings(action="ignore", category=hm.KernelWarning):
            acc.queue.parallel_for(ROWS, hm.kernel(function), *found)
    except hm.KernelError as error:
        return f"{source}\n{error}"
    for name, ours, theirs in zip(PARAMETERS.split()[1:], found, expected, strict=True):
        if not np.array_equal(ours, theirs):
            return f"{source}\n{name}\n{ours}\nin Python:\n{theirs}"
    return None


def check(acc, seeds):
    for seed in seeds:
        problem = differs(acc, Writer(seed).source(), seed)
        assert problem is None, f"seed {seed}:\n{problem}"


def test_random_functions_mean_what_they_do_in_python(acc):
    start = 1000 * (sum(acc.id.encode()) % 50)  # so that each accelerator meets others
    check(acc, range(start, start + (40 if acc.backend == "cpu" else 10)))


@pytest.mark.long
@pytest.mark.timeout(0)
def test_thousands_of_random_functions(acc):
    start = int(os.environ.get("HETMEM_TEST_SEED", 0))
    check(acc, range(start, start + int(os.environ.get("HETMEM_TEST_KERNELS", 20_000))))
