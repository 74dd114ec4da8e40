"""`hm.vectorize` against NumPy's ufuncs."""

import dataclasses
import inspect
import pickle
import warnings
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem import ops
from hetmem._api import broadcasting
from tests.arrays.layouts import DTYPES, Recording, any_shape, placements, scattered, values


@hm.vectorize
def mix(a, b):
    """Twice the first, times the second."""
    return (a + a) * b


@hm.vectorize
def affine(x, gain=2, *, bias=1):
    return gain * x + bias


@hm.vectorize
def split(a, b):
    return a + b, a < b


@pytest.fixture
def queue(monkeypatch):
    """The default one, on the reference."""
    monkeypatch.setenv("HETMEM_ACCELERATOR", "cpu:1")
    return hm.default_queue()


def same(found, expected):
    assert type(found) is type(expected)
    assert_array_equal(found, expected, strict=True)


def check_random_call(rng, acc, dtypes, most_axes):
    shape = any_shape(rng, most_axes)
    args = []
    for _ in range(2):
        own = [1 if rng.random() < 0.2 else n for n in shape][rng.integers(3) // 2 :]
        array = scattered(rng, values(rng, own, dtypes[rng.integers(len(dtypes))], nans=True))
        form = rng.integers(10)
        args.append([2, 0.5, np.broadcast_to(array, shape)][form] if form < 3 else array)
    expected = np.multiply(
        np.add(args[0], args[0]) if np.ndim(args[0]) else args[0] + args[0], args[1]
    )
    out = scattered(rng, np.zeros_like(expected)) if rng.random() < 0.3 else None
    given = [hm.Buffer(a) if isinstance(a, np.ndarray) and rng.random() < 0.3 else a for a in args]
    placement = rng.choice(placements(acc)).item()
    for _ in range(2):  # the second call is remembered
        found = mix(*given, out=out, queue=acc.queue, placement=placement)
        if out is not None:
            assert found is out
        elif any(isinstance(each, hm.Buffer) for each in given):
            assert isinstance(found, hm.Buffer)
        else:
            assert type(found) is type(expected)
        assert_array_equal(np.array(found), expected, strict=True)
        if np.ndim(found):
            found[...] = 0


def test_random_calls_agree_with_numpy(anywhere):
    rng, compiles = np.random.default_rng(3), anywhere._engine.info.dialect is not None
    for _ in range(2 if compiles else 15):
        check_random_call(rng, anywhere, DTYPES, 5)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_many_random_calls_agree_with_numpy(anywhere, seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(30 if anywhere._engine.info.dialect else 300):
        check_random_call(rng, anywhere, DTYPES, 6)


def test_a_result_has_the_order_that_a_ufunc_gives():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(2, 4, rng.integers(1, 5)).tolist())
        a, b = (scattered(rng, np.zeros([rng.choice([1, n, n]) for n in shape])) for _ in "ab")
        expected = np.add(a, b)
        nest = broadcasting.nest(expected.shape, ((a.shape, a.strides), (b.shape, b.strides)))
        assert expected.transpose(nest.order).flags.c_contiguous


@pytest.mark.parametrize("order", "CF")
def test_dense_arrays_of_any_rank_take_one_flat_launch(order):
    queue = Recording(hm.accelerator("cpu:1"))
    x = np.arange(720.0).reshape((2, 3, *[1] * 40, 4, 5, 6), order=order)
    y = mix(x, x, queue=queue)
    same(y, 2 * x * x)
    assert queue.extents == [(720,)] and y.flags.owndata and y.flags[f"{order}_CONTIGUOUS"]


def test_axes_that_cannot_merge_work_past_three(acc):
    a, b = np.arange(30).reshape(2, 1, 3, 1, 5), np.arange(28).reshape(4, 1, 7, 1)
    same(mix(a, b, queue=acc.queue), 2 * a * b)


def test_it_streams_what_does_not_fit_and_moves_each_byte_once():
    acc = hm.accelerator("cpu:1")
    x, row = np.ones((64, 64, 64), "f4", order="F"), np.arange(64, dtype="f4")[:, None, None]
    acc.memory_limit = x.nbytes // 4
    try:
        with hm.trace() as t:
            y = mix(x, np.broadcast_to(row, x.shape), queue=acc.queue)
    finally:
        acc.memory_limit = None
    same(y, 2 * x * row)
    assert (t.bytes_to_device, t.bytes_to_host) == (x.nbytes + row.nbytes, y.nbytes)


def test_scalars_lists_and_empty_arrays(queue):
    same(mix(2, 3), np.int64(12))
    same(mix(np.float32(2), 0.5), np.float32(2))
    same(mix(np.array(2, "u1"), 3), np.uint8(12))
    same(mix([1, 2], (3.0, 4.0)), np.array([6.0, 16.0]))
    same(mix(np.ones((0, 3), "f4"), np.ones(3, "i4")), np.ones((0, 3)))
    for _ in range(2):
        same(mix(np.ones(0, "f4"), 2), np.ones(0, "f4"))


def test_calls_that_are_remembered_follow_lengths_and_types(queue):
    for n, dtype, gain in [(5, "f4", 2), (6, "f4", 3), (6, "i4", 3), (6, "i4", 0.5), (5, "f4", 2)]:
        x = np.arange(n, dtype=dtype)
        same(affine(x, gain), gain * x + 1)
        same(np.array(affine(hm.Buffer(x), gain)), gain * x + 1)
    m = np.arange(6).reshape(2, 3)
    for view in (m, m, m.T):
        same(np.array(affine(hm.Buffer(view))), 2 * view + 1)


def test_arrays_with_no_axes_are_remembered_apart(queue):
    x, two = np.arange(6.0).reshape(2, 3), np.array(2.0)
    for wrap in (np.asarray, hm.Buffer) * 2:
        for a, b in [(x, two), (two, x), (x[0], two), (two, two), (x.T, two)]:
            same(np.array(mix(wrap(a), wrap(b))), np.array(2 * a * b))
        same(mix(wrap(two), two, out=np.empty(3)), np.full(3, 8.0))
        with pytest.raises(ValueError, match="non-broadcastable"):
            mix(wrap(x), two, out=np.empty(()))


def test_defaults_keywords_and_arguments_that_go_whole(queue):
    @dataclasses.dataclass
    class Table:
        entries: np.ndarray
        scale: float

    @hm.vectorize
    def look_up(i, table, out=None):
        return table.entries[i] * table.scale if out is None else out

    x = np.arange(3, dtype="f4")
    same(affine(x, bias=x), 3 * x)
    same(affine(gain=3, x=x), 3 * x + 1)
    same(look_up([2, 0], Table(x, 2.0)), np.float32([4, 0]))
    same(look_up([2, 0], Table(x, 2.0), True), np.array([True, True]))


def test_times_and_records(queue):
    @hm.vectorize
    def later(p, step):
        return p["start"] + p["count"] * step

    p = np.array([("2024-02-28", 2)], [("start", "M8[D]"), ("count", "i4")])
    same(later(p, np.timedelta64(12, "h")), np.array(["2024-02-29T00"], "M8[h]"))


def test_a_tuple_gives_a_tuple(acc):
    a, b = np.arange(6, dtype="f4").reshape(2, 3), np.float32([2, 2, 2])
    total, less = split(a, b, queue=acc.queue)
    same(total, a + b)
    same(less, a < b)
    found = split(a, b, out=(a, None), queue=acc.queue)
    assert found[0] is a
    same(a, total)
    same(found[1], less)


def test_outputs_may_swap_with_inputs(queue):
    @hm.vectorize
    def swap(a, b):
        return b, a

    a, b = np.arange(3), np.arange(3, 6)
    swap(a, b, out=(a, b))
    assert (a.tolist(), b.tolist()) == ([3, 4, 5], [0, 1, 2])


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m, m, m),
        lambda m: (m.ravel()[:-1], 1, m.ravel()[1:]),
        lambda m: (m.T, m, m),
        lambda m: (m.T, 1, m),
        lambda m: (m, 1, m.T),
        lambda m: (m[::-1], m[0], m),
        lambda m: (m[1, 1, ...], m, m),
        lambda m: (m[:, :1], 1, m),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_an_out_that_overlaps_an_input_gets_numpys_result(queue, views, wrap):
    ours, theirs = np.arange(16).reshape(4, 4), np.arange(16).reshape(4, 4)
    a, b, out = views(theirs)
    np.multiply(a + a, b, out=out)
    a, b, out = views(wrapped := wrap(ours))
    mix(a, b, out=out)
    same(np.array(wrapped), theirs)


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_table_that_is_also_the_out_is_read_as_it_was(queue, wrap, in_a_graph):
    table, outside = wrap(np.arange(6.0)), wrap(np.arange(6.0))

    @hm.vectorize
    def look_up(k, inside):
        return inside.rows[k], outside[k] - outside[k - 1]

    graph, inside = hm.Graph(queue), namedtuple("Table", "rows")(table)
    look_up(np.arange(6)[::-1], inside, out=(table, outside), queue=graph if in_a_graph else queue)
    graph.run().wait()
    assert np.array(table).tolist() == [5, 4, 3, 2, 1, 0]
    assert np.array(outside).tolist() == [1, 1, 1, 1, 1, -5]


def test_an_accessor_of_a_table_may_be_the_out(queue):
    table = hm.Buffer(np.arange(4))

    @hm.vectorize
    def look_up(k):
        return table[k]

    look_up(np.arange(4)[::-1], out=table.access("write"), queue=queue)
    assert np.array(table).tolist() == [3, 2, 1, 0]


def test_an_int_argument_is_weak_in_where(queue):
    @hm.vectorize
    def keep(x, fill):
        return np.where(x > 9, x, fill)

    @hm.vectorize
    def mirror(x, level):
        return np.where(x > 9, x, -level)

    x = np.uint8([1, 50, 220])
    same(mirror(np.int16(x), 7, queue=queue), np.int16([-7, 50, 220]))
    same(keep(x, 7, queue=queue), np.uint8([7, 50, 220]))
    with pytest.raises(OverflowError, match="cannot hold -1"):
        keep(x, -1, queue=queue)


def test_a_total_in_a_buffer_is_a_number_and_no_sequence(queue):
    x = hm.Buffer(np.arange(5.0))
    total = ops.sum(x, queue=queue)
    assert (float(total), int(total), complex(total)) == (10, 10, 10)
    assert list(x) == [0, 1, 2, 3, 4]
    with pytest.raises(TypeError, match="0-d"):
        sum(total)
    with pytest.raises(TypeError, match=r"shape \(5,\)"):
        float(x)


def test_out_is_cast_and_broadcast_to(queue):
    out = np.zeros((2, 3), "f4")
    assert mix(np.arange(3.0), 1, out=out) is out
    assert out.tolist() == [[0, 2, 4]] * 2
    assert mix(1, 2, out=(np.zeros(()),)) == 4


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("args", "named", "error", "words"),
    [
        ((np.ones(2), np.ones(3)), {}, ValueError, r"broadcast together with shapes \(2,\) \(3,\)"),
        ((np.ones((2, 3)), 1), {"out": np.ones(3)}, ValueError, "non-broadcastable output"),
        ((np.ones(3), 1), {"out": np.ones(3, int)}, TypeError, "same_kind"),
        ((np.ones(3), 1), {"out": read_only(np.ones(3))}, ValueError, "read-only"),
        ((np.ones(3), 1), {"out": [0, 0, 0]}, TypeError, "out must be an array"),
        ((np.ones(3), 1), {"out": 0}, TypeError, "out must be an array"),
        ((np.ones(3), 1), {"out": (np.ones(3),) * 2}, ValueError, "one entry for each"),
        ((np.ones(3), 1), {"out": ()}, ValueError, "one entry for each"),
        ((np.ones(3), 1), {"out": np.ma.ones(3)}, TypeError, "mask"),
        ((np.ma.masked_equal([1, 2], 1), 1), {}, TypeError, "`a` is a MaskedArray"),
        (([np.ma.masked_equal([1, 2], 1)], 1), {}, TypeError, "mask"),
        ((np.ones(3), np.ma.masked), {}, TypeError, "mask"),
        ((pd.Series([1, None], dtype="Int64"), 1), {}, TypeError, "missing values"),
        ((np.array([None]), 1), {}, TypeError, "Python objects"),
        ((np.ones(3),), {}, TypeError, "`b` is missing"),
        ((np.ones(3), 1, np.ones(3)), {}, TypeError, "as out="),
        ((np.ones(3), 1), {"where": True}, TypeError, "`where` is unexpected"),
        ((np.ones(0), 1), {"placement": "fast"}, ValueError, "placement must be one of"),
        ((np.ones(3), 1), {"queue": "cpu"}, TypeError, "a Queue or a Graph"),
        ((np.ones(3, "u1"), 300), {}, OverflowError, "300"),
    ],
)
def test_bad_input_is_refused_before_anything_moves(queue, args, named, error, words):
    mix(np.ones(3), 1, out=np.ones(3))
    with hm.trace() as t, pytest.raises(error, match=words):
        mix(*args, **named)
    assert not t.transfers


def test_a_function_must_return_numbers(queue):
    @hm.vectorize
    def nothing(x):
        x += 1

    @hm.vectorize
    def faulty(x):
        return x.missing

    with pytest.raises(hm.KernelError, match="it returns None"):
        nothing(np.ones(2))
    with pytest.raises(hm.KernelError, match=r"return x\.missing"):
        faulty(np.ones(2))
    with pytest.raises(TypeError, match=r"@hm\.vectorize takes a function made by `def`"):
        hm.vectorize(np.sin)


def test_it_looks_like_its_function():
    assert (mix.__name__, mix.__doc__) == ("mix", "Twice the first, times the second.")
    assert list(inspect.signature(mix).parameters) == ["a", "b"]


def test_kernels_and_other_functions_call_it_as_a_helper(queue):
    @hm.kernel
    def through(i, function, x):
        x[i] = function(x[i], 3) + affine(x[i], bias=0)

    @hm.vectorize
    def outer(x):
        return split(x, mix(x, 2))[0]

    for function in (mix, pickle.loads(pickle.dumps(mix))):
        x = np.arange(3)
        queue.parallel_for(3, through, function, x)
        assert x.tolist() == [0, 8, 16]
    same(outer(x), 5 * x)


def test_outside_names_are_treated_as_in_a_kernel(queue):
    @hm.function
    def step(x):
        return x + 1

    @hm.vectorize
    def stepped(x):
        return step(x) * gain

    @hm.vectorize
    def chosen(k):
        return table[k]

    x, gain, table = np.arange(4), 2, np.arange(4, dtype="i2")
    same(stepped(x), (x + 1) * 2)
    same(chosen(x), table)

    @hm.function
    def step(x):  # noqa: F811
        return x / 2

    table = np.float32([4, 3, 2, 1])
    same(stepped(x), x * 1.0)
    same(chosen(x), table)
    gain = 3
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        same(stepped(x), x * 1.0)
        same(stepped(np.float32(2)), np.float32(2))  # another kernel, with the same first value
    assert [each.category for each in caught] == [hm.KernelWarning]


def test_it_pickles_with_its_helpers_and_tables(queue):
    table, pair = np.float32([5, 6, 7]), (affine, 2)

    @hm.vectorize
    def local(k):
        return pair[0](table[k], pair[1])

    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(local))))
    same(twice([2, 0]), np.float32([15, 11]))
    assert pickle.loads(pickle.dumps(mix)) is pickle.loads(pickle.dumps(mix))


def test_device_arguments_give_a_buffer_that_stays_there(queue):
    x = np.arange(1024, dtype="f4")
    with hm.accelerator().allocate(1024, "f4", cpu_access="none") as d:
        queue.copy(x, d)
        with hm.trace() as t:
            y = mix(affine(d), d[::-1])
        assert type(y) is hm.Buffer and not t.transfers
    same(np.array(y), 2 * (2 * x + 1) * x[::-1])
    assert mix(hm.Buffer(np.array(2)), 3).shape == ()
    same(mix(hm.Constant(x), 1), 2 * x)


def test_accessors_are_subscripted_as_they_lie(queue):
    m, row = np.arange(24).reshape(2, 1, 3, 4).T, np.arange(2)
    found = mix(hm.Buffer(m).access("read", placement="copy"), row)
    same(np.array(found), 2 * m * row)


def test_another_librarys_array_gives_a_buffer():
    dpnp = pytest.importorskip("dpnp")
    acc = hm.accelerator("sycl")
    m = np.arange(6, dtype="f4").reshape(2, 3)
    d = dpnp.asarray(m, sycl_queue=acc._engine.device._queue)
    y = mix(d.T, m[:, 0], queue=acc.queue)
    assert type(y) is hm.Buffer
    same(np.array(y), 2 * m.T * m[:, 0])
    assert affine(m, out=d, queue=acc.queue) is d
    same(dpnp.asnumpy(d), 2 * m + 1)


def test_in_a_graph_results_are_temporaries(queue):
    x, gain, y = np.arange(6.0).reshape(2, 3).T, np.array(2.0), np.zeros((3, 2))
    g = hm.Graph(queue)
    t = affine(x, gain, queue=g)
    mix(t, pd.Series([1, 2]).to_numpy(), out=y, queue=g)
    assert not y.any()
    with pytest.raises(hm.AccessError):
        np.array(t)
    for gain[...] in (2, 3):
        g.run().wait()
        same(y, 2 * (gain * x + 1) * [1, 2])


def test_a_series_keeps_its_labels(queue):
    a = pd.Series([1, 2, 3], list("xyz"), name="n")
    pd.testing.assert_series_equal(mix(a, [1, 0, 2]), 2 * a * [1, 0, 2])
    pd.testing.assert_series_equal(mix(a, a[::-1].rename("m")), (2 * a * a).rename(None))
    pd.testing.assert_series_equal(split(a, 2)[1], a < 2)
    frame = pd.DataFrame({"p": a, "q": -a})
    pd.testing.assert_frame_equal(mix(frame, frame[["q", "p"]]), 2 * frame * frame)
    assert np.array(mix(a, hm.Buffer(np.ones(3)))).tolist() == [2, 4, 6]


def test_unlike_labels_are_never_paired_by_position(queue):
    a = pd.Series([1, 2, 3], list("xyz"))
    for other in (a.set_axis(list("xyw")), a.set_axis(list("xxy")), a[:1]):
        with pytest.raises(ValueError, match="`a` and `b` have unlike labels"):
            mix(a, other)
    with pytest.raises(ValueError, match="the labels have"):
        mix(a, np.ones((2, 3)))
    with pytest.raises(TypeError, match="DataFrame"):
        mix(a, a.to_frame())


def test_a_data_array_is_lined_up_by_name(queue):
    xr = pytest.importorskip("xarray")
    a = xr.DataArray(np.arange(4).reshape(2, 2), {"r": [5, 6], "c": [0, 1]}, ("r", "c"), "n")
    xr.testing.assert_identical(mix(a, a.T), 2 * a * a)
    xr.testing.assert_equal(mix(a.r, a.c), 2 * a.r * a.c)
    xr.testing.assert_identical(affine(a[0, 1]), 2 * a[0, 1] + 1)
    with pytest.raises(ValueError, match="align"):
        mix(a, a[::-1])
    with pytest.raises(TypeError, match="to_xarray"):
        mix(a, pd.Series([1, 2]))
    pytest.importorskip("dask.array")
    lazy = mix(a.chunk(1), a.T)
    assert lazy.chunks is not None
    xr.testing.assert_identical(lazy.compute(), 2 * a * a)


def test_a_dask_array_gives_a_lazy_one(queue):
    da = pytest.importorskip("dask.array")
    m, row = np.arange(24, dtype="f4").reshape(6, 4), np.arange(4, dtype="i2")
    d = da.from_array(m, chunks=(4, 3))
    with hm.trace() as t:
        y, (total, less) = mix(d, row), split(d[:, :1], d)
    assert not t.transfers and (y.chunks, y.dtype, less.dtype) == (d.chunks, "f4", bool)
    same(y.compute(), 2 * m * row)
    same(total.compute(), m[:, :1] + m)
    same(less.compute(), m[:, :1] < m)
    same(affine(d[d > 20], bias=0.5).compute(), 2 * m[m > 20] + 0.5)
    assert len({mix(d, 2).name, mix(d, 2).name, mix(d, 2.0).name, affine(d, 2).name}) == 3
    same(mix(d, 1, out=np.empty_like(m)), 2 * m)
    own = Recording(hm.accelerator("cpu:0"))
    same(mix(d, 1, queue=own).compute(), 2 * m)
    assert len(own.extents) == 4
    with pytest.raises(ValueError, match="broadcast"):
        mix(d, np.ones(5))
    with pytest.raises(TypeError, match="mask"):
        mix(da.ma.masked_equal(d, 1), 1)


def test_without_doubles_promotion_stops_at_float32():
    from tests.runtime import doubles

    acc, _ = doubles.wrap(hm.accelerator("cpu:1"), doubles=False)
    same(affine(np.arange(3, dtype="i4"), 0.5, queue=acc.queue), np.float32([1, 1.5, 2]))


def test_the_default_queue_follows_the_selector(monkeypatch):
    for selector in ("cpu:0", "cpu:1"):
        monkeypatch.setenv("HETMEM_ACCELERATOR", selector)
        assert hm.default_queue() is hm.default_queue()
        assert selector in repr(hm.default_queue())
