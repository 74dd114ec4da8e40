"""NumPy's own arrays, made in memory that each GPU reaches."""

import numpy as np
import pytest

import hetmem as hm
from hetmem._api import pinned
from tests.intel.work import affine, traced

pytestmark = pytest.mark.skipif(not pinned.HOOKED, reason="no C compiler built the allocator")


@pytest.mark.gpus("xe")
@pytest.mark.parametrize("count", [1 << 14, 1 << 22])
def test_a_round_trip_in_the_block_moves_nothing(acc, count):
    with hm.pinned_arrays(acc):
        x = np.ones(count, "f4")
        y = np.empty_like(x)
        trace = traced(acc, affine, x, y)
    assert (trace.bytes_to_device, trace.bytes_to_host) == (0, 0)
    assert acc._engine.reachable(y.ctypes.data, y.ctypes.data + y.nbytes)


@pytest.mark.gpus("arc", "max")
def test_a_gpu_that_cannot_pin_ordinary_memory_lends_its_own(level_zero):
    with hm.pinned_arrays(level_zero):
        x, y = np.ones(1 << 20, "f4"), np.zeros(1 << 20, "f4")
    assert not traced(level_zero, affine, x, y, placement="zero_copy").transfers
