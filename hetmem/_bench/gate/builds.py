"""Building a commit, or the working tree, into a folder that can go first on Python's path."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hetmem._bench.git import ask, run

_KEPT = 6


@dataclass(frozen=True)
class Project:
    folder: Path
    benchmarks: Path

    @classmethod
    def here(cls) -> Project:
        """As the nearest asv.conf.json has it. With none, the repository and its `benchmarks`."""
        import json5

        if not (top := ask("rev-parse", "--show-toplevel")):
            run("git", "--version")
            raise ValueError(f"{Path.cwd()} is not in a git repository. Run the gate in one.")
        root, here = Path(top).resolve(), Path.cwd().resolve()
        folders = [folder for folder in (here, *here.parents) if folder.is_relative_to(root)]
        for file in (file for folder in folders for file in sorted(folder.glob("asv.conf.json*"))):
            try:
                conf = dict(json5.loads(file.read_text(encoding="utf-8-sig")))
                repo = (file.parent / conf.get("repo", ".")).resolve()  # It may be a URL instead.
                repo = repo if repo.is_dir() and repo.is_relative_to(root) else root
                benchmarks = file.parent / conf.get("benchmark_dir", "benchmarks")
                return cls(repo / conf.get("repo_subdir", ""), benchmarks.resolve())
            except (ValueError, TypeError) as error:
                raise ValueError(f"{file} is damaged: {error}") from None
        return cls(root, root / "benchmarks")

    def build(self, commit: str | None, scratch: Path) -> Path:
        """With no commit, the working tree. The latest few commits' builds stay in .asv/gate."""
        if commit is None:
            source = scratch / "source"
            source.mkdir()
            names = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=self.folder)
            for name in set(names.split("\0")):  # A file in conflict is listed once for each side.
                if (file := self.folder / name).is_file() or file.is_symlink():
                    (source / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, source / name, follow_symlinks=file.is_file())
            return _installed(source)
        store = self.folder / ".asv" / "gate"
        built = store / f"{commit}-{sys.implementation.cache_tag}"
        if not built.is_dir():
            store.mkdir(parents=True, exist_ok=True)
            (store / ".gitignore").write_text("*\n")
            with tempfile.TemporaryDirectory(dir=store) as draft:
                # An archive would lack links, modes and what is marked `export-ignore`.
                git = partial(run, "git", cwd=self.folder, GIT_INDEX_FILE=f"{draft}/index")
                git("read-tree", commit)
                top = git("rev-parse", "--show-toplevel")
                git("-C", top, "checkout-index", "-a", f"--prefix={Path(draft).as_posix()}/source/")
                source = Path(draft, "source", git("rev-parse", "--show-prefix"))
                source.mkdir(parents=True, exist_ok=True)
                _installed(source).rename(built)
        os.utime(built)
        for old in sorted(store.glob("*-*"), key=os.path.getmtime)[:-_KEPT]:
            shutil.rmtree(old)
        return built


def _installed(source: Path) -> Path:
    """A folder of plain modules, with no package to install, is its own build."""
    toml = b"".join(file.read_bytes() for file in source.glob("pyproject.toml"))
    if not (source / "setup.py").exists() and not re.search(rb"\[(project|build-system)\]", toml):
        return source
    target = source.with_name("built")
    install = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source
    # The copy has no git history, from which setuptools-scm and hatch-vcs take the version.
    run(*install, SETUPTOOLS_SCM_PRETEND_VERSION="0")
    return target
