"""The pytest fixture that runs a test once on each accelerator."""

from __future__ import annotations

import os

import pytest

import hetmem as hm

_CHOSEN = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("hetmem").addoption(
        "--hetmem-accelerators",
        metavar="LIST",
        default=os.environ.get("HETMEM_TEST_ACCELERATORS", ""),
        help="accelerators or whole backends for the `accelerator` fixture, as in cpu:1,opencl "
        "(default: HETMEM_TEST_ACCELERATORS, else all)",
    )


def _choose(selectors: str) -> list[str]:
    from hetmem._api.discovery import select

    return [found.id for found in select(selectors, whole_backends=True)]


def _names_its_own(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "accelerator" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "accelerator" not in metafunc.fixturenames or _names_its_own(metafunc):
        return
    config = metafunc.config
    if _CHOSEN not in config.stash:
        config.stash[_CHOSEN] = _choose(config.getoption("hetmem_accelerators"))
    metafunc.parametrize("accelerator", config.stash[_CHOSEN], indirect=True)


@pytest.fixture
def accelerator(request: pytest.FixtureRequest) -> hm.Accelerator:
    """Each hetmem accelerator in turn. Narrow the list with --hetmem-accelerators."""
    return hm.accelerator(request.param)
