"""Indexing, transposing, reshaping and retyping a view, by NumPy's own rules."""

from __future__ import annotations

import operator
from typing import Any, Final

import numpy as np

from hetmem._errors import is_interrupt
from hetmem._execute import host
from hetmem._memory.layout import as_ndarray, runs_of
from hetmem._memory.operand import Operand
from hetmem._options import MAX_RANK, as_dtype, check_rank

_MOST_KEPT: Final = 8
_address: Final[Any] = host.address


def select(operand: Operand, key: Any) -> tuple[Operand, bool]:
    """The part that a key names, and whether that is one element."""
    array = _stand_in(operand)
    if type(key) is int or type(key) is slice or isinstance(key, str):
        is_element = type(key) is int and len(operand.shape) == 1
        chosen = array[key if isinstance(key, str) else (key, ...)]
    else:
        parts = [_basic(part) for part in (key if isinstance(key, tuple) else (key,))]
        is_element = len(parts) == len(operand.shape) and all(type(part) is int for part in parts)
        chosen = array[tuple(parts if Ellipsis in parts else [*parts, ...])]
    return _view(operand, chosen), is_element


def transpose(operand: Operand, axes: Any) -> Operand:
    key = _key(axes, None)
    known = _recalled(operand, key)
    return known or _kept(operand, key, _view(operand, _stand_in(operand).transpose(*axes)))


def reshape(operand: Operand, shape: Any, order: Any) -> Operand:
    key = _key(shape, order) if type(order) is str else None
    if (known := _recalled(operand, key)) is not None:
        return known
    array = _stand_in(operand)
    try:
        return _kept(operand, key, _view(operand, array.reshape(*shape, order=order, copy=False)))
    except ValueError as error:
        if is_interrupt(error):
            raise
    # Every shape of its size fits a broadcast array, so this raises only for wrong arguments.
    wanted = np.broadcast_to(False, array.shape).reshape(*shape, order=order).shape
    check_rank(len(wanted))
    raise _needs_copy(operand, f"reshaping it to {wanted}")


def _key(given: Any, order: object) -> object:
    """None for any but ints, or one tuple of them."""
    for each in given[0] if len(given) == 1 and type(given[0]) is tuple else given:
        if type(each) is not int:
            return None
    return given, order


def _recalled(operand: Operand, key: object) -> Operand | None:
    operand.check_open()
    return None if operand.views is None else operand.views.get(key)


def _kept(operand: Operand, key: object, view: Operand) -> Operand:
    if key is not None:
        if operand.views is None or len(operand.views) >= _MOST_KEPT:
            operand.views = {}
        operand.views[key] = view
    return view


def ravel(operand: Operand, order: Any) -> Operand:
    """As in NumPy, the result is contiguous."""
    array = _stand_in(operand)
    if order in ("K", "k"):
        array, order = array.transpose(np.argsort(array.strides)[::-1].tolist()), "C"
    np.empty(0).ravel(order)  # raises for a wrong order
    try:
        flat = array.reshape(-1, order=order, copy=False)
    except ValueError as error:
        if is_interrupt(error):
            raise
        raise _needs_copy(operand, "ravel()") from None
    if not flat.flags.c_contiguous:
        raise ValueError(
            f"this view has strides {operand.strides}, so ravel() would have to copy it to make "
            "it contiguous. reshape(-1) gives a strided view."
        )
    return _view(operand, flat)


def retype(operand: Operand, dtype: Any) -> Operand:
    array, old = _stand_in(operand), operand.dtype
    new = as_dtype(np.dtype(dtype).base)
    alike = old.itemsize == new.itemsize and runs_of(old) == runs_of(new)
    # Gaps belong to other arrays, so they are neither tracked nor preserved on a device.
    if not alike and (_has_gaps(old) or _has_gaps(new)):
        raise ValueError(
            f"{old} cannot be viewed as {new}, since they leave different gaps between their "
            "fields. Use a dtype whose fields cover all its bytes, or view one field."
        )
    return _view(operand, array.view(np.dtype(dtype)))


def _has_gaps(dtype: Any) -> bool:
    return runs_of(dtype) != [(0, dtype.itemsize)]


def _needs_copy(operand: Operand, action: str) -> ValueError:
    return ValueError(
        f"this view has shape {operand.shape} and strides {operand.strides}, so {action} would "
        "need a copy. First queue.copy it to a new Buffer of its shape."
    )


def _stand_in(operand: Operand) -> Any:
    operand.check_open()
    if operand.stand_in is None:
        operand.stand_in = as_ndarray(operand.layout)
    return operand.stand_in


def _view(operand: Operand, chosen: Any) -> Operand:
    shape = chosen.shape
    if len(shape) > MAX_RANK:
        check_rank(len(shape))
    part = Operand(_address(chosen), shape, chosen.strides, chosen.dtype, operand.storage)
    part.stand_in = chosen
    return part


def _basic(part: Any) -> Any:
    if type(part) is int or part is None or part is Ellipsis or isinstance(part, slice | str):
        return part
    if not isinstance(part, bool | np.bool_) and np.ndim(part) == 0 and hasattr(part, "__index__"):
        return operator.index(part)
    raise TypeError(
        f"an index must be ints, slices, ... or None, not {type(part).__name__}. For a mask or a "
        "list of indices, index the ndarray that access() gives."
    )
