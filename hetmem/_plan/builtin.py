"""The kernels that hetmem launches for its own strided copies and fills."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np

from hetmem._kernel.contract import ArgumentType, ArrayLayout, ArrayType, Call, Options, ScalarType
from hetmem._kernel.language import Kernel, kernel
from hetmem._kernel.symbolic import Formula, Opaque, Trace
from hetmem._memory.layout import Shape
from hetmem._plan.frame import read_all
from hetmem._plan.kernels import Generated, Target


@kernel
def copy_elements(i: Any, source: Any, target: Any) -> None:
    target[i] = source[i]


@kernel
def fill_elements(i: Any, target: Any, value: Any) -> None:
    target[i] = value


def launcher(builtin: Kernel, target: Target) -> Formula:
    """The launch on words of `unit` bytes. An end is a span, offset, strides and alignment."""
    return Formula("unit, extent, ends, value", partial(_trace, builtin, target))


def _trace(
    builtin: Kernel,
    target: Target,
    trace: Trace,
    unit: int,
    extent: Shape,
    ends: Sequence[tuple[object, int, Shape, int]],
    value: int | None,
) -> Any:
    trace.require(f"unit == {unit} and len(extent) == {len(extent)}")
    dtype = np.dtype(f"u{unit}")
    lengths = tuple(trace.read_length(f"extent[{k}]", n) for k, n in enumerate(extent))
    types: list[ArgumentType] = [ArrayType(dtype, len(extent))] * len(ends)
    scalars = {}
    if value is not None:
        types.append(ScalarType(dtype, False))
        scalars[len(ends)] = trace.read("value", value, (0, (1 << 8 * unit) - 1))
    layouts = {
        k: ArrayLayout(
            trace.read(f"ends[{k}][1]", offset),
            read_all(trace, f"ends[{k}][2]", strides),
            None,
            index(trace.read(f"ends[{k}][3]", alignment)),
        )
        for k, (_, offset, strides, alignment) in enumerate(ends)
    }
    call = Call(extent=lengths, group=None, shapes=dict.fromkeys(layouts, lengths), scalars=scalars)
    spans = [Opaque(f"ends[{k}][0]") for k in layouts]
    form, _ = builtin.__hetmem__.bind([0] * len(types), {}, ())
    typed = Generated(form, target, tuple(types), call)
    return typed.launch(call, 0, lengths[0], Options(layouts=layouts), spans)
