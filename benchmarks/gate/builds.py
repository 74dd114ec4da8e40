"""Building a commit, or the working tree, into a folder that can go first on Python's path."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..harness.client import ROOT

_KEPT = 6


class BuildError(Exception):
    pass


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"`{' '.join(map(str, command))}` failed:\n{done.stderr.strip()[-2000:]}")
    return done.stdout


def resolve(revision: str) -> str:
    try:
        found = _run("git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except BuildError:
        raise BuildError(f"{revision!r} is not a commit of the repository in {ROOT}.") from None
    return found.strip()


def of_commit(commit: str) -> Path:
    """The latest few builds are kept in .asv/gate."""
    store = ROOT / ".asv" / "gate"
    built = store / f"{commit}-{sys.implementation.cache_tag}"
    if not built.is_dir():
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store.parent) as scratch:
            archive, source = Path(scratch, "source.zip"), Path(scratch, "source")
            _run("git", "archive", "-o", archive, commit)
            shutil.unpack_archive(archive, source)
            _install(source, Path(scratch, "built")).rename(built)
    os.utime(built)
    for old in sorted(store.iterdir(), key=os.path.getmtime)[:-_KEPT]:
        shutil.rmtree(old)
    return built


def of_working_tree(scratch: Path) -> Path:
    source = scratch / "source"
    for name in _run("git", "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    return _install(source, scratch / "built")


def _install(source: Path, target: Path) -> Path:
    _run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source)
    return target
