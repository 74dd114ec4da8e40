"""Explicit copies and fills. Each runs where its data already is."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import numpy as np

from hetmem._errors import OutOfMemoryError
from hetmem._memory import validity
from hetmem._memory.lanes import Batch
from hetmem._memory.layout import Layout, locate, runs_of
from hetmem._memory.process import LOCK, driver_call
from hetmem._memory.validity import HOST
from hetmem._runtime import residency
from hetmem._runtime.engine import Engine
from hetmem._runtime.event import Event
from hetmem._runtime.job import Job, Turn
from hetmem._runtime.operands import Operand, plain
from hetmem._runtime.storage import Replica
from hetmem._transfer.mover import End


def copy(engine: Engine, turn: Turn, source: Operand, target: Operand, reason: str) -> Event:
    """The two do not overlap."""
    job = Job(turn, blocking=source.storage is None or target.storage is None)
    job.use(source, reads=True, writes=False)
    job.use(target, reads=False, writes=True)

    def body(job: Job) -> None:
        if not target.region:
            return
        residency.untangle(job)
        bound_for = _home(target, engine)
        origin = _holder(job, source, bound_for)
        at = engine if source.foreign else origin.engine if origin else None
        if at is not None and bound_for not in (None, at):
            origin = at = None
        if at is None:
            residency.fetch(job, source, reason, implicit=False)
        start = source.on_device() if source.foreign else _end(source.layout, origin)
        _deliver(job, engine, (at, origin, start), source, target, reason)

    return job.run(body)


def fill(engine: Engine, turn: Turn, target: Operand, value: Any) -> Event:
    element = np.zeros((), target.layout.dtype)
    if value is None or (element.dtype.names is None and np.ndim(value)):
        raise TypeError(
            f"fill takes one {element.dtype} value, not {value!r}. For an array, use copy."
        )
    element[()] = value
    source = plain(element)
    job = Job(turn, blocking=target.storage is None)
    job.use(source, reads=True, writes=False)
    job.use(target, reads=False, writes=True)
    nowhere = (0,) * len(target.layout.shape)

    def body(job: Job) -> None:
        if not target.region:
            return
        residency.untangle(job)
        at = _home(target, engine)
        if at is None and not engine.unified and _follows(target):
            at = engine
        start = End(None, source.layout.address, nowhere)
        if at is not None:
            try:
                block = at.pool.allocate(element.itemsize, "device")
            except OutOfMemoryError:
                at = None
            else:
                batch = job.start(at)
                batch.keep.append(block)
                at.mover.move(
                    batch, (), element.itemsize, source.on_host(), End(block.memory, 0, ())
                )
                start = End(block.memory, 0, nowhere)
        _deliver(job, engine, (at, None, start), source, target, None)

    return job.run(body)


def _deliver(
    job: Job,
    engine: Engine,
    where: tuple[Engine | None, Replica | None, End],
    source: Operand,
    target: Operand,
    reason: str | None,
) -> None:
    """Write the target from an end on the host, or on a device and perhaps in a replica."""
    at, origin, start = where
    to, replica = _home(target, engine), None
    if target.foreign is None and (to or (at is engine and _follows(target))):
        try:
            replica = residency.replica_for(job, target, to or engine)
            to = replica.engine
        except OutOfMemoryError:
            to = None
    if to is None:
        job.wait_for(source)
        job.wait_for(target)
    finish = target.on_device() if target.foreign else _end(target.layout, replica)
    runner, began = at or to, perf_counter()
    if runner is None:
        job.wait_for_all()
        batch = Batch(engine.lanes.choose())
    else:
        batch = job.start(runner)
    for used in (origin, replica):
        if used is not None:
            residency.join_fills(job, used, batch)
    for operand in (source, target):
        if operand.foreign is not None:
            with driver_call, batch.lane.lock:
                batch.lane.stream.follow(operand.owner)
    queued, dtype = len(batch.tickets), target.layout.dtype
    try:
        for offset, size in runs_of(dtype) if to is None else [(0, dtype.itemsize)]:
            ends = (end._replace(offset=end.offset + offset) for end in (start, finish))
            (runner or engine).mover.move(batch, target.layout.shape, size, *ends)
    finally:
        job.wrote = runner is None or len(batch.tickets) > queued
    if target in job.uses:
        residency.commit(target, replica)
        if target.storage is not None and to is None:
            target.storage.note_host_access(target.layout, writes=True)
    if reason is not None:
        names = (place.id if place else "host" for place in (at, to))
        job.observer.moved(next(names), next(names), target.layout.nbytes, reason, began)


def _end(layout: Layout, replica: Replica | None) -> End:
    if replica is None:
        return End(None, layout.address, layout.strides)
    return residency.on_replica(layout, replica)


def _home(operand: Operand, engine: Engine) -> Engine | None:
    """The device that an operand cannot leave."""
    if operand.foreign is not None:
        return engine
    storage = operand.storage
    return storage.home if storage is not None and storage.residence == "device" else None


def _follows(operand: Operand) -> bool:
    storage = operand.storage
    return storage is not None and storage.residence != "in_place" and not storage.live_views


def _holder(job: Job, operand: Operand, wanted: Engine | None) -> Replica | None:
    """A pinned replica with all of an operand, unless the host serves as well."""
    if operand not in job.uses:
        return None
    with LOCK:
        states = [places for places in validity.states(operand.region) if places]
        common = frozenset.intersection(*states) if states else frozenset()
        if not states and operand.storage is not None and operand.storage.residence == "device":
            common = frozenset(operand.storage.replicas.values())
        replicas = [
            place
            for place in common
            if isinstance(place, Replica) and locate(operand.layout, place.box) is not None
        ]
        replica = next((r for r in replicas if r.engine is wanted), None)
        if replica is None and replicas and HOST not in common:
            replica = replicas[0]
        if replica is not None:
            job.draw_on(replica)
        return replica
