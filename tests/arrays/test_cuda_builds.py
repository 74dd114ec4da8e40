"""NVRTC builds the kernels that functions of whole arrays and graphs would give a CUDA device."""

import numpy as np
import pytest

import hetmem as hm
from hetmem import ops
from hetmem.backend import CUDA_C, Program
from tests.graphs.kernels import three_kernels
from tests.runtime import doubles


class Built(Program):
    max_group_size = 1024

    def bind(self, groups, group, arguments):
        return None


class OnlyBuilds(doubles.Wrapper):
    """Its launches do nothing, so results are not checked here."""

    def __init__(self):
        claims = {"type": "discrete_gpu", "dialect": CUDA_C, **doubles._LIKE_CUDA}
        super().__init__(hm.accelerator("cpu:0")._engine.device, **claims)
        self.built = []

    def allocate(self, nbytes, kind, write_combined):
        memory = super().allocate(nbytes, kind, write_combined)
        memory.handle.data[:] = 0  # or a length that no kernel wrote could be huge
        return memory

    def compile(self, source, binary):
        from hetmem_cuda._compiler import build

        assert build(source, "sm_90").image.startswith(b"\x7fELF")
        self.built.append(source.text)
        return doubles._Program(self, Built())

    def create_stream(self):
        stream = super().create_stream()
        stream.launch = lambda bound: None
        return stream


@pytest.fixture
def gpu():
    pytest.importorskip("cuda.bindings.nvrtc")
    device = OnlyBuilds()
    acc = hm.Accelerator("cpu", next(doubles._numbers), device)
    acc._engine.calibrated = True
    return acc, device.built


@hm.vectorize
def polar(x, y):
    return np.hypot(x, y), np.arctan2(y, x)


X = np.zeros((512, 256), "f4")
CALLS = {
    "sum": lambda **on: ops.sum(X, **on),
    "columns": lambda **on: ops.mean(X, axis=0, **on),
    "argmax": lambda **on: ops.argmax(X, axis=1, **on),
    "dot": lambda **on: ops.dot(X[0], X[1].astype("c16"), **on),
    "cumsum": lambda **on: ops.cumsum(X, **on),
    "flatnonzero": lambda **on: ops.flatnonzero(X, **on),
    "bincount": lambda **on: ops.bincount(np.zeros(1 << 16, "i4"), **on),
    "vectorize": lambda **on: polar(X, X[0], **on),
}


@pytest.mark.parametrize("name", CALLS)
def test_functions_of_whole_arrays(gpu, name):
    acc, built = gpu
    CALLS[name](queue=acc.queue)
    assert built


def test_a_fused_and_streamed_graph(gpu):
    acc, built = gpu
    acc.memory_limit = X.nbytes // 2
    graph = hm.Graph(acc.queue)
    three_kernels(graph, X.ravel(), np.empty(X.size, "f4"))
    graph.run()
    assert "stream together" in graph.explain() and "fused" in graph.explain() and built
