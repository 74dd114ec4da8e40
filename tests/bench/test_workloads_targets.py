"""The target scripts run, and judge their figures rightly. No test holds a figure itself."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import hetmem as hm
from benchmarks.targets import functions, process, programs
from benchmarks.targets import placement as grid
from benchmarks.targets.__main__ import TARGETS, main
from benchmarks.targets.held_out import HELD_OUT
from benchmarks.targets.problems import PROBLEMS
from benchmarks.targets.sheet import Sheet
from hetmem._bench.results import Result


def targets(tmp_path, *arguments):
    file = tmp_path / "targets.json"
    status = main([*arguments, "--json", str(file), "--sizes", "256KiB", "--effort", "0.01"])
    return status, json.loads(file.read_text())["targets"]


@pytest.mark.parametrize(
    ("name", "selector"),
    [
        *[(name, "cpu:1") for name in ("roundtrip", "layouts", "limit", "flat", "footprint")],
        ("normals", "cpu:1"),
        pytest.param("textures", "cpu:1", marks=pytest.mark.long),
        *[(name, "cpu:0") for name in ("cpu_runtime", "launch")],
        *[
            pytest.param(name, "cpu:1", marks=pytest.mark.long)
            for name in ("ops", "vectorize", "pinned_arrays")
        ],
        *[
            pytest.param(name, "cpu:1", marks=pytest.mark.long)
            for name in TARGETS
            if "graph" in name
        ],
    ],
)
def test_a_target_gives_checked_figures(tmp_path, monkeypatch, name, selector):
    monkeypatch.setattr(programs, "COUNTS", (5, 20))
    monkeypatch.setattr(programs, "LAUNCHES", 10)
    monkeypatch.setattr(functions, "CALLS", 10)
    monkeypatch.setattr(process, "IMPORTS", 1)
    _, [sheet] = targets(tmp_path, name, "--accelerator", selector)
    assert sheet["error"] is None
    assert sheet["lines"] and any(entry["samples"] for entry in sheet["measurements"])
    assert all(line["target"] != "a right result" for line in sheet["lines"]), sheet["notes"]


@pytest.mark.parametrize("problem", [*PROBLEMS, *HELD_OUT], ids=lambda p: p.kernel.__name__)
def test_a_problem_s_numpy_rival_does_what_its_kernel_does(problem):
    extent, inputs, out = problem.pose(4096)
    expected = np.empty_like(out)
    hm.accelerator("cpu:0").queue.parallel_for(extent, problem.kernel, *inputs, expected)
    problem.numpy(*inputs, out)
    np.testing.assert_allclose(out, expected, 1e-5, 1e-9)


def test_the_next_target_runs_after_one_fails(tmp_path):
    selectors = "--accelerator", "absent", "--accelerator", "cpu:1"
    status, (failed, ran) = targets(tmp_path, "grid", *selectors, "--workloads", "write_only")
    assert status == 1 and "absent" in failed["error"]
    assert ran["error"] is None and len(ran["measurements"]) == 3 * 4


def cell(copy, auto):
    same = {"accelerator": "a", "workload": "w", "reuse": 1, "nbytes": 4096, "data": "pageable"}
    return [
        Result(**same, placement=name, status="ok" if seconds else "skipped", seconds=seconds)
        for name, seconds in {"copy": copy, "zero_copy": None, "auto": auto}.items()
    ]


@pytest.mark.parametrize(
    ("copy", "auto", "loss"),
    [
        (1.0, 1.25, 1.25),
        (10e-6, 29e-6, 1),
        (10e-6, 40e-6, 4),
        (1.0, None, math.inf),
        (None, 1, None),
    ],
)
def test_auto_s_loss_allows_for_ties_but_not_for_giving_up(copy, auto, loss):
    assert grid.loss(cell(copy, auto)) == pytest.approx(loss)


@pytest.mark.parametrize(
    ("losses", "passed"), [([1] * 9 + [1.4], True), ([1] * 9 + [1.6], False), ([1, 1.2], False)]
)
def test_the_grid_needs_most_cells_close_and_none_far(losses, passed):
    sheet = Sheet("grid")
    grid.summarise([cell(1.0, auto) for auto in losses], sheet)
    assert sheet.passed is passed


def test_the_docs_list_every_target():
    page = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    section = page.partition("\n## Targets")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == set(TARGETS)
