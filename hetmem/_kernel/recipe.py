"""A kernel, generated or native, prepared for one device, extent and set of argument shapes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from hetmem._errors import KernelError, UnsupportedError, typed
from hetmem._kernel.contract import (
    Alias,
    ArgumentType,
    ArrayLayout,
    ArrayType,
    Call,
    Options,
    ScalarType,
    Usage,
)
from hetmem._kernel.language import Kernel
from hetmem._kernel.native import NativeKernel
from hetmem._kernel.programs import Programs
from hetmem._units import size_text
from hetmem.backend import Argument, LocalBytes, Memory, Program, Source, Span, Triple

Layouts = Mapping[int, ArrayLayout]
Masks = Mapping[int, np.ndarray[Any, Any]]

_MOST_CONSTANTS = 8
_MOST_RECIPES = 512


class Launcher(ABC):
    """A compiled kernel for one arrangement of its arrays."""

    program: Program
    reports_faults = False

    @abstractmethod
    def bind(
        self, call: Call, first: int, rows: int, layouts: Layouts, memories: Sequence[Memory]
    ) -> Any:
        """Prepare the driver's launch. `memories` are in order of position, then a fault block."""

    def fault(self, report: bytes) -> KernelError | None:
        return None

    def _bind(self, grid: tuple[Triple, Triple], arguments: list[Argument]) -> Any:
        try:
            return self.program.bind(*grid, arguments)
        except Exception as error:
            raise typed(error) from error.__cause__


class Recipe(ABC):
    name: str
    parameters: tuple[str, ...]
    usages: Mapping[int, Usage]
    operations: float | None = None
    depends_on: frozenset[int] = frozenset()
    needs_c_order = False

    def __init__(
        self, where: str, programs: Programs, types: tuple[ArgumentType, ...], call: Call
    ) -> None:
        self.where = where
        self.programs = programs
        self.types = types
        self.call = call
        self.local_sizes: dict[int, int] = {}
        self.spilled: set[int] = set()
        """The constant arrays that do not fit in constant memory."""
        room, count = programs.info.limits.constant_memory, 0
        for position, kind in enumerate(types):
            if isinstance(kind, ArrayType) and kind.space != "global":
                nbytes = prod(call.shapes[position]) * kind.dtype.itemsize
                if kind.space == "local":
                    self.local_sizes[position] = -(-nbytes // 16) * 16
                elif (rounded := max(256, 1 << (nbytes - 1).bit_length())) > room or (
                    count == _MOST_CONSTANTS
                ):
                    self.spilled.add(position)
                else:  # a driver counts the whole block, which may be rounded up
                    room, count = room - rounded, count + 1

    @abstractmethod
    def launcher(
        self, layouts: Layouts, checked: bool, written: Masks, pace: int = 0
    ) -> Launcher: ...

    def check_scalars(self, call: Call) -> None:
        """Raise `OverflowError` for a Python int that its use cannot hold."""
        for position, value in call.scalars.items():
            kind = self.types[position]
            if isinstance(kind, ScalarType):
                np.array(value, kind.dtype)

    def _check_limits(self, static_local_bytes: int) -> None:
        info, group = self.programs.info, self.call.group
        needed = static_local_bytes + sum(self.local_sizes.values())
        if needed > info.limits.local_memory:
            raise UnsupportedError(
                f"kernel `{self.name}` needs {size_text(needed)} of local memory; {self.where} "
                f"has {size_text(info.limits.local_memory)}. Use a smaller group."
            )
        self.check_group(info.limits.group_size)
        widest = info.max_group
        if group and widest and any(n > most for n, most in zip(group[::-1], widest, strict=False)):
            raise UnsupportedError(
                f"group {group} is too wide for {self.where}, whose widest is "
                f"{widest[: len(group)][::-1]}. Put the longer side last."
            )

    def check_group(self, most: int) -> None:
        if self.call.group is not None and prod(self.call.group) > most:
            raise UnsupportedError(
                f"a group of {prod(self.call.group)} items is too large for kernel `{self.name}` "
                f"on {self.where}, which allows {most}. Use a smaller group."
            )


class _Generated(Recipe):
    def __init__(
        self,
        kernel: Kernel,
        where: str,
        programs: Programs,
        types: tuple[ArgumentType, ...],
        call: Call,
    ) -> None:
        from hetmem._kernel.analysis import analyse

        super().__init__(where, programs, types, call)
        self.spec = kernel.__hetmem__(len(call.extent), types, programs.info.doubles)
        self.name, self.parameters = self.spec.name, self.spec.parameters
        if self.spec.uses_groups and call.group is None:
            raise ValueError(
                f"kernel `{self.name}` uses work-groups or local memory, so it needs `group=`, "
                "which must divide the extent. Round the extent up and guard the accesses, with "
                "barriers outside the guard."
            )
        self._check_limits(self.spec.static_local_bytes)
        analysis = analyse(self.spec, call)
        self.usages, self.operations = analysis.usages, analysis.operations
        self.depends_on = analysis.depends_on

    def check_scalars(self, call: Call) -> None:
        from hetmem._kernel.ir import check_scalars

        check_scalars(self.spec, call.scalars)

    def launcher(self, layouts: Layouts, checked: bool, written: Masks, pace: int = 0) -> Launcher:
        options = Options(
            layouts=layouts,
            spilled=frozenset(self.spilled),
            checked=checked,
            written=written,
            pace=pace,
        )
        return _GeneratedLauncher(self, options)


class _GeneratedLauncher(Launcher):
    def __init__(self, recipe: _Generated, options: Options) -> None:
        from hetmem._kernel.emit import generate

        self._code = generate(recipe.spec, recipe.programs.info, recipe.call, options)
        self.program = recipe.programs.get(self._code.source)
        recipe.check_group(self.program.max_group_size)
        self.reports_faults = self._code.reports_faults
        self._local_bytes = self._code.local_bytes(recipe.call)
        self._check_scalars = recipe.check_scalars
        self._grids: dict[int, tuple[Triple, Triple]] = {}

    def bind(
        self, call: Call, first: int, rows: int, layouts: Layouts, memories: Sequence[Memory]
    ) -> Any:
        grid = self._grids.get(rows)
        if grid is None:
            grid = self._grids[rows] = self._code.grid(call, rows, self.program.max_group_size)
        arguments: list[Argument] = [Span(memory, 0) for memory in memories]
        if self._local_bytes:
            arguments.insert(len(layouts), LocalBytes(self._local_bytes))
        self._check_scalars(call)
        arguments.append(self._code.encode(*self._code.fields(call, first, rows, layouts)))
        return self._bind(grid, arguments)

    def fault(self, report: bytes) -> KernelError | None:
        return self._code.fault(report)


class _Native(Recipe):
    needs_c_order = True

    def __init__(
        self,
        kernel: NativeKernel,
        where: str,
        programs: Programs,
        types: tuple[ArgumentType, ...],
        call: Call,
    ) -> None:
        super().__init__(where, programs, types, call)
        self.name = kernel.__hetmem__.name
        self.parameters = tuple(f"argument {n}" for n in range(len(types)))
        modes = kernel.__hetmem__.modes
        if len(modes) != len(types):
            raise TypeError(f"kernel `{self.name}` takes {len(modes)} arguments, not {len(types)}")
        language = next(
            (k for k in kernel.__hetmem__.sources if k in programs.info.languages), None
        )
        if language is None:
            raise UnsupportedError(
                f"kernel `{self.name}` has source in {', '.join(kernel.__hetmem__[1])}; {where} "
                f"takes {', '.join(sorted(programs.info.languages)) or 'only @hm.kernel'}."
            )
        merged: dict[int, set[str]] = {}
        parameters: list[Any] = []
        for position, (kind, mode) in enumerate(zip(types, modes, strict=True)):
            space = "global" if isinstance(kind, Alias) else getattr(kind, "space", "value")
            parameters.append(space)
            if (mode is None) != (space in ("value", "local")):
                wanted = "a scalar or hm.Local" if mode is None else "an array"
                raise TypeError(f"argument {position} of kernel `{self.name}` must be {wanted}")
            if isinstance(kind, ArrayType) and not kind.dtype.isnative:
                raise TypeError(
                    f"argument {position} of kernel `{self.name}` has dtype {kind.dtype}, whose "
                    "byte order native code cannot read. Convert it with astype()."
                )
            if mode is not None:
                first = kind.position if isinstance(kind, Alias) else position
                merged.setdefault(first, set()).add(mode)
        self.spilled.clear()  # the source, not hetmem, says where each pointer points
        self.usages = {
            position: Usage(
                reads=bool(found & {"read", "read_write"}),
                writes=found != {"read"},
                atomic=False,
                overwrites=found == {"discard_write"},
                halo=None,
                touches=None,
                sequential=True,
            )
            for position, found in merged.items()
        }
        self._check_limits(0)
        self.source = Source(
            name=self.name,
            language=language,
            parameters=tuple(parameters),
            text=kernel.__hetmem__.sources[language],
            native=True,
        )

    def launcher(self, layouts: Layouts, checked: bool, written: Masks, pace: int = 0) -> Launcher:
        return _NativeLauncher(self)


class _NativeLauncher(Launcher):
    def __init__(self, recipe: _Native) -> None:
        self._recipe = recipe
        self.program = recipe.programs.get(recipe.source)
        recipe.check_group(self.program.max_group_size)
        extent, info = recipe.call.extent[::-1], recipe.programs.info
        if recipe.call.group is not None:
            group = list(recipe.call.group[::-1])
        else:  # native code has no guard, so the group must divide the extent
            group, room = [], min(256, self.program.max_group_size)
            for length, widest in zip(extent, info.max_group or (room,) * 3, strict=False):
                group.append(max(n for n in range(1, min(room, widest) + 1) if length % n == 0))
                room //= group[-1]
        groups = [length // n for length, n in zip(extent, group, strict=True)]
        if any(n > most for n, most in zip(groups, info.max_groups, strict=False)):
            raise UnsupportedError(
                f"kernel `{recipe.name}` needs {tuple(groups[::-1])} groups; {recipe.where} allows "
                f"{info.max_groups[: len(groups)][::-1]}. Use a larger group, or fewer axes."
            )
        self._grid: tuple[Any, Any] = ((*groups, 1, 1)[:3], (*group, 1, 1)[:3])

    def bind(
        self, call: Call, first: int, rows: int, layouts: Layouts, memories: Sequence[Memory]
    ) -> Any:
        spans = {p: Span(m, layouts[p].offset) for p, m in zip(layouts, memories, strict=True)}
        arguments: list[Argument] = []
        for position, kind in enumerate(self._recipe.types):
            if isinstance(kind, Alias):
                arguments.append(spans[kind.position])
            elif isinstance(kind, ArrayType):
                local = self._recipe.local_sizes.get(position)
                arguments.append(spans[position] if local is None else LocalBytes(max(local, 16)))
            else:
                arguments.append(np.array(call.scalars[position], kind.dtype).tobytes())
        return self._bind(self._grid, arguments)


class Cookbook:
    """One device's recently used recipes."""

    def __init__(self, where: str, programs: Programs) -> None:
        self._where = where
        self._programs = programs
        self._shelf = lru_cache(_MOST_RECIPES)(lambda *key: {})

    def prepare(
        self, kernel: Kernel | NativeKernel, types: tuple[ArgumentType, ...], call: Call
    ) -> Recipe:
        shelf: dict[object, Recipe] = self._shelf(
            kernel, types, call.extent, call.group, *call.shapes.values()
        )
        recipes = list(shelf.values())
        if recipes and (found := shelf.get(_relied_on(recipes[0], call))) is not None:
            return found
        recipe: Recipe
        if isinstance(kernel, NativeKernel):
            recipe = _Native(kernel, self._where, self._programs, types, call)
        else:
            recipe = _Generated(kernel, self._where, self._programs, types, call)
        if len(shelf) >= 64:
            shelf.clear()
        shelf[_relied_on(recipe, call)] = recipe
        return recipe


def _relied_on(recipe: Recipe, call: Call) -> object:
    return tuple(call.scalars[position] for position in recipe.depends_on)
