"""Takes the harness from this file's folder, whichever hetmem is installed. Run it by its path.

Two builds are then measured by one harness, and so is a build that is older than the harness.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import SimpleNamespace


def import_from(folder: str | Path, name: str) -> None:
    """From now on, look for the module `name` in `folder` first."""

    def find_spec(wanted: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(folder)]) if wanted == name else None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


if __name__ == "<run_path>":
    for part in ("bench", "_bench", "_terminal"):
        import_from(Path(__file__).parents[1], f"hetmem.{part}")
