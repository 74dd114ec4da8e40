"""Reading the user's .npy file as the float32 values that workloads run on."""

from __future__ import annotations

import math
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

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
    try:
        if path.exists() and not path.is_file():
            raise UsageError("is not an ordinary file. Name a .npy file.")
        with path.open("rb") as file:
            stored = _mapped(file, path.stat().st_size)
    except OSError as error:
        raise UsageError(f"{printable(path)} cannot be read: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{printable(path)} {error}") from None
    count = max((nbytes or min(4 * stored.size, most)) // GRAIN, 1) * GRAIN // 4
    with np.errstate(over="ignore"):
        values = np.array(stored[:count], dtype=np.float32)
    return values if values.size == count else np.resize(values, count)


def _mapped(file: BinaryIO, length: int) -> Array:
    start = file.read(len(npy.MAGIC_PREFIX))
    if start.startswith(b"\x80"):
        raise UsageError(f"is a pickle, which is not safe to load. {_SAVE}")
    if start.startswith(b"PK"):
        raise UsageError("is an archive of arrays. Save one of them with numpy.save.")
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
    return np.memmap(file, dtype, "r", file.tell(), count)
