"""`anywhere` is each accelerator and, along with cpu:1, doubles that claim to be discrete GPUs."""

from tests.runtime.conftest import anywhere, pytest_generate_tests

__all__ = ["anywhere", "pytest_generate_tests"]
