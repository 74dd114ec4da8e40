"""Reading the user's .npy or .npz file as the float32 values that workloads run on."""

import math
import os
import re
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from hetmem._bench.arrays import Array
from hetmem._bench.workloads import GRAIN
from hetmem._cli._output import UsageError, printable

_SAVE = "Write an array of numbers with numpy.save."


def load_values(path: Path, nbytes: int | None, most: int) -> Array:
    """The file's numbers in storage order: cut or repeated to `nbytes`, else up to `most` bytes.

    Either way they fill a whole number of `GRAIN`.
    """
    name = None
    if not path.exists() and (parts := re.fullmatch(r"(.*\.npz):(.*)", str(path), re.I | re.S)):
        path, name = Path(parts[1]), parts[2].replace(os.sep, "/")
    try:
        if path.exists() and not path.is_file():
            raise UsageError("is not an ordinary file. Name a .npy or .npz file.")
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            length, is_archive = path.stat().st_size, file.read(2) == b"PK"
            if is_archive:
                archive = stack.enter_context(zipfile.ZipFile(file))
                member = _member(archive, name)
                file, length = stack.enter_context(archive.open(member)), member.file_size
            stored, dtype = _header(file, length)
            count = max((nbytes or min(4 * stored, most)) // GRAIN, 1) * GRAIN // 4
            numbers = np.frombuffer(file.read(min(stored, count) * dtype.itemsize), dtype)
    except OSError as error:
        raise UsageError(f"{printable(path)} cannot be read: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise UsageError(f"{printable(path)} is a damaged archive. Save it again.") from None
    except UsageError as error:
        raise UsageError(f"{printable(path)} {error}") from None
    with np.errstate(over="ignore"):
        values = numbers.astype(np.float32)
    return values if values.size == count else np.resize(values, count)


def _member(archive: zipfile.ZipFile, name: str | None) -> zipfile.ZipInfo:
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    wanted = (name or "").strip().lower()
    found = [name] if name in members else [key for key in members if wanted in (key.lower(), "")]
    if not members:
        raise UsageError(f"is an archive with no arrays. {_SAVE}")
    if len(found) != 1:
        what = f"no array named {name!r}" if name else f"{len(members)} arrays"
        names = printable(", ".join(members))
        raise UsageError(f"has {what}. Write FILE.npz:NAME, with one of: {names}.")
    return members[found[0]]


def _header(file: IO[bytes], length: int) -> tuple[int, np.dtype[Any]]:
    """The count and the dtype of the real numbers that follow it."""
    file.seek(0)
    start = file.read(len(npy.MAGIC_PREFIX))
    if start.startswith(b"\x80"):
        raise UsageError(f"is a pickle, which is not safe to load. {_SAVE}")
    if start != npy.MAGIC_PREFIX:
        raise UsageError(f"is {'not a .npy file' if start else 'empty'}. {_SAVE}")
    file.seek(0)
    try:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise UsageError("has a header that is damaged or cut short. Save it again.") from None
    if dtype.hasobject:
        raise UsageError(f"holds pickled objects, which are not safe to load. {_SAVE}")
    if dtype.kind not in "biufc":
        raise UsageError(f"is not numeric: its dtype is {printable(dtype)}. {_SAVE}")
    count, present = math.prod(shape), length - file.tell()
    if count <= 0:
        raise UsageError(f"holds no elements: its shape is {shape}. {_SAVE}")
    if present < count * dtype.itemsize:
        raise UsageError(
            f"is cut short: it has {present} of its {count * dtype.itemsize} bytes. Save it again."
        )
    if dtype.kind == "c":
        count, dtype = 2 * count, np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}")
    return count, dtype
