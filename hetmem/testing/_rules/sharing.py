"""Rules for zero-copy: what a device says that kernels use in place, they really do."""

from __future__ import annotations

import mmap
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from hetmem._execute.engine import ADDRESS_SPACE
from hetmem.backend import Memory, Span, UnsupportedError
from hetmem.testing._probe_kernels import PAGE_WORDS
from hetmem.testing._rule import NotApplicable, Violation, equal, expect, needs, raises, rule, same
from hetmem.testing._subject import Subject, noise, values

_NO_SHARING = "the device does not share host memory"
_MOST_WATCHERS = 4096


def _aligned_part(s: Subject, block: Memory, data: Any) -> tuple[Span, Any]:
    """The words of `data` from the first place where a kernel argument may start."""
    start, step = s.address(data), max(s.info.alignment, 4)
    at = block.address
    covers = at is not None and at <= start and start + data.nbytes <= at + block.nbytes
    wanted = f"a range that covers {data.nbytes} bytes at {start}"
    expect(covers, "the block's address and size", wanted, f"{block.nbytes} bytes at {at}")
    offset = start - (at or 0)
    skipped = -offset % step
    return Span(block, offset + skipped), data[skipped:].view(np.uint32)


def _check_both_ways(s: Subject, what: str, span: Span, words: Any) -> None:
    # A driver that keeps a copy may fill it at first use, and only a second round shows that.
    for seed in (1, 2):
        words[:] = data = noise(words.size, np.uint32, seed)
        s.stream.launch(s.add(span, span, 5, words.size))
        s.drain()
        equal(f"{what}, which the CPU wrote and a kernel added 5 to", words, data + 5)


def _check_live(s: Subject, what: str, span: Span, words: Any) -> None:
    """A copy made for each launch gives right results, but is blind while the kernel runs."""
    rounds, items, result = s.slow, 1, s.allocate(8 * _MOST_WATCHERS)

    def run() -> Any:
        arguments = (span, Span(result), values(0, rounds))
        s.stream.launch(s.program("watch").bind((items, 1, 1), (1, 1, 1), arguments))
        return s.get(result, 2 * items, np.uint32)

    s.program("watch")
    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            count = words[0] = words[PAGE_WORDS] = 0
            running = pool.submit(run)
            while not running.done():
                count = words[0] = words[PAGE_WORDS] = count + 1
                time.sleep(0.001)
            early, late = int(running.result()[0::2].min()), int(running.result()[1::2].max())
            if late - early >= 3:
                return
            if count < 20:  # Some drivers cut a long loop short, so only more items take longer.
                items = min(8 * items, _MOST_WATCHERS)
    raise Violation(
        f"a count that the CPU kept in {what}, as read at the start and end of a slow kernel",
        f"a rise of about {count}",
        f"{early}, then {late}: the kernel read a copy",
    )


@rule("zero-copy.allocated")
def allocated_in_place(s: Subject) -> None:
    """Kernels use `host` and `shared` blocks in place, with no copy hidden in the driver."""
    needs(s.info.kinds & {"host", "shared"}, "the device has no host or shared memory")
    for kind in sorted(s.info.kinds & {"host", "shared"}):
        block = s.allocate(8 * PAGE_WORDS, kind)
        words = s.view(block)[: 8 * PAGE_WORDS].view(np.uint32)
        _check_both_ways(s, f"{kind} memory", Span(block), words)
        # A GPU's driver may move shared pages, and bar the CPU from them while a kernel runs.
        if kind == "host" or s.info.type == "cpu":
            _check_live(s, f"{kind} memory", Span(block), words)


@rule("zero-copy.shared")
def shared_in_place(s: Subject) -> None:
    """With `shares_host_memory`, kernels use the pages given to `share` in place, with no copy
    hidden in the driver. Without it, `share` raises `UnsupportedError`."""
    if not s.info.shares_host_memory:
        with raises("share() on a device that does not claim it", UnsupportedError):
            s.share(s.pages(1))
        return
    for writable in (True, False):
        data = s.pages(3)
        try:
            span, words = _aligned_part(s, s.share(data, writable), data)
        except UnsupportedError as error:
            if writable:
                raise Violation("share() of whole, writable pages", "a block", error) from None
            continue
        if writable:
            _check_both_ways(s, "shared pages", span, words)
        _check_live(s, f"pages shared with writable={writable}", span, words)


@rule("zero-copy.ragged")
def ragged_in_place(s: Subject) -> None:
    """A range that is not whole pages is used in place or refused. It is never copied."""
    needs(s.info.shares_host_memory, _NO_SHARING)
    pages = s.pages(4)
    data = pages[20 : 3 * mmap.PAGESIZE + 8]
    try:
        block = s.share(data)
    except UnsupportedError as error:
        raise NotApplicable(f"the device refuses it: {error}") from None
    span, words = _aligned_part(s, block, data)
    _check_both_ways(s, "a range that starts 20 bytes into a page", span, words)
    _check_live(s, "a range that starts 20 bytes into a page", span, words)
    equal("the bytes around the range", [*pages[:20], *pages[20 + data.size :]], 0)


@rule("share.everything")
def everything_in_place(s: Subject) -> None:
    """With `shares_all_memory`, one block for the whole address space reaches any host memory."""
    needs(s.info.shares_all_memory, "the device does not share all memory at once")
    block = s.device.share(*ADDRESS_SPACE, True)
    for data in (s.pages(3), np.zeros(4096, np.uint8)):
        span, words = _aligned_part(s, block, data)
        _check_both_ways(s, "memory that was mapped after it was shared", span, words)


@rule("share.overlap")
def share_overlap(s: Subject) -> None:
    """Shared ranges may repeat and overlap, and freeing one leaves the others, and the host's
    memory, as they were. A range that runs out of a shared one may be refused."""
    needs(s.info.shares_host_memory, _NO_SHARING)
    page, pages = mmap.PAGESIZE, s.pages(4)
    first = s.device.share(s.address(pages), 2 * page, True)
    parts = [(s.share(data), data) for data in (pages[: 2 * page], pages[page : 2 * page])]
    with suppress(UnsupportedError):
        parts.append((s.share(data := pages[page : 3 * page]), data))
    with suppress(UnsupportedError):
        for data in (pages[3 * page :][: page // 2], pages[3 * page + page // 2 :]):
            parts.append((s.share(data), data))
    pages[:] = 9
    s.device.free(first)
    equal("host memory after a share of it was freed", pages, 9)
    for number, (block, data) in enumerate(parts):
        _check_both_ways(s, f"overlapping range {number}", *_aligned_part(s, block, data))


@rule("share.read-only")
def share_read_only(s: Subject) -> None:
    """Pages that the process may not write can be copied from, and are read in place or
    refused."""
    data = noise(mmap.PAGESIZE // 4, np.uint32)
    with tempfile.TemporaryFile() as file:
        file.write(data.tobytes())
        file.flush()
        pages = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    result = s.put(pages)
    equal("a copy of read-only pages", s.get(result, data.size, np.uint32), data)
    try:
        span, _ = _aligned_part(s, s.share(pages, writable=False), pages)
    except UnsupportedError:
        return
    s.stream.launch(s.add(span, Span(result), 1, data.size))
    equal("read-only pages plus 1", s.get(result, data.size, np.uint32), data + 1)


def _pinned(s: Subject, nbytes: int) -> Memory:
    """The device's own `host` memory, which stands in for what another library would pin."""
    needs("host" in s.info.kinds, "the device has no host memory")
    block = s.allocate(nbytes, "host")
    found = s.device.find_pinned(block.address or 0, nbytes)
    needs(found, "the device does not look for pinned memory")
    return block


@rule("find-pinned.ordinary")
def ordinary_is_not_pinned(s: Subject) -> None:
    """`find_pinned` gives None for ordinary memory, even while `share` has it registered."""
    pages = s.pages(32)

    def check(when: str) -> None:
        for data in (pages, pages[mmap.PAGESIZE + 64 :][:4096]):
            found = s.device.find_pinned(s.address(data), data.nbytes)
            same(f"find_pinned() of ordinary pages {when}", found, None)

    check("that were never shared")
    if s.info.shares_host_memory:
        block = s.device.share(s.address(pages), pages.nbytes, True)
        check("while they are shared")
        s.device.free(block)
        check("that were shared")


@rule("find-pinned.in-place")
def pinned_in_place(s: Subject) -> None:
    """What `find_pinned` gives starts at the address, and kernels and copies use it in place."""
    whole = s.view(_pinned(s, 16 * PAGE_WORDS))[: 16 * PAGE_WORDS]
    for data in (whole, whole[4 * PAGE_WORDS + 64 : -64]):
        address = s.address(data)
        block = s.device.find_pinned(address, data.nbytes)
        if block is None:
            raise Violation("find_pinned() of a part of what it found", "a block", None)
        same("the address of the block that was found", block.address, address)
        span, words = _aligned_part(s, block, data)
        _check_both_ways(s, "pinned memory that was found", span, words)
        equal("a copy of pinned memory that was found", s.get(block, data.size), data)
    _check_live(s, "pinned memory that was found", span, words)


@rule("find-pinned.whole-range")
def pinned_throughout(s: Subject) -> None:
    """`find_pinned` gives None for a range of which only a part is pinned."""
    address, far = _pinned(s, 4096).address or 0, 1 << 40
    same("a range that runs out of pinned memory", s.device.find_pinned(address, far), None)
    same("a range that runs into pinned memory", s.device.find_pinned(64, address + 64), None)
