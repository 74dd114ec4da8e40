"""These tests hold no time, so a race in their own process has the fewest runs that it can."""

import pytest

from hetmem._bench import timing


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_ROUNDS", {False: 2})
    monkeypatch.setattr(timing, "_LONGEST_TURN", 1)
    monkeypatch.setattr(timing, "SETTLING_RUNS", 1)
