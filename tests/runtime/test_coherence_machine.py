"""Any mixture of work agrees with plain NumPy, and the machine that says so can tell."""

import os
from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

import hetmem as hm
from hetmem._execute.launch import Launch
from hetmem._locks import is_compiled
from hetmem._memory import ordering, tracker, validity
from tests.runtime import doubles
from tests.runtime.machine import machine_for


def run(first, examples, number=0, few_builds=False):
    second = doubles.named("discrete-pinned" if first.id == "cpu:1" else "cpu:1")
    machine = seed(number)(machine_for(first, second, few_builds=few_builds))
    chosen = settings(
        max_examples=examples,
        stateful_step_count=60,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(machine, settings=chosen)
    return machine.counts


@pytest.fixture
def entries(monkeypatch):
    """How many launches have entered the tracker recorded, and how many not."""
    counts = Counter()

    def enter(job, real=Launch.enter):
        unrecorded = real(job)
        counts["unrecorded" if unrecorded else "recorded"] += 1
        return unrecorded

    if not is_compiled():
        monkeypatch.setattr(Launch, "enter", enter)
    return counts


@pytest.fixture(params=["untraced", "traced"])
def watched(request):
    return hm.trace if request.param == "traced" else nullcontext


def test_random_programs_agree_with_numpy(anywhere, entries, watched):
    with watched():
        run(anywhere, 3, watched is hm.trace, anywhere._engine.info.dialect is not None)
    assert is_compiled() or (entries["recorded"] and entries["unrecorded"])


@pytest.mark.long
@pytest.mark.timeout(0)
def test_random_programs_agree_with_numpy_for_long(anywhere, watched):
    """HETMEM_TEST_STEPS steps on each accelerator. Run with -s to see the counts."""
    steps, number = Counter(), int(os.environ.get("HETMEM_TEST_SEED", "1"))
    while steps.total() < int(os.environ.get("HETMEM_TEST_STEPS", "100000")):
        with watched():
            steps += run(anywhere, 20, number)
        print(f"{anywhere.id}: seed {number}, {steps.total()} steps", flush=True)
        number += 1


def a_write_leaves_other_copies_valid(monkeypatch):
    write = validity.write

    def add(region, place):
        (write if place in (None, validity.HOST) else validity.add)(region, place)

    monkeypatch.setattr(validity, "write", add)


def a_copy_leaves_a_storage_exclusive(monkeypatch):
    monkeypatch.setattr(tracker, "copied", validity.add)


def unrecorded_work_is_never_recorded(monkeypatch):
    def enter(job, real=tracker.enter):
        unrecorded = real(job)
        if unrecorded:
            job.accesses, job.before = {}, []
        return unrecorded

    monkeypatch.setattr(tracker, "enter", enter)


def eviction_does_not_write_back(monkeypatch):
    held = validity.held
    monkeypatch.setattr(
        validity, "held", lambda region, place, alone=False: () if alone else held(region, place)
    )


def readers_do_not_wait_for_writers(monkeypatch):
    look_up = ordering.look_up

    def forgetful(access):
        look_up(access)
        if not access.writes:
            access.before, access.writers = [], []

    monkeypatch.setattr(ordering, "look_up", forgetful)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "sabotage",
    [
        a_write_leaves_other_copies_valid,
        a_copy_leaves_a_storage_exclusive,
        unrecorded_work_is_never_recorded,
        pytest.param(eviction_does_not_write_back, marks=pytest.mark.long),
        readers_do_not_wait_for_writers,
    ],
)
def test_the_machine_finds_broken_coherence(sabotage, monkeypatch):
    sabotage(monkeypatch)
    # Hypothesis draws on the constants of whatever is imported, so one seed is not one program.
    for number in range(20):
        try:
            run(doubles.wrap(hm.accelerator("cpu:1"))[0], 60, number)
        except Exception as error:
            # A race may not come back when Hypothesis runs the program again, which it reports too.
            if any("Arrays are not equal" in str(e) for e in getattr(error, "exceptions", [error])):
                return
    pytest.fail("no program showed a wrong value")
