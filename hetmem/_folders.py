"""The user's cache folder, and safe writes into it."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("HETMEM_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(base or os.path.expanduser(default), "hetmem")


def store(path: Path, data: bytes) -> bool:
    """Replace a file in one step. Returns False if the folder cannot be written."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return False
    return True
