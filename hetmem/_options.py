"""The string options of the public API, and the checking of shapes and dtypes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, cast, get_args

import numpy as np
from numpy.typing import DTypeLike

from hetmem._errors import is_interrupt

Mode = Literal["read", "write", "read_write", "discard_write"]
Placement = Literal["auto", "copy", "zero_copy", "stream"]
AUTO = cast(Placement, "AUTO".lower())
"""The default. It is not the same object as a caller's "auto", so the two can be told apart."""
Kind = Literal["device", "host", "shared"]
CpuAccess = Literal["none", "read", "write", "read_write"]
ShapeLike = SupportsIndex | Sequence[SupportsIndex]

MAX_RANK = 32
SELECTED_TYPES = {"gpu": ("discrete_gpu", "integrated_gpu"), "cpu": ("cpu",)}
"""The types of accelerator that each word of a selector stands for."""


def as_word(text: str) -> str:
    """A name as it is compared: in lower case, with no outer spaces."""
    return text.strip().lower()


def as_list(text: str) -> list[str]:
    """The items of a list with commas."""
    return [item for part in text.split(",") if (item := part.strip())]


def check_option(name: str, value: object, *choices: Any) -> None:
    """`choices` are Literal types, or further strings."""
    allowed = [text for item in choices for text in (get_args(item) or (item,))]
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def as_shape(value: Any, name: str = "shape") -> tuple[int, ...]:
    if type(value) is int and value >= 0:
        return (value,)
    if type(value) is tuple and len(value) == 1 and type(value[0]) is int and value[0] >= 0:
        return value
    try:
        shape = tuple(map(operator.index, value if np.iterable(value) else (value,)))
    except TypeError as error:
        if is_interrupt(error):
            raise
        raise TypeError(f"{name} must be an int or a sequence of ints, not {value!r}") from None
    if any(length < 0 for length in shape):
        raise ValueError(f"{name} cannot be negative: {shape}")
    check_rank(len(shape))
    return shape


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise ValueError(f"an array may have {MAX_RANK} axes, not {rank}. Reshape it to fewer.")


def as_dtype(value: DTypeLike | None) -> np.dtype[Any]:
    dtype = np.dtype(value)
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds references to Python objects or strings, which a copy of its "
            "bytes would lose. Convert it to a fixed-size dtype with astype()."
        )
    if dtype.itemsize == 0 or dtype.subdtype is not None:
        raise TypeError(f"dtype {dtype} is not one element of a fixed size. Give a sized dtype.")
    return dtype
