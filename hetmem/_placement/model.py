"""The cost model: what each way of placing a launch's arguments would take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf, log2, sqrt
from typing import Literal, NamedTuple

from hetmem._errors import OutOfMemoryError, UnsupportedError
from hetmem._options import Placement
from hetmem._placement.profile import Profile
from hetmem._placement.tuning import (
    ATOMIC_PENALTY,
    CACHE_LINE,
    CLOSE,
    CLOSE_IF_UNKNOWN,
    DEPTH,
    IN_FLIGHT,
    LARGEST_RING,
    LARGEST_SLOT,
    MOST_RIVALS,
    MOST_WAVES,
    NEAR_CACHE,
    NEAR_CACHES,
    WIDE_HALO,
)
from hetmem._units import size_text, time_text

Route = Literal["copy", "zero_copy", "staged", "relayed"]
"""Streaming has two routes: kernels use `staged` chunks in pinned host memory, while `relayed`
chunks go on to the device."""

PLACEMENTS: dict[Route, Placement] = {
    "copy": "copy",
    "zero_copy": "zero_copy",
    "staged": "stream",
    "relayed": "stream",
}
_CUT: tuple[Route, ...] = ("staged", "relayed")
_HALO_SHARE = 8
"""A chain's chunk should be this many times as long as its halo."""


class Array(NamedTuple):
    """The facts of one argument."""

    name: str
    nbytes: int
    itemsize: int
    reads: bool
    writes: bool
    atomic: bool
    overwrites: bool
    touches: float | None
    sequential: bool
    placement: Placement
    """What the user asked for."""
    row_bytes: int | None
    """None if the array cannot be cut."""
    halo_rows: int = 0
    direct: bool = False
    """Whether the driver copies its host memory at full speed, with no staging."""
    not_in_place: str | None = None
    """Why a kernel cannot use its host memory."""
    to_share: int = 0
    """The bytes that the driver must be given before a kernel can."""
    stays: bool = False
    """Whether a copy on the device will serve later launches too."""
    off_device: int = 0
    off_host: int = 0
    device_bytes: int = 0
    """What a copy takes of the device's memory."""
    rent: float = 0.0
    """The seconds that it has cost so far to leave it on the host."""
    expected: int = 0
    """For a new buffer, how many launches those before it saw, or 0."""
    setup: float = 0.0
    """The host's own time for moving it now, less what that is likely to save it later."""
    has_paid: bool = False
    """Whether its rent, with that of the launches expected, has reached the price of moving it."""
    settled: Route | None = None
    """Where earlier launches left it, if nothing since calls for another choice."""
    obstacle: str | None = None
    """Why it cannot be cut, as words to follow its name."""
    private: bool = False
    """Whether it must be cut, since each chunk of a chain changes rows that others use."""
    lags: bool = False
    """Whether it is also read, so that a chunk goes back only after its neighbours have come."""
    local: bool = False
    """Whether it is a chain's temporary, which never moves."""


class Problem(NamedTuple):
    """The facts of one launch."""

    kernel: str
    where: str
    arrays: tuple[Array, ...]
    rows: int
    row_multiple: int
    operations: float | None
    room: int
    max_allocation: int
    unified: bool
    """Whether the device has no memory apart from the host's."""
    stages_in_place: bool
    host_atomics: bool = True
    pins: bool = False
    """Whether sharing host memory pins and maps its pages, as a GPU needs and a CPU does not."""
    launches: int = 1
    """How many kernels each chunk goes through."""
    rework: float = 0.0
    """How many rows' worth of work both of two neighbouring chunks do."""


class Choice(NamedTuple):
    routes: tuple[Route, ...]
    chunk_rows: int
    seconds: float
    device_bytes: int
    pace: int = 0
    """If not 0, how many work-items are to run at a time."""
    narrow: bool = False
    """Whether the device holds one chunk at a time, which can then be larger."""


def choose(problem: Problem, profile: Profile) -> list[Choice]:
    """The cheapest choice, then those close enough that only real launches can rank them."""
    options = [[a.settled] if a.settled else _options(a, problem) for a in problem.arrays]
    for array, routes in zip(problem.arrays, options, strict=True):
        if not routes:
            raise UnsupportedError(
                f"`{array.name}` cannot be used in place on {problem.where}: "
                f'{array.not_in_place}. Use placement="auto" or "copy".'
            )
    streamed = [array for array in problem.arrays if array.placement == "stream"]
    if streamed and all(array.row_bytes is None for array in streamed):
        raise UnsupportedError(
            f"kernel `{problem.kernel}` cannot be streamed: the accesses to "
            f"{', '.join(f'`{array.name}`' for array in streamed)} do not follow the index. "
            f'Use placement="auto" or "copy".{_obstacles(streamed)}'
        )
    found = _search(problem, profile, options)
    if found[0].seconds == inf:
        forced = any(array.placement != "auto" for array in problem.arrays)
        way_out = 'use placement="auto"' if forced else "split the arrays that cannot be streamed"
        least = min(choice.device_bytes for choice in found)
        raise OutOfMemoryError(
            f"kernel `{problem.kernel}` needs {size_text(least)} on {problem.where}, which has "
            f"room for {size_text(problem.room)}, and for {size_text(problem.max_allocation)} in "
            f"one block. Raise memory_limit, free allocations, or {way_out}."
            f"{_obstacles([array for array in problem.arrays if array.device_bytes])}"
        )
    best = found[0]
    repins = problem.pins and any(array.to_share and not array.stays for array in problem.arrays)
    routes = [r for array, r in zip(problem.arrays, best.routes, strict=True) if not array.local]
    if problem.unified and not repins and all(route == "zero_copy" for route in routes):
        return [best]
    known = all(array.touches is not None for array in problem.arrays)
    limit = best.seconds * (CLOSE if known else CLOSE_IF_UNKNOWN)
    return [best, *[choice for choice in found[1:] if choice.seconds < limit][:MOST_RIVALS]]


def _obstacles(arrays: Sequence[Array]) -> str:
    """A line for each array that cannot be cut, the largest first."""
    whole = sorted((a for a in arrays if a.row_bytes is None), key=lambda a: -a.nbytes)
    return "".join(
        f"\n  `{array.name}` ({size_text(array.nbytes)}) {array.obstacle}"
        for array in whole
        if array.obstacle
    )


def _options(array: Array, problem: Problem) -> list[Route]:
    if array.local:
        return ["copy" if array.row_bytes is None else "relayed"]
    in_place: list[Route] = [] if array.not_in_place else ["zero_copy"]
    cut: list[Route] = []
    if array.row_bytes is not None:
        stages = problem.stages_in_place and (problem.host_atomics or not array.atomic)
        cut = ["staged", "relayed"] if stages else ["relayed"]
    if array.private:
        return cut
    if array.placement in ("copy", "zero_copy"):
        return ["copy"] if array.placement == "copy" else in_place
    if array.placement == "stream" and cut and array.halo_rows < max(WIDE_HALO, problem.rows // 8):
        return cut
    return [*in_place, "copy", *cut] if problem.unified else ["copy", *in_place, *cut]


def _search(problem: Problem, profile: Profile, options: list[list[Route]]) -> list[Choice]:
    """Each route for all that can take it, and the best mixture near each, the cheapest first."""
    tried: dict[tuple[Route, ...], Choice] = {}

    def cost(routes: tuple[Route, ...]) -> tuple[float, int]:
        if routes not in tried:
            tried[routes] = estimate(problem, profile, routes)
        choice = tried[routes]
        return choice.seconds, choice.device_bytes if choice.seconds == inf else 0

    def improved(routes: tuple[Route, ...], free: Sequence[int]) -> tuple[Route, ...]:
        for n in (*free, *free):
            changed = [(*routes[:n], route, *routes[n + 1 :]) for route in options[n]]
            routes = min([routes, *changed], key=cost)
        return routes

    uniform, mixed = [], []
    for wanted in ("zero_copy", "copy", *_CUT) if problem.unified else PLACEMENTS:
        start = tuple(wanted if wanted in routes else routes[0] for routes in options)
        uniform.append(improved(start, [n for n, route in enumerate(start) if route != wanted]))
        mixed.append(improved(uniform[-1], range(len(options))))
    ranked = sorted(dict.fromkeys([*uniform, min(mixed, key=cost)]), key=cost)
    return [tried[routes] for routes in ranked]


def _transfer(nbytes: float, rate: float, direct: bool, profile: Profile) -> float:
    if not nbytes:
        return 0.0
    # Staging and the bus overlap, but they compete for the host's memory and so gain little by it.
    return profile.copy_latency + nbytes / rate + (0 if direct else nbytes / profile.host_copy_rate)


def moving_cost(array: Array, profile: Profile) -> float:
    """What it takes to bring an array to the device, and what the kernel writes of it back."""
    inbound = 0 if array.overwrites else array.off_device
    outbound = array.nbytes if array.writes else 0
    if array.stays and array.writes:
        outbound = array.off_device  # the rest would have to come back anyway
    uploading = _transfer(inbound, profile.upload_rate, array.direct, profile)
    return uploading + _transfer(outbound, profile.download_rate, array.direct, profile)


def _traffic(array: Array) -> float:
    return array.nbytes if array.touches is None else array.touches * array.itemsize


def _bus_traffic(array: Array) -> float:
    """Less what a GPU's nearest caches serve: a small table, and an element's close neighbours."""
    traffic = _traffic(array)
    if array.writes:
        return traffic
    if array.nbytes <= NEAR_CACHE:
        traffic = min(traffic, array.nbytes * NEAR_CACHES)
    if array.row_bytes and array.row_bytes * (array.halo_rows + 1) <= CACHE_LINE:
        traffic = min(traffic, array.nbytes * (1 + array.row_bytes * array.halo_rows / CACHE_LINE))
    return traffic


def _bus(array: Array, unified: bool, profile: Profile) -> tuple[float, float]:
    """The seconds of reading and of writing, for a kernel that uses host memory."""
    if unified:
        return 0.0, 0.0
    traffic = _bus_traffic(array)
    reading, writing = traffic / profile.in_place_read_rate, traffic / profile.in_place_write_rate
    if array.atomic or not array.sequential:
        scattered = traffic / array.itemsize * profile.scatter_latency
        reading = writing = max(reading, scattered * (ATOMIC_PENALTY if array.atomic else 1))
    if array.reads and array.writes:
        return reading / 2, writing / 2
    return (0.0, writing) if array.writes else (reading, 0.0)


def rent(array: Array, unified: bool, profile: Profile) -> float:
    """What one launch loses by using an array in place rather than on the device."""
    return sum(_bus(array, unified, profile))


def price(array: Array, profile: Profile) -> float:
    """The rent that pays for a buffer's transfers. Estimates this close count as equal."""
    return 0.9 * moving_cost(array, profile)


def _compute(problem: Problem, profile: Profile) -> float:
    work = (problem.operations or 0) / 4 + sum(map(_traffic, problem.arrays))
    return work / profile.device_rate


def _overlap(problem: Problem, profile: Profile, cut: Sequence[tuple[Array, Route]]) -> float:
    """The seconds that each boundary between two chunks costs, for its halos."""
    halos = sum((a.row_bytes or 0) * a.halo_rows for a, _ in cut if not a.overwrites)
    return halos / profile.upload_rate + _compute(problem, profile) * problem.rework / problem.rows


def why_not_chained(problem: Problem, profile: Profile) -> str | None:
    """Why a chain should rather be cut in two, or None if its halos are worth their cost."""

    def leanest(array: Array) -> Route:
        options = _options(array, problem) or ["copy"]
        if "zero_copy" in options and (problem.unified or "relayed" not in options):
            return "zero_copy"
        return "relayed" if "relayed" in options and array.device_bytes else options[0]

    routes = tuple(map(leanest, problem.arrays))
    choice = estimate(problem, profile, routes)
    if choice.seconds == inf:
        return f"a chunk with its halos would not fit in {size_text(problem.room)}"
    cut = [pair for pair in zip(problem.arrays, routes, strict=True) if pair[1] == "relayed"]
    waste = _overlap(problem, profile, cut) * (ceil(problem.rows / choice.chunk_rows) - 1)
    another = sum(
        array.nbytes * (1 / profile.upload_rate + 1 / profile.download_rate)
        for array, _ in cut
        if array.writes or array.local
    )
    if problem.rework and waste > another:
        return "a deeper halo would cost more than another pass"
    return None


def estimate(problem: Problem, profile: Profile, routes: tuple[Route, ...]) -> Choice:
    serial = profile.launch_latency * (0.7 + 0.3 * problem.launches)
    packing = unpacking = upload = download = reading = writing = 0.0
    compute = _compute(problem, profile)
    whole = copies = tables = 0
    too_large = False
    cut = []
    for array, route in zip(problem.arrays, routes, strict=True):
        if route == "copy":
            serial += 0.0 if array.has_paid else moving_cost(array, profile) + array.setup
            whole += array.device_bytes
            too_large |= array.device_bytes > problem.max_allocation
        elif not array.overwrites:
            serial += _transfer(array.off_host, profile.download_rate, array.direct, profile)
        elif array.stays and array.off_host:
            serial += profile.copy_latency  # its next reader on the device would fetch it back
        if route in ("zero_copy", "staged"):
            reads, writes = _bus(array, problem.unified, profile)
            reading, writing = reading + reads, writing + writes
        tables += route == "zero_copy" and array.reads and array.row_bytes is None
        if route == "zero_copy" and array.to_share and not (problem.unified and array.stays):
            serial += profile.share_latency + array.to_share / profile.share_rate
        if route not in _CUT:
            continue
        cut.append((array, route))
        inbound, outbound = array.nbytes * (not array.overwrites), array.nbytes * array.writes
        if array.stays and array.placement == "auto":
            # A later launch would move it again.
            serial += 2 * moving_cost(array, profile) + max(array.setup, 0.0)
        if route == "staged" or not array.direct:
            packing += inbound / profile.host_copy_rate
            unpacking += outbound / profile.host_copy_rate
        if route == "relayed":
            upload += inbound / profile.upload_rate
            download += outbound / profile.download_rate
            copies += bool(inbound) + bool(outbound)

    def both_ways(up: float, down: float) -> float:
        shared = up * profile.in_place_read_rate + down * profile.in_place_write_rate
        return max(up, down, shared / profile.in_place_duplex_rate)

    # In a chain, one kernel reads across the bus and a later one writes.
    bus = both_ways(reading, writing) if problem.launches == 1 else reading + writing
    kernel = max(compute, bus) + 0.1 * min(compute, bus)  # the two never overlap wholly
    pace = _pace(problem, profile, routes) if min(reading, writing) > 8 * compute else 0
    if not cut:
        fits = whole <= problem.room and not too_large
        return Choice(routes, problem.rows, serial + kernel if fits else inf, whole, pace)

    stages = packing + upload + kernel + download + unpacking
    steady = max(packing + unpacking, kernel, both_ways(upload + reading, download + writing))
    if problem.unified:
        steady = stages
    each = 0.3 * profile.launch_latency * problem.launches + 2 * copies * profile.copy_latency
    overlap = _overlap(problem, profile, cut)
    chunks = round(sqrt(max(stages - steady, 0) / (each + overlap * bool(problem.rework))))
    wanted, room = ceil(problem.rows / max(1, chunks)), problem.room - whole
    rows, ring, fits = _fit(problem, cut, wanted, room, DEPTH)
    # Where halos would fill a good part of each chunk, fewer bytes are worth more than overlap.
    cramped = rows < min(wanted, _HALO_SHARE * max(array.halo_rows for array, _ in cut))
    narrow = problem.launches > 1 and (cramped or not fits)
    if narrow:
        rows, ring, fits = _fit(problem, cut, wanted, room, 1)
        steady = max(steady, upload + kernel + download)
    chunks = ceil(problem.rows / rows)
    seconds = serial + steady + (stages - steady) / chunks + each * (chunks - 0.8)
    # Each chunk fetches a table anew, and its reads wait behind the uploads.
    refetching = tables * profile.copy_latency if upload and not problem.unified else 0.0
    seconds += (overlap + refetching) * (chunks - 1)
    seconds = seconds if fits and not too_large else inf
    return Choice(routes, rows, seconds, whole + ring, pace, narrow)


def _pace(problem: Problem, profile: Profile, routes: tuple[Route, ...]) -> int:
    """How many items should run at a time, for a kernel that reads and writes across the bus.

    A GPU starts all the items of a short launch together, and their writes then queue behind all
    their reads. With just enough to keep the bus busy, its two directions overlap.
    """
    pairs = zip(problem.arrays, routes, strict=True)
    across = [array for array, route in pairs if route in ("zero_copy", "staged")]
    if any(array.atomic or array.touches is None or not array.sequential for array in across):
        return 0
    inputs = [array for array in across if array.reads]
    wave = 1 << max(16, round(log2(profile.in_place_read_rate * IN_FLIGHT)))
    if not wave < sum(map(_bus_traffic, inputs)) <= MOST_WAVES * wave:
        return 0
    return wave // min(8, *(array.itemsize for array in inputs))


def _fit(
    problem: Problem, cut: list[tuple[Array, Route]], rows: int, room: int, depth: int
) -> tuple[int, int, bool]:
    """Rows for a chunk, near `rows`; the device memory that they take; and whether they fit.

    The device holds `depth` chunks of each array, but only one of a temporary.
    """
    sizes = [(array.row_bytes or 1, array.halo_rows, route) for array, route in cut]
    relayed = [size for size in sizes if size[2] == "relayed"]
    staged = [size for size in sizes if size[2] == "staged"]
    moving = [size for size, (array, _) in zip(sizes, cut, strict=True) if not array.local]
    halo = max(halo for _, halo, _ in sizes)
    least = min(max(array.halo_rows * array.lags for array, _ in cut), problem.rows)

    def within(budget: int, some: list[tuple[int, int, Route]]) -> int:
        halos = sum(row * halo for row, halo, _ in some)
        return (budget - halos) // sum(row for row, _, _ in some) if some else problem.rows

    def blocks(count: int) -> list[tuple[int, int, Route]]:
        return relayed + [size for size in moving if size[2] == "relayed"] * (count - 1)

    rows = min(
        rows, within(LARGEST_RING // DEPTH, moving), *(within(LARGEST_SLOT, [s]) for s in sizes)
    )
    # With fewer, most of what moves would be halo.
    rows = max(rows, halo * (_HALO_SHARE // 2 if problem.rework else 1))
    most = min(
        within(room * 7 // 8 - 256 * len(blocks(depth)), blocks(depth)),  # the pool rounds sizes up
        within(LARGEST_RING // DEPTH, staged),
        *(within(problem.max_allocation, [size]) for size in relayed),
    )
    step = problem.row_multiple
    rows = max(min(rows, most) // step, 1) * step
    if rows < problem.rows:
        step *= 1024 if rows >= step * 16384 else 1  # keeps every chunk's start aligned
        even = ceil(problem.rows / ceil(problem.rows / rows) / step) * step
        rows = even if even <= most else rows // step * step
    rows = min(max(rows, least), problem.rows)
    slots = min(DEPTH, ceil(problem.rows / rows))
    ring = sum(row * (rows + halo) for row, halo, _ in blocks(min(slots, depth)))
    on_host = slots * sum(row * (rows + halo) for row, halo, _ in staged)
    fits = ring <= room and on_host <= LARGEST_RING and rows * 16 >= min(halo, problem.rows)
    return rows, ring, fits and (not least or rows <= most)


def explain(problem: Problem, profile: Profile, choice: Choice) -> list[str]:
    """For each argument, why it is placed so, with the launch's estimate under each placement."""
    reasons, besides = [], ""
    if problem.unified:  # the kernel takes as long wherever its data is, and would hide the rest
        profile, besides = replace(profile, device_rate=inf), ", each plus the kernel's time"
    for n, (array, route) in enumerate(zip(problem.arrays, choice.routes, strict=True)):
        free = array._replace(placement="auto")
        times: dict[Placement, float] = {}
        for other in _options(free, problem):
            routes = tuple(
                other if k == n or (old == route and other in _options(peer, problem)) else old
                for k, (peer, old) in enumerate(zip(problem.arrays, choice.routes, strict=True))
            )
            seconds = estimate(problem, profile, routes).seconds
            times[PLACEMENTS[other]] = min(seconds, times.get(PLACEMENTS[other], inf))
        estimates = ", ".join(
            f"{name} {'does not fit' if seconds == inf else time_text(seconds)}"
            for name, seconds in sorted(times.items(), key=lambda item: item[1])
        )
        reasons.append("; ".join([*_facts(array, route), f"estimates: {estimates}{besides}"]))
    return reasons


def _facts(array: Array, route: Route) -> list[str]:
    facts = [f"{array.placement} was asked for"] if array.placement != "auto" else []
    if array.touches is None:
        facts.append("the data decides how often it is touched")
    else:
        often = _traffic(array) / array.nbytes
        facts.append(
            f"each byte is touched {often:,.0f}x"
            if often >= 100
            else f"each byte is touched {often:.3g}x"
        )
    if array.overwrites:
        facts.append("it is wholly overwritten")
    if array.stays and route == "copy":
        facts.append("it stays on the device" if array.off_device else "nothing has to move")
    if array.rent > 0:
        facts.append(f"leaving it on the host has cost {time_text(array.rent)}")
    if array.expected:
        launches = f"{array.expected} launch{'es' * (array.expected > 1)}"
        facts.append(f"the last buffers in its place saw {launches}")
    if array.has_paid:
        facts.append("using it in place costs as much as moving it")
    if array.row_bytes is None and array.placement == "stream":
        facts.append("its accesses do not follow the index, so it is placed whole")
    if array.not_in_place and array.placement == "auto":
        facts.append(f"no zero_copy, as {array.not_in_place}")
    return facts
