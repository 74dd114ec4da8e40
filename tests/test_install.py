"""Each way to install gives a hetmem that works away from the checkout.

The new environments borrow this one's dependencies, so nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytest.importorskip("build")
pytest.importorskip("setuptools", "77")

ROOT = Path(__file__).parent.parent
HAS_COMPILER = bool(shutil.which((sysconfig.get_config_var("CC") or "cl").split()[0]))
OURS = ["cpu:1", "multicore"] if HAS_COMPILER else ["cpu:1"]
BACKENDS = ["cpu", "cuda", "multicore", "opencl", "sycl"]
PACKAGES = ["hetmem", *(f"hetmem_{name}" for name in BACKENDS)]
C_FILES = (".c", ".h")
PROBE = f"""
import importlib.metadata, importlib.util, json, runpy, sys
import hetmem as hm
from hetmem._api import pinned
from hetmem._execute import host
from hetmem._locks import is_compiled
assert pinned.HOOKED == host.COMPILED
for name in sys.argv[2:]:
    runpy.run_path(sys.argv[1])["main"](hm.accelerator(name), size=1 << 12)
points = importlib.metadata.distribution("hetmem").entry_points.select(group="hetmem")
files = [importlib.util.find_spec(name).origin for name in {PACKAGES}]
print(json.dumps([host.COMPILED, is_compiled(), sorted(points.names), files]))
"""


def run(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    environment |= {"PIP_NO_CACHE_DIR": "1"}
    ended = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the files of this one that git would keep."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(checkout, tmp_path_factory):
    """The sdist, and the wheel that is built from it.

    mypyc is hidden, since it takes a minute, and tox's `compiled` builds this sdist with it.
    """
    folder, hider = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("hider")
    (hider / "sitecustomize.py").write_text("import sys; sys.modules['mypyc'] = None")
    command = sys.executable, "-m", "build", "--no-isolation", "-o", folder, checkout
    run(*command, cwd=folder, PYTHONPATH=str(hider))
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.mark.parametrize("way", ["wheel", "git", "editable", "sdist with no compiler"])
def test_an_installation_runs_the_first_example(way, checkout, built, tmp_path):
    """The wheel is built from what git has, so `git` does without a compiler."""
    venv.create(tmp_path, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": tmp_path, "platbase": tmp_path})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = shutil.which("python", path=paths["scripts"])
    source, variables = {
        "wheel": ([built["wheel"]], {}),
        "git": ([f"git+{checkout.as_uri()}"], {"CC": "no-such-compiler"}),
        "editable": (["--editable", checkout], {}),
        "sdist with no compiler": ([built["sdist"]], {"CC": "no-such-compiler"}),
    }[way]
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "-I"]
    run(python, "-m", "pip", "install", *options, *source, cwd=tmp_path, **variables)

    printed = run(python, "-c", PROBE, checkout / "examples/first_steps.py", *OURS, cwd=tmp_path)
    compiled, launch_path, backends, files = json.loads(printed.splitlines()[-1])
    assert compiled == (HAS_COMPILER and not variables)
    assert not launch_path
    assert backends == BACKENDS
    home = checkout if way == "editable" else tmp_path
    assert [file for file in files if not Path(file).is_relative_to(home)] == []
    command = shutil.which("hetmem", path=paths["scripts"])
    assert "cpu:1" in run(command, "devices", "--json", cwd=tmp_path, HETMEM_DISABLE="sycl,opencl")
    if way == "sdist with no compiler":  # Python's threads copy, and share out kernels.
        rules = "--rule=placement.*", "--rule=stream.*", "--rule=kernel.barriers"
        run(command, "conform", ",".join(OURS), *rules, cwd=tmp_path)


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(checkout, built):
    shipped = {name for name in zipfile.ZipFile(built["wheel"]).namelist() if "-info/" not in name}
    tracked = run("git", "ls-files", "hetmem", "plugins", cwd=checkout).splitlines()
    expected = {name.removeprefix("plugins/") for name in tracked if not name.endswith(C_FILES)}
    assert {name for name in shipped if not name.endswith((".so", ".pyd", *C_FILES))} == expected
    assert {f"{package}/py.typed" for package in PACKAGES} <= shipped


def test_the_sdist_holds_all_that_make_test_needs(checkout, built):
    with tarfile.open(built["sdist"]) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    tracked = run("git", "ls-files", cwd=checkout).splitlines()
    assert [name for name in tracked if name not in shipped and not name.startswith(".git")] == []


@pytest.mark.parametrize(
    ("system", "machine", "extra", "expected"),
    [
        ("linux", "x86_64", "sycl", ["dpctl", "intel-opencl-rt"]),
        ("win32", "AMD64", "sycl", ["dpctl", "intel-opencl-rt"]),
        ("win32", "AMD64", "dpnp", ["hetmem", "dpnp"]),
        ("win32", "AMD64", "cuda12", ["cuda-bindings", "nvidia-cuda-nvrtc-cu12"]),
        ("win32", "ARM64", "sycl", []),
        ("linux", "aarch64", "sycl", []),
        ("darwin", "x86_64", "sycl", []),
    ],
)
def test_an_extra_installs_its_packages_where_they_have_wheels(system, machine, extra, expected):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    where = {"sys_platform": system, "platform_machine": machine, "python_version": "3.12"}
    wanted = map(Requirement, project["optional-dependencies"][extra])
    assert [r.name for r in wanted if not r.marker or r.marker.evaluate(where)] == expected
