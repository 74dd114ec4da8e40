"""Keeps a CPU's vectoriser from giving one work-item's value to its neighbours.

Where items take different paths, and each path gives a value that is the same for all items,
Intel's CPU runtime can take the merged value to be the same for all items too. So such values are
*disguised*: XORed with a zero that the compiler cannot see to be zero, or the same in each item.
"""

from __future__ import annotations

from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.analysis.divergence import Divergence
from hetmem._kernel.emit.c_numbers import INT32, UINT32, Numbers, Text
from hetmem._kernel.emit.c_values import Values


class Lanes:
    """Each method takes a value as written in C, and gives it back, disguised if need be."""

    def __init__(self, program: ir.Program, numbers: Numbers, values: Values, cpu: bool) -> None:
        self._numbers, self._values = numbers, values
        self._paths = Divergence(program) if cpu else None
        self._sources = dependence(program).sources
        self._irregular = set(self._paths.merged if self._paths else ())
        """The variables in which a compiler can see no pattern from item to item."""
        self._index = {ir.Coordinate("index", axis) for axis in range(program.rank)}
        self._uses = 0

    def declarations(self) -> list[str]:
        """Ask last, and put them first."""
        if not self._uses:
            return []
        ids = " + ".join(self._numbers.dialect.global_id)
        zero = self._values.field("zero", UINT32, lambda *_: 0).code
        return [
            f"const hm_uint32 hm_lane = (hm_uint32)({ids});",
            f"const hm_int32 hm_zero = (hm_int32)(hm_lane * hm_lane & {zero});",
        ]

    def initial(self, variable: ir.Variable, value: Text) -> Text:
        return self.disguised(value) if self._paths and variable in self._paths.merged else value

    def assigned(self, node: ir.Assign, value: Text) -> Text:
        if not self._is_irregular(node.value):
            return self.initial(node.target, value)
        if len(self._sources[node.target]) == 1:
            self._irregular.add(node.target)
        return value

    def stored(self, node: ir.Store | ir.Atomic, value: Text, source: ir.Expression) -> Text:
        """A compiler may move the stores of several paths to where they meet."""
        partial = self._paths and self._paths.is_partial(node)
        return self.disguised(value) if partial and not self._is_irregular(source) else value

    def selected(self, node: ir.Select, value: Text) -> Text:
        """For one side. A compiler may turn a select in a loop into a branch round two loops."""
        divides = self._paths and self._paths.varies(node.condition)
        regular = divides and not self._is_irregular(node.then, node.otherwise)
        return self.disguised(value) if regular else value

    def disguised(self, value: Text) -> Text:
        numbers, dtype = self._numbers, value.dtype
        if self._paths is None:
            return value
        if dtype.kind == "c":
            parts = [numbers.operation(n, [value], ir.part_of(dtype)) for n in ("real", "imag")]
            return numbers.operation("complex", [self.disguised(parts[0]), parts[1]], dtype)
        if dtype.kind == "f":
            bits = numbers.operation("bits", [value], ir.unsigned(dtype.itemsize))
            return numbers.operation("from_bits", [self.disguised(bits)], dtype)
        # Each has another shift, or the compiler would merge the values first and XOR them once.
        self._uses += 1
        zero = Text(f"(hm_zero >> {self._uses % 31})", INT32)
        zero = zero if dtype == ir.BOOL else numbers.cast(zero, dtype)
        return numbers.operation("bitwise_xor", [value, zero], dtype)

    def _is_irregular(self, *values: ir.Expression) -> bool:
        return self._paths is not None and any(
            (isinstance(node, ir.Variable) and node in self._irregular)
            or (isinstance(node, ir.Element) and self._is_items_own(node))
            for node in ir.walk(*values)
        )

    def _is_items_own(self, element: ir.Element) -> bool:
        """A vector's items may lie along any one axis, so the subscripts must follow them all."""
        used = {node for node in ir.walk(element) if isinstance(node, ir.Coordinate)}
        return element.array.space != "private" and self._index <= used
