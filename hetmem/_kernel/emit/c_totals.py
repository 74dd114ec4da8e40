"""Spells in C a reduction's running totals, and their way into its copies and its array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from hetmem._kernel import ir
from hetmem._kernel.analysis.updates import identity
from hetmem._kernel.emit.c_memory import Memory, spaced
from hetmem._kernel.emit.c_numbers import INT32, Numbers, Text
from hetmem._kernel.emit.c_values import Values
from hetmem._kernel.emit.tiling import Copies, Part

_COMPLEX = {
    "add": "a.re + b.re, a.im + b.im",
    "multiply": "a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re",
}


def scratch_parameter(numbers: Numbers) -> str:
    dialect = numbers.dialect
    return f"{spaced(dialect.global_space)}hm_uint8 *{spaced(dialect.restrict)}hm_scratch"


class Totals:
    """For the reduction that has this `number` in its launch's tiling."""

    def __init__(
        self, number: int, part: Part, numbers: Numbers, values: Values, memory: Memory
    ) -> None:
        self.number, self.part, self.dtype = number, part, part.reduction.dtype
        self._numbers, self._values, self._memory = numbers, values, memory
        self._operation, self._element = part.reduction.operation, part.reduction.element
        self.axes = range(len(ir.children(self._element)))
        self.type = numbers.type(self.dtype)
        self.identity = numbers.constant(identity(self._operation, self.dtype), self.dtype)

    def field(self, name: str, get: Callable[[Copies], int], dtype: ir.DType = INT32) -> str:
        number = self.number
        return self._values.field(
            f"{name}_{number}", dtype, lambda call, *_: get(call.tiling.copies[number])
        ).code

    def combined(self, a: str, b: str) -> str:
        numbers, dtype, name = self._numbers, self.dtype, self._operation
        if dtype.kind != "c":
            return numbers.operation(name, [Text(a, dtype), Text(b, dtype)], dtype).code
        body = f"{self.type} z = {{{_COMPLEX[name]}}};\n    return z;"
        parameters = f"{self.type} a, {self.type} b"
        return f"{numbers.define(f'hm_{name}_{dtype.name}', self.type, parameters, body)}({a}, {b})"

    def counts(self, total: str) -> str:
        """A test that a total is not the identity. An element with no update is never touched."""
        numbers, dtype, nothing = self._numbers, self.dtype, self.identity.code
        if dtype.kind in "biu":
            return f"{total} != {nothing}"
        bits = numbers.bits(ir.part_of(dtype) if dtype.kind == "c" else dtype)
        parts = (".re", ".im") if dtype.kind == "c" else ("",)
        return " || ".join(f"{bits}({total}{part}) != {bits}({nothing}{part})" for part in parts)

    def into_array(self, positions: Sequence[Text], total: str) -> str:
        """A statement that combines a total into an element."""
        numbers, element = self._numbers, self._element
        index = self._memory.index_type(element.array)
        positions = [numbers.cast(position, index) for position in positions]
        old = self._memory.load(element, positions)
        wide = numbers.cast(old, ir.FLOAT32) if old.dtype == ir.FLOAT16 else old
        new = Text(self.combined(numbers.cast(wide, self.dtype).code, total), self.dtype)
        return self._memory.store(element, positions, numbers.cast(new, old.dtype))

    def copies(self) -> str:
        """A pointer to the first."""
        space = spaced(self._numbers.dialect.global_space)
        return (
            f"(({space}{self.type} *)(hm_scratch + {self.field('copies_at', lambda c: c.offset)}))"
        )

    def size(self) -> str:
        return "1" if self.part.fills else self.field("size", lambda copies: copies.size)

    def place(self, positions: Sequence[Text]) -> str:
        """Where an element lies in a copy."""
        terms = (
            f"(hm_int32)({position.code} - {self._corner(axis)}) * {self._stride(axis)}"
            for axis, position in enumerate(positions)
        )
        return " + ".join(terms) or "0"

    def positions(self, place: str) -> list[Text]:
        """The element that lies at a place in a copy."""
        found = []
        for axis in self.axes:
            length = self.field(f"window_{axis}", lambda c, axis=axis: c.window.shape[axis])  # type: ignore[misc]
            code = f"({self._corner(axis)} + {place} / {self._stride(axis)} % {length})"
            found.append(Text(code, ir.INT64))
        return found

    def _corner(self, axis: int) -> str:
        return self.field(f"corner_{axis}", lambda copies: copies.window.corner[axis], ir.INT64)

    def _stride(self, axis: int) -> str:
        if axis == self.axes[-1]:
            return "1"
        return self.field(f"pitch_{axis}", lambda copies: prod(copies.window.shape[axis + 1 :]))
