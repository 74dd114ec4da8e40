"""Rules for accessors: their modes, their ranges, and what they hold back."""

from __future__ import annotations

import time

import numpy as np

import hetmem as hm
from hetmem.testing._kernels import affine
from hetmem.testing._rule import NotApplicable, equal, needs, raises, rule, same
from hetmem.testing._subject import Subject


@rule("accessor.range")
def accessor_range(s: Subject) -> None:
    """An accessor to a window sees that window, and its writes land there."""
    model = np.arange(16, dtype="f4").reshape(4, 4)
    with hm.Buffer(array := model.copy()) as b:
        with b[2:, 2:].access("read_write") as window:
            equal("the ends of [2:, 2:] in 0 to 15", [window[0, 0], window[-1, -1]], [10, 15])
            window[0, 1] = model[2, 3] = 50
        accessor = b[2:, 2:].access("read_write")
        s.queue.parallel_for((2, 2), affine, accessor, accessor, placement="copy")
        model[2:, 2:] = 2 * model[2:, 2:] + 1
    equal("the array after writes through the window", array, model)


@rule("accessor.modes")
def accessor_modes(s: Subject) -> None:
    """`read` is read-only, `write` keeps what is not written, and `discard_write` fetches nothing
    and discards only its own range."""
    model = np.full(4096, 7, "f4")
    with hm.Buffer(np.full(4096, 3, "f4")) as b:
        s.affine(b, b, placement="copy")
        with hm.trace() as trace, b[1024:2048].access("discard_write") as part:
            part[:] = model[1024:2048] = 1
        same("bytes fetched for discard_write", trace.bytes_to_host, 0)
        with b[2048:].access("write") as part:
            part[5] = model[2053] = 2
        s.affine(np.full(8, 4, "f4"), b[:8].access("discard_write"), placement="copy")
        s.affine(np.full(8, 4, "f4"), b[8:99].access("write"), placement="copy")
        model[:16] = 9
        with b.access("read") as whole:
            same("whether a read accessor is writable", whole.flags.writeable, False)
            equal("the buffer", whole, model)
        with raises("a kernel that writes through a read accessor", hm.AccessError):
            s.affine(np.zeros(8, "f4"), b.access("read"))


@rule("accessor.empty")
def accessor_empty(s: Subject) -> None:
    """Empty buffers can be accessed, copied, filled and launched on. Nothing runs."""
    for shape in ((0,), (3, 0)):
        with hm.Buffer(np.zeros(shape, "f4")) as b, s.acc.allocate(shape, "f4") as a:
            with b.access("read_write") as host:
                same("the accessor's shape", host.shape, shape)
            s.queue.parallel_for(shape, affine, b.access("read"), a).wait()
            s.queue.copy(a, b).wait()
            s.queue.fill(b, 1).wait()


@rule("accessor.ordering")
def accessor_ordering(s: Subject) -> None:
    """A host accessor waits for writers on every queue, and holds back later work until it
    closes. Waiting for that work inside it is an error, not a hang."""
    with hm.Buffer(np.full(32, 3, "f4")) as x, hm.Buffer(np.zeros(64, "f4")) as y:
        s.slow_affine(hm.Queue(s.acc), x, y[:32])
        s.slow_affine(hm.Queue(s.acc), x, y[32:])
        with y.access("read_write") as host:
            equal("the halves that two queues were writing", host, 7)
            later = s.affine(y, y)
            time.sleep(0.02)
            same("done() of a launch that the accessor holds back", later.done(), False)
            with raises("waiting for that launch", hm.AccessError):
                later.wait()
            host[:] = 10
        later.wait()
        equal("2y + 1, of what the accessor wrote", y, 21)


@rule("accessor.merged")
def accessor_merged(s: Subject) -> None:
    """One buffer passed twice merges its modes, and is discarded only if both uses discard it."""
    with hm.Buffer(np.zeros(32, "f4")) as b:
        for value, output in ((3, b.access("write")), (5, b.access("discard_write"))):
            b[:] = value
            s.queue.parallel_for(32, affine, b.access("read"), output, placement="copy")
            equal(f"2b + 1 for b = {value}, passed to be read and to be written", b, 2 * value + 1)


@rule("accessor.device")
def accessor_device(s: Subject) -> None:
    """An accessor on the accelerator gives other libraries the current data, and what they write
    there is the buffer's."""
    with hm.Buffer(np.full(32, 3, "f4")) as x, hm.Buffer(np.zeros(32, "f4")) as y:
        s.slow_affine(s.queue, x, y, placement="copy")
        try:
            with y.access("read_write", on=s.acc, placement="copy") as view:
                if view.__dlpack_device__()[0] == 1:
                    np.from_dlpack(view)[:] = 2 * np.from_dlpack(view) + 1
                else:
                    # hetmem plays the other library, which it can if it imports what it exports.
                    needs(s.device.import_array(view), "nothing here can use what is exported")
                    s.queue.parallel_for(32, affine, view, view).wait()
        except hm.UnsupportedError as error:
            raise NotApplicable(str(error)) from None
        equal("2y + 1, done through the device view of a slow launch's y", y, 15)
