"""Functions of whole arrays, as each GPU's own compiler and queue take them."""

import numpy as np
import pytest

import hetmem as hm
from hetmem import ops
from hetmem._api import pinned
from hetmem.ops import _counting, _selection


@hm.vectorize
def affine(x):
    return 2 * x + 1


@pytest.mark.gpus("xe")
@pytest.mark.skipif(not pinned.HOOKED, reason="no C compiler built the allocator")
def test_a_call_in_the_block_moves_nothing(acc):
    with hm.pinned_arrays(acc), hm.trace() as trace:
        y = affine(np.ones(1 << 22, "f4"), queue=acc.queue)
    assert not trace.transfers and y.flags.owndata


@pytest.mark.long
def test_the_kernels_of_ops_are_compiled_and_submitted(acc, monkeypatch):
    """No kernel runs, so the counts that they would find are given."""
    x, labels = np.ones(4096, "f4"), np.ones(4096, "i4")
    with hm.trace() as trace:
        for name in ("sum", "mean", "argmax", "cumsum"):
            for array, axis in ((labels, None), (x.reshape(16, -1), 0)):
                getattr(ops, name)(array, axis, queue=acc.queue)
        monkeypatch.setattr(_counting, "_bins_used", lambda call, x: 2)
        ops.bincount(labels, x, queue=acc.queue)
        count = _selection._Selection.__init__

        def counted(self, *args):
            count(self, *args)
            self.count = 5

        monkeypatch.setattr(_selection._Selection, "__init__", counted)
        ops.compress(labels, x, queue=acc.queue)
    assert {"totals", "offsets", "bins", "flags"} <= {each.argument for each in trace.decisions}
