"""Keeps a CPU's compiler from moving a test that differs between work-items out of a loop.

If a test from before a loop chooses, inside it, between values that all items share,
Intel's vectoriser gives all the items of a vector the first one's choice. Mixing in a zero that
seems to change with each turn keeps the test in the loop, where it is handled correctly.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.emit.c_numbers import INT32
from hetmem._kernel.emit.c_values import Values
from hetmem._kernel.emit.grid import Grid


class Turns:
    """Follows the writer through the loops. It changes code only for a CPU."""

    def __init__(self, program: ir.Program, values: Values, grid: Grid) -> None:
        self._dependence, self._values, self._active = dependence(program), values, grid.cpu
        self._folded, self._axis = grid.folded, program.rank - 1
        self._lanes = {ir.Coordinate(kind, self._axis) for kind in ("index", "local_id")}
        """The items of a vector lie along the fastest axis."""
        self._counter: str | None = None
        self._changing: set[ir.Variable] = set()
        """The variables that plainly change with each turn of some enclosing loop."""
        self._uniform: set[ir.Variable] = set()
        """The variables that are plainly the same for all the items of a vector."""
        self._own: set[ir.Variable] = set()
        """Those that plainly differ between the items of a vector."""

    def assign(self, node: ir.Assign) -> None:
        (self._changing.add if self._changes(node.value) else self._changing.discard)(node.target)
        (self._own.add if self._differs(node.value) else self._own.discard)(node.target)
        if len(self._dependence.sources[node.target]) == 1 and self.is_uniform(node.value):
            self._uniform.add(node.target)

    @contextmanager
    def inside(self, loop: ir.For | ir.While, counter: str) -> Iterator[None]:
        """For writing a loop's body. `counter` is C for an integer that counts its turns."""
        outer, changing = self._counter, self._changing
        assigned = self._dependence.loops[id(loop)].assigned
        self._counter, self._changing = counter, changing.union(assigned)
        if isinstance(loop, ir.For):
            self._changing.add(loop.counter)
            if self.is_uniform(loop.start, loop.step):
                self._uniform.add(loop.counter)
        yield
        self._counter, self._changing = outer, changing.difference(assigned)

    def pinned(self, code: str, *tested: ir.Expression) -> str:
        """C for a condition or a loop's bound, with the zero mixed in if `tested` needs it."""
        if not (self._active and self._counter) or self.is_uniform(*tested):
            return code
        if self._changes(*tested):
            return code
        zero = self._values.field("zero", INT32, lambda *_: 0).code
        zero = f"((hm_int32){self._counter} & {zero})"
        return f"(!({code}) != !{zero})" if tested[0].dtype == ir.BOOL else f"({code} + {zero})"

    def is_at_risk(self, branch: ir.If | ir.Select) -> bool:
        """Whether it may choose between values that are each the same for all work-items."""
        if not (self._active and self._counter):
            return False
        if isinstance(branch, ir.Select):
            return not (self._differs(branch.then) or self._differs(branch.otherwise))
        assigned, own = set[ir.Variable](), set[ir.Variable]()
        for node in ir.walk(*branch.then, *branch.otherwise):
            if isinstance(node, ir.Assign):
                assigned.add(node.target)
                if self._differs(node.value, own):
                    own.add(node.target)
            elif isinstance(node, ir.Jump | ir.Fail) or (
                isinstance(node, ir.Store) and not self._differs(node.value, own)
            ):
                return True
        return assigned != own

    def is_uniform(self, *values: ir.Expression) -> bool:
        return not any(
            (isinstance(node, ir.Coordinate) and (self._folded or node.axis == self._axis))
            or (isinstance(node, ir.Element) and node.array.space == "private")
            or (isinstance(node, ir.Variable) and node not in self._uniform)
            for node in ir.walk(*values)
        )

    def _changes(self, *values: ir.Expression) -> bool:
        return any(isinstance(n, ir.Variable) and n in self._changing for n in ir.walk(*values))

    def _differs(self, value: ir.Node, also: Collection[ir.Variable] = ()) -> bool:
        if isinstance(value, ir.Coordinate):
            return value in self._lanes
        if isinstance(value, ir.Variable):
            return value in self._own or value in also
        if isinstance(value, ir.Select):  # a compiler may know which side is taken
            return self._differs(value.then, also) and self._differs(value.otherwise, also)
        return any(self._differs(child, also) for child in ir.children(value))
