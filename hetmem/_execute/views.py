"""Indexing a view, by NumPy's own rules."""

from __future__ import annotations

import operator
from typing import Any, Final

import numpy as np

from hetmem._execute import host
from hetmem._memory.layout import as_ndarray
from hetmem._memory.operand import Operand
from hetmem._options import MAX_RANK, check_rank

_address: Final[Any] = host.address


def select(operand: Operand, key: Any) -> tuple[Operand, bool]:
    """The part that a key names, and whether that is one element."""
    operand.check_open()
    if operand.stand_in is None:
        operand.stand_in = as_ndarray(operand.layout)
    if type(key) is int or type(key) is slice or isinstance(key, str):
        is_element = type(key) is int and len(operand.shape) == 1
        chosen = operand.stand_in[key if isinstance(key, str) else (key, ...)]
    else:
        parts = [_basic(part) for part in (key if isinstance(key, tuple) else (key,))]
        is_element = len(parts) == len(operand.shape) and all(type(part) is int for part in parts)
        chosen = operand.stand_in[tuple(parts if Ellipsis in parts else [*parts, ...])]
    shape = chosen.shape
    if len(shape) > MAX_RANK:
        check_rank(len(shape))
    part = Operand(_address(chosen), shape, chosen.strides, chosen.dtype, operand.storage)
    part.stand_in = chosen
    return part, is_element


def _basic(part: Any) -> Any:
    if type(part) is int or part is None or part is Ellipsis or isinstance(part, slice | str):
        return part
    if not isinstance(part, bool | np.bool_) and np.ndim(part) == 0 and hasattr(part, "__index__"):
        return operator.index(part)
    raise TypeError(
        f"an index must be ints, slices, ... or None, not {type(part).__name__}. For a mask or a "
        "list of indices, index the ndarray that access() gives."
    )
