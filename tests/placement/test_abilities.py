"""Devices that lack an ability still give right results, or a clear refusal."""

import numpy as np
import pytest

import hetmem as hm
from hetmem.testing._rules import RULES
from hetmem.testing._subject import Subject
from tests.runtime.doubles import Wrapper


@hm.kernel
def accumulate(i, x, sums):
    hm.atomic_add(sums, i, x[i])


def lacking(**claims):
    return hm.Accelerator("lacking", 0, Wrapper(hm.accelerator("cpu:0")._engine.device, **claims))


@pytest.mark.parametrize("rule", ["atomics", "wide-atomics", "allocated-atomics"])
@pytest.mark.parametrize("ability", ["host_atomics", "wide_atomics"])
def test_a_device_conforms_without_an_ability(ability, rule):
    RULES[f"kernel.{rule}"].check(Subject(lacking(type="discrete_gpu", **{ability: False})))


@pytest.mark.parametrize(("kind", "moves"), [("host", True), ("shared", False)])
def test_only_host_allocations_are_mirrored_for_atomics(kind, moves):
    acc = lacking(type="discrete_gpu", host_atomics=False)
    sums, x = acc.allocate(8, "i4", kind), acc.allocate(8, "i4")
    acc.queue.fill(x, 2)
    view = np.asarray(sums)
    view[:] = 1
    with hm.trace() as trace:
        for _ in range(3):
            acc.queue.parallel_for(8, accumulate, x, sums).wait()
    assert view.tolist() == [7] * 8
    assert trace.bytes_to_device == trace.bytes_to_host == 3 * sums.nbytes * moves


def test_64_bit_atomics_are_refused_with_the_line_and_the_way_out():
    acc, x = lacking(wide_atomics=False), np.ones(4)
    with pytest.raises(hm.UnsupportedError, match=r"(?s)`sums`.*float32.*atomic_add\(sums"):
        acc.queue.parallel_for(4, accumulate, x, x.copy())


@pytest.mark.parametrize(
    ("cap", "size"), [(1 << 20, 2 << 20), (1 << 20, 1 << 20), (1 << 40, 5 << 30)]
)
def test_empty_is_ordinary_memory_above_the_drivers_cap_stated_or_not(cap, size):
    acc = lacking(limits={"max_allocation": cap})
    device = acc._engine.device
    device.fails = lambda *_: hm.OutOfMemoryError
    x = hm.empty(size, "u1", acc)
    x[-1] = 3
    assert (x.nbytes, x[-1], device.on_host()) == (size, 3, 0)


def test_empty_is_pinned_above_the_devices_size_if_the_driver_allows():
    """CUDA does, and arrays that do not fit the GPU gain most from it."""
    acc = lacking(type="discrete_gpu", limits={"memory": 1 << 20, "max_allocation": 1 << 20})
    x = hm.empty(4 << 20, "u1", acc)
    assert acc._engine.reachable(x.ctypes.data, x.ctypes.data + x.nbytes) is not None


def test_calibration_measures_the_price_of_pages_on_an_integrated_gpu():
    from hetmem._execute.calibration import calibrate

    for kind in ("integrated_gpu", "cpu"):
        measured = calibrate(lacking(type=kind)._engine, thorough=False).measured
        assert ("share_rate" in measured) == ("share_latency" in measured and kind != "cpu")
