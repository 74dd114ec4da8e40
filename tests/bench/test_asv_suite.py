"""The suite as asv finds and runs it, in a repository that is not hetmem's."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import hetmem as hm
from hetmem._bench import tracking
from hetmem._bench.case import Arena
from hetmem._bench.scenarios import parts, peers
from hetmem._bench.timing import Contest, Timing
from hetmem._bench.worker import Worker, WorkerError
from hetmem._cli import main
from tests.bench.result_files import commit

SIZE = 16 << 10
RELEASED = Path(__file__).with_name("asv-0.1.0")
"""What release 0.1.0 stored, with the smoke grid on cpu:1."""
OWN = """
import numpy as np
import hetmem as hm
from hetmem.bench import Workload, asv_class

@hm.kernel
def bump(i, x):
    x[i] += 1

def run(queue, x):
    queue.parallel_for(len(x), bump, x)

Narrow = asv_class(Workload(run, lambda nbytes: np.zeros(nbytes // 4, "int32")))

class Pair(asv_class(Workload(run, lambda nbytes: np.zeros(2, "int32")))):
    version = "2"
"""
DISCOVER = "import sys, asv_runner.discovery as d; d.list_benchmarks('benchmarks', sys.stdout)"


@pytest.fixture
def python(tmp_path):
    pytest.importorskip("asv")
    (tmp_path / "benchmarks").mkdir()
    files = {"__init__": "", "any_name": "from hetmem.bench.suite import *", "own": OWN}
    for name, text in files.items():
        (tmp_path / "benchmarks" / f"{name}.py").write_text(text)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HETMEM_BENCH")}
    environment |= {"HOME": str(tmp_path), "HETMEM_EXPECT": "", "HETMEM_BENCH_GRID": "smoke"}
    environment |= {"ASV_PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}

    def run(*arguments, **variables):
        options = {"cwd": tmp_path, "env": environment | variables, "text": True}
        return subprocess.run([sys.executable, *arguments], capture_output=True, **options)

    return partial(run, HETMEM_BENCH_ACCELERATORS="cpu:1")


def test_the_released_benchmarks_keep_their_names_parameters_and_versions(python):
    done = python("-c", DISCOVER)
    assert done.returncode == 0, done.stderr
    found = {benchmark["name"]: benchmark for benchmark in json.loads(done.stdout)}
    released = json.loads((RELEASED / "benchmarks.json").read_text())
    assert released.pop("version") == 2 and len(released) == 11
    for name, old in released.items():
        keys = ["version", "unit", "type", "param_names", *["params"] * ("RoundTrip" not in name)]
        assert {key: found[name][key] for key in keys} == {key: old[key] for key in keys}
    assert {"'hetmem'", "'limit'"} < set(found["peers.RoundTrip.track_time"]["params"][1])
    assert found["own.Narrow.track_time"]["params"][3] == ["'Narrow'"]
    moved = found["own.Pair.track_bytes_moved"]
    assert (moved["unit"], moved["version"], moved["params"][3]) == ("bytes", "2", ["'Pair'"])


def test_the_released_results_open_in_the_report(capsys):
    assert main(["report", str(RELEASED), "--json", "--strict", "--expect", "cpu"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["problems"] == [] and document["winners"][0]["workload"] == "touch_once"
    assert len({row["benchmark"] for row in document["results"]}) == 11


@pytest.mark.long
def test_asv_continues_the_released_series_and_measures_each_workload(python, tmp_path, capsys):
    conf = {"version": 1, "project": "mine", "repo": ".", "branches": ["HEAD"]}
    (tmp_path / "asv.conf.json").write_text(
        json.dumps(conf | {"results_dir": "results", "environment_type": "existing"})
    )
    commit(tmp_path, "Start")
    python("-m", "asv", "machine", "--yes").check_returncode()
    done = python(
        "-m", "asv", "run", "--python=same", "--set-commit-hash=HEAD", "-e", "-b", "^(?!programs)"
    )
    assert done.returncode == 0, done.stdout
    (stored,) = (tmp_path / "results").glob("*/*-*.json")
    new, old = (json.loads(f.read_text()) for f in (stored, *RELEASED.glob("*/*.json")))
    here = {"params": new["params"], "env_name": new["env_name"], "date": 0}
    stored.with_name("old.json").write_text(json.dumps(old | here))
    assert main(["report", str(tmp_path / "results"), "--json", "--expect", "cpu"]) == 0
    rows = [row for row in json.loads(capsys.readouterr().out)["results"] if row["status"] == "ok"]
    keys = (
        "benchmark",
        "accelerator",
        "device",
        "placement",
        "workload",
        "nbytes",
        "data",
        "variant",
    )
    before, now = (
        {
            tuple(map(row.get, keys)): row["value"]
            for row in rows
            if row["commit"] == run["commit_hash"]
        }
        for run in (old, new)
    )
    assert len(before) > 25 and {key for key in before if key not in now} == set()
    moved = {key[4]: now[key] for key in now if "bytes_moved" in key[0] and key[3] == "copy"}
    assert moved == {"touch_once": 128 << 10, "Narrow": 128 << 10, "Pair": 16}


def test_an_expected_backend_that_is_absent_fails_the_run(python):
    done = python("-c", DISCOVER, HETMEM_EXPECT="cuda", HETMEM_DISABLE="cuda")
    assert done.returncode != 0 and "HETMEM_DISABLE" in done.stderr


def test_each_run_has_a_cache_with_the_profiles_and_no_kernel(tmp_path, monkeypatch):
    for name in ("kernels", "profiles"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    monkeypatch.setenv("HETMEM_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tracking.Scenario().setup_cache()
    assert [file.parent.name for file in Path(folder).glob("*/*")] == ["profiles"]
    assert tracking.worker_in(folder)._environment["HETMEM_CACHE_DIR"] == folder


@pytest.mark.parametrize(
    ("prepare", "cell", "names"),
    [
        (peers.round_trip, [SIZE], ["hetmem", "hetmem_pinned", "numpy"]),
        (parts.transfer, ["shared", "pinned", SIZE], ["upload", "download"]),
        (parts.allocation, ["device", SIZE], ["pool", "driver"]),
        (parts.alignment, ["copy", SIZE], ["aligned", "unaligned"]),
        (parts.spaces, [SIZE], ["global", "constant", "local"]),
        (parts.launch, [], ["queued", "waited", "ndarrays"]),
    ],
)
def test_each_scenario_gives_checked_samples(prepare, cell, names):
    timings = Contest(prepare, Arena(hm.accelerator("cpu:1")), *cell).once(names, 0)
    assert [(t.status, len(t.samples)) for t in timings.values()] == [("ok", 1)] * len(names)


def test_a_worker_that_dies_is_reported_and_replaced():
    with Worker() as worker:
        assert worker.call(print, "a driver's noise") is None
        with pytest.raises(WorkerError, match="ended with status 7"):
            worker.call(os._exit, 7)
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.call(int, "x")
        worker.patience = 0.05
        with pytest.raises(WorkerError, match=r"no answer in 0\.05 s"):
            worker.call(time.sleep, 60)


def pooled(*timings):
    return tracking.Figure().read(tracking._pooled([{("a",): t} for t in timings]), ("a",))


def test_each_process_has_an_equal_share_of_the_samples():
    found = pooled(Timing(samples=[1] * 9), Timing("skipped"), Timing(samples=[5, 5]))
    assert found["samples"] == [1, 1, 5, 5]


@pytest.mark.parametrize(
    ("timings", "words"),
    [
        ([Timing("skipped", "not in place")], "no numbers at all: not in place"),
        ([Timing(samples=[1.0]), Timing("wrong", "element 3 is 0")], "element 3"),
    ],
)
def test_a_wrong_result_or_no_number_at_all_is_a_failure(timings, words):
    with pytest.raises(RuntimeError, match=words):
        pooled(*timings)
