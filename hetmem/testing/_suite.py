"""The conformance rules as pytest tests."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from hetmem.testing._rules import RULES
from hetmem.testing._runner import Runner


def make_suite(backend: str) -> type:
    class Conformance:
        def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
            with Runner() as runner:
                metafunc.parametrize("accelerator_id", list(runner.accelerators(backend)))
            metafunc.parametrize("rule", list(RULES))

        @pytest.fixture(scope="class")
        @staticmethod
        def runner() -> Iterator[Runner]:
            with Runner() as runner:
                yield runner

        def test_rule(self, runner: Runner, accelerator_id: str, rule: str) -> None:
            outcome = runner.run(accelerator_id, RULES[rule])
            if outcome.status == "skipped":
                pytest.skip(outcome.detail)
            if outcome.status == "failed":
                pytest.fail(str(outcome), pytrace=False)

    return Conformance
