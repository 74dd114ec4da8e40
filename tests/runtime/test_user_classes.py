"""Users subclass and wrap the public classes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hetmem as hm
from tests.runtime.work import f, ints


class Metres(hm.Buffer):
    def __init__(self, array):
        super().__init__(array)
        self.unit, self.closes = "m", []

    def close(self):
        self.closes.append(1)
        super().close()


class Proxy:
    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self.wrapped, name)


def test_views_of_a_subclass_keep_its_attributes_and_with_calls_its_close():
    with Metres(ints()) as b:
        assert (type(b[2:]), b[2:][1:].unit, hm.Buffer(b).unit) == (Metres, "m", "m")
    assert b.closes == [1]


def test_one_proxy_class_may_wrap_anything():
    queue, y = hm.Queue(Proxy(hm.accelerator("cpu:1"))), np.zeros_like(ints())
    queue.parallel_for(8, f, ints(), y)
    for x in (hm.Buffer(ints()), ints()):
        found = np.zeros_like(y)
        queue.parallel_for(8, f, Proxy(x), found)
        assert_array_equal(found, y)


def test_only_a_kernel_takes_an_accessor_or_a_constant():
    queue, b = hm.accelerator("cpu:1").queue, hm.Buffer(ints())
    with pytest.raises(TypeError, match="only a kernel takes"):
        queue.fill(b.access("read"), 9)
    with pytest.raises(TypeError, match="only a kernel takes"):
        queue.copy(hm.Constant(ints()), b)
    assert_array_equal(b, ints())
