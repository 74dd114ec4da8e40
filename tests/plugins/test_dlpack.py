"""The DLPack helpers, with NumPy as the other library."""

import weakref
from dataclasses import FrozenInstanceError, astuple, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import hetmem as hm
from hetmem.backend import (
    DeviceArray,
    Memory,
    Span,
    UnsupportedError,
    array_at,
    from_dlpack,
    to_dlpack,
)
from hetmem.backend._dlpack import _open
from tests.plugins.drivers import devices

CPU = (1, 0)


class Producer:
    def __init__(self, array, device=CPU):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, **request):
        pointer = self.array.identity + self.array.start.offset
        return to_dlpack(self.array, pointer, self.device, **request)


@st.composite
def views(draw):
    shape = draw(npst.array_shapes(min_dims=0, min_side=0, max_dims=4))
    dtype = draw(st.sampled_from(["?", "u1", "i2", "f2", "f4", "i8", "c16"]))
    whole = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    view = whole[(*(draw(st.slices(length)) for length in shape), ...)]
    return view.transpose(draw(st.permutations(range(view.ndim))))


@given(views())
@settings(derandomize=True, deadline=None)
def test_any_view_survives_import_then_export_in_place(view):
    described = from_dlpack(view)
    back = np.from_dlpack(Producer(described))
    np.testing.assert_array_equal(back, view, strict=True)
    if view.size:
        low, high = np.lib.array_utils.byte_bounds(view)
        assert back.ctypes.data == view.ctypes.data
        assert described.identity == low - low % 64
        assert described.identity + described.start.memory.nbytes == high


def test_no_strides_means_c_order():
    assert array_at(64, (2, 3, 4), None, np.dtype("f4")).strides == (48, 16, 4)


def test_read_only_needs_a_versioned_capsule_and_is_marked_in_it():
    producer = Producer(array_at(64, (4,), None, np.dtype("f4"), readonly=True), (2, 0))
    assert from_dlpack(producer).readonly
    with pytest.raises(BufferError):
        producer.__dlpack__()


@pytest.mark.parametrize("version", [None, (1, 0)])
@pytest.mark.parametrize(
    ("shape", "expected"), [((0,), (None, 0)), ((3, 0), (None, 0)), ((), (64, 8))]
)
def test_only_an_empty_tensor_has_a_null_pointer(shape, expected, version):
    array = array_at(72, shape, None, np.dtype("f4"))
    capsule = to_dlpack(array, 64, (2, 0), byte_offset=8, max_version=version)
    tensor, _ = _open(capsule)
    assert (tensor.data, tensor.byte_offset) == expected


@pytest.mark.parametrize(
    ("backend", "library"), [("sycl", "dpnp"), ("cuda", "cupy"), ("cuda", "torch")]
)
def test_other_libraries_import_an_empty_view(backend, library):
    devices(backend)
    consumer = pytest.importorskip(library)
    with hm.Buffer(shape=(3, 0), dtype="f4").access("write", on=hm.accelerator(backend)) as view:
        assert tuple(consumer.from_dlpack(view).shape) == (3, 0)


def test_the_owner_lives_as_long_as_the_consumers_array():
    data = np.arange(4.0)
    alive = weakref.ref(data)
    consumer = np.from_dlpack(Producer(from_dlpack(data)))[1:]
    del data
    assert alive() is not None
    del consumer
    assert alive() is None


@pytest.mark.parametrize("request_", [{"copy": True}, {"dl_device": CPU}])
def test_a_request_that_needs_a_copy_is_refused(request_):
    with pytest.raises(BufferError, match="in place"):
        Producer(array_at(64, (4,), None, np.dtype("f4")), (2, 0)).__dlpack__(**request_)


def test_strides_that_are_not_whole_elements_are_refused():
    with pytest.raises(BufferError, match="cannot step"):
        Producer(array_at(64, (4,), (6,), np.dtype("f4"))).__dlpack__()


def test_a_producers_refusal_is_passed_on():
    with pytest.raises(UnsupportedError, match="will not export"):
        from_dlpack(np.zeros(2, "M8[s]"))


def test_array_at_gives_ordinary_frozen_records():
    array = array_at(68, (4,), (4,), np.dtype("f4"))
    memory = array.start.memory
    assert (type(array), type(array.start), type(memory)) == (DeviceArray, Span, Memory)
    assert astuple(memory) == (64, 20, None)
    assert replace(array) == array
    with pytest.raises(FrozenInstanceError):
        array.readonly = True
