"""`hetmem.ops` against NumPy."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from hetmem import ops
from hetmem.ops import _extremes
from tests.arrays.layouts import Recording, placements, values
from tests.arrays.random_ops import check_random_call
from tests.runtime import doubles

BY_LENGTH = ["bincount", "compress", "flatnonzero"]
ALONG_AXES = [name for name in ops.__all__ if name not in (*BY_LENGTH, "dot")]


@pytest.fixture
def queue(monkeypatch):
    """The default one, on the reference."""
    monkeypatch.setenv("HETMEM_ACCELERATOR", "cpu:1")
    return hm.default_queue()


@pytest.fixture
def small_blocks(monkeypatch):
    """Short arrays are searched as long ones are."""
    monkeypatch.setattr(_extremes, "_MANY", 4000)


@pytest.fixture(params=["cpu:1", "discrete-pinned"])
def separate(request):
    """Memory apart from the host's, with the kernels for work-items and those for groups."""
    acc = doubles.named(request.param)
    yield acc
    acc.memory_limit = None


def same(found, expected):
    assert type(found) is type(expected)
    assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", ops.__all__)
def test_random_calls_agree_with_numpy(name, small_blocks):
    rng = np.random.default_rng(list(name.encode()))
    for selector in ("cpu:0", "cpu:1", "discrete-host") * 2:
        check_random_call(rng, doubles.named(selector), name)


@pytest.mark.long
@pytest.mark.parametrize("name", ops.__all__)
def test_many_random_calls_agree_with_numpy(anywhere, name, small_blocks):
    rng = np.random.default_rng(list((name + anywhere.backend).encode()))
    for _ in range(16 if anywhere._engine.info.dialect else 150):
        check_random_call(rng, anywhere, name)


@pytest.mark.long
def test_each_function_agrees_with_numpy_under_each_placement(anywhere):
    rng = np.random.default_rng(0)
    x = values(rng, (700, 900), "f4")
    calls = [(name, [x], {"axis": axis}) for name in ALONG_AXES for axis in (None, 0, 1)]
    calls = [(name, [np.sign(x) if name == "prod" else x], named) for name, _, named in calls]
    flat, labels = x.ravel(), abs(x).astype("i4").ravel()
    calls += [("dot", [flat, flat], {}), ("flatnonzero", [x], {}), ("compress", [flat > 0, x], {})]
    calls += [("bincount", [labels], {}), ("bincount", [labels, flat], {})]
    for placement in placements(anywhere):
        queue = Recording(anywhere, placement)
        for name, arrays, named in calls:
            found = getattr(ops, name)(*arrays, **named, queue=queue)
            expected = getattr(np, name)(*arrays, **named)
            np.testing.assert_allclose(found, expected, 3e-7 * (name == "mean"), strict=True)


def test_compiled_kernels_agree_with_numpy(anywhere):
    x = values(np.random.default_rng(0), 1000, "i4")
    same(ops.cumsum(x, queue=anywhere.queue), np.cumsum(x))
    same(ops.max(x, queue=anywhere.queue), np.max(x))


@pytest.mark.long
def test_a_float32_sum_of_many_values_is_accurate(anywhere):
    x = np.random.default_rng(0).random(1 << 25, "f4")
    exact = math.fsum(x.reshape(1 << 12, -1).sum(1, dtype="f8"))
    for placement in placements(anywhere):
        queue = Recording(anywhere, placement)
        assert abs(float(ops.sum(x, queue=queue)) / exact - 1) < 1e-6, placement
        assert abs(float(ops.mean(x, queue=queue)) * len(x) / exact - 1) < 1e-6, placement
    assert abs(float(ops.cumsum(x, queue=anywhere.queue)[-1]) / exact - 1) < 1e-6


@pytest.mark.parametrize("code", "bBiIqQefd")
def test_the_ends_of_a_dtype_are_ordered(queue, code):
    kind = np.dtype(code).kind
    info = (np.finfo if kind == "f" else np.iinfo)(code)
    ends = [info.min, info.max, 0, 1]
    if kind == "f":
        ends += [np.inf, -np.inf, -0.0, info.smallest_subnormal, np.nan, -np.nan]
    ends = np.array(ends, code)
    pairs = np.stack(np.meshgrid(ends, ends), -1)
    for name in ("argmin", "argmax", "min", "max"):
        same(getattr(ops, name)(pairs, -1), getattr(np, name)(pairs, -1))


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_the_first_best_is_found_in_any_block(queue, small_blocks, wrap):
    for places in ([0, 20_000], [16_384, 16_385, 39_999], [39_999]):
        for best in (5.0, np.nan):
            x = np.zeros(40_000)
            x[places] = best
            assert np.array(ops.argmax(wrap(x))) == places[0]


def test_a_search_of_a_host_array_reads_it_about_once(queue):
    x = np.random.default_rng(0).random(1 << 19)
    with hm.trace() as t:
        same(ops.argmin(x), np.argmin(x))
    assert t.bytes_to_device < 1.05 * x.nbytes


def test_an_infinity_spoils_no_running_sum_before_it(separate):
    x = np.ones(3000, "f4")
    x[[1500, 2500]] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        same(ops.cumsum(x, queue=separate.queue), np.cumsum(x))


@pytest.mark.parametrize("wrap", [np.asarray, hm.Buffer])
def test_data_larger_than_the_device_streams(separate, wrap):
    x = values(np.random.default_rng(0), 20_001, "f8")
    flags, queue = x != 0, separate.queue
    separate.trim()
    separate.memory_limit = x.nbytes // 2
    for name, arrays in [("cumsum", [x]), ("flatnonzero", [x]), ("compress", [flags, x])]:
        with hm.trace() as t:
            found = np.array(getattr(ops, name)(*map(wrap, arrays), queue=queue))
        same(found, getattr(np, name)(*arrays))
        assert t.bytes_to_device < 2.1 * x.nbytes, name  # two passes, and none over the result


def test_a_few_long_rows_stream_too(separate):
    m = values(np.random.default_rng(0), (2, 30_000), "f8")
    separate.trim()
    separate.memory_limit = m.nbytes // 4
    for name, axis in [("sum", 1), ("max", 0), ("cumsum", 1), ("cumsum", 0)]:
        same(getattr(ops, name)(m, axis, queue=separate.queue), getattr(np, name)(m, axis))
    for rows in (m, m.reshape(40, -1)):
        flags = np.arange(len(rows)) % 8 == 1
        same(ops.compress(flags, rows, 0, queue=separate.queue), rows[flags])


def test_buffers_give_a_buffer_and_nothing_comes_back(queue):
    x = np.arange(6.0).reshape(2, 3)
    b = hm.Buffer(x)
    with hm.trace() as t:
        total, top, means = ops.sum(b), ops.argmax(b), ops.mean(b, 0)
        queue.wait()
    assert (t.bytes_to_device, t.bytes_to_host) == (x.nbytes, 0)
    assert isinstance(total, hm.Buffer) and total.shape == () and total == 15 and top == 5
    same(np.array(means), x.mean(0))


def test_lists_columns_accessors_and_dask_arrays(queue):
    same(ops.sum([[1, 2], [3, 4]], 0), np.array([4, 6]))
    same(ops.max(3.5), np.float64(3.5))
    same(ops.cumsum(pd.Series([1, 2], index=[9, 8])), np.array([1, 3]))
    same(ops.bincount([]), np.zeros(0, np.intp))
    b, out = hm.Buffer(np.arange(6).reshape(2, 3)), hm.Buffer(shape=3, dtype=int)
    ops.sum(b.access("read", on=hm.accelerator()), 0, out=out.access("write", on=hm.accelerator()))
    same(np.array(out), np.array([3, 5, 7]))
    same(ops.sum(pytest.importorskip("dask.array").ones(5, chunks=2)), np.float64(5))


@pytest.mark.long
def test_another_librarys_array_gives_a_buffer():
    dpnp = pytest.importorskip("dpnp")
    queue = hm.accelerator("sycl").queue
    found = ops.sum(dpnp.arange(6).reshape(2, 3).T, 1, queue=queue)
    assert isinstance(found, hm.Buffer)
    same(np.array(found), np.array([3, 5, 7]))


def test_a_memory_map_is_read_and_written(queue, tmp_path):
    x, y = (np.memmap(tmp_path / name, "i8", "w+", shape=100) for name in "xy")
    x[:] = 1
    assert ops.cumsum(x, out=y) is y and y.tolist() == list(range(1, 101))


def test_records_are_compressed(queue):
    rows = np.array([(1, 2.0), (3, 4.0), (5, 6.0)], [("id", "i2"), ("mass", "f8")])
    same(ops.compress([True, False, True], rows), rows[::2])
    same(ops.compress([0, 1, 1], np.stack([rows, rows]).T), rows[:2])


def test_an_out_may_overlap_the_input(queue):
    m = np.arange(12.0).reshape(3, 4)
    expected = m.sum(0)
    same(ops.sum(m, 0, out=m[1]), expected)
    for source, target in [(np.s_[:], np.s_[:]), (np.s_[:-1], np.s_[1:])]:
        x = np.arange(2500)
        expected = np.cumsum(x[source])
        same(ops.cumsum(x[source], out=x[target]), expected)


@pytest.mark.parametrize(
    ("name", "x", "dtype"),
    [
        ("sum", np.float32([2**24, 1]), "f8"),
        ("sum", np.array([1.5, 2.75]), "i8"),
        ("sum", np.uint8([200, 201]), "i8"),
        ("mean", np.int8([100, 101]), "f4"),
        ("max", np.int8([1, 3]), ">f4"),
        ("any", np.array([0, 1.5]), "i4"),
        ("argmax", np.array([1, 3]), "i4"),
    ],
)
def test_an_out_of_another_dtype_gets_what_numpy_puts_there(queue, name, x, dtype):
    same(*(getattr(each, name)(x, out=np.empty((), dtype)) for each in (ops, np)))


def test_the_mean_of_nothing_warns(queue):
    with pytest.warns(RuntimeWarning, match="Mean of empty slice"):
        same(ops.mean(np.ones((0, 2), "f4"), 0), np.full(2, np.nan, "f4"))


M = np.ones((2, 3), "f4")
V = M[0]
LABELS = np.arange(3)


@pytest.mark.parametrize(
    ("name", "args", "named", "error", "words"),
    [
        ("sum", [M, 2], {}, np.exceptions.AxisError, "axis 2 is out of bounds"),
        ("sum", [M, (0, -2)], {}, ValueError, "duplicate value in 'axis'"),
        ("sum", [M, 1.0], {}, TypeError, "integer"),
        ("sum", [M, True], {}, TypeError, "integer"),
        ("sum", [M, 0], {"out": np.ones(2, "f4")}, ValueError, r"shape \(2,\).*\(3,\)"),
        ("sum", [M, 0], {"out": np.broadcast_to(V, 3)}, ValueError, "read-only"),
        ("sum", [M * 1j], {"out": np.ones(())}, TypeError, "same_kind"),
        ("sum", [M], {"out": 0.0}, TypeError, "out must be an array"),
        ("sum", [M], {"queue": "cpu:1"}, TypeError, "Queue or a Graph"),
        ("sum", [np.array(["a"])], {}, TypeError, "<U1"),
        ("sum", [np.ma.array([1, 2], mask=[0, 1])], {}, TypeError, "mask"),
        ("prod", [np.ones(2, "m8[s]")], {}, TypeError, "timedelta64"),
        ("min", [M[:0]], {}, ValueError, "zero-size array to reduction operation minimum"),
        ("max", [M[:0], 0], {}, ValueError, "zero-size array to reduction operation maximum"),
        ("argmax", [M[:0]], {}, ValueError, "argmax of an empty sequence"),
        ("argmin", [M, (0,)], {}, TypeError, "integer"),
        ("argmin", [M], {"out": np.ones((), "f4")}, TypeError, "'safe'"),
        ("dot", [V, V[1:]], {}, ValueError, "not aligned"),
        ("dot", [M, V], {}, ValueError, "two vectors"),
        ("dot", [V, V], {"out": np.ones(())}, ValueError, "not acceptable"),
        ("cumsum", [M], {"out": M.copy()}, ValueError, "does not match"),
        ("compress", [M, M], {}, ValueError, "1-d"),
        ("compress", [V, V], {"out": np.ones(3)}, TypeError, "'safe'"),
        ("flatnonzero", [V], {"out": np.ones(3, bool)}, TypeError, "same_kind"),
        ("bincount", [V], {}, TypeError, "'safe'"),
        ("bincount", [LABELS[None]], {}, ValueError, "too deep"),
        ("bincount", [LABELS, V[1:]], {}, ValueError, "same length"),
        ("bincount", [LABELS, V * 1j], {}, TypeError, "'safe'"),
        ("bincount", [LABELS, None, -1], {}, ValueError, "minlength"),
    ],
)
def test_bad_input_is_refused_before_anything_is_queued(queue, name, args, named, error, words):
    with hm.trace() as t, pytest.raises(error, match=words):
        getattr(ops, name)(*args, **named)
    assert not t.transfers and not t.decisions


def test_bad_data_is_refused_and_out_is_untouched(queue):
    out = np.full(2, 7)
    with pytest.raises(ValueError, match="negative"):
        ops.bincount([1, -1], out=out)
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 2"):
        ops.compress([1, 1, 1], [1, 2], out=out)
    with pytest.raises(ValueError, match="does not match"):
        ops.flatnonzero([1, 1, 1], out=out)
    with pytest.raises((MemoryError, ValueError)):
        ops.bincount([1 << 60])
    same(out, np.full(2, 7))


@pytest.mark.parametrize("name", [*ALONG_AXES, "dot"])
def test_a_graph_runs_it_on_the_present_contents_each_time(queue, name, small_blocks):
    rng, x = np.random.default_rng(0), np.zeros(4100)
    args = [x] * (1 + (name == "dot"))
    g = hm.Graph(queue)
    outs = [np.full_like(getattr(np, name)(*args), 7) for _ in "ab"]
    assert getattr(ops, name)(*args, out=outs[0], queue=g) is outs[0]
    temporary = getattr(ops, name)(*args, queue=g)
    g.copy(temporary, outs[1])
    with pytest.raises(hm.AccessError):
        np.array(temporary)
    assert np.all(outs[0] == outs[0].dtype.type(7))
    for choices in ([0, 1], [-1, 1]):
        x[...] = rng.choice(choices, len(x))
        g.run()
        for out in outs:
            same(out[()], getattr(np, name)(*args))


def test_a_graph_converts_a_column_at_each_run(queue):
    pytest.importorskip("pyarrow")
    column, total, g = pd.Series([1, 2], dtype="int64[pyarrow]"), np.zeros((), int), hm.Graph(queue)
    ops.sum(column, out=total, queue=g)
    column[0] = 5
    g.run()
    assert total == 7


@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_graph_refuses_a_length_that_depends_on_the_data(queue, name):
    with pytest.raises(hm.UnsupportedError, match="depends on the data"):
        getattr(ops, name)(*[LABELS] * (1 + (name == "compress")), queue=hm.Graph(queue))


def test_it_needs_neither_doubles_nor_wide_atomics():
    claims = {"type": "integrated_gpu", "doubles": False, "wide_atomics": False}
    queue = doubles.wrap(hm.accelerator("cpu:0"), **claims)[0].queue
    same(ops.mean(np.uint8([200, 201]), queue=queue), np.float32(200.5))
    same(ops.mean(np.array([200, 201]), queue=queue), np.float32(200.5))
    same(ops.max(np.complex64([1j, 2j]), queue=queue), np.complex64(2j))
    for labels in (np.array([1, 1, 0]), np.array([9000, 1])):
        weights = np.full(len(labels), 0.5, "f4")
        same(ops.bincount(labels, queue=queue), np.bincount(labels))
        same(ops.bincount(labels, weights, queue=queue), np.float32(np.bincount(labels, weights)))
    with pytest.raises(hm.UnsupportedError, match="float32"):
        ops.sum(np.ones(2), queue=queue)
