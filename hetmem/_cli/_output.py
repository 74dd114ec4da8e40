"""What commands print with."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

from hetmem._terminal import console, indented, printable, progress, table

__all__ = ["console", "indented", "printable", "progress", "table"]

_IMAGES = (".png", ".svg", ".pdf")


class UsageError(Exception):
    """What the user gave cannot be used. The message is one line, with the way out."""


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1, allow_nan=False))


def check_target(path: Path, option: str) -> None:
    """Refuse an output file before the work, and not after it."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"{printable(path)} cannot be written. Name a file in a writable folder.")
    if option == "--plot" and path.suffix.lower() not in _IMAGES:
        raise UsageError(f"--plot needs a name that ends in {', '.join(_IMAGES)}.")
    if option in ("--plot", "--html") and find_spec("matplotlib") is None:
        raise UsageError(f"{option} needs matplotlib. Run: pip install matplotlib")
