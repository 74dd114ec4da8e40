"""These tests hold no time, so a race in their own process has the fewest runs that it can."""

import pytest

from hetmem._bench import timing
from hetmem._bench.scenarios import choice


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_ROUNDS", {False: 2, True: 1})
    monkeypatch.setattr(choice, "_SETTLING", 0)
    monkeypatch.setattr(timing, "_LONGEST_TURN", 1)
    monkeypatch.setattr(timing, "SETTLING_RUNS", 1)
