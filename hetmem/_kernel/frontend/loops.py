"""Lowers `for` and `while`, with their `else`, `break` and `continue`."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass

from hetmem._kernel import ir
from hetmem._kernel.frontend import choices, flow, iteration
from hetmem._kernel.frontend.builder import int64
from hetmem._kernel.frontend.expressions import Expressions
from hetmem._kernel.frontend.iteration import Items, Range
from hetmem._kernel.frontend.scope import Meeting, Scope
from hetmem._kernel.frontend.syntax import Parsed
from hetmem._kernel.frontend.values import Number, Value, Vector


@dataclass
class _Exit:
    """Where a `break` or a `continue` leads, and the statement that goes there."""

    meeting: Meeting
    jump: ir.Statement


class Loops:
    """The loops of one function call. `block` lowers statements, and `bind` assigns a target."""

    def __init__(
        self,
        parsed: Parsed,
        scope: Scope,
        expressions: Expressions,
        block: Callable[[list[ast.stmt]], ir.Body],
        bind: Callable[[ast.expr, Value], None],
    ) -> None:
        self._parsed, self._scope, self._expressions = parsed, scope, expressions
        self._builder = scope.builder
        self._block, self._bind = block, bind
        self._breaks: list[_Exit] = []
        self._continues: list[_Exit] = []

    def jump(self, node: ast.Break | ast.Continue) -> None:
        way = (self._breaks if isinstance(node, ast.Break) else self._continues)[-1]
        way.meeting.arrive()
        self._builder.emit(way.jump)

    def lower(self, node: ast.For | ast.While) -> None:
        builder = self._builder
        source = self._source(node) if isinstance(node, ast.For) else None
        written_out = isinstance(source, Items) and source.most is not None
        after, label = self._expressions.meeting("after", node), builder.name("b")
        # A `break` must skip whatever follows the loop's ordinary end.
        skips = bool(node.orelse) or after.copies or written_out
        self._breaks.append(_Exit(after, ir.Leave(label) if skips else ir.Break()))
        with builder.collect() as statements:
            builder.loops += not written_out
            if isinstance(node, ast.While):
                self._while(node)
            elif isinstance(source, Items) and written_out:
                self._write_out(node, source)
            elif source is not None:
                self._for(node, source)
            builder.loops -= not written_out
            self._breaks.pop()
            if self._ends(node, statements):
                statements += self._block(node.orelse)
                if flow.falls_through(statements):
                    after.arrive()
        after.depart()
        builder.statements += flow.enclose(tuple(statements), label) if skips else statements

    def _source(self, node: ast.For) -> Range | Items:
        source = self._expressions.iterable(node.iter)
        walked = self._parsed.read(node.iter) if isinstance(source, Items) else set()
        for name in walked & self._parsed.updated(node):
            if isinstance(vector := self._scope.read(name), Vector):
                self._scope.needs_memory(vector)
                raise self._builder.error(
                    f"`{name}` is a computed array, which cannot change while a loop goes through "
                    f"it. Write `for k in range(len({name})):`."
                )
        return source

    @staticmethod
    def _ends(node: ast.For | ast.While, statements: list[ir.Statement]) -> bool:
        """Whether the loop can end without a `break`."""
        endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant)
        return flow.falls_through(statements) and not (endless and node.test.value)  # type: ignore[union-attr]

    def _enter(self, node: ast.For | ast.While) -> Meeting:
        head = self._expressions.meeting("head", node)
        head.arrive(entering_loop=True)
        head.depart()
        return head

    def _body(self, node: ast.For | ast.While, end: Meeting, jump: ir.Statement) -> None:
        self._continues.append(_Exit(end, jump))
        body = self._block(node.body)
        self._continues.pop()
        self._builder.statements += body
        if flow.falls_through(body):
            end.arrive()
        end.depart()

    def _while(self, node: ast.While) -> None:
        builder, head = self._builder, self._enter(node)
        with builder.collect() as body:
            condition = self._expressions.condition(node.test)
            if body:
                builder.emit(ir.If(builder.operation("invert", condition), (ir.Break(),), ()))
                condition = ir.Constant(True, ir.BOOL)
            tested = dict(self._scope.current)
            self._body(node, head, ir.Continue())
        self._scope.current |= tested
        builder.emit(ir.While(condition, tuple(body)))

    def _for(self, node: ast.For, source: Range | Items) -> None:
        builder, head = self._builder, self._enter(node)
        label = node.target.id if isinstance(node.target, ast.Name) else ""
        counter = builder.variable(ir.INT64, label if isinstance(source, Range) else "")
        value: Value = Number(counter, "varying")
        with builder.collect() as body:
            if isinstance(source, Items):
                value = choices.held(builder, source.at(Number(counter, "varying")), copy=False)
                source = Range(int64(0), Number(builder.cast(source.length, ir.INT64)), int64(1))
            self._start(node, node.target, value)
            self._body(node, head, ir.Continue())
        self._forget(node)
        changed = flow.assigned(body)
        start, stop, step = (
            (builder.hold(bound) if flow.may_change(bound.node, changed) else bound).node
            for bound in source
        )
        builder.emit(ir.For(counter, start, stop, step, tuple(body)))

    def _write_out(self, node: ast.For, items: Items) -> None:
        builder, expressions = self._builder, self._expressions
        outer, label = expressions.copy, builder.name("b")
        end = expressions.meeting("end", node)
        with builder.collect() as copies:
            for k in range(items.most or 0):
                length = builder.cast(items.length, ir.INT64)
                over = builder.operation("less_equal", length, int64(k).node)
                if over == ir.Constant(True, ir.BOOL) or not flow.falls_through(copies):
                    break
                if not isinstance(over, ir.Constant):  # it is zipped with an array
                    with builder.collect() as leaving:
                        end.arrive()
                    builder.emit(ir.If(over, (*leaving, ir.Leave(label)), ()))
                expressions.copy, rest = (*outer, k), builder.name("b")
                with builder.collect() as body:
                    self._start(node, node.target, items.at(builder.literal(k)))
                    self._body(node, expressions.meeting("next", node), ir.Leave(rest))
                copies += flow.enclose(tuple(body), rest)
            expressions.copy = outer
            if flow.falls_through(copies):
                end.arrive()
        end.depart()
        self._forget(node)
        builder.statements += flow.enclose(tuple(copies), label)

    def _start(self, loop: ast.For, target: ast.expr, value: Value) -> None:
        """Bind a loop's target. A name that is the loop's alone needs no variable of its own."""
        if isinstance(target, ast.Name) and (loop, target.id) in self._parsed.counters:
            self._scope.fix(target.id, value, copy=False)
        elif isinstance(target, ast.Tuple):
            parts = iteration.unpack(self._builder, value, len(target.elts))
            for item, part in zip(target.elts, parts, strict=True):
                self._start(loop, item, part)
        else:
            self._bind(target, value)

    def _forget(self, loop: ast.For) -> None:
        for name in self._parsed.assigned(loop.target):
            if (loop, name) in self._parsed.counters:
                self._scope.fixed.pop(name, None)
