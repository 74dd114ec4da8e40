"""The user's cache folder, and safe writes into it."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path

from hetmem._errors import is_interrupt


def cache_folder() -> Path:
    if chosen := os.environ.get("HETMEM_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(base or os.path.expanduser(default), "hetmem")


def fetch(path: Path) -> bytes | None:
    """A file's contents, or None if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        if is_interrupt(error):
            raise
        return None


def store(path: Path, data: bytes) -> bool:
    """Replace a file in one step. Returns False if the folder cannot be written."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        _make_folder(path.parent, 0o700)
        draft.write_bytes(data)
        draft.replace(path)
    except BaseException as error:
        _remove(draft)
        if not isinstance(error, OSError) or is_interrupt(error):
            raise
        return False
    return True


def _make_folder(folder: Path, mode: int = 0o777) -> None:
    """`Path.mkdir` would swallow an interrupt that is an OSError, such as `TimeoutError`."""
    if not os.access(folder.parent, os.F_OK) and folder.parent != folder:
        _make_folder(folder.parent)
    try:
        os.mkdir(folder, mode)
    except FileExistsError as error:
        if is_interrupt(error):
            raise


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError as error:
        if is_interrupt(error):
            raise
