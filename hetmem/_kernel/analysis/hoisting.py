"""Finds the checks in a loop that can be made for all its iterations before it starts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from hetmem._kernel import ir
from hetmem._kernel.contract import Check

_ZERO = ir.Constant(0, ir.INT64)
_LARGEST_OFFSET = 32
"""In nodes."""


class Hoisted(NamedTuple):
    """A subscript that is `offset`, plus the loop's counter if it `moves`."""

    element: ir.Element
    axis: int
    moves: bool
    offset: ir.Expression
    """It holds no load, and no variable that the loop assigns."""


def hoistable(loop: ir.For, checks: Container[Check]) -> list[Hoisted]:
    """Only an innermost loop that counts up has any, since the loop must be written twice."""
    nodes = list(ir.walk(*loop.body))
    rises = isinstance(loop.step, ir.Constant) and loop.step.value.real > 0
    if not rises or any(isinstance(n, ir.For | ir.While | ir.Barrier | ir.Block) for n in nodes):
        return []
    assigned = Counter(node.target for node in nodes if isinstance(node, ir.Assign))
    assigned.update(node.result for node in nodes if isinstance(node, ir.Atomic) and node.result)
    known: dict[ir.Variable, tuple[bool, ir.Expression]] = {loop.counter: (True, _ZERO)}

    def split(node: ir.Expression) -> tuple[bool, ir.Expression] | None:
        if isinstance(node, ir.Variable):
            return known.get(node, None if node in assigned else (False, node))
        if isinstance(node, ir.Cast) and node.value.dtype.kind in "iu":
            inner = split(node.value)
            return None if inner is None or inner[0] else (False, ir.Cast(inner[1], node.dtype))
        if not isinstance(node, ir.Operation):
            return None if ir.children(node) else (False, node)
        if node.name not in ("add", "subtract", "multiply") or node.dtype.kind not in "iu":
            return None
        a, b = (split(operand) for operand in node.operands)
        if a is None or b is None or a[0] + b[0] > (node.name != "multiply"):
            return None
        offset = ir.Operation(node.name, (a[1], b[1]), node.dtype)
        if (b[0] and node.name == "subtract") or len(list(ir.walk(offset))) > _LARGEST_OFFSET:
            return None
        return a[0] or b[0], offset

    found, seen = [], set()
    for statement in loop.body:
        for element in (node for node in ir.walk(statement) if isinstance(node, ir.Element)):
            for axis, subscript in enumerate(ir.children(element)):
                assert isinstance(subscript, ir.Expression)
                if (check := (id(element), axis)) in checks and check not in seen:
                    seen.add(check)
                    if (parts := split(subscript)) is not None:
                        found.append(Hoisted(element, axis, *parts))
        once = isinstance(statement, ir.Assign) and assigned[statement.target] == 1
        if once and isinstance(statement, ir.Assign) and (parts := split(statement.value)):
            known[statement.target] = parts
    return found
