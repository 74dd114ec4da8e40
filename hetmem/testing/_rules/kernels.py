"""Rules for the kernel language, which hold a device's dialect and compiler to NumPy's results."""

from __future__ import annotations

from math import isqrt
from typing import Any

import numpy as np

import hetmem as hm
from hetmem.testing import _kernels, _native
from hetmem.testing._kernels import GROUP
from hetmem.testing._rule import equal, expect, needs, raises, rule, same
from hetmem.testing._subject import Subject, noise


@rule("kernel.extent")
def extent(s: Subject) -> None:
    """A kernel runs once for each index of its extent, the last varying fastest, and for no
    other."""
    out = np.full((4, 7, 40), -1, "i4")
    s.run((3, 5, 37), _kernels.coordinates, out)
    model = np.full_like(out, -1)
    model[:3, :5, :37] = np.tensordot([10000, 100, 1], np.indices((3, 5, 37)), 1)
    equal("10000 * plane + 100 * row + column", out, model)


@rule("kernel.integers")
def integers(s: Subject) -> None:
    """Integers wrap, divide and shift as NumPy's do, at their edge values too."""
    edges = np.array([0, 1, -1, 7, -7, 33, 2**31 - 1, -(2**31)], "i4")
    a, b, small = np.repeat(edges, 8), np.tile(edges, 8), noise(64)
    wide = np.int64(3 << 40)
    s.run(64, _kernels.integers, a, b, small, wide, out := np.zeros((64, 7), "i8"))
    with np.errstate(all="ignore"):
        models = {
            "a // b": a // b,
            "a % b": a % b,
            "a * b + a": a * b + a,
            "a >> (b & 63)": a >> (b & 63),
            "abs(a)": abs(a),
            "a product of uint8": small * small[::-1],
            "int32 times int64": a * wide,
        }
    for column, (name, model) in enumerate(models.items()):
        equal(name, out[:, column], model)


def _floats(s: Subject, dtype: str) -> None:
    a, b = np.random.default_rng(0).uniform(0.1, 3, (2, 64)).astype(dtype)
    out, whole = np.zeros((64, 4), dtype), np.ones(64, "i4")
    s.run(64, _kernels.floats, a, b, -(a * b), out, whole)
    equal("a * b + c where c = -(a * b), which only a fused multiply-add misses", out[:, 0], 0)
    ulp = float(np.finfo(dtype).eps)
    equal("a / b", out[:, 1], a / b, tolerance=3 * ulp)
    equal("sqrt(a)", out[:, 2], np.sqrt(a), tolerance=3 * ulp)
    equal("sin(a) + exp(b)", out[:, 3], np.sin(a) + np.exp(b), tolerance=8 * ulp)
    model = np.minimum((a * np.float32(1e9)).astype("i8"), 2**31 - 1)
    equal("NaN, then a * 1e9, stored in int32", whole, [0, *model[1:]])


@rule("kernel.float32")
def float32(s: Subject) -> None:
    """float32 arithmetic is NumPy's, with no fused multiply-add, and saturates into integers."""
    _floats(s, "f4")


@rule("kernel.float64")
def float64(s: Subject) -> None:
    """With `doubles`, float64 arithmetic is NumPy's. Without, it raises `UnsupportedError`."""
    if s.info.doubles:
        _floats(s, "f8")
    else:
        with raises("a float64 kernel", hm.UnsupportedError, "float32"):
            _floats(s, "f8")


@rule("kernel.records-helpers")
def records_and_helpers(s: Subject) -> None:
    """Packed record fields, helper functions, private arrays, loops and early returns work."""
    p = np.zeros(100, [("tag", "u1"), ("mass", "<f4"), ("steps", "<i2")])
    p["tag"], p["mass"] = np.arange(100) % 3, noise(100)
    model = p.copy()
    for i in map(int, np.flatnonzero(p["tag"])):
        n, steps = i + 1, 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        model["steps"][i] = steps + (i >> 2 * (i % 4) & 3)
        model["mass"][i] *= 2
    s.run(100, _kernels.particles, p)
    for field in ("tag", "mass", "steps"):
        equal(f"field {field}", p[field], model[field])


@rule("kernel.groups")
def groups(s: Subject) -> None:
    """Work-groups know their ids and sizes on each axis, and share `hm.local` across a barrier."""

    def check(size: int) -> None:
        side = isqrt(size)
        x = noise(6 * size, "f4").reshape(2 * side, 3 * side)
        y, ids = np.zeros(x.shape[::-1], "f4"), np.zeros(x.shape, "i4")
        s.run(x.shape, _kernels.transpose, x, y, ids, group=(side, side))
        equal("a transpose through local tiles", y, x.T)
        equal("1000 * num_groups(0) + 100 * num_groups(1) + group_size(1)", ids, 2300 + side)

    s.in_groups(check)


def _group_sums(s: Subject, local_words: int) -> None:
    def check(size: int) -> None:
        x, sums = noise(5 * size - 9, "i4"), np.zeros(5, "i4")
        s.run(5 * size, _kernels.group_sums, x, hm.Local(local_words, "i4"), sums, group=size)
        model = np.add.reduceat(x, range(0, x.size, size))
        equal(f"sums by group, in {4 * local_words} bytes of local memory", sums, model)

    s.in_groups(check)


@rule("kernel.barriers")
def barriers(s: Subject) -> None:
    """Barriers in a loop order a reduction in launch-sized local memory."""
    _group_sums(s, GROUP)


def _check_group_functions(s: Subject, group: tuple[int, ...]) -> None:
    extent, size = (3 * group[0], *group[1:]), int(np.prod(group))
    random = np.random.default_rng(0)
    wide, real = random.integers(-(2**62), 2**62, extent), random.random(extent, np.float32)
    running, level = wide.reshape(3, size).cumsum(1), real.reshape(3, size).copy()
    while level.shape[1] > 1:
        level = np.add.reduceat(level, range(0, level.shape[1], 2), axis=1)
    s.run(extent, _kernels.over_group, wide, real, group=group)
    where = f"in groups of {group}"
    if s.info.dialect and "hm_sub_group_shuffle" in s.info.dialect.prelude:
        where += ", through `hm_sub_group_size` and `hm_sub_group_shuffle` if they are defined"
    equal(f"hm.group_cumsum of int64 {where}", wide.reshape(3, size), running)
    equal(f"hm.group_sum of float32 {where}", real.reshape(3, size), level.repeat(size, 1))


@rule("kernel.group-functions")
def group_functions(s: Subject) -> None:
    """Group functions take the items in C order, and add floats in pairs. That holds through any
    sub-groups too: where the last is short, and where a group's rows are shorter than one."""
    s.in_groups(lambda size: _check_group_functions(s, (size,)), 43)
    _check_group_functions(s, (3, 5))


@rule("kernel.local-limit")
def local_limit(s: Subject) -> None:
    """Local memory can be used up to `limits.local_memory`, above 48 KiB too. More raises
    `UnsupportedError`."""
    limit = s.info.limits.local_memory
    # Drivers keep a little for themselves.
    _group_sums(s, max(GROUP, (min(limit, 256 << 10) - 1024) // 4))
    with raises("asking for too much local memory", hm.UnsupportedError, "local memory"):
        _group_sums(s, limit // 4 + 1024)


def _look_up(s: Subject, words: int, seed: int) -> list[str]:
    table, y = noise(words, "i4", seed), np.zeros(GROUP, "i4")
    constant, model = hm.Constant(table), table[::-1][:GROUP].copy()
    table[:] = 0
    with hm.trace() as trace:
        s.run(GROUP, _kernels.look_up, constant, y)
    equal(f"the end of a constant table of {4 * words} bytes", y, model)
    return [decision.reason for decision in trace.decisions if decision.argument == "table"]


@rule("kernel.constant")
def constant(s: Subject) -> None:
    """`hm.Constant` is a snapshot, and each launch sees its own."""
    for seed in (1, 2):
        _look_up(s, 256, seed)


@rule("kernel.constant-spill")
def constant_spill(s: Subject) -> None:
    """A constant that does not fit goes to global memory, and the trace says so."""
    limits = s.info.limits
    room = min(32 << 20, limits.max_allocation // 2)
    needs(limits.constant_memory < room, "constant memory is too large to overflow")
    reasons = _look_up(s, limits.constant_memory // 4 + GROUP, 3)
    expect("global" in "".join(reasons), "the trace's reason", "one about global memory", reasons)


def _atomic_placements(s: Subject) -> list[Any]:
    return [each for each in s.placements if s.info.host_atomics or each != "zero_copy"]


def _by_parity(x: Any) -> list[Any]:
    return [x[x % 2 == parity] for parity in (0, 1)]


@rule("kernel.atomics")
def atomics(s: Subject) -> None:
    """Atomics on int32 and float32 lose no update under any placement, and give the old value.
    Min and max keep NaN. Without `host_atomics`, `zero_copy` raises `UnsupportedError`."""
    x = noise(3000, "i4")
    model = np.transpose([[half.sum(), -half.max(), half.max()] for half in _by_parity(x)]) * 1.0
    model[2, x[77] % 2] = np.nan
    for placement in _atomic_placements(s):
        counts, tickets, real = np.zeros(4, "i4"), np.zeros_like(x), np.zeros((3, 2), "f4")
        s.run(x.size, _kernels.tally, x, counts, tickets, real, placement=placement)
        under = f"under placement={placement!r}"
        equal(f"int32 counts {under}", counts, np.bincount(x % 4))
        equal(f"old values {under}", np.sort(tickets[x % 4 == 1]), np.arange(counts[1]))
        equal(f"float32 sums, minima and maxima {under}", real, model)
    if not s.info.host_atomics:
        with raises("atomics in host memory", hm.UnsupportedError):
            s.run(x.size, _kernels.tally, x, counts, tickets, real, placement="zero_copy")


@rule("kernel.wide-atomics")
def wide_atomics(s: Subject) -> None:
    """With `wide_atomics`, atomics on int64 lose no update under any placement. Without, they raise
    `UnsupportedError`."""
    x = noise(3000, "i4")
    if not s.info.wide_atomics:
        with raises("a kernel with 64-bit atomics", hm.UnsupportedError, "int32"):
            s.run(x.size, _kernels.wide_tally, x, np.zeros((3, 2), "i8"))
        return
    for placement in _atomic_placements(s):
        wide = np.array([[0, 0], [999, 999], [0, 0]], "i8")
        s.run(x.size, _kernels.wide_tally, x, wide, placement=placement)
        model = [[int(half.sum()) << 32, half.min(), half.max()] for half in _by_parity(x)]
        equal(f"int64 sums, minima and maxima under placement={placement!r}", wide.T, model)


@rule("kernel.allocated-atomics")
def allocated_atomics(s: Subject) -> None:
    """Atomics lose no update in an allocation of any kind."""
    x = noise(3000, "i4")
    for kind in ("device", "host", "shared"):
        counts, tickets, real = np.zeros(4, "i4"), np.zeros_like(x), np.zeros((3, 2), "f4")
        with s.acc.allocate(4, "i4", kind) as bins:
            s.queue.copy(counts, bins)
            s.run(x.size, _kernels.tally, x, bins, tickets, real)
            s.queue.copy(bins, counts)
        equal(f"int32 counts in a {kind} allocation", counts, np.bincount(x % 4))


@rule("kernel.local-atomics")
def local_atomics(s: Subject) -> None:
    """Atomics work in local memory, of which each group has its own."""

    def check(size: int) -> None:
        x, counts = noise(20 * size, "i4"), np.zeros(size, "i4")
        s.run(x.size, _kernels.histogram, x, counts, group=size)
        equal("a histogram gathered by groups", counts, np.bincount(x % 8, minlength=size))

    s.in_groups(check)


@rule("kernel.random")
def random(s: Subject) -> None:
    """`hm.rng` draws the uniforms that it draws in plain Python, and normals within 4e-6."""
    seed, (uniform, normal) = 2**64 - 3, np.zeros((2, 200), "f4")
    s.run(200, _kernels.draw, seed, uniform, normal)
    generators = [hm.rng(seed, i) for i in range(200)]
    equal("uniforms", uniform, [rng.random() for rng in generators])
    error = abs(normal - [rng.standard_normal() for rng in generators]).max()
    expect(error <= 4e-6, "the largest error of a normal", "at most 4e-6", error)


@rule("kernel.native")
def native(s: Subject) -> None:
    """A `NativeKernel` runs in each of `info.languages`, and is refused in any other."""
    x = noise(2 * GROUP, "i4")
    for language, source in _native.SOURCES.items():
        kernel = hm.NativeKernel(_native.NAME, {language: source}, ("read", "write", None))
        y = np.zeros_like(x)
        if language in s.info.languages:
            s.run(x.size, kernel, x, y, np.int32(5))
            equal(f"x + 5 in {language}", y, x + 5)
        else:
            with raises(f"a kernel in {language} alone", hm.UnsupportedError):
                s.run(x.size, kernel, x, y, np.int32(5))


@rule("kernel.failure")
def failure(s: Subject) -> None:
    """A kernel's failure is raised by its wait, and by reads of its output until that is
    overwritten."""
    with hm.Buffer(np.full(1, 30, "i4")) as where, hm.Buffer(np.zeros(32, "f4")) as b:
        event = hm.Queue(s.acc).parallel_for(8, _kernels.scatter, where, b)
        with raises("waiting for a kernel that went out of bounds", hm.KernelError):
            event.wait()
        with raises("reading its output", hm.KernelError):
            b[0]
        s.queue.fill(b, 2)
        same("its output, once overwritten", b[0], 2)
