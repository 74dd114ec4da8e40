"""The process's own pages, for a driver to pin, and how many of them may be pinned."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from hetmem._errors import OutOfMemoryError, is_interrupt
from hetmem._units import size_text

_UNKNOWN_MEMORY = 8 << 30


def map_pages(nbytes: int) -> tuple[mmap.mmap, int]:
    """Private anonymous memory, and its address."""
    try:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, MemoryError, OverflowError) as error:
        if is_interrupt(error):
            raise
        raise OutOfMemoryError(f"the host cannot map {size_text(nbytes)}: {error}") from None
    prefer_huge_pages(pages)
    return pages, ctypes.addressof(ctypes.c_char.from_buffer(pages))


def prefer_huge_pages(pages: mmap.mmap) -> None:
    """As NumPy does. They take fewer faults, and are quicker to pin."""
    _advise(pages, "MADV_HUGEPAGE")


def keep_across_forks(pages: mmap.mmap) -> None:
    """A driver may have asked for the pages that it pins to be left out of a forked child."""
    _advise(pages, "MADV_DOFORK")


def _advise(pages: mmap.mmap, advice: str) -> None:
    try:
        if sys.platform == "linux":
            pages.madvise(getattr(mmap, advice))
    except (OSError, AttributeError) as error:
        if is_interrupt(error):
            raise


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:
        if is_interrupt(error):
            raise
        return ""


def group_limits(root: Path, membership: Path) -> Iterator[int]:
    """The memory limits of this process's control groups and their parents."""
    for group in {"/", *(line.split(":", 2)[-1] for line in _read(membership).splitlines())}:
        for folder in (PurePosixPath(group), *PurePosixPath(group).parents):
            inside = str(folder).lstrip("/")
            files = root / inside / "memory.max", root / "memory" / inside / "memory.limit_in_bytes"
            yield from (int(text) for text in map(_read, files) if text.isdigit())


def _system_limits() -> Iterator[int]:
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        if ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes)):
            yield kibibytes.value << 10
    else:
        import resource

        yield os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        yield resource.getrlimit(resource.RLIMIT_AS)[0]
        yield from group_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))


@cache
def default_pinned_limit() -> int:
    """A quarter of the memory that the process may use."""
    return min((limit for limit in _system_limits() if limit > 0), default=_UNKNOWN_MEMORY) // 4
