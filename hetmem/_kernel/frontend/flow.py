"""Questions about control flow, and the tidying that follows from the answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from hetmem._kernel import ir

_FOLDED_RETURNS = 8
"""How many early returns in a row become `else` branches, each of which nests deeper."""


def falls_through(body: Sequence[ir.Statement]) -> bool:
    """Whether a work-item can reach the end of these statements."""
    if not body:
        return True
    match last := body[-1]:
        case ir.Return() | ir.Leave() | ir.Break() | ir.Continue():
            return False
        case ir.If():
            return falls_through(last.then) or falls_through(last.otherwise)
        case ir.While():
            endless = isinstance(last.condition, ir.Constant) and last.condition.value is True
            return not endless or _breaks(last.body)
        case ir.Assign() | ir.Store() | ir.Atomic() | ir.Barrier() | ir.Fail():
            return True
        case ir.For() | ir.Block():
            return True
        case _:
            assert_never(last)


def _breaks(body: ir.Body) -> bool:
    return any(
        isinstance(each, ir.Break)
        or (isinstance(each, ir.If) and _breaks(each.then + each.otherwise))
        or (isinstance(each, ir.Block) and _breaks(each.body))
        for each in body
    )


def assigned(body: Sequence[ir.Statement]) -> set[ir.Variable]:
    return {node.target for node in ir.walk(*body) if isinstance(node, ir.Assign)}


def may_change(node: ir.Expression, variables: set[ir.Variable]) -> bool:
    """Whether stores, or assignments to these variables, can change an expression's value."""
    return any(
        isinstance(each, ir.Load) or (isinstance(each, ir.Variable) and each in variables)
        for each in ir.walk(node)
    )


def enclose(body: ir.Body, label: str) -> ir.Body:
    """The statements, in a `Block` only if some jump to their end cannot be written with `else`."""
    body = _without_final_leaves(body, label, _FOLDED_RETURNS)
    jumps = any(isinstance(node, ir.Leave) and node.name == label for node in ir.walk(*body))
    return (ir.Block(label, body),) if jumps else body


def _without_final_leaves(body: ir.Body, label: str, folds: int) -> ir.Body:
    for position, statement in enumerate(body):
        if statement == ir.Leave(label):
            return body[:position]
        if not isinstance(statement, ir.If):
            continue
        then, otherwise, rest = statement.then, statement.otherwise, body[position + 1 :]
        if rest and folds and not falls_through(then):
            otherwise += rest
        elif rest and folds and not falls_through(otherwise):
            then += rest
        elif rest:
            continue
        folds -= bool(rest)
        sides = (_without_final_leaves(side, label, folds) for side in (then, otherwise))
        return (*body[:position], ir.If(statement.condition, *sides))
    return body


def without_unused(body: ir.Body, used: set[ir.Variable]) -> ir.Body:
    """The body without the results of atomics that nothing reads, which are costly to give."""
    result: list[ir.Statement] = []
    for each in body:
        if isinstance(each, ir.Atomic) and each.result not in used:
            each = replace(each, result=None)
        elif isinstance(each, ir.If):
            sides = (without_unused(side, used) for side in (each.then, each.otherwise))
            each = ir.If(each.condition, *sides)
        elif isinstance(each, ir.For | ir.While | ir.Block):
            each = replace(each, body=without_unused(each.body, used))
        result.append(each)
    return tuple(result)
