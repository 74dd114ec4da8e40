"""Measuring a cell: every placement of one workload, at one size, on one kind of data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import hetmem as hm
from hetmem._bench.case import PLACEMENTS, Arena, Case, Data, Placement
from hetmem._bench.results import Decision, Result
from hetmem._bench.timing import SETTLING_RUNS, Rival, Timing, race, recording_failure
from hetmem._bench.workloads import Problem, Workload
from hetmem._units import time_text


def rival(case: Case, placement: Placement) -> Rival:
    return Rival(
        run=case.runner(placement),
        reset=case.reset,
        poison=case.poison,
        check=case.check,
        warm_ups=SETTLING_RUNS if placement in ("auto", "stream") else 1,
        may_drop=placement != "auto",
    )


def measure(
    arena: Arena,
    workload: Workload,
    problem: Problem,
    nbytes: int,
    data: Data = "pageable",
    *,
    budget: float = 0.5,
    placements: Sequence[Placement] = PLACEMENTS,
    traced: Collection[str] = PLACEMENTS,
    skip: Mapping[str, str] | None = None,
) -> list[Result]:
    """Give a result for each placement. `skip` gives reasons not to run some.

    Those in `traced` run once more, untimed, to learn what they move and why.
    """
    timings = {name: Timing("skipped", why) for name, why in (skip or {}).items()}
    wanted = [placement for placement in placements if placement not in timings]
    traces = {}
    whole = Timing()
    if wanted:
        with recording_failure(whole), Case(arena, problem, data) as case:
            timings |= race({placement: rival(case, placement) for placement in wanted}, budget)
            for placement in wanted:
                if placement in traced and timings[placement].status == "ok":
                    with recording_failure(timings[placement]):
                        case.reset()
                        with hm.trace() as trace:
                            case.run(placement)
                        traces[placement] = trace
    results = []
    for placement in placements:
        timing = timings.get(placement, whole)
        result = Result(
            accelerator=arena.acc.id,
            workload=workload.name,
            reuse=workload.reuse,
            nbytes=nbytes,
            data=data,
            placement=placement,
            status=timing.status,
            reason=timing.reason,
            seconds=timing.seconds,
            samples=tuple(timing.samples),
        )
        if placement in traces:
            seen = traces[placement]
            decisions = (Decision(d.argument, d.placement, d.reason) for d in seen.decisions)
            result = replace(
                result,
                bytes_to_device=seen.bytes_to_device,
                bytes_to_host=seen.bytes_to_host,
                decisions=tuple(dict.fromkeys(decisions)),
            )
        results.append(result)
    return results


class Forecast:
    """Foresees from a smaller cell which runs of a larger one are not worth their time.

    A launch cannot be stopped once it has begun, and some take minutes: atomics into host memory
    across a bus, say. Keep one forecast for each accelerator, workload and kind of data.
    """

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, float]] = {}

    def learn(self, cell: Sequence[Result]) -> None:
        self._latest |= {r.placement: (r.nbytes, min(r.samples)) for r in cell if r.samples}

    def seconds(self, nbytes: int) -> dict[str, float]:
        """Each placement's time for one run. Every workload's work is linear in its size."""
        return {name: time * nbytes / size for name, (size, time) in self._latest.items()}

    def hopeless(self, nbytes: int, loser: float, winner: float) -> dict[str, str]:
        """Reasons to skip: a forced placement that is over `loser` seconds and thrice the best;
        `auto` if it is far over `winner`; and all if even the best is over `winner`."""
        times = self.seconds(nbytes)
        best = min((time for name, time in times.items() if name != "auto"), default=0.0)
        if best > winner:
            return dict.fromkeys(PLACEMENTS, _too_slow(best))
        return {
            name: _too_slow(time)
            for name, time in times.items()
            if time > (4 * winner if name == "auto" else max(loser, 3 * best))
        }


def _too_slow(seconds: float) -> str:
    return f"over the time budget: going by a smaller size, a run takes {time_text(seconds)}"
