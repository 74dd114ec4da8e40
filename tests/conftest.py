"""Every test that takes `acc` runs on each accelerator. On one with a twin, it is `long`."""

import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import hetmem as hm
from hetmem._locks import is_compiled
from tests import twins

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_cache = tempfile.TemporaryDirectory(prefix="hetmem-tests-", ignore_cleanup_errors=True)
os.environ.setdefault("HETMEM_CACHE_DIR", _cache.name)


def pytest_sessionstart():
    """An accelerator that HETMEM_EXPECT names must be there: its tests may not quietly vanish."""
    for selector in filter(None, os.environ.get("HETMEM_EXPECT", "").split(",")):
        try:
            hm.accelerator(selector)
        except hm.AcceleratorNotFoundError as error:
            pytest.exit(str(error), returncode=1)


def _is_repeat(item):
    """Tests of kernels meet each compiler, and the others each plugin."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    name = given.get("accelerator", given.get("anywhere"))
    if name is None:
        return False
    if item.get_closest_marker("one_compiler"):
        return name in twins.beyond_one_driver()
    if item.path.parent.name == "kernel":
        return name in twins.with_another_s_compiler()
    return name in twins.with_another_s_plugin()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("hetmem_accelerators"):
        for item in filter(_is_repeat, items):
            item.add_marker("long")
    # The slowest file goes first, or one worker would run it while the other has nothing to do.
    items.sort(key=lambda item: item.path.name != "test_backends.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("interpreted") and is_compiled():
        pytest.skip("it patches or traces the launch path, which is compiled here")


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture
def acc(accelerator):
    return accelerator
