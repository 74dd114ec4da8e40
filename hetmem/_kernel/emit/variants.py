"""Gives the code for a launch: sorts launches into few classes, and keeps one variant for each."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from math import prod
from operator import index
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hetmem._errors import KernelError, UnsupportedError
from hetmem._kernel import interpreter, ir
from hetmem._kernel.analysis.affine import Interval, meet
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.analysis.survey import Given
from hetmem._kernel.contract import ArrayLayout, Call, Code, Options, Shape, Specialisation
from hetmem._kernel.emit.c_kernel import FAULT_FORMAT, Emitted, Writer
from hetmem._kernel.emit.c_memory import Storage
from hetmem._kernel.emit.grid import Grid
from hetmem._kernel.ir import LIMITS
from hetmem.backend import DeviceInfo, Dialect, Source, Triple

# The greatest value of each class of sizes. Two of the first class multiply within 32 bits, and
# the next ones leave room for a factor of 1024, of 8, and for a sum.
_CEILINGS = [(1 << bits) - 1 for bits in (15, 20, 27, 30, 40, 64)]


class _Class(NamedTuple):
    """All that the code may rely on. Classes that come to the same source share it."""

    dialect: Dialect
    grid: Grid
    checked: bool
    extent: tuple[Interval, ...]
    shapes: tuple[tuple[int, tuple[Interval, ...]], ...]
    scalars: tuple[Interval, ...]
    storage: tuple[tuple[int, Storage], ...]
    local_shapes: tuple[tuple[int, Shape], ...]


class _Variant:
    """A `contract.Code` in a C-family language."""

    def __init__(self, program: ir.Program, emitted: Emitted, grid: Grid, checked: bool) -> None:
        self.source = emitted.source
        self.reports_faults = checked
        self.encode = emitted.packer.encode
        self._program, self._emitted, self._grid = program, emitted, grid

    def local_bytes(self, call: Call) -> int:
        return self._emitted.local_bytes

    def grid(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        _check_group(self._program, call, max_group_size)
        return self._grid.shape(call, rows, max_group_size)

    def fields(
        self, call: Call, first: int, rows: int, layouts: Mapping[int, ArrayLayout]
    ) -> tuple[Any, ...]:
        return tuple([get(call, first, rows, layouts) for get in self._emitted.packer.getters])

    def fault(self, report: bytes) -> KernelError | None:
        number, subscript, length, *place = struct.unpack_from(FAULT_FORMAT, report)
        if not number:
            return None
        label, line, axis, ndim = self._emitted.sites[number - 1]
        where = f"axis {axis} of `{label}`" if axis < ndim else f"a field of `{label}`"
        item = tuple(place[: self._program.rank]) if self._program.rank > 1 else place[0]
        return KernelError(
            f"kernel `{self._program.name}`: work-item {item} uses index {subscript}, which is out "
            f"of bounds for {where}, of length {length}. Guard the access with `if`, or make the "
            f"extent smaller.\n  {line}"
        )


@dataclass
class _Variants:
    program: ir.Program
    """A copy, so that the cache does not keep its own key alive."""
    by_class: dict[_Class, _Variant] = field(default_factory=dict)
    by_source: dict[tuple[Source, Grid, int], _Variant] = field(default_factory=dict)
    sources: dict[Source, Source] = field(default_factory=dict)


# Threads that race may each write a variant; `setdefault` gives them all the same one.
_cache: WeakKeyDictionary[ir.Program, _Variants] = WeakKeyDictionary()


def generate(spec: Specialisation, info: DeviceInfo, call: Call, options: Options) -> Code:
    assert isinstance(spec, ir.Program)
    if info.dialect is None:
        return interpreter.generate(spec, call, options)
    _check_group(spec, call, info.limits.group_size)
    variants = _cache.get(spec) or _cache.setdefault(spec, _Variants(copy(spec)))
    grid = Grid.choose(info, call, options.pace)
    key = _classify(variants.program, info.dialect, grid, call, options)
    return variants.by_class.get(key) or variants.by_class.setdefault(key, _write(variants, key))


def _check_group(program: ir.Program, call: Call, most: int) -> None:
    if call.group is not None and prod(call.group) > most:
        raise UnsupportedError(
            f"kernel `{program.name}` was given a group of {prod(call.group)} work-items; the "
            f"device allows it {most}. Use a smaller group."
        )


def _size_class(value: int) -> Interval:
    sign = 1 if value > 0 else 0 if value == 0 else -1
    most = next(most for most in _CEILINGS if value * sign <= most)
    return (-most if sign < 0 else sign), most


def _length_classes(shape: Shape) -> tuple[Interval, ...]:
    return tuple([meet(_size_class(length), LIMITS[ir.INT64]) for length in shape])


def _classify(
    program: ir.Program, dialect: Dialect, grid: Grid, call: Call, options: Options
) -> _Class:
    shapes, storage, local_shapes = [], [], []
    for array in program.arrays:
        position = array.position
        if position is None:
            continue
        shape = call.shapes[position]
        if array.space == "local":
            shape = tuple(map(index, shape))
            local_shapes.append((position, shape))
            shapes.append((position, tuple((length, length) for length in shape)))
            continue
        constant_bytes = None
        if array.space == "constant" and position not in options.spilled:
            constant_bytes = 0
            if dialect.constant_block is not None:
                constant_bytes = max(index(prod(shape)) * array.dtype.itemsize, 1)
        layout = options.layouts[position]
        storage.append((position, Storage.of(array.dtype, shape, layout, constant_bytes)))
        shapes.append((position, _length_classes(shape)))
    scalars = []
    for argument in dependence(program).steering:
        value = ir.integer(program, argument, call.scalars[argument.position])
        known = LIMITS[argument.dtype]
        scalars.append(known if argument.dtype == ir.BOOL else meet(_size_class(value), known))
    return _Class(
        dialect,
        grid,
        options.checked,
        _length_classes(call.extent),
        tuple(shapes),
        tuple(scalars),
        tuple(storage),
        tuple(local_shapes),
    )


def _write(variants: _Variants, key: _Class) -> _Variant:
    program = variants.program
    scalars = dict(zip(dependence(program).steering, key.scalars, strict=True))
    given = Given(key.extent, key.grid.group, dict(key.shapes), scalars)
    storage, local_shapes = dict(key.storage), dict(key.local_shapes)
    writer = Writer(program, key.dialect, key.grid, given, storage, local_shapes, key.checked)
    emitted = writer.finish()
    source = variants.sources.setdefault(emitted.source, emitted.source)
    variant = _Variant(program, emitted._replace(source=source), key.grid, key.checked)
    return variants.by_source.setdefault((source, key.grid, emitted.local_bytes), variant)
