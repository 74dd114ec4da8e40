"""Writes a kernel as one C-family function, for one class of launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from math import prod
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.emit import c_textures
from hetmem._kernel.emit.c_body import BodyWriter
from hetmem._kernel.emit.c_memory import Memory
from hetmem._kernel.emit.c_numbers import UINT32, Text
from hetmem._kernel.emit.c_values import Packer, Values
from hetmem.backend import Source, Triple
from hetmem.backend._records import Parameter

_LARGEST_COPIED = 200
"""In nodes. A larger kernel spends its time on arithmetic, and a second copy slows its build."""


class Emitted(NamedTuple):
    source: Source
    packer: Packer
    local_bytes: int
    textures: tuple[int, ...]
    faults: tuple[ir.Fail, ...] = ()


def assembled(
    symbol: str,
    group: Triple | None,
    values: Values,
    memory: Memory,
    further: Sequence[str],
    lines: Sequence[str],
    textures: tuple[int, ...] = (),
) -> Emitted:
    """A kernel's whole source. `further` declares the global pointers that follow its arrays."""
    numbers = values.numbers
    dialect, header = numbers.dialect, numbers.dialect.kernel
    if group is not None:
        x, y, z = group
        header += " " + dialect.fixed_group.format(x=x, y=y, z=z, size=x * y * z)
    declaration, packer = values.finish()
    parameters = (*memory.parameters, *map(c_textures.parameter, textures), *further)
    signature = ",\n    ".join((*parameters, "const hm_values hm_v"))
    parts = [dialect.prelude, *numbers.definitions.values(), declaration]
    parts += [f"{header} {symbol}(\n    {signature}\n) {{", *lines, "}\n"]
    pointers: list[Parameter] = ["global"] * len(further)
    images: list[Parameter] = ["texture"] * len(textures)
    kinds: list[Parameter] = [*memory.kinds, *images, *pointers, "value"]
    source = Source(
        name=symbol, language=dialect.language, parameters=tuple(kinds), text="\n".join(parts)
    )
    return Emitted(source, packer, memory.local_bytes, textures)


class Writer(BodyWriter):
    """Finds where each work-item is, and puts the body in a function. `finish` gives that."""

    @cached_property
    def _two_copies(self) -> bool:
        grid, nodes = self._grid, list(ir.walk(*self._program.body))
        return (
            grid.cpu
            and not (grid.group or grid.folded)
            and len(nodes) <= _LARGEST_COPIED
            and not any(isinstance(node, ir.Block) for node in nodes)
        )

    def finish(self) -> Emitted:
        dialect, memory, numbers = self._dialect, self._memory, self._numbers
        with ExitStack() as loops:
            for line in memory.declarations:
                self._say(line)
            self._locate_item(loops)
            for variable, dtype in self._variables.items():
                zero = self._lanes.initial(variable, numbers.constant(0, dtype)).code
                self._say(f"{numbers.type(dtype)} {variable.name} = {zero};")
            opening = len(self._lines)
            if self._has_vote:
                first = " && ".join(f"{part} == 0" for part in dialect.local_id)
                self._say(f"int hm_leaves; if ({first}) *hm_group_failed = 0; {dialect.barrier};")
            if self._two_copies:
                self._spare_full_groups()
            else:
                self._body(self._program.body)
            if self._goes_on:
                self._say("hm_done:;")
            if self._checks.wanted:
                indent = "    " * self._depth
                zero = self._lanes.disguised(numbers.constant(0, UINT32)).code
                self._lines[opening:opening] = [indent + d for d in self._checks.declarations(zero)]
                index = [self._coordinates["index", axis] for axis in range(self._program.rank)]
                for line in self._checks.report(index):
                    self._say(line)

        self._lines[:0] = [f"    {line}" for line in self._lanes.declarations()]
        return assembled(
            self._program.symbol,
            self._fixed_group,
            self._values,
            memory,
            self._further_parameters(),
            self._lines,
            self._textures,
        )._replace(faults=tuple(self._checks.faults))

    @property
    def _fixed_group(self) -> Triple | None:
        return self._grid.fixed_group

    def _further_parameters(self) -> list[str]:
        return self._checks.parameters() if self._checks.wanted else []

    def _locate_item(self, loops: ExitStack) -> None:
        """End the work-items that only pad the grid, and name the coordinates of the others."""
        dialect, grid, rank = self._dialect, self._grid, self._program.rank
        ids = dialect.global_id if grid.group is None else dialect.group_id
        places, local_ids = list(ids[:rank][::-1]), list(dialect.local_id[:rank][::-1])
        if grid.folded:
            places = self._unfold(ids[0])
            for axis, size in enumerate(group := grid.group or ()):
                local_ids[axis] = f"({dialect.local_id[0]} / {prod(group[axis + 1 :])} % {size})"
        elif grid.group is None:
            word = UINT32 if self._narrow else ir.UINT64
            tests = [f"{at} >= {self._count(axis, word)}" for axis, at in enumerate(places)]
            if tests := tests[:-1] if self._two_copies else tests:
                self._say(f"if ({' || '.join(tests)}) return;")
            if grid.pace:
                places[0] = loops.enter_context(self._each_row(places[0]))

        for axis, place in enumerate(places):
            dtype = self._held(ir.INT64, self._given.extent[axis])
            held, size = self._numbers.type(dtype), grid.group[axis] if grid.group else 1
            place = f"({held}){place}"
            if axis == 0:
                place = f"{self._first(dtype)} + {place}"
            if grid.group is not None:
                outer = self._name("group_id", axis, dtype, place)
                inner = self._name("local_id", axis, dtype, f"({held}){local_ids[axis]}")
                place = f"{outer} * {size} + {inner}"
            self._name("index", axis, dtype, place)

    @contextmanager
    def _each_row(self, first: str) -> Iterator[str]:
        """The loop of a paced work-item over its rows. Gives the row's name."""
        rows = self._values.field("rows", UINT32, lambda call, first, rows, _: rows).code
        step = self._count(0, UINT32)
        self._say("#pragma unroll 1")  # or it would read several rows at once after all
        with self._braces(f"for (hm_uint32 hm_row = {first}; hm_row < {rows}; hm_row += {step})"):
            yield "hm_row"

    def _spare_full_groups(self) -> None:
        """Write the body twice, and guard the fastest axis only in the groups that are padded.

        A CPU's vectoriser turns a guard into masked stores, which can be several times slower.
        """
        grid, dialect = self._grid, self._dialect
        full = self._values.field(
            "full_groups", ir.UINT64, lambda call, f, rows, _: grid.full_groups(call, rows)
        )
        with self._braces(f"if ({dialect.group_id[0]} < {full.code})"):
            self._body(self._program.body)
        # This runs once at most. As an `if`, it would be merged back into the copy above.
        count = self._count(self._program.rank - 1, ir.UINT64)
        once = f"hm_uint64 hm_at = {dialect.global_id[0]}; hm_at < {count}; hm_at += {count}"
        with self._braces(f"else for ({once})"):
            self._body(self._program.body)

    def _name(self, kind: str, axis: int, dtype: ir.DType, code: str) -> str:
        name = f"hm_{kind}_{axis}"
        self._say(f"const {self._numbers.type(dtype)} {name} = {code};")
        self._coordinates[kind, axis] = Text(name, dtype)
        return name

    def _first(self, dtype: ir.DType) -> str:
        size = self._grid.group[0] if self._grid.group else 1
        return self._values.field("first", dtype, lambda call, first, *_: first // size).code

    def _count(self, axis: int, dtype: ir.DType) -> str:
        counts = self._grid.counts
        return self._values.field(
            f"count_{axis}", dtype, lambda call, first, rows, _: counts(call, rows)[axis]
        ).code

    def _unfold(self, across: str) -> list[str]:
        grid, (_, y, z) = self._grid, self._dialect.group_id
        line = self._values.field(
            "line", ir.UINT64, lambda call, f, rows, _: grid.line(prod(grid.counts(call, rows)))
        )
        total = self._values.field(
            "total", ir.UINT64, lambda call, f, rows, _: prod(grid.counts(call, rows))
        )
        lines = f"({y} + (hm_uint64){z} * {grid.lines_per_layer})"
        self._say(f"const hm_uint64 hm_place = {across} + {line.code} * {lines};")
        self._say(f"if (hm_place >= {total.code}) return;")
        if self._program.rank == 1:
            return ["hm_place"]
        # A 64-bit division is several times slower, so a place that fits 32 bits avoids it.
        quotient = self._numbers.define(
            "hm_quotient",
            "hm_uint64",
            "hm_uint64 a, hm_uint64 b",
            "return (a | b) >> 32 ? a / b : (hm_uint32)a / (hm_uint32)b;",
        )
        places, rest = [], "hm_place"
        for axis in range(self._program.rank - 1, 0, -1):
            count, outer = self._count(axis, ir.UINT64), f"hm_outer_{axis}"
            self._say(f"const hm_uint64 {outer} = {quotient}({rest}, {count});")
            places.append(f"({rest} - {outer} * {count})")
            rest = outer
        return [rest, *places[::-1]]
