import pytest

import hetmem as hm
from tests.runtime import doubles


@pytest.fixture
def discrete():
    """The simulated discrete device, with a pool of its own and no calibration."""
    return doubles.wrap(hm.accelerator("cpu:1"))[0]


@pytest.fixture
def queue(discrete):
    return discrete.queue
