"""A graph gives the bits of the same calls in order."""

import os

import pytest

import hetmem as hm
from hetmem._plan.chain import Chain
from tests.graphs import random_graphs
from tests.runtime import doubles


@pytest.mark.parametrize(
    ("name", "seeds"),
    [("cpu:1", [*range(24), 2655]), ("discrete-host", range(24, 32)), ("cpu:0", range(32, 40))],
)
def test_a_few_random_graphs(name, seeds):
    seen = random_graphs.check_all(doubles.named(name), seeds)
    assert seen["in registers"] and seen["halo"] and seen["refused"] < len(seeds) / 4


@pytest.mark.long
@pytest.mark.timeout(0)
def test_many_random_graphs(acc):
    usual = 20_000 if acc.id == "cpu:1" else 2_000
    seen = random_graphs.check_all(acc, range(int(os.environ.get("HETMEM_TEST_GRAPHS", usual))))
    assert all(seen[feature] for feature in random_graphs.FEATURES[:-1])


@pytest.mark.parametrize("what", ["items", "rows"])
@pytest.mark.parametrize("side", ["low", "high"])
def test_a_halo_one_row_too_small_is_found(monkeypatch, discrete, what, side):
    compose = Chain._compose

    def narrowed(window):
        if window is None:
            return None
        edge = getattr(window, side)
        step = (edge < 0) if side == "low" else -(edge > 0)
        return window._replace(**{side: edge + step})

    def compose_wrongly(self, resident):
        compose(self, resident)
        if what == "items":
            self._items = list(map(narrowed, self._items))
        for array in self._arrays if what == "rows" else ():
            array.needed = narrowed(array.needed)

    monkeypatch.setattr(Chain, "_compose", compose_wrongly)
    with pytest.raises((AssertionError, hm.KernelError)):
        random_graphs.check_all(discrete, range(24))
