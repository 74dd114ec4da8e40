"""What is particular to CUDA. The compiler's tests need no GPU."""

import ctypes
import gc
import mmap
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hetmem.backend import (
    CUDA_C,
    KernelError,
    LocalBytes,
    Source,
    Span,
    UnsupportedError,
    from_dlpack,
)
from tests.kernel import features
from tests.kernel.launches import gpu
from tests.plugins.drivers import devices, shared

ONE = (1, 1, 1)
PAUSE = "for (long long t = clock64(); clock64() - t < 10000000;);"
MULTIPLY_ADD = "__global__ void k(float *x) { x[3] = x[0] * x[1] + x[2]; }"
MIXED = """struct S { double a; char b[3]; }; struct __align__(16) V { float x; };
__global__ void before(int n) {}
__global__ void k(char a, double b, short c, float *__restrict__ y, S s, bool d, V v, char3 e) {
    y[0] = a + b;
}"""


def source(text, *parameters, native=True):
    return Source(name="k", language="cuda-c", parameters=parameters, text=text, native=native)


@pytest.fixture
def compiler():
    pytest.importorskip("cuda.bindings")
    from hetmem_cuda import _compiler

    return _compiler


@pytest.fixture
def device():
    return devices("cuda")[0]


def read(stream, span, count):
    result = np.zeros(count, "f4")
    stream.copy(span, result.ctypes.data, result.nbytes)
    stream.fence().wait()
    return result


@pytest.mark.parametrize("native", [False, True])
def test_only_native_kernels_fuse_multiply_and_add(compiler, native):
    _, ptx, _ = compiler.build(source(MULTIPLY_ADD, "global", native=native), "compute_90")
    assert (b"fma.rn" in ptx) == native


def test_known_gpus_get_machine_code_and_newer_ones_ptx(compiler):
    symbol, image, _ = compiler.build(source(MULTIPLY_ADD, "global"), compiler.target_for(90))
    assert (symbol, image[:4]) == (b"_Z1kPf", b"\x7fELF")
    assert compiler.target_for(990).startswith("compute_")
    assert compiler.target_for(35) is None


def test_every_feature_builds_for_the_oldest_gpu_that_nvrtc_knows(compiler):
    oldest = next(filter(None, map(compiler.target_for, range(100))))
    assert oldest == ("sm_50" if compiler.version()[0] == 12 else "sm_75")
    for name, launch, options in features.launches(doubles=True):
        _, image, _ = compiler.build(launch.code(gpu(CUDA_C), **options).source, oldest)
        assert image.startswith(b"\x7fELF"), name


def test_an_image_builds_as_a_texture(compiler):
    code = features.sampling(False).code(gpu(CUDA_C), textures=frozenset({1}))
    assert b"tex.2d.v4.f32.f32" in compiler.build(code.source, "compute_75").image


def test_the_layout_of_parameters_is_read_from_ptx(compiler):
    for target in ("sm_75", compiler.target_for(990)):
        slots = compiler.build(source(MIXED), target).slots()
        assert slots == [(0, 1), (8, 8), (16, 2), (24, 8), (32, 16), (48, 1), (64, 16), (80, 3)]
    assert compiler.build(source("__global__ void k() {}"), "sm_75").slots() == []


def test_ptx_gives_the_layout_that_the_driver_does(device, compiler):
    from cuda.bindings import driver as cu

    if cu.cuDriverGetVersion()[1] < 12040:
        pytest.skip("this driver does not tell")
    mixed = source(MIXED, *["value"] * 8)
    program = device.compile(mixed, None)
    told = [device.context.attempt(cu.cuFuncGetParamInfo, program._function, k) for k in range(8)]
    assert compiler.Binary.loads(program.binary).slots() == [each[1:] for each in told]


def test_a_stored_binary_is_taken_only_if_it_is_whole(compiler):
    built = compiler.build(source(MIXED), "sm_75")
    assert compiler.Binary.loads(built.dumps()) == built
    for other in (b"", built.dumps()[:-1], built.symbol + b"\0" + built.image):
        assert compiler.Binary.loads(other) is None


@pytest.mark.parametrize("compiled", [True, False])
def test_a_direct_call_passes_whole_words(compiled, monkeypatch):
    direct, seen = pytest.importorskip("hetmem_cuda._direct"), []
    if not compiled:
        monkeypatch.setattr(direct, "_compiled", None)
    assert not compiled or direct._compiled or os.environ.get("HETMEM_EXPECT_NO_COMPILER")
    kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)
    entry = kind(lambda *words: seen.append(words) or 700)
    address = ctypes.cast(entry, ctypes.c_void_p).value
    monkeypatch.setattr(direct.cu, "cuGetProcAddress", lambda *_: (0, address, 0))
    copy = direct.EntryPoints().copy
    assert copy(0, 1 << 40, 2**64 - 1, 7) == 700
    assert seen == [(0, 1 << 40, 2**64 - 1, 7)]
    with pytest.raises((TypeError, ctypes.ArgumentError)):
        copy(0, 1.5, 0, 0)


def test_the_compiled_launch_packs_as_python_does_and_hands_on_the_rest(monkeypatch):
    direct, seen, left = pytest.importorskip("hetmem_cuda._direct"), [], []
    if direct._compiled is None:
        pytest.skip("there is no C compiler")
    from hetmem_cuda import _packing

    def entry(config, function, parameters, extra):
        first, start, second, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        given = ctypes.string_at(start, ctypes.c_uint64.from_address(size).value)
        seen.append((ctypes.string_at(config, 56), parameters, first, second, end, given))
        return function

    entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)(entry)
    address = ctypes.cast(entry, ctypes.c_void_p).value
    monkeypatch.setattr(direct.cu, "cuGetProcAddress", lambda *_: (0, address, 0))
    launch = direct.launcher(1 << 40, left.append)
    bind = _packing.write_bind("k", 0, None, ["value"], [_packing.Slot(0, 3)], int, None)
    bound, buffer = bind((1, 2, 3), (4, 5, 6), [b"abc"]), _packing.LaunchBuffer()
    launch(bound)
    buffer.bytes.raw = bound[1]
    ctypes.c_uint64.from_address(buffer.config + _packing.STREAM_AT).value = 1 << 40
    entry(buffer.config, 0, 0, buffer.extra)
    assert seen[0] == seen[1] and seen[0][-1] == b"abc" and not left
    others = [(700, *bound[1:]), (0, None, None, None), (0, bound[1], "inputs", None)]
    for other in others:
        launch(other)
    assert left == others and len(seen) == 3


def test_a_failed_build_has_the_compilers_log(compiler):
    with pytest.raises(KernelError, match='"oops" is undefined'):
        compiler.build(source(MULTIPLY_ADD.replace("x[2]", "oops"), "global"), "sm_90")


def test_copies_keep_their_order_across_overlapping_shared_ranges(device):
    text = f"__global__ void k(float *x) {{ {PAUSE} x[threadIdx.x] += 1; }}"
    program = device.compile(source(text, "global"), None)
    x, expected = np.zeros(4000, "f4"), np.zeros(4000, "f4")
    stream, block = device.create_stream(), Span(device.allocate(x.nbytes, "device", False))
    choose, live = random.Random(0), []
    for step in range(20):
        start = choose.randrange(3000)
        live.append(shared(device, x[start : start + 1000]))
        stream.launch(program.bind(ONE, (1000, 1, 1), live[-1:]))
        expected[start : start + 1000] += 1
        if step % 2:
            stream.copy(x.ctypes.data, block, x.nbytes)
            np.testing.assert_array_equal(read(stream, block, 4000), expected)
        else:
            stream.copy_rectangle(x.ctypes.data, 400, block, 200, 200, 40)
            left = expected.reshape(40, 100)[:, :50]
            np.testing.assert_array_equal(read(stream, block, 2000), left.ravel())
        if len(live) > 2:
            device.free(live.pop(choose.randrange(3)).memory)
    for span in live:
        device.free(span.memory)


def test_pinned_memory_can_be_shared_again(device):
    pinned = device.allocate(4096, "host", False)
    for _ in range(2):
        memory = device.share(pinned.address + 64, 64, True)
        assert memory.handle == pinned.handle + 64
        device.free(memory)
    device.free(pinned)


def test_read_only_pages_are_shared_for_reading_alone(device, tmp_path):
    np.arange(mmap.PAGESIZE, dtype="f4").tofile(tmp_path / "x")
    x = np.memmap(tmp_path / "x", "f4", "r")
    span = shared(device, x)
    np.testing.assert_array_equal(read(device.create_stream(), span, x.size), x)
    device.free(span.memory)
    with pytest.raises(UnsupportedError, match="will not pin"):
        device.share(x.ctypes.data, x.nbytes, True)


def test_local_arguments_add_up_to_more_than_48_kib(device):
    text = """__global__ void k(float *y) {
        extern __shared__ volatile float tile[];
        tile[15000] = 4;
        y[0] = tile[15000];
    }"""
    program = device.compile(source(text, "local", "global", "local"), None)
    stream, y = device.create_stream(), Span(device.allocate(4, "device", False))
    stream.launch(program.bind(ONE, ONE, [LocalBytes(30 << 10), y, LocalBytes(30 << 10)]))
    assert read(stream, y, 1) == [4]
    with pytest.raises(UnsupportedError, match="local memory"):
        program.bind(ONE, ONE, [LocalBytes(1 << 20), y, LocalBytes(4)])


def test_a_module_is_unloaded_once_no_program_or_launch_has_it(device):
    stream, block = device.create_stream(), Span(device.allocate(64, "device", False))
    zero = np.zeros(1, "f4")
    stream.copy(zero.ctypes.data, block, 4)
    counts, first = [], None
    for step in range(1, 6):
        text = f"__global__ void k(float *x) {{ {PAUSE} x[0] += {step}; }}"
        bound = device.compile(source(text, "global"), None).bind(ONE, ONE, [block])
        first = first or bound
        stream.launch(bound)
        del bound
        gc.collect()
        counts.append(len(device._modules._held))
    stream.launch(first)
    assert read(stream, block, 1) == 16
    assert counts[-1] <= counts[1]


def test_a_graph_is_destroyed_once_it_is_dropped_and_then_its_module(device):
    stream, block = device.create_stream(), Span(device.allocate(64, "device", False))
    zero = np.zeros(1, "f4")
    stream.copy(zero.ctypes.data, block, 4)
    handles = []
    for step in range(1, 4):
        text = f"__global__ void k(float *x) {{ {PAUSE} x[0] += {step}; }}"
        bound = device.compile(source(text, "global"), None).bind(ONE, ONE, [block])
        stream.launch(graph := device.bind_sequence([bound, bound]))
        handles.append(device._graphs._held[weakref.ref(graph[-1])][0])
        handles.append(device._modules._held[weakref.ref(bound[-1])][0])
        del bound, graph
        gc.collect()
    assert read(stream, block, 1) == 12
    assert [bool(each.value) for each in handles] == [False] * 4 + [True] * 2


def test_a_graph_gives_each_launch_its_local_memory(device):
    text = """__global__ void k(float *x, int n) {
        extern __shared__ volatile float t[];
        t[n - 1] = n;
        x[0] += t[n - 1];
    }"""
    program = device.compile(source(text, "global", "local", "value"), None)
    stream, block = device.create_stream(), Span(device.allocate(64, "device", False))
    zero, counts = np.zeros(1, "f4"), (4, device.info.limits.local_memory // 4)
    stream.copy(zero.ctypes.data, block, 4)
    launches = [
        program.bind(ONE, ONE, [block, LocalBytes(4 * n), np.int32(n).tobytes()]) for n in counts
    ]
    stream.launch(device.bind_sequence(launches))
    assert read(stream, block, 1) == sum(counts)


def test_two_streams_do_not_overwrite_each_others_constants(device):
    text = f"""__constant__ float hm_constant_0[1];
    __global__ void k(const float *, float *y) {{
        {PAUSE}
        y[0] = ((volatile float *)hm_constant_0)[threadIdx.x];
    }}"""
    program = device.compile(source(text, "constant", "global", native=False), None)
    values = np.array([1, 2], "f4")
    streams = [device.create_stream() for _ in values]
    blocks = [Span(device.allocate(64, "device", False)) for _ in values]
    for k, (stream, block) in enumerate(zip(streams, blocks, strict=True)):
        stream.copy(values[k:].ctypes.data, block, 4)
        stream.launch(program.bind(ONE, ONE, [block, block]))
    assert [read(*pair, 1)[0] for pair in zip(streams, blocks, strict=True)] == [1, 2]


def test_the_callers_context_is_left_alone(device):
    from cuda.bindings import driver as cu

    _, theirs = cu.cuCtxCreate(*[None] * (cu.CUDA_VERSION >= 13000), 0, 0)
    try:
        stream, x = device.create_stream(), Span(device.allocate(16, "device", False))
        values = np.array([2, 3, 4, 0], "f4")
        stream.copy(values.ctypes.data, x, 16)
        stream.launch(device.compile(source(MULTIPLY_ADD, "global"), None).bind(ONE, ONE, [x]))
        assert read(stream, x, 4)[3] == 10
        assert int(cu.cuCtxGetCurrent()[1]) == int(theirs)
    finally:
        cu.cuCtxDestroy(theirs)


def test_parameters_are_laid_out_as_the_kernel_has_them(device):
    text = """__global__ void k(char a, double b, short c, float *y, char d) {
        y[0] = a, y[1] = b, y[2] = c, y[3] = d;
    }"""
    program = device.compile(source(text, "value", "value", "value", "global", "value"), None)
    stream, y = device.create_stream(), Span(device.allocate(16, "device", False))
    a, b, c, d = (np.array(k + 1, dtype).tobytes() for k, dtype in enumerate("bdhb"))
    stream.launch(program.bind(ONE, ONE, [a, b, c, y, d]))
    assert read(stream, y, 4).tolist() == [1, 2, 3, 4]
    with pytest.raises(KernelError, match=r"of \[1, 8, 2, 8, 1\] bytes.* of \[1, 2, 2, 8, 1\]"):
        program.bind(ONE, ONE, [a, c, c, y, d])


def test_a_kernel_may_have_no_parameters(device):
    stream = device.create_stream()
    stream.launch(device.compile(source("__global__ void k() {}"), None).bind(ONE, ONE, []))
    stream.fence().wait()


def test_a_pointer_is_refused_for_a_smaller_parameter(device):
    program = device.compile(source("__global__ void k(int n) {}", "global"), None)
    with pytest.raises(KernelError, match=r"of \[4\] bytes"):
        program.bind(ONE, ONE, [Span(device.allocate(4, "device", False))])


def test_only_the_events_of_dropped_fences_are_used_again(device):
    stream = device.create_stream()
    kept = stream.fence()
    events = [stream.fence().event for _ in range(10)]
    assert len(set(map(id, events))) == 1
    assert kept.event is not events[0]


@pytest.mark.parametrize("library", ["cupyx", "torch"])
def test_memory_that_another_library_pinned_is_found(device, library):
    module = pytest.importorskip(library)
    if library == "torch":
        x = module.zeros(1 << 16).pin_memory().numpy()
    else:
        x = module.zeros_pinned(1 << 16, "f4")
    x[4:7] = 2, 3, 4
    with ThreadPoolExecutor(1) as pool:  # Its thread has no context.
        memory = pool.submit(device.find_pinned, x[4:].ctypes.data, x[4:].nbytes).result()
    stream, program = device.create_stream(), device.compile(source(MULTIPLY_ADD, "global"), None)
    stream.launch(program.bind(ONE, ONE, [Span(memory)]))
    stream.fence().wait()
    assert x[7] == 10


def test_device_memory_and_read_only_pages_are_not_found_as_pinned(device):
    from cuda.bindings import driver as cu

    assert device.find_pinned(device.allocate(64, "device", False).handle, 64) is None
    x = np.zeros(4096, "u1")
    flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP | cu.CU_MEMHOSTREGISTER_READ_ONLY
    device.context.call(cu.cuMemHostRegister, x.ctypes.data, x.nbytes, flags)
    try:
        assert device.find_pinned(x.ctypes.data, x.nbytes) is None
    finally:
        device.context.call(cu.cuMemHostUnregister, x.ctypes.data)


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "c8"])
def test_an_array_that_is_read_directly_is_what_its_protocol_says(device, library, dtype):
    whole = pytest.importorskip(library).asarray(np.zeros((6, 8), dtype))
    whole = whole.cuda() if library == "torch" else whole
    for view in (whole, whole[1::2, 3:], whole.T, whole[2, 3]):
        ours, theirs = device.import_array(view), from_dlpack(view)
        for field in ("shape", "strides", "dtype", "readonly", "identity"):
            assert getattr(ours, field) == getattr(theirs, field)
        assert ours.start.offset == theirs.start.offset
        assert ours.start.memory.nbytes == theirs.start.memory.nbytes


def test_a_cupy_array_over_memory_that_is_not_cudas_is_refused(device):
    cupy, x = pytest.importorskip("cupy"), np.zeros(4, "f4")
    device.import_array(cupy.zeros(4))
    memory = cupy.cuda.UnownedMemory(x.ctypes.data, x.nbytes, x, device_id=0)
    with pytest.raises(UnsupportedError, match="not CUDA memory"):
        device.import_array(cupy.ndarray(4, "f4", cupy.cuda.MemoryPointer(memory, 0)))


def test_a_tensor_that_needs_gradients_is_refused_and_one_on_the_host_is_unknown(device):
    torch = pytest.importorskip("torch")
    assert device.import_array(torch.zeros(4)) is None
    with pytest.raises(UnsupportedError, match="will not export"):
        device.import_array(torch.zeros(4, device="cuda", requires_grad=True))
