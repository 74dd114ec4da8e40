"""The values of the suite's parameters: what is installed, narrowed by the environment."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from .client import Worker

PLACEMENTS = ("copy", "zero_copy", "stream", "auto")
DATA = ("pageable", "pinned", "resident")
KINDS = ("device", "host", "shared")
LAUNCHES = 50
"""How many tiny launches make one sample."""
LOOPS = {
    "step_subscript": 200,
    "temporary": 200,
    "element_read": 200,
    "new_length_16KiB": 50,
    "new_length_1MiB": 50,
    "fill": 200,
    "cupy_arrays": 200,
    "row_view": 200,
    "new_float": 200,
    "resident_table": 20,
    "step_condition": 200,
    "new_extent": 200,
    "exact_repeat": 200,
}
"""The everyday loops, and how many steps of each make one sample."""


@dataclass(frozen=True, kw_only=True)
class Grid:
    sizes: tuple[str, ...]
    workloads: tuple[str, ...]
    data: tuple[str, ...]
    budget: float
    """Seconds of timing for the rivals of one cell together."""
    patience: float
    """Seconds for one run, beyond which a rival that is far behind is skipped."""
    accelerators: tuple[str, ...] = ()
    """Such as "cuda:0 (NVIDIA H100)". asv's machine has no field for a GPU, so with the name here
    a new card starts a new history."""
    peers: tuple[str, ...] = ()


_GRIDS = {
    "smoke": Grid(
        sizes=("64KiB",), workloads=("touch_once",), data=("pageable",), budget=0.01, patience=0.5
    ),
    "quick": Grid(
        sizes=("64KiB", "4MiB"),
        workloads=("touch_once", "passes_8", "gather"),
        data=("pageable",),
        budget=0.1,
        patience=0.5,
    ),
    "gate": Grid(
        sizes=("1MiB",),
        workloads=("touch_once", "passes_8", "solver"),
        data=DATA,
        budget=0.1,
        patience=0.5,
    ),
    "full": Grid(
        sizes=("64KiB", "1MiB", "8MiB", "64MiB"), workloads=(), data=DATA, budget=0.1, patience=0.25
    ),
}


def nbytes(size: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([KMG])iB", size)
    count = int(match[1]) << 10 * (1 + "KMG".index(match[2])) if match else 0
    if not count or count % 4096:
        raise ValueError(f"{size!r} is not a multiple of 4KiB, written like 64KiB or 16MiB.")
    return count


def identifier(accelerator: str) -> str:
    return accelerator.partition(" ")[0]


def listed(variable: str) -> list[str]:
    words = (word.strip() for word in os.environ.get(variable, "").split(","))
    return list(dict.fromkeys(filter(None, words)))


def _chosen(variable: str, valid: Any, default: tuple[str, ...]) -> tuple[str, ...]:
    chosen = listed(variable)
    if unknown := [word for word in chosen if word not in valid]:
        raise ValueError(f"{variable} names {unknown[0]!r}. Choose from: {', '.join(valid)}.")
    return tuple(chosen) or default


@cache
def grid() -> Grid:
    base = _GRIDS[_chosen("HETMEM_BENCH_GRID", _GRIDS, ("quick",))[0]]
    found = _survey()
    workloads = tuple(found["workloads"])
    return replace(
        base,
        sizes=tuple(sorted(listed("HETMEM_BENCH_SIZES") or base.sizes, key=nbytes)),
        workloads=_chosen("HETMEM_BENCH_WORKLOADS", workloads, base.workloads or workloads),
        data=_chosen("HETMEM_BENCH_DATA", DATA, base.data),
        accelerators=tuple(f"{id} ({name})" for id, name in found["accelerators"].items()),
        peers=tuple(found["peers"]),
    )


def _survey() -> Any:
    """Asking the drivers is slow, so asv's discovery leaves the answer for the runs after it."""
    selectors = listed("HETMEM_BENCH_ACCELERATORS")
    note = None
    if folder := os.environ.get("ASV_CONF_DIR"):
        key = repr((platform.node(), selectors, listed("HETMEM_DISABLE")))
        note = Path(folder, ".asv", f"survey-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json")
        if sys.argv[1:2] != ["discover"] and note.exists():
            return json.loads(note.read_text())
    with Worker() as worker:
        found = worker.call("survey", selectors=selectors, expected=listed("HETMEM_EXPECT"))
    if note:
        note.parent.mkdir(exist_ok=True)
        draft = note.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(found))
        draft.replace(note)
    return found
