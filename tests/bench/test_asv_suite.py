"""The suite under the real asv, and the harness that measures for it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import table
from benchmarks.harness.client import ROOT, Worker, WorkerError
from benchmarks.harness.grid import _GRIDS
from hetmem._cli import main

SIZE = 16 << 10


@pytest.fixture(scope="module")
def asv(tmp_path_factory):
    """asv in a repository of its own, where the only backend is a plugin of someone else's."""
    pytest.importorskip("asv")
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
    shutil.copy(ROOT / "asv.conf.json", folder)
    record = site / "extra-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[hetmem]\nextra = hetmem_cpu\n")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HETMEM_BENCH")} | {
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "HETMEM_DISABLE": "cpu,cuda,opencl,sycl",
        "HETMEM_EXPECT": "",
        "HETMEM_BENCH_GRID": "smoke",
    }

    def run(*command, **variables):
        return subprocess.run(
            command, cwd=folder, env=environment | variables, capture_output=True, text=True
        )

    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", "init").check_returncode()
    run("git", *author, "commit", "--allow-empty", "-m", "Start").check_returncode()
    run(sys.executable, "-m", "asv", "machine", "--yes").check_returncode()
    return folder, lambda *words, **variables: run(sys.executable, "-m", "asv", *words, **variables)


def test_a_plugin_is_measured_by_itself_and_the_report_reads_the_results(asv, capsys):
    folder, run = asv
    method = "--launch-method=forkserver" if os.name == "posix" else "--launch-method=spawn"
    done = run("run", "--python=same", "--set-commit-hash=HEAD", "-e", "-b", "Placement", method)
    assert done.returncode == 0, done.stdout
    assert main(["report", str(folder / ".asv/results"), "--json", "--expect", "extra"]) == 0
    document = json.loads(capsys.readouterr().out)
    moved = {
        (row["accelerator"], row["placement"]): row["value"]
        for row in document["results"]
        if row["unit"] == "bytes"
    }
    assert moved["extra:0", "copy"] == 2 * (64 << 10)
    assert moved["extra:0", "zero_copy"] == 0
    assert moved["extra:1", "zero_copy"] is None
    assert [found["accelerator"] for found in document["winners"]] == ["extra:0", "extra:1"]


def test_an_expected_backend_that_is_absent_fails_the_run(asv):
    done = asv[1]("check", "--python=same", HETMEM_EXPECT="cuda")
    assert done.returncode != 0
    assert "HETMEM_DISABLE" in done.stdout


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


@pytest.mark.parametrize(
    ("scenario", "cell", "names"),
    [
        ("peers", {"size": SIZE}, ["hetmem", "hetmem_pinned", "numpy"]),
        ("transfer", {"kind": "shared", "data": "pinned", "size": SIZE}, ["upload", "download"]),
        ("allocation", {"kind": "device", "size": SIZE}, ["pool", "driver"]),
        ("alignment", {"placement": "copy", "size": SIZE}, ["aligned", "unaligned"]),
        ("spaces", {"size": SIZE}, ["global", "constant", "local"]),
        ("launch", {}, ["queued", "waited", "ndarrays"]),
    ],
)
def test_each_scenario_gives_checked_samples(worker, scenario, cell, names):
    replies = worker.call(
        "race", scenario=scenario, accelerator="cpu:1", cell=cell, names=names, budget=0, traced=0
    )
    assert {name: (r["status"], len(r["samples"])) for name, r in replies.items()} == dict.fromkeys(
        names, ("ok", 1)
    )


def test_a_worker_that_dies_is_reported_and_replaced(worker):
    origin = worker.call("origin")
    worker._process.kill()
    with pytest.raises(WorkerError, match="ended with status"):
        worker.call("origin")
    assert Path(worker.call("origin")) == Path(origin)


def test_an_accelerator_that_gives_no_numbers_fails(monkeypatch):
    class Impossible(table.Scenario):
        scenario = "alignment"
        params = (["cpu:1 (Reference)"], ["aligned"], ["zero_copy"], ["16KiB"])
        param_names = ("accelerator", "pointer", "placement", "size")

    monkeypatch.setattr(table, "grid", lambda: _GRIDS["smoke"])
    (reading,) = Impossible().measure().values()
    with pytest.raises(RuntimeError, match=r"no numbers at all.*in place"):
        reading.seconds()


def test_a_wrong_result_is_a_failure_and_not_a_time():
    with pytest.raises(RuntimeError, match="element 3"):
        table.Reading("wrong", "element 3 is 0", [1.0]).seconds()


def test_only_slow_rivals_far_behind_are_skipped():
    rates = {"copy": 1e-3, "stream": 2e-3, "zero_copy": 2e-2, "auto": 2e-2}
    assert set(table.too_slow(rates, 10, patience=1)) == set()
    assert set(table.too_slow(rates, 100, patience=1)) == {"zero_copy"}
    assert set(table.too_slow(rates, 10_000, patience=1)) == set(rates)
