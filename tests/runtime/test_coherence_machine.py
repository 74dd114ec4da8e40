"""Any mixture of work agrees with plain NumPy, and the machine that says so can tell."""

import os
from collections import Counter

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

import hetmem as hm
from hetmem._memory import ordering, validity
from hetmem._runtime import replay, rerun, residency
from tests.runtime import doubles
from tests.runtime.machine import machine_for


def run(first, examples, number=0, few_builds=False):
    second = doubles.named("discrete-pinned" if first.id == "cpu:1" else "cpu:1")
    machine = seed(number)(machine_for(first, second, few_builds))
    chosen = settings(
        max_examples=examples,
        stateful_step_count=60,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(machine, settings=chosen)
    return machine.counts


@pytest.fixture
def hits(monkeypatch):
    """How often each fast path has run a launch."""
    counts = Counter()

    def counted(kind, call):
        def __call__(self, *args):
            event = call(self, *args)
            counts[kind.__name__] += event is not None
            return event

        return __call__

    for kind in (replay.Replay, rerun.Rerun):
        monkeypatch.setattr(kind, "__call__", counted(kind, kind.__call__))
    return counts


def test_random_programs_agree_with_numpy(anywhere, hits):
    run(anywhere, 5, few_builds=anywhere._engine.info.dialect is not None)
    assert hits["Rerun"]
    assert hits["Replay"] or anywhere._engine.info.dialect is None


@pytest.mark.long
@pytest.mark.timeout(0)
def test_random_programs_agree_with_numpy_for_long(anywhere, hits):
    """HETMEM_TEST_STEPS steps on each accelerator. Run with -s to see the counts."""
    steps, number = Counter(), int(os.environ.get("HETMEM_TEST_SEED", "1"))
    while steps.total() < int(os.environ.get("HETMEM_TEST_STEPS", "100000")):
        steps += run(anywhere, 20, number)
        print(f"{anywhere.id}: seed {number}, {steps.total()} steps, fast paths {dict(hits)}")
        number += 1


def a_write_leaves_other_copies_valid(monkeypatch):
    def commit(operand, place, **_):
        with residency.LOCK:
            validity.add(operand.region, place or validity.HOST)

    monkeypatch.setattr(residency, "commit", commit)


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


@pytest.mark.parametrize(
    "sabotage",
    [
        a_write_leaves_other_copies_valid,
        eviction_does_not_write_back,
        readers_do_not_wait_for_writers,
    ],
)
def test_the_machine_finds_broken_coherence(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(BaseException) as caught:
        run(doubles.wrap(hm.accelerator("cpu:1"))[0], 60)
    # A race may not come back when Hypothesis runs the program again, which it then reports too.
    errors = getattr(caught.value, "exceptions", [caught.value])
    assert any("Arrays are not equal" in str(error) for error in errors)
