"""Takes the harness from this file's folder, whichever hetmem is installed. Run it by its path.

Two builds are then measured by one harness, and so is a build that is older than the harness.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _Finder:
    def __init__(self, name: str, folder: str) -> None:
        self._name, self._folder = name, folder

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folder]) if name == self._name else None


def import_from(folder: str | Path, name: str) -> None:
    """From now on, look for the module `name` in `folder` first."""
    sys.meta_path.insert(0, _Finder(name, str(folder)))


if __name__ == "<run_path>":
    for part in ("bench", "_bench", "_terminal"):
        import_from(Path(__file__).parents[1], f"hetmem.{part}")
