"""`anywhere` is each accelerator and, along with cpu:1, doubles that claim to be discrete GPUs."""

import gc

import numpy as np
import pytest

import hetmem as hm
from hetmem.testing._fixture import _choose
from tests.runtime import doubles


def pytest_generate_tests(metafunc):
    if "anywhere" in metafunc.fixturenames:
        names = _choose(metafunc.config.getoption("hetmem_accelerators"))
        names += list(doubles.DISCRETE) if "cpu:1" in names else []
        metafunc.parametrize("anywhere", names, indirect=True)


@pytest.fixture
def anywhere(request):
    acc = doubles.named(request.param)
    yield acc
    acc.memory_limit = None
    assert not getattr(acc._engine.device, "misuses", None)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """These tests collect garbage often, and need not walk over all that pytest has loaded."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["auto", "copy", "zero_copy", "stream"])
def placement(request):
    return request.param


@pytest.fixture
def placed(anywhere, placement):
    """`placed(extent, kernel, *args)` launches under each placement that can apply."""
    if placement == "zero_copy" and not anywhere.supports_cpu_shared_memory:
        pytest.skip("it shares no memory with the CPU")
    return Placed(anywhere, placement)


class Placed:
    def __init__(self, acc, placement):
        self.acc, self.placement, self.queue = acc, placement, hm.Queue(acc)

    def __call__(self, *args, **options):
        return self.queue.parallel_for(*args, placement=self.placement, **options)

    def array(self, values):
        """A copy of the values in memory that the placement can use."""
        pinned = self.placement == "zero_copy"
        array = hm.empty_like(values, on=self.acc) if pinned else np.empty_like(values)
        array[...] = values
        return array
