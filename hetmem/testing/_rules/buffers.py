"""Rules for buffers: ownership, write-back, views, and the bytes that they move."""

from __future__ import annotations

import gc
import mmap

import numpy as np

import hetmem as hm
from hetmem.testing._kernels import affine
from hetmem.testing._rule import equal, expect, raises, rule, same
from hetmem.testing._subject import Subject, noise


@rule("buffer.write-back")
def write_back(s: Subject) -> None:
    """The wrapped array is current after `synchronize`, `synchronize_async`, `close`, and the
    collection of the buffer's last view."""
    array = np.zeros(32, "f4")
    b = hm.Buffer(array)
    with b.access("write") as host:
        host[:] = np.arange(32)
    del b, host
    gc.collect()
    equal("an array written through a buffer that was then dropped", array, np.arange(32))
    for way in ("synchronize", "synchronize_async", "close", "collection"):
        array[:] = 3
        view = hm.Buffer(array)[:]
        s.affine(view, view, placement="copy")
        if way == "collection":
            del view
            gc.collect()
        elif (event := getattr(view, way)()) is not None:
            event.wait()
        equal(f"the array after a device write and {way}", array, 7)
        if way.startswith("synchronize"):
            view.close()
        elif way == "close":
            with raises("reading a closed buffer", hm.AccessError):
                view[0]


@rule("buffer.read-only")
def read_only(s: Subject) -> None:
    """A buffer over read-only memory shows it to kernels, and never writes it."""
    zeros = np.frombuffer(bytes(128), "f4")
    with hm.Buffer(zeros) as b:
        for placement in ("copy", "auto"):
            s.affine(b, y := np.zeros(32, "f4"), placement=placement)
            equal("2x + 1 of read-only zeros", y, 1)
        with raises("a launch that writes a read-only buffer", hm.AccessError):
            s.affine(y, b)
    equal("the read-only memory", zeros, 0)


@rule("buffer.handles")
def handles(s: Subject) -> None:
    """Views of one buffer, and buffers over one array, see each other's writes."""
    array = np.full(32, 3, "f4")
    with hm.Buffer(array) as b, hm.Buffer(array) as twin:
        s.affine(b, b, placement="copy")
        equal("another view, after a device write", b[:], 7)
        b[:][:] = 5
        s.affine(b, b, placement="copy")
        equal("another buffer over the array, after a device write", twin, 11)


@rule("buffer.views")
def views(s: Subject) -> None:
    """Writes to overlapping and strided views, on the device and the host, all survive."""
    model = noise(64, "f4")
    with hm.Buffer(array := model.copy()) as b:
        for part in (np.s_[:32], np.s_[16:48], np.s_[1::2], np.s_[::-1]):
            s.affine(b[part], b[part], placement="copy")
            model[part] = 2 * model[part] + 1
            b[40:44] = model[40:44] = part.start or 0
        equal("a snapshot", np.array(b), model)
        view = np.asarray(b)
        same("the address of np.asarray(b)", view.ctypes.data, array.ctypes.data)
        same("whether it is writable", view.flags.writeable, False)
    equal("the array", array, model)


@rule("buffer.host-access-waits")
def host_access_waits(s: Subject) -> None:
    """Indexing waits for a queued writer, and a host write waits for a queued reader."""
    with hm.Buffer(np.full(32, 3, "f4")) as x, hm.Buffer(np.zeros(32, "f4")) as y:
        for value, placement in ((3, "copy"), (100, "auto")):
            s.slow_affine(s.queue, x, y, placement=placement)
            x[:] = 100
            equal("2x + 1, where x was rewritten during the launch", y[7], 2 * value + 1)


@rule("buffer.least-bytes")
def least_bytes(s: Subject) -> None:
    """Data stays where it was last needed: one upload for ten reads, none for an overwrite, at
    most a page for an element, and one download for two reads."""
    data = noise(1 << 14, "f4")
    with hm.Buffer(data) as x, hm.Buffer(np.zeros_like(data)) as y:
        with hm.trace() as trace:
            for _ in range(10):
                s.affine(x, y, placement="copy")
            s.queue.wait()
        same("bytes up and down", (trace.bytes_to_device, trace.bytes_to_host), (data.nbytes, 0))
        with hm.trace() as trace:
            equal("y[7]", y[7], 2 * data[7] + 1)
        first = trace.bytes_to_host
        expect(first <= mmap.PAGESIZE, "bytes fetched for y[7]", "at most a page", first)
        with hm.trace() as trace:
            for _ in range(2):
                equal("y", y, 2 * data + 1)
        same("bytes fetched for all of y", first + trace.bytes_to_host, data.nbytes)


@rule("buffer.refresh-discard")
def refresh_and_discard(s: Subject) -> None:
    """`refresh` drops the device's copy, and after `discard` nothing is fetched."""
    array = np.full(32, 3, "f4")
    with hm.Buffer(array) as x, hm.Buffer(shape=32, dtype="f4") as y:
        s.affine(x, y, placement="copy")
        x.synchronize()
        equal("2x + 1 in a buffer with no array", y, 7)
        array[:] = 5
        x.refresh()
        s.affine(x, y, placement="copy")
        equal("2x + 1 after x was changed and refreshed", y, 11)
        s.affine(y, x, placement="copy")
        with hm.trace() as trace:
            x.discard()
            x.synchronize()
        same("bytes fetched after discard()", trace.bytes_to_host, 0)


@rule("buffer.dtypes")
def dtypes(s: Subject) -> None:
    """Any fixed-size dtype goes to the device and back unchanged."""
    for name in ("datetime64[s]", "f2", "?", "c8", ">i4", "S3", [("a", "u1"), ("b", "<f8")]):
        dtype = np.dtype(name)
        data = (noise(33 * dtype.itemsize) % (2 if name == "?" else 251)).view(dtype)
        back = np.zeros_like(data)
        with hm.Buffer(data) as b, s.acc.allocate(33, dtype, cpu_access="none") as a:
            s.queue.copy(b, a)
            s.queue.copy(a, back)
        equal(f"the bytes of {dtype}", back.view("u1"), data.view("u1"))


@rule("buffer.across-accelerators")
def across_accelerators(s: Subject) -> None:
    """One buffer follows its work from one accelerator to another, with no wait between."""
    other = s.twin()
    with hm.Buffer(np.full(32, 3, "f4")) as x, hm.Buffer(np.zeros(32, "f4")) as y:
        s.slow_affine(s.queue, x, y, placement="copy")
        other.queue.parallel_for(32, affine, y, x, placement="copy")
        s.affine(x, y, placement="copy")
        equal("2x + 1, three times over", y, 31)
    other.trim()
