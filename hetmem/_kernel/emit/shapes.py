"""What a CPU's code gains from a launch's shapes: short lengths as constants, and a better grid."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.analysis.dependence import dependence
from hetmem._kernel.contract import Shape

SHORT = 16
"""A loop of up to this many iterations is worth unrolling, and a row this long is worth knowing."""
LARGE = 1 << 14
"""A launch of fewer work-items does not repay a compilation of its own."""
MOST_SPECIALISED = 8
"""How many sets of short values get code of their own. Any others share the general code."""


class Uses(NamedTuple):
    bounds: frozenset[ir.Expression]
    """The lengths and the arguments that go into the bounds of loops."""
    followers: tuple[tuple[int, tuple[frozenset[int], ...]], ...]
    """For accesses to arguments: the position, and the index's axes that each subscript uses."""


def uses_of(program: ir.Program) -> Uses:
    sources, nodes = dependence(program).sources, list(ir.walk(*program.body))
    known: dict[ir.Variable, frozenset[ir.Expression]] = {}

    def inputs(roots: Iterable[ir.Expression]) -> frozenset[ir.Expression]:
        found: set[ir.Expression] = set()
        pending: list[ir.Node] = list(roots)
        while pending:
            node = pending.pop()
            if isinstance(node, ir.Length | ir.Argument | ir.Coordinate):
                found.add(node)
            elif isinstance(node, ir.Variable):
                found |= known.get(node, frozenset())
            elif not isinstance(node, ir.Load):
                pending += ir.children(node)
        return frozenset(found)

    for variable, values in sources.items():
        known[variable] = inputs(values)

    def axes(subscript: ir.Expression) -> frozenset[int]:
        return frozenset(n.axis for n in inputs([subscript]) if isinstance(n, ir.Coordinate))

    loops = [node for node in nodes if isinstance(node, ir.For)]
    followers = (
        (node.array.position, tuple(map(axes, node.indices)))
        for node in nodes
        if isinstance(node, ir.Element) and node.array.position is not None
    )
    bounds = inputs(end for loop in loops for end in (loop.start, loop.stop))
    return Uses(bounds, tuple(dict.fromkeys(followers)))


def contiguous_axis(uses: Uses, rank: int, unit_axes: Mapping[int, int | None]) -> int:
    """An axis of the index along which every access is contiguous or stays put; else the last."""
    along, across = set[int](), set[int]()
    for position, axes in uses.followers:
        for k, used in enumerate(axes):
            (along if k == unit_axes.get(position) and len(used) == 1 else across).update(used)
    # Neighbours whose loops have different bounds cannot go in lockstep.
    across.update(node.axis for node in uses.bounds if isinstance(node, ir.Coordinate))
    return max(along - across, default=rank - 1) if rank - 1 in across else rank - 1


def short_axes(extent: Shape) -> Shape:
    """The lengths of the last axes, as far as those together would not fill a vector."""
    for first in range(1, len(extent)):
        if prod(extent[first:]) < SHORT:
            return extent[first:]
    return ()


def is_transposed(uses: Uses, rank: int, unit_axes: Mapping[int, int | None]) -> bool:
    """Whether neighbouring items go down a column of some array, while the next row goes along."""
    for position, axes in uses.followers:
        unit = unit_axes.get(position)
        if unit is not None and axes[unit] == {rank - 2} and {rank - 1} in axes:
            return True
    return False
