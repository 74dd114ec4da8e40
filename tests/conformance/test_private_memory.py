"""A wide launch of a kernel with all the private memory that is promised fits a CPU's stacks."""

import numpy as np
import pytest

import hetmem as hm

POCL = [a.id for a in hm.accelerators() if "Portable Computing" in a.__hetmem__.device.info.driver]


@hm.kernel
def sparse(i, places, out):
    words = hm.private(4096, np.int32)
    for k in range(len(places)):
        words[places[k] & 4095] = i
    total = 0
    for k in range(len(places)):
        total += words[places[k] & 4095]
    out[i] = total


@pytest.mark.parametrize("accelerator_id", POCL)
def test_the_default_group_fits_the_stack_of_a_pocl_thread(accelerator_id):
    out = np.zeros(1 << 16, "i4")
    hm.accelerator(accelerator_id).queue.parallel_for(out.size, sparse, np.arange(0, 4096, 32), out)
    assert (out == 128 * np.arange(out.size)).all()
