"""Copy the tests, without the package, to the current folder, so they test what is installed."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent

for folder in ("tests", "examples", "docs", "benchmarks"):
    shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
for file in ("README.md", "pyproject.toml"):
    shutil.copy(ROOT / file, file)
