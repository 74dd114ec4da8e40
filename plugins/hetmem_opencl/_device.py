"""One OpenCL device: what it can do, and its memory."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import pyopencl as cl

from hetmem.backend import (
    OPENCL_C,
    Device,
    DeviceArray,
    DeviceInfo,
    DeviceType,
    KernelError,
    Limits,
    Memory,
    MemoryKind,
    OutOfMemoryError,
    Program,
    SharedPages,
    Source,
    Span,
    Stream,
    UnsupportedError,
    abandon_after_fork,
    is_interrupt,
)
from hetmem_opencl import _exchange, _memory, _textures
from hetmem_opencl._errors import translate
from hetmem_opencl._program import OpenCLProgram
from hetmem_opencl._stream import OpenCLStream

_HALF = _memory.PROBE_BYTES // 2
_PROBE = Source(
    name="repeat",
    language="opencl-c",
    parameters=("global",),
    text=f"""__kernel void repeat(__global uchar *bytes) {{
        bytes[{_HALF} + get_global_id(0)] = bytes[get_global_id(0)];
    }}""",
)


def _optional(device: Any, name: str) -> Any:
    """A property that a driver may lack, or a PyOpenCL that was built for OpenCL 1.2."""
    try:
        return getattr(device, name)
    except (cl.Error, AttributeError):
        return None


def _type(device: Any) -> DeviceType:
    if device.type & cl.device_type.CPU:
        return "cpu"
    if device.type & cl.device_type.GPU:
        return "integrated_gpu" if _optional(device, "host_unified_memory") else "discrete_gpu"
    return "other"


def _has_svm(device: Any, capability: str) -> bool:
    # NVIDIA's SVM is managed memory, which can hang the GPU when it is oversubscribed.
    if "NVIDIA" in device.platform.name or device.version.startswith("OpenCL 1."):
        return False
    abilities = _optional(device, "svm_capabilities")
    return bool(abilities and abilities & getattr(cl.device_svm_capabilities, capability))


def _local_memory(device: Any) -> int:
    """NVIDIA's compiler takes one byte for itself, and aligns a kernel's own arrays after that."""
    return int(device.local_mem_size) - (16 if "NVIDIA" in device.platform.name else 0)


class OpenCLDevice(Device):
    def __init__(self, device: Any) -> None:
        self.device = device
        self._type = _type(device)
        self._lock = threading.Lock()  # Guards the making of the context and its queues.
        self._started: tuple[Any, Any, Any] | None = None
        self._probe: Program | None = None
        self._pages: SharedPages | None = None
        abandon_after_fork(self)

        self._svm = _has_svm(device, "FINE_GRAIN_BUFFER") and self._in_place(_memory.svm_memory)
        self._granule = self._find_granule()
        if self._granule > 1:
            self._pages = _memory.shared_pages(self._wrap)
        # Atomics that cross a bus need its help, which only the SVM capability promises.
        host_atomics = self._type in ("cpu", "integrated_gpu") or _has_svm(device, "ATOMICS")
        kinds: set[MemoryKind] = {"device"}
        if self._svm or self._granule:
            kinds.add("host")
        if self._svm and host_atomics:
            kinds.add("shared")
        if self._type == "discrete_gpu" or "host" not in kinds:
            kinds.add("pinned")
        spirv = "SPIR-V" in (_optional(device, "il_version") or "")
        extensions = device.extensions.split()
        self.info = DeviceInfo(
            name=device.name.strip(),
            type=self._type,
            driver=f"{device.platform.name} {device.driver_version}",
            limits=Limits(
                memory=device.global_mem_size,
                max_allocation=device.max_mem_alloc_size,
                constant_memory=device.max_constant_buffer_size,
                local_memory=_local_memory(device),
                group_size=device.max_work_group_size,
            ),
            dialect=OPENCL_C,
            languages=frozenset({"opencl-c", "spirv"} if spirv else {"opencl-c"}),
            kinds=frozenset(kinds),
            shares_host_memory=bool(self._granule),
            copies_rectangles=True,
            doubles="cl_khr_fp64" in extensions,
            subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
            wide_atomics="cl_khr_int64_base_atomics" in extensions,
            host_atomics=host_atomics,
            alignment=device.mem_base_addr_align // 8,
            max_group=tuple(device.max_work_item_sizes[:3]),
        )

    def _start(self) -> tuple[Any, Any, Any]:
        """The context, a queue for mapping and probing, and the queue of exported arrays."""
        if self._started is None:
            with self._lock:
                if self._started is None:
                    try:
                        context = cl.Context([self.device])
                        self._started = context, cl.CommandQueue(context), cl.CommandQueue(context)
                    except cl.Error as error:
                        raise translate(error) from None
        return self._started

    def _find_granule(self) -> int:
        """The alignment at which host memory is used in place, or 0 if it never is."""
        if self._type == "discrete_gpu":
            return 0
        if self._type == "cpu" and self._in_place(partial(_memory.aligned_memory, skew=1)):
            return 1
        return mmap.PAGESIZE if self._in_place(_memory.aligned_memory) else 0

    def _in_place(self, make: Callable[[Any, int], Memory]) -> bool:
        stream = self.create_stream()
        try:
            memory = make(self._start()[0], mmap.PAGESIZE)
        except cl.Error:
            return False
        assert memory.address is not None

        def repeat() -> None:
            # Compiling takes a CPU runtime a second, and its copies use the bytes its kernels use.
            if self._type == "cpu":
                stream.copy(Span(memory), Span(memory, _HALF), _HALF)
            else:
                self._probe = self._probe or OpenCLProgram(
                    self._start()[0], self.device, _PROBE, None
                )
                stream.launch(self._probe.bind((_HALF, 1, 1), (1, 1, 1), [Span(memory)]))
            stream.fence().wait()

        try:
            return _memory.is_in_place(memory.address, repeat)
        except KernelError:
            return False
        finally:
            self.free(memory)

    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        if kind not in self.info.kinds:
            raise UnsupportedError(f"{self.info.name} has no {kind} memory")
        if nbytes > (limit := self.info.limits.max_allocation):
            raise OutOfMemoryError(
                f"{nbytes} bytes were asked for, and the driver allows {limit} in one allocation"
            )
        context, queue, _ = self._start()
        try:
            if kind == "device":
                return _memory.device_memory(context, nbytes)
            if kind == "pinned":
                return _memory.pinned_memory(queue, nbytes)
            # Intel's GPUs copy a buffer whose size is not a multiple of 64.
            padded = min(nbytes + -nbytes % 64, limit)
            return (_memory.svm_memory if self._svm else _memory.aligned_memory)(context, padded)
        except (cl.Error, MemoryError) as error:
            if is_interrupt(error):
                raise
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes ({error})") from None

    def free(self, memory: Memory) -> None:
        try:
            memory.handle.free()
        except cl.Error as error:
            raise translate(error) from None

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        if not self._granule:
            raise UnsupportedError("its driver copies host memory instead of using it in place")
        if self._pages is None:
            return self._wrap(address, nbytes)
        # Whole pages meet the rule of Intel's GPUs, and are mapped if any byte of them is.
        start, stop = self._pages.acquire(address, nbytes)
        return Memory(_memory.SharedBlock(self._pages, start, stop), stop - start, start)

    def _wrap(self, address: int, nbytes: int) -> Memory:
        if nbytes > (limit := self.info.limits.max_allocation):
            raise UnsupportedError(
                f"it is {nbytes} bytes, and the driver allows {limit} in a buffer"
            )
        try:
            return _memory.wrapped_memory(self._start()[0], address, nbytes)
        except cl.Error as error:
            raise UnsupportedError(f"the driver refuses these pages ({error})") from None

    def compile(self, source: Source, binary: bytes | None) -> Program:
        if source.language not in self.info.languages:
            raise UnsupportedError(f"{self.info.name} does not build {source.language}")
        return OpenCLProgram(self._start()[0], self.device, source, binary)

    def create_stream(self) -> Stream:
        stream = OpenCLStream(self._start()[0])
        return stream if self._pages is None else self._pages.guard(stream, stream.finish)

    def texture_limit(self, dtype: Any, channels: int) -> tuple[int, int]:
        try:
            return _textures.limit(self._start()[0], self.device, dtype, channels)
        except cl.Error as error:
            raise translate(error) from None

    def import_array(self, foreign: Any) -> DeviceArray | None:
        if not _exchange.is_array(foreign):
            return None
        if foreign.base_data is None or foreign.context == self._start()[0]:
            # A device with no `host` memory keeps its own copy of a buffer over the host's.
            lacks_atomics = "host" in self.info.kinds and not self.info.host_atomics
            return _exchange.import_own(foreign, addressed=lacks_atomics)
        try:
            return self._import_by_address(foreign)
        except cl.Error as error:
            raise translate(error) from None

    def _import_by_address(self, array: Any) -> DeviceArray:
        """Reach another context's buffer as host memory, which is what it is on a CPU runtime."""
        buffer, offset = _exchange.root_buffer(array)
        if self._granule == 1 and all(_type(d) == "cpu" for d in buffer.context.devices):
            queue = cl.CommandQueue(buffer.context)
            if _exchange.maps_in_place(queue):
                mapping, address = _exchange.mapped_address(queue, buffer)
                mapping.release(queue).wait()
                memory = self.share(address, buffer.size, True)
                return _exchange.describe(array, memory, offset, address)
        raise UnsupportedError(
            "the PyOpenCL array belongs to another OpenCL context, which this device cannot reach. "
            "Make it on hetmem's queue, `d.queue` in `with buffer.access(on=acc) as d`, "
            "or pass `array.get()`."
        )

    def export_array(self, array: DeviceArray) -> object:
        if array.start.memory.handle.staging:
            raise UnsupportedError("pinned staging memory cannot be used by kernels")
        return _exchange.export(self._start()[2], array)
