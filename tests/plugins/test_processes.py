"""Forks and exits, with commands still queued."""

import os

import pytest

from tests.plugins.drivers import devices, run

SCRIPT = """
import os, sys, numpy as np, hetmem_{backend}
from hetmem.backend import Span
held = []
for device in hetmem_{backend}.hetmem_backend().discover():
    data, stream = np.zeros(1 << 25, "u1"), device.create_stream()
    blocks = [device.allocate(data.nbytes, kind, False) for kind in device.info.kinds]
    for block in blocks * 3:
        stream.copy(data.ctypes.data, Span(block), data.nbytes)
    held.append((device, data, stream, blocks, stream.fence()))
if (child := os.fork()) == 0:
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
for *_, fence in held:
    fence.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("backend", ["cpu", "multicore", "opencl", "sycl", "cuda"])
def test_a_child_forked_during_copies_exits_cleanly(backend):
    devices(backend)
    result = run(SCRIPT.format(backend=backend))
    assert (result.returncode, result.stdout, result.stderr) == (0, "7\n", "")
