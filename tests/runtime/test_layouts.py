"""Every view and dtype that NumPy can make gives NumPy's result, and leaves its neighbours be."""

import random
import threading
from collections import namedtuple
from math import prod

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import KIB, MIB, f, increment, ints, may_refuse, room

PLACEMENTS = ["auto", "copy", "zero_copy", "stream"]
RECORD = np.dtype([("a", "i4"), ("b", "u1"), ("c", "f4", 2), ("d", "i2")])
CARRIED = [
    *("?", "u1", "f2", ">f4", "c8", "c16", "M8[ns]", "m8[s]", "S3", "U2", "V5", "g"),
    RECORD,
    np.dtype(RECORD.descr, align=True),
]
seeds = st.integers(0, 2**32)

Case = namedtuple("Case", "memory view expected_memory expected")


def scatter(pick, shape, dtype, make=np.empty):
    """A random view of this shape over random bytes, and a twin for NumPy to work on."""
    dtype = np.dtype(dtype)
    steps = [pick.choice([1, 1, 1, 2, 3, -1, -2]) for _ in shape]
    outer = [
        count * abs(step) + pick.randrange(3) for count, step in zip(shape, steps, strict=True)
    ]
    order = pick.sample(range(len(shape)), len(shape))
    offset, gap = pick.choice([(0, 0), (0, 0), (0, 0), (1, 0), (3, 3)])
    element = np.dtype({"names": ["v"], "formats": [dtype], "itemsize": dtype.itemsize + gap})
    memory = make(offset + prod(outer) * element.itemsize, "u1")
    memory[:] = np.random.default_rng(pick.getrandbits(32)).integers(0, 256, len(memory))

    def view(base):
        whole = base[offset:].view(element)["v"].reshape([outer[axis] for axis in order])
        whole = whole.transpose(np.argsort(order).tolist())
        return whole[(*(slice(None, None, s) for s in steps), ...)][(*map(slice, shape), ...)]

    twin = memory.copy()
    return Case(memory, view(memory), twin, view(twin))


def maker(pick, acc):
    return pick.choice([np.empty, lambda *args: hm.empty(*args, on=acc)])


def wrapped(pick, array):
    return pick.choice([np.asarray, hm.Buffer])(array)


def same_bytes(found, expected):
    assert found.tobytes() == expected.tobytes()


def few(acc, examples):
    """A compiled backend builds a kernel for each sort of layout, so it gets fewer."""
    return settings(max_examples=examples // 4 if acc._engine.info.dialect else examples)


def test_a_kernel_takes_any_layout(anywhere):
    @few(anywhere, 48)
    @given(seeds)
    def check(seed):
        pick = random.Random(seed)
        shape = tuple(pick.choice([1, 2, 5, 37]) for _ in range(pick.randint(1, 3)))
        dtype = pick.choice(["i4", "i4", ">i4", "u1"])
        x, y = (scatter(pick, shape, dtype, maker(pick, anywhere)) for _ in "xy")
        for placement in PLACEMENTS:
            with may_refuse(placement):
                arguments = [wrapped(pick, x.view), wrapped(pick, y.view)]
                anywhere.queue.parallel_for(shape, f, *arguments, placement=placement)
                y.expected[...] = 2 * x.expected + 1
            del arguments
            same_bytes(y.memory, y.expected_memory)
            x.view[...] = x.expected[...] = y.expected
        same_bytes(x.memory, x.expected_memory)

    check()


def test_any_dtype_in_any_layout_comes_back_from_a_device(anywhere):
    @few(anywhere, 60)
    @given(seeds)
    def check(seed):
        pick, queue = random.Random(seed), anywhere.queue
        shape = tuple(pick.choice([1, 2, 3, 9]) for _ in range(pick.randint(0, 4)))
        dtype = np.dtype(pick.choice(CARRIED))
        x, y = (scatter(pick, shape, dtype, maker(pick, anywhere)) for _ in "xy")
        key = (*(slice(None, None, pick.choice([2, -2])) for _ in shape), ...)
        with anywhere.allocate([2 * n for n in shape], dtype, cpu_access="none") as device:
            queue.copy(wrapped(pick, x.view), device[key])
            queue.copy(device[key], wrapped(pick, y.view))
        raw = f"V{dtype.itemsize}"
        y.expected.view(raw)[...] = x.expected.view(raw)
        same_bytes(y.memory, y.expected_memory)

    check()


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a[:, ::2],
        lambda a: a.T,
        lambda a: a[::-1, 100:900],
        lambda a: a[:, 1],
    ],
    ids=["whole", "every-second-column", "transposed", "window", "column"],
)
def test_large_views_cross_the_staging_ring(anywhere, view):
    array = ints(1000 * 1100).reshape(1000, 1100)
    expected = array.copy()
    for wrap in (np.asarray, hm.Buffer):
        for placement in ("copy", "stream"):
            a = wrap(view(array))
            anywhere.queue.parallel_for(a.shape, increment, a, placement=placement)
            del a
    view(expected)[...] += 4
    assert_array_equal(array, expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: np.broadcast_to(a[:7], (9, 7)),
        lambda a: np.broadcast_to(a[:9, None], (9, 7)),
        lambda a: sliding_window_view(a[:15], 7),
        lambda a: as_strided(a, (9, 7), (20, 12), writeable=False),
    ],
    ids=["rows", "columns", "windows", "interleaved"],
)
def test_an_input_may_overlap_itself(placed, view):
    x = view(placed.array(ints(99)))
    for wrap in (np.asarray, hm.Buffer):
        y = placed.array(np.zeros((9, 7), "i4"))
        with may_refuse(placed.placement if placed.placement == "zero_copy" else None):
            placed((9, 7), f, wrap(x), y)
            assert_array_equal(y, 2 * x + 1)


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_an_output_whose_axes_interleave_keeps_its_gaps(placed, wrap):
    array, expected = placed.array(ints(40)), ints(40)
    placed((3, 5), increment, wrap(as_strided(array, (3, 5), (20, 12))))
    as_strided(expected, (3, 5), (20, 12))[...] += 1
    assert_array_equal(array, expected)


@hm.kernel
def increment_fields(i, p):
    p[i]["a"] += 1
    p[i]["d"] += 1


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
@pytest.mark.parametrize("sort", ["column", "fields"])
def test_neighbours_that_another_thread_writes_are_untouched(placed, wrap, sort):
    if sort == "column":
        array = placed.array(np.zeros((4096, 2), "i4"))
        kernel, mine, counted, theirs = increment, array[:, 1], array[:, 1], array[:, 0]
    else:
        array = placed.array(np.zeros(4096, RECORD))
        kernel, mine, counted, theirs = increment_fields, array[["a", "d"]], array["d"], array["b"]
    stop, rounds = threading.Event(), [0]

    def write_neighbours():
        while not stop.wait(1e-4):
            theirs[...] += 1
            rounds[0] += 1

    thread = threading.Thread(target=write_neighbours)
    thread.start()
    try:
        for _ in range(8):
            placed(4096, kernel, wrap(mine))
    finally:
        stop.set()
        thread.join()
    assert_array_equal(counted, 8)
    assert_array_equal(theirs, np.array(rounds).astype(theirs.dtype)[0])


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_writing_some_fields_leaves_the_others(anywhere, wrap):
    array = np.zeros(50, RECORD)
    array["b"], array["c"] = 9, 1.5
    expected, some, queue = array.copy(), wrap(array[["a", "d"]]), anywhere.queue
    queue.fill(some, (3, 4))
    queue.parallel_for(50, increment_fields, some, placement="copy")
    source = np.ones(20, RECORD)[["a", "d"]]
    queue.copy(source, some[:20])
    queue.parallel_for(50, increment_fields, some, placement="copy")
    array["b"] = expected["b"] = 7  # not the buffer's, so the user may write it
    del some
    expected["a"], expected["d"] = 5, 6
    expected["a"][:20] = expected["d"][:20] = 2
    assert_array_equal(array, expected)


def test_a_field_that_lies_like_padding_is_left_alone(anywhere):
    array = np.zeros(9, np.dtype([("a", "i4"), ("b", "i4"), ("d", "i8")], align=True))
    with hm.Buffer(array[["a", "d"]]) as some:
        anywhere.queue.parallel_for(9, increment_fields, some, placement="copy").wait()
        array["b"] = 7
    assert array.tolist() == [(1, 7, 1)] * 9


def test_fields_of_one_buffer_are_views(anywhere):
    array = np.zeros(50, RECORD)
    with hm.Buffer(array) as b:
        anywhere.queue.parallel_for(50, f, b["a"], b["d"], placement="copy")
        b["b"] = 3
        anywhere.queue.parallel_for(50, increment_fields, b, placement="copy")
    assert array[["a", "b", "d"]].tolist() == [(1, 3, 2)] * 50


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_empty_arrays_run_nothing(placed, shape):
    array, acc = np.zeros(shape, "i4"), placed.acc
    for x in (
        array,
        hm.Buffer(array),
        hm.Buffer(shape=shape, dtype="i4"),
        acc.allocate(shape, "i4"),
    ):
        with hm.trace() as t:
            placed(shape, f, x, x).wait()
            acc.queue.copy(x, array).wait()
            acc.queue.fill(x, 1).wait()
        assert t.transfers == []
    assert hm.empty(shape, on=acc).shape == np.array(hm.Buffer(array)).shape == shape


def test_the_other_byte_order_gives_the_right_numbers(placed):
    x, y = placed.array(np.arange(99, dtype=">f4")), placed.array(np.zeros(99, ">f4"))
    placed(99, f, x, y)
    assert y.tolist() == [2 * n + 1 for n in range(99)]


def read_only_sources(folder):
    ints(5000).tofile(folder / "data")
    frame = pd.DataFrame(np.stack([ints(5000)] * 3, axis=1), columns=list("abc"))
    values = frame["b"].to_numpy().view()
    values.flags.writeable = False
    return np.memmap(folder / "data", "i4", "r"), values, memoryview(ints(5000).tobytes()).cast("i")


def test_read_only_memory_is_an_input_and_never_an_output(placed, tmp_path):
    for source in read_only_sources(tmp_path):
        for x in (source, hm.Buffer(source)):
            y = placed.array(ints(5000))
            with may_refuse(placed.placement if placed.placement == "zero_copy" else None):
                placed(5000, f, x, y)
                assert_array_equal(y, 2 * ints(5000) + 1)
            for write in (
                lambda x=x, y=y: placed(5000, f, y, x),
                lambda x=x, y=y: placed.queue.copy(y, x),
                lambda x=x: placed.queue.fill(x, 0),
            ):
                with pytest.raises(hm.AccessError, match="read-only"):
                    write()


def test_a_repeated_launch_still_refuses_a_read_only_output(anywhere):
    y = ints()
    for _ in range(3):
        anywhere.queue.parallel_for(8, increment, y)
    y.flags.writeable = False
    with pytest.raises(hm.AccessError, match="read-only"):
        anywhere.queue.parallel_for(8, increment, y)


def test_a_pandas_column_works_as_it_is(anywhere):
    frame, y = pd.DataFrame({"a": ints(), "b": ints() * 2}), ints()
    anywhere.queue.parallel_for(8, f, frame["b"], y)
    assert_array_equal(y, 4 * ints() + 1)


class Quantity(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


@pytest.mark.parametrize(
    "value, cause",
    [
        (np.array([1, None]), "objects"),
        (np.zeros(2, [("a", "i4"), ("b", "O")]), "objects"),
        (np.array(["a", "b"], np.dtypes.StringDType()), "strings"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
        (np.zeros(2).view(Quantity), "units"),
        (pd.Series([1, None], dtype="Int32"), "missing values"),
        (pd.Series([1, 2], dtype="category"), "categories"),
        (pd.Series(pd.date_range("2020", periods=2, tz="UTC")), "time zone"),
        ([1, 2], "not an array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_that_is_more_than_its_bytes_is_refused(value, cause):
    queue = hm.accelerator("cpu:1").queue
    for use in (
        lambda: hm.Buffer(value),
        lambda: queue.parallel_for(2, f, value, ints(2)),
        lambda: queue.copy(value, ints(2)),
    ):
        with pytest.raises(TypeError, match=cause):
            use()


@hm.kernel
def clamped(i, x, y):
    r, c = i
    y[r, c] = x[max(r - 2, 0), c] - 3 * x[min(r + 1, len(x) - 1), c]


@hm.kernel
def wrapping(i, x, y):
    r, c = i
    y[r, c] = x[r - 2, c] - 3 * x[(r + 1) % len(x), c]


@hm.kernel
def guarded(i, x, y):
    r, c = i
    if 2 <= r < len(x) - 1:
        y[r, c] += x[r - 2, c] - 3 * x[r + 1, c]


@hm.kernel
def histogram(i, x, counts):
    hm.atomic_add(counts, x[i] & 15, 1)


@pytest.mark.parametrize("kernel", [clamped, wrapping, guarded], ids=lambda k: k.__name__)
def test_a_stencil_streams_in_many_chunks(anywhere, kernel, monkeypatch):
    # Small slots cut even a small array finely, on routes that use no device memory too.
    monkeypatch.setattr("hetmem._placement.model.LARGEST_SLOT", 2 * KIB)
    pick = random.Random(kernel.__name__)
    for rows, limit in [(1, None), (3, None), (61, None), (203, None), (202, 8 * KIB)]:
        extent = (max(1, rows - pick.choice([0, 0, 5])), 24)
        flip = pick.choice([1, -1])
        x = np.random.default_rng(rows).integers(0, 999, (rows, 24), dtype="i4")[::flip]
        y = np.ones((rows, 24), "i4")
        r = np.arange(extent[0])
        up, down = (r - 2) % rows, (r + 1) % rows
        if rows < {clamped: 1, wrapping: 2, guarded: 4}[kernel]:
            continue
        if kernel is clamped:
            up, down = np.maximum(r - 2, 0), np.minimum(r + 1, rows - 1)
        expected = y.copy()
        expected[r] = x[up] - 3 * x[down]
        if kernel is guarded:
            expected[r] = 1 + expected[r] * ((r >= 2) & (r < rows - 1))[:, None]
        with room(anywhere, limit or 64 * MIB):
            anywhere.queue.parallel_for(extent, kernel, x, wrapped(pick, y), placement="stream")
        assert_array_equal(y, expected)


def test_a_memory_map_four_times_the_limit_streams(anywhere, tmp_path):
    count = MIB
    x = np.memmap(tmp_path / "x", "i4", "w+", shape=count)
    y = np.memmap(tmp_path / "y", "i4", "w+", shape=count)
    x[:], counts = ints(count), np.zeros(16, "i4")
    for placement in ("auto", "stream"):
        y[:] = 0
        with room(anywhere, x.nbytes // 4):
            anywhere.queue.parallel_for(count, f, x, y, placement=placement)
            anywhere.queue.parallel_for(count, histogram, x, counts, placement=placement)
        assert_array_equal(np.fromfile(tmp_path / "y", "i4"), 2 * x + 1)
    assert_array_equal(counts, count // 8)
