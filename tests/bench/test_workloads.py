"""Each workload agrees with NumPy, and its check notices when it does not."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.case import DATA, PLACEMENTS, Arena, Case
from hetmem._bench.cells import Forecast, Series
from hetmem._bench.formulas import in_numpy
from hetmem._bench.scenarios.peers import PEERS, round_trip
from hetmem._bench.timing import Timing
from hetmem._bench.workloads import GRAIN, WORKLOADS
from hetmem.bench import Workload

VALUES = arrays.seeded(5 * GRAIN)
DISTINCT = [name for name in WORKLOADS if name not in ("passes_2", "passes_4", "passes_16")]


def pose(name, values=VALUES):
    return WORKLOADS[name].pose(values)


def cell(selector, name, data="pageable", **changes):
    series = Series(Arena(hm.accelerator(selector)), replace(WORKLOADS[name], **changes), data)
    return {result.placement: result for result in series.measure(VALUES.nbytes, 0)}


def outcome(case, placement):
    case.poison()
    case.run(placement)
    return case.check()


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("data", DATA)
def test_every_placement_matches_numpy_on_the_reference(name, data):
    with Case(Arena(hm.accelerator("cpu:0")), pose(name), data) as case:
        assert [outcome(case, placement) for placement in PLACEMENTS] == [None] * 4


@pytest.mark.parametrize("name", [n for n in DISTINCT if n not in ("passes_1", "passes_32")])
def test_workloads_match_numpy_on_every_accelerator(acc, name):
    with Case(Arena(acc), pose(name)) as case:
        assert outcome(case, "copy") is None


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("data", ["pageable", "resident"])
def test_an_earlier_result_cannot_pass_the_check(name, data):
    with Case(Arena(hm.accelerator("cpu:1")), pose(name), data) as case:
        assert outcome(case, "copy") is None
        case.poison()
        assert case.check() is not None


@pytest.mark.parametrize("name", [name for name in DISTINCT if name not in ("write_only",)])
def test_the_tolerance_does_not_hide_a_lost_part_of_the_input(name):
    damaged = VALUES.copy()
    damaged[GRAIN // 4 : GRAIN] = 0
    right = pose(name)
    assert arrays.difference(pose(name, damaged).expected, right.expected, right.tolerance)


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize(
    "odd", [[np.nan, np.inf, -np.inf, -1e20, 0], [7.0] * 1024, [np.nan] * 1024]
)
def test_awkward_values_are_not_taken_for_wrong_results(name, odd):
    values = VALUES[:1024].copy()
    values[: len(odd)] = odd
    with Case(Arena(hm.accelerator("cpu:0")), pose(name, values)) as case:
        assert outcome(case, "auto") is None


def test_sweeps_worked_out_in_blocks_equal_those_on_the_whole_grid():
    problem = pose("solver", arrays.seeded(4 << 20))
    state = source = problem.inputs[0]
    for _ in range(6):
        p = np.pad(state, 1, "edge")
        state = 0.25 * ((p[:-2, 1:-1] + p[2:, 1:-1]) + (p[1:-1, :-2] + p[1:-1, 2:]) + source)
    np.testing.assert_array_equal(problem.expected, state)


def test_seeded_data_is_the_same_at_any_length():
    long = arrays.seeded(16 << 20)
    np.testing.assert_array_equal(long[: VALUES.size], VALUES)
    assert len(np.unique(long[:: 1 << 18])) == 16


def test_a_difference_is_found_in_any_block():
    right = arrays.seeded(16 << 20)
    wrong = right.copy()
    wrong[-1] = np.nan
    assert arrays.difference(right.copy(), right) is None
    assert f"element {right.size - 1} is nan" in arrays.difference(wrong, right, 1e9)


def test_a_placement_that_cannot_run_is_skipped_with_its_reason():
    results = cell("cpu:1", "touch_once")
    assert (results["zero_copy"].status, results["zero_copy"].seconds) == ("skipped", None)
    assert results["zero_copy"].reason
    assert results["copy"].bytes_to_device == results["copy"].bytes_to_host == VALUES.nbytes
    assert {decision.argument for decision in results["auto"].decisions} == {"x", "y"}


def test_resident_data_is_back_on_the_device_before_every_run():
    results = cell("cpu:0", "touch_once", "resident")
    assert (results["copy"].bytes_to_device, results["copy"].bytes_to_host) == (0, 0)
    assert results["zero_copy"].bytes_to_host == VALUES.nbytes


def test_a_wrong_result_has_no_time():
    problem = pose("touch_once")
    results = cell(
        "cpu:0", "touch_once", pose=lambda _: replace(problem, expected=problem.expected + 1)
    )
    assert {(result.status, result.seconds) for result in results.values()} == {("wrong", None)}


def test_a_forecast_skips_only_what_is_both_slow_and_far_behind():
    times = {"copy": 0.001, "zero_copy": 0.1, "stream": 0.002, "auto": 0.001}
    forecast = Forecast()
    forecast.learn(VALUES.nbytes, {name: Timing(samples=[time]) for name, time in times.items()})
    assert not forecast.hopeless(VALUES.nbytes, loser=0.15, winner=1)
    assert set(forecast.hopeless(100 * VALUES.nbytes, loser=0.15, winner=1)) == {"zero_copy"}
    assert set(forecast.hopeless(2000 * VALUES.nbytes, loser=0.15, winner=1)) == set(PLACEMENTS)


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_is_right_or_says_why_it_cannot_run(acc, name):
    try:
        rival = round_trip(ExitStack(), Arena(acc), VALUES.nbytes)(name)
    except hm.UnsupportedError as error:
        assert name != "numpy" and (name, acc.backend) != ("pyopencl", "opencl")
        assert "cannot be imported" in str(error) or "does not list" in str(error)
        return
    rival.poison()
    assert rival.check() is not None
    rival.run()
    assert rival.check() is None


@pytest.mark.parametrize("name", ["touch_once", "histogram", "solver"])
def test_a_built_in_workload_is_a_workload_like_any_other(name):
    workload = WORKLOADS[name]
    ran, worked_out = workload.make(GRAIN), workload.make(GRAIN)
    with hm.Queue(hm.accelerator("cpu:1")) as queue:
        workload.run(queue, *ran)
    workload.expected(*worked_out)
    assert isinstance(workload, Workload) and ran[-1].any()
    np.testing.assert_array_equal(ran[-1], worked_out[-1])


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_s_numpy_formula_gives_its_result(name):
    problem = WORKLOADS[name].pose(arrays.seeded(64 << 10))
    assert arrays.difference(in_numpy(problem)(), problem.expected, problem.tolerance) is None
