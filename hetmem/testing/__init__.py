"""Testing on accelerators: a pytest plugin for users, and the conformance suite for backends.

`pytest_plugins = ["hetmem.testing"]` gives the fixture `accelerator`. Importing this module does
not import pytest.
"""

pytest_plugins = ["hetmem.testing._fixture"]
