"""Rules for a device's description, its blocks of memory, and copies between them."""

from __future__ import annotations

import itertools
import mmap
from pathlib import Path
from typing import Any, get_args

import numpy as np

from hetmem.backend import Location, MemoryKind, OutOfMemoryError, Span
from hetmem.backend._records import DeviceType
from hetmem.testing._rule import equal, expect, needs, raises, rule, same
from hetmem.testing._subject import Subject, noise

_STATM = Path("/proc/self/statm")


@rule("info.complete")
def info_complete(s: Subject) -> None:
    """`Device.info` names the device and its driver, and gives limits that make sense."""
    info, limits = s.info, s.info.limits
    expect(info.name and info.driver, "name and driver", "text", (info.name, info.driver))
    expect(info.type in get_args(DeviceType), "type", get_args(DeviceType), info.type)
    known = "device" in info.kinds and info.kinds <= set(get_args(MemoryKind))
    expect(known, "kinds", "device, and any of pinned, host and shared", set(info.kinds))
    for name, figure in vars(limits).items():
        least = 0 if name == "constant_memory" else 1
        expect(type(figure) is int and figure >= least, name, f"an int from {least}", repr(figure))
    fits = limits.max_allocation <= limits.memory
    expect(fits, "max_allocation", f"at most {limits.memory}", limits.max_allocation)
    expect(info.alignment.bit_count() == 1, "alignment", "a power of two", info.alignment)
    for name, triple in (("max_groups", info.max_groups), ("max_group", info.max_group)):
        sound = triple is None or (len(triple) == 3 and min(triple) > 0)
        expect(sound, name, "three positive numbers", triple)


@rule("allocate.block")
def allocate_block(s: Subject) -> None:
    """`allocate` gives each kind that it claims: large enough, and with an address aligned to
    64 bytes unless it is `device` memory, which has none."""
    for kind, nbytes, combined in itertools.product(sorted(s.info.kinds), (1, 5000), (False, True)):
        block = s.allocate(nbytes, kind, combined)
        what = f"allocate({nbytes}, {kind!r}, {combined})"
        expect(block.nbytes >= nbytes, f"the size of {what}", f"{nbytes} or more", block.nbytes)
        if kind == "device":
            same(f"the address of {what}", block.address, None)
        else:
            aligned = block.address and block.address % 64 == 0
            expect(aligned, f"the address of {what}", "a multiple of 64", block.address)


@rule("allocate.too-large")
def allocate_too_large(s: Subject) -> None:
    """`allocate` raises `OutOfMemoryError` for more than there is, and still works afterwards."""
    with raises("allocate(2**55, 'device')", OutOfMemoryError):
        s.allocate(1 << 55)
    s.allocate(64)


@rule("copy.length")
def copy_length(s: Subject) -> None:
    """`copy` moves just the bytes that it is asked for, to a block and from it."""
    for kind, nbytes in itertools.product(sorted(s.info.kinds), (1, 7, 4096, (1 << 20) + 3)):
        before, data = noise(nbytes + 64), noise(nbytes + 64, seed=nbytes)
        block = s.put(before, kind)
        s.stream.copy(s.address(data), Span(block), nbytes)
        back = np.zeros(nbytes + 64, np.uint8)
        s.stream.copy(Span(block), s.address(back), nbytes)
        s.drain()
        what = f"a copy of {nbytes} bytes"
        equal(f"{what} to {kind} memory and back", back[:nbytes], data[:nbytes])
        equal(f"the host bytes after {what} from {kind} memory", back[nbytes:], 0)
        after = s.get(block, nbytes + 64)[nbytes:]
        equal(f"the {kind} bytes after {what} to them", after, before[nbytes:])


@rule("copy.offset")
def copy_offset(s: Subject) -> None:
    """`copy` starts at a span's offset and at a host address, however they are aligned."""
    for kind, offset in itertools.product(sorted(s.info.kinds), (1, 68, 4097)):
        model, data = noise(8192), noise(1003, seed=1)[3:]
        block = s.put(model.copy(), kind)
        back = np.zeros(1001, np.uint8)[1:]
        s.stream.copy(Span(block, offset), s.address(back), 1000)
        s.drain()
        equal(f"a copy from offset {offset} of {kind} memory", back, model[offset:][:1000])
        s.stream.copy(s.address(data), Span(block, offset), 1000)
        model[offset:][:1000] = data
        equal(f"{kind} memory after a copy to offset {offset}", s.get(block, 8192), model)


@rule("copy.between-blocks")
def copy_between_blocks(s: Subject) -> None:
    """`copy` works from any kind of block to any other, and between two parts of one block."""
    for first, second in itertools.product(sorted(s.info.kinds), repeat=2):
        data, model = noise(4096), noise(4096, seed=1)
        source, target = s.put(data, first), s.put(model.copy(), second)
        s.stream.copy(Span(source, 5), Span(target, 130), 1000)
        model[130:1130] = data[5:1005]
        equal(f"a copy from {first} to {second} memory", s.get(target, 4096), model)
        s.stream.copy(Span(target, 130), Span(target, 2001), 1000)
        model[2001:3001] = model[130:1130]
        equal(f"a copy within {second} memory", s.get(target, 4096), model)


@rule("copy.rectangle")
def copy_rectangle(s: Subject) -> None:
    """With `copies_rectangles`, `copy_rectangle` steps each end by its own pitch, and leaves the
    bytes between the rows alone."""
    needs(s.info.copies_rectangles, "the device does not copy rectangles")
    size = 8192
    places: list[MemoryKind | None] = [None, *sorted(s.info.kinds)]

    def end(data: Any, kind: MemoryKind | None, offset: int) -> Location:
        return s.address(data) + offset if kind is None else Span(s.put(data, kind), offset)

    for first, second in itertools.product(places, repeat=2):
        if first is None and second is None:
            continue
        for width, rows, source_pitch, target_pitch in ((13, 7, 40, 29), (4, 99, 4, 64)):
            data, result = noise(size), noise(size, seed=1)
            model = result.copy()
            # The last row ends with the block, so a driver that wants whole pitches is caught.
            at = size - (rows - 1) * target_pitch - width
            source, target = end(data, first, 37), end(result, second, at)
            s.stream.copy_rectangle(source, source_pitch, target, target_pitch, width, rows)
            s.drain()
            for row in range(rows):
                model[at + row * target_pitch :][:width] = data[37 + row * source_pitch :][:width]
            equal(
                f"{rows} rows of {width} bytes, from {first or 'ordinary'} memory of pitch "
                f"{source_pitch} to {second or 'ordinary'} memory of pitch {target_pitch}",
                s.get(target.memory, size) if isinstance(target, Span) else result,
                model,
            )


@rule("allocate.distinct")
def allocate_distinct(s: Subject) -> None:
    """Blocks that are alive together share no byte, and freeing one leaves the others alone."""
    for kind in sorted(s.info.kinds):
        blocks = []
        for seed in range(6):
            spare = s.device.allocate(1000, kind, False)
            blocks.append(s.put(noise(1000, seed=seed), kind))
            s.device.free(spare)
        for seed, block in enumerate(blocks):
            equal(f"{kind} block {seed} of 6", s.get(block, 1000), noise(1000, seed=seed))


@rule("allocate.address")
def allocate_address(s: Subject) -> None:
    """The CPU and copies see the same bytes at a block's address, with no further call."""
    needs(s.info.kinds - {"device"}, "the device has only device memory")
    for kind in sorted(s.info.kinds - {"device"}):
        block = s.put(noise(4096), kind)
        equal(f"{kind} memory at its address, after a copy", s.view(block)[:4096], noise(4096))
        s.view(block)[:4096] = fresh = noise(4096, seed=1)
        equal(f"a copy from {kind} memory that the CPU wrote", s.get(block, 4096), fresh)


@rule("allocate.write-combined")
def allocate_write_combined(s: Subject) -> None:
    """In a `write_combined` block, copies and kernels see what the CPU has written."""
    needs(s.info.kinds - {"device"}, "the device has only device memory")
    for kind in sorted(s.info.kinds - {"device"}):
        block, data = s.allocate(4096, kind, True), noise(1024, np.uint32)
        s.view(block)[:4096] = data.view(np.uint8)
        equal(f"a copy from write-combined {kind} memory", s.get(block, 1024, np.uint32), data)
        if kind != "pinned":
            s.stream.launch(s.add(Span(block), Span(result := s.allocate(4096)), 1, 1024))
            equal(f"write-combined {kind} memory plus 1", s.get(result, 1024, np.uint32), data + 1)


def _resident() -> int:
    return int(_STATM.read_text().split()[1]) * mmap.PAGESIZE


@rule("free.releases")
def free_releases(s: Subject) -> None:
    """`free` gives the memory back, even while its `Memory` and a binding of it live on."""
    limits, data = s.info.limits, np.ones(min(8 << 20, s.info.limits.max_allocation), np.uint8)
    records: list[object] = []

    def cycle(nbytes: int, kind: MemoryKind) -> None:
        records.append(block := s.device.allocate(nbytes, kind, False))
        # Drivers and systems commit memory only when it is used.
        s.stream.copy(s.address(data), Span(block), min(nbytes, data.size))
        if kind != "pinned":
            records.append(bound := s.add(Span(block), Span(block), 1))
            s.stream.launch(bound)
        s.drain()
        s.device.free(block)

    if s.info.type == "discrete_gpu":
        # Its memory is not in this process's figures, so more than all of it is asked for, in turn.
        nbytes = min(limits.max_allocation, limits.memory // 16)
        for _ in range(min(limits.memory // nbytes + 2, 256)):
            cycle(nbytes, "device")
    needs(_STATM.exists(), "this system does not say how much memory a process holds")
    for kind in sorted(s.info.kinds):
        cycle(data.size, kind)
        # An allocator may grow for a while before it reuses, but a leak grows in every window.
        for _ in range(4):
            before = _resident()
            for _ in range(6):
                cycle(data.size, kind)
            if (grown := _resident() - before) < 3 * data.size:
                break
        what = f"the process's growth over 6 {kind} blocks of {data.size} bytes, each freed"
        expect(grown < 3 * data.size, what, "about 0 bytes", f"{grown} bytes")
