"""The start and the end of a storage: making it, closing it, its collection, and the exit."""

from __future__ import annotations

import atexit
import mmap
import os
import signal
import sys
import warnings
import weakref
from _thread import start_new_thread
from functools import partial
from time import perf_counter
from typing import Any, Final

import numpy as np

from hetmem import _threads
from hetmem._errors import AccessError, HetmemError, OutOfMemoryError, is_interrupt
from hetmem._execute import checking, executor, host, residency
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, PATIENCE, HostOperation, Operation, submit
from hetmem._locks import gate, is_held
from hetmem._memory import ordering, process, tasks, tracker
from hetmem._memory.operand import Operand, whole_of
from hetmem._memory.pages import prefer_huge_pages
from hetmem._memory.process import LOCK, STATE
from hetmem._memory.storage import Residence, Storage
from hetmem._memory.tracker import DRAINS, READS
from hetmem._threads import THREAD
from hetmem._units import size_text

_NO_RESERVE: Final = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_BYTE: Final[Any] = np.dtype(np.uint8)
_empty: Final[Any] = np.empty
_address: Final[Any] = host.address

engines: Final[list[Engine]] = []


def reserve(nbytes: int) -> tuple[object, int]:
    """Page-aligned host memory whose pages appear when first touched: its owner and address."""
    try:
        if nbytes < 1 << 24 or sys.platform == "win32":
            array = _empty(nbytes + 4096 + 64, _BYTE)
            address: int = _address(array)
            return array, -(-address // 4096) * 4096
        pages = mmap.mmap(-1, nbytes + 64, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, MemoryError, OverflowError, ValueError) as error:
        if is_interrupt(error):
            raise
        raise OutOfMemoryError(f"the host cannot map {size_text(nbytes)}: {error}") from None
    prefer_huge_pages(pages)
    return pages, _address(pages)


def new_storage(shape: Any, dtype: Any, residence: Residence, pages: Any = None) -> Storage:
    """One with no contents, in C order. `pages` is the owner and address of its host memory."""
    step: int = dtype.itemsize
    strides: list[int] = []
    for length in reversed(shape):
        strides.append(step)
        step *= length or 1
    nbytes = 0 if 0 in shape else step
    owner, address = pages or reserve(nbytes)
    strides.reverse()
    return Storage(address, shape, tuple(strides), dtype, nbytes, owner, residence)


def new_output(engine: Engine, shape: Any, dtype: Any) -> Storage:
    """One that is to be written whole, on the device or else on the host.

    Its pages are only reserved. If the host could not back them, writing would get the process
    killed, so NumPy is asked first whether the system allows that much.
    """
    storage = new_storage(shape, dtype, "follows")
    if storage.nbytes > engine.pool.limit:
        try:
            _empty(storage.nbytes, _BYTE)
        except MemoryError:
            raise OutOfMemoryError(
                f"a result of shape {shape} and dtype {dtype} would take "
                f"{size_text(storage.nbytes)}, which fits neither {engine.id} nor the host. Check "
                "the arguments' shapes, or pass a memory map as the output."
            ) from None
    return storage


def wrap(array: Any) -> Storage:
    layout = (_address(array), array.shape, array.strides, array.dtype)
    storage = Storage(*layout, array.nbytes, array, "follows")
    storage.measure()
    storage.wraps = storage.exposed = True
    storage.writable = array.flags.writeable
    return storage


def open_storage(storage: Storage, lease: object) -> Operand:
    """Start a storage's life. It is closed when `lease`, which all its views hold, is collected."""
    process.check()
    storage.watcher = weakref.ref(lease, partial(collected, storage))
    with LOCK:
        tracker.live[storage] = None
        if CHECKED or storage.wraps or storage.residence in ("in_place", "mirrored"):
            tracker.add_storage(storage)
    if CHECKED:
        checking.watch(storage)
    return whole_of(storage)


def start_as(storage: Storage, element: bytes) -> None:
    """Give a new storage its contents. They are written out only where they are first needed."""
    with LOCK:
        tracker.start_as(storage, element)
        tracker.add_storage(storage)
    if CHECKED:
        checking.mark(storage.region, True)


def write_back(job: Operation) -> None:
    """Fetch all but the output of failed work, whose error the job then carries."""
    operand = job.operands[0]
    job.wait_for_all()
    residency.untangle(job)
    if residency.has_contents(operand):
        with LOCK:
            sound = ordering.unspoilt(operand.region, job)
        residency.download(job, sound, "write-back")
    residency.note_host_access(operand, False)


def write_back_job(operand: Operand, body: Any) -> Operation:
    """It also waits for queued readers, since the user may change the array next."""
    job = HostOperation([operand], [READS | DRAINS], body)
    job.reads_spoilt = True
    return job


def close(storage: Storage | None) -> None:
    if storage is None or STATE.forked:
        return
    with gate():
        pools = [site.pool for site in storage.sites if not site.on_device]
        owners = [storage.owner]  # to drop another library's memory under `LOCK` could block all
        try:
            while storage.exposed and not storage.closed:
                _write_back_and_close(storage)
            with LOCK:
                tracker.close(storage)
        except BaseException as error:
            if storage.exposed and is_interrupt(error) and not STATE.exiting:
                # Left open, it would write back whenever it was collected, over newer data.
                start_new_thread(_collect, (storage, True))
                deadline = perf_counter() + (0.0 if is_second_interrupt(error) else PATIENCE)
                pools = []  # a driver may not let go of memory until its kernels have ended
                process.wait_until(lambda: storage.closed or perf_counter() > deadline)
            raise
        finally:
            for pool in pools:
                pool.collect()
            owners.clear()


def close_all(storages: list[Storage]) -> None:
    for storage in storages:
        close(storage)


def _write_back_and_close(storage: Storage) -> None:
    def body(job: Operation) -> None:
        write_back(job)
        with LOCK:
            tracker.record_all()
            # Work that another thread has queued meanwhile is written back by another round.
            if not job.dependents:
                tracker.close(storage)

    try:
        submit(write_back_job(whole_of(storage), body))
    except AccessError:
        if not storage.closed:  # else another thread has closed it
            raise


def collected(storage: Storage, _: object) -> None:
    if sys.is_finalizing() or STATE.forked or STATE.exiting:
        return
    try:
        # The collector may run in the midst of work that closing would wait for, or upset.
        if not (is_held(gate()) or is_held(LOCK) or THREAD.serves):
            _collect(storage, False)
            return
    except BaseException:
        start_new_thread(_collect, (storage, True))
        raise
    start_new_thread(_collect, (storage, True))


def _collect(storage: Storage, patient: bool) -> None:
    try:
        close(storage)
    except HetmemError as error:
        warnings.warn(f"a buffer was not written back: {error}", RuntimeWarning, stacklevel=3)
        if isinstance(error, AccessError) and not storage.closed and not patient:
            start_new_thread(_collect, (storage, True))  # it can be once the accessor closes
        else:
            with LOCK:
                tracker.close(storage)


def is_second_interrupt(error: BaseException | None) -> bool:
    """Whether Ctrl-C came while the program was cleaning up after Ctrl-C."""
    context = None if error is None else error.__context__
    return isinstance(error, KeyboardInterrupt) and isinstance(context, KeyboardInterrupt)


def _at_exit() -> None:
    """Write back, and let all work end: drivers crash if they are unloaded under it."""
    if STATE.forked:
        return
    THREAD.serves = STATE.exiting = True
    try:
        if is_second_interrupt(getattr(sys, "last_value", None)):
            raise KeyboardInterrupt
        _threads.wait_for_other_threads()
        for storage in list(tracker.live):
            try:  # noqa: SIM105 - this is quicker
                close(storage)
            except HetmemError:
                pass
        process.wait_until(lambda: not executor.stranded and not tasks.issuers.unfinished)
        for engine in engines:
            engine.timelines.drain()
            engine.pool.collect()
        _threads.wait_for_other_threads()
    except KeyboardInterrupt:
        # A kernel may never end, and no driver can be unloaded until it does.
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        finally:
            os._exit(130)


def run_at_exit() -> None:
    """Handlers run last first, so register again after each driver has registered its own."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
