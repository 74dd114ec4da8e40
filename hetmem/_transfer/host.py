"""Strided copies between host addresses, in parallel: by the C helper, or else by NumPy."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from hetmem._memory import process
from hetmem._memory.layout import Layout, Shape, as_ndarray

Steps = tuple[tuple[int, int, int], ...]

_LEAST_PART = 1 << 20
_helpers = process.Helpers("hetmem-copy", 15)


class Pattern(NamedTuple):
    """A copy in its simplest form: runs along (count, target step, source step) axes.

    The axes go from slowest to fastest in the leading end, whose steps are positive. The shifts
    lead from each end's first element to its first run.
    """

    run: int
    axes: Steps
    target_shift: int = 0
    source_shift: int = 0

    @property
    def nbytes(self) -> int:
        return self.run * prod(axis[0] for axis in self.axes)


@lru_cache(maxsize=4096)
def simplify(
    shape: Shape, itemsize: int, target: Shape, source: Shape, source_leads: bool = False
) -> Pattern:
    lead = 2 if source_leads else 1
    target_shift = source_shift = 0
    axes = []
    for axis in zip(shape, target, source, strict=True):
        count, target_step, source_step = axis
        if axis[lead] < 0:
            target_shift += (count - 1) * target_step
            source_shift += (count - 1) * source_step
            axis = (count, -target_step, -source_step)
        if count != 1:
            axes.append(axis)
    merged = [(itemsize, 1, 1)]
    for count, target_step, source_step in sorted(axes, key=lambda axis: axis[lead]):
        inner, inner_target, inner_source = merged[-1]
        if (target_step, source_step) == (inner * inner_target, inner * inner_source):
            merged[-1] = (inner * count, inner_target, inner_source)
        else:
            merged.append((count, target_step, source_step))
    return Pattern(merged[0][0], tuple(merged[:0:-1]), target_shift, source_shift)


def _quota(root: Path, membership: Path) -> float:
    """The tightest CPU quota of this process's control group and its parents, in CPUs."""
    quotas = [float("inf")]
    try:
        groups = [line.split(":", 2)[-1] for line in membership.read_text().splitlines()]
    except OSError:
        groups = []
    for group in {"/", *groups}:
        for folder in (Path(group), *Path(group).parents):
            inside = str(folder).lstrip("/")
            first = root / "cpu" / inside
            for files in (
                [root / inside / "cpu.max"],
                [first / "cpu.cfs_quota_us", first / "cpu.cfs_period_us"],
            ):
                try:
                    quota, period = map(int, " ".join(f.read_text() for f in files).split())
                except (OSError, ValueError):  # absent, or "max"
                    continue
                if quota > 0 and period > 0:
                    quotas.append(quota / period)
    return min(quotas)


@cache
def usable_cpus() -> int:
    """How many threads can really run: the affinity mask, within the container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, _quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))))


def most_threads() -> int:
    """A large team leaves one CPU to the driver's own threads."""
    cpus = usable_cpus()
    return min(cpus - 1 if cpus > 4 else cpus, 32)


def _copy_with_numpy(
    target: int, source: int, run: int, axes: Steps, threads: int, _bypass: bool, _spin: int, /
) -> None:
    unit = min(run & -run, 8)
    shape, target_steps, source_steps = zip(*axes, (run // unit, unit, unit), strict=True)
    dtype = np.dtype(f"u{unit}")
    into = as_ndarray(Layout(target, shape, target_steps, dtype))
    out_of = as_ndarray(Layout(source, shape, source_steps, dtype))
    parts = 1 if process.exiting else max(1, min(threads, into.nbytes // _LEAST_PART, shape[0]))
    finished: SimpleQueue[None] = SimpleQueue()

    def copier(part: int) -> Callable[[], None]:
        rows = slice(shape[0] * part // parts, shape[0] * (part + 1) // parts)

        def copy_part() -> None:
            try:
                into[rows] = out_of[rows]
            finally:
                finished.put(None)

        return copy_part

    for part in range(1, parts):
        _helpers.submit(copier(part))
    interrupt = None
    try:
        copier(0)()
    except KeyboardInterrupt as error:
        interrupt = error
    while parts:  # nothing here owns the memory, so no part may outlive the call
        try:
            finished.get()
            parts -= 1
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


def _address_with_numpy(array: Any, /) -> int:
    return int(array.__array_interface__["data"][0])


def _addresses_with_numpy(
    arrays: Sequence[Any], writes: dict[int, bool], /
) -> dict[int, int] | None:
    """The address of the array at each position, or None if one that is written is read-only."""
    if any(written and not arrays[at].flags.writeable for at, written in writes.items()):
        return None
    return {at: _address_with_numpy(arrays[at]) for at in writes}


try:
    from hetmem._transfer import _hostcopy

    address, addresses_of = _hostcopy.address, _hostcopy.addresses_of
    copy, COMPILED = _hostcopy.copy, True
except ImportError:
    address, addresses_of = _address_with_numpy, _addresses_with_numpy
    copy, COMPILED = _copy_with_numpy, False


def layout_of(array: np.ndarray[Any, Any]) -> Layout:
    return Layout(address(array), array.shape, array.strides, array.dtype)


class Copier:
    """The host copy, as tuned for one accelerator."""

    def __init__(self, spins: bool) -> None:
        self.threads = most_threads()
        # Between chunks, waking a thread costs more than its copy. But a spinning thread would
        # take a core from a device that runs on the CPU.
        self.spin = 1000 if spins else 0
        self.bypass_from = max(self.threads, 4) << 18
        """The size from which a copy into the user's memory would crowd the team's caches."""

    def run(self, target: int, source: int, pattern: Pattern, bypass_cache: bool = False) -> None:
        run, axes, target_shift, source_shift = pattern
        target, source = target + target_shift, source + source_shift
        copy(target, source, run, axes, self.threads, bypass_cache, self.spin)
