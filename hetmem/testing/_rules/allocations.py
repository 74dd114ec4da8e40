"""Rules for accelerators and their allocations."""

from __future__ import annotations

import gc
import mmap
from typing import Any

import numpy as np

import hetmem as hm
from hetmem.testing._rule import equal, expect, raises, rule, same
from hetmem.testing._subject import Subject, noise

_KINDS: tuple[Any, ...] = ("device", "host", "shared")


@rule("accelerator.identity")
def accelerator_identity(s: Subject) -> None:
    """An accelerator is always the same object, and describes its device."""
    acc = s.acc
    expect(hm.accelerator(acc.id) is acc, "selecting it again", "the same object", "another")
    same("the start of its id", acc.id.rpartition(":")[0], acc.backend)
    same("its name and type", (acc.name, acc.type), (s.info.name, s.info.type))
    same("its limits", acc.limits, s.info.limits)
    if acc.supports_cpu_shared_memory:
        able = s.info.shares_host_memory or s.info.kinds & {"host", "shared"}
        expect(able, "supports_cpu_shared_memory with no way to share", False, True)


@rule("accelerator.default-cpu-access")
def default_cpu_access(s: Subject) -> None:
    """`default_cpu_access` is `read_write` only where sharing is free, and is final once an
    allocation has relied on it."""
    acc = s.twin()
    free = acc.supports_cpu_shared_memory and acc.type in ("cpu", "integrated_gpu")
    same("default_cpu_access", acc.default_cpu_access, "read_write" if free else "none")
    acc.allocate(4, cpu_access="none").free()
    acc.default_cpu_access = "none"
    with acc.allocate(4) as a:
        same("the cpu_access of a new allocation", a.cpu_access, "none")
    acc.default_cpu_access = "none"
    with raises("changing default_cpu_access after its use", hm.AccessError):
        acc.default_cpu_access = "read"
    acc.trim()


@rule("accelerator.memory-limit")
def memory_limit(s: Subject) -> None:
    """Device memory is counted, is reused, is given back by `trim`, and stays under the limit."""
    acc = s.twin()
    acc.memory_limit = 8 << 20
    for _ in range(4):
        with acc.allocate(5 << 20, np.uint8, cpu_access="none"):
            used = acc.memory_stats().in_use
            expect(used >= 5 << 20, "in_use", f"at least {5 << 20}", used)
            with raises("allocating beyond memory_limit", hm.OutOfMemoryError):
                acc.allocate(5 << 20, np.uint8, cpu_access="none")
    acc.trim()
    stats = acc.memory_stats()
    same("in_use and cached after trim()", (stats.in_use, stats.cached), (0, 0))
    expect(5 << 20 <= stats.peak <= 8 << 20, "peak", "from 5 to 8 MiB", stats.peak)


@rule("allocation.kinds")
def allocation_kinds(s: Subject) -> None:
    """An allocation of each kind reports it, and works with copies and kernels."""
    data = noise(1000, np.float32)
    for kind in _KINDS:
        with s.acc.allocate(1000, "f4", kind) as x, s.acc.allocate(1000, "f4", kind) as y:
            same("its kind and accelerator", (x.kind, x.accelerator), (kind, s.acc))
            same("its sizes", (x.shape, x.ndim, x.nbytes, len(x)), ((1000,), 1, 4000, 1000))
            result = np.zeros_like(data)
            s.queue.copy(data, x)
            s.affine(x, y)
            s.queue.copy(y, result)
            equal(f"2x + 1 in {kind} allocations", result, 2 * data + 1)


@rule("allocation.cpu-access")
def allocation_cpu_access(s: Subject) -> None:
    """The CPU may touch an allocation only as its `cpu_access` allows, and not after `free`."""
    with s.acc.allocate(8, "f4", cpu_access="none") as a:
        with raises("reading device memory on the host", hm.AccessError):
            a[0]
        with raises("viewing device memory on the host", hm.AccessError):
            np.asarray(a)
    with s.acc.allocate(8, "f4", "host", "read") as a, raises("writing it", hm.AccessError):
        a[0] = 1
    with s.acc.allocate(8, "f4", "host", "write") as a:
        a[:] = 3
        s.affine(a, y := np.zeros(8, "f4"))
        equal("2x + 1 from write-combined memory", y, 7)
        with raises("reading memory that the CPU may only write", hm.AccessError):
            a[0]
    with raises("writing a freed allocation", hm.AccessError):
        a[0] = 1
    if not s.acc.supports_cpu_shared_memory:
        with raises("asking for CPU access to device memory", hm.UnsupportedError):
            s.acc.allocate(8, "f4", cpu_access="read")
        return
    with s.acc.allocate(8, "f4", cpu_access="read_write") as a, hm.trace() as trace:
        a[:] = 3
        s.affine(a, a)
        equal("2x + 1 in device memory that the CPU sees", a, 7)
    same("the bytes moved for it", (trace.bytes_to_device, trace.bytes_to_host), (0, 0))


@rule("allocation.coherent")
def allocation_coherent(s: Subject) -> None:
    """Indexing a `host` or `shared` allocation waits for its writers, and a live view is current
    after each wait and is seen by the next launch."""
    for kind in _KINDS[1:]:
        with s.acc.allocate(32, "f4", kind) as x, s.acc.allocate(32, "f4", kind) as y:
            x[:], y[:] = 3, 0
            s.slow_affine(s.queue, x, y)
            equal(f"an element of {kind} memory, just after a slow launch", y[5], 7)
            live_x, live_y = np.asarray(x), np.asarray(y)
            for value in (10, 20):
                live_x[:] = value
                s.affine(x, y).wait()
                equal(f"a live view of {kind} memory", live_y, 2 * value + 1)


@rule("allocation.outlives-work")
def allocation_outlives_work(s: Subject) -> None:
    """Freed memory is not reused while queued work or a live view may touch it."""
    with hm.Buffer(np.zeros(32, "f4")) as y, hm.Queue(s.acc) as other:
        x = s.acc.allocate(32, "f4", cpu_access="none")
        s.queue.fill(x, 3)
        s.slow_affine(other, x, y)
        x.free()
        with s.acc.allocate(32, "f4", cpu_access="none") as successor:
            s.queue.fill(successor, 100).wait()
        equal("2x + 1, where x was freed during the launch", y, 7)
    with s.acc.allocate(32, "f4", "host") as a:
        view = np.asarray(a)
        view[:] = 3
    s.acc.trim()
    with s.acc.allocate(32, "f4", "host") as successor:
        successor[:] = 100
        equal("a view of an allocation that was freed and trimmed", view, 3)


@rule("allocation.empty")
def pinned_arrays(s: Subject) -> None:
    """`hm.empty` gives a page-aligned ndarray, which is used in place where the device can."""
    x = hm.empty(1000, "f4", on=s.acc)
    y = hm.empty_like(x, on=s.acc)
    same("its type and place in a page", (type(x), x.ctypes.data % mmap.PAGESIZE), (np.ndarray, 0))
    x[:], y[:] = noise(1000), 0
    in_place = s.acc.supports_cpu_shared_memory
    with hm.trace(forbid_copies=in_place):
        s.affine(x[16:], y[16:], placement="zero_copy" if in_place else "copy")
    equal("2x + 1 in views of such arrays", y, np.where(np.arange(1000) < 16, 0, 2 * x + 1))
    kept = y[16:]
    del y
    gc.collect()
    hm.empty_like(x, on=s.acc)[:] = 0
    equal("a view that outlived its array", kept, 2 * x[16:] + 1)
