"""The regression gate: its verdicts under simulated noise, and on builds with planted faults."""

import random
import shutil
from pathlib import Path
from statistics import median

import pytest

import hetmem as hm
from benchmarks.gate import verdict
from benchmarks.gate.__main__ import conclude, main
from benchmarks.gate.trials import Figure, Side, settle
from benchmarks.harness.table import Scenario

PLANT = """
import time as _time
from hetmem import Queue, accelerator
_parallel_for = Queue.parallel_for

def _planted(self, extent, kernel, x, y, placement):
    if placement == "copy":
        self.copy(x, accelerator("cpu:0").allocate(x.shape, x.dtype)).wait()
    if placement == "stream":
        _time.sleep(0.05)
    event = _parallel_for(self, extent, kernel, x, y, placement=placement)
    if placement == "zero_copy":
        y[3] = 0
    return event

Queue.parallel_for = _planted
"""


def simulate(slowdown, rng):
    """A third of turns are delayed up to fivefold, and each process has a bias of its own."""

    def turn():
        return rng.lognormvariate(0, 0.05) * (rng.uniform(1, 5) if rng.random() < 1 / 3 else 1)

    ratios = []
    while verdict.judge(ratios) == "open":
        bias, pairs = rng.lognormvariate(0, 0.07), []
        while not verdict.enough(pairs):
            pairs.append(slowdown * bias * turn() / turn())
        ratios.append(median(pairs))
    return verdict.judge(ratios)


def test_noise_alone_is_never_a_slowdown():
    rng = random.Random(1)
    assert "slower" not in {simulate(1, rng) for _ in range(3000)}


def test_a_slowdown_of_30_percent_shows_through_noise():
    rng = random.Random(2)
    assert [simulate(1.3, rng) for _ in range(300)].count("slower") > 285


def test_votes_that_never_settle_end_as_too_noisy():
    assert verdict.judge([1.5, 1.5, 1.0] * 6) == "noisy"


def test_auto_may_move_what_any_placement_did_and_no_more():
    base = {"copy": 100, "zero_copy": 0, "auto": 0}
    assert not verdict.moves_more("auto", base, 100)
    assert verdict.moves_more("auto", base, 101)
    assert verdict.moves_more("zero_copy", base, 1)


class Placement(Scenario):
    scenario = "placement"
    traced = True


def figures(*names):
    cell = {"size": 16 << 10, "workload": "touch_once", "data": "pageable"}
    scenario = Placement()
    return [Figure(name, scenario, "cpu:0", cell, name) for name in names]


def test_planted_faults_are_flagged(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(verdict, "_CONVICTED", 2)  # Fewer processes to start.
    package = Path(hm.__file__).parent
    with (shutil.copytree(package, tmp_path / "hetmem") / "__init__.py").open("a") as file:
        file.write(PLANT)
    found = figures("copy", "zero_copy", "stream")
    base, head = Side(package.parent, tmp_path / "old"), Side(tmp_path, tmp_path / "new")
    settle(found, base, head, verdict.THRESHOLD, lambda _: None)
    assert conclude(found) == 1
    copy, zero_copy, stream, total = capsys.readouterr().out.splitlines()
    assert "moves 49,152 bytes, up from 32,768" in copy
    assert "wrong: element 3" in zero_copy
    assert stream.startswith("SLOWER")
    assert total == "3 of 3 figures got worse."


def test_a_build_that_is_not_the_one_imported_is_refused(tmp_path):
    side = Side(tmp_path, tmp_path)
    with pytest.raises(ValueError, match="not the build"):
        settle(figures("copy"), side, side, verdict.THRESHOLD, lambda _: None)


def test_the_gate_passes_only_if_it_compared_something():
    (figure,) = figures("copy")
    figure.timing = "same"
    assert conclude([figure]) == 0
    figure.absent = "skipped at the base"
    assert conclude([figure]) == 2


def test_an_unknown_commit_is_an_error(capsys):
    assert main(["no-such-commit"]) == 2
    assert "gate: " in capsys.readouterr().err
