"""Checking a launch's arguments, and turning them into what the lower layers take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from hetmem._errors import AccessError, UnsupportedError
from hetmem._kernel.contract import Alias, ArgumentType, ArrayType, Call, ScalarType, Usage
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._kernel.recipe import Recipe
from hetmem._memory import regions
from hetmem._memory.layout import is_c_contiguous
from hetmem._options import Mode, Placement, as_shape, check_option
from hetmem._runtime.accessor import Accessor
from hetmem._runtime.arguments import Constant, Local
from hetmem._runtime.engine import Engine
from hetmem._runtime.facts import Argument
from hetmem._runtime.launch import Launch
from hetmem._runtime.operands import Operand, from_outside
from hetmem._runtime.views import View
from hetmem._units import size_text

MOST_ITEMS = 1 << 48
_WEAK: dict[type, np.dtype[Any]] = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}
_NUMBERS = tuple(_WEAK)

Snapshot = Callable[[Operand, str], Operand]


def operand_of(value: object, engine: Engine, name: str) -> Operand:
    return value._operand() if isinstance(value, View) else from_outside(value, engine, name)


def overlap(first: Operand, second: Operand) -> bool:
    return regions.intersect(first.region, second.region)


def _extent_and_group(extent: Any, group: Any) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    extent = as_shape(extent, "extent")
    if not 1 <= len(extent) <= 3:
        raise ValueError(
            f"an extent has 1 to 3 parts, not {len(extent)}. Reshape the arrays, or loop over the "
            "other axes in the kernel."
        )
    if prod(extent) > MOST_ITEMS:
        raise ValueError(f"extent {extent} has more than 2**48 items. Split the launch.")
    if group is None:
        return extent, None
    group = as_shape(group, "group")
    if len(group) != len(extent) or 0 in group:
        raise ValueError(f"group {group} needs a positive size for each part of extent {extent}")
    if any(length % size for length, size in zip(extent, group, strict=True)):
        rounded = tuple(-(-n // size) * size for n, size in zip(extent, group, strict=True))
        raise ValueError(
            f"group {group} does not divide extent {extent}. Round the extent up to {rounded} and "
            "guard the accesses, with barriers outside the guard."
        )
    return extent, group


class Binding:
    """The arguments of one call to `parallel_for`."""

    def __init__(
        self,
        engine: Engine,
        extent: Any,
        kernel: Kernel | NativeKernel,
        args: Sequence[Any],
        group: Any,
        placement: Placement,
    ) -> None:
        if not isinstance(kernel, Kernel | NativeKernel):
            raise TypeError(f"{kernel!r} is not a kernel. Decorate the function with @hm.kernel.")
        check_option("placement", placement, Placement)
        self._engine = engine
        self._kernel = kernel
        self._types: list[ArgumentType] = []
        self._operands: dict[int, Operand] = {}
        self._modes: dict[int, Mode] = {}
        self._placements: dict[int, Placement] = {}
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._scalars: dict[int, Any] = {}
        self._extent, self._group = _extent_and_group(extent, group)
        self.repeatable = False
        """Whether the launch has the caller's own arrays, and no stand-in for one."""
        for position, value in enumerate(args):
            self._placements[position] = placement
            self._types.append(self._add(position, value))

    def _add(self, position: int, value: Any) -> ArgumentType:
        if isinstance(value, np.generic) and value.dtype.kind in "biufc":
            self._scalars[position] = value
            return ScalarType(value.dtype, False)
        if isinstance(value, _NUMBERS):
            kind = next(kind for kind in _NUMBERS if isinstance(value, kind))
            self._scalars[position] = value if type(value) is kind else kind(value)
            return ScalarType(_WEAK[kind], True)
        if isinstance(value, Local):
            self._shapes[position] = value._shape
            return ArrayType(value._dtype, len(value._shape), "local")
        constant = isinstance(value, Constant)
        if constant:
            value, self._placements[position] = value._buffer, "copy"
        if isinstance(value, Accessor):
            if value._engine not in (None, self._engine):
                raise ValueError(
                    f"argument {position} is an accessor for another accelerator than "
                    f"{self._engine.id}. Leave out on=, or use that accelerator's queue."
                )
            self._modes[position] = value._mode
            if value._placement != "auto":
                self._placements[position] = value._placement
            value = value._view
        if isinstance(value, View):
            value._check_engine(self._engine)
        operand = self._operands[position] = operand_of(value, self._engine, f"argument {position}")
        shape = self._shapes[position] = operand.layout.shape
        return ArrayType(operand.layout.dtype, len(shape), "constant" if constant else "global")

    def _prepare(self, aliases: dict[int, int]) -> tuple[Recipe, Call]:
        types = tuple(Alias(aliases[p]) if p in aliases else t for p, t in enumerate(self._types))
        shapes = {p: shape for p, shape in self._shapes.items() if p not in aliases}
        call = Call(extent=self._extent, group=self._group, shapes=shapes, scalars=self._scalars)
        return self._engine.cookbook.prepare(self._kernel, types, call), call

    def launch(self, snapshot: Snapshot) -> Launch:
        recipe, call = self._prepare({})
        recipe.check_scalars(call)
        for position, usage in recipe.usages.items():
            self._check_use(position, recipe.parameters[position], usage)
        firsts: dict[object, int] = {}
        names: dict[int, list[int]] = {}
        for position, operand in self._operands.items():
            at, shape, strides, _ = operand.layout
            if 1 in shape:
                strides = tuple(step * (n > 1) for n, step in zip(shape, strides, strict=True))
            same = (at, shape, strides, self._types[position]) if operand.region else position
            names.setdefault(firsts.setdefault(same, position), []).append(position)
        aliases = {other: first for first, others in names.items() for other in others[1:]}
        if aliases:
            recipe, call = self._prepare(aliases)
        arguments = {first: self._argument(recipe, others) for first, others in names.items()}

        stale = {}
        for a, b in combinations(arguments.values(), 2):
            if (a.usage.writes or b.usage.writes) and overlap(a.operand, b.operand):
                if a.usage.writes and b.usage.writes:
                    raise ValueError(
                        f"`{a.name}` and `{b.name}` are both written, and overlap without being "
                        "the same view. Pass disjoint arrays, or the very same one."
                    )
                reader = b if a.usage.writes else a
                stale[reader.name] = reader
        for reader in stale.values() if 0 not in self._extent else ():
            storage = reader.operand.storage
            if storage is not None and storage.residence != "follows":
                reader.placement = "auto"  # placement does not apply to an allocation
            reader.operand = snapshot(reader.operand, f"`{reader.name}` overlaps an output")
        self.repeatable = not stale and all(
            self._operands[alias].storage is self._operands[first].storage
            for alias, first in aliases.items()
        )
        return Launch(self._engine, recipe, call, arguments)

    def _check_use(self, position: int, name: str, usage: Usage) -> None:
        mode, operand = self._modes.get(position), self._operands[position]
        if (mode == "read" and usage.writes) or (
            mode in ("write", "discard_write") and usage.reads
        ):
            raise AccessError(
                f"`{name}` was declared {mode!r}, but the kernel "
                f"{'writes' if mode == 'read' else 'reads'} it. Declare it 'read_write'."
            )
        if usage.writes or mode not in (None, "read"):
            operand.check_writable(f"`{name}`")
        if operand.foreign is not None and isinstance(self._kernel, NativeKernel):
            _, shape, strides, dtype = operand.layout
            misplaced = operand.foreign.start.offset % self._engine.info.alignment
            if misplaced or not is_c_contiguous(shape, strides, dtype.itemsize):
                raise UnsupportedError(
                    f"native code needs `{name}` C-contiguous and aligned. Pass a copy of it."
                )

    def _argument(self, recipe: Recipe, positions: list[int]) -> Argument:
        """One array, which the kernel knows under one name or several."""
        first = positions[0]
        usage, modes = recipe.usages[first], set(map(self._modes.get, positions))
        if modes == {"discard_write"}:
            usage = replace(usage, writes=True, overwrites=True)
        elif "read_write" in modes or {"read", "discard_write"} <= modes:
            usage = replace(usage, reads=True, writes=True, overwrites=False)
        elif modes & {"write", "discard_write"}:
            usage = replace(usage, writes=True)
        operand, placement = self._operands[first], self._placements[first]
        for position in positions[1:]:
            # A plain array must hold its results on return, so it stands for a buffer over it.
            both = (operand, self._operands[position])
            operand = min(both, key=lambda o: (not o.writable, o.storage is not None))
            placement = self._placements[position] if placement == "auto" else placement
        note = ""
        if getattr(self._types[first], "space", None) == "constant":
            note = "constant memory"
            if first in recipe.spilled:
                limit = size_text(self._engine.info.limits.constant_memory)
                note = f"spilled to global memory: it does not fit the {limit} of constant memory"
        return Argument(recipe.parameters[first], operand, usage, placement, note)
