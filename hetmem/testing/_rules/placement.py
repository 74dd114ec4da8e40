"""Rules for placement: the same results from each, and a true account of the copies."""

from __future__ import annotations

import numpy as np

import hetmem as hm
from hetmem.testing import _kernels
from hetmem.testing._rule import equal, expect, raises, rule, same
from hetmem.testing._subject import Subject, noise


@rule("placement.copy")
def copy(s: Subject) -> None:
    """`copy` moves the input up and the output down, once each, and the trace says so."""
    x, y = noise(1 << 14, "f4"), np.zeros(1 << 14, "f4")
    with hm.trace() as trace:
        s.affine(x, y, placement="copy")
    equal("2x + 1", y, 2 * x + 1)
    same("bytes up and down", (trace.bytes_to_device, trace.bytes_to_host), (x.nbytes, y.nbytes))
    decisions = {d.argument: d.placement for d in trace.decisions}
    same("the decisions", decisions, {"x": "copy", "y": "copy"})
    with raises("a copy under forbid_copies", hm.AccessError), hm.trace(forbid_copies=True):
        s.affine(x, y, placement="copy")


@rule("placement.zero-copy")
def zero_copy(s: Subject) -> None:
    """`zero_copy` moves nothing, or raises `UnsupportedError`. It never copies silently."""
    x, y = s.pages(8).view("f4"), s.pages(8).view("f4")
    x[:] = noise(x.size)
    if not s.acc.supports_cpu_shared_memory or not s.info.shares_host_memory:
        with raises("zero_copy on memory that the device cannot see", hm.UnsupportedError):
            s.affine(x, y, placement="zero_copy")
        return
    with hm.trace() as trace:
        s.affine(x, y, placement="zero_copy")
    equal("2x + 1", y, 2 * x + 1)
    same("the transfers", list(trace.transfers), [])


@rule("placement.layouts")
def layouts(s: Subject) -> None:
    """Strided, reversed and byte-swapped arrays give NumPy's result under every placement, and
    an output's neighbours are untouched."""
    x = noise(500, "f4")[::-1]
    for placement in s.placements:
        table = np.zeros((500, 3), "f4")
        s.affine(x, table[:, 1], placement=placement)
        what = f"a[:, 1] = 2x[::-1] + 1 under placement={placement!r}"
        equal(what, table, np.outer(2 * x + 1, [0, 1, 0]))
    s.affine(x.astype(">f4"), y := np.zeros(500, ">f4"))
    equal("2x + 1 in big-endian arrays", y, 2 * x + 1)


@rule("placement.stream")
def stream(s: Subject) -> None:
    """A stencil streams through a device that is too small for it, by request or under `auto`."""
    acc = s.twin()
    acc.memory_limit = limit = 2 << 20
    x, weights = noise(2001 * 500, "f4").reshape(2001, 500), np.array([1, 2, 3], "f4")
    model = np.vstack([x[:1], x[:-1]]) + 2 * x + 3 * np.roll(x, -1, axis=0)
    for placement in ("stream", "auto"):
        y = np.zeros_like(x)
        acc.queue.parallel_for(x.shape, _kernels.smooth, x, weights, y, placement=placement)
        equal(f"a stencil with a clamped and a wrapped row, under {placement!r}", y, model)
    peak = acc.memory_stats().peak
    expect(peak <= limit, "the peak of device memory", f"at most {limit}", peak)
    acc.trim()
    with raises("streaming a kernel in which nothing follows the index", hm.UnsupportedError):
        s.queue.parallel_for(8, _kernels.scatter, np.zeros(1, "i4"), x[0], placement="stream")
