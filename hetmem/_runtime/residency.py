"""Making bytes valid where they are needed, and evicting them when a device is full.

Validity changes only after a transfer is queued, so a failed one leaves every copy as it was.
"""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter

from hetmem._errors import OutOfMemoryError
from hetmem._memory import regions, validity
from hetmem._memory.lanes import Batch
from hetmem._memory.layout import Box, Layout, boxes, footprint, locate, locate_pieces
from hetmem._memory.pool import Block, recognise
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.tasks import Task
from hetmem._memory.validity import HOST
from hetmem._runtime import chains, checking
from hetmem._runtime.engine import Engine, engines
from hetmem._runtime.job import Job
from hetmem._runtime.operands import Operand, alignment_of
from hetmem._runtime.storage import Replica, Storage
from hetmem._transfer.mover import End


def untangle(job: Job) -> None:
    """Where unrelated strides have met, bring the range home, so that it is simple again."""
    for operand in job.uses:
        try:
            with LOCK:
                validity.states(operand.region, bounded=True)
        except regions.TooIntricateError:
            job.will_wait()
            for engine in list(engines):
                engine.lanes.drain()
            span = regions.hull(operand.region)
            download(job, span, "strides with no common period have met")
            with LOCK:
                validity.write(span, HOST)


def fetch(job: Job, operand: Operand, reason: str, *, implicit: bool = True) -> None:
    """Make the host's copy of an operand current, and safe for the host to touch."""
    if operand in job.uses:
        job.wait_for(operand)
        download(job, operand.region, reason, implicit=implicit)


def download(job: Job, region: Region, reason: str, *, implicit: bool = False) -> None:
    """Bring to the host what it lacks of a region whose writers have ended."""
    while True:
        with LOCK:
            lacking = validity.missing(region, HOST)
            if not lacking:
                return
            replica = next(iter(validity.states(lacking)[0]))
            assert isinstance(replica, Replica)
            part = validity.held(lacking, replica)
            job.pin(replica)
            batch = Batch(replica.engine.lanes.choose(), replica.block, replica.storage.owner)
        _carry(job, batch, replica, part, reason, implicit, to_host=True)
        batch.wait()
        with LOCK:
            validity.add(part, HOST)
        if checking.ENABLED:
            checking.accept(part)


def supply(job: Job, operand: Operand, replica: Replica, reason: str) -> None:
    """Queue the upload of what a replica lacks of an operand."""
    with LOCK:
        lacking = validity.missing(operand.region, replica)
    if not lacking:
        return
    job.wait_for(operand)
    download(job, lacking, reason, implicit=True)
    batch = Batch(replica.engine.lanes.choose(), replica.block, replica.storage.owner)
    try:
        _carry(job, batch, replica, lacking, reason, True, to_host=False)
    except BaseException:
        for ticket in batch.tickets:  # they must not land on top of later work
            ticket.settle()
        raise
    fill = Task()
    fill.tickets = batch.tickets
    fill.on_failure = lambda: validity.drop(lacking, replica, keep_last=True)
    with LOCK:
        validity.add(lacking, replica)
        replica.fills.append(fill)
        job.task.sources.append(fill)
        fill.mark_issued()


def join_fills(job: Job, replica: Replica, batch: Batch) -> None:
    """Order a job's commands after the uploads into a replica, and keep its block for them."""
    with LOCK:
        batch.keep += (replica.block, replica.storage.owner)
        replica.fills = fills = [fill for fill in replica.fills if not fill.done]
        job.task.sources += fills
        tickets = [fill.tickets[-1] for fill in fills]
    for ticket in tickets:
        batch.lane.after(ticket)


def _carry(
    job: Job,
    batch: Batch,
    replica: Replica,
    region: Region,
    reason: str,
    implicit: bool,
    *,
    to_host: bool,
) -> None:
    assert replica.block is not None
    engine, memory, began = replica.engine, replica.block.memory, perf_counter()
    ends = (engine.id, "host") if to_host else ("host", engine.id)
    nbytes = regions.size(region)
    if implicit:
        job.observer.permit(*ends, nbytes, reason)
    for piece, offset, strides in _pieces(region, replica.box):
        host, device = End(None, piece.address, piece.strides), End(memory, offset, strides)
        engine.mover.move(batch, piece.shape, 1, *((device, host) if to_host else (host, device)))
    job.observer.moved(*ends, nbytes, reason, began)


def _pieces(region: Region, within: Box) -> Iterator[tuple[Layout, int, tuple[int, ...]]]:
    whole = regions.size(region) == within.nbytes
    for box in (within,) if whole else boxes(region):
        yield from locate_pieces(box.as_bytes(), within)


def existing_replica(storage: Storage, engine: Engine, layout: Layout) -> Replica | None:
    for box in (storage.box, footprint(layout)):
        replica = storage.replicas.get((engine, box))
        if replica is not None and locate(layout, box) is not None:
            return replica
    return None


def replica_for(job: Job, operand: Operand, engine: Engine, *, whole: bool = True) -> Replica:
    """A pinned replica that holds the operand: of its whole storage if that fits."""
    storage, layout = operand.storage, operand.layout
    assert storage is not None
    with LOCK:
        replica = existing_replica(storage, engine, layout)
        if replica is not None:
            job.pin(replica)
            return replica
    own = footprint(layout)
    if locate(layout, own) is None:
        own = Box(own.start, own.stop - own.start)
    if whole and storage.box.nbytes <= engine.room and locate(layout, storage.box) is not None:
        try:
            replica = Replica(storage, engine, storage.box)
        except OutOfMemoryError:
            if own == storage.box:
                raise
    replica = replica or storage.replicas.get((engine, own)) or Replica(storage, engine, own)
    with LOCK:
        replica = storage.replicas.setdefault((engine, replica.box), replica)
        engine.replicas.setdefault(replica)
        job.pin(replica)
    return replica


def on_replica(layout: Layout, replica: Replica) -> End:
    found = locate(layout, replica.box)
    assert found is not None and replica.block is not None
    return End(replica.block.memory, *found)


def in_place(operand: Operand, engine: Engine) -> tuple[End, Block | None]:
    """The operand's host memory as the device sees it, and the block that shares it if one must."""
    start, stop = operand.region[0][0], operand.region[-1][1]
    known, storage, block = recognise(start, stop), operand.storage, None
    if known is not None and engine.uses_in_place(known):
        memory = known.memory
    else:
        if storage is None:
            block = engine.pool.share(start, stop, operand.writable, operand.owner)
        elif (block := storage.shares.get(engine)) is None:
            box = storage.box
            block = engine.pool.share(box.start, box.stop, storage.writable, storage.owner)
            block = storage.shares.setdefault(engine, block)
        memory = block.memory
    assert memory.address is not None
    offset = operand.layout.address - memory.address
    return End(memory, offset, operand.layout.strides, alignment_of(memory.address)), block


def commit(operand: Operand, place: Replica | None, *, marks: bool = True) -> None:
    """Record a write to a replica, or with None to the host."""
    with LOCK:
        validity.write(operand.region, place or HOST)
    if checking.ENABLED and marks:
        checking.mark(operand.region, True)


def relieve(engine: Engine, evict: bool) -> bool:
    """Let finished work give its blocks back; with `evict`, move one replica out too."""
    with LOCK:
        chains.settle()
    engine.lanes.drain()
    if not evict:
        return True
    job = Job(blocking=True)
    try:
        with LOCK:
            chains.settle()
            idle = (replica for replica in engine.replicas if not replica.pins)
            victim = next((r for r in idle if job.try_claim(regions.hull(r.region))), None)
            if victim is None:
                return False
            job.pin(victim)
        engine.lanes.drain()
        with LOCK:
            dirty = validity.held(victim.region, victim, alone=True)
        download(job, dirty, f"{engine.id} is full")
        with LOCK:
            victim.remove()
    finally:
        job.unpin()
        job.unclaim()
    return True
