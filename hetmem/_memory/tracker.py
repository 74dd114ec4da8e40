"""The one owner of ordering and validity. Every job enters here, claims its turn, and commits.

Two maps by host address, `ordering` and `validity`, hold the exact state of every byte. Most jobs
need neither. Each storage's `Frontier` names work that is sure to end last, and a job that can
simply queue behind it is *unrecorded*: it enters `ordering` only if something asks for an exact
answer before it finishes. Each storage also remembers what `validity` said of its resident site.
"""

from __future__ import annotations

from typing import Any, Final

from hetmem._locks import get_ident
from hetmem._memory import ordering, process, regions, validity
from hetmem._memory.fills import Fill
from hetmem._memory.operand import Operand
from hetmem._memory.ordering import Access
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.storage import CURRENT, EXCLUSIVE, UNKNOWN, Frontier, Replica, Storage
from hetmem._memory.tasks import Task
from hetmem._memory.timeline import LONG
from hetmem._memory.validity import HOST

READS: Final = 1
"""The old contents matter."""
WRITES: Final = 2
DRAINS: Final = 4
"""A read that also waits for earlier readers, but for open accessors."""

_MOST_STANDINGS: Final = 64


class Job(Task):
    """A task that uses operands, each in a mode."""

    entered: bool = False
    committed: bool = False
    cancelled: bool = False
    exact: bool = False
    """Whether it is to wait for no more than it conflicts with."""
    waits_first: bool = False
    """Whether its caller, who waits anyway, does so first. A refusal then leaves no mark."""
    fills: bool = False
    """Whether it sees to the `pending` fills of its storages. Others find them in the maps."""
    after: list[Task] | None = None
    behind: Task | None = None
    """If it entered unrecorded: the unfinished task that ends no sooner than all it follows."""
    accesses: dict[Operand, Access] | None = None
    before: list[Task] | None = None
    """Once it has `accesses`: exactly the unfinished tasks that it follows."""
    sites: list[Site | None] | None = None
    """Where its commands find the operands. These are not evicted while it is issued or open."""
    thread: object = None
    """The number of the thread that has claimed it."""

    def __init__(self, operands: list[Operand], modes: list[int]) -> None:
        self.operands = operands
        self.modes = modes

    def on_commit(self) -> None:
        """Record what its commands write. Called under `LOCK`, and again if that is interrupted."""

    def finish(self) -> None:
        super().finish()
        self.operands = _NOTHING
        self.after = self.behind = self.accesses = self.before = self.sites = None
        if self in _unrecorded:
            del _unrecorded[self]

    def on_failure(self) -> None:
        record_all()
        for operand in self.operands:
            for frontier in _frontiers_of(operand):
                frontier.hold(self)
            if operand.storage is None and operand.site is None:
                _hand_back(operand.region)


class _Clock:
    now: int = 0


_clock: Final = _Clock()
_NOTHING: Final[list[Operand]] = []
_unrecorded: Final[dict[Job, None]] = {}
"""In order of entry."""
issuing: Final[dict[Job, None]] = {}
"""The jobs that have claimed their operands' address ranges, and may be changing their validity."""
holders: Final[dict[Job, None]] = {}
"""The open accessors."""
alone: Final[list[int]] = []
"""The threads in line to be the only one that issues work."""
_owners: Final[list[Any]] = []
"""A map from the ranges of the mapped storages to their frontiers."""


# Ordering. Call all of these under `LOCK`.


def enter(job: Job) -> bool:
    """Give a job its place in the order, unless it is to wait first. Says if it has a claim too."""
    unrecorded = not job.exact and not alone and (not issuing or can_claim(job))
    behind: Task | None = None
    for operand in job.operands:
        storage = operand.storage
        if storage is None:
            unrecorded = unrecorded and not is_tracked(operand)
            continue
        if storage.closed:
            storage.check_open()
        if storage.pending is not None and not job.fills:
            add_storage(storage)
        last = storage.frontier.last
        if storage.frontier.others:
            unrecorded = False
        elif last is not None and not last.done and last is not behind:
            unrecorded = unrecorded and (behind is None or last.timeline is behind.timeline)
            behind = last if behind is None or last.number > behind.number else behind
    backlog = job.backlog
    if backlog is not None and backlog.in_order and backlog.last is not None:
        job.after = [*(job.after or ()), backlog.last]
    if job.after is not None:
        for last in job.after:
            if not last.done:
                unrecorded &= last.issued and (behind is None or last.timeline is behind.timeline)
                behind = last if behind is None or last.number > behind.number else behind
    if unrecorded and behind is not None and (job.seconds >= LONG or behind.seconds >= LONG):
        # Long work that is only near it, as another reader is, should run beside it.
        unrecorded = any(surely_follows(job, operand) for operand in job.operands)
    if not unrecorded:
        record_all()
        look_up(job)
        if job.waits_first and (job.before or job.failed_source()):
            return False

    job.entered = True
    _unrecorded[job] = None
    if backlog is not None:
        backlog.tasks[job], backlog.last = None, job
    if unrecorded:
        job.behind = behind
        claim(job)
        return True
    record_all()
    return False


def surely_follows(job: Job, operand: Operand) -> bool:
    """Whether a job conflicts with the last work on an operand's storage, as far as is evident."""
    storage = operand.storage
    last = None if storage is None else storage.frontier.last
    if storage is None or not isinstance(last, Job):
        return False
    writes = job.modes[job.operands.index(operand)] & WRITES
    for theirs, mode in zip(last.operands, last.modes, strict=False):
        meets = theirs is operand or theirs.nbytes + operand.nbytes > storage.nbytes
        if theirs.storage is storage and meets and (writes or mode & WRITES):
            return True
    return False


def can_claim(job: Job) -> bool:
    thread: int = get_ident()
    if alone and alone[0] != thread:
        return False
    for operand in job.operands:
        if is_claimed(operand.start, operand.stop) and is_tracked(operand):
            return False
    return True


def is_claimed(start: int, stop: int) -> bool:
    """Whether another thread is issuing work on some of this range."""
    thread: int = get_ident()
    for other in issuing:
        if other.thread != thread:
            for operand in other.operands:
                if operand.start < stop and start < operand.stop:
                    return True
    return False


def claim(job: Job) -> None:
    job.thread = get_ident()
    issuing[job] = None


def is_tracked(operand: Operand) -> bool:
    """Whether other work on these bytes, or other copies of them, can exist."""
    if operand.storage is not None:
        return operand.nbytes > 0
    on_host = operand.nbytes > 0 and operand.site is None
    return on_host and len(_owners) > 0 and regions.touches(_owners, operand.start, operand.stop)


def look_up(job: Job) -> None:
    """Find exactly what a job follows, and whose failures it shares."""
    accesses: dict[Operand, Access] = {}
    before, sources = list(job.after or ()), list(job.sources or ())
    for operand, mode in zip(job.operands, job.modes, strict=True):
        if operand.storage is not None:
            add_storage(operand.storage)
        if is_tracked(operand):
            access = Access(operand.region, bool(mode & READS), bool(mode & WRITES), mode >= DRAINS)
            ordering.look_up(access)
            accesses[operand] = access
            before += access.before
            sources += access.writers if access.reads else []
    job.before = [task for task in dict.fromkeys(before) if not task.done]
    job.sources, job.accesses = sources, accesses


def record_all() -> None:
    """Make `ordering` exact."""
    for job in list(_unrecorded):
        if job.accesses is None:
            look_up(job)
        assert job.accesses is not None and job.before is not None
        for other in job.before:
            job.follow(other)
        for access in sorted(job.accesses.values(), key=lambda access: access.writes):
            ordering.record(job, access)
        for operand in () if job.committed else job.accesses:
            for frontier in _frontiers_of(operand):
                frontier.hold(job)
            if (storage := operand.storage) is not None:
                storage.unissued = storage.unissued or {}
                storage.unissued[job] = None
        del _unrecorded[job]


def commit(job: Job) -> None:
    """Say that a job has been issued, and end its claim."""
    if not job.done:
        if not (job.cancelled or job.committed):
            job.on_commit()
        timeline, job.committed = job.timeline, True
        _clock.now += 1
        if timeline is not None and not job.number:
            timeline.add(job)
        for k, operand in enumerate(job.operands):
            storage = operand.storage
            if storage is None:
                if job.accesses:
                    for frontier in _frontiers_of(operand):
                        frontier.fetched = None
                        _advance(frontier, job)
                continue
            frontier = storage.frontier
            if frontier.fetched is not None and job.modes[k] & WRITES:
                frontier.fetched = None
            storage.used = storage.used if job.sites is None else _clock.now
            if (
                timeline is not None
                and job.before is None
                and frontier.last is job.behind
                and not frontier.others
            ):
                frontier.last = job
            elif frontier.last is not job or frontier.others:
                _advance(frontier, job)
            if storage.unissued is not None:
                storage.unissued.pop(job, None)
                if storage.closed and not storage.unissued:
                    release(storage)
    if job in issuing:
        del issuing[job]
    if holders and job in holders:
        del holders[job]
    job.mark_issued()


def _advance(frontier: Frontier, job: Job) -> None:
    last, others = frontier.last, frontier.others
    if job.timeline is not None:
        beside = last is not None and not last.done and last.timeline is not job.timeline
        if beside and last is not None and last not in (job.before or ()):
            frontier.hold(last)
        frontier.last = job
    if others:
        others.pop(job, None)
        while others and (first := next(iter(others))).done:
            spans = [(storage.start, storage.stop) for storage in frontier.storages or ()]
            if first.failure and any(ordering.spoilt(regions.span(*span)) for span in spans):
                others.move_to_end(first)
                break
            del others[first]


def lingering(storages: list[Storage | None]) -> list[Task]:
    """Tasks that keep the jobs on these storages exact, until somebody sees them end."""
    with LOCK:
        frontiers = [storage.frontier for storage in storages if storage is not None]
        return [next(iter(frontier.others)) for frontier in frontiers if frontier.others]


def _frontiers_of(operand: Operand) -> list[Frontier]:
    if operand.storage is not None:
        return [operand.storage.frontier]
    return _frontiers_in(operand.start, operand.stop)


def _frontiers_in(start: int, stop: int) -> list[Frontier]:
    found = regions.values(_owners, regions.span(start, stop)) if start < stop else []
    return [frontier for frontier in found if frontier is not None]


# Storages. Call all of these under `LOCK`.


def add_storage(storage: Storage) -> None:
    """Enter a storage into the maps, before anything can overlap it or ask about a part of it."""
    if not storage.mapped:
        _map(storage)
    if storage.pending is not None:
        write(storage.region, Fill(storage.address, storage.pending))
        storage.pending = None


def start_as(storage: Storage, element: bytes) -> None:
    """Give one element throughout to a storage that is new, or idle and `EXCLUSIVE` on a device."""
    storage.standing, storage.standings, storage.frontier.fetched = UNKNOWN, None, None
    storage.pending = element


def note_filled(operand: Operand, site: Site | None) -> None:
    """Record that a job has written a whole storage's `pending` fill at a site."""
    storage = operand.storage
    if storage is not None and storage.pending is not None and storage.resident is site:
        storage.pending, storage.standing = None, EXCLUSIVE
    else:
        note_use(operand, site, True, True)


def _map(storage: Storage) -> None:
    span, frontier = regions.span(storage.start, storage.stop), storage.frontier
    ordering.forget(regions.select(_owners, span, lambda owner: None if owner else True))
    if not storage.released:
        met = [
            other for other in _frontiers_in(storage.start, storage.stop) if other is not frontier
        ]
        for other in met[1:]:
            _merge(other, met[0])
        frontier = storage.frontier = met[0] if met else frontier
        if storage not in (frontier.storages or ()):
            frontier.storages = [*(frontier.storages or ()), storage]
        regions.paint(_owners, span, lambda _: frontier)
        if not storage.wraps:
            site = storage.resident if storage.standing == EXCLUSIVE else None
            seen = site is not None or storage.residence == "in_place"
            validity.write(storage.region, _place(site) if seen else None)
    storage.mapped = True


def _merge(old: Frontier, into: Frontier) -> None:
    for task in [*(old.others or ()), *([old.last] if old.last else [])]:
        into.hold(task)
    into.storages = list(dict.fromkeys([*(into.storages or ()), *(old.storages or ())]))
    for storage in old.storages or ():
        storage.frontier = into
        regions.paint(_owners, regions.span(storage.start, storage.stop), lambda _: into)


def close(storage: Storage) -> None:
    """Refuse new work, and give up the memory once all the work so far has been issued."""
    if issuing or storage.mapped:
        record_all()
    storage.closed = True
    process.wake()
    if not storage.unissued:
        release(storage)


def release(storage: Storage) -> None:
    if storage.released:
        return
    storage.pending = None
    if storage.frontier.storages is not None:
        add_storage(storage)  # an interrupt may have left it half in the maps
    storage.history.ended = True
    for site in list(storage.sites):
        remove(storage, site)
    if storage.mapped:
        record_all()
        frontier = storage.frontier
        frontier.storages = rest = [
            other for other in frontier.storages or () if other is not storage
        ]
        unowned = list(regions.span(storage.start, storage.stop))
        for other in rest:
            regions.paint(unowned, regions.span(other.start, other.stop), lambda _: None)
        ordering.forget(unowned)
        validity.write(unowned, HOST)
        regions.paint(_owners, unowned, lambda _: None)
        if rest:
            _hand_back(storage.region)
    elif (last := storage.frontier.last) is not None and not last.done:
        last.hold(storage.owner)  # unrecorded jobs may yet need its addresses as names
    storage.owner = None
    if storage.home is not None:
        storage.home.reserved -= storage.reserved
    storage.released, storage.shadow, storage.watcher = True, None, None
    if storage in live:
        del live[storage]


live: Final[dict[Storage, None]] = {}


def _hand_back(region: Region) -> None:
    """Bytes that no storage has are the user's again: forget that they were discarded or spoilt."""
    write(validity.empty(region), HOST)
    spoilt = list(ordering.spoilt(region))
    for frontier in _frontiers_in(spoilt[0][0], spoilt[-1][1]) if spoilt else ():
        for storage in frontier.storages or ():
            regions.paint(spoilt, storage.region, lambda _: None)
    ordering.forget(spoilt)


# Validity. Call all of these under `LOCK`.


def _place(site: Site | None) -> Any:
    return site if site is not None and site.on_device else HOST


def forget_standing(storage: Storage) -> None:
    storage.resident, storage.standing, storage.standings = None, UNKNOWN, None


def _changing(region: Region, but: Storage | None = None) -> None:
    for frontier in _frontiers_in(region[0][0], region[-1][1]) if region else ():
        for storage in frontier.storages or ():
            if storage is not but:
                forget_standing(storage)


def write(region: Region, place: object) -> None:
    """This place alone holds the bytes, of mapped storages. With None, no place does."""
    _changing(region)
    validity.write(region, place)


def copied(region: Region, place: object) -> None:
    _changing(region)
    validity.add(region, place)


def lacking_on_host(region: Region) -> Region:
    """Call it only in the turn of a job that uses the region."""
    lacking = validity.missing(region, HOST)
    for frontier in _frontiers_in(lacking[0][0], lacking[-1][1]) if lacking else ():
        for start, stop in frontier.fetched or ():
            copied(regions.select(lacking, regions.span(start, stop), lambda inside: inside), HOST)
            lacking = validity.missing(lacking, HOST)
    return lacking


def lost(region: Region, replica: Replica) -> None:
    """An upload has failed."""
    _changing(region)
    validity.drop(region, replica, keep_last=True)


def remove(storage: Storage, site: Site) -> None:
    """Stop using a site. Commands and exported views keep its memory while they need it."""
    if storage.resident is site:
        forget_standing(storage)
    evictable: Any = site.space.replicas if isinstance(site, Replica) else {}
    if isinstance(site, Replica) and storage.mapped:
        _changing(region := site.region)
        validity.drop(region, site)
    storage.sites = [other for other in storage.sites if other is not site]
    if site in evictable:  # one step with the last, or a replica could never be evicted
        del evictable[site]


def note_use(operand: Operand, site: Site | None, writes: bool, settles: bool) -> None:
    """Record that an operand is current at a site, or with None on the host, and is written there.

    With `settles`, remember that, so that the next use there needs no look at the maps.
    """
    storage = operand.storage
    if storage is None:
        if writes and is_tracked(operand):
            write(operand.region, HOST)
        return
    if storage.pending is not None:
        add_storage(storage)
    wanted = EXCLUSIVE if writes else CURRENT
    if site is not None and storage.resident is site and operand.standing() >= wanted:
        return
    agrees = storage.resident is site or storage.standing != EXCLUSIVE
    if settles and not storage.mapped and (operand.whole if writes else agrees):
        storage.resident, storage.standing = site, EXCLUSIVE if writes else CURRENT
        return
    add_storage(storage)
    place = _place(site)
    if site is None or storage.resident is not site:
        forget_standing(storage)
    if writes:
        _changing(operand.region, but=storage)
        validity.write(operand.region, place)
    if not settles:
        return
    storage.resident = site
    if operand.whole:
        storage.standing, storage.standings = max(storage.standing, wanted), None
        return
    # A few views of a storage can add up to all of it.
    states = validity.few_states(storage.start, storage.stop, 1 if storage.standing else 4)
    if states and all(place in places or not places for places in states):
        storage.standing = EXCLUSIVE if len(states) == len(states[0]) == 1 else CURRENT
    if storage.standing >= wanted or len(storage.standings or ()) >= _MOST_STANDINGS:
        storage.standings = None
    if storage.standing < wanted:
        storage.standings = storage.standings or {}
        storage.standings[operand.key] = wanted


def unclaim(job: Job) -> None:
    """End a claim with no commit."""
    with LOCK:
        record_all()
        issuing.pop(job, None)
        process.wake()
