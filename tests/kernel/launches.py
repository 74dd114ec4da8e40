"""Describes launches to the kernel compiler directly, with no runtime."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

import hetmem as hm
from hetmem._kernel import ir
from hetmem._kernel.analysis import analyse
from hetmem._kernel.contract import ArrayLayout, ArrayType, Call, Options, ScalarType
from hetmem._kernel.emit import generate
from hetmem._kernel.emit.tiling import tile
from hetmem.backend import DeviceInfo, Limits


class Shaped(NamedTuple):
    """Stands for an array, which may be larger than memory."""

    shape: tuple
    dtype: object = "float32"
    space: str = "global"


def gpu(dialect, **changes):
    facts = {
        "name": "test",
        "type": "discrete_gpu",
        "driver": "test",
        "limits": Limits(1 << 40, 1 << 40, 1 << 16, 1 << 17, 1024),
        "dialect": dialect,
        "max_groups": (2**31 - 1, 65535, 65535),
        "max_group": (1024, 1024, 64),
    }
    return DeviceInfo(**facts | changes)


class Launch:
    def __init__(self, kernel, extent, *arguments, group=None, doubles=True, given=None):
        """`given` is a call of the right form, if it has more than arrays and numbers."""
        kernel = kernel if hasattr(kernel, "__hetmem__") else hm.kernel(kernel)
        types, shapes, scalars, self.layouts = [], {}, {}, {}
        for position, value in enumerate(arguments):
            if not isinstance(value, Shaped | np.ndarray):
                types.append(ScalarType(np.dtype(type(value)), not isinstance(value, np.generic)))
                scalars[position] = value
                continue
            dtype, shape = np.dtype(value.dtype), value.shape
            types.append(ArrayType(dtype, len(shape), getattr(value, "space", "global")))
            shapes[position] = shape
            packed = tuple(dtype.itemsize * prod(shape[k + 1 :]) for k in range(len(shape)))
            if isinstance(value, np.ndarray):
                self.layouts[position] = ArrayLayout(value.ctypes.data % 64, value.strides)
            elif value.space != "local":
                self.layouts[position] = ArrayLayout(0, packed)
        self.arguments = arguments
        form, _ = kernel.__hetmem__.bind(given or [0] * len(types), {}, ())
        self.spec = form.specialise(len(extent), tuple(types), doubles, shapes)
        self.call = Call(extent=extent, group=group, shapes=shapes, scalars=scalars)

    def analysis(self):
        return analyse(self.spec, self.call)

    def values(self, code, first, rows):
        ir.check_scalars(self.spec, self.call.scalars)
        return code.encode(*code.fields(self.call, first, rows, self.layouts))

    def code(self, info, combiner=False, **options):
        spec, call, options = self.spec, self.call, Options(layouts=self.layouts, **options)
        if options.reductions:
            tiling = tile(spec, info, call, options.reductions, 0, call.extent[0], 256)
            call = replace(call, tiling=tiling)
        code = generate(spec, info, call, options)
        return code.combiner if combiner else code
