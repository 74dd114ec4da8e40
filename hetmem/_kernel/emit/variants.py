"""Gives the code for a launch: sorts launches into few classes, and keeps one variant for each."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from operator import index
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hetmem._errors import KernelError, UnsupportedError
from hetmem._kernel import interpreter, ir
from hetmem._kernel.analysis.affine import Interval, meet
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.analysis.survey import Given
from hetmem._kernel.contract import ArrayLayout, Call, Check, Code, Options, Shape, Specialisation
from hetmem._kernel.emit.c_checks import REPORT_FORMAT, checks_of
from hetmem._kernel.emit.c_combine import combining_groups, left_to_combiner, write_combiner
from hetmem._kernel.emit.c_kernel import Emitted, Writer
from hetmem._kernel.emit.c_memory import Storage
from hetmem._kernel.emit.c_runs import RunWriter, takes_runs
from hetmem._kernel.emit.c_textures import is_dense
from hetmem._kernel.emit.c_tiles import TiledWriter
from hetmem._kernel.emit.grid import Grid
from hetmem._kernel.emit.shapes import (
    LARGE,
    MOST_SPECIALISED,
    SHORT,
    Uses,
    contiguous_axis,
    is_transposed,
    short_axes,
    uses_of,
)
from hetmem._kernel.emit.tiling import Scheme, spread
from hetmem._kernel.ir import LIMITS
from hetmem.backend import DeviceInfo, Dialect, Source, Triple

# The greatest value of each class of sizes. Two of the first class multiply within 32 bits, and
# the next ones leave room for a factor of 1024, of 8, and for a sum.
_CEILINGS = [(1 << bits) - 1 for bits in (15, 20, 27, 30, 40, 64)]
# A CPU's driver may keep the private arrays of a whole group on the stack of one thread.
_CPU_STACK_BYTES = 1 << 20


class _Class(NamedTuple):
    """All that the code may rely on. Classes that come to the same source share it."""

    dialect: Dialect
    grid: Grid
    checks: frozenset[Check]
    extent: tuple[Interval, ...]
    shapes: tuple[tuple[int, tuple[Interval, ...]], ...]
    scalars: tuple[Interval, ...]
    storage: tuple[tuple[int, Storage], ...]
    scheme: Scheme | None


class _Variant:
    """A `contract.Code` in a C-family language."""

    combiner: Code | None = None
    left_to_combiner: frozenset[int] = frozenset()

    def __init__(self, program: ir.Program, emitted: Emitted, grid: Grid) -> None:
        self.source = emitted.source
        self.reports_faults = bool(emitted.faults)
        self.textures = emitted.textures
        self.encode = emitted.packer.encode
        self._program, self.emitted, self._grid = program, emitted, grid
        private = (a for a in program.arrays if a.space == "private")
        self._private_bytes = sum(prod(a.shape or ()) * a.dtype.itemsize for a in private)

    def local_bytes(self, call: Call) -> int:
        return self.emitted.local_bytes

    def grid(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        _check_group(self._program, call, max_group_size)
        if self._grid.cpu and self._private_bytes:
            max_group_size = min(max_group_size, _CPU_STACK_BYTES // self._private_bytes)
        return self._grid.shape(call, rows, max_group_size)

    def fields(
        self, call: Call, first: int, rows: int, layouts: Mapping[int, ArrayLayout]
    ) -> tuple[Any, ...]:
        return tuple([get(call, first, rows, layouts) for get in self.emitted.packer.getters])

    def fault(self, report: bytes) -> KernelError | None:
        number, a, b, *item = struct.unpack_from(REPORT_FORMAT, report)
        if not number:
            return None
        program, fault = self._program, self.emitted.faults[number - 1]
        return KernelError(fault.message(program.name, item[: program.rank], (a, b)))


class _Tiled(_Variant):
    def grid(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        groups = spread(prod(call.tiling.tiles), self._grid.max_groups)
        return groups, (call.tiling.scheme.group_size, 1, 1)


class _Combiner(_Variant):
    def grid(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        groups = spread(combining_groups(call, self._grid.cpu), self._grid.max_groups)
        return groups, (call.tiling.scheme.combiners, 1, 1)


@dataclass
class _Variants:
    program: ir.Program
    """A copy, so that the cache does not keep its own key alive."""
    specialised: set[object] = field(default_factory=set)
    by_class: dict[_Class, _Variant] = field(default_factory=dict)
    by_source: dict[object, _Variant] = field(default_factory=dict)
    sources: dict[Source, Source] = field(default_factory=dict)

    @cached_property
    def uses(self) -> Uses:
        """Only a CPU's code needs them."""
        return uses_of(self.program)


# Threads that race may each write a variant; `setdefault` gives them all the same one.
_cache: WeakKeyDictionary[ir.Program, _Variants] = WeakKeyDictionary()


def generate(spec: Specialisation, info: DeviceInfo, call: Call, options: Options) -> Code:
    assert isinstance(spec, ir.Program)
    if info.dialect is None:
        return interpreter.generate(spec, call, options)
    _check_group(spec, call, info.limits.group_size)
    variants = _cache.get(spec) or _cache.setdefault(spec, _Variants(copy(spec)))
    if call.tiling is None:
        grid = Grid.choose(info, call, options.pace)
    else:
        grid = Grid.of_tiles(info, call.group if spec.uses_groups else None)
    key = _classify(variants, info.dialect, grid, call, options)
    if (found := variants.by_class.get(key)) is None:
        found = _write(variants, key)
        _check_local_memory(spec, found.local_bytes(call), info.limits.local_memory)
    return variants.by_class.setdefault(key, found)


def _check_local_memory(program: ir.Program, needed: int, most: int) -> None:
    """The user's own arrays are known to fit, but group functions need room too."""
    if needed > most and any(isinstance(node, ir.Collective) for node in ir.walk(*program.body)):
        raise UnsupportedError(
            f"kernel `{program.name}` needs {needed} bytes of local memory, with that of its group "
            f"functions; the device has {most}. Use a smaller group, or smaller local arrays."
        )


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
    variants: _Variants, dialect: Dialect, grid: Grid, call: Call, options: Options
) -> _Class:
    program, shapes, storage = variants.program, {}, {}
    for array in program.arrays:
        position = array.position
        if position is None:
            continue
        shape = call.shapes[position]
        if array.space == "local":
            shapes[position] = tuple((length, length) for length in map(index, shape))
            continue
        constant_bytes = None
        if array.space == "constant" and position not in options.spilled:
            constant_bytes = 0
            if dialect.constant_block is not None:
                constant_bytes = max(index(prod(shape)) * array.dtype.itemsize, 1)
        storage[position] = Storage.of(
            array.dtype, shape, options.layouts[position], constant_bytes
        )
        if position in options.textures and is_dense(array.dtype, shape, options.layouts[position]):
            storage[position] = storage[position]._replace(texture=True)
        shapes[position] = _length_classes(shape)
    values = {
        a: ir.integer(program, a, call.scalars[a.position]) for a in dependence(program).steering
    }
    scalars = {
        argument: LIMITS[ir.BOOL]
        if argument.dtype == ir.BOOL
        else meet(_size_class(value), LIMITS[argument.dtype])
        for argument, value in values.items()
    }
    checks = options.checks
    if options.checked:
        checks = frozenset(check for node in ir.walk(*program.body) for check in checks_of(node))
    scheme = call.tiling and call.tiling.scheme
    if grid.cpu and scheme is None:
        units = {position: each.unit_axis for position, each in storage.items()}
        grid = grid._replace(square=is_transposed(variants.uses, program.rank, units))
        if takes_runs(dialect, grid) and program.rank > 1:
            grid = _along_memory(grid, call, contiguous_axis(variants.uses, program.rank, units))
    inner = short_axes(call.extent) if takes_runs(dialect, grid) and not grid.axes else ()
    if grid.cpu and (short := _short_values(variants, call, options, values, inner)):
        if inner:
            axes = tuple(range(program.rank - len(inner)))
            grid = grid._replace(axes=axes, inner=tuple(map(index, inner)), square=False)
        for name, value in short.items():
            if isinstance(name, ir.Argument):
                scalars[name] = value, value
                continue
            what, position, axis = name
            if what == "length":
                shapes[position] = _with(shapes[position], axis, (value, value))
            elif what == "stride":
                strides = storage[position].strides or (None,) * len(shapes[position])
                storage[position] = storage[position]._replace(strides=_with(strides, axis, value))
    extent = _length_classes(call.extent)
    parts = (tuple(shapes.items()), tuple(scalars.values()), tuple(storage.items()))
    return _Class(dialect, grid, checks, extent, *parts, scheme)


def _along_memory(grid: Grid, call: Call, axis: int) -> Grid:
    """The grid with this axis as its fastest, if it and the launch are long enough to gain."""
    rank = len(call.extent)
    if axis == rank - 1 or call.extent[axis] < SHORT or prod(call.extent) < LARGE:
        return grid
    slower = (other for other in reversed(range(rank)) if other != axis)
    return grid._replace(axes=(*slower, axis), square=False)


def _with(items: tuple[Any, ...], position: int, item: object) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _short_values(
    variants: _Variants,
    call: Call,
    options: Options,
    scalars: Mapping[ir.Argument, int],
    inner: Shape,
) -> dict[Any, int]:
    """The short loop bounds, row strides and `inner` axes that are to be constants in the code."""
    bounds = variants.uses.bounds
    found: dict[Any, int] = {a: n for a, n in scalars.items() if a in bounds and a.dtype != ir.BOOL}
    found |= {("extent", None, axis): length for axis, length in enumerate(inner)}
    for array in variants.program.arrays:
        if array.position is None or array.space == "local":
            continue
        shape, strides = call.shapes[array.position], options.layouts[array.position].strides
        for axis, length in enumerate(shape):
            if ir.Length(array, axis) in bounds:
                found["length", array.position, axis] = length
        if array.ndim > 1 and 0 < strides[-2] <= SHORT * array.dtype.itemsize:
            found["stride", array.position, array.ndim - 2] = strides[-2]
    found = {
        name: n
        for name, n in found.items()
        if (isinstance(name, tuple) and name[0] == "stride") or 0 < n <= SHORT
    }
    if not found or prod(call.extent) < LARGE:
        return {}
    found = {name: index(n) for name, n in found.items()}
    if len(variants.specialised) < MOST_SPECIALISED:
        variants.specialised.add(tuple(found.items()))
    return found if tuple(found.items()) in variants.specialised else {}


def _write(variants: _Variants, key: _Class) -> _Variant:
    program = variants.program
    scalars = dict(zip(dependence(program).steering, key.scalars, strict=True))
    given = Given(key.extent, key.grid.group, dict(key.shapes), scalars)
    storage, scheme = dict(key.storage), key.scheme
    common = program, key.dialect, key.grid, given, storage

    def variant(kind: type[_Variant], emitted: Emitted) -> _Variant:
        source = variants.sources.setdefault(emitted.source, emitted.source)
        return kind(program, emitted._replace(source=source), key.grid)

    if scheme is None:
        writer = RunWriter if takes_runs(key.dialect, key.grid) else Writer
        made = variant(_Variant, writer(*common, key.checks).finish())
    else:
        made = variant(_Tiled, TiledWriter(*common, key.checks, scheme).finish())
        if scheme.targets:
            made.combiner = variant(_Combiner, write_combiner(*common, scheme))
            made.left_to_combiner = left_to_combiner(program, scheme)
    sources = made.source, made.combiner and made.combiner.source
    return variants.by_source.setdefault(
        (sources, key.grid, key.checks, made.emitted.local_bytes, scheme), made
    )
