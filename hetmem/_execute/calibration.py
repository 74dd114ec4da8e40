"""Measuring an accelerator's routes, and keeping the profile in the user's cache folder."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from hetmem._errors import HetmemError, OutOfMemoryError, UnsupportedError
from hetmem._execute import host
from hetmem._execute.engine import Engine
from hetmem._execute.executor import HostOperation, Operation, submit
from hetmem._execute.mover import bind
from hetmem._folders import cache_folder, fetch, store
from hetmem._locks import gate
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._placement import profile as profiles
from hetmem._placement.profile import Profile, first_guess
from hetmem._plan import builtin
from hetmem._plan.plan import reprice

_QUICK_SECONDS = 0.3
"""No further probe is begun after this long, which leaves time for one compile."""
_QUICK_BYTES = 8 << 20
_THOROUGH_BYTES = 128 << 20
_BUSY = 20
"""Latencies this many times the usual mean that the probes waited behind other work."""
_SMALL = 4096
_SCATTER_STRIDE = 320

Figures = dict[str, Any]


def _identity(engine: Engine) -> dict[str, object]:
    return {
        "backend": engine.backend,
        "name": engine.info.name,
        "driver": engine.info.driver,
        "type": engine.info.type,
        "cpus": host.usable_cpus(),
        "compiled_copy": host.COMPILED,
    }


def profile_path(engine: Engine) -> Path:
    key = hashlib.sha256(repr(_identity(engine)).encode()).hexdigest()[:24]
    return cache_folder() / "profiles" / f"{key}.json"


def ensure_profile(engine: Engine) -> Profile:
    """Load or measure the profile, once. Another thread, meanwhile, goes on with the defaults."""
    mine = False
    try:
        if not engine.calibrated and not engine.calibrating:
            mine = engine.calibrating = True
            if not _load(engine):
                with suppress(HetmemError):  # the launch will meet the fault itself, if it lasts
                    calibrate(engine, thorough=False)
            engine.calibrated = True
    finally:
        engine.calibrating = engine.calibrating and not mine
    profile: Profile = engine.profile
    return profile


def load_profile(engine: Engine) -> None:
    """Take up the stored profile, if there is one. The device is not started."""
    if not (engine.calibrated or engine.calibrating or engine.sought):
        engine.sought = True
        _load(engine)


def _load(engine: Engine) -> bool:
    stored = profiles.loads(fetch(profile_path(engine)) or b"", _identity(engine))
    if stored is not None:
        _adopt(engine, profiles.with_guesses(stored, first_guess(engine.info.type, engine.unified)))
    return stored is not None


def _adopt(engine: Engine, profile: Profile) -> None:
    engine.copier.threads = min(profile.threads, host.most_threads())
    with LOCK:
        forms = [form for held in list(engine.forms) if (form := held()) is not None]
        known = [recipes for form in forms for recipes in form.recipes.values()]
    for recipe in (recipe for recipes in known for recipe in recipes):
        if recipe.kernel.target is engine.target:
            reprice(recipe, profile)
    engine.profile, engine.calibrated = profile, True


def calibrate(
    engine: Engine, thorough: bool = True, progress: Callable[[str], None] | None = None
) -> Profile:
    """Measure, adopt and store a profile. A quick one leaves defaults for what it cannot reach."""
    job = HostOperation([], [], lambda job: _calibrate(job, engine, thorough, progress))
    job.retries = False
    with gate():
        submit(job)
    profile: Profile = engine.profile
    return profile


def _calibrate(
    job: Operation, engine: Engine, thorough: bool, progress: Callable[[str], None] | None
) -> None:
    job.start(engine)  # starts the driver's context, which the launch needs anyway
    deadline = perf_counter() + (float("inf") if thorough else _QUICK_SECONDS)
    wanted = _THOROUGH_BYTES if thorough else _QUICK_BYTES
    engine.pool.collect()
    free = engine.pool.limit - engine.pool.held + engine.pool.cached
    nbytes = min(wanted, free // 4, engine.info.limits.max_allocation) // _SMALL * _SMALL
    if nbytes < 64 * _SMALL:
        raise OutOfMemoryError(f"{engine.id} has too little free memory to be calibrated.")
    job.hold(probe := _Probe(job, engine, nbytes, 7 if thorough else 3))
    profile = replace(engine.profile, thorough=thorough, measured=())
    for number, (label, measure) in enumerate(probe.steps(thorough)):
        if number and perf_counter() > deadline:
            break
        if progress is not None:
            progress(label)
        with suppress(UnsupportedError):
            figures = measure(profile)
            profile = replace(profile, measured=(*profile.measured, *figures), **figures)
    usual = first_guess(engine.info.type, engine.unified)
    busy = not thorough and _was_disturbed(profile, usual, engine.info.type)
    profile = usual if busy else profile
    _adopt(engine, profile)
    # Figures from a device that is squeezed, or busy with other work, would mislead later programs.
    if nbytes >= _QUICK_BYTES and not busy:
        store(profile_path(engine), profiles.dumps(profile, _identity(engine)))


def _was_disturbed(profile: Profile, usual: Profile, device_type: str) -> bool:
    """Whether the probes waited behind other work: all of them, or so that figures disagree."""
    delay = max(
        profile.launch_latency / usual.launch_latency, profile.copy_latency / usual.copy_latency
    )
    if delay > _BUSY:
        return True
    if device_type != "discrete_gpu" or "in_place_duplex_rate" not in profile.measured:
        return False
    # Both ways together, a bus carries one to two times what its slower way does alone.
    both = profile.in_place_duplex_rate
    alone = min(profile.in_place_read_rate, profile.in_place_write_rate)
    return not alone / 2 < both < min(3 * alone, profile.device_rate)


class _Probe:
    def __init__(self, job: Operation, engine: Engine, nbytes: int, repeats: int) -> None:
        self._job = job
        self._copy = builtin.launcher(builtin.copy_elements, engine.target._replace(checked=False))
        self._engine = engine
        self._nbytes = nbytes
        self._repeats = repeats
        self._pageable = np.ones(nbytes, np.uint8)
        kinds = [engine.staging] * 2 if engine.staging else []
        blocks = [engine.pool.allocate(nbytes, kind) for kind in ("device", "device", *kinds)]
        self._device = blocks[:2]
        self._pinned = blocks[2:]
        self._spare = None if self._pinned else np.ones(nbytes, np.uint8)
        self._host = self._pinned[0].origin if self._pinned else host.address(self._spare)
        for site in self._pinned:
            host.copy(site.origin, host.address(self._pageable), nbytes, (), 1, False, 0)

    def steps(self, thorough: bool) -> Iterator[tuple[str, Callable[[Profile], Figures]]]:
        yield "copies", self._copies
        yield "the host copy", lambda _: self._host_copy(thorough)
        if self._engine.info.shares_host_memory:
            yield "sharing host memory", self._sharing
        if self._engine.unified and not thorough:
            return  # a kernel runs as fast on any of its memory, and its compiler may be slow
        yield "kernels", self._kernels
        if self._engine.staging == "host":
            yield "scattered reads", self._scatter

    def _best(self, action: Callable[[], object], repeats: int = 1) -> float:
        times = []
        for _ in range(self._repeats * repeats):
            began = perf_counter()
            action()
            times.append(perf_counter() - began)
        return min(times)

    def _command(self, name: str, *arguments: Any, repeats: int = 1) -> float:
        job, command = self._job, getattr(self._job.start(self._engine).stream, name)

        def run() -> None:
            job.call(command, *arguments)
            job.sync()

        return self._best(run, repeats)

    def _rate(self, seconds: float, latency: float, passes: int = 1) -> float:
        return passes * self._nbytes / max(seconds - latency, seconds / 4)

    def _copies(self, _: Profile) -> Figures:
        device, nbytes = self._device[0].span, self._nbytes
        latency = self._command("copy", self._host, device, _SMALL, repeats=3)
        return {
            "copy_latency": latency,
            "upload_rate": self._rate(self._command("copy", self._host, device, nbytes), latency),
            "download_rate": self._rate(self._command("copy", device, self._host, nbytes), latency),
        }

    def _host_copy(self, thorough: bool) -> Figures:
        most, spin = host.most_threads(), self._engine.copier.spin
        ends = (self._host, host.address(self._pageable), self._nbytes, ())

        def seconds(threads: int) -> float:
            return self._best(lambda: host.copy(*ends, threads, True, spin), 2)

        counts = sorted({most, *(most * n // 4 or 1 for n in (1, 2, 3) if thorough)})
        times = {threads: seconds(threads) for threads in counts}
        threads = next(n for n in counts if times[n] <= 1.02 * min(times.values()))
        return {"threads": threads, "host_copy_rate": self._rate(times[threads], 0)}

    def _sharing(self, _: Profile) -> Figures:
        pool, start = self._engine.pool, -(-host.address(self._pageable) // _SMALL) * _SMALL

        def share(nbytes: int) -> None:
            pool.share(start, start + nbytes, True, self._pageable)
            pool.collect()

        latency = self._best(lambda: share(_SMALL))
        if self._engine.info.type == "cpu":  # it has no pages to pin
            return {"share_latency": latency}
        rate = self._rate(self._best(lambda: share(self._nbytes - _SMALL)), latency)
        return {"share_latency": latency, "share_rate": rate}

    def _kernel(self, source: Site, target: Site, count: int, stride: int = 4) -> float:
        ends = (source.span, 0, (stride,), 8), (target.span, 0, (4,), 8)
        bound = bind(self._copy(4, (count,), ends, None))
        return self._command("launch", bound, repeats=3 if count <= _SMALL else 1)

    def _kernels(self, _: Profile) -> Figures:
        first, second = self._device
        latency = self._kernel(first, second, _SMALL // 4)

        def rate(source: Site, target: Site, passes: int = 1) -> float:
            return self._rate(self._kernel(source, target, self._nbytes // 4), latency, passes)

        figures = {"launch_latency": latency, "device_rate": rate(first, second, 2)}
        if self._engine.staging == "host":
            figures["in_place_read_rate"] = rate(self._pinned[0], first)
            figures["in_place_write_rate"] = rate(first, self._pinned[1])
            figures["in_place_duplex_rate"] = rate(self._pinned[0], self._pinned[1], 2)
        return figures

    def _scatter(self, profile: Profile) -> Figures:
        count = self._nbytes // _SCATTER_STRIDE
        seconds = self._kernel(self._pinned[0], self._device[0], count, _SCATTER_STRIDE)
        return {"scatter_latency": max(seconds - profile.launch_latency, seconds / 4) / count}
