"""Lowers the statements of a kernel, and of each helper where it is called."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hetmem._kernel import ir
from hetmem._kernel.frontend import access, flow, syntax
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.expressions import Expressions
from hetmem._kernel.frontend.scope import RESULT, Key, Scope, Types, held
from hetmem._kernel.frontend.values import NONE, Number, Static, Value, describe

if TYPE_CHECKING:
    from hetmem._kernel.frontend.capture import Definition


class Frame:
    """One function at one call site. `stack` holds the definitions' positions, its own last."""

    def __init__(
        self,
        builder: Builder,
        definitions: Sequence[Definition],
        types: Types,
        stack: tuple[int, ...] = (0,),
        path: Key = (),
    ) -> None:
        own = definitions[stack[-1]]
        self._builder = builder
        self._definitions = definitions
        self._types = types
        self._stack = stack
        self._parsed = syntax.parse(own.name, own.file, own.line, own.text)
        self._outside = dict(own.names)
        self._scope = Scope(builder, types, path)
        self._expressions = Expressions(
            builder, self._parsed, self._scope, self._outside, self._inline
        )
        self._label = builder.name("b") if path else None
        self._returns = 0

    def run(self, arguments: Sequence[Value]) -> Value:
        """Emit the body, and give what it returns."""
        builder = self._builder
        with self._expressions.at(self._parsed.tree):
            for name, value in zip(self._parsed.parameters, arguments, strict=True):
                if self._parsed.bindings[name] > 1:
                    self._scope.assign(name, value)
                else:  # no copy: a helper cannot change its caller's variables
                    self._scope.values[name] = held(builder, value, name, copy=False)
            body = self._block(self._parsed.body)
            result = self._scope.values.get(RESULT, NONE)
            if result != NONE and flow.falls_through(body):
                raise builder.error(
                    f"`{self._parsed.name}` returns a value on some paths only. "
                    "End it with a `return`."
                )
        builder.statements.extend(flow.enclose(body, self._label) if self._label else body)
        return result

    def _inline(
        self, position: int, node: ast.Call, args: list[Value], named: dict[str, Value]
    ) -> Value:
        builder, name = self._builder, self._definitions[position].name
        if position in self._stack:
            raise builder.error(f"`{name}` calls itself, and kernels have no stack. Write a loop.")
        path = (*self._scope.path, (node.lineno, node.col_offset, node.end_col_offset))
        frame = Frame(builder, self._definitions, self._types, (*self._stack, position), path)
        parameters = frame._parsed.parameters
        rest = parameters[len(args) :]
        missing = [each for each in rest if each not in named and each not in frame._outside]
        if missing or len(args) > len(parameters) or not named.keys() <= set(rest):
            raise builder.error(
                f"these arguments do not match `{name}({', '.join(parameters)})`. "
                "Give each parameter one value."
            )
        for each in rest:
            given = named.get(each)
            args.append(
                self._expressions.thaw(each, frame._outside[each]) if given is None else given
            )
        builder.callers.append(builder.line)
        result = frame.run(args)
        builder.callers.pop()
        return result

    def _block(self, nodes: list[ast.stmt]) -> ir.Body:
        with self._builder.collect() as statements:
            for node in nodes:
                with self._expressions.at(node):
                    self._statement(node)
                if not flow.falls_through(statements[-1:]):
                    break
        return tuple(statements)

    def _statement(self, node: ast.stmt) -> None:
        builder, expressions = self._builder, self._expressions
        builder.target = ""
        match node:
            case ast.Assign(targets=targets, value=value):
                self._assign(targets, value)
            case ast.AnnAssign(target=target, value=value) if value is not None:
                self._assign([target], value)
            case ast.AugAssign(target=ast.Subscript() as target, op=op, value=value):
                place = held(builder, expressions.place(target), copy=False)
                access.store(builder, place, expressions.operate(op, place, value))
            case ast.AugAssign(target=target, op=op, value=value):
                old = expressions.value(target)
                if not isinstance(old, Number):
                    raise builder.error(
                        f"{describe(old)} cannot be updated whole. Name one element, as in x[i]."
                    )
                self._bind(target, expressions.operate(op, old, value))
            case ast.If():
                condition = expressions.condition(node.test)
                if isinstance(condition, ir.Constant):
                    chosen = node.body if condition.value else node.orelse
                    builder.statements.extend(self._block(chosen))
                else:
                    builder.emit(ir.If(condition, self._block(node.body), self._block(node.orelse)))
            case ast.While():
                with builder.collect() as head:
                    condition = expressions.condition(node.test)
                if head:
                    head.append(ir.If(builder.operation("invert", condition), (ir.Break(),), ()))
                    condition = ir.Constant(True, ir.BOOL)
                builder.emit(ir.While(condition, (*head, *self._block(node.body))))
            case ast.For():
                self._for(node)
            case ast.Break():
                builder.emit(ir.Break())
            case ast.Continue():
                builder.emit(ir.Continue())
            case ast.Return(value=value):
                self._return(node, NONE if value is None else expressions.value(value))
            case ast.Expr(value=ast.Call() as value):
                expressions.value(value)
            case ast.Expr(value=value) if not isinstance(value, ast.Constant):
                expressions.value(value)
                raise builder.error("this expression has no effect. Assign it, or call it with ().")

    def _assign(self, targets: list[ast.expr], node: ast.expr) -> None:
        builder, first = self._builder, targets[0]
        builder.target = first.id if isinstance(first, ast.Name) else ""
        value = self._expressions.value(node)
        if len(targets) > 1 or not isinstance(value, Number):
            value = held(builder, value)  # a, b = b, a
        for target in targets:
            self._bind(target, value)

    def _bind(self, target: ast.expr, value: Value) -> None:
        builder = self._builder
        match target:
            case ast.Name(id=name) if self._parsed.bindings[name] == 1:
                self._scope.values[name] = held(builder, value, name)
            case ast.Name(id=name):
                self._scope.assign(name, value)
            case ast.Tuple(elts=items):
                if not isinstance(value, tuple) or len(value) != len(items):
                    raise builder.error(
                        f"{describe(value)} cannot be unpacked into {len(items)} name(s). The "
                        f"extent has {builder.rank} dimension(s); make the two sides match."
                    )
                for item, part in zip(items, value, strict=True):
                    self._bind(item, part)
            case ast.Subscript():
                value, base, index = self._expressions.values([target.value, target.slice], [value])
                access.store(builder, access.subscript(builder, base, index), value)
            case _:
                raise builder.error(
                    'an attribute cannot be assigned. Write p[i]["name"] for a field, or store '
                    "complex(re, im)."
                )

    def _for(self, node: ast.For) -> None:
        builder, head = self._builder, node.iter
        if not (
            isinstance(head, ast.Call)
            and self._expressions.value(head.func) == Static("builtin", "range")
            and 1 <= len(head.args) <= 3
            and not head.keywords
            and isinstance(node.target, ast.Name)
        ):
            raise builder.error(
                "a loop runs one name over a range. Write `for k in range(len(x)):`, and use x[k]."
            )
        given = self._expressions.values(head.args)
        if len(given) == 1:
            given.insert(0, builder.literal(0))
        bounds = [
            access.integer(builder, bound, "a range's bound")
            for bound in (*given, builder.literal(1))[:3]
        ]
        if bounds[2].constant == 0:
            raise builder.error("a range's step cannot be 0. Use `while` for an endless loop.")

        name = node.target.id
        counter = Number(builder.variable(ir.INT64, name), "varying")
        with builder.collect() as body:
            if node in self._parsed.counters:
                self._scope.values[name] = counter
            else:
                self._scope.assign(name, counter)
            body.extend(self._block(node.body))
        changed = flow.assigned(body)
        start, stop, step = (
            (builder.hold(bound) if flow.may_change(bound.node, changed) else bound).node
            for bound in bounds
        )
        assert isinstance(counter.node, ir.Variable)
        builder.emit(ir.For(counter.node, start, stop, step, tuple(body)))

    def _return(self, node: ast.Return, value: Value) -> None:
        builder = self._builder
        if self._label is None:
            if value != NONE:
                raise builder.error("a kernel returns nothing. Store the result: out[i] = value.")
            builder.emit(ir.Return())
            return
        self._returns += 1
        if self._returns == 1 and node in self._parsed.body:  # the only way out
            self._scope.values[RESULT] = value
        else:
            self._scope.assign(RESULT, value)
        builder.emit(ir.Leave(self._label))
