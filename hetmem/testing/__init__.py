"""Testing on accelerators: a pytest plugin for users, and the conformance suite for backends.

`pytest_plugins = ["hetmem.testing"]` gives the fixture `accelerator`. Importing this module does
not import pytest.
"""

from __future__ import annotations

__all__ = ["conformance_tests"]

pytest_plugins = ["hetmem.testing._fixture"]


def conformance_tests(backend: str) -> type:
    """A pytest class that holds every accelerator of `backend` to every conformance rule.

    Give it a name that pytest collects: `TestConformance = conformance_tests("mine")`.
    `backend` may also be one accelerator's id. If it is not found, collection fails.
    """
    from hetmem.testing._suite import make_suite

    return make_suite(backend)
