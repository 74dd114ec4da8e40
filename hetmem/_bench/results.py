"""What a comparison of placements found, and its versioned JSON."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._bench.timing import Decision, Status, Timing

FORMAT = "hetmem-compare"
VERSION = 1
TIE = 1.05
"""A lead below this ratio is no finding."""


@dataclass(frozen=True)
class Result:
    """One placement of one workload, at one size, on one accelerator."""

    accelerator: str
    workload: str
    reuse: float | None
    nbytes: int
    data: str
    placement: str
    status: Status
    reason: str = ""
    seconds: float | None = None
    """The median of the samples, if the status is "ok"."""
    samples: Sequence[float] = ()
    bytes_to_device: int | None = None
    bytes_to_host: int | None = None
    decisions: tuple[Decision, ...] = ()


def results_of(case: Sequence[Any], timings: Mapping[str, Timing]) -> list[Result]:
    """`case` has a result's fields up to the placement."""
    timed = attrgetter(*(field.name for field in fields(Result)[len(case) + 1 :]))
    rows: list[Any] = [(*case, placement, *timed(timing)) for placement, timing in timings.items()]
    return [Result(*row) for row in rows]


def ranking(cell: Iterable[Result]) -> list[tuple[float, Result]]:
    """The forced placements that gave right results, with their times, fastest first."""
    timed = [(r.seconds, r) for r in cell if r.placement != "auto" and r.seconds is not None]
    return sorted(timed, key=lambda entry: entry[0])


def tied(ranked: Sequence[tuple[float, Result]]) -> bool:
    """Whether the first two are within 5%, or the middle halves of their samples overlap."""
    if len(ranked) < 2:
        return False
    (fast, first), (slow, second) = ranked[:2]
    overlap = np.quantile(first.samples, 0.75) >= np.quantile(second.samples, 0.25)
    return slow < TIE * fast or bool(overlap)


def document(
    accelerators: Sequence[hm.Accelerator], results: Iterable[Result], file: str | None = None
) -> dict[str, Any]:
    """What `hetmem compare --json` prints."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": {
            "name": platform.node(),
            "arch": platform.machine(),
            "os": f"{platform.system()} {platform.release()}",
            "cpus": os.cpu_count(),
        },
        "file": file,
        "accelerators": [
            {"id": acc.id, "backend": acc.backend, "name": acc.name, "type": acc.type}
            for acc in accelerators
        ],
        "results": [asdict(result) for result in results],
    }
