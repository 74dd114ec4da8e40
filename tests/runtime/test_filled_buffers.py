"""A buffer with a fill starts as that value wherever it is first needed, and moves nothing."""

import pickle
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime import doubles
from tests.runtime.test_interrupt_sweep import interrupt_at
from tests.runtime.work import f, increment, ints, room


def sevens(shape=1024):
    return hm.Buffer(shape=shape, dtype="i4", fill=7)


@pytest.mark.parametrize("size", [1, 1 << 18])
@pytest.mark.parametrize("forbid", [False, True])
def test_a_first_launch_moves_nothing(anywhere, size, forbid):
    with hm.trace(forbid_copies=forbid) as trace:
        b = sevens(size)
        anywhere.queue.parallel_for(size, increment, b).wait()
    assert not trace.transfers
    if anywhere.type == "discrete_gpu":
        assert [decision.placement for decision in trace.decisions] == ["copy"]
    assert_array_equal(b, 8)


def test_every_placement_sees_the_fill(placed):
    b, out = sevens(), placed.array(ints(1024))
    try:
        placed(1024, f, b, out)
    except hm.UnsupportedError:
        assert placed.placement == "zero_copy"
        return
    placed(512, increment, b[::2])
    assert_array_equal(out, 15)
    assert_array_equal(b, [8, 7] * 512)


def test_the_host_never_fetches_what_a_device_has_only_read(acc):
    b, out = sevens(), hm.Buffer(shape=1024, dtype="i4")
    with hm.trace() as trace:
        assert b[5] == 7
        acc.queue.parallel_for(1024, f, b, out, placement="copy")
        assert_array_equal(b, 7)
    assert not trace.transfers
    assert_array_equal(out, 15)


def test_only_what_was_written_moves(acc):
    b = sevens()
    with hm.trace() as trace:
        b[10:20] = 0
        acc.queue.parallel_for(512, increment, b[:512], placement="copy")
        result = np.array(b)
    assert (trace.bytes_to_device, trace.bytes_to_host) == (40, 2048)
    assert result.tolist() == [8] * 10 + [1] * 10 + [8] * 492 + [7] * 512


def test_a_launch_on_a_part_does_not_settle_the_rest(acc):
    b = sevens()
    with hm.trace() as trace:
        for view in (b[:512], b[:512], b):
            acc.queue.parallel_for(len(view), increment, view, placement="copy")
    assert not trace.transfers
    assert_array_equal(b, [10] * 512 + [8] * 512)


def test_each_device_makes_its_own(acc):
    b = sevens()
    outs = [hm.Buffer(shape=1024, dtype="i4") for _ in range(2)]
    with hm.trace() as trace:
        for each, out in zip((acc, hm.accelerator("cpu:1")), outs, strict=True):
            each.queue.parallel_for(1024, f, b, out, placement="copy").wait()
    assert not trace.transfers
    assert_array_equal(outs, 15)


def test_it_may_be_larger_than_the_device(anywhere):
    b = sevens(1 << 18)
    with room(anywhere, 1 << 18):
        anywhere.queue.parallel_for(1024, increment, b[1024:2048], placement="copy")
        anywhere.queue.parallel_for(len(b), increment, b).wait()
    assert np.bincount(np.array(b))[8:].tolist() == [len(b) - 1024, 1024]


@pytest.mark.parametrize(
    "dtype, value",
    [
        ("?", True),
        ("f2", -0.0),
        (">i4", 258),
        ("c16", 1 + 2j),
        ("S3", b"abc"),
        ("M8[s]", "2020-01-02"),
        ("u1,f8", (1, 2.5)),
        (np.dtype("u1,f8", align=True), (1, 2.5)),
    ],
    ids=str,
)
@pytest.mark.parametrize("key", [np.s_[:], np.s_[:, 1::5], np.s_[1:, 1:-2]], ids=str)
def test_any_dtype_is_filled_even_through_a_view_that_cuts_its_elements(acc, dtype, value, key):
    element = np.zeros((), dtype)
    element[()] = value
    expected = np.frombuffer(bytearray(element.tobytes() * 21), "u1").reshape(3, -1)
    raw = hm.Buffer(shape=(3, 7), dtype=dtype, fill=value).view("u1")
    with hm.trace() as trace:
        acc.queue.parallel_for(raw[key].shape, increment, raw[key], placement="copy")
    assert not trace.transfers
    expected[key] += 1
    assert_array_equal(raw, expected)


def test_copies_accessors_and_pickles_see_the_fill(acc):
    out = ints()
    with acc.allocate(8, "i4") as allocation:
        acc.queue.copy(sevens(8), allocation)
        acc.queue.copy(allocation, out)
    assert_array_equal(out, 7)
    assert_array_equal(pickle.loads(pickle.dumps(sevens())), 7)
    with sevens().access("write") as array:
        assert_array_equal(array, 7)
    with hm.trace() as trace, sevens().access("read", on=acc) as view:
        acc.queue.parallel_for(8, f, view, kept := hm.Buffer(shape=8, dtype="i4"), placement="copy")
    assert acc.backend in ("cpu", "multicore") or not trace.transfers
    assert_array_equal(kept, 15)


def test_the_default_dtype_does_not_follow_the_fill():
    assert np.array(hm.Buffer(shape=(), fill=0)).dtype == float
    assert np.array(hm.Buffer(shape=(0, 3), fill=0)).shape == (0, 3)


@pytest.mark.parametrize("value", [300, -1, "many", [1, 2], np.ones(4), 1j, float("nan")], ids=str)
def test_a_bad_value_fails_as_it_does_for_a_queue(value):
    with pytest.raises((TypeError, ValueError, OverflowError)) as expected:
        hm.accelerator("cpu:1").queue.fill(np.zeros(4, "u1"), value)
    with pytest.raises(expected.type) as found:
        hm.Buffer(shape=4, dtype="u1", fill=value)
    assert str(found.value) == str(expected.value)


def test_a_wrapped_array_takes_no_fill():
    with pytest.raises(TypeError, match=r"queue\.fill"):
        hm.Buffer(ints(), fill=0)


@pytest.mark.interpreted
@pytest.mark.parametrize("where", ["host", "cpu:1", "discrete-compiled"])
def test_an_interrupt_leaves_the_fill_or_the_result_or_an_error(where):
    queue = hm.Queue(doubles.named("cpu:1" if where == "host" else where))
    launch = partial(queue.parallel_for, 8, increment, placement="copy")
    launch(sevens(8)).wait()
    for nth in count():
        with sevens(8) as b:
            interrupted = interrupt_at(nth, partial(np.array if where == "host" else launch, b))
            with suppress(hm.DeviceError):
                queue.parallel_for(8, f, b, out := ints(), placement="copy")
                assert set(np.array(b)) in ({7}, {8}), nth
                assert_array_equal(out, 2 * np.array(b) + 1)
        if not interrupted:
            break
    assert nth > 20
