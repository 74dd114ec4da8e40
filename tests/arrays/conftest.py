"""`anywhere` is each accelerator and, along with cpu:1, doubles that claim to be discrete GPUs."""

from tests.runtime.conftest import _quick_collections, anywhere, pytest_generate_tests

__all__ = ["_quick_collections", "anywhere", "pytest_generate_tests"]
