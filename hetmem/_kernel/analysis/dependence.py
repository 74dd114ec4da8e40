"""Finds what does not change between launches: which values steer a kernel, and which are data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import assert_never
from weakref import WeakKeyDictionary

from hetmem._kernel import ir

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})


@dataclass(frozen=True)
class Loop:
    assigned: tuple[ir.Variable, ...]
    breaks: bool
    """Whether it may end early, and go on with the statement after it."""
    escapes: bool
    """Whether a jump may skip the statement after it."""
    follows_data: bool
    """Whether the data decides its bounds or its condition."""


@dataclass(frozen=True)
class Dependence:
    steering: tuple[ir.Argument, ...]
    """The integer and bool arguments that decide which elements are touched."""
    loops: dict[int, Loop]
    """By the `id` of the statement."""
    sources: dict[ir.Variable, list[ir.Expression]]
    """What each variable is made from, in the order of their first assignments."""
    has_barriers: bool
    last_uses: dict[int, set[ir.Variable]]
    """By the `id` of a statement, the variables of which nothing need be known after it."""

    def origins(self, *values: ir.Expression) -> Iterator[ir.Node]:
        """All the nodes that go into these values, by way of any variables."""
        seen: set[ir.Variable] = set()
        pending = list(values)
        while pending:
            for node in ir.walk(pending.pop()):
                yield node
                if isinstance(node, ir.Variable) and node not in seen:
                    seen.add(node)
                    pending += self.sources.get(node, ())


_found: WeakKeyDictionary[ir.Program, Dependence] = WeakKeyDictionary()


def dependence(program: ir.Program) -> Dependence:
    found = _found.get(program)
    if found is None:
        found = _found[program] = _Finder(program).result()
    return found


def _jumps(body: ir.Body) -> Iterator[ir.Jump]:
    """The jumps, but for `Continue`, that lead out of these statements."""
    for node in body:
        match node:
            case ir.Break() | ir.Return() | ir.Leave():
                yield node
            case ir.If():
                yield from _jumps(node.then + node.otherwise)
            case ir.For() | ir.While():
                yield from (jump for jump in _jumps(node.body) if jump != ir.Break())
            case ir.Block():
                yield from (jump for jump in _jumps(node.body) if jump != ir.Leave(node.name))
            case ir.Assign() | ir.Store() | ir.Atomic() | ir.Barrier() | ir.Fail() | ir.Continue():
                pass
            case _:
                assert_never(node)


def foreseeable_guard(loop: ir.For) -> ir.If | None:
    """The `if` round a loop's loads, if its test can be made for every iteration beforehand."""
    *opening, guard = loop.body or (None,)
    if not isinstance(guard, ir.If) or guard.otherwise:
        return None
    if not all(isinstance(node, ir.Assign | ir.Store) for node in guard.then):
        return None
    loads = (node for node in ir.walk(*guard.then) if isinstance(node, ir.Load))
    if not any(load.element.array.space == "global" for load in loads):
        return None
    unsettled = {node.target for node in ir.walk(loop) if isinstance(node, ir.Assign)}

    def is_settled(value: ir.Expression) -> bool:
        return not any(
            isinstance(node, ir.Load) or (isinstance(node, ir.Variable) and node in unsettled)
            for node in ir.walk(value)
        )

    for node in opening:
        if not (isinstance(node, ir.Assign) and is_settled(node.value)):
            return None
        unsettled.discard(node.target)
    return guard if is_settled(guard.condition) else None


def _last_uses(body: ir.Body) -> dict[int, set[ir.Variable]]:
    first: dict[ir.Variable, int] = {}
    last: dict[ir.Variable, ir.Statement] = {}
    numbers = count()

    def visit(node: ir.Statement, loops: tuple[tuple[int, ir.Statement], ...]) -> None:
        number, parts = next(numbers), ir.children(node)
        if isinstance(node, ir.For | ir.While):
            loops = (*loops, (number, node))
        inner = [part for part in parts if isinstance(part, ir.Statement)]
        own = ir.walk(*(part for part in parts if not isinstance(part, ir.Statement)))
        for variable in (*own, node.target if isinstance(node, ir.Assign) else None):
            if isinstance(variable, ir.Variable):
                # A loop needs a variable from before it until its last iteration has ended.
                since = first.setdefault(variable, number)
                last[variable] = next((loop for start, loop in loops if since <= start), node)
        for part in inner:
            visit(part, loops)

    for statement in body:
        visit(statement, ())
    found: dict[int, set[ir.Variable]] = {}
    for variable, statement in last.items():
        found.setdefault(id(statement), set()).add(variable)
    return found


def _steers(node: ir.Node) -> bool:
    """Whether it matters to the analysis if this node runs."""
    if isinstance(node, ir.Assign):
        return node.target.dtype.kind in "biu"
    return isinstance(node, ir.Element | ir.Fail | ir.Jump)


class _Finder:
    def __init__(self, program: ir.Program) -> None:
        self.body = program.body
        self.nodes = list(ir.walk(*program.body))
        self.sources: dict[ir.Variable, list[ir.Expression]] = {}
        self.data: set[ir.Variable] = set()
        for node in self.nodes:
            if isinstance(node, ir.Assign):
                self.sources.setdefault(node.target, []).append(node.value)
            elif isinstance(node, ir.For):
                self.sources[node.counter] = [node.start, node.step]
            elif isinstance(node, ir.Atomic | ir.Collective) and node.result is not None:
                self.data.add(node.result)
        size = -1
        while size != len(self.data):
            size = len(self.data)
            for variable, values in self.sources.items():
                if variable not in self.data and self.is_data(*values):
                    self.data.add(variable)

    def is_data(self, *values: ir.Expression) -> bool:
        """Whether memory or a float goes into any of these. The analysis follows neither."""
        return any(
            isinstance(node, ir.Load | ir.Element)
            or (isinstance(node, ir.Variable) and node in self.data)
            or (isinstance(node, ir.Expression) and node.dtype.kind in "fc")
            for node in ir.walk(*values)
        )

    def result(self) -> Dependence:
        roots: list[ir.Node] = []
        loops = {}
        for node in self.nodes:
            match node:
                case ir.Element():
                    roots += ir.children(node)
                case ir.If() | ir.Select():
                    if any(map(_steers, ir.walk(*ir.children(node)[1:]))):
                        roots.append(node.condition)
                case ir.For():
                    roots += (node.start, node.stop, node.step)
                    loops[id(node)] = self.loop(node.body, node.start, node.stop, node.step)
                case ir.While():
                    roots.append(node.condition)
                    loops[id(node)] = self.loop(node.body, node.condition)
                case ir.Variable() | ir.Constant() | ir.Argument() | ir.Coordinate() | ir.Length():
                    pass
                case (
                    ir.Cast() | ir.Operation() | ir.Load() | ir.Assign() | ir.Store() | ir.Atomic()
                ):
                    pass
                case (
                    ir.Barrier()
                    | ir.Fail()
                    | ir.Block()
                    | ir.Break()
                    | ir.Continue()
                    | ir.Return()
                    | ir.Leave()
                ):
                    pass
                case _:
                    assert_never(node)
        barriers = any(isinstance(node, ir.Barrier) for node in self.nodes)
        return Dependence(
            self.arguments_of(roots), loops, self.sources, barriers, _last_uses(self.body)
        )

    def loop(self, body: ir.Body, *controls: ir.Expression) -> Loop:
        targets = (
            node.target if isinstance(node, ir.Assign) else node.result
            for node in ir.walk(*body)
            if isinstance(node, ir.Assign | ir.Atomic | ir.Collective)
        )
        assigned = tuple(dict.fromkeys(target for target in targets if target is not None))
        jumps = set(_jumps(body))
        breaks, escapes = ir.Break() in jumps, bool(jumps - {ir.Break()})
        return Loop(assigned, breaks, escapes, self.is_data(*controls))

    def arguments_of(self, pending: list[ir.Node]) -> tuple[ir.Argument, ...]:
        found: dict[ir.Argument, None] = {}
        seen: set[int] = set()
        while pending:
            node = pending.pop()
            if id(node) in seen or not isinstance(node, ir.Expression):
                continue
            seen.add(id(node))
            if node.dtype.kind not in "biu":
                continue
            match node:
                case ir.Argument():
                    found[node] = None
                case ir.Variable():
                    pending += self.sources.get(node, ())
                case ir.Operation():
                    if node.name not in COMPARISONS or not self.is_data(node):
                        pending += node.operands
                case ir.Cast() | ir.Select() | ir.Load():
                    pending += ir.children(node)
                case ir.Constant() | ir.Coordinate() | ir.Length():
                    pass
                case _:
                    assert_never(node)
        return tuple(found)
