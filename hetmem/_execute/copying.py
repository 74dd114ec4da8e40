"""Copies, fills, and reads of one element. Each runs where its data already is."""

from __future__ import annotations

import ctypes
from time import perf_counter
from typing import Any, Final, cast

import numpy as np

from hetmem._errors import OutOfMemoryError
from hetmem._execute import checking, host, lifetime, residency, tracing
from hetmem._execute.arrays import operand_of, plain
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, Operation, submit
from hetmem._locks import gate
from hetmem._memory import tracker, validity
from hetmem._memory.layout import locate, runs_of
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.storage import EXCLUSIVE, Replica
from hetmem._memory.tasks import Backlog, Task
from hetmem._memory.tracker import READS, WRITES
from hetmem._memory.validity import HOST
from hetmem._plan.patterns import End
from hetmem._plan.slots import overlap
from hetmem.backend import Span

_MOST_FETCHED: Final = 16


class _Write(Operation):
    """Overwrites its first operand, at its first site or else on the host."""

    def __init__(self, engine: Engine, operands: list[Operand], modes: list[int]) -> None:
        super().__init__(operands, modes)
        self.engine = engine
        self.seconds = max(self.seconds, operands[0].nbytes / engine.profile.device_rate)
        self.blocking = any(operand.storage is None for operand in operands)

    def locate_target(self, follows: bool) -> Engine | None:
        """The device on which to write the target. With `follows`, a buffer's is the queue's."""
        target, sites = self.operands[0], self.sites
        to = _home(target, self.engine)
        assert sites is not None
        sites[0] = target.site
        if target.site is None and (to is not None or (follows and _follows(target))):
            try:
                residency.replica_for(self, 0, to or self.engine)
                return to or self.engine
            except OutOfMemoryError:
                return None
        return to

    def write_on_host(self, task: Task, at: Engine, source: End) -> None:
        """The gaps in a record may be other fields, which are not ours to write."""
        target = self.operands[0]
        self.hold(None if target.storage is None else target.storage.owner)
        for offset, size in runs_of(target.dtype):
            start = source._replace(offset=source.offset + offset)
            finish = End(None, target.address + offset, target.strides)
            self.write(task, at.mover.move, task, target.shape, size, start, finish)
        residency.note_host_access(target, True)

    def on_commit(self) -> None:
        target = self.operands[0]
        if self.sites is not None and target.site is None and target.nbytes:
            site = self.sites[0]
            settles = site is not None and not (isinstance(site, Replica) and site.part is not None)
            tracker.note_use(target, site, True, settles and _may_settle(target))
            if CHECKED:
                checking.mark(target.region, True)


class _Copy(_Write):
    """Its second operand is the source. The two do not overlap."""

    reason: str = ""

    def run(self) -> None:
        (target, source), engine = self.operands, self.engine
        sites: list[Site | None] = [None, source.site]
        self.sites = sites
        if not target.nbytes:
            return
        residency.untangle(self)
        bound_for = _home(target, engine)
        origin = self._holder(source, bound_for)
        at = (
            engine
            if source.site is not None
            else None
            if origin is None
            else cast(Engine, origin.space)
        )
        if at is not None and bound_for not in (None, at):
            sites[1] = at = None
        if at is None:
            residency.fetch(self, source, self.reason, False)
        to = self.locate_target(at is engine)
        if to is None:
            self.wait_for(source)
            self.wait_for(target)
        runner, began, start = at or to, perf_counter(), residency.end_of(source, sites[1])
        self.hold(None if source.storage is None else source.storage.owner)
        if runner is None:
            self.wait_for_inputs()
        else:
            self.start(runner)
            self.follow_others([target.owner, source.owner])
        if to is None:
            self.write_on_host(self, runner or engine, start)
        else:
            finish = residency.end_of(target, sites[0])
            self.write(
                self, to.mover.move, self, target.shape, target.dtype.itemsize, start, finish
            )
        if self.observer is not None:
            names = [place.id if place else "host" for place in (at, to)]
            self.observer.moved(*names, target.nbytes, self.reason, began)

    def _holder(self, source: Operand, wanted: Engine | None) -> Replica | None:
        """A replica with all of the source, unless the host serves as well."""
        storage = source.storage
        assert self.sites is not None
        with LOCK:
            common: frozenset[object] = frozenset()
            if source.standing() == EXCLUSIVE and storage is not None and source.traits.packs:
                common = frozenset([storage.resident])
            elif residency.has_contents(source):
                states = [places for places in validity.states(source.region) if places]
                common = frozenset.intersection(*states) if states else common
            if (
                storage is not None
                and storage.residence == "device"
                and not (storage.mapped and validity.missing(source.region, storage.sites[0]))
            ):
                common |= {storage.sites[0]}
            replicas = [
                place
                for place in common
                if isinstance(place, Replica) and locate(source.layout, place.box) is not None
            ]
            replica = next((each for each in replicas if each.space is wanted), None)
            if replica is None and replicas and HOST not in common:
                replica = replicas[0]
            if replica is not None:
                self.sites[1] = replica
                self.draw_on(replica)
            return replica


class _Fill(_Write):
    value: bytes = b""

    def run(self) -> None:
        target, engine = self.operands[0], self.engine
        sites: list[Site | None] = [None]
        self.sites = sites
        storage, to = target.storage, None
        if not target.nbytes:
            return
        site = None if storage is None else storage.resident
        if site is not None and site.pool is engine.pool and target.dense and target.traits.packs:
            self.draw_on(site)
            # In place, a kernel is worth its while only where the host would have to wait.
            if target.standing() and (
                site.on_device or (engine.unified and self.behind is not None)
            ):
                sites[0], to = site, engine
            elif engine.unified and target.standing() == EXCLUSIVE:
                sites[0] = site  # the host writes the very memory, which so stays settled
        if sites[0] is None:
            residency.untangle(self)
            to = self.locate_target(not engine.unified)
        site = sites[0]
        if to is None or site is None:
            self.wait_for_inputs()
            self.write_on_host(
                self, engine, End(None, host.address(self.value), (0,) * len(target.shape))
            )
            return
        placed = residency.within(target, site)
        offset = placed.offset if site.on_device else placed.address - site.origin
        strides = placed.packed if site.on_device else placed.strides
        self.start(to)
        self.follow_others(target.owner)
        self.atomic = bool(target.standing()) and target.order == "C"
        self.write(self, to.mover.fill, self, site, placed, strides, offset, self.value)


class _Read(Operation):
    """Fetches one element. Where it can, it puts off telling `validity`, so data stays settled."""

    element: bytes = b""

    def run(self) -> None:
        source = self.operands[0]
        storage = source.storage
        assert storage is not None
        site, fetched = storage.resident, storage.frontier.fetched or []
        self.sites = [site]
        if (source.start, source.stop) in fetched:
            self.wait_for(source)
        elif (
            isinstance(site, Replica)
            and source.standing() == EXCLUSIVE
            and storage.resident is site
            and source.dtype.names is None
            and len(fetched) < _MOST_FETCHED
        ):
            self._fetch(source, site)
            with LOCK:
                frontier = storage.frontier
                frontier.fetched = [(source.start, source.stop), *(frontier.fetched or ())]
        else:
            residency.fetch(self, source, "the host reads it")
        self.element = ctypes.string_at(source.address, source.nbytes)

    def _fetch(self, source: Operand, site: Replica) -> None:
        engine, began, nbytes = cast(Engine, site.space), perf_counter(), source.nbytes
        if self.observer is not None:
            self.observer.permit(engine.id, "host", nbytes, "the host reads it")
        stream, staging = self.start(engine).stream, engine.mover.staging(self, nbytes)
        self.call(stream.copy, Span(site.span.memory, source.offset), staging, nbytes)
        self.sync()
        self.wait_for_inputs()
        self.timeline = None
        host.copy(source.address, staging, nbytes, (), 1, False, 0)
        if CHECKED:
            checking.accept(source.region)
        if self.observer is not None:
            self.observer.moved(engine.id, "host", nbytes, "the host reads it", began)


def read(source: Operand) -> Any:
    """The value of a 0-d view. A record is read-only, since a change to it would be lost."""
    job = _Read([source], [READS])
    job.blocking = True
    with gate():
        submit(job)
    return np.frombuffer(job.element, source.dtype)[0]


def element_bytes(dtype: Any, value: Any) -> bytes:
    """A fill's value, converted as an assignment in NumPy converts it."""
    element = np.zeros((), dtype)
    is_number = type(value) is int or type(value) is float
    if not is_number and (value is None or (dtype.names is None and np.ndim(value))):
        raise TypeError(f"fill takes one {dtype} value, not {value!r}. For an array, use copy.")
    element[()] = value
    return element.tobytes()


def fill(engine: Engine, backlog: Backlog, dst: object, value: Any, after: Any) -> Task:
    with gate():
        target = operand_of(dst, engine, "dst")
        target.check_writable("dst")
        job = _Fill(engine, [target], [WRITES])
        job.value = element_bytes(target.dtype, value)
        submit(job, backlog, after)
        return job


def check_copy(source: Operand, target: Operand) -> None:
    if source.dtype != target.dtype:
        raise TypeError(
            f"src is {source.dtype} and dst is {target.dtype}, and a copy does "
            "not convert. Use astype(), or a kernel."
        )
    if source.shape != target.shape:
        raise ValueError(
            f"src has shape {source.shape} and dst has {target.shape}. "
            "Slice or reshape one to match."
        )
    target.check_writable("dst")


def copy(engine: Engine, backlog: Backlog, src: object, dst: object, after: Any) -> Task:
    with gate():
        source, target = operand_of(src, engine, "src"), operand_of(dst, engine, "dst")
        check_copy(source, target)
        made: list[Any] = []
        try:
            apart = source.site is not None and target.home not in (None, engine)
            if apart or overlap(source, target):
                source = snapshot(engine, backlog, after, source, None, apart, made)
            return _copy(engine, backlog, after, source, target, "queue.copy")
        finally:
            lifetime.close_all(made)


def _copy(
    engine: Engine, backlog: Backlog, after: Any, source: Operand, target: Operand, reason: str
) -> Task:
    job = _Copy(engine, [target, source], [WRITES, READS])
    job.reason = reason
    submit(job, backlog, after)
    return job


def snapshot(
    engine: Engine,
    backlog: Backlog,
    after: Any,
    operand: Operand,
    why: str | None,
    on_host: bool,
    made: list[Any],
) -> Operand:
    """A copy of an operand, taken in its turn and where it lies. `why` says that it is implicit."""
    if why is not None:
        tracing.Observer().permit("an input", "its snapshot", operand.nbytes, why)
    if on_host or (operand.storage is None and operand.site is None):
        copied = plain(np.empty(operand.shape, operand.dtype))
    else:
        made.append(storage := lifetime.new_storage(operand.shape, operand.dtype, "follows"))
        lease: set[None] = set()
        copied = lifetime.open_storage(storage, lease)
        copied.owner = lease
    _copy(engine, backlog, after, operand, copied, f"a snapshot: {why or 'queue.copy'}")
    return copied


def _home(operand: Operand, engine: Engine) -> Engine | None:
    """The device that an operand cannot leave."""
    storage = operand.storage
    if storage is not None and storage.residence == "device":
        return cast(Engine, storage.home)
    return engine if operand.site is not None else None


def _follows(operand: Operand) -> bool:
    storage = operand.storage
    return storage is not None and storage.residence != "in_place" and not storage.live_views


def _may_settle(operand: Operand) -> bool:
    """A buffer that the host has taken back is left for its next launch to place."""
    storage = operand.storage
    return storage is not None and not storage.history.host_read
