"""The cost model, as a pure function of facts."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hetmem as hm
from hetmem._placement import model
from hetmem._placement.model import Array, Problem
from hetmem._placement.profile import SHARED_MEMORY, Profile
from hetmem._placement.tuner import Tuner
from hetmem._placement.tuning import DEPTH, LARGEST_RING

SIZE = 256 << 20
GPU = Profile()


def array(name="x", passes=1.0, nbytes=SIZE, **facts):
    usual = {
        "itemsize": 4,
        "reads": True,
        "writes": False,
        "atomic": False,
        "overwrites": False,
        "touches": passes and passes * nbytes / 4,
        "sequential": True,
        "placement": "auto",
        "row_bytes": 4,
        "direct": True,
        "off_device": nbytes,
        "device_bytes": nbytes,
    }
    return Array(name=name, nbytes=nbytes, **usual | facts)


def output(**facts):
    return array("y", reads=False, writes=True, overwrites=True, **facts)


def problem(*arrays, **facts):
    usual = {
        "kernel": "k",
        "where": "gpu:0",
        "rows": SIZE // 4,
        "row_multiple": 1,
        "operations": 1.0,
        "room": 1 << 40,
        "max_allocation": 1 << 40,
        "unified": False,
        "stages_in_place": True,
    }
    return Problem(arrays=arrays, **usual | facts)


def placements(facts, profile=GPU):
    return [model.PLACEMENTS[route] for route in model.choose(facts, profile)[0].routes]


PAGEABLE = {"direct": False, "to_share": SIZE}


def test_pinned_data_touched_once_is_used_in_place():
    assert placements(problem(array(), output())) == ["zero_copy", "zero_copy"]


def test_pageable_data_touched_once_is_streamed():
    assert placements(problem(array(**PAGEABLE), output(**PAGEABLE))) == ["stream", "stream"]


def test_reuse_moves_the_input_and_only_the_input():
    assert placements(problem(array(passes=8, row_bytes=None), output())) == ["copy", "zero_copy"]


def test_a_small_table_is_copied_once_rather_than_fetched_by_every_chunk():
    table = array("table", passes=1e6, nbytes=640, row_bytes=None)
    facts = problem(array(passes=20, row_bytes=256), table, rows=SIZE // 256)
    assert model.choose(facts, GPU)[0].routes == ("relayed", "copy")


def test_a_sparse_gather_stays_in_place():
    sparse = array(passes=0.001, sequential=False, row_bytes=None)
    assert placements(problem(sparse)) == ["zero_copy"]


def test_the_profile_decides():
    facts = problem(array(row_bytes=None))
    assert placements(facts, replace(GPU, in_place_read_rate=1e9)) == ["copy"]
    assert placements(facts, replace(GPU, upload_rate=1e9)) == ["zero_copy"]


def test_resident_data_stays_even_when_the_kernel_would_hide_the_bus():
    resident = {"stays": True, "off_device": 0, "off_host": SIZE}
    facts = problem(array(passes=128, **resident), output(**resident), operations=1e12)
    assert placements(facts) == ["copy", "copy"]


def test_shared_memory_is_used_in_place_with_no_trials():
    facts = problem(array(passes=32, to_share=SIZE), unified=True)
    assert [choice.routes for choice in model.choose(facts, SHARED_MEMORY)] == [("zero_copy",)]


@pytest.mark.parametrize(
    ("nbytes", "source", "operations", "paced"),
    [
        (1 << 20, {}, 1.0, True),
        (1 << 20, PAGEABLE, 1.0, True),
        (1 << 12, {}, 1.0, False),
        (SIZE, {}, 1.0, False),
        (1 << 20, {}, 1e8, False),
        (1 << 20, {"passes": 0.5, "sequential": False, "placement": "zero_copy"}, 1.0, False),
        (1 << 20, {"placement": "copy"}, 1.0, False),
    ],
)
def test_only_a_short_launch_that_waits_on_the_bus_both_ways_is_paced(
    nbytes, source, operations, paced
):
    arrays = array(nbytes=nbytes, **source), output(nbytes=nbytes)
    best = model.choose(problem(*arrays, rows=nbytes // 4, operations=operations), GPU)[0]
    assert 0 < best.pace < nbytes // 4 if paced else not best.pace


def test_what_cannot_run_says_the_figures():
    whole = array(row_bytes=None, not_in_place="it is far away")
    with pytest.raises(hm.OutOfMemoryError, match=r"needs 256 MiB on gpu:0.*room for 64 MiB"):
        model.choose(problem(whole, room=SIZE // 4), GPU)


@given(
    rows=st.integers(1, 1 << 30),
    row_bytes=st.sampled_from([1, 4, 4096, 1 << 22, 1 << 27]),
    halo=st.sampled_from([0, 2, 1000, 1 << 24]),
    multiple=st.sampled_from([1, 16, 256]),
    room=st.sampled_from([1 << 16, 1 << 26, 1 << 40]),
    stages=st.booleans(),
)
def test_every_choice_fits_its_room_and_its_ring(rows, row_bytes, halo, multiple, room, stages):
    rows *= multiple
    cut = {"nbytes": rows * row_bytes, "row_bytes": row_bytes, "not_in_place": "no"}
    arrays = array(halo_rows=halo, **cut), output(**cut)
    facts = problem(*arrays, rows=rows, row_multiple=multiple, room=room, stages_in_place=stages)
    try:
        choices = model.choose(facts, GPU)
    except hm.OutOfMemoryError:
        assert room < 2 * rows * row_bytes
        return
    for choice in choices:
        assert choice.device_bytes <= room
        assert choice.chunk_rows % multiple == 0
        slots = min(DEPTH, -(-rows // choice.chunk_rows))
        staged = [a for a, route in zip(arrays, choice.routes, strict=True) if route == "staged"]
        ring = slots * sum(row_bytes * (choice.chunk_rows + a.halo_rows) for a in staged)
        assert ring <= LARGEST_RING
        if choice.routes[0] != "copy":
            assert choice.chunk_rows * 16 >= min(halo, rows)


def settle(tuner, seconds):
    picks = []
    while tuner.learning:
        picks.append(tuner.pick)
        tuner.record(tuner.pick, seconds[tuner.pick], cold=False)
    return picks


def test_timings_overrule_the_model_and_a_clear_loser_is_tried_once():
    tuner = Tuner(3)
    picks = settle(tuner, [1.2, 1.0, 5.0])
    assert (picks[0], picks.count(2), tuner.pick) == (0, 1, 1)


def test_a_choice_that_was_timed_while_the_program_warmed_up_gets_a_second_look():
    tuner, launches = Tuner(2), 0
    while tuner.learning:
        tuner.record(tuner.pick, (60e-6, 70e-6)[tuner.pick] + 20e-6 * (launches < 3), cold=False)
        launches += 1
    assert (tuner.pick, launches) == (0, 12)


def test_a_verdict_reached_on_a_busy_machine_does_not_outlast_the_load():
    tuner = Tuner(2)
    settle(tuner, [3.2, 3.0])
    for seconds in [3.0, 9.0, 9.0, 3.3] * 20:
        tuner.record(1, seconds, cold=False)
        assert (tuner.pick, tuner.learning) == (1, False)
    for _ in range(7):
        tuner.record(1, 1.5, cold=False)
    settle(tuner, [1.1, 1.5])
    assert tuner.pick == 0


def test_a_load_that_keeps_changing_brings_ever_fewer_trials():
    tuner, losses = Tuner(2), 0
    for launch in range(10_000):
        losses += tuner.pick
        tuner.record(tuner.pick, (1 + tuner.pick) * 3 ** (launch // 50 % 2), cold=False)
    assert losses < 100


def test_a_launch_that_compiled_is_not_held_against_its_choice():
    tuner = Tuner(2)
    tuner.record(0, 100.0, cold=True)
    settle(tuner, [1.0, 3.0])
    assert tuner.pick == 0
