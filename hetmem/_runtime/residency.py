"""Making bytes valid where they are needed, and evicting them when a device is full.

Validity changes only after a transfer is queued, so a failed one leaves every copy as it was.
"""

from __future__ import annotations

from time import perf_counter

import numpy as np

from hetmem._errors import OutOfMemoryError
from hetmem._memory import regions, validity
from hetmem._memory.lanes import Batch
from hetmem._memory.layout import Box, Layout, Shape, boxes, footprint, locate, locate_pieces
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
from hetmem._transfer.host import layout_of
from hetmem._transfer.mover import End
from hetmem.backend import Memory

Pieces = list[tuple[Layout, int, Shape]]
"""Host bytes, with their offset and strides in a replica."""

_FEW_PIECES = 3
_PAGE = 4096
_LARGEST_COVER = 64 << 20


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
        pieces, began, engine = _pieces(part, replica.box), perf_counter(), replica.engine
        if implicit:
            job.observer.permit(engine.id, "host", _size(pieces), reason)
        try:
            nbytes = _bring_home(batch, replica, pieces)
        finally:
            job.leave_behind(batch)
        job.observer.moved(engine.id, "host", nbytes, reason, began)
        with LOCK:
            validity.add(part, HOST)
        if checking.ENABLED:
            checking.accept(part)


def _bring_home(batch: Batch, replica: Replica, pieces: Pieces) -> int:
    """Returns how many bytes left the device."""
    packed = [footprint(p._replace(address=at, strides=strides)) for p, at, strides in pieces]
    start, stop = min(box.start for box in packed), max(box.stop for box in packed)
    if not _is_cheaper_whole(pieces, stop - start) or stop - start > _LARGEST_COVER:
        _carry(batch, replica, pieces, to_host=True)
        batch.wait()
        return _size(pieces)
    batch.keep.append(array := np.empty(stop - start, np.uint8))
    cover = layout_of(array)
    _carry(batch, replica, [(cover, start, (1,))], to_host=True)
    batch.wait()
    for piece, offset, strides in pieces:
        source = End(None, cover.address + offset - start, strides)
        replica.engine.mover.move(
            batch, piece.shape, 1, source, End(None, piece.address, piece.strides)
        )
    return stop - start


def supply(job: Job, operand: Operand, replica: Replica, reason: str) -> None:
    """Queue the upload of what a replica lacks of an operand."""
    with LOCK:
        lacking = validity.missing(operand.region, replica)
    if not lacking:
        return
    job.wait_for(operand)
    pieces = _pieces(lacking, replica.box)
    if _is_cheaper_whole(pieces, regions.size(operand.region)):
        lacking, pieces = operand.region, _pieces(operand.region, replica.box)
    download(job, lacking, reason, implicit=True)
    transfer, began = ("host", replica.engine.id, _size(pieces), reason), perf_counter()
    job.observer.permit(*transfer)
    batch = Batch(replica.engine.lanes.choose(), replica.block, replica.storage.owner)
    _follow_fills(replica, batch)  # one of stale bytes, whose job gave up, must not land last
    try:
        _carry(batch, replica, pieces, to_host=False)
    except BaseException:
        job.leave_behind(batch)
        raise
    job.observer.moved(*transfer, began)
    fill = Task()
    fill.tickets = batch.tickets
    fill.on_failure = lambda: validity.drop(lacking, replica, keep_last=True)
    with LOCK:
        validity.add(validity.held(lacking, HOST), replica)
        replica.fills.append(fill)
        job.task.sources.append(fill)
        fill.mark_issued()


def join_fills(job: Job, replica: Replica, batch: Batch) -> None:
    """Order a job's commands after the uploads into a replica, and keep its block for them."""
    batch.keep += (replica.block, replica.storage.owner)
    _follow_fills(replica, batch)


def _follow_fills(replica: Replica, batch: Batch) -> None:
    with LOCK:
        tickets = [fill.tickets[-1] for fill in replica.fills if not fill.done]
    for ticket in tickets:
        batch.lane.after(ticket)


def _carry(batch: Batch, replica: Replica, pieces: Pieces, *, to_host: bool) -> None:
    assert replica.block is not None
    memory, move = replica.block.memory, replica.engine.mover.move
    for piece, offset, strides in pieces:
        host, device = End(None, piece.address, piece.strides), End(memory, offset, strides)
        move(batch, piece.shape, 1, *((device, host) if to_host else (host, device)))


def _pieces(region: Region, within: Box) -> Pieces:
    whole = regions.size(region) == within.nbytes
    found = (within,) if whole else boxes(region)
    return [piece for box in found for piece in locate_pieces(box.as_bytes(), within)]


def _size(pieces: Pieces) -> int:
    return sum(piece.nbytes for piece, _, _ in pieces)


def _is_cheaper_whole(pieces: Pieces, nbytes: int) -> bool:
    """A command costs more than a page does, so many fragments travel with what lies between."""
    return len(pieces) > _FEW_PIECES and nbytes <= _size(pieces) + len(pieces) * _PAGE


def existing_replica(storage: Storage, engine: Engine, layout: Layout) -> Replica | None:
    if layout is storage.layout and not storage.box.axes:
        return storage.replicas.get((engine, storage.box))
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
            job.draw_on(replica)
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
        job.draw_on(replica)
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
    return on_host_memory(memory, operand.layout.address, operand.layout.strides), block


def on_host_memory(memory: Memory, address: int, strides: Shape) -> End:
    assert memory.address is not None
    return End(memory, address - memory.address, strides, alignment_of(memory.address))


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
