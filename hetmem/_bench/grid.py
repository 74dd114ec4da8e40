"""The values of the suite's parameters: what is installed, narrowed by the environment."""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import hetmem as hm
from hetmem._bench.case import DATA
from hetmem._bench.scenarios.peers import PEERS
from hetmem._bench.worker import Worker
from hetmem._bench.workloads import WORKLOADS
from hetmem._folders import store


@dataclass(frozen=True)
class Grid:
    sizes: tuple[str, ...]
    workloads: tuple[str, ...]
    data: tuple[str, ...]
    budget: float = 0.1
    """Seconds of timing for the rivals of one cell together."""
    patience: float = 0.5
    """Seconds for one run, beyond which a rival that is far behind is skipped."""
    passes: int = 3
    """How many processes measure each cell, one after another, unless that takes long."""
    accelerators: tuple[str, ...] = ()
    """Such as "cuda:0 (NVIDIA H100)". asv's machine has no field for a GPU, so with the name here
    a new card starts a new history."""
    peers: tuple[str, ...] = ()


_GRIDS = {
    "smoke": Grid(("64KiB",), ("touch_once",), ("pageable",), budget=0.01, passes=1),
    "quick": Grid(("64KiB", "4MiB"), ("touch_once", "passes_8", "gather"), ("pageable",)),
    "gate": Grid(("1MiB",), ("touch_once", "passes_8", "solver"), DATA),
    "full": Grid(("64KiB", "1MiB", "8MiB", "64MiB"), tuple(WORKLOADS), DATA, patience=0.25),
}


class Params(Sequence[Any]):
    """A benchmark's `params`. The drivers are asked only when asv reads them."""

    def __init__(self, values: Callable[[Grid], list[Any]]) -> None:
        self._values = values

    def __getitem__(self, at: Any) -> Any:
        return self._values(grid())[at]

    def __len__(self) -> int:
        return len(self._values(grid()))


def nbytes(size: str) -> int:
    match = re.fullmatch(r"([1-9]\d{0,5})([KMG])iB", size)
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
    chosen = list(dict.fromkeys(map(str.lower, listed(variable))))
    if unknown := [word for word in chosen if word not in valid]:
        raise ValueError(f"{variable} names {unknown[0]!r}. Choose from: {', '.join(valid)}.")
    return tuple(chosen) or default


def survey(selectors: list[str]) -> dict[str, list[str]]:
    """What there is to measure. It starts drivers. A selector that finds nothing raises."""
    for selector in listed("HETMEM_EXPECT"):
        hm.accelerator(selector)
    found = dict.fromkeys(map(hm.accelerator, selectors)) or hm.accelerators()
    return {
        "accelerators": [f"{acc.id} ({acc.name})" for acc in found],
        "peers": [name for name in PEERS if name == "limit" or find_spec(name.split("_")[0])],
    }


def narrowed(found: dict[str, list[str]], default: str) -> Grid:
    base = _GRIDS[_chosen("HETMEM_BENCH_GRID", _GRIDS, (default,))[0]]
    return replace(
        base,
        sizes=tuple(sorted(listed("HETMEM_BENCH_SIZES") or base.sizes, key=nbytes)),
        workloads=_chosen("HETMEM_BENCH_WORKLOADS", WORKLOADS, base.workloads),
        data=_chosen("HETMEM_BENCH_DATA", DATA, base.data),
        accelerators=tuple(found["accelerators"]),
        peers=tuple(found["peers"]),
    )


@cache
def grid() -> Grid:
    """Asking the drivers is slow, so asv's discovery leaves the answer for the runs after it."""
    selectors, folder = listed("HETMEM_BENCH_ACCELERATORS"), os.environ.get("ASV_CONF_DIR", "")
    key = repr((platform.node(), selectors, listed("HETMEM_DISABLE"))).encode()
    note = Path(folder, ".asv", f"grid-{hashlib.sha256(key).hexdigest()[:12]}.json")
    if folder and sys.argv[1:2] not in (["discover"], ["check"]) and note.exists():
        return narrowed(json.loads(note.read_bytes()), "quick")
    with Worker() as worker:
        found = worker.call(survey, selectors)
    if folder:
        store(note, json.dumps(found).encode())
    return narrowed(found, "quick")
