"""Wrong results, short limits and races in a threaded backend break a rule that names the cause."""

import shutil
from pathlib import Path

import pytest

from hetmem.testing._rules import RULES
from hetmem.testing._runner import Runner
from tests.conformance.programs import install
from tests.conformance.threaded_backend import DEVICES, FAULTS, SWEEP

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    install(folder, "threaded", {"threaded": "tests.conformance.threaded_backend"})
    with Runner() as runner, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.syspath_prepend(Path(__file__).parents[2])

        def run(device, rule):
            outcome = runner.run(f"threaded:{list(DEVICES).index(device)}", RULES[rule])
            if rule.startswith("limit."):
                runner.close()  # An overrun may have damaged the worker's heap.
            return outcome

        yield run


def check_caught(run, name):
    fault = DEVICES[name]
    outcome = run(name, fault.rule)
    assert outcome.status == "failed"
    assert "expected: " in outcome.detail and "actual: " in outcome.detail
    assert [word for word in fault.words if word not in str(outcome)] == [], str(outcome)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_named(run, name):
    check_caught(run, name)


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_named_ten_times_of_ten(run, name):
    for _ in range(10):
        check_caught(run, name)


@pytest.mark.long
@pytest.mark.parametrize("name", SWEEP)
def test_any_one_function_atomic_or_limit_is_caught_and_named(run, name):
    check_caught(run, name)


@pytest.mark.long
def test_the_backend_conforms_without_a_fault(run):
    outcomes = [run("sound", rule) for rule in RULES]
    outcomes.append(run("sub-groups", "kernel.group-functions"))
    assert [str(outcome) for outcome in outcomes if outcome.status == "failed"] == []
