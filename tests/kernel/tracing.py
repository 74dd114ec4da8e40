"""Runs the kernel compiler on traced integers, and evaluates its formulas for other launches."""

import dataclasses

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis import analyse
from hetmem._kernel.contract import ArrayLayout, Call, Options
from hetmem._kernel.emit import generate
from hetmem._kernel.symbolic import Applied, Formula, Opaque


def _read_call(trace, extent, shapes, values, group):
    def lengths(source, shape):
        return tuple(trace.read_length(f"{source}[{k}]", n) for k, n in enumerate(shape))

    return Call(
        extent=lengths("extent", extent),
        group=group,
        shapes={p: lengths(f"shapes[{p}]", shape) for p, shape in shapes.items()},
        scalars={
            p: trace.read_scalar(f"int(values[{p}])", int(value))
            if isinstance(value, int | np.integer | np.bool_)
            else Opaque(f"values[{p}]")
            for p, value in values.items()
        },
    )


class Traced:
    """Formulas for launches of one kernel, with the argument types and the group of this one."""

    def __init__(self, launch, info=None, **options):
        self.spec, self.group = launch.spec, launch.call.group
        self.info, self.options = info, options
        self.sources = []
        """Of each formula that was compiled."""
        self._analysis = Formula("extent, shapes, values", self._analyse)
        self._binding = Formula("extent, shapes, values, layouts, first, rows", self._bind)

    def analysis(self, launch):
        call = launch.call
        return self._analysis(call.extent, call.shapes, call.scalars)

    def binding(self, launch, first, rows):
        """The code, the grid and the values."""
        call = launch.call
        return self._binding(call.extent, call.shapes, call.scalars, launch.layouts, first, rows)

    def _analyse(self, trace, *numbers):
        call = _read_call(trace, *numbers, self.group)
        ir.check_scalars(self.spec, call.scalars)
        analysis = analyse(self.spec, call)
        for usage in analysis.usages.values():
            plain = [value for name, value in vars(usage).items() if name not in ("halo", "rate")]
            assert {type(value) for value in plain} <= {bool, int, float, type(None)}

        def with_halos(*halos):
            pairs = zip(analysis.usages.items(), halos, strict=True)
            usages = {
                p: dataclasses.replace(u, halo=halo, rate=rate) for (p, u), (halo, rate) in pairs
            }
            return dataclasses.replace(analysis, usages=usages)

        result = Applied(with_halos, *((u.halo, u.rate) for u in analysis.usages.values()))
        self.sources.append(trace.source(result))
        return result

    def _bind(self, trace, extent, shapes, values, layouts, first, rows):
        call = _read_call(trace, extent, shapes, values, self.group)
        layouts = {
            p: ArrayLayout(
                trace.read(f"layouts[{p}][0]", offset),
                tuple(trace.read(f"layouts[{p}][1][{k}]", n) for k, n in enumerate(strides)),
                None if origin is None else trace.read(f"layouts[{p}][2]", origin),
                alignment,
                axis,
            )
            for p, (offset, strides, origin, alignment, axis) in layouts.items()
        }
        first, rows = trace.read("first", first), trace.read_length("rows", rows)
        code = generate(self.spec, self.info, call, Options(layouts=layouts, **self.options))
        grid = code.grid(call, rows, 1024)
        result = code, grid, Applied(code.encode, *code.fields(call, first, rows, layouts))
        self.sources.append(trace.source(result))
        return result
