"""The host's cores: how many may be used, and in `_native` the one team of threads on them."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path, PurePosixPath

from hetmem._errors import is_interrupt


def _quota(root: Path, membership: Path) -> float:
    """The tightest CPU quota of this process's control group and its parents, in CPUs."""
    quotas = [float("inf")]
    try:
        groups = [line.split(":", 2)[-1] for line in membership.read_text().splitlines()]
    except OSError as error:
        if is_interrupt(error):
            raise
        groups = []
    for group in {"/", *groups}:
        for folder in (PurePosixPath(group), *PurePosixPath(group).parents):
            inside = str(folder).lstrip("/")
            first = root / "cpu" / inside
            for files in (
                [root / inside / "cpu.max"],
                [first / "cpu.cfs_quota_us", first / "cpu.cfs_period_us"],
            ):
                try:
                    quota, period = map(int, " ".join(f.read_text() for f in files).split())
                except (OSError, ValueError) as error:  # absent, or "max"
                    if is_interrupt(error):
                        raise
                    continue
                if quota > 0 and period > 0:
                    quotas.append(quota / period)
    return min(quotas)


@cache
def usable_cpus() -> int:
    """How many threads can really run: the affinity mask, within the container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, _quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))))
