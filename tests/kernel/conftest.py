"""A test that is mostly compiling can meet one CPU compiler by default, and the rest as `long`."""

import pytest

import hetmem as hm


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("one_compiler") and hasattr(item, "callspec"):
            name = item.callspec.params.get("accelerator", "cpu:0")
            if name not in ("cpu:0", "opencl:0") and not hm.accelerator(name).type.endswith("gpu"):
                item.add_marker(pytest.mark.long)
