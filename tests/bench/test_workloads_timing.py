"""The timing loop, on a clock that only the rivals move."""

import gc

import pytest

import hetmem as hm
from hetmem._bench import timing
from hetmem._bench.timing import Rival, race


class Track:
    def __init__(self):
        self.now, self.log = 0.0, []

    def rival(self, name, *costs, check=lambda: None, **options):
        """Its runs take `costs` in turn, and then the last of them for ever."""
        costs = list(costs)

        def step(what, cost):
            self.log.append((name, what))
            if isinstance(cost, Exception):
                raise cost
            self.now += cost

        return Rival(
            run=lambda: step("run", costs.pop(0) if len(costs) > 1 else costs[0]),
            reset=lambda: step("reset", 0.25),
            poison=lambda: step("poison", 0.25),
            check=check,
            **options,
        )


@pytest.fixture
def track(monkeypatch):
    track = Track()
    monkeypatch.setattr(timing, "perf_counter", lambda: track.now)
    return track


def test_the_first_run_resets_and_outliers_are_kept_out(track):
    result = race({"a": track.rival("a", 100, 1, 50, 1)})["a"]
    assert (result.samples, result.seconds) == ([1, 50, 1], 1)
    assert [what for _, what in track.log[::2]] == ["reset", "poison", "reset", "reset"]


def test_rivals_take_turns(track):
    race({name: track.rival(name, 1) for name in "ab"})
    assert "".join(name for name, what in track.log if what == "run") == "ab" + "ab" + "ba" + "ab"


def test_a_rival_that_learns_is_warmed_up_for_longer(track):
    rival = track.rival("a", *[2] * 13, 1, warm_ups=13)
    assert set(race({"a": rival}, budget=20)["a"].samples) == {1}


def test_a_rival_that_starts_alone_waits_out_a_spinning_thread_then_wakes_itself(
    track, monkeypatch
):
    def sleep(seconds):
        track.now += seconds

    monkeypatch.setattr(timing, "sleep", sleep)
    monkeypatch.setattr(timing, "process_time", lambda: min(track.now, 0.28))
    result = race({"a": track.rival("a", 0, 0, 1, starts_alone=True)}, budget=0)["a"]
    assert result.samples == [pytest.approx(1)]
    assert track.now - 1.75 == pytest.approx(0.048)


def test_only_a_hopeless_rival_that_may_be_dropped_is_timed_once(track):
    rivals = {
        "fast": track.rival("fast", 1, may_drop=True),
        "near": track.rival("near", 2, may_drop=True),
        "far": track.rival("far", 9, may_drop=True),
        "kept": track.rival("kept", 9),
    }
    counts = {name: len(result.samples) for name, result in race(rivals).items()}
    assert counts == {"fast": 3, "near": 3, "far": 1, "kept": 3}


def test_a_result_that_goes_wrong_later_is_caught(track):
    verdicts = [None, "element 3 is off"]
    result = race({"a": track.rival("a", 1, check=lambda: verdicts.pop(0))}, budget=20)["a"]
    assert (result.status, result.reason, result.seconds) == ("wrong", "element 3 is off", None)


def test_one_rival_s_error_leaves_the_others_timed(track):
    results = race(
        {
            "unable": track.rival("unable", hm.UnsupportedError("no such memory")),
            "broken": track.rival("broken", 1, 1, hm.DeviceError("lost")),
            "fine": track.rival("fine", 1),
        }
    )
    assert [(r.status, r.reason, r.seconds) for r in results.values()] == [
        ("skipped", "no such memory", None),
        ("failed", "lost", None),
        ("ok", "", 1),
    ]
    assert gc.isenabled()
