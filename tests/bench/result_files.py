"""Result files as asv and `hetmem compare --json` write them, with figures known in advance."""

import itertools
import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest

TIME = "placement.Placement.track_time"
MOVED = "placement.Placement.track_bytes_moved"
TRIP = "peers.RoundTrip.track_time"
OLD, NEW = "a" * 40, "b" * 40
SIZES = {"1MiB": 1, "16MiB": 16}
PLACEMENTS = ["copy", "zero_copy", "stream", "auto"]
LIBRARIES = {"hetmem": 2, "hetmem_pinned": 1.25, "numpy": 12, "cupy": 8, "limit": 1}
COLUMNS = ["result", "params", "version", "started_at", "duration", "stats_q_25", "stats_q_75"]


def seconds(placement, size, workload, data):
    """Zero-copy wins one pass by 2x, copy wins eight by 4x, and auto loses 10%."""
    passes = int(workload.removeprefix("passes_"))
    cost = {"copy": 2, "zero_copy": passes, "stream": math.nan, "auto": 1.1 * min(2, passes)}
    return cost[placement] * SIZES[size] / 1000


def asv_run(
    folder,
    commit=OLD,
    *,
    machine="box",
    device="GPU",
    cpu="Chip",
    change=None,
    version="1",
    **times,
):
    """`change(benchmark, parameters, value)` gives the value to store instead."""
    cell = ["accelerator", "placement", "size", "workload", "data"]
    cells = [PLACEMENTS, list(SIZES), ["passes_1", "passes_8"], ["pinned"]]
    benchmarks = {
        TIME: (cell, "seconds", cells, seconds),
        MOVED: (cell, "bytes", cells, lambda p, size, *_: (p != "zero_copy") * SIZES[size] << 21),
        TRIP: (
            ["accelerator", "library", "size"],
            "seconds",
            [list(LIBRARIES), list(SIZES)],
            lambda library, size: LIBRARIES[library] * SIZES[size] / 1000,
        ),
    }
    date = times.get("date", 1_800_000_000_000 + int(commit[0], 16) * 60_000)
    index, results = {"version": 2}, {}
    for name, (names, unit, axes, figure) in benchmarks.items():
        index[name] = {"param_names": names, "unit": unit, "version": "1"}
        values = [
            change(name, found, figure(*found)) if change else figure(*found)
            for found in itertools.product(*axes)
        ]
        params = [[repr(value) for value in axis] for axis in ([f"cuda:0 ({device})"], *axes)]
        ends = [[v * k if isinstance(v, float) else None for v in values] for k in (0.98, 1.02)]
        results[name] = [values, params, version, times.get("measured", date), 1.0, *ends]
    path = Path(folder, machine, f"{commit[:8]}-env.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    Path(folder, "benchmarks.json").write_text(json.dumps(index))
    document = {
        "version": 2,
        "commit_hash": commit,
        "env_name": "env",
        "date": date,
        "params": {"machine": machine, "arch": "x86_64", "cpu": cpu, "num_cpu": "2"},
        "result_columns": COLUMNS,
        "results": results,
    }
    path.write_text(json.dumps(document))
    return path


def compare_run(path, *, machine="box", device="Reference", **first_result):
    document = json.loads((Path(__file__).parents[1] / "cli" / "compare-v1.json").read_text())
    document["machine"]["name"] = machine
    document["accelerators"][0]["name"] = device
    document["results"][0] |= first_result
    path.write_text(json.dumps(document))
    return path


def commit(folder, subject):
    """Commit all that is in a folder, which becomes a repository if it is none."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (
        ["init"],
        ["add", "."],
        ["commit", "--allow-empty", "--no-gpg-sign", "-m", subject],
    ):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
