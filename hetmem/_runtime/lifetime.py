"""The end of a storage: closing, collection, and the program's exit."""

from __future__ import annotations

import _thread
import atexit
import sys
import time
import warnings
from contextlib import suppress
from types import FrameType

from hetmem._errors import AccessError, HetmemError
from hetmem._memory import ordering, process
from hetmem._memory.ordering import Access
from hetmem._memory.process import LOCK
from hetmem._memory.tasks import Task
from hetmem._runtime import chains, residency
from hetmem._runtime import storage as storages
from hetmem._runtime.engine import engines
from hetmem._runtime.job import Job, issuers
from hetmem._runtime.operands import Operand
from hetmem._runtime.storage import Storage

_OURS = (
    "hetmem._runtime",
    "hetmem._memory",
    "hetmem._transfer",
    "hetmem._kernel",
    "hetmem.backend",
)


def write_back_job(operand: Operand, blocking: bool) -> Job:
    """A job that also waits for queued readers, since the user may change the array next."""
    job = Job(blocking=blocking)
    job.use(operand, reads=True, writes=False, drains=True)
    job.reads_spoilt = True
    return job


def write_back(job: Job) -> None:
    """Fetch all but the output of failed work, whose error the job then carries."""
    job.wait_for_all()
    residency.untangle(job)
    for operand in job.uses:
        with LOCK:
            sound = ordering.unspoilt(operand.region, job.task)
        residency.download(job, sound, "write-back")
        if operand.storage is not None:
            operand.storage.note_host_access(operand.layout, writes=False)


def close(storage: Storage) -> None:
    if storage.closed or process.forked:
        return
    if not storage.exposed:
        _release_in_turn(storage)
        return
    job = write_back_job(Operand(storage.layout, storage.region, True, None, storage), True)
    saved = False

    def shut() -> None:
        storage.closed = True

    def body(job: Job) -> None:
        nonlocal saved
        write_back(job)
        saved = True

    job.on_entry = shut
    try:
        job.run(body)
    except AccessError:
        if job.entered or not storage.closed:  # else another thread has closed it
            raise
    finally:
        if saved:
            storage.release()
        elif job.entered:
            storage.closed = False  # the data is still on the device, so let the user try again


def _release_in_turn(storage: Storage) -> None:
    """With nothing to write back there is no need to wait: commands hold what they use."""
    task, access = Task(), Access(storage.region, reads=False, writes=True)
    with LOCK:
        storage.closed = True
        chains.settle()
        ordering.look_up(access)
        task.follow(access.before)
        if task.blockers:
            task.on_ready = storage.release
            return
    storage.release()


class Lease:
    """Held by every view of a storage and by nothing else, so that it dies with the last."""

    __slots__ = ("storage",)

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def __del__(self, finalizing=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if finalizing() or self.storage.closed or process.forked or process.exiting:
            return
        if _interrupts_hetmem(sys._getframe().f_back):
            _thread.start_new_thread(_collect, (self.storage,))
        else:
            _collect(self.storage)


def _interrupts_hetmem(frame: FrameType | None) -> bool:
    """Whether the collector ran in the midst of work that closing would wait for or upset."""
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_OURS):
            return True
        frame = frame.f_back
    return False


def _collect(storage: Storage, patient: bool = False) -> None:
    try:
        close(storage)
    except HetmemError as error:
        warnings.warn(f"a buffer was not written back: {error}", RuntimeWarning, stacklevel=3)
        if isinstance(error, AccessError) and not storage.closed and not patient:
            _thread.start_new_thread(_collect, (storage, True))  # it can once the accessor closes
        else:
            _release_in_turn(storage)


def _at_exit() -> None:
    """Write back, and let queued work end: drivers crash if they are unloaded under it."""
    if process.forked:
        return
    process.exiting = True
    for storage in list(storages.live):
        if storage.exposed:
            with suppress(HetmemError):
                close(storage)
    while issuers.busy:
        time.sleep(0.001)
    for engine in list(engines):
        engine.lanes.drain()
        engine.pool.collect()


def run_at_exit() -> None:
    """Handlers run last first, so register again after each driver has registered its own."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
