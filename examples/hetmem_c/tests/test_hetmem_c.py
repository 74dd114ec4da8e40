"""The backend conforms, and does what only it can get wrong."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hetmem as hm


def hetmem(*arguments, **variables):
    command = [sys.executable, "-m", "hetmem", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_it_passes_the_conformance_suite():
    done = hetmem("conform", "c")
    assert done.returncode == 0, done.stdout + done.stderr


def test_with_no_compiler_it_says_what_to_install(tmp_path):
    assert "Install gcc or clang" in hetmem("doctor", PATH=str(tmp_path)).stdout


@hm.kernel
def reverse_each_group(i, x):
    shared = hm.local(8, np.int32)
    shared[hm.local_id()] = x[i]
    hm.barrier()
    x[i] = shared[7 - hm.local_id()]


def test_the_items_of_a_group_meet_at_a_barrier():
    x = np.arange(32, dtype=np.int32)
    hm.accelerator("c").queue.parallel_for(32, reverse_each_group, x, group=8)
    np.testing.assert_array_equal(x, np.arange(32).reshape(4, 8)[:, ::-1].ravel())


def test_a_build_that_fails_gives_the_compiler_s_message(monkeypatch):
    @hm.kernel
    def never_built(i, x):
        x[i] = 1

    monkeypatch.setattr("hetmem_c.FLAGS", ["--no-such-option"])
    with pytest.raises(hm.KernelError, match="no-such-option"):
        hm.accelerator("c").queue.parallel_for(1, never_built, np.zeros(1))
