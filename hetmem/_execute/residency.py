"""Making bytes valid where they are needed, and evicting them when a device is full.

Validity changes only after a transfer is queued, so a failed one leaves every copy as it was.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any, Final, cast

import numpy as np

from hetmem._errors import OutOfMemoryError
from hetmem._execute import checking, host
from hetmem._execute.engine import Engine
from hetmem._execute.executor import CHECKED, Operation, submit
from hetmem._memory import regions, tracker, validity
from hetmem._memory.fills import Fill
from hetmem._memory.layout import (
    Box,
    Layout,
    Shape,
    as_ndarray,
    boxes,
    footprint,
    locate,
    locate_pieces,
)
from hetmem._memory.operand import Operand, whole_of
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.storage import EXCLUSIVE, Replica, Storage
from hetmem._memory.tasks import Task
from hetmem._memory.validity import HOST
from hetmem._plan.patterns import End

Pieces = list[tuple[Layout, int, Shape]]
"""Host bytes, with their offset and strides in a replica."""

_FEW_PIECES: Final = 3
_PAGE: Final = 4096
_LARGEST_COVER: Final = 64 << 20


def has_contents(operand: Operand) -> bool:
    """Whether the validity map can say anything of an operand. If so, it now does."""
    storage = operand.storage
    with LOCK:
        if storage is not None and not storage.mapped:
            if storage.standing != EXCLUSIVE:
                return False
            tracker.add_storage(storage)
        return tracker.is_tracked(operand)


def untangle(job: Operation) -> bool:
    """Where unrelated strides have met, bring the range home. Says whether they had."""
    met = False
    for operand in job.operands:
        if operand.dense or not has_contents(operand):
            continue
        try:
            with LOCK:
                validity.states(operand.region, bounded=True)
        except regions.TooIntricateError:
            job.will_wait()
            span = regions.hull(operand.region)
            with LOCK:
                places = {place for state in validity.states(span) for place in state}
            for place in places:
                if isinstance(place, Replica):
                    place.space.timelines.drain()
            download(job, span, "strides with no common period have met")
            with LOCK:
                tracker.write(span, HOST)
            met = True
    return met


def fetch(job: Operation, operand: Operand, reason: str, implicit: bool = True) -> None:
    """Make the host's copy of an operand current, and safe for the host to touch."""
    job.wait_for(operand)
    if has_contents(operand):
        download(job, operand.region, reason, implicit)


def download(job: Operation, region: Region, reason: str, implicit: bool = False) -> None:
    """Bring to the host what it lacks of a region whose writers have ended."""
    while True:
        with LOCK:
            lacking = tracker.lacking_on_host(region)
            if not lacking:
                return
            states = validity.states(lacking)
            source: object = validity.fill_among(states) or next(iter(states[0]))
            part, task = validity.held(lacking, source), Task()
            if isinstance(source, Replica):
                task.keep = (source, source.storage.owner)
        if isinstance(source, Replica):
            pieces, began, space = _pieces(part, source.box), perf_counter(), source.space
            if implicit and job.observer is not None:
                job.observer.permit(space.id, "host", _size(pieces), reason)
            nbytes = _bring_home(job.part(task, space.timelines.choose()), source, pieces)
            task.keep = None
            if job.observer is not None:
                job.observer.moved(space.id, "host", nbytes, reason, began)
        else:
            _fill_host(cast(Fill, source), part)
        with LOCK:
            tracker.copied(part, HOST)
        if CHECKED:
            checking.accept(part)


def _fill_host(fill: Fill, region: Region) -> None:
    for box in boxes(region):
        piece = box.as_bytes()
        for address, shape, strides, value in fill.runs(piece, piece.address, piece.strides):
            word = np.dtype(f"u{len(value)}" if len(value) in (1, 2, 4, 8) else f"V{len(value)}")
            as_ndarray(Layout(address, shape, strides, word))[...] = np.frombuffer(value, word)[0]


def _bring_home(task: Task, replica: Replica, pieces: Pieces) -> int:
    """Returns how many bytes left the device."""
    if len(pieces) > _FEW_PIECES:
        packed = [footprint(p._replace(address=at, strides=strides)) for p, at, strides in pieces]
        start, stop = min(box.start for box in packed), max(box.stop for box in packed)
        if _is_cheaper_whole(pieces, stop - start) and stop - start <= _LARGEST_COVER:
            task.hold(cover := np.empty(stop - start, np.uint8))
            layout = Layout(host.address(cover), cover.shape, (1,), cover.dtype)
            _carry(task, replica, [(layout, start, (1,))], True)
            task.sync()
            for piece, offset, strides in pieces:
                source = End(None, layout.address + offset - start, strides)
                target = End(None, piece.address, piece.strides)
                cast(Engine, replica.space).mover.move(task, piece.shape, 1, source, target)
            return stop - start
    _carry(task, replica, pieces, True)
    task.sync()
    return _size(pieces)


class _Upload(Task):
    def __init__(self, replica: Replica, region: Region) -> None:
        self._replica: Replica | None = replica
        self._region = region
        self.keep = replica.storage.owner

    def on_failure(self) -> None:
        if self._replica is not None:
            tracker.lost(self._region, self._replica)

    def finish(self) -> None:
        super().finish()
        self._replica = None


def supply(job: Operation, operand: Operand, replica: Replica, reason: str) -> None:
    """Queue the filling or the upload of what a replica lacks of an operand."""
    if not has_contents(operand):
        return
    with LOCK:
        lacking = validity.missing(operand.region, replica)
    if not lacking:
        return
    job.wait_for(operand)
    with LOCK:
        fill = validity.fill_among(validity.states(lacking))
    if fill is not None:
        _fill_replica(job, fill, lacking, replica)
        with LOCK:
            lacking = validity.missing(operand.region, replica)
        if not lacking:
            return
    pieces = _pieces(lacking, replica.box)
    if _is_cheaper_whole(pieces, regions.size(operand.region)):
        lacking, pieces = operand.region, _pieces(operand.region, replica.box)
    download(job, lacking, reason, True)
    began, nbytes, space = perf_counter(), _size(pieces), replica.space
    if job.observer is not None:
        job.observer.permit("host", space.id, nbytes, reason)
    upload = _begin_upload(job, replica, lacking, nbytes / cast(Engine, space).profile.upload_rate)
    _carry(upload, replica, pieces, False)
    if job.observer is not None:
        job.observer.moved("host", space.id, nbytes, reason, began)
    _end_upload(job, upload, replica, lacking, HOST)


def _fill_replica(job: Operation, fill: Fill, lacking: Region, replica: Replica) -> None:
    """It fills over all that is lacking, which takes fewer commands than going round the rest."""
    engine = cast(Engine, replica.space)
    task = _begin_upload(job, replica, lacking, regions.size(lacking) / engine.profile.device_rate)
    for piece, start, steps in _pieces(lacking, replica.box):
        for offset, shape, strides, value in fill.runs(piece, start, steps):
            target = Operand(0, shape, strides, np.dtype(f"V{len(value)}"), None)
            engine.mover.fill(task, replica, target, target.strides, offset, value)
    _end_upload(job, task, replica, lacking, fill)


def _begin_upload(job: Operation, replica: Replica, region: Region, seconds: float) -> Task:
    timeline, earlier = replica.space.timelines.choose(), replica.upload
    upload = _Upload(replica, region)
    upload.seconds = seconds
    job.part(upload, timeline)
    if earlier is not None and earlier.timeline is not None and not earlier.done:
        upload.sources = [earlier]
        timeline.follow(earlier.timeline, earlier.number)  # its bytes may be stale by now
    return upload


def _end_upload(
    job: Operation, upload: Task, replica: Replica, region: Region, source: object
) -> None:
    with LOCK:
        upload.mark_issued()
        replica.upload = upload
        job.draw_on(replica)
        tracker.copied(validity.held(region, source), replica)


def _carry(task: Task, replica: Replica, pieces: Pieces, to_host: bool) -> None:
    engine = cast(Engine, replica.space)
    for piece, offset, strides in pieces:
        here, there = (
            End(None, piece.address, piece.strides),
            End(replica.span.memory, offset, strides),
        )
        source, target = (there, here) if to_host else (here, there)
        engine.mover.move(task, piece.shape, 1, source, target)


def _pieces(region: Region, within: Box) -> Pieces:
    found = [within] if regions.size(region) == within.nbytes else boxes(region)
    return [piece for box in found for piece in locate_pieces(box.as_bytes(), within)]


def _size(pieces: Pieces) -> int:
    return sum(piece.nbytes for piece, _, _ in pieces)


def _is_cheaper_whole(pieces: Pieces, nbytes: int) -> bool:
    """A command costs more than a page does, so many fragments travel with what lies between."""
    return len(pieces) > _FEW_PIECES and nbytes <= _size(pieces) + len(pieces) * _PAGE


def existing_replica(operand: Operand, engine: Engine) -> Replica | None:
    """One that the operand lies in: of its whole storage, or else of itself."""
    found = None
    for site in operand.storage.sites if operand.storage is not None else ():
        if isinstance(site, Replica) and site.space is engine:
            if site.part is None and operand.traits.packs:
                return site
            found = site if site.part is not None and site.part == _own_box(operand) else found
    return found


def _own_box(operand: Operand) -> Box:
    own = footprint(operand.layout)
    return own if locate(operand.layout, own) is not None else Box(own.start, own.stop - own.start)


def replica_for(job: Operation, index: int, engine: Engine, whole: bool = True) -> Replica:
    """Give an operand of a job a replica as its site: of its whole storage if that fits."""
    operand = job.operands[index]
    storage = operand.storage
    assert storage is not None and job.sites is not None
    with LOCK:
        replica = job.sites[index] = existing_replica(operand, engine)
    if replica is None:
        own = None if operand.whole and operand.traits.packs else _own_box(operand)
        if (
            own is not None
            and whole
            and storage.packed_bytes <= engine.room
            and operand.traits.packs
        ):
            try:
                replica = Replica(storage, engine, None)
            except OutOfMemoryError:
                replica = None
        replica = replica or Replica(storage, engine, own)
        with LOCK:
            if (other := existing_replica(operand, engine)) is not None:
                replica = other  # another thread has made one meanwhile, for other bytes
            else:
                storage.sites, engine.replicas[replica] = [*storage.sites, replica], None
            job.sites[index] = replica
    job.draw_on(replica)
    return replica


def within(operand: Operand, site: Site | None) -> Operand:
    """The operand with the `offset` and `packed` strides that it has in a replica."""
    if not isinstance(site, Replica) or (site.part is None and site.storage is operand.storage):
        return operand
    operand = operand.but(operand.traits.mode, operand.traits.placement)
    operand.place_in(site.box)
    return operand


def end_of(operand: Operand, site: Site | None) -> End:
    """Where an operand lies in a site, or with None on the host."""
    if site is None:
        return End(None, operand.address, operand.strides)
    if site.on_device:
        operand = within(operand, site)
        return End(site.span.memory, operand.offset, operand.packed, site.alignment)
    return End(site.span.memory, operand.address - site.origin, operand.strides, site.alignment)


def host_site(storage: Storage, engine: Engine) -> Site | None:
    """A storage's host memory as a device sees it, if that needs no sharing or has had it."""
    for site in storage.sites:
        if not site.on_device and site.pool is engine.pool:
            return site
    found = engine.reachable(storage.start, storage.stop)
    if found is not None:
        found = Site(engine.pool, found.span, found.origin, storage.owner)
        with LOCK:
            storage.sites = [*storage.sites, found]
    return found


def in_place(operand: Operand, engine: Engine, owner: object = None) -> Site:
    """The operand's host memory as the device sees it. Raises `UnsupportedError` if it cannot."""
    storage = operand.storage
    if storage is None:
        return engine.pool.share(operand.start, operand.stop, operand.traits.writable, owner)
    site = host_site(storage, engine)
    if site is None:
        site = engine.pool.share(storage.start, storage.stop, storage.writable, storage.owner)
        with LOCK:
            storage.sites = [*storage.sites, site]
    return site


def note_write(operand: Operand, site: Site | None) -> None:
    """Record a write to a replica, or else to the host."""
    with LOCK:
        tracker.note_use(operand, site, True, False)
    if CHECKED:
        checking.mark(operand.region, True)


def note_host_access(operand: Operand, writes: bool) -> None:
    """Only an access to a good part of a buffer counts as taking it back."""
    storage = operand.storage
    if storage is not None and 4 * operand.nbytes >= storage.nbytes:
        storage.history.host_read = True
        storage.history.host_wrote |= writes


class _Eviction(Operation):
    """Moves the least recently used replica out. It needs a claim, but no place in the order."""

    retries = False
    victim: Replica | None = None
    evicted: bool = False

    def __init__(self, engine: Engine) -> None:
        super().__init__([], [])
        self._engine = engine
        self.blocking = True

    def enter(self) -> bool:
        jobs: list[Any] = [*tracker.issuing, *tracker.holders]
        pinned = {site for job in jobs for site in job.sites or ()}
        idle = [
            replica
            for replica in self._engine.replicas
            if replica not in pinned
            and not tracker.is_claimed(replica.storage.start, replica.storage.stop)
        ]
        if idle:
            self.victim = min(idle, key=lambda replica: replica.storage.used)
            tracker.add_storage(self.victim.storage)
            self.operands, self.modes = [whole_of(self.victim.storage)], [0]
        self.entered = True
        tracker.claim(self)
        return True

    def run(self) -> None:
        victim, self.victim = self.victim, None
        if victim is not None:
            self._engine.timelines.drain()
            with LOCK:
                dirty = validity.held(victim.region, victim, alone=True)
            download(self, dirty, f"{self._engine.id} is full")
            with LOCK:
                tracker.remove(victim.storage, victim)
            self.evicted = True


def evict(engine: Engine) -> bool:
    """Move one replica out, with its data. Says whether any could be."""
    job = _Eviction(engine)
    submit(job)
    return job.evicted
