"""What a call of a function of whole arrays is looked up by, so that a repeat skips the checks."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from hetmem._api.allocation import Allocation
from hetmem._api.buffer import Buffer
from hetmem._memory.operand import Operand
from hetmem._plan.frame import WEAK

SCALARS: Final[set[object]] = {*WEAK, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")}
_BUFFER: Final[Any] = Buffer
_ALLOCATION: Final[Any] = Allocation
_NDARRAY: Final[Any] = np.ndarray


def signature(args: tuple[Any, ...], out: Any) -> Any:
    """For numbers and simple arrays: the shape of all that have axes, or None; and the types."""
    common: Any = ()
    shape: Any = ()
    types: list[object] = [out is None]
    for k in range(len(args) + (out is not None)):
        value = args[k] if k < len(args) else out
        kind: object = type(value)
        if kind is _BUFFER or kind is _ALLOCATION:
            operand: Operand = value.__hetmem__
            shape = operand.shape
            types.append(operand.kind)
        elif kind is _NDARRAY:
            shape = value.shape
            types.append((value.dtype, len(shape), value.flags.num))
        elif kind in SCALARS and k < len(args):
            types.append(kind)
            continue
        else:
            return None
        if common is not None and shape is not common and shape:
            common = shape if not common else common if shape == common else None
    return common if out is None or shape is common or shape == common else None, tuple(types)


def geometry(value: Any) -> object:
    """What else must be the same, for arguments whose shapes differ or are not in C order."""
    kind: object = type(value)
    value = value.__hetmem__ if kind is _BUFFER or kind is _ALLOCATION else value
    return None if value is None or kind in SCALARS else (value.shape, value.strides)
