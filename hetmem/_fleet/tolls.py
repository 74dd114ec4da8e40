"""Where a launch's arrays are, and what it would cost to have its buffers elsewhere."""

from __future__ import annotations

from typing import Final

from hetmem._execute.engine import Engine
from hetmem._memory import regions, validity
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK
from hetmem._memory.storage import EXCLUSIVE
from hetmem._memory.tracker import READS, WRITES
from hetmem._memory.validity import HOST
from hetmem._placement.tuning import HABIT

PAGEABLE: Final = 0
PINNED: Final = 1
STAYS: Final = 2
"""A buffer or an allocation that stays where a launch leaves it."""
RETURNS: Final = 3
"""A buffer that the host takes back between launches."""

_LEAST_PINNED: Final = 1 << 16
_TRANSFER: Final = 2.5e-5
"""The host's own time for one transfer."""
_DOWNLOAD_RATE: Final = 1e10


def class_of(operand: Operand, mode: int, gpu: Engine | None) -> int:
    """`gpu` is the accelerator to which it matters whether host memory is pinned."""
    storage = operand.storage
    if storage is not None:
        returns = storage.history.next_streak(bool(mode & WRITES)) >= HABIT
        return RETURNS if returns or storage.live_views else STAYS
    if gpu is None or operand.nbytes < _LEAST_PINNED or operand.site is not None:
        return PAGEABLE
    borrowed = operand.borrowed and gpu.started  # asking would start the device
    return PAGEABLE if gpu.pool.pinned(operand.start, operand.stop, borrowed) is None else PINNED


def toll(operand: Operand, mode: int, engine: Engine) -> float:
    """The seconds to bring a buffer's bytes, and to take what is written back where they were."""
    storage = operand.storage
    if storage is None or storage.home is not None:
        return 0.0
    site, standing = storage.resident, operand.standing()
    if site is not None and standing and site.pool is engine.pool:
        return 0.0
    if site is not None and standing and not site.on_device and engine.unified:
        return 0.0
    if site is not None and standing == EXCLUSIVE:
        down, up = operand.nbytes * site.on_device, operand.nbytes * (not engine.unified)
    elif storage.mapped and operand.nbytes:
        down, up = _lacking(operand, engine)
    else:
        return 0.0
    seconds = _TRANSFER + down / _DOWNLOAD_RATE if down else 0.0
    if up:
        upload_rate: float = engine.profile.upload_rate
        copy_rate: float = engine.profile.host_copy_rate
        seconds += _TRANSFER + up / upload_rate + up / copy_rate
    return seconds * (2 if mode & READS and mode & WRITES else 1)


def _lacking(operand: Operand, engine: Engine) -> tuple[int, int]:
    """The bytes that would have to leave another device, and those to enter this one."""
    assert operand.storage is not None
    # Its hull, since where strides have met the exact answer can take long.
    region = operand.region if operand.dense else regions.hull(operand.region)
    with LOCK:
        for site in operand.storage.sites:
            if site.on_device and site.pool is engine.pool:
                region = validity.to_transfer(region, site)
        off_host = regions.size(validity.to_transfer(region, HOST))
        if engine.unified:
            return off_host, 0
        return off_host, regions.size(validity.to_transfer(region, None))
