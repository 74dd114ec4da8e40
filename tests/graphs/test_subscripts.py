"""Scaled subscripts, and an index on a later axis, stream in a single launch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.graphs.kernels import gather
from tests.runtime.work import room


@hm.kernel
def halve(i, x, y):
    r, c = i
    y[r, c] = x[2 * r, 2 * c] + x[min(2 * r + 2, len(x) - 1), 2 * c + 1]


@hm.kernel
def block_sums(i, x, y, width):
    total = 0
    for k in range(width):
        total += x[width * i + k]
    y[i] = total


@hm.kernel
def double(i, x, y):
    y[2 * i], y[2 * i + 1] = x[i], -x[i]


@hm.kernel
def column_sums(c, x, y):
    total = 0
    for r in range(len(x)):
        total += x[r, c]
    y[c] = total


@hm.kernel
def column_totals(i, x, y):
    y[i[0]] += x[i[1], i[0]]


@hm.kernel
def turn(i, x, y):
    r, c = i
    y[c, r] = x[2 * r + 1, c]


GRID = (np.arange(256 * 64, dtype="i4") * 7919 % 1009).reshape(256, 64)
FLAT, WIDE = GRID.ravel(), GRID.reshape(16, -1)
BELOW = GRID[np.minimum(np.arange(2, 258, 2), 255)]
CASES = {
    "halve": (halve, (128, 32), GRID, GRID[::2, ::2] + BELOW[:, 1::2]),
    "blocks of 64": (block_sums, 256, FLAT, GRID.sum(1), 64),
    "blocks of 100": (block_sums, 163, FLAT, FLAT[:16300].reshape(-1, 100).sum(1), 100),
    "double": (double, len(FLAT), FLAT, np.stack([FLAT, -FLAT], 1).ravel()),
    "columns": (column_sums, 1024, WIDE, WIDE.sum(0)),
    "Fortran columns": (column_sums, 1024, np.asfortranarray(WIDE), WIDE.sum(0)),
    "reversed columns": (column_sums, 1024, WIDE[::-1, ::-1], WIDE.sum(0)[::-1]),
    "column totals": (column_totals, (1024, 16), WIDE, WIDE.sum(0)),
    "turn": (turn, (128, 64), GRID, GRID[1::2].T),
}


def stream(acc, kernel, extent, x, expected, *more):
    y = np.zeros(expected.shape, "i4")
    with room(acc, x.nbytes // 4), hm.trace() as trace:
        acc.queue.parallel_for(extent, kernel, x, y, *more, placement="stream")
    assert_array_equal(y, expected)
    assert [decision.placement for decision in trace.decisions] == ["stream", "stream"]
    assert trace.bytes_to_device <= 1.25 * x.nbytes and trace.bytes_to_host == y.nbytes


@pytest.mark.parametrize("case", CASES)
def test_it_streams_under_a_limit(discrete, case):
    stream(discrete, *CASES[case])


def test_it_streams_everywhere(acc):
    stream(acc, *CASES["turn"])


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_all_stream_everywhere(acc, case):
    stream(acc, *CASES[case])


def test_explain_gives_the_rate_and_the_axis(discrete):
    text = turn.explain((128, 64), GRID, np.empty((64, 128), "i4"), on=discrete)
    assert "streams, with the rows from +1 to +1 of 2 times the index" in text
    assert "streams along axis 1" in text


def test_outputs_whose_rows_overlap_are_not_cut(discrete):
    @hm.kernel
    def spill(i, y):
        y[2 * i], y[2 * i + 2] = 1, 1

    with pytest.raises(hm.UnsupportedError, match=r"`y` .* has rows that several work-items write"):
        discrete.queue.parallel_for(500, spill, np.zeros(1024), placement="stream")


def test_what_cannot_stream_names_the_array_and_the_subscript(discrete):
    discrete.memory_limit = FLAT.nbytes // 4
    words = (
        r"`x` \(64 KiB\) has a subscript that does not follow the index, at line \d+: y\[i\] = x\["
    )
    with pytest.raises(hm.OutOfMemoryError, match=words):
        discrete.queue.parallel_for(len(FLAT), gather, FLAT, FLAT, np.empty_like(FLAT))
