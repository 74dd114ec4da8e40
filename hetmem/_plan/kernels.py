"""A kernel, generated or native, as plans see it: its use of each array, and its driver launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from operator import index
from typing import Any, NamedTuple

import numpy as np

from hetmem._errors import UnsupportedError
from hetmem._kernel import ir
from hetmem._kernel.analysis import analyse
from hetmem._kernel.analysis.reductions import Reduction
from hetmem._kernel.binding import PythonForm
from hetmem._kernel.contract import (
    Alias,
    Analysis,
    ArgumentType,
    ArrayLayout,
    ArrayType,
    Call,
    Check,
    Code,
    Options,
    ScalarType,
    Shape,
    Usage,
)
from hetmem._kernel.emit import generate
from hetmem._kernel.emit.c_textures import MOST_TEXTURES, sampled_arrays
from hetmem._kernel.emit.tiling import tile
from hetmem._kernel.frontend.calls import ONLY_IN_A_GROUP
from hetmem._kernel.fusion import FusedForm
from hetmem._kernel.native import NativeCode
from hetmem._kernel.symbolic import Applied, Int, Opaque, estimate
from hetmem._units import size_text
from hetmem.backend import DeviceInfo, LocalBytes, Program, Source, Span, Texture, Triple

_MOST_CONSTANTS = 8


class Target(NamedTuple):
    """A device, as plans see it."""

    id: str
    info: DeviceInfo
    compile: Callable[[Source], Program]
    unified: bool
    """Whether it has no memory apart from the host's."""
    staging: str | None
    checked: bool
    texture_limit: Callable[[np.dtype[Any], int], tuple[int, int]]


class Compiled(NamedTuple):
    program: Program
    code: Code | None


class Typed:
    """A kernel for one device and one set of argument types. Its methods take traced numbers."""

    name: str
    parameters: tuple[str, ...]
    is_native = False
    checks: frozenset[Check] = frozenset()
    """Those that its analysis has left to the kernel."""
    reductions: tuple[Reduction, ...] = ()

    def __init__(self, target: Target, types: tuple[ArgumentType, ...], call: Call) -> None:
        self.target, self.types, self.group = target, types, call.group
        self._programs: dict[int, Program] = {}
        """All that it has launched, since one must outlive its queued launches."""
        self.local_sizes: dict[int, int] = {}
        self.spilled: set[int] = set()
        """The constant arrays that do not fit in constant memory."""
        self.textures: set[int] = set()
        """The images that are sampled as textures, in launches whose layouts allow it."""
        room, count = target.info.limits.constant_memory, 0
        for position, kind in enumerate(types):
            if isinstance(kind, ArrayType) and kind.space != "global":
                nbytes = prod(call.shapes[position]) * kind.dtype.itemsize
                if kind.space == "local":
                    self.local_sizes[position] = -(-nbytes // 16) * 16
                elif (rounded := max(256, 1 << estimate(nbytes - 1).bit_length())) > room or (
                    count == _MOST_CONSTANTS
                ):
                    self.spilled.add(position)
                else:  # a driver counts the whole block, which may be rounded up
                    room, count = room - rounded, count + 1

    def analyse(self, call: Call) -> Analysis:
        """Also raises `OverflowError` for a Python int that its use cannot hold."""
        raise NotImplementedError

    def launch(
        self, call: Call, first: int, rows: int, options: Options, spans: Sequence[Any]
    ) -> Any:
        """The `Compiled` program, and the arguments of its `bind`.

        `spans` are in order of position, followed by the blocks of reports and of locks.
        If it needs scratch memory, there follow the size of that, and the launches that go before
        it and after it. None stands for the scratch memory among their arguments.
        """
        raise NotImplementedError

    def _check_limits(self, static_local_bytes: int) -> None:
        (where, info, *_), group = self.target, self.group
        needed = static_local_bytes + sum(self.local_sizes.values())
        if needed > info.limits.local_memory:
            raise UnsupportedError(
                f"kernel `{self.name}` needs {size_text(needed)} of local memory; {where} "
                f"has {size_text(info.limits.local_memory)}. Use a smaller group."
            )
        self._check_group(info.limits.group_size)
        widest = info.max_group
        if group and widest and any(n > most for n, most in zip(group[::-1], widest, strict=False)):
            raise UnsupportedError(
                f"group {group} is too wide for {where}, whose widest is "
                f"{widest[: len(group)][::-1]}. Put the longer side last."
            )

    def _check_group(self, most: int) -> None:
        if self.group is not None and prod(self.group) > most:
            raise UnsupportedError(
                f"a group of {prod(self.group)} items is too large for kernel `{self.name}` "
                f"on {self.target.id}, which allows {most}. Use a smaller group."
            )

    def _program(self, source: Source) -> Program:
        program = self.target.compile(source)
        self._programs[id(program)] = program
        return program


class Generated(Typed):
    def __init__(
        self,
        form: PythonForm | FusedForm,
        target: Target,
        types: tuple[ArgumentType, ...],
        call: Call,
    ) -> None:
        super().__init__(target, types, call)
        self.spec = spec = form.specialise(
            len(call.extent), types, target.info.doubles, call.shapes
        )
        self.name, self.parameters = spec.name, spec.parameters
        if spec.uses_groups and call.group is None:
            raise ValueError(
                f"kernel `{self.name}` uses work-groups or local memory, so it needs `group=`, "
                "which must divide the extent. Round the extent up and guard the accesses, with "
                f"barriers outside the guard. {ONLY_IN_A_GROUP}"
            )
        self._check_limits(spec.static_local_bytes)
        for position, array in sampled_arrays(spec).items():
            rows, columns, channels, *_ = (*call.shapes[position], 1)
            most = target.texture_limit(array.dtype, index(channels))
            if len(self.textures) < MOST_TEXTURES and rows <= most[0] and columns <= most[1]:
                self.textures.add(position)

    def _refuse_wide_atomics(self) -> None:
        reduced = {id(update.statement) for each in self.reductions for update in each.updates}
        for node in ir.walk(*self.spec.body):
            wide = isinstance(node, ir.Atomic) and node.element.stored.itemsize == 8
            if isinstance(node, ir.Atomic) and wide and id(node) not in reduced:
                raise UnsupportedError(
                    f"kernel `{self.name}` updates `{node.element.array.label}` atomically, and "
                    f"{self.target.id} has no 64-bit atomics. Use an array of int32, uint32 or "
                    f"float32.\n  {node.element.line}"
                )

    def analyse(self, call: Call) -> Analysis:
        ir.check_scalars(self.spec, call.scalars)
        info = self.target.info
        analysis = analyse(self.spec, call, info.type == "cpu" and info.dialect is not None)
        self.checks, self.reductions = analysis.checks, analysis.reductions
        if not info.wide_atomics:
            self._refuse_wide_atomics()
        return analysis

    def launch(
        self, call: Call, first: int, rows: int, options: Options, spans: Sequence[Any]
    ) -> Any:
        call, code = self.code_for(call, first, rows, options)
        self._check_group(self._program(code.source).max_group_size)
        layouts, combiner = options.layouts, code.combiner

        def command(code: Code, call: Call, arrays: Sequence[Any], blocks: Sequence[Any]) -> Any:
            program = self._program(code.source)
            local = [LocalBytes(nbytes)] if (nbytes := code.local_bytes(call)) else []
            values = Applied(code.encode, *code.fields(call, first, rows, layouts))
            grid = code.grid(call, rows, program.max_group_size)
            textures = [texture(position) for position in code.textures]
            return Compiled(program, code), *grid, (*arrays, *local, *textures, *blocks, values)

        def texture(position: int) -> Applied:
            rows, columns, channels, *_ = (*call.shapes[position], 1)
            dtype = sampled_arrays(self.spec)[position].dtype
            start = _pointers(layouts, spans)[position]
            return Applied(Texture, start, rows, columns, channels, dtype)

        arrays, reports = spans[: len(layouts)], spans[len(layouts) :][: 2 * code.reports_faults]
        if combiner is None:
            return command(code, call, arrays, reports)
        tiling, by_position = call.tiling, dict(zip(layouts, arrays, strict=True))
        targets = [by_position[array.position] for array in tiling.scheme.targets]
        clearing = [replace(call, tiling=tiling._replace(clears=True))]
        return (
            *command(code, call, arrays, [*reports, None]),
            tiling.scratch_bytes,
            [
                command(combiner, c, targets, [None])
                for c in clearing * tiling.scheme.needs_clearing
            ],
            [command(combiner, call, targets, [None])],
        )

    def code_for(self, call: Call, first: int, rows: int, options: Options) -> tuple[Call, Code]:
        """The call with any tiling that it needs, and its code."""
        info, lanes = self.target.info, self.target.info.limits.group_size
        options = replace(options, checks=self.checks, reductions=self.reductions)
        # A driver may fill a texture at each launch, and each chunk would pay for that.
        if self.textures and rows == call.extent[0]:
            options = replace(options, textures=frozenset(self.textures))
        if not self.reductions or info.dialect is None:
            return call, generate(self.spec, info, call, options)
        while True:  # a driver says how large a kernel's groups may be only once it is compiled
            tiling = tile(self.spec, info, call, self.reductions, first, rows, lanes)
            code = generate(self.spec, info, call := replace(call, tiling=tiling), options)
            sizes = [] if self.spec.uses_groups else [(code, tiling.scheme.group_size)]
            sizes += [(code.combiner, tiling.scheme.combiners)] if code.combiner else []
            limits = [(self._program(each.source).max_group_size, size) for each, size in sizes]
            if all(most >= size for most, size in limits):
                return call, code
            lanes = min(most for most, _ in limits)


class Native(Typed):
    is_native = True

    def __init__(
        self, native: NativeCode, target: Target, types: tuple[ArgumentType, ...], call: Call
    ) -> None:
        super().__init__(target, types, call)
        self.name, sources, modes = native.name, native.sources, native.modes
        self.parameters = tuple(f"argument {n}" for n in range(len(types)))
        language = next((k for k in sources if k in target.info.languages), None)
        if language is None:
            raise UnsupportedError(
                f"kernel `{self.name}` has source in {', '.join(sources)}; {target.id} "
                f"takes {', '.join(sorted(target.info.languages)) or 'only @hm.kernel'}."
            )
        self._modes: dict[int, set[str]] = {}
        spaces: list[Any] = []
        for position, (kind, mode) in enumerate(zip(types, modes, strict=True)):
            spaces.append("global" if isinstance(kind, Alias) else getattr(kind, "space", "value"))
            if (mode is None) != (spaces[-1] in ("value", "local")):
                wanted = "a scalar or hm.Local" if mode is None else "an array"
                raise TypeError(f"argument {position} of kernel `{self.name}` must be {wanted}")
            if isinstance(kind, ArrayType) and not kind.dtype.isnative:
                raise TypeError(
                    f"argument {position} of kernel `{self.name}` has dtype {kind.dtype}, whose "
                    "byte order native code cannot read. Convert it with astype()."
                )
            if mode is not None:
                first = kind.position if isinstance(kind, Alias) else position
                self._modes.setdefault(first, set()).add(mode)
        self.spilled.clear()  # the source, not hetmem, says where each pointer points
        self._check_limits(0)
        self._source = Source(
            name=self.name,
            language=language,
            parameters=tuple(spaces),
            text=sources[language],
            native=True,
        )

    def analyse(self, call: Call) -> Analysis:
        for position, value in call.scalars.items():
            weak = self.types[position] == ScalarType(np.dtype(np.int64), True)
            if weak and isinstance(value, Int) and not -1 << 63 <= value < 1 << 63:
                raise OverflowError(
                    f"argument {position} of kernel `{self.name}` is passed as int64, which cannot "
                    "hold it. Pass a NumPy scalar of the type that the kernel declares."
                )
        usages = {
            position: Usage(
                reads=bool(modes & {"read", "read_write"}),
                writes=modes != {"read"},
                atomic=False,
                overwrites=modes == {"discard_write"},
                halo=None,
                touches=None,
                sequential=True,
            )
            for position, modes in self._modes.items()
        }
        return Analysis(usages, None, frozenset())

    def launch(
        self, call: Call, first: int, rows: int, options: Options, spans: Sequence[Any]
    ) -> Any:
        compiled = Compiled(self._program(self._source), None)
        self._check_group(compiled.program.max_group_size)
        pointers = _pointers(options.layouts, spans)
        arguments: list[object] = []
        for position, kind in enumerate(self.types):
            if isinstance(kind, ScalarType):
                arguments.append(Applied(_bytes_of, call.scalars[position], kind.dtype))
            elif position in self.local_sizes:
                arguments.append(LocalBytes(max(self.local_sizes[position], 16)))
            else:
                arguments.append(pointers[kind.position if isinstance(kind, Alias) else position])
        grid = lru_cache(64)(partial(self._grid, compiled.program.max_group_size))
        return (compiled, *(Applied(grid, part, call.extent) for part in (0, 1)), tuple(arguments))

    def _grid(self, max_group_size: int, part: int, extent: Shape) -> Triple:
        """The groups if `part` is 0, else the group."""
        extent, info = extent[::-1], self.target.info
        if self.group is not None:
            group = list(self.group[::-1])
        else:  # native code has no guard, so the group must divide the extent
            group, room = [], min(256, max_group_size)
            for length, widest in zip(extent, info.max_group or (room,) * 3, strict=False):
                group.append(next(n for n in range(min(room, widest), 0, -1) if length % n == 0))
                room //= group[-1]
        groups = [length // n for length, n in zip(extent, group, strict=True)]
        if any(n > most for n, most in zip(groups, info.max_groups, strict=False)):
            raise UnsupportedError(
                f"kernel `{self.name}` needs {tuple(groups[::-1])} groups; {self.target.id} allows "
                f"{info.max_groups[: len(groups)][::-1]}. Use a larger group, or fewer axes."
            )
        x, y, z, *_ = (*(group if part else groups), 1, 1)
        return x, y, z


def _pointers(layouts: Mapping[int, ArrayLayout], spans: Sequence[Opaque]) -> dict[int, Applied]:
    return {
        position: Applied(Span, Opaque(f"{span.source}.memory"), layout.offset)
        for (position, layout), span in zip(layouts.items(), spans, strict=False)
    }


def _bytes_of(value: Any, dtype: np.dtype[Any]) -> bytes:
    return np.array(value, dtype).tobytes()
