"""A bad subscript changes no byte outside its array, raises with its line, and spoils no more."""

import os
import re
import sys

import numpy as np
import pytest

import hetmem as hm
from tests.kernel.random_programs import Writer, define

GUARD = 64


def guarded(shape, dtype="f4"):
    """An array, and all the memory that it lies in the midst of."""
    memory = np.full(np.prod(shape) + 2 * GUARD, 7, dtype)
    return memory[GUARD:-GUARD].reshape(shape), memory


def assert_untouched(memory):
    assert (memory[:GUARD] == 7).all() and (memory[-GUARD:] == 7).all()


@hm.kernel
def scale(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def scatter(i, x, where, y):
    y[where[i]] = x[i]


@hm.kernel
def gather(i, x, where, y):
    y[i] = x[where[i]]


def test_a_certain_fault_stops_the_launch_before_it_runs(placed):
    y, memory = guarded(1000)
    expected = r"(?s)work-item 1000 uses index 1000, .* axis 0 of `y`, of length 1000.*y\[i\] = 2"
    with hm.trace() as trace, pytest.raises(hm.KernelError, match=expected):
        placed(5000, scale, np.ones(5000, "f4"), y)
    assert (memory == 7).all() and not trace.transfers
    placed(1000, scale, np.ones(5000, "f4"), y)
    assert (y == 3).all()


@pytest.mark.parametrize("bad", [5000, -5001, 2**40, -(2**63)])
def test_a_bad_index_in_the_data_is_reported_by_the_kernel(placed, bad):
    x, where = np.arange(5000, dtype="f4"), np.arange(5000)[::-1] - 2500
    for kernel in (scatter, gather):
        y, memory = guarded(5000)
        where[4321] = bad
        with pytest.raises(hm.KernelError, match=rf"(?s)work-item 4321 .*{bad}.*where\[i\]"):
            placed(5000, kernel, x, where, y)
        assert_untouched(memory)
        where[4321] = 4999 - 4321 - 2500
        placed(5000, kernel, x, where, y)
        assert (y == x[where]).all()


@pytest.mark.parametrize("certain", [False, True])
def test_with_buffers_the_wait_raises_and_only_the_outputs_are_spoilt(anywhere, certain):
    queue, x = hm.Queue(anywhere), hm.Buffer(np.arange(8, dtype="f4"))
    good, bad = hm.Buffer(np.arange(8)), hm.Buffer(np.arange(8) + 1)
    before, spoilt, derived, after = (hm.Buffer(shape=8, dtype="f4") for _ in range(4))
    events = [
        queue.parallel_for(8, gather, x, good, before),
        queue.parallel_for(9 if certain else 8, gather, x, good if certain else bad, spoilt),
        queue.parallel_for(8, gather, x, good, after),
    ]
    with pytest.raises(hm.KernelError, match="out of bounds"):
        queue.parallel_for(8, scale, spoilt, derived).wait()
    for use in (events[1].wait, lambda: spoilt[0], lambda: np.array(derived)):
        with pytest.raises(hm.KernelError, match="out of bounds"):
            use()
    events[0].wait(), events[2].wait()
    assert np.array(before).tolist() == np.array(after).tolist() == list(range(8))
    queue.parallel_for(8, gather, x, good, spoilt)
    assert spoilt[7] == 7


def test_of_many_launches_in_flight_just_the_bad_one_fails(anywhere):
    queue, x = hm.Queue(anywhere), hm.Buffer(np.arange(4, dtype="f4"))
    where, y = hm.Buffer(shape=4, dtype="i8"), hm.Buffer(shape=4, dtype="f4")
    for _ in range(2):  # the second round takes the report that held a fault
        events = []
        for step in range(300):
            queue.fill(where, 4 if step == 280 else step % 4)
            events.append(queue.parallel_for(4, gather, x, where, y))
        with pytest.raises(hm.KernelError, match="out of bounds"):
            events.pop(280).wait()
        for event in events:
            event.wait()
        assert y[0] == 3


@hm.kernel
def sparse(i, starts, columns, values, x, y):
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * x[columns[k]]
    y[i] = total


@pytest.mark.parametrize(
    ("starts", "culprit"),
    [([0, 2, 4], None), ([-4, -2, 0], None), ([0, 2, 2**62], "values"), ([-5, 2, 4], "values")],
)
def test_checks_that_are_hoisted_out_of_a_loop_still_hold(acc, starts, culprit):
    y = np.zeros(2)
    arguments = np.array(starts), np.int32([0, 1, -1, 0]), np.arange(4.0), np.array([1.0, 10]), y
    if culprit is None:
        acc.queue.parallel_for(2, sparse, *arguments)
        assert y.tolist() == [10, 23]
        return
    with pytest.raises(hm.KernelError, match=r"total \+= values"):
        acc.queue.parallel_for(2, sparse, *arguments)


@hm.kernel
def searches(i, x, y):
    shared, j = hm.local(4, "i8"), i
    while x[j] == 0:
        j += 1
    shared[hm.local_id()] = j
    hm.barrier()
    k = 0
    while y[k] != 5:
        hm.barrier()
        k += 1
    assert shared[0] >= 0


@pytest.mark.parametrize(("last", "line"), [((0, 5), "while x"), ((1, 0), "while y")])
def test_an_item_that_faults_leaves_its_loops_and_reaches_its_barriers(acc, last, line):
    x, y = np.zeros(8, "i8"), np.zeros(3, "i8")
    x[1], (x[-1], y[-1]) = 1, last
    with pytest.raises(hm.KernelError, match=line):
        acc.queue.parallel_for(8, searches, x, y, group=4)
    x[-1], y[-1] = 1, 5
    acc.queue.parallel_for(8, searches, x, y, group=4)


@hm.kernel
def window(i, x, at, y):
    assert x[i] >= 0, "no negative {values}"
    y[i] = x[i : i + 2][at[i]]


def test_a_slice_has_bounds_of_its_own_and_an_assertion_raises(acc):
    x, y = np.arange(5.0), np.zeros(4)
    acc.queue.parallel_for(4, window, x, np.array([0, 1, -1, -2]), y)
    assert y.tolist() == [0, 2, 3, 3]
    with pytest.raises(
        hm.KernelError, match=r"work-item 1 uses index 2, .* slice of `x`, of length 2"
    ):
        acc.queue.parallel_for(4, window, x, np.array([0, 2, 0, 0]), y)
    x[3] = -1
    with pytest.raises(
        hm.KernelError, match=r"work-item 3 fails an assertion: no negative \{values\}"
    ):
        acc.queue.parallel_for(4, window, x, np.zeros(4, int), y)


@hm.kernel
def countdown(i, counts, y):
    assert counts[i] < 1000
    for _ in range(counts[i]):
        y[i] = y[i] * 0.5 + 1


def test_an_item_that_has_faulted_starts_no_long_loop(acc):
    with pytest.raises(hm.KernelError, match="work-item 1 fails an assertion"):
        acc.queue.parallel_for(2, countdown, np.array([3, 2**62]), np.zeros(2))


def test_a_huge_unsigned_subscript_does_not_count_from_the_end(acc):
    with pytest.raises(hm.KernelError, match="out of bounds"):
        acc.queue.parallel_for(1, gather, np.ones(3), np.uint64([2**64 - 1]), np.zeros(1))


def checks_in(kernel, extent, *arguments, **options):
    text = kernel.explain(extent, *arguments, on=hm.accelerator("cpu:0"), **options)
    return re.findall(r"axis \d of `(\w+)`, at line", text)


def test_only_what_cannot_be_proved_is_checked():
    x, small = np.zeros(256, "f4"), np.zeros(256, "u1")
    assert checks_in(scale, 256, x, x.copy()) == []
    assert checks_in(gather, 256, x, small, x.copy()) == []
    assert checks_in(gather, 256, x[:255], small, x.copy()) == ["x"]
    trusting = hm.kernel(gather.__wrapped__, check_bounds=False)
    assert checks_in(trusting, 256, x[:255], small, x.copy()) == []
    with pytest.raises(hm.KernelError, match="work-item 256"):
        hm.accelerator().queue.parallel_for(257, trusting, x, small, x.copy())


def test_a_proof_is_not_reused_for_numbers_that_it_does_not_cover(acc):
    kernel = hm.kernel(define("def generated(i, y, t):\n    y[t, i] = 1\n"))
    y, memory = guarded((3, 4))
    for t in (0, 2, -3, 1):
        acc.queue.parallel_for(4, kernel, y, t)
    for t in (3, -4):
        with pytest.raises(hm.KernelError, match=f"index {t},"):
            acc.queue.parallel_for(4, kernel, y, t)
    assert_untouched(memory)


class Stray(Writer):
    def touch(self):
        row, column = self.number(), self.pick("0", "c", self.number(0), "-1")
        return [self.pick(f"y[{row}, {column}] = x[r, 0]", f"y[r, 0] = x[{row}, {column}]")]


class Lenient:
    """Stands for an array in a plain loop, and notes each line that goes outside it."""

    def __init__(self, shape, lines):
        self.shape, self.lines = shape, lines

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index, value=None):
        if not all(-n <= k < n for k, n in zip(index, self.shape, strict=True)):
            self.lines.add(sys._getframe(1).f_lineno)

    __setitem__ = __getitem__


def stray(acc, seeds):
    """How many random kernels faulted. Each does so just if the plain loop would."""
    faults, placements = 0, ["copy", "stream", *["zero_copy"] * acc.supports_cpu_shared_memory]
    for seed in seeds:
        writer = Stray(seed, rank=1, grouped=False)
        function, lines = define(source := writer.source()), set()
        rows, n, data = writer.pick(4, 6, 6), writer.pick(1, 2, 5), np.int32([2, -7, 0, 6, 1])
        for i in range(rows):
            function(i, Lenient((6, 3), lines), Lenient((6, 3), lines), data, n)
        (x, _), (y, memory) = guarded((6, 3)), guarded((6, 3))
        x[:], placement = 1, placements[seed % len(placements)]
        kernel = hm.kernel(function)
        if placement == "stream" and "; streams" not in kernel.explain(rows, x, y, data, n, on=acc):
            placement = "auto"
        try:
            acc.queue.parallel_for(rows, kernel, x, y, data, n, placement=placement)
        except hm.KernelError as error:
            assert int(re.search(r", line (\d+)", str(error))[1]) in lines, f"{source}{error}"
            faults += 1
        else:
            assert not lines, source
        assert_untouched(memory)
    return faults


def test_random_subscripts_fault_just_when_the_plain_loop_does(acc):
    count, start = 150 if acc.backend == "cpu" else 15, 1000 * (sum(acc.id.encode()) % 50)
    assert stray(acc, range(start, start + count)) > 0


@pytest.mark.long
@pytest.mark.timeout(0)
def test_thousands_of_random_subscripts(acc):
    count = int(os.environ.get("HETMEM_TEST_KERNELS", 2000))
    assert stray(acc, range(count)) > count // 10
