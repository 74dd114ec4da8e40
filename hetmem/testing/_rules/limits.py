"""Rules that use in full each limit that the device, or the kernel language, promises."""

from __future__ import annotations

import time

import numpy as np

import hetmem as hm
from hetmem._kernel.emit.grid import LONGEST_AXIS
from hetmem._kernel.frontend.limits import ARGUMENTS, PRIVATE_BYTES
from hetmem.backend import OutOfMemoryError, Span, Triple
from hetmem.testing import _kernels
from hetmem.testing._local_memory import LocalWatch
from hetmem.testing._probe_kernels import locations
from hetmem.testing._rule import NotApplicable, Violation, equal, expect, needs, rule
from hetmem.testing._subject import SLOW_SECONDS, Subject, noise, values

_PRIVATE_GROUP = 256
_DRIVERS_LOCAL_BYTES = 1024
_LARGEST_TABLE = 4 << 20
_LARGEST_BLOCK = (4 << 30) + (16 << 20)
"""Past where 32 bits of offset wrap."""


def _along(axis: int, length: int, others: int = 1) -> Triple:
    x, y, z = (length if each == axis else others for each in range(3))
    return x, y, z


@rule("limit.private-memory")
def private_memory(s: Subject) -> None:
    """Each work-item has 16 KiB of private memory of its own, in kernels with barriers too. A crash
    here means that a work-item's stack is too small."""

    def check(size: int, barrier: str | None) -> None:
        words = PRIVATE_BYTES // 4
        order = np.random.default_rng(0).permutation(words).astype("i4")
        intact = np.zeros(2 * size, "i4")
        s.run(intact.size, _kernels.fill_private, order, intact, barrier, group=size)
        what = f"the words that each item read back from {PRIVATE_BYTES} bytes of private memory"
        equal(f"{what}, {'across a' if barrier else 'with no'} barrier", intact, words)

    s.in_groups(lambda size: check(size, None), _PRIVATE_GROUP)
    s.in_groups(lambda size: check(size, "barrier"), _PRIVATE_GROUP)


@rule("limit.local-memory")
def local_memory(s: Subject) -> None:
    """Every word of `limits.local_memory` holds its value. A driver that keeps up to 1 KiB for
    itself may refuse a launch that needs that part."""

    def check(nbytes: int) -> None:
        watch = LocalWatch(s, "share", groups=8, words=nbytes // 4)
        watch.run(1)
        watch.check()

    try:
        check(s.info.limits.local_memory)
    except hm.HetmemError:
        check(s.info.limits.local_memory - _DRIVERS_LOCAL_BYTES)


@rule("limit.constant-memory")
def constant_memory(s: Subject) -> None:
    """A kernel reads every word of a table that fills `limits.constant_memory`, up to 4 MiB."""
    room = min(s.info.limits.constant_memory, _LARGEST_TABLE)
    needs(room >= 256, "the device has no constant memory")
    # hetmem counts a table as the next power of two.
    table = np.arange(1, 1 + (1 << room.bit_length() - 1) // 4, dtype="i4")
    s.run(table.size, _kernels.look_up, hm.Constant(table), y := np.zeros_like(table))
    equal(f"the words of a constant table of {table.nbytes} bytes", y[::-1], table)


@rule("limit.arguments")
def arguments(s: Subject) -> None:
    """A kernel takes 64 arrays."""
    arrays = [np.full(1, number, "i4") for number in range(ARGUMENTS)]
    s.run(1, _kernels.negate_each, tuple(arrays))
    equal(f"{ARGUMENTS} arguments, each negated", np.concatenate(arrays), -np.arange(ARGUMENTS))


@rule("limit.group-widths")
def group_widths(s: Subject) -> None:
    """On each axis, a group can be as wide as `info.max_group` and `max_group_size` allow."""
    program = s.program("locate")
    for axis, widest in enumerate(s.info.max_group or (s.info.limits.group_size,) * 3):
        group = _along(axis, min(widest, program.max_group_size))
        groups = _along(axis, min(2, s.info.max_groups[axis]))
        model = locations(groups, group)
        block = s.put(np.full_like(model, 0xFFFFFFFF))
        s.stream.launch(program.bind(groups, group, [Span(block), values(*model.shape[2::-1])]))
        found = s.get(block, model.size, np.uint32)
        what = f"each item's group and local ids, in groups of {group}"
        equal(what, found.reshape(-1, 2), model.reshape(-1, 2))


@rule("limit.groups")
def groups(s: Subject) -> None:
    """On each axis, a launch can have as many groups as `info.max_groups` says. Above a million,
    the count rises for as long as launches are quick."""
    program, marks = s.program("mark"), 1024
    for axis, most in enumerate(s.info.max_groups):
        for shift in (10, 13, 16, 20):
            count = min(most, LONGEST_AXIS, (marks << shift) + 3)
            shift = max(count // marks, 1).bit_length() - 1
            model = np.arange(count, 0, -1 << shift)
            block = s.put(np.zeros(model.size, np.uint32))
            bound = program.bind(
                _along(axis, count), (1, 1, 1), [Span(block), values(count, shift)]
            )
            start = time.perf_counter()
            s.stream.launch(bound)
            found = s.get(block, model.size, np.uint32)
            slow = time.perf_counter() - start > SLOW_SECONDS / 4
            what = (
                f"1 + the id of every {1 << shift}th of {count} groups on axis {axis}, last first"
            )
            equal(what, found, model)
            if slow or count == most:
                break


@rule("limit.allocation")
def allocation(s: Subject) -> None:
    """A block can have `limits.max_allocation` bytes, and copies and kernels reach all parts of it.
    The block is at most half of the memory, and just over 4 GiB."""
    limits, step = s.info.limits, max(s.info.alignment, 256)
    nbytes = min(limits.max_allocation, limits.memory // 2, _LARGEST_BLOCK)
    try:
        block = s.allocate(nbytes)
    except OutOfMemoryError as error:
        try:
            for _ in range(16):
                s.allocate(nbytes // 16)
        except OutOfMemoryError:
            raise NotApplicable(f"the device does not have {nbytes} bytes free") from None
        what = f"allocate({nbytes}, 'device'), with that much free in smaller blocks"
        raise Violation(what, "a block", repr(error)) from None
    expect(block.nbytes >= nbytes, "the block's size", f"{nbytes} or more", block.nbytes)
    # An offset that loses a high bit lands on the first of these.
    last = nbytes // step * step - step
    offsets = sorted({0, last, *(1 << n for n in range(20, 33) if step <= 1 << n <= last)})
    for offset in offsets:
        s.stream.copy(s.address(noise(64, np.uint32, offset)), Span(block, offset), 256)
        s.stream.launch(s.add(Span(block, offset), Span(block, offset), 1, 64))
    for offset in offsets:
        found = np.zeros(64, np.uint32)
        s.stream.copy(Span(block, offset), s.address(found), 256)
        s.drain()
        what = f"words copied to offset {offset} of {nbytes} bytes, to which a kernel added 1"
        equal(what, found, noise(64, np.uint32, offset) + 1)
