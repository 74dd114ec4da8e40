"""Where arrays are placed on each GPU."""

import ctypes
import itertools
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest

import hetmem as hm
from tests.intel.simulator import run, wrapper
from tests.intel.work import accumulate, affine, pages, placed, traced

SIZE = 1 << 20
on_sycl = pytest.mark.parametrize("acc", ["sycl", "sycl-opencl"], indirect=True)


@pytest.mark.gpus("xe")
def test_an_integrated_gpu_uses_ordinary_arrays_in_place(acc):
    x, y = np.ones(SIZE, "f4"), np.empty(SIZE, "f4")
    trace = traced(acc, affine, x, y)
    assert [decision.placement for decision in trace.decisions] == ["zero_copy"] * 2
    assert (trace.bytes_to_device, trace.bytes_to_host) == (0, 0)


@pytest.mark.gpus("xe")
@on_sycl
def test_the_driver_has_an_arrays_pages_just_while_it_is_used(acc):
    from hetmem_sycl._exchange import is_usm

    device, x = acc._engine.device, pages(64)
    with hm.Buffer(x) as buffer:
        assert placed(acc, affine, buffer, buffer, placement="zero_copy") == ["zero_copy"]
        assert is_usm(x[-1:].ctypes.data, device._queue)
        assert device.find_pinned(x.ctypes.data, x.nbytes) is None
    assert not is_usm(x.ctypes.data, device._queue)
    # Another library could go on using them while they are mapped anew for a neighbour.
    with hm.Buffer(x) as buffer, pytest.raises(hm.UnsupportedError, match="ordinary"):
        buffer.access(on=acc, placement="zero_copy").__enter__()


@pytest.mark.gpus("xe")
@on_sycl
def test_another_librarys_small_host_allocation_stays_its_own(acc):
    from dpctl.memory import MemoryUSMHost
    from hetmem_sycl._exchange import is_usm

    queue = acc._engine.device._queue
    x = np.frombuffer(MemoryUSMHost(8192, queue=queue), "f4")
    assert placed(acc, affine, x, x, placement="zero_copy") == ["zero_copy"]
    assert is_usm(x.ctypes.data, queue)


@pytest.mark.gpus("arc")
def test_a_newer_driver_maps_pages_by_its_extension_even_on_a_discrete_gpu():
    script = """
        import ctypes
        from tests.intel.simulator import wrapper
        acc, count = hm.accelerator("sycl"), wrapper(ctypes.c_int, "mapped_by_extension")
        before = count.value
        print(*placed(acc, affine, pages(3), pages(3), placement="zero_copy"), count.value - before)
    """
    assert run(script, STAGE="extension").split() == ["zero_copy", "zero_copy", "2"]


@pytest.mark.gpus("arc", "max")
def test_a_discrete_gpu_moves_ordinary_arrays_once(acc):
    x, y = np.ones(SIZE, "f4"), np.empty(SIZE, "f4")
    trace = traced(acc, affine, x, y)
    assert {decision.placement for decision in trace.decisions} <= {"copy", "stream"}
    assert (trace.bytes_to_device, trace.bytes_to_host) == (x.nbytes, y.nbytes)
    with pytest.raises(hm.UnsupportedError, match="cannot be used in place"):
        traced(acc, affine, x, y, placement="zero_copy")


@pytest.mark.gpus("xe")
@pytest.mark.parametrize("acc", ["opencl"], indirect=True)
def test_neighbours_never_get_overlapping_buffers(acc, monkeypatch):
    import pyopencl as cl

    live, overlaps = [], []

    class Buffer(cl.Buffer):
        def __init__(self, context, flags, size=0, hostbuf=None):
            if hostbuf is not None:
                start, stop = hostbuf.ctypes.data, hostbuf.ctypes.data + hostbuf.nbytes
                overlaps.extend(a for held, a, b in live if held() and a < stop and start < b)
                live.append((weakref.ref(self), start, stop))
            super().__init__(context, flags, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", Buffer)
    whole = pages(6)
    for x, y in itertools.permutations([whole[:1500], whole[1500:3000], whole[3000:4500]], 2):
        assert placed(acc, affine, x, y, placement="zero_copy") == ["zero_copy"] * 2
    assert len(live) >= 6 and not overlaps


@pytest.mark.gpus("xe")
def test_neighbours_come_and_go_in_any_order(acc):
    """The driver ends the process if it is given a page twice, and refuses some copies."""
    rng, whole = random.Random(0), pages(16)
    parts, buffers = [whole[at : at + 1500] for at in range(0, 15000, 1500)], {}
    for _ in range(200):
        a, b = rng.sample(range(len(parts)), 2)
        if a in buffers and rng.random() < 0.5:
            buffers.pop(a).close()
        elif a not in buffers and rng.random() < 0.5:
            buffers[a] = hm.Buffer(parts[a])
        placement = rng.choice(["zero_copy", "zero_copy", "copy"])
        arrays = [buffers.get(k, parts[k]) for k in (a, b)]
        assert placed(acc, affine, *arrays, placement=placement) == [placement] * 2
    for buffer in buffers.values():
        buffer.close()


@pytest.mark.gpus("xe")
def test_pinning_pages_has_a_price(acc):
    assert acc._engine.profile.share_rate < 1e11
    assert "zero_copy" not in placed(acc, affine, pages(1), pages(1))


@pytest.mark.gpus("xe")
def test_a_stored_guess_that_sharing_is_free_is_dropped(acc):
    from hetmem._execute import calibration
    from hetmem._placement.profile import dumps

    fresh = hm.Accelerator(acc.backend, 8, acc._engine.device)
    engine, path = fresh._engine, calibration.profile_path(fresh._engine)
    stored = replace(engine.profile, share_rate=1e15, upload_rate=7e9, measured=("upload_rate",))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dumps(stored, calibration._identity(engine)))
    profile = calibration.ensure_profile(engine)
    path.unlink()
    assert profile.upload_rate == 7e9 and profile.share_rate < 1e11


@pytest.fixture
def host_arguments(acc, monkeypatch):
    """For each launch, whether its second array lay in host memory."""
    from hetmem_sycl import _library
    from hetmem_sycl._program import SyclProgram

    seen, bind = [], SyclProgram.bind
    context = acc._engine.device._queue.sycl_context

    def spy(self, groups, group, arguments):
        if "accumulate" in self.name:
            seen.append(
                _library.pointer_type(arguments[1].memory.handle, context.addressof_ref()) == 3
            )
        return bind(self, groups, group, arguments)

    monkeypatch.setattr(SyclProgram, "bind", spy)
    return seen


@pytest.mark.gpus("arc", "max")
@on_sycl
def test_atomics_stay_out_of_host_memory_that_has_none(acc, host_arguments):
    x, sums = hm.empty(64, "i4", acc), hm.empty(64, "i4", acc)
    assert placed(acc, accumulate, x, sums)[1] in ("copy", "stream")
    assert placed(acc, accumulate, x, sums, placement="stream")[1] == "stream"
    with hm.Buffer(sums) as buffer:
        assert placed(acc, accumulate, x, buffer)[1] == "copy"
    for kind, access in [("host", "auto"), ("device", "read_write"), ("shared", "auto")]:
        with acc.allocate(64, "i4", kind, access) as bins:
            acc.queue.fill(bins, 0)
            moved = traced(acc, accumulate, x, bins, placement="zero_copy").bytes_to_host
            assert moved == (bins.nbytes if kind == "host" else 0)
    assert len(host_arguments) >= 6 and not any(host_arguments)
    for array in (sums, np.zeros(64, "i4")):
        with pytest.raises(hm.UnsupportedError, match=r"`sums`.*no atomics in host memory"):
            traced(acc, accumulate, x, array, placement="zero_copy")


@pytest.mark.gpus("arc")
def test_atomics_in_dpnps_host_memory_are_refused(level_zero):
    import dpnp

    x = dpnp.empty(64, dtype="i4")
    for kind in ("device", "shared"):
        assert placed(level_zero, accumulate, x, dpnp.empty_like(x, usm_type=kind))
    with pytest.raises(hm.UnsupportedError, match="no atomics"):
        traced(level_zero, accumulate, x, dpnp.empty_like(x, usm_type="host"))


@pytest.mark.gpus("xe")
@on_sycl
def test_atomics_are_done_in_place_where_host_memory_has_them(acc, host_arguments):
    x, sums = hm.empty(64, "i4", acc), hm.empty(64, "i4", acc)
    assert placed(acc, accumulate, x, sums) == ["zero_copy"] * 2
    assert host_arguments == [True]


@pytest.mark.gpus("xe", "arc")
def test_empty_gives_more_than_one_allocation_holds(acc):
    x = hm.empty(5 << 30, "u1", acc)
    x[-1] = 7
    assert (x.nbytes, x[-1], x.ctypes.data % 4096) == (5 << 30, 7, 0)
    tail = x[-4096:].view("f4")
    assert len(placed(acc, affine, tail, tail)) == 1


@pytest.mark.gpus("arc")
def test_relaxed_limits_get_kernels_for_large_buffers(level_zero):
    flag = "-ze-opt-greater-than-4GB-buffer-required"
    traced(level_zero, affine, np.ones(3, "i2"), np.ones(3, "i2"))
    assert flag.encode() not in wrapper(ctypes.c_char * 1024, "build_flags").value
    script = """
        import ctypes
        from tests.intel.simulator import wrapper
        acc = hm.accelerator("sycl")
        x = hm.empty(64, "f4", acc)
        traced(acc, affine, x, x, placement="zero_copy")
        print(wrapper(ctypes.c_char * 1024, "build_flags").value.decode(), flush=True)
        assert acc.limits.max_allocation > hm.empty(5 << 30, "u1", acc).nbytes
    """
    assert flag in run(script, UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS="1")


@pytest.mark.gpus("arc")
def test_atomics_follow_the_kind_of_memory_that_an_address_has_now(level_zero, monkeypatch):
    """A freed shared array's address may be given to a host array, and the other way round."""
    import dpnp
    from hetmem_sycl import _library

    x, sums = dpnp.empty(64, dtype="i4"), dpnp.empty(64, dtype="i4", usm_type="shared")
    kind_of, address = _library.pointer_type, sums.data.ptr
    assert placed(level_zero, accumulate, x, sums)
    with monkeypatch.context() as patch:
        patch.setattr(
            _library,
            "pointer_type",
            lambda at, context: _library.USM_HOST if at == address else kind_of(at, context),
        )
        with pytest.raises(hm.UnsupportedError, match="no atomics"):
            traced(level_zero, accumulate, x, sums)
    assert placed(level_zero, accumulate, x, sums)
