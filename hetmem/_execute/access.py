"""Uses of a storage by the host, or by another library: brief ones, and those that stay open."""

from __future__ import annotations

import weakref
from _thread import start_new_thread
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from hetmem._errors import AccessError, HetmemError, UnsupportedError
from hetmem._execute import checking, executor, lifetime, residency
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, HostOperation, Operation, submit
from hetmem._locks import gate
from hetmem._memory import tracker
from hetmem._memory.layout import Anchor, as_ndarray
from hetmem._memory.operand import Operand, whole_of
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK, STATE, call_driver
from hetmem._memory.storage import Replica, Storage
from hetmem._memory.tasks import Task, current_holder
from hetmem._memory.tracker import DRAINS, READS, WRITES
from hetmem._options import Mode, Placement
from hetmem._plan.patterns import End
from hetmem.backend import DeviceArray, Span

_MODES = {
    "read": READS,
    "discard_write": WRITES,
    "write": READS | WRITES,
    "read_write": READS | WRITES,
}


def _storage(operand: Operand) -> Storage:
    assert operand.storage is not None
    return operand.storage


def _run(job: Operation) -> Task:
    with gate():
        submit(job)
    return job


def _take(job: Operation, mode: Mode) -> np.ndarray[Any, Any]:
    """Make the host's copy of a job's operand ready for a use, and give it."""
    operand, writes = job.operands[0], mode != "read"
    job.wait_for_all()
    with LOCK:
        tracker.add_storage(_storage(operand))
    residency.untangle(job)
    if mode != "discard_write":
        residency.fetch(job, operand, "the host uses it")
    if writes and operand.nbytes:
        job.wrote = mode == "discard_write"
        residency.note_write(operand, None)
    residency.note_host_access(operand, writes)
    return as_ndarray(operand.layout, _storage(operand).owner, writes)


def use(operand: Operand, mode: Mode, action: Callable[[Any], Any]) -> Any:
    """Call `action` with the ndarray of a view, in its turn."""
    results = []

    def body(job: Operation) -> None:
        array = _take(job, mode)
        job.wrote = mode != "read"
        results.append(action(array))

    _run(HostOperation([operand], [_MODES[mode]], body))
    return results[0]


def make_current(operand: Operand) -> None:
    """Bring home a live buffer's newer copy of a plain array that is about to be read."""
    try:
        if residency.has_contents(operand):
            _run(
                HostOperation(
                    [operand],
                    [READS],
                    lambda job: residency.fetch(job, operand, "the host reads it"),
                )
            )
    except AccessError:
        if not tracker.holders:  # otherwise it is the array of the caller's own open accessor
            raise


def synchronize(operand: Operand, blocking: bool) -> Task:
    def body(job: Operation) -> None:
        job.will_wait()
        lifetime.write_back(job)

    job = lifetime.write_back_job(operand, body)
    job.blocking = blocking
    return _run(job)


def refresh(operand: Operand) -> None:
    _run(HostOperation([operand], [WRITES], lambda job: _take(job, "discard_write")))


def discard(operand: Operand) -> None:
    def body(job: Operation) -> None:
        job.wait_for_all()
        residency.untangle(job)
        with LOCK:
            tracker.add_storage(_storage(operand))
            tracker.write(operand.region, None)
        if CHECKED:
            checking.mark(operand.region, False)

    job = HostOperation([operand], [WRITES], body)
    job.blocking = False
    _run(job)


def live_view(operand: Operand, writable: bool) -> np.ndarray[Any, Any]:
    """While it lives, the host holds the only lasting copy of a whole mirrored allocation."""
    storage = _storage(operand)
    anchor = Anchor(operand.layout, storage.owner, writable)

    def mirror(job: Operation) -> None:
        residency.untangle(job)
        residency.fetch(job, job.operands[0], "a live view mirrors it")
        with LOCK:
            tracker.note_use(job.operands[0], None, True, False)
            views = storage.live_views = storage.live_views or set()
            views.add(weakref.ref(anchor, views.discard))

    if storage.residence == "in_place":
        use(operand, "read", id)
    else:
        _run(HostOperation([whole_of(storage)], [READS | DRAINS], mirror))
    if CHECKED and writable:
        checking.mark(operand.region, True)
    view: np.ndarray[Any, Any] = np.asarray(anchor).view(operand.dtype)
    return view


class Hold(Operation):
    """An open accessor, which keeps later work waiting. With an engine, it is on that device."""

    opened: Any = None
    watcher: object = None

    def __init__(
        self, operand: Operand, mode: Mode, engine: Engine | None, placement: Placement
    ) -> None:
        super().__init__([operand], [_MODES[mode]])
        self._mode, self._engine, self._placement = mode, engine, placement
        self.blocking = self.exact = True

    @property
    def is_open(self) -> bool:
        return self.holder is not None and self.holder[0] != 0

    def open(self, lease: object) -> Any:
        """If an interrupt skips `close`, the collection of `lease` makes up for it."""
        self.watcher = weakref.ref(lease, self.abandon)
        self.holder = current_holder()
        _run(self)
        return self.opened

    def abandon(self, _: object = None) -> None:
        """Have a helper close it. Its own thread may then wait for it."""
        self.holder = self.holder and (0, None)
        if not (STATE.exiting or STATE.forked):
            start_new_thread(self._close_quietly, ())

    def _close_quietly(self) -> None:
        with suppress(HetmemError):
            self.close()

    def close(self) -> None:
        with gate():
            executor.conclude(self)
        self.watcher = self.opened = None

    def run(self) -> None:
        if self._engine is None and not self.concluding:
            self.opened = _take(self, self._mode)
        elif self._engine is not None:
            (self._close_on_device if self.concluding else self._open_on_device)(self._engine)
        if self.concluding and self._mode != "read" and CHECKED:
            checking.accept(self.operands[0].region)

    def _open_on_device(self, engine: Engine) -> None:
        operand, reason = self.operands[0], f"an accessor on {engine.id} uses it"
        self.sites = sites = list[Site | None]([None])
        self.wait_for_all()
        residency.untangle(self)
        if not operand.nbytes:
            site = engine.pool.allocate(1, "device")
            self._export(engine, site, End(site.span.memory, 0, operand.strides))
            return
        if self._export_in_place(engine):
            if self._mode != "discard_write":
                residency.fetch(self, operand, reason)
        else:
            replica = residency.replica_for(self, 0, engine)
            if self._mode != "discard_write":
                residency.supply(self, operand, replica, reason)
            self.wait_for_inputs()
            self._export(engine, replica, residency.end_of(operand, replica))
        if self._mode != "read":
            self.wrote = self._mode == "discard_write"
            residency.note_write(operand, sites[0])

    def _export_in_place(self, engine: Engine) -> bool:
        operand, placement = self.operands[0], self._placement
        residence = _storage(operand).residence
        if residence == "follows" and placement == "stream":
            raise UnsupportedError('an open accessor cannot be streamed. Use placement="auto".')
        free = engine.unified and engine.reachable(operand.start, operand.stop) is not None
        wanted = placement == "zero_copy" or (placement == "auto" and free)
        if not (wanted if residence == "follows" else residence == "in_place"):
            return False
        try:
            site = residency.in_place(operand, engine)
            self._export(engine, site, residency.end_of(operand, site))
        except UnsupportedError as error:
            if residence != "follows":
                raise
            if placement == "auto":
                return False
            raise UnsupportedError(
                f"{engine.id} cannot use this in place: {str(error).rstrip('.')}. "
                'Use placement="copy".'
            ) from None
        return True

    def _export(self, engine: Engine, site: Site, end: End) -> None:
        operand = self.operands[0]
        array = DeviceArray(
            start=Span(site.span.memory, end.offset),
            shape=operand.shape,
            strides=end.strides,
            dtype=operand.dtype,
            readonly=self._mode == "read",
            owner=(site.keep, _storage(operand).owner),
        )
        self.opened = call_driver(engine.device.export_array, array)

    def _close_on_device(self, engine: Engine) -> None:
        operand, writes = self.operands[0], self._mode != "read"
        self.wrote = writes  # what the other library wrote may not have arrived
        timeline = engine.timelines.choose()
        task = self.part(Task(), timeline)
        task.call(timeline.stream.follow, self.opened)
        task.sync()
        site = self.sites[0] if self.sites else None
        if (
            writes
            and operand.nbytes
            and (not isinstance(site, Replica) or site in site.storage.sites)
        ):
            residency.note_write(operand, site)
        if _storage(operand).live_views:
            residency.download(self, operand.region, "a live view mirrors it")
            with LOCK:  # the view may change it unseen
                tracker.note_use(operand, None, True, False)
