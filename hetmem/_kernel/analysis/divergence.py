"""Finds where neighbouring work-items take different paths, and what they carry out of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import assert_never

from hetmem._kernel import ir

_ITEM = "the work-item's own index"


class _Scope:
    """A branch of an `If`, the body of a loop or a `Block`, or the whole kernel."""

    def __init__(self, node: ir.Statement | None, outer: _Scope | None) -> None:
        self.node, self.outer = node, outer
        self.depth: int = outer.depth + 1 if outer else 0

    def up_to(self, last: _Scope | None) -> Iterator[_Scope]:
        scope: _Scope | None = self
        while scope is not None and scope is not last:
            yield scope
            scope = scope.outer

    def common(self, other: _Scope) -> _Scope:
        first = self
        while first is not other:
            first, other = (other, first) if other.depth > first.depth else (first, other)
            assert first.outer is not None
            first = first.outer
        return first


class Divergence:
    """A scope *diverges* if the items of one group may not all run it alike."""

    def __init__(self, program: ir.Program) -> None:
        self._edges: defaultdict[object, list[object]] = defaultdict(list)
        """From each variable or scope to those that vary if it does."""
        self._homes: dict[ir.Variable, _Scope] = {}
        """The innermost scope that has all of a variable's uses."""
        self._assignments: list[tuple[ir.Variable, _Scope]] = []
        self._stores: dict[int, _Scope] = {}
        self._kernel = _Scope(None, None)
        self._visit(program.body, self._kernel)
        carried = [
            (scope, variable)
            for variable, where in self._assignments
            for scope in where.up_to(self._homes[variable])
        ]
        for scope, variable in carried:
            self._edges[scope].append(variable)
        self._varying: set[object] = set()
        pending: list[object] = [_ITEM]
        while pending:
            if (thing := pending.pop()) not in self._varying:
                self._varying.add(thing)
                pending += self._edges[thing]
        self.merged = {variable for scope, variable in carried if scope in self._varying}
        """The variables that are assigned in a scope that diverges, and used outside it."""

    def varies(self, value: ir.Expression) -> bool:
        return any(source in self._varying for source in _sources(value))

    def is_partial(self, store: ir.Store | ir.Atomic) -> bool:
        """Whether some items may make it and others not."""
        return any(scope in self._varying for scope in self._stores[id(store)].up_to(None))

    def _read(self, scope: _Scope, reader: object, *values: ir.Node) -> None:
        for source in _sources(*values):
            self._edges[source].append(reader)
            if isinstance(source, ir.Variable):
                # One that is read before any assignment has its value from the kernel's start.
                self._homes[source] = self._homes.get(source, self._kernel).common(scope)

    def _assign(self, variable: ir.Variable, scope: _Scope) -> None:
        self._homes[variable] = self._homes.get(variable, scope).common(scope)
        self._assignments.append((variable, scope))

    def _visit(self, body: ir.Body, scope: _Scope) -> None:
        for node in body:
            match node:
                case ir.Assign():
                    self._read(scope, node.target, node.value)
                    self._assign(node.target, scope)
                case ir.Store() | ir.Atomic():
                    self._read(scope, None, *ir.children(node))
                    self._stores[id(node)] = scope
                    if isinstance(node, ir.Atomic) and node.result is not None:
                        self._edges[_ITEM].append(node.result)
                        self._assign(node.result, scope)
                case ir.If():
                    for branch in (node.then, node.otherwise):
                        self._read(scope, inner := _Scope(node, scope), node.condition)
                        self._visit(branch, inner)
                case ir.For():
                    self._read(scope, inner := _Scope(node, scope), node.stop)
                    self._read(scope, node.counter, node.start, node.step)
                    self._edges[node.counter].append(inner)
                    self._assign(node.counter, inner)
                    self._visit(node.body, inner)
                case ir.While():
                    self._read(scope, inner := _Scope(node, scope), node.condition)
                    self._visit(node.body, inner)
                case ir.Block():
                    self._visit(node.body, _Scope(node, scope))
                case ir.Break() | ir.Continue() | ir.Leave() | ir.Return():
                    self._jump(node, scope)
                case ir.Fail():
                    self._read(scope, None, *node.values)
                case ir.Collective():
                    self._read(scope, None, node.value)
                    self._edges[_ITEM].append(node.result)
                    self._assign(node.result, scope)
                case ir.Barrier():
                    pass
                case _:
                    assert_never(node)

    def _jump(self, jump: ir.Jump, start: _Scope) -> None:
        """A jump that only some items make divides them in every scope that it leaves."""
        for scope in start.up_to(None):
            if scope.outer is None or _is_target(scope.node, jump):
                return
            self._edges[scope].append(scope.outer)


def _is_target(node: ir.Statement | None, jump: ir.Jump) -> bool:
    if isinstance(jump, ir.Leave):
        return isinstance(node, ir.Block) and node.name == jump.name
    return not isinstance(jump, ir.Return) and isinstance(node, ir.For | ir.While)


def _sources(*values: ir.Node) -> Iterator[object]:
    for node in ir.walk(*values):
        if isinstance(node, ir.Variable):
            yield node
        elif (isinstance(node, ir.Coordinate) and node.kind in ("index", "local_id")) or (
            isinstance(node, ir.Element) and node.array.space == "private"
        ):
            yield _ITEM
