"""The regression gate: its verdicts under simulated noise, and on builds with planted faults."""

import os
import random
import shutil
import sys
from pathlib import Path
from statistics import median

import pytest

from hetmem._bench import git
from hetmem._bench.gate import verdict
from hetmem._bench.gate.builds import Project
from hetmem._bench.gate.figures import Figure
from hetmem._cli import main
from hetmem._cli.gate import conclude
from tests.bench.result_files import commit

BENCHMARK = """
import numpy as np
from hetmem.bench import Workload, asv_class
from product import run

Mine = asv_class(Workload(run, lambda n: np.zeros(n // 4, "int32"), lambda x: x.fill(1)))
"""
PRODUCT = """
import time
import hetmem as hm

@hm.kernel
def bump(i, x):
    x[i] += 1

def run(queue, x):
    queue.parallel_for(len(x), bump, x)
"""
FAULTS = """
    placement = queue._forced["placement"]
    if placement == "copy":
        queue.copy(x, hm.accelerator("cpu:0").allocate(x.shape, x.dtype)).wait()
    if placement == "stream":
        time.sleep(0.02)
    if placement == "zero_copy":
        x[3] = 0
"""


def simulate(slowdown, rng):
    """A third of turns are delayed up to fivefold, and each process has a bias of its own."""

    def turn():
        return rng.lognormvariate(0, 0.05) * (rng.uniform(1, 5) if rng.random() < 1 / 3 else 1)

    ratios = []
    while verdict.judge(ratios) == "open":
        bias, pairs = rng.lognormvariate(0, 0.07), []
        while not verdict.enough(pairs):
            pairs.append(slowdown * bias * turn() / turn())
        ratios.append(median(pairs))
    return verdict.judge(ratios)


def test_noise_alone_is_never_a_slowdown():
    rng = random.Random(1)
    assert "slower" not in {simulate(1, rng) for _ in range(3000)}


def test_a_slowdown_of_30_percent_shows_through_noise():
    rng = random.Random(2)
    assert [simulate(1.3, rng) for _ in range(300)].count("slower") > 285


def test_votes_that_never_settle_end_as_too_noisy():
    assert verdict.judge([1.5, 1.5, 1.0] * 6) == "noisy"


def test_auto_may_move_what_any_placement_did_and_no_more():
    base = {"copy": 100, "zero_copy": 0, "auto": 0}
    assert not verdict.moves_more("auto", base, 100)
    assert verdict.moves_more("auto", base, 101)
    assert verdict.moves_more("zero_copy", base, 1)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's repository of plain modules, with no package and no asv.conf.json."""
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "mine.py").write_text(BENCHMARK)
    (tmp_path / "product.py").write_text(PRODUCT)
    commit(tmp_path, "Start")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HETMEM_EXPECT", "")
    monkeypatch.setenv("HETMEM_BENCH_ACCELERATORS", "cpu:0")
    monkeypatch.setenv("HETMEM_BENCH_SIZES", "16KiB")
    return tmp_path


def test_planted_faults_are_flagged_in_a_user_s_repository(project, capsys, monkeypatch):
    monkeypatch.setattr(verdict, "_CONVICTED", 1)  # Fewer processes to start.
    (project / "product.py").write_text(PRODUCT + FAULTS)
    commit(project, "Plant | faults")
    assert main(["gate", "HEAD~1", "HEAD", "-b", "copy|stream", "--markdown", "pr.md"]) == 1
    copy, zero_copy, stream, total = capsys.readouterr().out.splitlines()
    assert "Mine cpu:0 copy 16KiB" in copy and "moves 49,152 bytes, up from 32,768" in copy
    assert "wrong: x[3] is 0" in zero_copy
    assert stream.startswith("SLOWER")
    assert total == "3 of 3 figures got worse."
    summary = (project / "pr.md").read_text()
    assert '"Plant \\| faults" against' in summary and "| SLOWER | Mine cpu:0 stream" in summary


def test_benchmarks_that_import_the_checkout_and_not_the_build_are_refused(project, capsys):
    first = f"import sys; sys.path.insert(0, {str(project)!r})"
    (project / "benchmarks" / "mine.py").write_text(first + BENCHMARK)
    assert main(["gate", "HEAD"]) == 2
    assert "and not the build" in capsys.readouterr().err


def test_the_gate_passes_only_if_it_compared_something():
    figure = Figure("copy", None, "copy", timing="same")
    assert conclude([figure], "", None) == 0
    figure.absent = "skipped at the base"
    assert conclude([figure], "", None) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["no-such-commit"], "is no commit of this repository"),
        (["^HEAD"], "is no commit of this repository"),
        (["HEAD", ""], "is no commit of this repository"),
        (["HEAD", "-b", "("], "not a regular expression"),
        (["HEAD", "--threshold", "0.9"], "above 1"),
        (["HEAD", "--markdown", "no/such.md"], "cannot be written"),
        (["HEAD"], "nothing that the gate can measure"),
    ],
)
def test_a_bad_request_says_the_way_out(project, capsys, arguments, words):
    shutil.rmtree(project / "benchmarks")
    assert main(["gate", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_the_nearest_asv_conf_says_where_the_project_is(project, monkeypatch):
    conf = '{ // as asv writes it\n "repo": "..", "benchmark_dir": "my suite",\n}'
    (project / "benchmarks" / "asv.conf.json").write_text(conf, encoding="utf-8-sig")
    monkeypatch.chdir(project / "benchmarks")
    assert Project.here() == Project(project.resolve(), project.resolve() / "benchmarks/my suite")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
@pytest.mark.parametrize("revision", ["HEAD", None])
def test_a_build_has_the_files_as_a_checkout_does(project, tmp_path_factory, revision):
    part = project / "my part"
    (part / "real").mkdir(parents=True)
    (part / "real" / "tool").touch(0o755)
    (part / "link").symlink_to("real")
    (part / ".gitattributes").write_text("real export-ignore")
    made = commit(project, "Add a part")
    (project / "product.py").write_text("staged")
    git.run("git", "add", "product.py")
    built = Project(part, part).build(revision and made, tmp_path_factory.mktemp("scratch"))
    assert os.access(built / "link" / "tool", os.X_OK) and not (built / "product.py").exists()
    assert git.run("git", "status", "--short") == "M  product.py"


def test_a_version_that_comes_from_git_is_given_to_the_build(project, monkeypatch):
    pip = "import os, sys; os.makedirs(os.path.join(sys.argv[-2], os.environ[%r]))"
    (project / "pip.py").write_text(pip % "SETUPTOOLS_SCM_PRETEND_VERSION")
    (project / "setup.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(project))
    assert os.listdir(Project.here().build(commit(project, "Package"), project)) == ["0"]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs cc on Linux")
def test_the_example_plugin_fails_the_gate_without_optimisation(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "hetmem_c"
    source = shutil.copytree(example, tmp_path, dirs_exist_ok=True) / "hetmem_c.py"
    commit(tmp_path, "Start")
    commit(tmp_path, "Change nothing")
    source.write_text(source.read_text().replace('"-O2"', '"-O0"'))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads 0 as "do not isolate".
    assert main(["gate", "HEAD~1", "HEAD", "-b", "Polynomial"]) == 0
    assert main(["gate", "HEAD", "-b", "Polynomial"]) == 1
    assert "SLOWER        Polynomial c:0 zero_copy" in capsys.readouterr().out
