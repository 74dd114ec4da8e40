"""Other libraries' arrays, in and out, with no copy and no manual wait."""

import gc
import importlib
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import hetmem as hm
from hetmem.backend import from_dlpack
from tests.plugins.drivers import devices, missing

# PyOpenCL warns whenever one of its own builds leaves a log, as Intel's always do.
pytestmark = pytest.mark.filterwarnings("ignore:Non-empty compiler output")

SIZE = 1 << 16
ROUNDS = 3000


@hm.kernel
def scale(i, x, y):
    y[i] = 2 * x[i] + 1


@hm.kernel
def slow_fill(i, y, value, rounds):
    state = np.float32(i)
    for _ in range(rounds):
        state = state * np.float32(0.5) + np.float32(1)
    y[i] = value + state - 2  # The state has settled at 2.


ADDRESS_OF = hm.NativeKernel(
    "address_of",
    {
        "opencl-c": "__kernel void address_of(__global const float *x, __global ulong *out)"
        "{ out[0] = (ulong)x; }",
        "cuda-c": "__global__ void address_of(const float *x, unsigned long long *out)"
        "{ out[0] = (unsigned long long)x; }",
    },
    ["read", "write"],
)


class Library:
    """What the tests need of a partner. Slow writes are still queued when they return."""

    backend = module = None

    def __init__(self, index=0):
        devices(self.backend)
        self.acc = hm.accelerator(f"{self.backend}:{index}")
        try:
            self.xp = importlib.import_module(self.module)
        except ImportError:
            if self.backend == "cuda":
                pytest.skip(f"{self.module} is not installed")
            missing(self.backend, f"{self.module} is not installed")

    def adopt(self, view):
        return self.xp.from_dlpack(view)

    def upload(self, data):
        return self.xp.asarray(data)

    def download(self, array):
        return self.xp.asnumpy(array)


class Dpnp(Library):
    backend, module = "sycl", "dpnp"

    def pointer(self, array):
        interface = array.__sycl_usm_array_interface__
        return interface["data"][0] + interface["offset"] * array.itemsize

    def fill_slowly(self, array, value):
        # Freeing an array would wait for its kernels, so both are kept and no temporary is made.
        self.ballast = self.xp.ones(1 << 22, dtype="f4")
        self.values = self.xp.full(array.shape, value, dtype="f4")
        for _ in range(4):
            self.xp.sin(self.ballast, out=self.ballast)
        self.xp.positive(self.values, out=array)


class PyOpenCL(Library):
    backend, module = "opencl", "pyopencl.array"
    SOURCE = """
    __kernel void fill(__global float *y, float value, int rounds) {
        float state = get_global_id(0);
        while (rounds--) state = state * 0.5f + 1;
        y[get_global_id(0)] = value + state - 2;
    }
    __kernel void where(__global float *x, __global ulong *out) { out[0] = (ulong)x; }"""

    def __init__(self):
        super().__init__()
        self.cl = importlib.import_module("pyopencl")
        with hm.Buffer(np.zeros(1)) as buffer, buffer.access(on=self.acc) as view:
            self.queue = self.choose_queue(view.queue)

    def choose_queue(self, ours):
        return ours

    def kernel(self, array, name):
        return self.cl.Kernel(self.cl.Program(array.context, self.SOURCE).build(), name)

    def adopt(self, view):
        return view

    def upload(self, data):
        return self.xp.to_device(self.queue, data)

    def download(self, array):
        return array.get()

    def pointer(self, array):
        out = self.xp.zeros(array.queue, 1, "u8")
        self.kernel(array, "where")(array.queue, (1,), None, array.base_data, out.data)
        return int(out.get()[0]) + array.offset

    def fill_slowly(self, array, value):
        whole = array.base_data.get_sub_region(array.offset, array.nbytes)
        arguments = whole, np.float32(value), np.int32(ROUNDS)
        self.kernel(array, "fill")(array.queue, array.shape, None, *arguments)


class PyOpenCLInItsOwnContext(PyOpenCL):
    def choose_queue(self, ours):
        if self.acc.type != "cpu":
            pytest.skip("only a CPU runtime reaches another context's buffers")
        self.context = self.cl.Context([ours.device])
        return self.cl.CommandQueue(self.context)


class CuPy(Library):
    backend, module = "cuda", "cupy"
    SOURCE = """extern "C" __global__ void fill(float *y, float value) {
        for (long long t = clock64(); clock64() - t < 50000000;);
        y[blockIdx.x * blockDim.x + threadIdx.x] = value;
    }"""

    def pointer(self, array):
        return array.data.ptr

    def fill_slowly(self, array, value):
        self.xp.cuda.Device().synchronize()
        self.side = self.xp.cuda.Stream(non_blocking=True)
        with self.side:
            kernel = self.xp.RawKernel(self.SOURCE, "fill")
            kernel((array.size // 256,), (256,), (array, np.float32(value)))


class PyTorch(Library):
    backend, module = "cuda", "torch"

    def upload(self, data):
        return self.xp.from_numpy(data).cuda()

    def download(self, array):
        return array.cpu().numpy()

    def pointer(self, array):
        return array.data_ptr()

    def fill_slowly(self, array, value):
        self.xp.cuda.synchronize()
        with self.xp.cuda.stream(self.xp.cuda.Stream()):
            self.xp.cuda._sleep(50_000_000)
            array.fill_(value)


@pytest.fixture(params=[Dpnp, PyOpenCL, PyOpenCLInItsOwnContext, CuPy, PyTorch])
def library(request):
    return request.param()


def kernel_pointer(acc, array):
    out = np.zeros(1, "u8")
    acc.queue.parallel_for(1, ADDRESS_OF, array, out)
    return int(out[0])


def test_an_imported_array_is_used_at_its_own_pointer(library):
    array = library.upload(np.zeros(SIZE, "f4"))[1024:]
    with hm.trace() as trace:
        assert kernel_pointer(library.acc, array) == library.pointer(array)
    assert all(transfer.nbytes < array.shape[0] for transfer in trace.transfers)


def test_an_exported_array_is_used_at_our_pointer(library):
    with library.acc.allocate(SIZE, "f4") as allocation:
        ours = kernel_pointer(library.acc, allocation)
        with allocation[16:].access("read_write", on=library.acc) as view:
            assert library.pointer(library.adopt(view)) == ours + 64


def test_a_kernel_waits_for_a_slow_foreign_producer(library):
    x, y = library.upload(np.zeros(SIZE, "f4")), np.zeros(SIZE, "f4")
    for value in (3, 5):  # The first round's compiling would hide a missing wait.
        library.fill_slowly(x, value)
        library.acc.queue.parallel_for(SIZE, scale, x, y)
        np.testing.assert_array_equal(y, 2 * value + 1)


def test_a_foreign_consumer_sees_what_a_slow_kernel_wrote_to_its_array(library):
    y = library.upload(np.zeros(SIZE, "f4"))
    for value in (3, 5):
        library.acc.queue.parallel_for(SIZE, slow_fill, y, float(value), ROUNDS)
        np.testing.assert_array_equal(library.download(y), value)


def test_an_export_waits_for_the_kernel_that_is_writing(library):
    with hm.Buffer(shape=SIZE, dtype="f4") as buffer:
        for value in (3, 5):
            library.acc.queue.parallel_for(SIZE, slow_fill, buffer, float(value), ROUNDS)
            with buffer.access("read", on=library.acc) as view:
                np.testing.assert_array_equal(library.download(library.adopt(view)), value)


def test_leaving_an_accessor_waits_for_a_slow_foreign_writer(library):
    x, y = np.zeros(SIZE, "f4"), np.zeros(SIZE, "f4")
    with hm.Buffer(x) as buffer:
        for value in (3, 5):
            with buffer.access("write", on=library.acc) as view:
                library.fill_slowly(library.adopt(view), value)
            library.acc.queue.parallel_for(SIZE, scale, buffer, y)
            np.testing.assert_array_equal(y, 2 * value + 1)
    np.testing.assert_array_equal(x, 5)


def test_a_strided_foreign_view_is_written_and_its_neighbours_are_not(library):
    expected = np.arange(48, dtype="f4").reshape(6, 8)
    x, y = library.upload(expected.copy()), library.upload(expected.copy())
    library.acc.queue.parallel_for((3, 4), scale, x[3:, 4:], y[::2, 1::2])
    expected[::2, 1::2] = 2 * expected[3:, 4:] + 1
    np.testing.assert_array_equal(library.download(y), expected)


def test_overlapping_foreign_views_give_numpys_result(library):
    expected = np.arange(SIZE, dtype="f4")
    array = library.upload(expected.copy())
    library.acc.queue.parallel_for(SIZE - 1, scale, array[:-1], array[1:])
    expected[1:] = 2 * expected[:-1] + 1
    np.testing.assert_array_equal(library.download(array), expected)


def test_an_imported_array_outlives_the_users_reference_and_no_more(library):
    with hm.Buffer(shape=SIZE, dtype="f4") as y:
        x = [library.upload(np.full(SIZE, 3, "f4"))]
        alive = weakref.ref(x[0].get_array() if library.module == "dpnp" else x[0])
        library.acc.queue.parallel_for(SIZE, scale, x.pop(), y)
        library.upload(np.zeros(SIZE, "f4"))
        np.testing.assert_array_equal(np.array(y), 7)
    gc.collect()
    assert alive() is None


def test_what_a_library_made_of_an_export_keeps_the_memory(library):
    allocation = library.acc.allocate(SIZE, "f4")
    library.acc.queue.fill(allocation, 3)
    with allocation.access("read_write", on=library.acc) as view:
        kept = library.adopt(view)[8:]
    allocation.free()
    del view, allocation
    library.acc.trim()
    with library.acc.allocate(SIZE, "f4") as other:
        library.acc.queue.fill(other, 9).wait()
        np.testing.assert_array_equal(library.download(kept), 3)


@pytest.mark.parametrize("mode", ["read", "read_write"])
def test_only_a_read_accessor_is_exported_read_only(acc, mode):
    with hm.Buffer(np.zeros(8, "f4")) as buffer, buffer.access(mode, on=acc) as view:
        assert from_dlpack(view).readonly == (mode == "read")


def test_dpnp_takes_reversed_views_and_honours_read_only():
    dpnp = Dpnp()
    data = np.arange(24, dtype="f4").reshape(4, 6)
    with hm.Buffer(data) as buffer, buffer[::-1, ::2].access("read", on=dpnp.acc) as view:
        array = dpnp.adopt(view)
        np.testing.assert_array_equal(dpnp.download(array), data[::-1, ::2])
        assert not array.flags.writable
        with pytest.raises(hm.AccessError):
            dpnp.acc.queue.parallel_for((4, 3), scale, data[:, :3].copy(), array)


def test_the_sycl_array_interface_describes_a_strided_view():
    dpnp = Dpnp()
    data = np.arange(24, dtype="f4").reshape(4, 6)
    with hm.Buffer(data) as buffer, buffer[1:, ::2].access("read", on=dpnp.acc) as view:
        np.testing.assert_array_equal(dpnp.download(dpnp.xp.asarray(view)), data[1:, ::2])


def test_a_pointer_that_sycls_context_does_not_know_is_refused():
    dpnp = Dpnp()
    data = np.zeros(4, "f4")
    interface = dpnp.upload(data).__sycl_usm_array_interface__ | {"data": (data.ctypes.data, False)}
    array = SimpleNamespace(__sycl_usm_array_interface__=interface)
    with pytest.raises(hm.UnsupportedError, match="to_device"):
        dpnp.acc.queue.parallel_for(4, scale, array, array)


def test_a_tensor_that_is_more_than_its_bytes_is_refused():
    torch = PyTorch()
    numbers = torch.upload(np.ones(4, "c8"))
    for tensor in (numbers.conj(), numbers.conj().imag, numbers.real.bfloat16()):
        with pytest.raises(hm.UnsupportedError):
            torch.acc.queue.parallel_for(4, scale, tensor, tensor)
