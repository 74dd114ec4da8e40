"""The round trip of y = 2x + 1 as other libraries do it, each at its best, and at the bus limit.

Whatever a careful user would keep between calls is made beforehand: kernels, pools, staging.
"""

import importlib
import timeit
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

import hetmem as hm
from hetmem import UnsupportedError
from hetmem._bench import arrays
from hetmem._bench.arrays import Array
from hetmem._bench.case import PLACEMENTS, Arena, placements
from hetmem._bench.timing import Rival, writing
from hetmem._bench.workloads import WORKLOADS

_Trip = tuple[Callable[[], object], Array]
"""What to time, and where it leaves the result."""

_OPENCL = """
__kernel void affine(__global const float *restrict x, __global float *restrict y) {
    size_t i = get_global_id(0);
    y[i] = 2 * x[i] + 1;
}
"""

_CUDA = """
extern "C" __global__ void by_1(const float *__restrict__ x, float *__restrict__ y) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    y[i] = 2 * x[i] + 1;
}
extern "C" __global__ void by_4(const float4 *__restrict__ x, float4 *__restrict__ y) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    float4 v = x[i];
    y[i] = make_float4(2 * v.x + 1, 2 * v.y + 1, 2 * v.z + 1, 2 * v.w + 1);
}
"""


def round_trip(
    stack: ExitStack, arena: Arena, size: int, alone: bool = True, may_drop: Collection[str] = ()
) -> Callable[[str], Rival]:
    """The rivals are the peers, the placements, and `auto` on pageable and on pinned arrays."""
    workload = WORKLOADS["touch_once"]
    trip = arena.problem(workload, size)

    def library(name: str) -> Rival:
        if name in PEERS:
            y = arena.like(trip.expected, "output", pinned=False)
            run, output = PEERS[name](arena.acc, trip.inputs[0], y)
            rival = writing(run, output, trip.expected, spins_long=name == "numba")
        else:
            data: Any = "pinned" if name in ("hetmem_pinned", "hm.empty") else "pageable"
            ours = placements(stack, arena, size, workload, data)
            rival = ours(name if name in PLACEMENTS else "auto")
        return replace(rival, starts_alone=alone, may_drop=name in may_drop)

    return library


def import_peer(name: str) -> Any:
    """An optional library. One that is missing raises `UnsupportedError`, and so is skipped."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"{name} cannot be imported: {error}") from None


def _position(acc: hm.Accelerator, library: str, names: list[str]) -> int:
    for at, name in enumerate(names):
        if name.strip() == acc.name.strip():
            return at
    raise UnsupportedError(f"{library} does not list {acc.name}")


def cupy_on(acc: hm.Accelerator) -> Any:
    """CuPy, with the accelerator's GPU as its current device."""
    cp = import_peer("cupy")
    runtime = cp.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError:
        count = 0
    names = [runtime.getDeviceProperties(k)["name"].decode() for k in range(count)]
    cp.cuda.Device(_position(acc, "CuPy", names)).use()
    return cp


def torch_on(acc: hm.Accelerator) -> tuple[Any, Any]:
    """PyTorch, and its name for the accelerator's GPU."""
    torch = import_peer("torch")
    names = [torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())]
    return torch, torch.device("cuda", _position(acc, "PyTorch", names))


@cache
def _opencl_on(acc: hm.Accelerator) -> tuple[Any, Any, Any, Any]:
    """PyOpenCL, a context, a queue and the kernel. Intel's queues do not keep a context alive."""
    cl = import_peer("pyopencl")
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    context = cl.Context([devices[_position(acc, "PyOpenCL", [d.name for d in devices])]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # Some drivers log every success.
        program = cl.Program(context, _OPENCL).build()
    return cl, context, cl.CommandQueue(context), cl.Kernel(program, "affine")


def _numpy(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    return lambda: np.add(np.multiply(x, 2, out=y), 1, out=y), y


@cache
def _numba_affine() -> Any:
    numba = import_peer("numba")

    def affine(x: Array, y: Array) -> None:
        for i in numba.prange(len(x)):
            y[i] = np.float32(2) * x[i] + np.float32(1)

    return numba.njit(parallel=True)(affine)


def _numba(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    """All the host's cores, whatever the accelerator: the data never crosses a bus."""
    return partial(_numba_affine(), x, y), y


def _cupy(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    cp = cupy_on(acc)
    affine = cp.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x + 1", "affine")

    def run() -> None:
        there = cp.asarray(x)
        affine(there, there)
        there.get(out=y)

    return run, y


def _torch(acc: hm.Accelerator, x: Array, y: Array, staged: bool = False) -> _Trip:
    torch, device = torch_on(acc)
    source, target = torch.from_numpy(x), torch.from_numpy(y)
    there, one = torch.empty_like(source, device=device), torch.ones((), device=device)

    def plainly() -> None:
        there.copy_(source, non_blocking=True)
        torch.add(one, there, alpha=2, out=there)
        target.copy_(there)

    def through_staging() -> None:
        staging.copy_(source)
        there.copy_(staging, non_blocking=True)
        torch.add(one, there, alpha=2, out=there)
        staging.copy_(there, non_blocking=True)
        stream.synchronize()
        target.copy_(staging)

    staging: Any = staged and torch.empty(x.shape, dtype=torch.float32, pin_memory=True)
    stream = torch.cuda.current_stream(device)
    return through_staging if staged else plainly, y


def _torch_streams(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    """Chunks pass through three streams, so that staging overlaps both directions of the bus."""
    torch, device = torch_on(acc)
    source, target = torch.from_numpy(x), torch.from_numpy(y)
    one, original = torch.ones((), device=device), torch.cuda.current_stream(device)
    # In elements: an eighth of the array but at least 1 MiB, and then 0.5, 4 and 16 MiB.
    choices = (max(x.size // 8, 1 << 18), 1 << 17, 1 << 20, 1 << 22)
    lengths = sorted({min(length, x.size) for length in choices if 256 * length >= x.size})
    slots = [
        (
            torch.cuda.Stream(device),
            torch.empty(lengths[-1], dtype=torch.float32, pin_memory=True),
            torch.empty(lengths[-1], dtype=torch.float32, device=device),
            torch.empty(lengths[-1], dtype=torch.float32, pin_memory=True),
        )
        for _ in range(3)
    ]
    torch.cuda.synchronize(device)  # The new streams do not wait for the one that filled `one`.

    def send(stream: Any, part: Any, inbound: Any, there: Any, outbound: Any) -> None:
        inbound.copy_(part)
        torch.cuda.set_stream(stream)
        there.copy_(inbound, non_blocking=True)
        torch.add(one, there, alpha=2, out=there)
        outbound.copy_(there, non_blocking=True)

    def receive(stream: Any, part: Any, outbound: Any) -> None:
        stream.synchronize()
        part.copy_(outbound)

    def pipeline(length: int) -> Callable[[], None]:
        steps: list[Callable[[], None]] = []
        in_flight: list[Callable[[], None]] = []
        parts = zip(source.split(length), target.split(length), strict=True)
        for k, (part, result) in enumerate(parts):
            stream, *tensors = slots[k % len(slots)]
            inbound, there, outbound = (tensor[: len(part)] for tensor in tensors)
            steps.append(partial(send, stream, part, inbound, there, outbound))
            in_flight.append(partial(receive, stream, result, outbound))
            if len(in_flight) == len(slots):  # The next chunk needs the oldest one's slot.
                steps.append(in_flight.pop(0))
        steps += in_flight

        def run() -> None:
            try:
                for step in steps:
                    step()
            finally:
                torch.cuda.set_stream(original)

        return run

    return _fastest(map(pipeline, lengths)), y


def _fastest(variants: Iterable[Callable[[], object]]) -> Callable[[], object]:
    return min(variants, key=lambda run: min(timeit.repeat(run, number=1, repeat=4)))


def _pyopencl(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    _, _, queue, affine = _opencl_on(acc)
    cl_array, tools = import_peer("pyopencl.array"), import_peer("pyopencl.tools")
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))

    def run() -> None:
        there = cl_array.to_device(queue, x, allocator=pool)
        result = cl_array.empty_like(there)
        affine(queue, x.shape, None, there.data, result.data)
        result.get(ary=y)

    return run, y


def _dpnp(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    dpctl = import_peer("dpctl")
    devices = [d for d in dpctl.get_devices() if d.has_aspect_usm_device_allocations]
    device = devices[_position(acc, "dpctl", [d.name for d in devices])]
    dpnp, queue = import_peer("dpnp"), dpctl.get_device_cached_queue(device)
    there = dpnp.empty(x.shape, dtype=x.dtype, sycl_queue=queue)
    memory = there.get_array().usm_data

    def run() -> None:
        memory.copy_from_host(x.view(np.uint8))
        dpnp.add(dpnp.multiply(there, 2, out=there), 1, out=there)
        queue.wait()
        memory.copy_to_host(y.view(np.uint8))

    return run, y


def _limit(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    """A hand-written kernel that uses host memory in place. It has nothing left to save."""
    return (_limit_of_bus if acc.type == "discrete_gpu" else _limit_of_memory)(acc, x, y)


def _limit_of_bus(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    cp, cupyx = cupy_on(acc), import_peer("cupyx")
    source, target = cupyx.empty_pinned(x.shape, x.dtype), cupyx.empty_pinned(y.shape, y.dtype)
    arrays.copy(x, source)
    pointers = np.uint64(source.ctypes.data), np.uint64(target.ctypes.data)
    wait = cp.cuda.get_current_stream().synchronize

    def variant(width: int) -> Callable[[], None]:
        kernel, grid = cp.RawKernel(_CUDA, f"by_{width}"), (x.size // (256 * width),)

        def run() -> None:
            kernel(grid, (256,), pointers)
            wait()

        return run

    fastest = _fastest(map(variant, (1, 4)))
    # The kernel has only its address, so the closure must keep `source` out of CuPy's pool.
    return lambda: (fastest(), source), target


def _limit_of_memory(acc: hm.Accelerator, x: Array, y: Array) -> _Trip:
    cl, context, queue, affine = _opencl_on(acc)
    flags = cl.mem_flags
    source = cl.Buffer(context, flags.READ_ONLY | flags.USE_HOST_PTR, hostbuf=x)
    target = cl.Buffer(context, flags.WRITE_ONLY | flags.USE_HOST_PTR, hostbuf=y)

    def run() -> None:
        affine(queue, x.shape, None, source, target)
        mapped, _ = cl.enqueue_map_buffer(queue, target, cl.map_flags.READ, 0, y.shape, y.dtype)
        mapped.base.release(queue).wait()

    return run, y


PEERS: dict[str, Callable[[hm.Accelerator, Array, Array], _Trip]] = {
    "numpy": _numpy,
    "numba": _numba,
    "dpnp": _dpnp,
    "pyopencl": _pyopencl,
    "cupy": _cupy,
    "torch": _torch,
    "torch_pinned": partial(_torch, staged=True),
    "torch_streams": _torch_streams,
    "limit": _limit,
}
