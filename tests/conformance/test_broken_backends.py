"""The suite catches planted faults, names the rule, and survives a backend that does not."""

import json
import textwrap
from pathlib import Path

import pytest

from hetmem.testing._rules import RULES
from hetmem.testing._runner import Runner
from tests.conformance.broken_backend import (
    DEVICES,
    FAULTS,
    Crash,
    Hang,
    IgnoredCopyOffset,
    Sound,
    SoundC,
)
from tests.conformance.programs import hetmem, install, python


def id_of(device):
    return f"broken:{DEVICES.index(device)}"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    install(folder, "broken", {"broken": "tests.conformance.broken_backend"})
    return [folder, Path(__file__).parents[2]]


@pytest.fixture(scope="module")
def runner(path):
    with Runner() as runner:
        with pytest.MonkeyPatch.context() as patch:
            for folder in path:
                patch.syspath_prepend(folder)
            names = runner.accelerators("broken")
        assert names == {id_of(device): device.__name__ for device in DEVICES}
        yield runner


@pytest.mark.parametrize(
    "device", [d for d in FAULTS if d in DEVICES], ids=lambda device: device.__name__
)
def test_a_fault_breaks_its_rule(runner, device):
    rule = RULES[FAULTS[device]]
    control = runner.run(id_of(SoundC if issubclass(device, SoundC) else Sound), rule)
    assert control.status == "passed", str(control)
    outcome = runner.run(id_of(device), rule)
    assert outcome.status == "failed"
    assert "expected: " in outcome.detail and "actual: " in outcome.detail
    assert "the backend's process" not in outcome.detail


def test_the_command_names_the_rule_with_expected_and_actual(path):
    ended = hetmem("conform", id_of(IgnoredCopyOffset), "--rule", "copy.[lo]*", path=path)
    assert ended.returncode == 1
    words = " ".join(ended.stdout.split())
    assert f"FAILED copy.offset {RULES['copy.offset'].statement}" in words
    assert "expected: [" in words and "actual: [" in words
    assert "1 passed, 1 failed" in words


def test_a_crash_fails_its_rule_and_the_next_rule_still_runs(path):
    rules = ["--rule", "copy.length", "--rule", "import.unknown"]
    ended = hetmem("conform", id_of(Crash), *rules, "--json", path=path)
    report = json.loads(ended.stdout)
    crashed, after = report["accelerators"][0]["rules"]
    assert (ended.returncode, report["version"], report["passed"]) == (1, 1, False)
    assert "a crash, with exit status 7" in crashed["detail"]
    assert after["status"] == "passed"


def test_hangs_are_located_and_end_the_run(path):
    ended = hetmem("conform", id_of(Hang), "--timeout", "1", "--json", path=path)
    rules = json.loads(ended.stdout)["accelerators"][0]["rules"]
    failed = [rule for rule in rules if rule["status"] == "failed"]
    assert ended.returncode == 1 and len(failed) == 2
    assert "a hang of 1 s" in failed[0]["detail"]
    assert any("broken_backend.py" in rule["detail"] for rule in failed)
    assert rules[-1]["detail"].startswith("not run")


def test_a_crash_in_discovery_is_reported(tmp_path):
    (tmp_path / "fatal.py").write_text("import os; os._exit(9)")
    install(tmp_path, "fatal", {"fatal": "fatal"})
    ended = hetmem("conform", "fatal", path=[tmp_path])
    assert ended.returncode == 2 and "exit status 9" in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nonesuch"], "nonesuch"),
        (["cpu:9"], "cpu:9"),
        (["cpu", "--rule", "nonesuch"], "copy.offset"),
        (["cpu", "--timeout", "-1"], "seconds"),
    ],
)
def test_bad_arguments_are_explained(arguments, words):
    ended = hetmem("conform", *arguments, HETMEM_DISABLE="cuda,multicore,opencl,sycl")
    assert ended.returncode == 2
    assert words in ended.stderr and "Traceback" not in ended.stderr


def test_the_command_needs_no_pytest(tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('pytest is not installed')")
    ended = hetmem("conform", "cpu:1", "--rule", "queue.copy", path=[tmp_path])
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_an_author_names_a_backend_and_gets_every_rule(path, tmp_path):
    source = f"""
        from hetmem.testing import conformance_tests
        TestMine = conformance_tests({id_of(IgnoredCopyOffset)!r})
    """
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(source))
    chosen = "copy.offset or copy.length"
    ended = python(
        "-m", "pytest", "-k", chosen, path=path, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert f"1 failed, 1 passed, {len(RULES) - 2} deselected" in ended.stdout
    assert RULES["copy.offset"].statement in ended.stdout
