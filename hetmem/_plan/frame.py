"""Reading one call's numbers into a trace. Formulas take them as `extent` and `values`.

`values` has an `Operand` for each array argument, and each other argument as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetmem._kernel.contract import Alias, ArgumentType, ArrayType, Call, ScalarType
from hetmem._kernel.symbolic import Opaque, Trace
from hetmem._memory.layout import Layout, Shape
from hetmem._memory.operand import Operand

WEAK: dict[type, np.dtype[Any]] = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}


class LocalArray(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


def type_of(value: Any) -> ArgumentType:
    if isinstance(value, Operand):
        constant = value.traits.mode == "constant"
        return ArrayType(value.dtype, len(value.shape), "constant" if constant else "global")
    if isinstance(value, LocalArray):
        return ArrayType(value.dtype, len(value.shape), "local")
    weak = type(value) in WEAK
    return ScalarType(WEAK[type(value)] if weak else value.dtype, weak)


def read_all(trace: Trace, source: str, numbers: Shape) -> Shape:
    return tuple(trace.read(f"{source}[{k}]", number) for k, number in enumerate(numbers))


def read_shape(trace: Trace, source: str, operand: Operand) -> Shape:
    return tuple(trace.read_length(f"{source}.shape[{k}]", n) for k, n in enumerate(operand.shape))


def read_call(
    trace: Trace,
    extent: Shape,
    group: Shape | None,
    types: Sequence[ArgumentType],
    values: Sequence[Any],
    frame: str = "",
) -> Call:
    """`frame` goes before the names, if they are attributes of a frame that a chain holds."""
    lengths = tuple(trace.read_length(f"{frame}extent[{k}]", n) for k, n in enumerate(extent))
    shapes: dict[int, Shape] = {}
    scalars: dict[int, Any] = {}
    for p, (kind, value) in enumerate(zip(types, values, strict=True)):
        if isinstance(value, LocalArray):
            shapes[p] = value.shape
        elif isinstance(value, Operand) and not isinstance(kind, Alias):
            shapes[p] = read_shape(trace, f"{frame}values[{p}]", value)
    for p, (kind, value) in enumerate(zip(types, values, strict=True)):
        if isinstance(kind, ScalarType):
            name = f"{frame}values[{p}]"
            source = name if type(value) is int else f"int({name})"
            counts = kind.dtype.kind in "biu"
            scalars[p] = trace.read_scalar(source, int(value)) if counts else Opaque(name)
    return Call(extent=lengths, group=group, shapes=shapes, scalars=scalars)


def read_host(trace: Trace, position: int, operand: Operand, shape: Shape) -> Layout:
    """How an operand lies in host memory."""
    address = trace.read(f"values[{position}].address", operand.address)
    strides = read_all(trace, f"values[{position}].strides", operand.strides)
    return Layout(address, shape, strides, operand.dtype)


def read_packed(trace: Trace, position: int, operand: Operand, shape: Shape) -> Layout:
    """How an operand lies in a block on a device."""
    offset = trace.read(f"values[{position}].offset", operand.offset)
    strides = read_all(trace, f"values[{position}].packed", operand.packed)
    return Layout(offset, shape, strides, operand.dtype)
