"""Spells in C the sampling of an image through a texture, and says which images allow that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.contract import ArrayLayout, Shape
from hetmem._kernel.emit.c_memory import Memory
from hetmem._kernel.emit.c_numbers import Numbers, Text

MOST_TEXTURES = 8
SCALES: dict[ir.DType, int] = {
    np.dtype("uint8"): 255,
    np.dtype("uint16"): 65535,
    ir.FLOAT16: 1,
    ir.FLOAT32: 1,
}
"""The dtypes that texture units blend, each with the value that they give as 1."""


def sampled_arrays(program: ir.Program) -> dict[int, ir.Array]:
    """By position, those that could be textures, as far as the kernel says."""
    arrays = (node.array for node in ir.walk(*program.body) if isinstance(node, ir.Sample))
    return {
        array.position: array
        for array in arrays
        if array.position is not None and array.space == "global" and array.dtype in SCALES
    }


def is_dense(dtype: ir.DType, shape: Shape, layout: ArrayLayout) -> bool:
    """Whether an image lies as a `Texture` must."""
    step = dtype.itemsize
    for length, stride in zip(shape[::-1], layout.strides[::-1], strict=True):
        if stride != step and length > 1:
            return False
        step *= length
    pixel = dtype.itemsize * (*shape, 1)[2]
    return layout.origin is None and not (layout.offset % pixel or layout.alignment % pixel)


def parameter(position: int) -> str:
    return f"hm_texture hm_texture_{position}"


def within(node: ir.Sample, point: Sequence[Text], numbers: Numbers, memory: Memory) -> str:
    """A test that the point is in the image. Beyond it, drivers' address modes differ from ours."""
    ends = (numbers.cast(memory.length(node.array, k), x.dtype) for k, x in enumerate(point))
    return " && ".join(
        f"{x.code} >= 0 && {x.code} <= {end.code} - 1" for x, end in zip(point, ends, strict=True)
    )


def sampling(node: ir.Sample, point: Sequence[Text], numbers: Numbers) -> Iterator[str]:
    """The statements that set the node's results."""
    row, column = (numbers.cast(x, ir.FLOAT32).code for x in point)
    scale = numbers.constant(float(SCALES[node.array.dtype]), ir.FLOAT32).code
    yield "float hm_texel[4];"
    yield f"hm_texture_sample(hm_texture_{node.array.position}, {row}, {column}, hm_texel);"
    for channel, result in enumerate(node.results):
        yield f"{result.name} = hm_texel[{channel}] * {scale};"
