"""Transposed, reshaped and retyped views are NumPy's, and stay coherent on every device."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import f, increment, ints, may_refuse

HOSTS = {
    "C": lambda a: a,
    "Fortran": lambda a: a.T,
    "reversed": lambda a: a[::-1, :, ::-1],
    "rows": lambda a: a[::2],
    "columns": lambda a: a[:, :, ::2],
    "window": lambda a: a[1:, 1:5, 1:7],
    "permuted": lambda a: a[::-2, 1:, 2:].transpose(1, 0, 2),
}


def ravel(a, order):
    flat = a.ravel(order)
    if isinstance(a, np.ndarray) and not np.shares_memory(a, flat):
        raise ValueError
    return flat


def reshape(a, shape, order):
    return a.reshape(shape, order=order, **({"copy": False} if isinstance(a, np.ndarray) else {}))


@st.composite
def steps(draw, shape):
    """A function that makes the same view of an ndarray or a buffer."""
    kind = draw(st.sampled_from(["slice", "transpose", "reshape", "reshape", "ravel", "view"]))
    if kind == "slice":
        strides = st.sampled_from([1, 1, 1, 2, 3, -1])
        key = tuple(
            slice(draw(st.none() | st.integers(0, n - 1)), None, draw(strides)) for n in shape
        )
        return lambda a: a[key]
    if kind == "transpose":
        axes = draw(st.permutations(range(len(shape))))
        return lambda a: a.transpose(axes)
    if kind == "reshape":
        left, lengths, order = int(np.prod(shape)), [], draw(st.sampled_from("CCFA"))
        for _ in range(draw(st.integers(0, 2))):
            lengths.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
            left //= lengths[-1]
        return lambda a: reshape(a, (*lengths, -1), order)
    if kind == "ravel":
        order = draw(st.sampled_from("CFAK"))
        return lambda a: ravel(a, order)
    dtype = draw(st.sampled_from(["u1", "u4", "u8"]))
    return lambda a: a.view(dtype)


def draw_views(data, buffer, model):
    for _ in range(data.draw(st.integers(1, 5))):
        step = data.draw(steps(model.shape))
        try:
            model = step(model)
        except ValueError:
            with pytest.raises(ValueError):
                step(buffer)
        else:
            buffer = step(buffer)
        assert (buffer.shape, buffer.dtype, buffer.size) == (model.shape, model.dtype, model.size)
    return buffer, model


def exercise(data, acc, buffer, model):
    queue = hm.Queue(acc)
    for _ in range(3):
        view, expected = draw_views(data, buffer, model)
        placement = data.draw(st.sampled_from(["auto", "copy", "copy", "zero_copy", "stream"]))
        action = data.draw(st.sampled_from(["update", "read", "overwrite", "fill", "host", "copy"]))
        plain = np.arange(expected.size).astype(expected.dtype).reshape(expected.shape)
        with may_refuse(placement):
            if action == "update":
                queue.parallel_for(view.shape, increment, view, placement=placement)
                expected += 1
            elif action == "read":
                queue.parallel_for(view.shape, f, view, plain, placement=placement)
                assert_array_equal(plain, 2 * expected + 1)
            elif action == "overwrite":
                queue.parallel_for(view.shape, f, plain, view, placement=placement)
                expected[...] = 2 * plain + 1
        if action == "fill":
            queue.fill(view, 77)
            expected[...] = 77
        elif action == "host":
            assert_array_equal(np.array(view), expected)
        elif action == "copy":
            queue.copy(view, plain)
            assert_array_equal(plain, expected)
    result = np.empty(model.shape, model.dtype)
    queue.parallel_for(model.shape, f, buffer, result, placement="copy")
    assert_array_equal(result, 2 * model + 1)


@settings(max_examples=20)
@given(data=st.data())
def test_chains_of_views_of_a_wrapped_array_match_numpy(acc, data):
    model = np.random.default_rng(0).integers(0, 1 << 32, (4, 6, 8), "u4")
    array, part = hm.empty_like(model, on=acc), HOSTS[data.draw(st.sampled_from(list(HOSTS)))]
    array[...] = model
    with hm.Buffer(part(array)) as buffer:
        if data.draw(st.booleans()):
            acc.queue.parallel_for(buffer.shape, increment, buffer, placement="copy")
            part(model)[...] += 1
        exercise(data, acc, buffer, part(model))
    assert_array_equal(array, model)


@settings(max_examples=12)
@given(data=st.data())
def test_chains_of_views_of_a_filled_buffer_match_numpy(acc, data):
    model = np.full((4, 6, 8), 0x01020304, "u4")
    with hm.Buffer(shape=model.shape, dtype="u4", fill=0x01020304) as buffer:
        exercise(data, acc, buffer, model)
        assert_array_equal(buffer, model)


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
def test_an_allocation_has_the_same_views(acc, kind):
    model, result = ints(24).reshape(4, 6), np.empty((4, 6), "i4")
    with acc.allocate((4, 6), "i4", kind) as whole:
        acc.queue.copy(model, whole)
        for make in (lambda a: a.T[::2], lambda a: a.reshape(2, 12)[1], lambda a: a.view("u1")):
            view = make(whole)
            assert (type(view), view.kind) == (hm.Allocation, kind)
            acc.queue.parallel_for(view.shape, increment, view)
            make(model)[...] += 1
        acc.queue.copy(whole.ravel(), result.ravel())
    assert_array_equal(result, model)


def test_views_of_resident_data_move_nothing(acc):
    array = np.asfortranarray(ints(48).reshape(6, 8))[:, ::2]
    expected = array + 4
    with hm.Buffer(array) as b:
        acc.queue.parallel_for(b.shape, increment, b, placement="copy")
        with hm.trace() as trace:
            for view in (b.T, b.reshape(2, 3, 4), b.T.view("u4")):
                acc.queue.parallel_for(view.shape, increment, view, placement="copy")
        assert not trace.transfers
    assert_array_equal(array, expected)


def test_an_input_that_is_the_transpose_of_the_output_is_read_first(acc):
    array = ints(16).reshape(4, 4)
    expected = 2 * array.T + 1
    with hm.Buffer(array) as b:
        acc.queue.parallel_for(b.shape, f, b.T, b)
    assert_array_equal(array, expected)


def test_a_view_keeps_its_buffer_open_and_closes_with_it():
    view = hm.Buffer(ints()).reshape(2, 4).T
    gc.collect()
    assert view[1, 1] == 5
    view.close()
    for make in (view.transpose, view.ravel, view.view, lambda: view.reshape(8)):
        with pytest.raises(hm.AccessError):
            make()


def test_a_view_of_a_read_only_array_is_read_only():
    with pytest.raises(hm.AccessError, match="read-only"):
        hm.Buffer(bytes(8)).view("i4").reshape(1, 2)[0] = 1


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
@pytest.mark.parametrize("order", "CFAK")
def test_the_smallest_shapes_have_views(shape, order):
    b, a = hm.Buffer(shape=shape), np.empty(shape)
    assert (b.size, b.T.shape, b.view("i8").shape) == (a.size, a.T.shape, shape)
    assert b.ravel(order).shape == b.reshape(-1).shape == (a.size,)


@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda b: b.T.reshape(24), ValueError, "need a copy"),
        (lambda b: b.T.ravel(), ValueError, "need a copy"),
        (lambda b: b[:, ::2].ravel(), ValueError, r"reshape\(-1\)"),
        (lambda b: b.reshape(5, 5), ValueError, "size 24"),
        (lambda b: b.reshape(24, *[1] * 32), ValueError, "32 axes"),
        (lambda b: b.ravel("Z"), ValueError, "order"),
        (lambda b: b.transpose(0, 0), ValueError, "repeated"),
        (lambda b: b.T.view("u1"), ValueError, "contiguous"),
        (lambda b: b.view(object), TypeError, "objects"),
        (lambda b: b.view({"names": ["a"], "formats": ["u1"], "itemsize": 4}), ValueError, "gaps"),
    ],
)
def test_a_view_that_cannot_be_made_is_refused(make, error, text):
    with pytest.raises(error, match=text):
        make(hm.Buffer(shape=(4, 6), dtype="i4"))


def test_a_view_cannot_reach_the_fields_that_its_array_leaves_out():
    records = np.zeros(4, "i4,i4,i4")
    with pytest.raises(ValueError, match="gaps"):
        hm.Buffer(records[["f0", "f2"]]).view("i4")


def test_numbers_can_be_viewed_as_records(acc):
    array = ints()
    with hm.Buffer(array) as b:
        acc.queue.parallel_for(4, increment, b.view("i4,i4")["f1"], placement="copy")
    assert array.tolist() == [0, 2, 2, 4, 4, 6, 6, 8]


def test_numpys_functions_still_give_ndarrays():
    array = ints(6).reshape(2, 3)
    b = hm.Buffer(array)
    for function in (np.transpose, np.ravel, lambda a: np.reshape(a[:, :2], 4)):
        assert type(function(b)) is np.ndarray
        assert_array_equal(function(b), function(array))
