"""The record of registered host memory, against a model of the driver."""

import pytest
from hetmem_cuda._pages import Registry
from hypothesis import given, settings
from hypothesis import strategies as st

from hetmem.backend import UnsupportedError


class Driver:
    """Pins any bytes once. 100 to 120 are pinned already, and from 200 on they are read-only."""

    def __init__(self):
        self.ranges = {100: 120}

    def pinned(self):
        return {byte for start, end in self.ranges.items() for byte in range(start, end)}

    def pinned_until(self, address):
        return next((end for start, end in self.ranges.items() if start <= address < end), None)

    def register(self, start, end, writable):
        if self.pinned() & set(range(start, end)) or (writable and end > 200):
            raise UnsupportedError("refused")
        self.ranges[start] = end
        return end <= 200

    def unregister(self, start):
        del self.ranges[start]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30)) | st.integers(0, 9)))
@settings(derandomize=True, deadline=None)
def test_live_ranges_stay_pinned_and_nothing_is_left_at_the_end(steps):
    driver, registry, live = Driver(), Registry(), []
    for step in steps:
        if isinstance(step, tuple):
            live.append((*step, registry.acquire(driver, *step, True)))
        elif live:
            registry.release(driver, live.pop(step % len(live))[2])
        for address, nbytes, _ in live:
            assert set(range(address, address + nbytes)) <= driver.pinned()
    for *_, held in live:
        registry.release(driver, held)
    assert (driver.ranges, registry.pieces) == ({100: 120}, [])


def test_memory_that_is_pinned_already_is_borrowed_and_left_pinned():
    driver, registry = Driver(), Registry()
    held = registry.acquire(driver, 110, 20, True)
    assert driver.ranges == {100: 120, 120: 130}
    registry.release(driver, held)
    assert driver.ranges == {100: 120}


def test_a_refusal_part_of_the_way_leaves_nothing_behind():
    driver, registry = Driver(), Registry()
    registry.acquire(driver, 50, 10, True)
    with pytest.raises(UnsupportedError):
        registry.acquire(driver, 40, 70, True)
    assert driver.ranges == {100: 120, 50: 60}
    assert [piece.users for piece in registry.pieces] == [1]


def test_read_only_pages_are_shared_for_reading_alone():
    driver, registry = Driver(), Registry()
    registry.acquire(driver, 200, 10, False)
    with pytest.raises(UnsupportedError, match="read-only"):
        registry.acquire(driver, 205, 2, True)


def test_reach_stops_at_each_edge_of_a_piece():
    registry = Registry()
    registry.acquire(Driver(), 10, 10, True)
    assert [registry.reach(at, 50) for at in (0, 10, 15, 20)] == [10, 10, 5, 50]
