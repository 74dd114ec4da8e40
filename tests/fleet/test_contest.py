"""The choice among accelerators, on times that the test makes up."""

from collections import Counter

import pytest

from hetmem._placement.contest import Contest, Rate, Way, cuts_of, rebalanced
from hetmem._placement.history import History


def contest(splits=False, **forecasts):
    ways = [Way(name, 0.0, seconds, Rate(1.0)) for name, seconds in forecasts.items()]
    for way in ways:
        way.hardware = way.engine
    return Contest(ways, 1.0, splits)


def launch(made, truth, histories=None, settled=True):
    """Gives the way that ran. One that is wanted is ready for the next launch."""
    way = made.pick(histories)
    if made.wanted is not None:
        made.wanted.ready, made.wanted = True, None
    made.take(way)
    if made.is_due(way, 0.002):
        way.untimed = 0.0
        if way.toll:
            made.record_with_toll(way, truth[way.engine] + way.toll)
        else:
            made.record(way, truth[way.engine], 1.0, False, settled)
    return way.engine


@pytest.mark.parametrize("unit", [1e-4, 1e-2, 1.0])
@pytest.mark.parametrize("forecast", [0.5, 1.0, 2.0, 4.0])
def test_it_settles_on_the_faster_though_the_forecast_is_off(unit, forecast):
    made, truth = contest(cpu=2 * unit, gpu=forecast * unit), {"cpu": 2 * unit, "gpu": unit}
    ran = [launch(made, truth) for _ in range(2000)]
    assert sum(map(truth.get, ran)) < 1.05 * 2000 * unit
    assert Counter(ran[-100:])["gpu"] > 55


def test_what_is_forecast_to_be_far_slower_is_not_started_for_a_short_program():
    made = contest(cpu=1e-3, gpu=4e-3)
    made.singles[1].setup = 0.6
    assert {launch(made, {"cpu": 1e-3}) for _ in range(1000)} == {"cpu"}
    assert not made.singles[1].ready


def test_launches_that_differ_by_microseconds_stay_where_they_began():
    made = contest(cpu=8e-6, gpu=9e-6)
    assert {launch(made, {"cpu": 12e-6}) for _ in range(1000)} == {"cpu"}


def test_a_change_of_speed_is_noticed():
    made, truth = contest(cpu=0.01, gpu=0.01), {"cpu": 0.01, "gpu": 0.02}
    assert Counter(launch(made, truth) for _ in range(100))["cpu"] > 90
    truth["gpu"] = 0.005
    assert Counter([launch(made, truth) for _ in range(1200)][-100:])["gpu"] > 90


def test_loops_of_unknown_length_are_tried_on_the_weaker_device_only_once_that_is_earned():
    made, truth = contest(gpu=0.01, cpu=0.012), {"gpu": 0.01, "cpu": 1.0}
    made.singles[1].unknown = 0.5
    made._reassess()
    ran = [launch(made, truth) for _ in range(400)]
    assert "cpu" not in ran[:50] and ran.count("cpu") == 1


def test_a_rate_that_was_learnt_at_one_size_serves_another():
    small = contest(cpu=1e-3)
    for _ in range(8):
        small.record(small.singles[0], 0.1, 1.0, False)
    large = Contest([Way("cpu", 0.0, 0.1, small.singles[0].rate)], 1.0, False)
    assert large.singles[0].seconds == pytest.approx(10)


@pytest.mark.parametrize("doubt", [{"settled": False}, {"cold": True}, {"fills": False}])
def test_a_doubtful_timing_does_not_condemn_a_device_at_other_sizes(doubt):
    small = contest(gpu=4e-5)
    (way,) = small.singles
    way.fills = doubt.get("fills", True)
    for _ in range(8):
        small.record(way, 0.01, 1.0, doubt.get("cold", False), doubt.get("settled", True))
    large = Contest([Way("gpu", 0.0, 0.01, way.rate)], 1.0, False)
    assert way.seconds == 0.01 and large.singles[0].seconds == 0.01


def test_a_device_that_another_size_has_condemned_still_gets_a_trial():
    made, truth = contest(cpu=0.01, gpu=0.15), {"cpu": 0.01, "gpu": 1e-3}
    made.singles[1].rate.used = True
    assert Counter([launch(made, truth) for _ in range(300)][-100:])["gpu"] > 90


def test_a_device_that_lost_in_a_slow_spell_is_soon_back():
    made, truth = contest(cpu=0.02, gpu=5e-3), {"cpu": 0.02, "gpu": 5e-3}
    for _ in range(50):
        launch(made, truth)
    assert [launch(made, truth | {"gpu": 0.06}) for _ in range(10)][-1] == "cpu"
    assert Counter([launch(made, truth) for _ in range(80)][-40:])["gpu"] > 35


def test_timings_that_never_settle_come_to_count():
    made, truth = contest(cpu=0.01, gpu=0.01), {"cpu": 0.01, "gpu": 0.013}
    assert Counter([launch(made, truth, None, False) for _ in range(999)][-500:])["cpu"] > 450
    truth["cpu"] = 0.2
    assert Counter([launch(made, truth, None, False) for _ in range(99)][-50:])["gpu"] > 45


def loop(kernels, steps, toll, beliefs=None):
    """Each kernel is its times by device. They share a buffer, which starts on the CPU."""
    contests, past, at, moves = [contest(**times) for times in kernels], History(), "cpu", []
    for made, times in zip(contests, beliefs or (), strict=False):
        for way in made.ways:
            way.times, way.ready = [times[way.engine]] * 3, True
            way.assess()
    for step in range(steps):
        for made, times in zip(contests, kernels, strict=True):
            for way in made.ways:
                way.toll = 0.0 if way.engine == at else toll
            if (now := launch(made, times, [past])) != at:
                at = now
                moves.append(step)
    return at, moves


def test_a_buffer_moves_once_staying_has_cost_as_much_as_moving():
    at, moves = loop([{"cpu": 2e-3, "gpu": 1e-3}], 200, toll=0.05)
    assert at == "gpu" and len(moves) == 1 and 25 <= moves[0] <= 50


@pytest.mark.parametrize(("second", "best"), [(1.2e-3, "gpu"), (9e-3, "cpu")])
def test_a_loop_goes_where_it_is_fastest_as_a_whole_and_does_not_bounce(second, best):
    kernels = [{"cpu": 3e-3, "gpu": 1e-3}, {"cpu": 1e-3, "gpu": second}]
    at, moves = loop(kernels, 1000, toll=0.02)
    assert at == best and len(moves) <= 2


@pytest.mark.parametrize("slow", [3e-4, 1e-3, 3e-3])
def test_kernels_that_wrongly_prefer_different_devices_stop_bouncing(slow):
    level = [{"cpu": 3e-4, "gpu": 3e-4}] * 2
    beliefs = [{"cpu": slow, "gpu": 3e-4}, {"cpu": 3e-4, "gpu": slow}]
    _, moves = loop(level, 2000, 1e-4, beliefs)
    assert max(moves, default=0) < 1500


def test_kernels_that_gain_more_than_the_move_costs_each_go_their_own_way():
    _, moves = loop([{"cpu": 0.02, "gpu": 1e-3}, {"cpu": 1e-3, "gpu": 0.02}], 500, 1e-3)
    assert len(moves) > 950


def test_a_long_launch_on_level_devices_is_split_and_a_short_one_is_not():
    for unit, best in ((0.01, None), (1e-4, "cpu")):
        made = contest(True, cpu=unit, gpu=1.2 * unit)
        truth = {"cpu": unit, "gpu": 1.2 * unit, None: 0.55 * unit + 2e-4}
        assert Counter(launch(made, truth) for _ in range(500)).most_common(1)[0][0] == best
    assert made.split.cuts[0][1] == pytest.approx(1.2 / 2.2, abs=0.01)


def test_a_split_that_turns_out_slower_is_given_up():
    made, truth = contest(True, cpu=0.01, gpu=0.012), {"cpu": 0.01, "gpu": 0.012, None: 0.013}
    ran = [launch(made, truth) for _ in range(300)]
    assert 0 < ran.count(None) < 15


def test_cuts_move_until_the_parts_end_together():
    cuts, speeds = cuts_of([("a", 1), ("b", 1), ("c", 1)]), (1, 2, 5)
    for _ in range(6):
        ends = [0, *(end for _, end in cuts)]
        cuts = rebalanced(cuts, [(ends[k + 1] - ends[k]) / speeds[k] for k in range(3)])
    assert [end for _, end in cuts] == pytest.approx([1 / 8, 3 / 8, 1], abs=0.02)
