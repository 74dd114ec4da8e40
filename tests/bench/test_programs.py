"""The everyday loops, the solver and their targets give checked results, and judge them rightly."""

import time
from contextlib import ExitStack

import numpy as np
import pytest

import hetmem as hm
from benchmarks.targets import copies, placement, process, programs
from benchmarks.targets.sheet import MiB, Sheet
from hetmem._bench import timing
from hetmem._bench.case import Arena
from hetmem._bench.scenarios import cg, everyday
from hetmem._bench.scenarios.everyday import LOOPS
from hetmem._bench.timing import Rival
from tests.bench.test_workloads_targets import targets


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    for loop in LOOPS:
        monkeypatch.setitem(LOOPS, loop, (LOOPS[loop][0], 3))
    monkeypatch.setattr(cg, "SIDE", 4)
    monkeypatch.setattr(cg, "GROUP", 8)
    monkeypatch.setattr(placement, "TRIES", 1)
    monkeypatch.setattr(placement, "CALLS", 3)
    monkeypatch.setattr(process, "LOOP_SECONDS", 0.05)


@pytest.mark.parametrize("library", ["hetmem", "cupy"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_passes_its_check_only_by_running(loop, library):
    needs_cupy = library == "cupy" or loop == "cupy_arrays"
    if needs_cupy:
        pytest.importorskip("cupy")
    with ExitStack() as stack:
        acc = hm.accelerator("cuda" if needs_cupy else "cpu:1")
        rival = everyday.prepare(stack, Arena(acc), loop)(library)
        for _ in range(2):
            rival.poison()
            assert rival.check() is not None
            rival.run()
            assert rival.check() is None


def test_the_poisson_matrix_is_the_five_point_laplacian():
    system, dense = cg.poisson(3), np.zeros((9, 9))
    dense[np.repeat(range(9), np.diff(system.row_starts)), system.columns] = system.values
    line = 2 * np.eye(3) - np.eye(3, k=1) - np.eye(3, k=-1)
    np.testing.assert_array_equal(dense, np.kron(line, np.eye(3)) + np.kron(np.eye(3), line))
    assert system.residual(np.linalg.solve(dense, system.rhs)) < 1e-14


def test_a_solver_that_stops_early_is_wrong(monkeypatch):
    monkeypatch.setattr(cg, "MOST_STEPS", 3)
    rival = cg.prepare(ExitStack(), Arena(hm.accelerator("cpu:1")))("hetmem")
    rival.run()
    assert "residual" in rival.check()


@pytest.mark.parametrize("name", ["everyday", "cg", "learning", "interrupt"])
def test_a_target_gives_checked_figures(tmp_path, name):
    _, [sheet] = targets(tmp_path, name, "--accelerator", "cpu:1")
    assert sheet["error"] is None and sheet["lines"]
    assert all(line["target"] != "a right result" for line in sheet["lines"]), sheet["notes"]
    assert name == "interrupt" or any(entry["samples"] for entry in sheet["measurements"])


@pytest.mark.parametrize(
    ("changes", "passed"),
    [
        ({}, True),
        ({"exact_repeat": 9, "step_condition": 9}, True),
        ({"fill": 2.1, "row_view": 0.5}, False),
        ({"fill": 1.9, "row_view": 1.9}, False),
        ({"resident_table": 0.6}, False),
    ],
)
def test_everyday_loops_need_each_row_and_the_mean_close_to_cupy(changes, passed):
    ratios = dict.fromkeys(LOOPS, 1.3) | {"new_length_1MiB": 0.5, "resident_table": 0.5}
    sheet = Sheet("everyday")
    programs.judge_beside_cupy(ratios | changes, sheet)
    assert sheet.passed is passed


def test_the_round_trip_shows_the_pipeline_and_numba_where_they_win():
    times = {"auto": 2, "stream": 2, "cupy": 8, "torch_streams": 1, "numba": 0.5}
    sheet = Sheet("roundtrip")
    copies.judge(hm.accelerator("cpu:1"), sheet, MiB, times, through_opencl=False)
    figures = {line.label: line.figure for line in sheet.lines}
    assert figures["best peer / auto, 1 MiB"] == 0.5
    assert figures["Numba on the host / auto, 1 MiB"] == 0.25


def idle(**changes):
    parts = {"run": lambda: time.sleep(1e-5), "poison": lambda: None, "check": lambda: None}
    return Rival(**parts | changes)


def test_a_broken_rival_does_not_cost_the_others_their_figures():
    sheet = Sheet("contest")
    times = sheet.contest(
        "case", {"broken": lambda _: idle(run=lambda: 1 / 0), "sound": lambda _: idle()}, 0
    )
    assert times["broken"] is None and times["sound"] > 0
    assert not sheet.passed and "ZeroDivisionError" in sheet.notes[0]


def test_a_rival_that_spins_long_is_waited_for_before_the_next_turn(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "await_idle", lambda *_: order.append("wait"))
    rivals = {
        name: idle(check=lambda name=name: order.append(name), spins_long=name == "spinner")
        for name in ("spinner", "next")
    }
    timing.race(rivals, 0)
    assert order == ["spinner", "wait", "next"]
