"""What is particular to SYCL: the choice of driver, and the route through SPIR-V."""

import shutil
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import hetmem as hm
from hetmem.backend import KernelError, Source
from tests.plugins.drivers import SCALE, SCALE_PARAMETERS, devices, shared
from tests.runtime.work import finish_program, start_program


def source(text=SCALE, language="opencl-c", name="scale"):
    return Source(name=name, language=language, parameters=SCALE_PARAMETERS, text=text)


@pytest.fixture
def ocloc():
    devices("sycl")
    if (path := shutil.which("ocloc")) is None:
        pytest.skip("ocloc is not installed")
    return path


@pytest.fixture(params=["source", "spirv"])
def device(request, monkeypatch):
    devices("sycl")
    if request.param == "spirv":
        request.getfixturevalue("ocloc")
        monkeypatch.setenv("_HETMEM_SYCL_SPIRV", "1")
    else:
        monkeypatch.delenv("_HETMEM_SYCL_SPIRV", raising=False)
    from hetmem_sycl._discovery import find_devices

    found = next(device for device in find_devices([]) if device.info.type == "cpu")
    assert ("SPIR-V" in found.info.driver) == (request.param == "spirv")
    return found


def check_scale(device, program):
    """Run on ordinary arrays in place, with values that a fused multiply-add would change."""
    x, y = np.linspace(-0.4, -0.3, 64, dtype="f4"), np.zeros(65, "f4")[1:]
    factor = np.float32(3.0001)
    arguments = [shared(device, x), shared(device, y), factor.tobytes()]
    stream = device.create_stream()
    stream.launch(program.bind((8, 1, 1), (8, 1, 1), arguments))
    stream.fence().wait()
    np.testing.assert_array_equal(y, factor * x + 1)


def test_a_kernel_is_exact_on_ordinary_memory(device):
    check_scale(device, device.compile(source(), None))


def test_a_failed_build_has_the_compilers_log(device):
    with pytest.raises(KernelError, match=r"(?s):3:.*undeclared identifier 'oops'"):
        device.compile(source(SCALE.replace("a *", "oops *")), None)


def test_an_unknown_kernel_name_is_an_error(device):
    with pytest.raises(KernelError, match="no kernel named `other`"):
        device.compile(source(name="other"), None)


def test_native_spirv_runs_and_other_bytes_are_refused(device, ocloc):
    from hetmem_sycl._spirv import translate

    text = "#pragma OPENCL FP_CONTRACT OFF\n" + SCALE
    module = translate(ocloc, "scale", text, "-w", doubles=False)
    check_scale(device, device.compile(source(module, "spirv"), None))
    with pytest.raises(KernelError, match="not a SPIR-V module"):
        device.compile(source(b"text", "spirv"), None)


@pytest.mark.parametrize("device", ["spirv"], indirect=True)
def test_cached_spirv_spares_the_compiler(device):
    binary = device.compile(source(), None).binary
    check_scale(device, device.compile(source("?"), binary))
    with pytest.raises(KernelError, match="does not build"):
        device.compile(source("?"), None)


def fake(name, backend, usm=True):
    return SimpleNamespace(
        name=name, backend=SimpleNamespace(name=backend), has_aspect_usm_device_allocations=usm
    )


LEVEL_ZERO, TWIN, CPU = fake("Arc", "level_zero"), fake("Arc", "opencl"), fake("Xeon", "opencl")


@pytest.mark.parametrize(
    ("listed", "compiler", "routes", "note"),
    [
        ([TWIN, CPU, LEVEL_ZERO], "ocloc", [(LEVEL_ZERO, "ocloc"), (CPU, None)], None),
        ([TWIN, CPU, LEVEL_ZERO], None, [(TWIN, None), (CPU, None)], "SYCL's OpenCL backend"),
        ([CPU, LEVEL_ZERO], None, [(CPU, None)], "left out"),
        ([fake("PoCL", "opencl", usm=False), fake("H200", "cuda")], "ocloc", [], None),
    ],
)
def test_each_piece_of_hardware_gets_one_route(listed, compiler, routes, note):
    devices("sycl")
    from hetmem_sycl._discovery import choose_routes

    notes = []
    assert choose_routes(listed, lambda device: compiler, notes) == routes
    assert [note in said and "ocloc" in said for said in notes] == ([True] if note else [])


def test_large_blocks_on_a_cpu_do_not_lie_a_round_distance_apart():
    device = next(device for device in devices("sycl") if device.info.type == "cpu")
    blocks = [device.allocate(32 << 20, "device", False) for _ in range(20)]
    for block in blocks:
        device.free(block)
    starts = [block.handle for block in blocks]
    assert all(start % 64 == 0 for start in starts)
    assert all((a - b) % (2 << 20) for a, b in pairwise(starts))


def test_host_memory_that_dpctl_allocated_is_found_as_pinned():
    device = next(device for device in devices("sycl") if device.info.type == "cpu")
    import dpctl.memory

    queue = dpctl.get_device_cached_queue(dpctl.SyclDevice("cpu"))
    for kind, pinned in ((dpctl.memory.MemoryUSMHost, True), (dpctl.memory.MemoryUSMShared, False)):
        x = np.frombuffer(kind(4096, queue=queue), "u1")[64:]
        assert (device.find_pinned(x.ctypes.data, x.nbytes) is not None) == pinned


@pytest.mark.parametrize("readonly", [False, True])
def test_the_array_interfaces_flag_says_whether_a_kernel_may_write(readonly):
    devices("sycl")
    from dpctl.memory import MemoryUSMShared

    acc = hm.accelerator("sycl")
    usm = MemoryUSMShared(8, queue=acc._engine.device._queue)
    acc.queue.fill(usm, 1).wait()  # dpctl's own objects set the flag to mean writable
    interface = usm.__sycl_usm_array_interface__
    bare = SimpleNamespace(
        __sycl_usm_array_interface__=interface | {"data": (interface["data"][0], readonly)}
    )
    with pytest.raises(hm.AccessError) if readonly else nullcontext():
        acc.queue.fill(bare, 2).wait()
    assert bytes(memoryview(usm)) == bytes([1 if readonly else 2] * 8)


@pytest.mark.parametrize(
    "binary", [b"", b"text", b"\x7fELF\x02\x01", b"\x7fELF\x02\x01" + b"\xff" * 99]
)
def test_an_object_file_without_spirv_gives_none(binary):
    devices("sycl")
    from hetmem_sycl._spirv import module_in

    assert module_in(binary) is None


def test_dropped_programs_give_their_memory_back(tmp_path):
    devices("sycl")
    program = """
        import gc

        def resident():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) / 256

        def launch(value):
            @hm.kernel
            def add(i, x):
                x[i] += value

            acc.queue.parallel_for(1, add, total)

        total = np.zeros(1)
        for value in range(45):
            before = resident() if value <= 25 else before
            launch(value)
        print(total[0], resident() - before)
        """
    total, grown = finish_program(start_program(tmp_path, hm.accelerator("sycl"), program)).split()
    assert float(total) == sum(range(45)) and float(grown) < 20  # MiB: a program has about 1.8
