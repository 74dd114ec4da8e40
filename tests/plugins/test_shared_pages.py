"""`SharedPages`, against a driver that checks what it is given."""

import mmap
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetmem.backend import DeviceError, SharedPages, UnsupportedError

PAGE = mmap.PAGESIZE


class Driver:
    def __init__(self, most=1 << 40):
        self.objects, self.most, self.busy = {}, most, False
        self.pages = SharedPages(self.register, self.unregister)
        self.launched = []
        self.stream = self.create_stream()

    def create_stream(self):
        stream = SimpleNamespace(launch=self.launched.append)
        return self.pages.guard(stream, lambda: setattr(self, "busy", False))

    def register(self, address, nbytes):
        assert not self.mapped() & set(range(address, address + nbytes, PAGE))
        if nbytes > self.most:
            raise UnsupportedError("too large")
        self.objects[address] = nbytes
        return address

    def unregister(self, address, handle):
        assert not self.busy
        self.objects.pop(address, None)

    def mapped(self):
        return {at for start, n in self.objects.items() for at in range(start, start + n, PAGE)}

    def check(self, held):
        self.stream.launch(None)
        assert self.mapped() == {at for start, stop in held for at in range(start, stop, PAGE)}
        for start, stop in held:
            first, offset = self.pages.locate(start)
            assert first + offset == start and stop <= first + self.objects[first]


ranges = st.tuples(st.integers(PAGE, 12 * PAGE), st.integers(1, 4 * PAGE))


@given(st.lists(ranges | st.integers(0, 9), max_size=30))
def test_the_driver_has_just_the_pages_in_use_and_each_range_in_one_object(steps):
    driver, held = Driver(most=7 * PAGE), []
    for step in steps:
        if isinstance(step, tuple):
            driver.busy = True
            try:
                held.append(driver.pages.acquire(*step))
            except UnsupportedError:
                pass
            else:
                assert held[-1][0] <= step[0] and sum(step) <= held[-1][1]
        elif held:
            driver.busy = False
            driver.pages.release(*held.pop(step % len(held)))
        driver.check(held)


def test_a_copy_is_cut_at_an_objects_edges_and_ends_before_the_object():
    driver = Driver()
    held = driver.pages.acquire(2 * PAGE + 8, PAGE)
    assert driver.pages.edges(PAGE + 1, 9 * PAGE) == [PAGE - 1, 3 * PAGE - 1]
    assert driver.pages.edges(2 * PAGE, 2 * PAGE) == []
    driver.busy = True
    driver.pages.release(*held)
    driver.check([])


def test_an_export_never_keeps_a_neighbours_pages():
    driver = Driver()
    pages = driver.pages
    mine, theirs = pages.acquire(PAGE, PAGE + 8), pages.acquire(2 * PAGE + 8, 2 * PAGE)
    with pytest.raises(UnsupportedError, match="shares a page"):
        pages.hold(PAGE, driver)
    pages.release(*theirs)
    driver.check([mine])
    inside = pages.acquire(2 * PAGE + 8, 8)
    assert pages.hold(PAGE, driver) == PAGE
    with pytest.raises(UnsupportedError, match="exported"):
        pages.acquire(2 * PAGE + 8, 2 * PAGE)
    pages.release(*inside)
    driver.check([mine])


@pytest.mark.parametrize("change", ["merge", "split"])
def test_no_kernel_runs_while_the_driver_lacks_pages_that_it_had(change):
    driver = Driver()
    pages, neighbour = driver.pages, (2 * PAGE + 8, 2 * PAGE)
    mine = pages.acquire(PAGE, PAGE + 8)
    theirs = pages.acquire(*neighbour) if change == "split" else None
    driver.most = 0
    with pytest.raises(UnsupportedError):
        pages.release(*theirs) if theirs else pages.acquire(*neighbour)
    for stream in (driver.stream, driver.create_stream()):
        with pytest.raises(DeviceError, match="refused to map again"):
            stream.launch(None)
    assert not driver.launched
    pages.release(*mine)
    driver.check([])


def test_an_interrupt_anywhere_in_a_merge_leaves_the_neighbours_shared():
    for moment in range(1000):
        driver, countdown = Driver(), iter(range(moment))
        held = [driver.pages.acquire(PAGE, PAGE + 8), driver.pages.acquire(4 * PAGE + 8, PAGE)]

        def interrupt(frame, event, argument, countdown=countdown):
            if event in ("call", "c_return") and next(countdown, None) is None:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            driver.pages.acquire(2 * PAGE + 8, 2 * PAGE)
            sys.setprofile(None)
        except KeyboardInterrupt:
            # The new range may be left shared too, and its owner is then never let go.
            driver.check(held + [(2 * PAGE, 5 * PAGE)] * (3 * PAGE in driver.mapped()))
        else:
            assert moment > 30
            return
    pytest.fail("it never ended")
