"""What is particular to OpenCL drivers."""

import mmap
import shutil
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import hetmem as hm
from hetmem.backend import KernelError, Source, Span, UnsupportedError, host_bytes
from hetmem.testing._rules import RULES
from hetmem.testing._subject import Subject
from tests.plugins.drivers import SCALE, SCALE_PARAMETERS, devices, run, shared

SOURCE = Source(name="scale", language="opencl-c", parameters=SCALE_PARAMETERS, text=SCALE)


@pytest.fixture
def cpus():
    found = [device for device in devices("opencl") if device.info.type == "cpu"]
    if not found:
        pytest.skip("no OpenCL driver for the CPU")
    return found


def scale(device, program, factor=2):
    x, y = np.arange(64, dtype="f4"), np.zeros(64, "f4")
    block, stream = Span(device.allocate(x.nbytes, "device", False)), device.create_stream()
    bound = program.bind((64, 1, 1), (1, 1, 1), [block, block, np.float32(factor).tobytes()])
    for _ in range(50):
        stream.copy(x.ctypes.data, block, x.nbytes)
        stream.launch(bound)
    stream.copy(block, y.ctypes.data, y.nbytes)
    stream.fence().wait()
    np.testing.assert_array_equal(y, factor * x + 1)


def rebuilt(device, monkeypatch, copies):
    """The device again, on a driver that silently copies the host pointers that `copies` picks."""
    import pyopencl as cl

    real, flags = cl.Buffer, cl.mem_flags

    def buffer(context, how, size=0, hostbuf=None):
        if how & flags.USE_HOST_PTR and copies(hostbuf.ctypes.data, hostbuf.nbytes):
            how ^= flags.USE_HOST_PTR | flags.COPY_HOST_PTR
        return real(context, how, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", buffer)
    return type(device)(device.device)


def test_pinned_blocks_start_on_pages():
    for found in devices("opencl"):
        device = type(found)(found.device)
        device.info = replace(device.info, kinds=device.info.kinds | {"pinned"})
        blocks = [device.allocate(n, "pinned", False) for n in (100, 1 << 18, 1000, 1 << 18)]
        stream, data = device.create_stream(), np.arange(1 << 16, dtype="i4")
        there = device.allocate(data.nbytes, "device", False)
        stream.copy(data.ctypes.data, Span(there), data.nbytes)
        stream.copy(Span(there), Span(blocks[1]), data.nbytes)
        stream.fence().wait()
        assert [block.address % mmap.PAGESIZE for block in blocks] == [0] * 4
        assert (host_bytes(blocks[1].address, data.nbytes).view("i4") == data).all()
        for block in [*blocks, there]:
            device.free(block)


def test_a_driver_that_copies_host_pointers_is_not_called_zero_copy(cpus, monkeypatch):
    assert cpus[0].info.shares_host_memory
    device = rebuilt(cpus[0], monkeypatch, lambda address, nbytes: True)
    assert not device.info.shares_host_memory
    assert device.info.kinds == {"device", "pinned"}
    with pytest.raises(UnsupportedError, match="copies"):
        shared(device, np.zeros(4))


def test_an_integrated_gpu_with_intels_alignment_rule_gets_whole_pages(cpus, monkeypatch):
    monkeypatch.setattr("hetmem_opencl._device._type", lambda device: "integrated_gpu")
    device = rebuilt(cpus[0], monkeypatch, lambda at, nbytes: at % mmap.PAGESIZE or nbytes % 64)
    x = np.arange(2000, dtype="f4")[3:]
    span = shared(device, x)
    assert span.memory.address % mmap.PAGESIZE == 0
    stream = device.create_stream()
    stream.copy(span, Span(span.memory, span.offset + 4), 4)
    stream.fence().wait()
    assert x[:3].tolist() == [3, 3, 5]


@hm.kernel
def step(i, x, y):
    y[i] += x[i] + 1


@hm.kernel
def total(i, x, out):
    if hm.atomic_add(out, 0, x[i]) < 0:  # with its result unused, it would be a reduction
        hm.atomic_add(out, 0, 1)


@pytest.fixture
def integrated(cpus, monkeypatch):
    """An accelerator that shares whole pages, and whose kernels run."""
    monkeypatch.setattr("hetmem_opencl._device._type", lambda device: "integrated_gpu")
    return hm.Accelerator("opencl", 50, type(cpus[0])(cpus[0].device))


def test_overlapping_shares_of_whole_pages_conform(integrated):
    subject = Subject(integrated)
    for name in ("share.overlap", "zero-copy.ragged"):
        RULES[name].check(subject)
        subject.finish(passed=True)


def test_threads_use_neighbours_in_place_while_their_buffer_is_made_anew(integrated):
    whole = np.zeros(8 * 1500, "i4")

    def work(number):
        x, y = (
            whole.reshape(2, 4, -1)[:, number]
            if number % 2
            else whole.reshape(2, 4, -1)[::-1, number]
        )
        queue = hm.Queue(integrated)
        for _ in range(10):
            with hm.Buffer(y) as buffer:
                for _ in range(3):
                    queue.parallel_for(len(x), step, hm.Buffer(x), buffer, placement="zero_copy")
            queue.parallel_for(len(x), step, x, y, placement="zero_copy")
        return np.unique(x).tolist(), np.unique(y).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [([0], [40])] * 4


def test_a_neighbour_of_an_exported_array_is_copied(integrated):
    whole = np.zeros(6000, "i4")
    cut = 3000 + ((whole.ctypes.data + 4 * 3000) % mmap.PAGESIZE == 0)
    x, y = whole[:cut], whole[cut:]
    with hm.Buffer(x) as buffer, buffer.access(on=integrated, placement="zero_copy") as exported:
        with pytest.raises(hm.UnsupportedError, match="exported"):
            integrated.queue.parallel_for(len(y), step, y, y, placement="zero_copy")
        integrated.queue.parallel_for(len(y), step, y, y)
        exported.set(np.full_like(x, 5))
    assert (x == 5).all() and (y == 1).all()


def test_an_array_is_exported_as_a_copy_while_its_buffer_has_a_neighbours_pages(integrated):
    whole = np.zeros(6000, "i4")
    cut = 3000 + ((whole.ctypes.data + 4 * 3000) % mmap.PAGESIZE == 0)
    with hm.Buffer(whole[:cut]) as x, hm.Buffer(whole[cut:]) as y:
        for each in (x, y):
            integrated.queue.parallel_for(len(each), step, each, each, placement="zero_copy")
        with pytest.raises(hm.UnsupportedError, match=r'shares a page.*placement="copy"'):
            x.access(on=integrated, placement="zero_copy").__enter__()
        with x.access(on=integrated) as exported:
            exported.set(np.full(cut, 5, "i4"))
    assert (whole[:cut] == 5).all() and (whole[cut:] == 1).all()


class Lacking:
    """A PyOpenCL device without some attributes, and with other values for others."""

    def __init__(self, device, missing=(), **values):
        self._device, self._missing = device, missing
        vars(self).update(values)

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(name)
        return getattr(self._device, name)


def posing(device, monkeypatch, missing=(), **values):
    import pyopencl as cl

    context = cl.Context
    monkeypatch.setattr(cl, "Context", lambda devices: context([device.device]))
    monkeypatch.setattr(type(device), "_in_place", lambda self, make: True)
    return type(device)(Lacking(device.device, missing, **values)).info


def test_a_pyopencl_built_for_opencl_1_2_starts(cpus, monkeypatch):
    """As the wheel for Apple silicon is."""
    info = posing(cpus[0], monkeypatch, ("il_version", "svm_capabilities"))
    assert info.languages == {"opencl-c"} and "shared" not in info.kinds


@pytest.mark.parametrize("atomics", [False, True])
def test_a_discrete_gpu_has_host_atomics_only_if_its_svm_does(cpus, monkeypatch, atomics):
    import pyopencl as cl

    svm = cl.device_svm_capabilities
    capabilities = svm.FINE_GRAIN_BUFFER | svm.ATOMICS * atomics
    monkeypatch.setattr("hetmem_opencl._device._type", lambda device: "discrete_gpu")
    info = posing(cpus[0], monkeypatch, svm_capabilities=capabilities, version="OpenCL 2.0")
    assert "host" in info.kinds
    assert info.host_atomics == ("shared" in info.kinds) == atomics


def test_atomics_in_an_exported_host_allocation_are_refused_where_it_has_none(integrated):
    device = integrated._engine.device
    device.info = replace(device.info, type="discrete_gpu", host_atomics=False)
    acc, x = hm.Accelerator("opencl", 51, device), np.ones(8, "i4")
    with acc.allocate(1, "i4", "host").access(on=acc) as out:
        with pytest.raises(hm.UnsupportedError, match="no atomics"):
            acc.queue.parallel_for(8, total, x, out)
        out.set(np.ones(1, "i4"))
        acc.queue.parallel_for(1, step, x, out).wait()
        assert out.get().tolist() == [3]
    with acc.allocate(1, "i4", cpu_access="none").access(on=acc) as out:
        out.set(np.ones(1, "i4"))
        acc.queue.parallel_for(8, total, x, out).wait()
        assert out.get().tolist() == [9]


def test_64_bit_atomics_are_claimed_only_with_their_extension(cpus, monkeypatch):
    assert cpus[0].info.wide_atomics
    assert not posing(cpus[0], monkeypatch, extensions="cl_khr_fp64").wide_atomics


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_sums_use_the_drivers_atomic_if_it_has_one(cpus, monkeypatch, dtype):
    import hetmem_opencl._program as program

    device, options = cpus[0], program._options
    if "cl_ext_float_atomics" not in device.device.extensions.split():
        pytest.skip("needs a driver with cl_ext_float_atomics")
    # With the portable loop unable to build, only the driver's atomic can give the sum.
    spoilt = b" -Datomic_cmpxchg=missing -Datom_cmpxchg=missing"
    monkeypatch.setattr(program, "_options", lambda *both: options(*both) + spoilt)
    acc = hm.Accelerator(f"spoilt-{uuid.uuid4()}", 0, device)  # a name that no cached binary has
    x, out = np.arange(3000, dtype=dtype), np.zeros(1, dtype)
    acc.queue.parallel_for(len(x), total, x, out, placement="copy")
    assert out[0] == x.sum()


def test_a_discrete_gpu_stages_through_pinned_memory(cpus, monkeypatch):
    monkeypatch.setattr("hetmem_opencl._device._type", lambda device: "discrete_gpu")
    device = type(cpus[0])(cpus[0].device)
    assert not device.info.shares_host_memory
    x, y = np.arange(64, dtype="u1"), np.zeros(64, "u1")
    kinds = ("pinned", "device", "pinned")
    stops = [x.ctypes.data, *(Span(device.allocate(64, k, False)) for k in kinds), y.ctypes.data]
    stream = device.create_stream()
    for source, target in pairwise(stops):
        stream.copy(source, target, 64)
    stream.fence().wait()
    np.testing.assert_array_equal(y, x)


def test_threads_launch_one_kernel_with_their_own_arguments():
    for device in devices("opencl"):
        program = device.compile(SOURCE, None)
        with ThreadPoolExecutor(4) as pool:
            for job in [pool.submit(scale, device, program, factor) for factor in range(8)]:
                job.result()


def test_a_binary_is_used_instead_of_the_text():
    no_text = Source(name="scale", language="opencl-c", parameters=SCALE_PARAMETERS, text="?")
    for device in devices("opencl"):
        binary = device.compile(SOURCE, None).binary
        scale(device, device.compile(no_text, binary))
        with pytest.raises(KernelError, match="does not build"):
            device.compile(no_text, None)


def test_compiler_warnings_are_not_shown(capfd):
    noisy = '#warning "noise"\n' + SCALE
    source = Source(name="scale", language="opencl-c", parameters=SCALE_PARAMETERS, text=noisy)
    with warnings.catch_warnings(action="error"):
        for device in devices("opencl"):
            device.compile(source, None)
    assert capfd.readouterr() == ("", "")


def test_oclgrind_runs_kernels_and_sees_one_leave_its_shared_range():
    devices("opencl")
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    script = f"""if True:
        import sys, numpy as np, hetmem_opencl
        from hetmem.backend import Source, Span
        (device,) = hetmem_opencl.hetmem_backend().discover()
        source = Source(
            name="scale", language="opencl-c", parameters={SCALE_PARAMETERS}, text={SCALE!r}
        )
        x, stream = np.ones(4, "f4"), device.create_stream()
        span = Span(device.share(x.ctypes.data, x.nbytes, True))
        for items in (4, 5):
            arguments = [span, span, np.float32(2).tobytes()]
            stream.launch(device.compile(source, None).bind((items, 1, 1), (1, 1, 1), arguments))
            stream.fence().wait()
            print(x, file=sys.stderr, flush=True)
    """
    log = run(script, prefix=["oclgrind"]).stderr
    assert log.startswith("[3. 3. 3. 3.]")
    assert "Invalid write" in log
